"""Serving a learned policy."""

import contextlib
import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from offline_prompts.bandit import chunks, sample_actions
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.columns import find_column, squashed
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.paths import attribute, with_paths
from offline_prompts.tables.reading import Source, like, read_table
from offline_prompts_learners.policies import EpsilonGreedyPolicy
from offline_prompts_learners.product import folder as stored
from offline_prompts_learners.product.scorer import Scorer


class Chosen(NamedTuple):
    """Log both: the propensity is what makes the next round's estimates unbiased."""

    prompt: str
    propensity: float


class Chooser:
    """A policy with its featuriser and prompts. One instance may serve many threads.

    `explore` replaces the policy's probability of a uniform prompt. Draws differ in every process, even with a `seed`.
    """

    def __init__(
        self,
        featuriser: Featuriser,
        policy: EpsilonGreedyPolicy,
        explore: float | None = None,
        seed: int | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        if explore is not None:
            policy = policy.exploring(explore)
        self.featuriser = featuriser
        self.policy = policy
        self.scorer = scorer
        self.prompts = featuriser.prompts
        self.index = PromptIndex(self.prompts)
        self._seeded = None if seed is None else np.random.default_rng(seed)  # NumPy locks it for each draw.
        self._seed, self._process = seed, os.getpid()
        _prepare_for_forks()

    @classmethod
    def load(
        cls, folder: str | Path, explore: float | None = None, seed: int | None = None, encoder: str | None = None
    ) -> Self:
        """With any text encoder ready. `encoder` is where that is now, if it was a folder that has moved."""
        featuriser, policy, scorer = stored.load(Path(folder), encoder)
        if featuriser.reads_text:
            featuriser.ready_encoder()
        return cls(featuriser, policy, explore, seed, scorer)

    def choose(self, attributes: Mapping[str, Any], allowed: Collection[str] | None = None) -> Chosen:
        """A prompt for one request's raw attributes, keyed as the logs' columns were.

        It is one of those `allowed`, which may also be among the attributes as it was in the logs, or as a list.
        """
        if allowed is None and "allowed" in self.featuriser.names:
            with contextlib.suppress(ValueError):  # A request may leave it out.
                allowed = attribute(attributes, self.featuriser.names["allowed"])
        elif allowed is None and isinstance(attributes.get("allowed"), list | tuple | set):
            allowed = attributes["allowed"]
        try:
            mask = None if allowed is None else self.index.mask(allowed)[None]
        except ValueError as error:
            raise ValueError(f"allowed: {error}") from None
        action, propensity = self._draw(self.featuriser.observation(attributes), mask)
        return Chosen(self.prompts[action[0]], float(propensity[0]))

    def choose_all(self, requests: Source, allowed: str | None = None) -> pd.DataFrame:
        """The requests, with `prompt` and `propensity` columns added or replaced. `allowed` names a column.

        Where `prompt` holds something else, such as the user's question, the choice goes under the logs' name for it.
        """
        table = self._read(requests)
        obs = self.featuriser.observations(table)
        masks = self._masks(table, allowed)
        parts = chunks(len(obs), len(self.prompts))
        draws = [self._draw(obs[rows], None if masks is None else masks[rows]) for rows in parts]
        action, propensity = (np.concatenate(parts) for parts in zip(*draws, strict=True))
        added = {"prompt": np.array(self.prompts, object)[action], "propensity": propensity.astype(float)}
        for role, values in added.items():
            # An older value under the logs' own column name would be read back as this choice.
            own = self.featuriser.names.get(role, role)
            usual, own_found = (find_column(table, name, required=False) for name in (role, own))
            if usual is not None and self._means_more(table[usual], role):
                names = [own_found or (f"chosen_{role}" if own == role else own)]
            else:
                names = [usual or role, own_found or usual or role]
            table = table.assign(**dict.fromkeys(names, values))
        return like(requests, table)

    def probs(self, requests: Source, allowed: str | None = None) -> np.ndarray:
        """(requests, prompts) probabilities, in the order of `prompts`."""
        table = self._read(requests)
        return self.policy.probs(self.featuriser.observations(table), self._masks(table, allowed))

    def _read(self, requests: Source) -> pd.DataFrame:
        features = self.featuriser.user + self.featuriser.query
        return read_table(requests, [feature.name for feature in features], keep_blank=True)

    def _means_more(self, column: pd.Series, role: str) -> bool:
        """Whether a column that is called "prompt" or "propensity" holds something else than an older choice."""
        features = self.featuriser.user + self.featuriser.query
        if any(squashed(feature.name.partition(".")[0]) == role for feature in features):
            return True
        if role != "prompt" or squashed(self.featuriser.names[role]) == role:
            return False
        present = column.dropna()
        return bool(
            present.map(lambda cell: isinstance(cell, list | dict)).any() or (self.index.places(present) < 0).any()
        )

    def _masks(self, table: pd.DataFrame, column: str | None) -> np.ndarray | None:
        """From the `column` that is named, or else that which the logs had, or one that is called "allowed"."""
        learned = self.featuriser.names.get("allowed")
        table = with_paths(table, filter(None, [column or learned]))
        found = find_column(table, *[column] if column else [learned or "allowed", "allowed"], required=bool(column))
        if found is None or not (column or learned or self.index.is_named_in(table[found])):
            return None
        return self.index.masks(table[found])

    def _draw(self, obs: np.ndarray, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        probs = self.policy.probs(obs, allowed)
        # A generator kept from before a server forks would give every worker the same draws.
        if self._seed is not None and self._process != os.getpid():
            self._process = os.getpid()
            self._seeded = np.random.default_rng([self._seed, self._process])
        draws = (self._seeded or np.random.default_rng()).random(len(obs))
        action = sample_actions(probs, draws)
        return action, probs[np.arange(len(obs)), action]


@functools.cache
def _prepare_for_forks() -> None:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits for ever. So it gets one thread."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
