"""The three shapes of reward model. Stored policies depend on every size and constant here."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from offline_prompts_learners.models.reward.base import ScoreModel
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.nn.layers import Dense, append_one, buffer, dot_with_prompts, lookup, mlp, order_by_query
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import stored_as

_HIDDEN = 64
_TOP = 32  # The width of the last hidden layer, and of the towers' outputs.
_USER_HIDDEN = 128  # The user's tower runs once a row and not once a prompt, so it can be wider.
_OWN_SCALE = 0.3  # Under 1, so that what is particular to a prompt is learned later than what prompts share.
_NUMBERS_AT_ONCE = 2**21  # Few enough to stay in the processor's cache.
_MIN_ROWS_AT_ONCE = 32


@stored_as("Features")
class Features(nn.Module):
    """What a model sees of a prompt: its `embedding` (which may have no columns), then any sentence it writes.

    If `centred`, that is less the query's average sentence, which leaves only what the prompt adds.
    """

    def __init__(self, embedding: Tensor, stand_in: SentenceModel | None, centred: bool) -> None:
        super().__init__()
        self.embedding = buffer(embedding)
        self.stand_in = stand_in  # The sentence model, under the name that the policy format has for it.
        self.centred = centred
        self.dim = embedding.shape[1] + (stand_in.dim if stand_in else 0)

    def forward(
        self, query: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """(b or 1, k, dim)"""
        if self.stand_in is None:
            return lookup(self.embedding, prompts)
        if sentence is None:
            sentence = self.stand_in.mean(query, prompts)
            sentence = sentence if noise is None else sentence + noise
        if self.centred:
            sentence = sentence - self.stand_in.mean_over_prompts(query)
        if not self.embedding.shape[1]:
            return sentence
        return torch.cat([lookup(self.embedding, prompts).expand(len(sentence), -1, -1), sentence], -1)


class Family(ScoreModel):
    """A `score` of the context and the prompt's `features`, less each prompt's `penalty`.

    With `ids`, each prompt also has weights of its own, in `own`.
    """

    own: Tensor
    numbers_per_pair = 1  # Held for each row and prompt while scoring.
    steps = 0  # Of gradient descent, that the fit took.

    def __init__(
        self, inputs: Standardise, user_dim: int, features: Features, rewards: Standardise | None, ids: bool
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.user_dim = user_dim
        self.features = features
        self.rewards = rewards
        self.ids = ids
        self.obs_dim = len(inputs.mean)
        self.n_prompts = len(features.embedding)
        self.penalty = buffer(torch.zeros(self.n_prompts))
        self._make_weights(len(inputs.mean), self.n_prompts if ids else 0)

    def _make_weights(self, obs_dim: int, own_rows: int) -> None:
        raise NotImplementedError

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """(b, k)"""
        raise NotImplementedError

    def forward(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        rows_at_once = max(_MIN_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // (prompts.shape[1] * self.numbers_per_pair))
        if len(obs) <= rows_at_once:
            score = self.score(obs, prompts, sentence, noise)
        else:
            score = torch.empty(len(obs), prompts.shape[1], device=obs.device)
            for rows in order_by_query(obs[:, self.user_dim :]).split(rows_at_once):
                score[rows] = self.score(obs[rows], *of_rows(rows, prompts, sentence), noise)
        return self._as_reward(score) - self.penalty.take(prompts)


def of_rows(rows: Tensor, prompts: Tensor, sentence: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A model's `prompts` and `sentence` arguments, for some of its rows."""
    return prompts if len(prompts) == 1 else prompts[rows], None if sentence is None else sentence[rows]


@stored_as("Bilinear")
class Bilinear(Family):
    """[x, 1] weight [z, 1] + [x, 1] own[a], for context x and features z."""

    def _make_weights(self, obs_dim: int, own_rows: int) -> None:
        self.weight = buffer(torch.zeros(obs_dim + 1, self.features.dim + 1))
        self.own = buffer(torch.zeros(own_rows, obs_dim + 1))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        def features(query: Tensor, prompts: Tensor) -> Tensor:
            return self.features(query, prompts, sentence, noise)

        def own(query: Tensor, prompts: Tensor) -> Tensor:
            return lookup(self.own, prompts)

        context = append_one(self.inputs(obs))
        query = obs[:, self.user_dim :]
        taste = context @ self.weight
        score = dot_with_prompts(taste[:, :-1], features, query, prompts) + taste[:, -1:]
        return score + dot_with_prompts(context, own, query, prompts) if self.ids else score


class Network(Family):
    """A family that is trained by gradient descent."""

    layers: nn.ModuleDict

    def trained_part(self) -> nn.Module:
        """Its own weights, without those of the sentence model."""
        return nn.ModuleList([self.layers, nn.ParameterList([self.own])])

    def _prompt_state(self, query: Tensor, prompts: Tensor, sentence: Tensor | None, noise: Tensor | None) -> Tensor:
        """(b or 1, k, hidden)"""
        state = self.layers["prompt"](self.features(query, prompts, sentence, noise))
        return state + _OWN_SCALE * lookup(self.own, prompts) if self.ids else state


@stored_as("MLP")
class MLP(Network):
    """Two hidden layers over context and features together, like the paper's model (Appendix C.1)."""

    numbers_per_pair = 2 * _HIDDEN

    def _make_weights(self, obs_dim: int, own_rows: int) -> None:
        self.layers = nn.ModuleDict()
        self.layers["context"] = Dense(obs_dim, _HIDDEN)
        self.layers["prompt"] = Dense(self.features.dim, _HIDDEN)
        self.layers["top"] = mlp(_HIDDEN, _TOP, 1)
        self.own = nn.Parameter(torch.zeros(own_rows, _HIDDEN))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        context = self.layers["context"](self.inputs(obs))
        state = context[:, None] + self._prompt_state(obs[:, self.user_dim :], prompts, sentence, noise)
        return self.layers["top"](silu(state, inplace=True))[:, :, 0]


@stored_as("Towers")
class Towers(Network):
    """A deep tower over the user, dotted with one over query and features."""

    numbers_per_pair = 16  # Under its width, since rows with the same query share the second tower.

    def _make_weights(self, obs_dim: int, own_rows: int) -> None:
        self.layers = nn.ModuleDict()
        self.layers["user"] = mlp(self.user_dim, _USER_HIDDEN, _USER_HIDDEN, _TOP)
        self.layers["query"] = Dense(obs_dim - self.user_dim, _HIDDEN)
        self.layers["prompt"] = Dense(self.features.dim, _HIDDEN)
        self.layers["top"] = mlp(_HIDDEN, _HIDDEN, _TOP)
        self.own = nn.Parameter(torch.zeros(own_rows, _HIDDEN))

    def score(
        self, obs: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        top: Any = self.layers["top"]
        middle, _, last = top

        def tower(query: Tensor, prompts: Tensor) -> Tensor:
            """(b, k, hidden): the second tower, short of its last layer."""
            query_state = self.layers["query"](self.inputs.from_column(self.user_dim, query))
            state = query_state[:, None] + self._prompt_state(query, prompts, sentence, noise)
            return silu(middle(silu(state, inplace=True)), inplace=True)

        # That last layer is linear, so it is applied to the one user and not to every prompt.
        user = self.layers["user"](self.inputs(obs)[:, : self.user_dim])
        return dot_with_prompts(user @ last.weight, tower, obs[:, self.user_dim :], prompts) + user @ last.bias[:, None]
