"""Serving a learned policy."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from offline_prompts.bandit import chunks, sample_actions
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.columns import find_column
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.layout import Source
from offline_prompts.tables.reading import read_table
from offline_prompts_learners.policies import EpsilonGreedyPolicy, load_policy
from offline_prompts_learners.product.scorer import SCORER_FILE, Scorer


class Chosen(NamedTuple):
    """Log both: the propensity is what makes the next round's estimates unbiased."""

    prompt: str
    propensity: float


class Chooser:
    """A policy with its featuriser and prompts. One instance may serve many threads.

    `explore` replaces the policy's probability of a uniform prompt. With no `seed`, draws differ in every process.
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

    @classmethod
    def load(
        cls, folder: str | Path, explore: float | None = None, seed: int | None = None, encoder: str | None = None
    ) -> Self:
        """`encoder` is where the text encoder is now, if it was a folder that has moved."""
        policy: Any = load_policy(folder)
        scorer = Scorer.load(Path(folder)) if (Path(folder) / SCORER_FILE).exists() else None
        return cls(Featuriser.load(Path(folder), encoder), policy, explore, seed, scorer)

    def choose(self, attributes: Mapping[str, Any], allowed: Collection[str] | None = None) -> Chosen:
        """A prompt for one request's raw attributes, keyed as the logs' columns were.

        It is one of those `allowed`, which may also be among the attributes as it was in the logs, or as a list.
        """
        if allowed is None and "allowed" in self.featuriser.names:
            allowed = attributes.get(find_column(attributes, self.featuriser.names["allowed"], required=False) or "")
        elif allowed is None and isinstance(attributes.get("allowed"), list | tuple | set):
            allowed = attributes["allowed"]
        try:
            mask = None if allowed is None else self.index.mask(allowed)[None]
        except ValueError as error:
            raise ValueError(f"allowed: {error}") from None
        action, propensity = self._draw(self.featuriser.observation(attributes), mask)
        return Chosen(self.prompts[action[0]], float(propensity[0]))

    def choose_all(self, requests: Source, allowed: str | None = None) -> pd.DataFrame:
        """The requests, with `prompt` and `propensity` columns added or replaced. `allowed` names a column."""
        table = read_table(requests)
        obs = self.featuriser.observations(table)
        masks = self._masks(table, allowed)
        parts = chunks(len(obs), len(self.prompts))
        draws = [self._draw(obs[rows], None if masks is None else masks[rows]) for rows in parts]
        action, propensity = (np.concatenate(parts) for parts in zip(*draws, strict=True))
        added = {"prompt": np.array(self.prompts, object)[action], "propensity": propensity.astype(float)}
        for role, values in added.items():
            # An older value under the logs' own column name would be read back as this choice.
            usual = find_column(table, role, required=False) or role
            own = find_column(table, self.featuriser.names.get(role, role), required=False) or usual
            table = table.assign(**{usual: values, own: values})
        return table.set_axis(requests.index) if isinstance(requests, pd.DataFrame) else table.reset_index(drop=True)

    def probs(self, requests: Source, allowed: str | None = None) -> np.ndarray:
        """(requests, prompts) probabilities, in the order of `prompts`."""
        table = read_table(requests)
        return self.policy.probs(self.featuriser.observations(table), self._masks(table, allowed))

    def _masks(self, table: pd.DataFrame, column: str | None) -> np.ndarray | None:
        """From the `column` that is named, or else that which the logs had, or one that is called "allowed"."""
        learned = self.featuriser.names.get("allowed")
        found = find_column(table, *[column] if column else [learned or "allowed", "allowed"], required=bool(column))
        if found is None or not (column or learned or self.index.is_named_in(table[found])):
            return None
        return self.index.masks(table[found])

    def _draw(self, obs: np.ndarray, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        probs = self.policy.probs(obs, allowed)
        # A generator kept from before a server forks would give every worker the same draws.
        draws = (self._seeded or np.random.default_rng()).random(len(obs))
        action = sample_actions(probs, draws)
        return action, probs[np.arange(len(obs)), action]
