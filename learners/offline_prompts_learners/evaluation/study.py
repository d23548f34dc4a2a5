"""Logs made ready for comparing prompts: their design, their propensities, and their rewards less time's effect."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import fdtrc
from torch import Tensor

from offline_prompts.bandit import chunks
from offline_prompts_learners.data import Data, as_effective_rows, to_tensor
from offline_prompts_learners.design import Design
from offline_prompts_learners.design.two_way import TwoWay
from offline_prompts_learners.evaluation.noise import Noise
from offline_prompts_learners.evaluation.support import explores, propensities_are_estimable
from offline_prompts_learners.limits import Limits
from offline_prompts_learners.models.logging_policy import (
    ClonedLogging,
    ContextFreeLogging,
    GivenLogging,
    JoinedLogging,
    LoggingModel,
    fit_logging,
)
from offline_prompts_learners.models.withheld import find_withheld, rules_behind
from offline_prompts_learners.nn.sampling import independent
from offline_prompts_learners.policies import TorchPolicy

_ROWS_PER_BLOCK = 250  # Of time, whose level is then known to a sixteenth of the reward's standard deviation.
_MAX_BLOCKS = 32
_RISK = 0.01  # Of taking chance for an effect of time.
_MAX_MENUS = 8  # Sets of offered prompts that get strata of their own. The rarer ones share one.
_EVEN_TOTAL = 1.05  # The prompts' mean propensities add up to 1 if the context plays no part, and else to more.
_ROWS_TO_TRUST_A_CLONE = 100  # For each prompt. With fewer, the clone's own errors would pass for a hidden cause.


class OwnLogs(NamedTuple):
    """What is known, and need not be inferred, of logs that our server wrote."""

    withheld: np.ndarray  # (n, n_prompts) of bool: by the policy's own rules
    every_attribute: bool  # Whether all that swayed the choice is among the features.


@dataclass(frozen=True, eq=False)
class Study:
    """`data` has the design, the rewards less each time's level, and weights that keep a fit from being confounded."""

    data: Data
    logging: LoggingModel
    propensity: Tensor  # (n,), logged or estimated
    limits: Limits  # What the logs withheld.
    two_way: TwoWay
    latest_shares: np.ndarray | None  # (n_prompts,): the latest logging policy, if it treats everyone alike
    latest_clones: list[TorchPolicy]  # Imitations of it if it does not, and had rows enough to imitate.
    cloned: bool  # Whether the other prompts' probabilities are a clone's guess.
    explores: bool
    estimable: bool  # Whether the propensities are known, or could be estimated.

    @classmethod
    @torch.no_grad()
    def of(cls, data: Data, seed: int, own_logs: OwnLogs | None = None) -> Self:
        """Fits no model of the context's effect on reward."""
        data = replace(data, design=Design.of(data.logs))
        data, limits = _with_withheld(data) if own_logs is None else _as_recorded(data, own_logs.withheld)
        confounded = own_logs is None or not own_logs.every_attribute
        logging = fit_logging(data, independent(seed, "logging"))
        propensity = logging.propensities()
        periods = logging.parts if isinstance(logging, JoinedLogging) else [logging]

        balance = data.row_weight * _balancing_weights(data, propensity.double().cpu().numpy())
        block = _time_blocks(data, balance)
        two_way = TwoWay(data.logs.action, _crossed(block, _menus(data)), balance, data.n_prompts)
        adjusted = data
        if block.any():
            level = two_way.fit(data.logs.reward)[1][two_way.stratum]
            adjusted = data.with_rewards(data.logs.reward - level + np.average(level, weights=data.row_weight))
            adjusted = replace(adjusted, levelled=True)
        return cls(
            data=replace(adjusted, weight=_fitting_weights(adjusted, logging if confounded else None, propensity)),
            logging=logging,
            propensity=propensity,
            limits=limits,
            two_way=two_way,
            latest_shares=_shares_if_context_free(periods[-1]),
            latest_clones=_trusted_clones(periods[-1]),
            cloned=not all(isinstance(one, ContextFreeLogging | GivenLogging) for one in periods),
            explores=explores(data, propensity, logging.reads_context, independent(seed, "explores")),
            estimable=propensities_are_estimable(data),
        )

    def take(self, rows: np.ndarray) -> Self:
        """For estimates on some of the rows, given as a mask. `two_way` stays that of all rows."""
        if rows.all():
            return self
        indices = self.data.rows[to_tensor(rows, self.data.device)]
        data = self.data.take(indices)
        logging = JoinedLogging(data, [self.logging], torch.zeros_like(indices), indices)
        return replace(self, data=data, logging=logging, propensity=self.propensity[indices])

    @property
    def is_latest(self) -> np.ndarray:
        """(n,): the rows of the latest period."""
        return self.data.design.period == self.data.design.period.max()

    @property
    def policy_has_run(self) -> bool:
        """Whether the latest rows were mostly some policy's first choices, after a period with other choices."""
        propensity = self.data.logs.propensity
        if propensity is None or self.data.design.n_periods == 1:
            return False
        return bool(0.5 < np.median(propensity[self.is_latest]) < 1)

    @property
    def latest_mix(self) -> np.ndarray:
        """(n_prompts,): each prompt's share of the requests in that period."""
        data = self.data
        latest = self.is_latest
        requests = np.bincount(data.logs.action[latest], data.row_weight[latest], data.n_prompts)
        return requests / requests.sum()


