"""Online policy gradient, a step at a time."""

from typing import Any

import numpy as np
import torch

from offline_prompts.bandit import sample_actions
from offline_prompts_learners import credit
from offline_prompts_learners.modules import Standardise
from offline_prompts_learners.trainer import Trainer, policy_loss


class PolicyGradient:
    """REINFORCE on the learners' policy network, every `batch_size` steps. Logged rows are importance-weighted."""

    def __init__(self, env: Any, learning_rate: float = 3e-3, batch_size: int = 32, seed: int = 0) -> None:
        env, self.batch_size, self.rng = env.unwrapped, batch_size, np.random.default_rng(seed)
        size, embedding = env.user_dim + env.query_dim, torch.tensor(env.prompts.embedding, dtype=torch.float32)
        inputs, generator = Standardise(torch.zeros(size), torch.ones(size)), torch.Generator().manual_seed(seed)
        self.policy = Trainer().new_policy(inputs, Standardise.of(embedding)(embedding), generator)
        self.optimiser = torch.optim.Adam(self.policy.parameters(), learning_rate, fused=True)
        self.probs, self.started = self.policy.probs, False
        self.pending: list[tuple[np.ndarray, int, float, float]] = []

    def act(self, obs: np.ndarray) -> int:
        return int(sample_actions(self.probs(obs[None]), self.rng.random(1))[0])

    def update(self, obs: np.ndarray, action: int, reward: float, info: dict[str, Any]) -> None:
        self.pending.append((np.array(obs), action, reward, info.get("propensity", np.nan)))
        if len(self.pending) < self.batch_size:
            return
        contexts, actions, rewards, logged = (
            torch.tensor(np.array(column)) for column in zip(*self.pending, strict=True)
        )
        if not self.started:
            self.policy.inputs.load_state_dict(Standardise.of(contexts.float()).state_dict())
        self.pending, self.started = [], True

        def credited(probs: torch.Tensor) -> torch.Tensor:
            weight = (probs.gather(1, actions[:, None])[:, 0] / logged).nan_to_num(1).clamp(max=200)
            return credit.score_function(
                actions[:, None], probs, (weight * (rewards - rewards.mean()))[:, None].float()
            )

        self.optimiser.zero_grad()
        policy_loss(self.policy.logits(contexts.float()), credited).backward()
        self.optimiser.step()
