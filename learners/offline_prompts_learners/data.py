"""Logs as tensors. Nothing changes them once they are made.

Shapes throughout the package: n rows in the logs, b rows in a batch, and k prompts in play. `rows` is (b,) indices.
`prompts` is indices too: (1, k) if all rows share them, and else (b, k). The very object `data.prompts` means all of
them in order, which saves looking each one up.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from offline_prompts.bandit import chunks
from offline_prompts.fingerprint import Fingerprint
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.design import Design
from offline_prompts_learners.nn.layers import order_by_query
from offline_prompts_learners.nn.sampling import draw_rows
from offline_prompts_learners.nn.scaling import Standardise, standardised

Table = Callable[[Tensor, Tensor], Tensor]  # From rows and prompts to (b, k) numbers.

MANY_PROMPTS = 4096  # Above this, sums over prompts run on samples.
_MAX_TABLE = 2**26  # Entries of a rows-by-prompts table that is kept between steps: 256 MB.
_IMPLAUSIBLE = 1e-3  # A propensity is a fault if logs of this size had less chance than this of holding one so small.
_MAX_IMPLAUSIBLE_SHARE = 0.05  # More are no stray faults: the column means something else.


@dataclass(frozen=True, eq=False)
class Data:
    """Everything that can be had from the logs without fitting a model."""

    logs: LoggedDataset
    obs: Tensor  # (n, user_dim + query_dim), as logged. Models standardise it themselves.
    action: Tensor  # (n,)
    reward: Tensor  # (n,), in standard units
    propensity: Tensor | None  # (n,), if logged
    prompt_features: Tensor  # (n_prompts, prompt_dim): the embeddings, in standard units
    obs_scaler: Standardise
    reward_scaler: Standardise
    rows: Tensor  # (n,): all of them
    prompts: Tensor  # (1, n_prompts): all of them
    fingerprint: Fingerprint
    design: Design
    weight: Tensor | None  # (n,): how much of an independent row each counts for in a fit, unless all count fully
    offered: Tensor | None  # (n, n_prompts) of bool: what the logging policy could choose from, unless everything
    levelled: bool = False  # Whether time's effect has been taken out of the rewards.

    @classmethod
    def of(cls, logs: LoggedDataset, device: str | torch.device = "cpu") -> Self:
        """Copies of the logs' arrays on `device`, with any impossible propensity repaired. The design is plain."""
        if not isinstance(logs, LoggedDataset):
            raise ValueError(f"logs must be a LoggedDataset, not a {type(logs).__name__}")
        obs = to_tensor(logs.obs, device)
        reward = to_tensor(logs.reward, device)
        reward_scaler = Standardise.of_rewards(reward)
        propensity = None if logs.propensity is None else plausible_propensities(logs, logs.propensity)
        return cls(
            logs=logs,
            obs=obs,
            action=to_tensor(logs.action, device),
            reward=reward_scaler(reward),
            propensity=None if propensity is None else to_tensor(propensity, device).float(),
            prompt_features=standardised(to_tensor(logs.prompt_embedding, device)),
            obs_scaler=Standardise.of(obs),
            reward_scaler=reward_scaler,
            rows=torch.arange(len(logs), device=device),
            prompts=torch.arange(logs.n_prompts, device=device)[None],
            fingerprint=logs.fingerprint,
            design=Design.plain(len(logs)),
            weight=None if logs.weight is None else to_tensor(as_effective_rows(logs.weight), device).float(),
            offered=None if logs.allowed is None else to_tensor(logs.allowed, device),
        )

    def take(self, rows: Tensor) -> Self:
        """Some of the rows, in the same standard units."""
        indices = rows.cpu().numpy()
        by_row = ("obs", "action", "reward", "propensity", "weight", "offered")
        taken = {name: values[rows] for name in by_row if (values := getattr(self, name)) is not None}
        return replace(
            self, logs=self.logs[indices], design=self.design.take(indices), rows=self.rows[: len(rows)], **taken
        )

    def with_rewards(self, reward: np.ndarray) -> Self:
        """The same rows with other (n,) rewards, in their own standard units."""
        tensor = to_tensor(reward, self.device)
        scaler = Standardise.of_rewards(tensor)
        return replace(self, logs=self.logs.replace(reward=reward), reward=scaler(tensor), reward_scaler=scaler)

    def __len__(self) -> int:
        return len(self.logs)

    @property
    def device(self) -> torch.device:
        return self.obs.device

    @property
    def n_prompts(self) -> int:
        return self.logs.n_prompts

    @property
    def user_dim(self) -> int:
        return self.logs.user.shape[1]

    @property
    def query(self) -> Tensor:
        """(n, query_dim), as logged."""
        return self.obs[:, self.user_dim :]

    @property
    def unit(self) -> Tensor | None:
        """(n,): labels of rows that were randomised together, and that no split may part."""
        return None if self.design.unit is None else torch.as_tensor(self.design.unit, device=self.device)

    @property
    def row_weight(self) -> np.ndarray:
        """(n,): how many requests each row stands for."""
        return np.ones(len(self)) if self.logs.weight is None else self.logs.weight

    def counts(self, rows: Tensor | None = None) -> Tensor:
        """(n_prompts,): how many of the rows, by default all, took each prompt."""
        return (self.action if rows is None else self.action[rows]).bincount(minlength=self.n_prompts)

    def in_reward_units(self, standard: np.ndarray | Tensor) -> np.ndarray:
        """Rewards or predictions in the units of `reward`, as a float64 array in those of `logs.reward`."""
        values = torch.as_tensor(standard).double().cpu().numpy()
        return values * float(self.reward_scaler.scale) + float(self.reward_scaler.mean)

    def sample_prompts(self, size: int, rng: torch.Generator, pool: Tensor | None = None) -> Tensor:
        """(1, k), in order: every prompt, or if there are many, up to `size` random ones of those in `pool`."""
        if self.n_prompts <= MANY_PROMPTS:
            return self.prompts
        pool = self.prompts[0] if pool is None else pool
        return (pool if len(pool) <= size else draw_rows(pool, size, rng)).unique()[None]

    def in_chunks(self) -> list[Tensor]:
        """All rows, in parts whose tables over every prompt fit in memory, with equal queries together."""
        order = order_by_query(self.query)
        return [order[part] for part in chunks(len(order), self.n_prompts)]

    @torch.no_grad()
    def tabulate(self, table: Table) -> Table:
        """The same table for training on: computed once, if it fits in memory and each step uses every prompt."""
        if self.n_prompts > MANY_PROMPTS or len(self) * self.n_prompts > _MAX_TABLE:
            return table
        values = torch.empty(len(self), self.n_prompts, device=self.device)
        for rows in self.in_chunks():
            values[rows] = table(rows, self.prompts)
        return lambda rows, prompts: self.columns(values.index_select(0, rows), prompts)

    def columns(self, values: Tensor, prompts: Tensor) -> Tensor:
        """(b, k): the entries of (b, n_prompts) `values` at `prompts`."""
        return values if prompts is self.prompts else values.gather(1, prompts.expand(len(values), -1))