def _with_withheld(data: Data) -> tuple[Data, Limits]:
    """What was withheld throughout, or at least in the latest period; and the data with what each row was offered."""
    limits = find_withheld(data)
    in_force = [(limits, data.rows)]
    if data.design.n_periods > 1:
        latest = data.rows[to_tensor(data.design.period == data.design.period.max(), data.device)]
        of_late = find_withheld(data.take(latest), among_others=True)
        in_force.append((of_late, latest))
        limits = limits.plus(of_late)
    if not len(limits.prompt):
        return data, limits
    offered = torch.ones(len(data), data.n_prompts, dtype=torch.bool, device=data.device)
    for rules, rows in in_force:
        for part in chunks(len(rows), data.n_prompts):
            offered[rows[part]] &= ~rules.withheld(data.obs[rows[part]])
    offered[data.rows, data.action] = True  # Only one row of each unit was searched.
    return replace(data, offered=offered if data.offered is None else offered & data.offered), limits


def _as_recorded(data: Data, withheld: np.ndarray) -> tuple[Data, Limits]:
    """As `_with_withheld`. What a request itself did not allow makes no rule."""
    limits = rules_behind(data, withheld)
    if not withheld.any():
        return data, limits
    offered = to_tensor(~withheld, data.device)
    return replace(data, offered=offered if data.offered is None else offered & data.offered), limits


def _shares_if_context_free(logging: LoggingModel) -> np.ndarray | None:
    if not isinstance(logging, ContextFreeLogging | GivenLogging) or logging.reads_context:
        return None
    shares = logging(logging.data.rows[:1], logging.data.prompts)[0].double()
    return (shares / shares.sum()).cpu().numpy()


def _trusted_clones(logging: LoggingModel) -> list[TorchPolicy]:
    enough = len(logging.data) >= _ROWS_TO_TRUST_A_CLONE * logging.data.n_prompts
    return logging.clones if isinstance(logging, ClonedLogging) and enough else []


def _balancing_weights(data: Data, propensity: np.ndarray) -> np.ndarray:
    """(n,) inverse propensities, under which no prompt's rows are special, scaled to count each row's precision."""
    action = data.logs.action
    weight = np.empty(len(data))
    for period in range(data.design.n_periods):
        rows = data.design.period == period
        usual = np.bincount(action[rows], propensity[rows]) / np.bincount(action[rows]).clip(1)
        if usual.sum() <= _EVEN_TOTAL:
            weight[rows] = usual[action[rows]] / propensity[rows]
        else:
            weight[rows] = as_effective_rows(1 / propensity[rows])
    return weight


def _time_blocks(data: Data, balance: np.ndarray) -> np.ndarray:
    """(n,): the periods, cut into short blocks if the rewards show an effect of time within them."""
    logs = data.logs
    period = data.design.period
    if logs.time is None and not period.any():
        return period
    time = np.arange(len(data)) if logs.time is None else logs.time
    count = min(_MAX_BLOCKS, len(data) // _ROWS_PER_BLOCK)
    block = _crossed(period, np.searchsorted(np.sort(time)[np.arange(1, count) * len(data) // count], time, "right"))
    added = block.max() - period.max()
    spare = len(data) - len(np.unique(logs.action)) - block.max()
    coarse, fine = (_unexplained(data, strata, balance) for strata in (period, block))
    if added and spare > 0 and fine > 0 and fdtrc(added, spare, max(coarse - fine, 0) / added / (fine / spare)) < _RISK:
        return block
    return period


def _unexplained(data: Data, stratum: np.ndarray, balance: np.ndarray) -> float:
    reward = data.reward.double().cpu().numpy()
    effect, level = TwoWay(data.logs.action, stratum, balance, data.n_prompts).fit(reward)
    return float(balance @ (reward - effect[data.logs.action] - level[stratum]) ** 2)


def _menus(data: Data) -> np.ndarray:
    """(n,): labels for the commonest sets of offered prompts, so that a group's own level is no prompt's effect."""
    if data.offered is None:
        return np.zeros(len(data), np.int64)
    packed = np.packbits(data.offered.cpu().numpy(), axis=1)
    _, _, menu, counts = np.unique_all(np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0])
    return np.argsort(np.argsort(-counts, kind="stable")).clip(max=_MAX_MENUS)[menu]


def _crossed(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.unique_inverse(one * (other.max() + 1) + other)[1]


def _fitting_weights(data: Data, logging: LoggingModel | None, propensity: Tensor) -> Tensor | None:
    """(n,): weights under which a regression on context and prompt is neither confounded nor too sure of itself."""
    weight = np.ones(len(data))
    if logging and (not logging.reads_context or len(data) >= _ROWS_TO_TRUST_A_CLONE * data.n_prompts):
        # Whatever moved the propensities beyond the context, such as unlogged time, may have moved the rewards too.
        weight = (logging.by_context() / propensity).double().cpu().numpy().clip(max=len(data) ** 0.5)
    weight = as_effective_rows(weight * data.row_weight)
    if (unit := data.design.unit) is not None:
        # A unit's m rows, with correlation rho, are worth m / (1 + (m - 1) rho) independent ones.
        noise = Noise.of(data.reward.double().cpu().numpy(), unit, span=1.0)
        weight /= 1 + (np.bincount(unit)[unit] - 1) * noise.between / noise.variance
    return None if np.allclose(weight, 1, atol=1e-3) else to_tensor(weight, data.device).float()
