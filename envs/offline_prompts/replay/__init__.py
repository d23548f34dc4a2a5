"""A table of real rewards, in which every context met every prompt, as an environment."""
