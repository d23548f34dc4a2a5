"""The part of a sentence that its query and its prompt simply add up to."""

from typing import NamedTuple

import torch
from torch import Tensor

from offline_prompts_learners.nn.layers import append_one

_ROUNDS = 4  # Of fitting the queries' part and the prompts' in turn. They are nearly independent, so few suffice.
_PENALTIES = torch.logspace(-6, 3, 19, dtype=torch.double)  # Each times the features' mean sum of squares.
_MIN_SPARE_ROWS = 1e-3
_PRIOR_GROUPS = 4  # A dimension's variance between groups is drawn to that of all dimensions, as by this many more.
_TINY = 1e-9  # Keeps ratios of variances finite.


class Additive(NamedTuple):
    linear: Tensor  # (query_dim, dim)
    offset: Tensor  # (n_prompts, dim)
    residual: Tensor  # (n, dim), as it would be had the row not been used for its prompt's offset
    of_query: Tensor  # (n, dim): the part of `residual` that other rows of the same query share


def fit_additive(query: Tensor, label: Tensor, action: Tensor, target: Tensor, prompt_features: Tensor) -> Additive:
    """Fits target = query @ linear + offset[action]. Rows of one query have the same (n,) `label`.

    Each offset is a random effect: its rows' mean, shrunk towards a linear function of the prompt's features. Queries
    that recur have one too, so that prompts are compared within a query.
    """
    count = action.bincount(minlength=len(prompt_features))[:, None].float()
    logged = count[:, 0] > 0
    prompt_features = append_one(prompt_features)
    on_query = _Ridge(query)
    on_prompt = _Ridge(prompt_features[logged])
    offset = target.new_zeros(len(prompt_features), target.shape[1])
    for _ in range(_ROUNDS):
        rest = target - offset[action]
        linear = on_query(rest)
        explained = query @ linear
        of_query = random_effects(rest - explained, label)[1]
        rest = target - explained - of_query
        mean = torch.zeros_like(offset).index_add_(0, action, rest) / count.clamp_min(1)
        prior = prompt_features @ on_prompt(mean[logged])
        surprise = rest - prior[action]
        effect, of_others = random_effects(surprise, action, len(offset))
        offset = prior + effect
    return Additive(linear, offset, surprise - of_others + of_query, of_query)


def variance_components(values: Tensor, deviations: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Each dimension's variance within and between groups of (n, dim) `values`, given `deviations` from their means.

    Only repeats within a group tell the two apart. Without any, all of it is taken to be between groups.
    """
    within = deviations.square().sum(0) / max(len(values) - groups, 1)
    total = values.square().mean(0)
    between = total - within
    usual = total * between.sum() / total.sum().clamp_min(_TINY)
    return within, ((groups * between.clamp_min(0) + _PRIOR_GROUPS * usual) / (groups + _PRIOR_GROUPS)).clamp_min(_TINY)


def random_effects(values: Tensor, group: Tensor, groups: int = 0) -> tuple[Tensor, Tensor]:
    """Each group's shrunken mean of the (n, dim) `values`, and for each row that of its group's other rows."""
    count = group.bincount(minlength=groups)[:, None].float()
    total = values.new_zeros(len(count), values.shape[1]).index_add_(0, group, values)
    own_total = total[group]
    within, between = variance_components(values, values - own_total / count[group], int((count > 0).sum()))
    prior_rows = within / between + _TINY  # How many rows the prior is worth.
    others = count[group] - 1
    return total / (count + prior_rows), (own_total - values) * (others > 0) / (others + prior_rows)


class _Ridge:
    """Ridge regression on (n, d) `features`, with the penalty that does best by generalised cross-validation."""

    def __init__(self, features: Tensor) -> None:
        self.features = features
        squares, self.vectors = torch.linalg.eigh((features.T @ features).double())
        self.squares = squares.clamp_min(0)
        self.penalties = _PENALTIES.to(features.device)[:, None] * (self.squares.sum() / max(len(squares), 1) + 1)

    def __call__(self, values: Tensor) -> Tensor:
        """(d, dim) slopes for (n, dim) `values`."""
        moment = self.vectors.T @ (self.features.T @ values).double()
        inverse = 1 / (self.squares + self.penalties)
        explained = (inverse * (2 - self.squares * inverse)) @ moment.square().sum(1)
        spare = (len(values) - inverse @ self.squares).clamp_min(_MIN_SPARE_ROWS)
        best = ((values.square().sum().double() - explained).clamp_min(0) / spare**2).argmin()
        return (self.vectors @ (inverse[best, :, None] * moment)).float()
