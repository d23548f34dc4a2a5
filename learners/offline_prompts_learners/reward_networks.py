"""Fitted reward models: q(x, a) for any prompt, or q(x, s) for a given sentence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from offline_prompts.bandit import chunks
from offline_prompts_learners.modules import Dense, Standardise, Stored, buffer, by_query, lookup, match, mlp, with_one
from offline_prompts_learners.policies import MANY_PROMPTS, OverPrompts
from offline_prompts_learners.stand_in import StandIn


class Features(Stored):
    """What a model sees of a prompt: its embedding (which may have no columns), then the sentence it writes.

    If `centred`, that is less the query's average sentence, which leaves only what the prompt adds.
    """

    def __init__(self, embedding: Tensor, stand_in: StandIn | None, centred: bool) -> None:
        super().__init__()
        self.embedding, self.stand_in, self.centred = buffer(embedding), stand_in, centred
        self.dim = embedding.shape[1] + (stand_in.dim if stand_in else 0)

    def forward(
        self, query: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        if self.stand_in is None:
            return lookup(self.embedding, prompts)
        if sentence is None:
            sentence = self.stand_in.mean(query, prompts)
            sentence = sentence if jitter is None else sentence + jitter
        if self.centred:
            sentence = sentence - self.stand_in.centre(query)
        if not self.embedding.shape[1]:
            return sentence
        return torch.cat([lookup(self.embedding, prompts).expand(len(sentence), -1, -1), sentence], -1)


class FittedModel(OverPrompts):
    """`forward(obs, prompts)` gives (b, k) expected rewards, at each prompt's mean sentence.

    `sentence` (b, k, dim) replaces that mean, and `jitter` (1, k, dim) is added to it, both in the stand-in's units.
    """

    def predict(self, obs: np.ndarray) -> np.ndarray:
        """(n, n_prompts) expected rewards."""
        return self._tabulate(lambda part: self(part, self.every_prompt(part)), obs)

    @property
    def stand_in(self) -> StandIn | None:
        """Where the model gets its sentences, if it reads any."""
        return next((part for part in self.modules() if isinstance(part, StandIn)), None)


class Foreign(FittedModel):
    """Anyone else's model: an object whose `predict(obs)` gives (n, n_prompts) expected rewards."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.given = model.predict

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        rows = chunks(len(obs), MANY_PROMPTS)
        prompts = prompts.expand(len(obs), -1)
        return torch.cat(
            [obs.new_tensor(self.given(obs[part].cpu().numpy())).gather(1, prompts[part]) for part in rows]
        )


