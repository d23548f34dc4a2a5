"""Serving a learned policy."""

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
from offline_prompts.tables.columns import as_keys, find_column, squashed
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.paths import attribute, column_of, with_paths
from offline_prompts.tables.reading import Source, like, read_table
from offline_prompts_learners.policies import EpsilonGreedyPolicy
from offline_prompts_learners.product import folder as stored
from offline_prompts_learners.product.keys import as_key, draw_for
from offline_prompts_learners.product.scorer import Scorer


class Chosen(NamedTuple):
    """Log both: the propensity is what makes the next round's estimates unbiased."""

    prompt: str
    propensity: float


class Chooser:
    """A policy with its featuriser and prompts. One instance may serve many threads.

    `explore` replaces the policy's exploration by that probability of a uniform prompt. Draws without a key differ in
    every process, even with a `seed`.
    """

    def __init__(
        self,
        featuriser: Featuriser,
        policy: EpsilonGreedyPolicy,
        explore: float | None = None,
        seed: int | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        self.version = stored.Stored(featuriser, policy, scorer).version
        if explore is not None:
            policy = policy.exploring(explore)
        self.featuriser = featuriser
        self.policy = policy
        self.scorer = scorer
        self.prompts = featuriser.prompts
        self.index = PromptIndex(self.prompts)
        self._seeded = None if seed is None else np.random.default_rng(seed)  # NumPy locks it for each draw.
        self._seed = seed
        self._process = os.getpid()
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

    def choose(
        self, attributes: Mapping[str, Any], allowed: Collection[str] | None = None, key: str | int | None = None
    ) -> Chosen:
        """A prompt for one request's raw attributes, keyed as the logs' columns were. It is one of those `allowed`.

        A `key`, such as the user's id, keeps its prompt for as long as the policy and the attributes stay the same.
        """
        mask = self.index.mask_for_request(self.allowed_in(attributes) if allowed is None else allowed)
        obs = self.featuriser.observation(attributes)
        action, propensity = self._draw(obs, None if mask is None else mask[None], [as_key(key)])
        return Chosen(self.prompts[action[0]], float(propensity[0]))

    def allowed_in(self, attributes: Mapping[str, Any]) -> Any:
        """The prompts that a request allows among its attributes, as the logs' rows did, or in a list. Else None."""
        if "allowed" in self.featuriser.names:
            return attribute(attributes, self.featuriser.names["allowed"], required=False)
        return attributes["allowed"] if isinstance(attributes.get("allowed"), list | tuple | set) else None

    def choose_all(self, requests: Source, allowed: str | None = None, key: str | None = None) -> pd.DataFrame:
        """The requests, with `prompt` and `propensity` columns added or replaced. `allowed` and `key` name columns.

        Where `prompt` holds something else, such as the user's question, the choice goes under the logs' name for it.
        """
        table = self._read(requests)
        obs = self.featuriser.observations(table)
        masks = self._masks(table, allowed)
        parts = chunks(len(obs), len(self.prompts))
        keys = [None] * len(obs) if key is None else as_keys(column_of(table, key)).to_numpy(object, na_value=None)
        draws = [self._draw(obs[rows], None if masks is None else masks[rows], keys[rows]) for rows in parts]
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

    def _draw(self, obs: np.ndarray, allowed: np.ndarray | None, keys: Any) -> tuple[np.ndarray, np.ndarray]:
        probs = self.policy.probs(obs, allowed)
        # A generator kept from before a server forks would give every worker the same draws.
        if self._seed is not None and self._process != os.getpid():
            self._process = os.getpid()
            self._seeded = np.random.default_rng([self._seed, self._process])
        draws = (self._seeded or np.random.default_rng()).random(len(obs))
        for row, key in enumerate(keys):
            if key is not None:
                draws[row] = draw_for(key, self.version)
        action = sample_actions(probs, draws)
        return action, probs[np.arange(len(obs)), action]


@functools.cache
def _prepare_for_forks() -> None:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits for ever. So it gets one thread."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
