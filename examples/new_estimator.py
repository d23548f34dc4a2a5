"""A new estimator is a credit function. This one is Switch-DR: it trusts the model where a weight is too large."""

from dataclasses import dataclass

import gymnasium as gym

import offline_prompts as op
from offline_prompts_learners import DR, DSO, IS, CreditLearner, Regression, RewardModel, SentenceRegression


@dataclass(kw_only=True)
class SwitchDR(CreditLearner):
    threshold: float = 20.0

    def credit(self, problem):
        model = RewardModel("bilinear", "prompt").fit(problem.logs)
        q = problem.rewards(problem.tensor(model.predict(problem.logs.obs)))

        def credit(batch):
            guess = q[batch.rows[:, None], batch.prompts]
            weight = batch.chosen / batch.propensity
            return guess + (weight * batch.probs <= self.threshold) * weight * (batch.reward - guess)

        return credit


if __name__ == "__main__":
    env = gym.make("OfflinePrompts/Synthetic-v0", variant="released", n_prompts=200)
    logs = op.collect(env, 4000)
    for learner in (SwitchDR(), Regression(), IS(), DR(), DSO(), SentenceRegression()):
        print(f"{type(learner).__name__:20}{op.evaluate(env, learner.fit(logs)).optimality:.2f}")
