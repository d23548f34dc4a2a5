"""The paper's reference: policy gradient with the environment at hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import bandit_of
from offline_prompts_learners import credit
from offline_prompts_learners.descent import draw_prompts
from offline_prompts_learners.modules import Standardise
from offline_prompts_learners.policies import NetworkPolicy
from offline_prompts_learners.trainer import Trainer


@dataclass(kw_only=True)
class OnlinePG(Trainer):
    """REINFORCE on `steps` batches of fresh rounds, less each batch's mean reward. It sees rewards only."""

    steps: int = 800
    batch_size: int = 512
    learning_rate: float = 1e-2

    def fit(self, env: Any) -> NetworkPolicy:
        bandit, rng = bandit_of(env), np.random.default_rng([self.seed, 3])
        generator = torch.Generator().manual_seed(self.seed)

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=self.device)

        embedding, prompts = tensor(bandit.prompts.embedding), torch.arange(bandit.n_prompts, device=self.device)[None]
        inputs = Standardise.of(tensor(bandit.contexts(4096, rng).obs))
        policy = self.new_policy(inputs, Standardise.of(embedding)(embedding), generator)

        def draw() -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
            contexts = bandit.contexts(self.batch_size, rng)

            def credited(probs: Tensor) -> Tensor:
                action = draw_prompts(probs, generator)
                reward = tensor(bandit.respond(contexts, action[:, 0].cpu().numpy(), rng)[2])[:, None]
                return credit.score_function(action, probs, reward - reward.mean())

            return tensor(contexts.obs), prompts, credited

        self.ascend(policy, draw, self.steps)
        return policy
