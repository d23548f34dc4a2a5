"""Runs a policy that was learned from an environment's exported table back in that environment."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.bandit import Contexts
from offline_prompts.tables.conversions import context_columns
from offline_prompts_learners.product import Chooser


class TablePolicy:
    """Shows the policy each observation as the raw attributes that `offline-prompts collect` writes."""

    def __init__(self, policy: str | Path | Chooser, env: Any) -> None:
        self.chooser = policy if isinstance(policy, Chooser) else Chooser.load(policy)
        env = env.unwrapped
        self.user_dim = env.user_dim
        self.n_prompts = env.n_prompts
        world = getattr(env.contexts, "world", None)
        self.titles = world and {query.tobytes(): title for query, title in zip(world.query, world.titles, strict=True)}
        self.place = pd.Index(env.prompts.text or map(str, range(env.n_prompts))).get_indexer(self.chooser.prompts)
        if (self.place < 0).any():
            raise ValueError(
                f"the policy's prompt {self.chooser.prompts[self.place.argmin()]!r} is not in this environment"
            )

    def probs(self, obs: np.ndarray) -> np.ndarray:
        user, query = np.split(obs, [self.user_dim], axis=1)
        texts = np.array([self.titles[row.tobytes()] for row in query], object) if self.titles else None
        probs = np.zeros((len(obs), self.n_prompts), np.float32)
        probs[:, self.place] = self.chooser.probs(
            pd.DataFrame(context_columns(Contexts(user, query, query_text=texts)))
        )
        return probs
