"""A model for users and queries that recur: a few tastes, which all that is known of a prompt is measured against."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_prompts_learners.data import Data
from offline_prompts_learners.models.reward.base import ScoreModel
from offline_prompts_learners.models.reward.levels import Grouping, Levels
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.descent import AdamW
from offline_prompts_learners.nn.layers import append_one, dot_with_table
from offline_prompts_learners.nn.sampling import draw_rows, normal
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import stored_as

RANK = 24  # Stored policies depend on it. The penalties leave fewer in use.
_STEPS = (1200, 3000)
_ROWS_PER_STEP = 12
_BATCH = 512
_LEARNING_RATE = 0.015
_START = 0.3  # The spread that tastes and contents begin with.
# Squared norms of two factors penalise the nuclear norm of their product, whose weight should grow with the root of
# the number of rows. These are for one row, and the first two for one input column.
_PENALTY = {"taste": 0.004, "content": 0.025, "own": 1.1, "tastes": 0.15, "offsets": 0.02, "gains": 0.1}


@stored_as("Factors")
class Factors(ScoreModel):
    """reward = mean + exp(gain) * taste . (change `content` + own[a] + offset), for the change in the sentence.

    The taste is linear in the user's features. Each of the `levels` adds to the gain, and to the offset if it is a
    query's, or else to the taste. The gain is how strongly a user or a query responds to any prompt.
    """

    def __init__(
        self,
        inputs: Standardise,
        user_dim: int,
        sentences: SentenceModel,
        levels: Sequence[Levels],
        rewards: Standardise,
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.user_dim = user_dim
        self.sentences = sentences
        self.levels: Any = nn.ModuleList(levels)
        self.rewards = rewards
        self.obs_dim = len(inputs.mean)
        self.n_prompts = sentences.n_prompts
        shapes = {"taste": (user_dim + 1, RANK), "content": (sentences.dim, RANK), "own": (self.n_prompts, RANK)}
        for place, one in enumerate(levels):
            shapes[f"{'offsets' if one.start >= user_dim else 'tastes'} {place}"] = (one.count + 1, RANK)
            shapes[f"gains {place}"] = (one.count + 1, 1)
        self.weights = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        taste, offset = self.taste_and_offset(self.user(obs), [one(obs) for one in self.levels])
        query = obs[:, self.user_dim :]
        for_sentence = taste @ self.weights["content"].T
        score = dot_with_table(taste, self.weights["own"], prompts) + (taste * offset).sum(1, keepdim=True)
        score += self.sentences.liked(for_sentence, query, prompts, sentence, noise)
        score -= self.sentences.liked(for_sentence, query, prompts.new_full((1, 1), self.n_prompts))
        return self._as_reward(score)

    def user(self, obs: Tensor) -> Tensor:
        """(b, user_dim + 1)"""
        return append_one(self.inputs(obs)[:, : self.user_dim])

    def taste_and_offset(self, user: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Both (b, RANK), with the gain in the first."""
        parts = {"tastes": user @ self.weights["taste"], "offsets": user.new_zeros(1), "gains": user.new_zeros(1)}
        for name, table in self.weights.items():
            kind, _, place = name.partition(" ")
            if place:
                parts[kind] = parts[kind] + table.index_select(0, levels[int(place)])
        return parts["tastes"] * parts["gains"].exp(), parts["offsets"]


@torch.no_grad()
def fit_factors(
    data: Data, rng: torch.Generator, sentences: SentenceModel, groupings: Sequence[Grouping], rows: Tensor
) -> Factors:
    """By penalised least squares on `rows`."""
    levels = [one.levels for one in groupings if one.levels is not None]
    model = Factors(data.obs_scaler, data.user_dim, sentences, levels, data.reward_scaler).to(data.device)
    model.fingerprint = data.fingerprint
    weights = model.weights
    user = model.user(data.obs)
    change = sentences.logged(data) - sentences.mean_over_prompts(data.query)[:, 0]
    spread = change.square().mean().sqrt().clamp_min(torch.finfo(change.dtype).eps)
    change /= spread
    row_weight = torch.ones_like(data.reward) if data.weight is None else data.weight / data.weight.mean()
    penalty = {name: _PENALTY[name.partition(" ")[0]] / len(rows) ** 0.5 for name in weights}
    for name in ("taste", "content"):
        weights[name].copy_(normal(weights[name].shape, rng, data.device) * _START / len(weights[name]) ** 0.5)
        penalty[name] *= len(weights[name])

    def loss() -> Tensor:
        batch = draw_rows(rows, _BATCH, rng)
        taste, offset = model.taste_and_offset(user[batch], [one.of_row[batch] for one in groupings])
        content = change[batch] @ weights["content"] + weights["own"].index_select(0, data.action[batch]) + offset
        error = row_weight[batch] @ ((taste * content).sum(1) - data.reward[batch]).square() / _BATCH
        return error + sum(penalty[name] * table.square().sum() for name, table in weights.items())

    optimiser = AdamW(weights, _LEARNING_RATE)
    steps = min(max(_STEPS[0], len(rows) // _ROWS_PER_STEP), _STEPS[1])
    for step in range(steps):
        optimiser.learning_rate = _LEARNING_RATE * (1 - step / steps)
        optimiser.step(loss)
    weights["content"].div_(spread)
    for name, table in weights.items():
        if " " in name:
            table[-1] = 0  # For levels that were never seen.
    return model.requires_grad_(False)
