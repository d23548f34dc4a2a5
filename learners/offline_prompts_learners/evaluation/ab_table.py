"""The plain A/B test: each prompt's value for everyone, on all rows, from the strata in which prompts ran together."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.evaluation.estimate import Estimate
from offline_prompts_learners.evaluation.intervals import Error, Picked, Range, unsupported_bias
from offline_prompts_learners.evaluation.noise import MIN_EFFECTIVE_ROWS, Noise, effective_size
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.nn.ridge import ridge
from offline_prompts_learners.nn.sampling import assign_folds, seeded

FEW_PROMPTS = 100  # With more, the strata's levels are taken as known: each rests on far more rows than any prompt.
CONFIDENCE = 0.95
_FOLDS = 5
_CLEARLY = 2.5  # Standard errors.
_SAME_MIX = 1e-3  # Mixes that differ on less of the traffic differ by rounding, as logged propensities do.
_LUCK_DRAWS = 2000
_MAX_ADJUSTED_FEATURES = 500  # The regression is cubic in them.
_ROWS_AT_ONCE = 2**14


class ABTable:
    """`value` is (n_prompts,), at the logs' average level. It is NaN for a prompt with no rows.

    A prompt is `comparable` if it ran beside the latest prompts, or beside others that did. It is `bygone` if it
    was logged, and nothing links it to any prompt of the latest period.
    """

    def __init__(self, study: Study) -> None:
        data = study.data
        two_way = study.two_way
        self.study = study
        self.rewards = Range.of_rewards(data.logs)
        self._offset = float(data.reward_scaler.mean)  # Left out until the end, so that it costs no precision.
        outcome = data.logs.reward - self._offset
        outcome = outcome - _explained_by_context(data, self._fit(outcome)[2])
        effect, level, self._residual = self._fit(outcome)

        logged = two_way.prompt_link >= 0
        self._noise = Noise.of(self._residual, data.design.cluster, self.rewards.span, logged.sum() + len(level) - 1)
        latest_links = two_way.prompt_link[data.logs.action[study.is_latest]]
        self.comparable = two_way.prompt_link == np.bincount(latest_links).argmax()
        self.bygone = logged & ~np.isin(two_way.prompt_link, latest_links)
        # Each stratum's share of the rows in its linked set.
        sizes = np.bincount(two_way.stratum, data.row_weight)
        self._stratum_share = sizes / np.bincount(two_way.stratum_link, sizes)[two_way.stratum_link]
        mean_level = np.bincount(two_way.stratum_link, self._stratum_share * level)
        self._effect = np.where(logged, effect + mean_level[two_way.prompt_link], np.nan)
        self.value = self._effect + self._offset

    def estimate(self, shares: np.ndarray, baseline: np.ndarray | None, picked: Picked) -> Estimate:
        """The value of giving everyone the prompts at these (n_prompts,) `shares`, less that of the `baseline` ones."""
        if baseline is not None and np.abs(shares - baseline).sum() / 2 < _SAME_MIX:
            shares = baseline
        value, unsupported, mix, bias = self._side(shares)
        if baseline is None:
            coefficient = self.study.two_way.coefficients(mix, self._strata_of(int(self.comparable.argmax())))
            value += self._offset
        else:
            baseline_value, _, baseline_mix, baseline_bias = self._side(baseline)
            coefficient = self.study.two_way.coefficients(mix - baseline_mix)
            value -= baseline_value
            bias = bias + baseline_bias[::-1]
        error = replace(self._error(coefficient, slice(None)), below=bias[0], above=bias[1], picked=picked)
        return Estimate(
            *error.interval(float(value), CONFIDENCE, self.rewards, is_gain=baseline is not None),
            method="ab_table",
            effective_rows=effective_size(self.study.two_way.weight * mix[self.study.two_way.prompt] / self._totals),
            unsupported=unsupported,
            explores=self.study.explores,
            standard_error=error.standard_error,
        )

    def ranking(self) -> np.ndarray:
        """(n_prompts,) posterior means under a normal prior, less the mean reward.

        A lucky prompt with few rows does not lead these.
        """
        mean, trust = self._prior
        return mean + trust * np.nan_to_num(self._effect - mean)

    def ranking_variances(self) -> np.ndarray:
        """(n_prompts,): the posterior variances that go with `ranking`, or infinity for a prompt with too few rows."""
        _, trust = self._prior
        return np.where(trust > 0, trust, 1) * self._variances

    def beaten(self, candidates: np.ndarray) -> np.ndarray:
        """(candidates,) of bool: those whose own rows clearly did worse than those of the best by `ranking`."""
        best = candidates[self.ranking()[candidates].argmax()]
        error = np.sqrt(self._variances[candidates] + self._variances[best])
        return self._effect[best] - self._effect[candidates] > _CLEARLY * error

    def picking(self, candidates: np.ndarray, best: int) -> Picked:
        """What it means to take `best` of the `candidates`, with these rows in view.

        Its rivals are those whose intervals reach its own. Its luck is at most that of `ranking`'s own winners in
        simulated reruns.
        """
        _, trust = self._prior
        ranking = self.ranking()[candidates]
        lower, upper = self._bounds
        rivals = max(1, int(np.count_nonzero(~(upper[candidates] < lower[best]))))
        noise = np.random.default_rng(0).normal(size=(_LUCK_DRAWS, len(candidates)))
        spread = np.where(trust > 0, self._variances, 0)[candidates] ** 0.5 * trust[candidates]
        winners = (ranking + spread * noise).argmax(1)
        luck = noise[np.arange(_LUCK_DRAWS), winners] - noise[:, ranking.argmax()]  # The second only cancels noise.
        return Picked(rivals, max(0.0, float(luck.mean())) if self._residual.any() else 0.0)

    def frame(self, reference: np.ndarray) -> pd.DataFrame:
        """Each prompt's value, and its lift over the `reference` shares. Each column's intervals all hold at once."""
        lower, upper = self._bounds
        reference_value, _, reference_mix, _ = self._side(reference)
        lift = np.where(self.comparable, self._effect - reference_value, np.nan)
        errors = self._errors
        if len(lift) <= FEW_PROMPTS:
            coefficients = (self.study.two_way.coefficients(row - reference_mix) for row in np.eye(len(lift)))
            errors = [self._error(coefficient, slice(None)) for coefficient in coefficients]
        margin = self._margins(errors)
        rows = np.bincount(self.study.two_way.prompt, minlength=len(lift))
        columns = {"rows": rows, "rated": rows, "value": self.value, "lower": lower, "upper": upper, "lift": lift}
        span = self.rewards.span
        return pd.DataFrame(columns).assign(
            lift_lower=(lift - margin).clip(-span), lift_upper=(lift + margin).clip(max=span)
        )

    @cached_property
    def _errors(self) -> list[Error]:
        """Of each prompt's value."""
        two_way = self.study.two_way
        counts = np.bincount(two_way.prompt, minlength=two_way.n_prompts)
        errors = [Error(variance=np.inf, degrees_of_freedom=1)] * two_way.n_prompts
        own_rows = np.split(two_way.prompt.argsort(kind="stable"), counts.cumsum()[:-1])
        for prompt in np.flatnonzero(counts >= MIN_EFFECTIVE_ROWS):
            if two_way.n_prompts <= FEW_PROMPTS:
                coefficient = two_way.coefficients(np.eye(two_way.n_prompts)[prompt], self._strata_of(int(prompt)))
                errors[prompt] = self._error(coefficient, slice(None))
            else:
                weight = two_way.weight[own_rows[prompt]]
                errors[prompt] = self._error(weight / weight.sum(), own_rows[prompt])
        return errors

    @cached_property
    def _prior(self) -> tuple[float, np.ndarray]:
        """The prompts' common mean, and for each the weight of its own rows against that."""
        variance = self._variances
        known = ~self.bygone & np.isfinite(variance) & (variance > 0)
        if not known.any():
            return 0.0, np.where(np.isfinite(variance), 1.0, 0.0)
        mean = np.average(self._effect[known], weights=1 / variance[known])
        # The prompts' true spread, by the method of moments, but no less than the best of them is known to.
        spread = np.average((self._effect[known] - mean) ** 2 - variance[known], weights=1 / variance[known])
        spread = max(spread, variance[known].min())
        return float(mean), np.where(known, spread / (spread + variance), 0)

    @cached_property
    def _variances(self) -> np.ndarray:
        return np.array([error.variance for error in self._errors])

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        margin = self._margins(self._errors)
        lower = np.minimum(self.value, (self.value - margin).clip(self.rewards.low))
        return lower, np.maximum(self.value, (self.value + margin).clip(max=self.rewards.high))

    @property
    def _totals(self) -> np.ndarray:
        """(n,): the total weight of each row's prompt."""
        two_way = self.study.two_way
        return np.bincount(two_way.prompt, two_way.weight)[two_way.prompt]

    def _margins(self, errors: list[Error]) -> np.ndarray:
        """By Bonferroni's inequality."""
        risk = (1 - CONFIDENCE) / 2 / np.count_nonzero(~np.isnan(self.value))
        return np.array([error.margin(risk) if error.variance < np.inf else np.inf for error in errors])

    def _fit(self, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        two_way = self.study.two_way
        effect, level = two_way.fit(outcome)
        return effect, level, outcome - effect[two_way.prompt] - level[two_way.stratum]

    def _strata_of(self, prompt: int) -> np.ndarray:
        two_way = self.study.two_way
        return self._stratum_share * (two_way.stratum_link == two_way.prompt_link[prompt])

    def _side(self, shares: np.ndarray) -> tuple[float, float, np.ndarray, np.ndarray]:
        """The value less the offset, the unsupported share, the supported shares scaled up, and (below, above)."""
        mix = shares * self.comparable
        unsupported = float(np.clip(np.round(1 - mix.sum(), 6), 0, 1))
        mix = mix / mix.sum() if mix.any() else self.comparable / self.comparable.sum()
        value = float(mix @ np.nan_to_num(self._effect))
        return value, unsupported, mix, np.array(unsupported_bias(unsupported, value + self._offset, self.rewards))

    def _error(self, coefficient: np.ndarray, rows: np.ndarray | slice) -> Error:
        noise = self._noise if isinstance(rows, slice) else self._noise.take(rows)
        variance = max(noise.pooled(coefficient), noise.sandwich(coefficient * self._residual[rows]))
        return Error(
            variance=variance if self.study.estimable else np.inf,
            degrees_of_freedom=noise.degrees_of_freedom(coefficient),
        )


def _explained_by_context(data: Data, residual: np.ndarray) -> np.ndarray:
    """(n,), with a mean of 0: a cross-fitted ridge regression of `residual` on the features. It only removes noise."""
    width = data.obs.shape[1]
    if not 0 < width <= _MAX_ADJUSTED_FEATURES or not residual.any():
        return np.zeros(len(data))
    features = data.obs_scaler(data.obs)
    scale = residual.std()
    target = to_tensor(residual / scale, data.device).float()
    weight = torch.ones_like(target) if data.weight is None else data.weight
    fold, _ = assign_folds(data.rows, _FOLDS, seeded(0), data.unit)

    # Each fold's weighted products of [features, target], from which those of all other folds follow.
    products = torch.zeros(_FOLDS, width + 1, width + 1, dtype=torch.double, device=data.device)
    for index in range(_FOLDS):
        for rows in data.rows[fold == index].split(_ROWS_AT_ONCE):
            both = torch.cat([features[rows], target[rows, None]], 1).double()
            products[index] += (both * weight[rows, None]).T @ both
    explained = torch.zeros_like(target)
    for index, others in enumerate(products.sum(0) - products):
        gram = others[None, :-1, :-1]
        moment = others[None, :-1, -1]
        square = float(others[-1, -1])
        if square > 0:
            group = torch.zeros(width, dtype=torch.long, device=data.device)
            slopes = ridge(gram, moment, square, float(weight[fold != index].sum()), group).mean[0]
            explained[fold == index] = features[fold == index] @ slopes.float()
    values = scale * explained.double().cpu().numpy()
    return values - np.average(values, weights=data.row_weight)
