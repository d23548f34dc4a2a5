"""A model for users and queries that recur: a few tastes, which all that is known of a prompt is measured against."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from offline_prompts_learners.data import Data
from offline_prompts_learners.models.reward.base import ScoreModel
from offline_prompts_learners.models.reward.families import of_rows
from offline_prompts_learners.models.reward.levels import Grouping, Levels
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.descent import AdamW
from offline_prompts_learners.nn.layers import append_one, dot_with_prompts, dot_with_table, order_by_query
from offline_prompts_learners.nn.sampling import draw_rows, normal
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import stored_as

_RANK = 32  # The penalties leave fewer in use.
_HIDDEN = 96
_STEPS = (1200, 3000)
_ROWS_PER_STEP = 12
_BATCH = 512
_NUMBERS_AT_ONCE = 2**23
_LEARNING_RATE = 0.015
_MAX_GRADIENT = 1.0  # A product of factors has rare, huge gradients, after which Adam would all but stop.
_START = 0.3  # The spread that tastes and contents begin with.
# Squared norms of two factors penalise the nuclear norm of their product, whose weight should grow with the root of
# the number of rows. These are for one row, and those of the input layers for one input column.
_INPUT_PENALTY = {"taste": 0.004, "content": 0.025, "taste_in": 0.002, "content_in": 0.002}
_PENALTY = {"taste_out": 0.045, "content_out": 0.25, "own": 1.1, "tastes": 0.15, "offsets": 0.02, "gains": 0.1}


@stored_as("Factors")
class Factors(ScoreModel):
    """reward = mean + exp(gain) * taste . (content + own[a] + offset), for vectors of `rank` entries.

    The taste comes from the user's features, and the content from the prompt's change to the sentence: each by a
    linear map, plus one layer of `hidden` units. Each of the `levels` adds to the gain, and to the offset if it is a
    query's, or else to the taste. The gain is how strongly a user or a query responds to any prompt.
    The default sizes are those of version 3 of the policy format.
    """

    def __init__(
        self,
        inputs: Standardise,
        user_dim: int,
        sentences: SentenceModel,
        levels: Sequence[Levels],
        rewards: Standardise,
        rank: int = 24,
        hidden: int = 0,
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.user_dim = user_dim
        self.sentences = sentences
        self.levels: Any = nn.ModuleList(levels)
        self.rewards = rewards
        self.rank = rank
        self.hidden = hidden
        self.obs_dim = len(inputs.mean)
        self.n_prompts = sentences.n_prompts
        shapes = {"taste": (user_dim + 1, rank), "content": (sentences.dim, rank), "own": (self.n_prompts, rank)}
        if hidden:
            shapes |= {"taste_in": (user_dim + 1, hidden), "taste_out": (hidden, rank)}
            shapes |= {"content_in": (sentences.dim, hidden), "content_out": (hidden, rank)}
        for place, one in enumerate(levels):
            shapes[f"{'offsets' if one.start >= user_dim else 'tastes'} {place}"] = (one.count + 1, rank)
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
        if self.hidden:
            for_hidden = taste @ self.weights["content_out"].T
            for rows in order_by_query(query).split(max(1, _NUMBERS_AT_ONCE // (prompts.shape[1] * self.hidden))):
                score[rows] += self._by_hidden_units(
                    for_hidden[rows], query[rows], *of_rows(rows, prompts, sentence), noise
                )
        return self._as_reward(score)

    def _by_hidden_units(
        self, liking: Tensor, query: Tensor, prompts: Tensor, sentence: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        """(b, k): the sentences' hidden units, weighted by each row's `liking` (b, hidden)."""

        def units(query: Tensor, prompts: Tensor) -> Tensor:
            written = self.sentences.mean(query, prompts) if sentence is None else sentence
            change = written - self.sentences.mean_over_prompts(query)
            return silu((change if noise is None else change + noise) @ self.weights["content_in"], inplace=True)

        return dot_with_prompts(liking, units, query, prompts)

    def through(self, name: str, inputs: Tensor) -> Tensor:
        """(b, rank): the "taste" or the "content" of those inputs."""
        linear = inputs @ self.weights[name]
        if not self.hidden:
            return linear
        return linear + silu(inputs @ self.weights[f"{name}_in"]) @ self.weights[f"{name}_out"]

    def user(self, obs: Tensor) -> Tensor:
        """(b, user_dim + 1)"""
        return append_one(self.inputs(obs)[:, : self.user_dim])

    def taste_and_offset(self, user: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Both (b, rank), with the gain in the first."""
        parts = {"tastes": self.through("taste", user), "offsets": user.new_zeros(1), "gains": user.new_zeros(1)}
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
    model = Factors(data.obs_scaler, data.user_dim, sentences, levels, data.reward_scaler, _RANK, _HIDDEN)
    model = model.to(data.device)
    model.fingerprint = data.fingerprint
    weights = model.weights
    user = model.user(data.obs)
    change = sentences.logged(data) - sentences.mean_over_prompts(data.query)[:, 0]
    spread = change.square().mean().sqrt().clamp_min(torch.finfo(change.dtype).eps)
    change /= spread
    row_weight = torch.ones_like(data.reward) if data.weight is None else data.weight / data.weight.mean()
    penalty = {name: (_PENALTY | _INPUT_PENALTY)[name.partition(" ")[0]] / len(rows) ** 0.5 for name in weights}
    for name in _INPUT_PENALTY:
        weights[name].copy_(normal(weights[name].shape, rng, data.device) * _START / len(weights[name]) ** 0.5)
        penalty[name] *= len(weights[name])

    def loss() -> Tensor:
        batch = draw_rows(rows, _BATCH, rng)
        taste, offset = model.taste_and_offset(user[batch], [one.of_row[batch] for one in groupings])
        content = model.through("content", change[batch]) + weights["own"].index_select(0, data.action[batch]) + offset
        error = row_weight[batch] @ ((taste * content).sum(1) - data.reward[batch]).square() / _BATCH
        return error + sum(penalty[name] * table.square().sum() for name, table in weights.items())

    optimiser = AdamW(weights, _LEARNING_RATE)
    steps = min(max(_STEPS[0], len(rows) // _ROWS_PER_STEP), _STEPS[1])
    for step in range(steps):
        optimiser.learning_rate = _LEARNING_RATE * (1 - step / steps)
        optimiser.step(loss, _MAX_GRADIENT)
    weights["content"].div_(spread)
    weights["content_in"].div_(spread)
    for name, table in weights.items():
        if " " in name:
            table[-1] = 0  # For levels that were never seen.
    return model.requires_grad_(False)