class Family(FittedModel):
    """A score of (context, features). `rewards` turns it into a reward, or if None a sigmoid does."""

    width = 1  # Numbers held per (row, prompt) pair, which sets how many pairs are scored at once.

    def __init__(
        self, inputs: Standardise, user_dim: int, features: Features, rewards: Standardise | None, ids: bool
    ) -> None:
        super().__init__()
        self.inputs, self.user_dim, self.features, self.rewards = inputs, user_dim, features, rewards
        self.obs_dim, self.n_prompts, self.ids = len(inputs.mean), len(features.embedding), ids
        self.penalty = buffer(torch.zeros(self.n_prompts))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        raise NotImplementedError

    def trained_part(self) -> nn.Module:
        """A network's own weights, without those of the stand-in that it shares."""
        return nn.ModuleList([self.get_submodule("layers"), nn.ParameterList([self.own])])

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        size = max(32, 2**21 // (prompts.shape[1] * self.width))
        if len(obs) <= size:
            score = self.score(obs, prompts, sentence, jitter)
        else:
            score = obs.new_empty(len(obs), prompts.shape[1])
            for rows in by_query(obs[:, self.user_dim :]).split(size):
                own = prompts if len(prompts) == 1 else prompts[rows]
                score[rows] = self.score(obs[rows], own, None if sentence is None else sentence[rows], jitter)
        return (score.sigmoid() if self.rewards is None else self.rewards.undo(score)) - self.penalty.take(prompts)


class Bilinear(Family):
    """[x, 1] W [z, 1], plus with `ids` a linear function of the context for each prompt."""

    def __init__(
        self, inputs: Standardise, user_dim: int, features: Features, rewards: Standardise | None, ids: bool
    ) -> None:
        super().__init__(inputs, user_dim, features, rewards, ids)
        self.weight = buffer(torch.zeros(len(inputs.mean) + 1, features.dim + 1))
        self.own = buffer(torch.zeros(self.n_prompts * ids, len(inputs.mean) + 1))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        context, query = with_one(self.inputs(obs)), obs[:, self.user_dim :]
        left = context @ self.weight
        score = match(left[:, :-1], query, prompts, lambda q, a: self.features(q, a, sentence, jitter)) + left[:, -1:]
        return score + match(context, query, prompts, lambda _, a: lookup(self.own, a)) if self.ids else score


class MLP(Family):
    """Two hidden layers over context and features together."""

    width = 128

    def __init__(
        self, inputs: Standardise, user_dim: int, features: Features, rewards: Standardise | None, ids: bool
    ) -> None:
        super().__init__(inputs, user_dim, features, rewards, ids)
        self.layers = nn.ModuleDict(
            {"context": Dense(len(inputs.mean), 64), "prompt": Dense(features.dim, 64), "top": mlp(64, 32, 1)}
        )
        self.own = nn.Parameter(torch.zeros(self.n_prompts * ids, 64))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        side = self.layers["prompt"](self.features(obs[:, self.user_dim :], prompts, sentence, jitter))
        side = side + _own(self.own, prompts) if self.ids else side
        state = self.layers["context"](self.inputs(obs))[:, None] + side
        return self.layers["top"](silu(state, inplace=True))[:, :, 0]


class Towers(Family):
    """A deep tower over the user, dotted with one over query and features."""

    width = 16

    def __init__(
        self, inputs: Standardise, user_dim: int, features: Features, rewards: Standardise | None, ids: bool
    ) -> None:
        super().__init__(inputs, user_dim, features, rewards, ids)
        query_dim = len(inputs.mean) - user_dim
        towers = {"user": mlp(user_dim, 128, 128, 32), "query": Dense(query_dim, 64), "prompt": Dense(features.dim, 64)}
        self.layers = nn.ModuleDict({**towers, "top": mlp(64, 64, 32)})
        self.own = nn.Parameter(torch.zeros(self.n_prompts * ids, 64))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        top: Any = self.layers["top"]
        split, middle, last = self.user_dim, top[0], top[2]

        def tower(query: Tensor, prompts: Tensor) -> Tensor:
            side = self.layers["prompt"](self.features(query, prompts, sentence, jitter))
            side = side + _own(self.own, prompts) if self.ids else side
            standard = (query - self.inputs.mean[split:]) / self.inputs.scale[split:]
            return silu(middle(silu(self.layers["query"](standard)[:, None] + side, inplace=True)), inplace=True)

        # The second tower's last layer is linear, so it is applied to the one user and not to every prompt.
        user = self.layers["user"](self.inputs(obs)[:, :split])
        return match(user @ last.weight, obs[:, split:], prompts, tower) + user @ last.bias[:, None]


def _own(table: Tensor, prompts: Tensor) -> Tensor:
    # Scaled down, so that what is particular to a prompt is learned later than what prompts share.
    return 0.3 * lookup(table, prompts)


class Blend(FittedModel):
    """A weighted sum of models. Each one's level, its mean over `reference` prompts, has a weight of its own."""

    def __init__(self, models: list[FittedModel], effect: list[float], level: list[float], reference: Tensor) -> None:
        super().__init__()
        self.models, self.effect, self.level = nn.ModuleList(models), effect, level
        writers = {(part.stand_in, part.user_dim) for part in models if isinstance(part, Family) and part.stand_in}
        self.writer = writers.pop() if len(writers) == 1 else None
        self.reference, self.obs_dim, self.n_prompts = (
            buffer(reference),
            models[0].obs_dim,
            models[0].n_prompts,
        )

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, jitter: Tensor | None = None
    ) -> Tensor:
        if len(obs) == 1 and sentence is None and jitter is None and self.writer:
            # Serving one request: the models share their sentences.
            stand_in, user_dim = self.writer
            sentence = stand_in.mean(obs[:, user_dim:], prompts)
        total = obs.new_full((len(obs), prompts.shape[1]), self.level[-1])
        for model, effect, level in zip(self.models, self.effect, self.level, strict=False):
            total.add_(model(obs, prompts, sentence, jitter), alpha=effect)
            if level != effect:
                total += (level - effect) * model(obs, self.reference).mean(1, keepdim=True)
        return total

    def ranking(self) -> "Blend":
        """Orders prompts alike, and skips the levels, which do not change the order."""
        return Blend(list(self.models), self.effect, [*self.effect, 0.0], self.reference)  # type: ignore[arg-type]
