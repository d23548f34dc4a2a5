"""A server's holdout stays on the control whatever is shipped, so it belongs on both sides of a gain over what ran."""

from dataclasses import dataclass, replace

import numpy as np

from offline_prompts_learners.evaluation.row_policy import RowPolicy
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.evaluation.trial import Arm


@dataclass(frozen=True, eq=False)
class Holdout:
    """The `control` prompt's index, and each row's (n,) `chance` of being held out on it."""

    control: int
    chance: np.ndarray

    def around(self, arm: Arm, study: Study) -> Arm:
        """The `arm` as it would be served beside the latest period's holdout."""
        data = study.data
        offered = np.ones(len(data), bool) if data.offered is None else data.offered[:, self.control].cpu().numpy()
        latest = study.is_latest & offered
        if arm.policy is None or not self.chance[latest].any():
            return arm
        share = float(np.average(self.chance[latest], weights=data.row_weight[latest]))
        on_control = np.arange(data.n_prompts) == self.control

        def mixed(probs: np.ndarray, held: np.ndarray | float) -> np.ndarray:
            return (probs + held * (on_control - probs)).astype(probs.dtype)

        def served(policy: RowPolicy) -> RowPolicy:
            return replace(
                policy,
                probs=lambda rows: mixed(policy.probs(rows), share * offered[rows, None]),
                epsilon=policy.epsilon + share * (1 - policy.epsilon),
            )

        shares = mixed(arm.shares, share) if arm.shares is not None and offered.all() else None
        return replace(arm, policy=served(arm.policy), shares=shares, shipped=arm.shipped and served(arm.shipped))