def to_tensor(values: np.ndarray, device: str | torch.device) -> Tensor:
    """A copy, of the same precision."""
    return torch.tensor(np.ascontiguousarray(values), device=device)


def as_effective_rows(weight: np.ndarray) -> np.ndarray:
    """(n,) weights, scaled to add up to Kish's effective sample size."""
    return weight * weight.sum() / (weight @ weight)


def implausible(logs: LoggedDataset, propensity: np.ndarray) -> np.ndarray:
    """(n,): where `propensity` is too small to be true.

    Any policy takes some prompt of probability under p, in some row, with a chance of at most n * n_prompts * p.
    """
    return propensity * len(logs) * logs.n_prompts < _IMPLAUSIBLE


def plausible_propensities(logs: LoggedDataset, propensity: np.ndarray) -> np.ndarray:
    """(n,), with each implausible one replaced by its prompt's median. That one row would outweigh all the others."""
    faulty = implausible(logs, propensity)
    if not faulty.any():
        return propensity
    if faulty.sum() > max(1, _MAX_IMPLAUSIBLE_SHARE * len(logs)):
        row = int(faulty.argmax())
        raise ValueError(
            f"propensity, row {row}: {propensity[row]} is too small for the prompt to have been chosen, as are "
            f"{faulty.sum() - 1} more. Give the probability of choosing the prompt, or no propensities"
        )
    medians = pd.Series(np.where(faulty, np.nan, propensity)).groupby(logs.action).transform("median")
    return np.where(faulty, medians.fillna(1 / logs.n_prompts), propensity)
