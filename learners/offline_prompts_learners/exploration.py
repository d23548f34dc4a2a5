"""Whether logs hold any exploration. Without it, no method can tell what another prompt would have earned."""

import numpy as np

from offline_prompts_learners.problem import Problem

_CERTAIN = 0.98


def explores(problem: Problem) -> bool:
    """False if the logged prompt was all but certain: by its propensity, or by a rule that a tree or clone finds."""
    logs = problem.logs
    if logs.propensity is not None or logs.logging_policy is not None:
        return bool((problem.propensity < 0.999).any())
    if (problem.propensity > 0.5).float().mean() > _CERTAIN:
        return False
    if len(logs) < 10 or len(np.unique(logs.action)) > len(logs) / 4:
        return True
    from sklearn.tree import DecisionTreeClassifier

    rows = problem.rng.permutation(len(logs))[:20_000]
    obs, action, cut = np.pad(logs[rows].obs, ((0, 0), (0, 1))), logs.action[rows], len(rows) * 3 // 4
    tree = DecisionTreeClassifier(max_leaf_nodes=512, max_depth=24, random_state=0).fit(obs[:cut], action[:cut])
    return bool(tree.score(obs[cut:], action[cut:]) <= _CERTAIN)
