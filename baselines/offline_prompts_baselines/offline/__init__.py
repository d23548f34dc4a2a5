"""What a team would try first. Each is a learner: `fit(logs, generator=None)` gives a policy."""
