"""From a table of logs to a `LoggedDataset`, and from a request to an observation."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from offline_prompts.checks import distinct_texts
from offline_prompts.logs import LoggedDataset, Unrated
from offline_prompts.storage import load_arrays, save_arrays
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.cells import identity
from offline_prompts.tables.columns import as_text, find_column, refuse
from offline_prompts.tables.features import DEFAULT_ENCODER, Feature
from offline_prompts.tables.goal import Goal
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.readings import Reading
from offline_prompts.tables.vectors import embed_prompts, embedding_spans, fit_features, vectors
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts.text.space import TextSpace

FEATURISER_FILE = "featuriser.safetensors"
MAX_PROMPTS = 100_000
_UNRATED_ROWS = 20_000  # That are read. More would hardly sharpen what a prompt is known to write.


@dataclass
class Featuriser:
    """`names` has the columns that it was fitted on, by role. Three fields record those rows.

    `seen` has their fingerprints (see `overlap`), `seen_until` their last time, and `seen_units` whom they gave which
    prompt, as hashes. Version 1 of the format has only the first.
    """

    names: dict[str, str]
    user: list[Feature]
    query: list[Feature]
    sentence: list[Feature]
    prompts: list[str]
    prompt_embedding: np.ndarray
    seen: np.ndarray
    encode: CachedEncoder
    seen_until: float | None = None
    seen_units: np.ndarray | None = field(default=None, repr=False)
    goal: Goal | None = None

    @classmethod
    def fit(cls, logs: LogTable, prompts: Sequence[str] | None = None, encoder: str = DEFAULT_ENCODER) -> Self:
        encode = CachedEncoder(encoder, declared=True)
        listed = logs.prompts if prompts is None else list(prompts)
        distinct_texts("prompts", [identity(text) for text in listed])
        if len(listed) > MAX_PROMPTS:
            raise ValueError(f"there are {len(listed)} distinct prompts, over the limit of {MAX_PROMPTS}")
        _actions(logs.prompt, listed)
        user, query = fit_features(logs.table, logs.user, logs.query, encode)
        written = logs.optional("sentence")
        sentence = [] if written is None or written.isna().all() else [Feature.fit(written, "text", encode, "document")]
        embedding = embed_prompts(listed, encode)
        featuriser = cls(logs.names, user, query, sentence, listed, embedding, np.empty(0), encode)
        featuriser.seen = featuriser.fingerprints(logs)
        featuriser.goal = logs.goal
        if logs.times is not None and logs.times.are_dates:
            featuriser.seen_until = float(logs.times.values.max())
        return featuriser

    def dataset(self, logs: LogTable) -> LoggedDataset:
        action = _actions(logs.prompt, self.prompts)
        written, user_id, allowed = (logs.optional(role) for role in ("sentence", "user_id", "allowed"))
        return LoggedDataset(
            user=self._vectors(self.user, logs.table),
            query=self._vectors(self.query, logs.table),
            action=action,
            reward=logs.oriented(logs.metric),
            prompt_embedding=self.prompt_embedding,
            prompt_text=self.prompts,
            propensity=None if logs.propensity is None else logs.propensity.to_numpy(),
            sentence_embedding=self.sentence[0].table(written, self.encode)
            if self.sentence and written is not None
            else None,
            user_id=None if user_id is None else _user_hashes(user_id),
            time=None if logs.times is None else logs.times.values,
            allowed=None if allowed is None else PromptIndex(self.prompts).logged_masks(allowed, action),
            weight=logs.weight,
            embedding_spans=embedding_spans(self.user + self.query),
        )

    def unrated(self, logs: LogTable) -> Unrated | None:
        """What the prompts wrote in rows that were dropped for having no reward, or in a sample of those."""
        if not self.sentence or logs.unrated.empty:
            return None
        table = logs.unrated
        action = _places(table[logs.names["prompt"]], self.prompts)
        usable = np.flatnonzero((action >= 0) & as_text(table[logs.names["sentence"]]).notna())
        rows = np.sort(np.random.default_rng(0).permutation(usable)[:_UNRATED_ROWS])
        table = table.iloc[rows]
        sentences = self.sentence[0].table(table[logs.names["sentence"]], self.encode)
        return Unrated(self._vectors(self.query, table), action[rows], sentences)

    def observations(self, table: pd.DataFrame) -> np.ndarray:
        return self._vectors(self.user + self.query, table)

    def observation(self, attributes: Mapping[str, Any]) -> np.ndarray:
        """(1, features) for one request. A missing value must be given as None, so that a misspelt name is caught."""
        parts = [np.empty(0, np.float32)]
        for feature in self.user + self.query:
            name = feature.name if feature.name in attributes else str(find_column(attributes, feature.name))
            parts.append(feature.one(attributes[name], self.encode))
        return np.concatenate(parts)[None]

    def fingerprints(self, logs: LogTable) -> np.ndarray:
        """A hash of each row's features, prompt and reward that survives a change of file format."""
        columns = [
            feature.reading.column(logs.table[find_column(logs.table, feature.name)])
            for feature in self.user + self.query
        ]
        total = np.zeros(len(logs.table), np.uint64)
        for column in [*columns, as_text(logs.prompt), logs.reward]:
            values = (
                column.to_numpy(np.float32, na_value=np.inf) + 0
                if column.dtype == float
                else column.to_numpy(object, na_value="")
            )
            total = total * np.uint64(1_000_003) + pd.util.hash_array(values)
        return total

    def save(self, folder: Path) -> None:
        arrays = {"prompt_embedding": self.prompt_embedding, "seen": self.seen}
        details: dict[str, Any] = {"names": self.names, "prompts": self.prompts, "encoder": self.encode.name}
        details["as_declared"] = self.encode.declared
        details |= {"seen_until": self.seen_until, "goal": self.goal and dataclasses.asdict(self.goal)}
        if self.seen_units is not None:
            arrays["seen_units"] = self.seen_units
        for group in ("user", "query", "sentence"):
            features = enumerate(getattr(self, group))
            details[group] = [_stored(feature, f"{group}/{at}", arrays) for at, feature in features]
        save_arrays(folder / FEATURISER_FILE, "featuriser", arrays, details)

    @classmethod
    def load(cls, folder: Path, encoder: str | None = None) -> Self:
        arrays, details = load_arrays(folder / FEATURISER_FILE, "featuriser")
        for group in ("user", "query", "sentence"):
            details[group] = [_feature(fields, f"{group}/{at}", arrays) for at, fields in enumerate(details[group])]
        encode = CachedEncoder(encoder or details["encoder"], declared=details.pop("as_declared", False))
        del details["encoder"]
        goal = details.pop("goal", None)
        return cls(
            **details,
            prompt_embedding=arrays["prompt_embedding"],
            seen=arrays["seen"],
            seen_units=arrays.get("seen_units"),
            goal=goal and Goal(**goal),
            encode=encode,
        )

    def _vectors(self, features: list[Feature], table: pd.DataFrame) -> np.ndarray:
        return vectors(features, table, self.encode)


def _stored(feature: Feature, key: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The feature's fields. Its arrays go into `arrays`, under `key`."""
    fields = dataclasses.asdict(feature)
    if (projection := fields.pop("projection")) is not None:
        arrays[key] = projection
    if (space := fields.pop("space")) is not None:
        fields["role"] = space.pop("role")
        arrays |= {f"{key}/{name}": array for name, array in space.items()}
    return fields


def _feature(fields: dict[str, Any], key: str, arrays: dict[str, np.ndarray]) -> Feature:
    # Version 1 of the format has only a column's kind, and not how it was spelled.
    reading = Reading(**fields.pop("reading")) if "reading" in fields else Reading(fields.pop("kind"))
    parts = {name.removeprefix(f"{key}/"): array for name, array in arrays.items() if name.startswith(f"{key}/")}
    space = TextSpace(fields.pop("role"), **parts) if parts else None
    return Feature(**fields, reading=reading, projection=arrays.get(key), space=space)


def _user_hashes(user_id: pd.Series) -> np.ndarray:
    """The same for an id in any table. Rows without an id are each their own user."""
    text = as_text(user_id)
    hashes = pd.util.hash_array(text.to_numpy(object, na_value="")) >> np.uint64(1)
    return np.where(text.isna(), -1 - np.arange(len(text)), hashes.astype(np.int64))


def _places(logged: pd.Series, prompts: list[str]) -> np.ndarray:
    """Each row's index into `prompts`, or -1."""
    return pd.Index([identity(text) for text in prompts]).get_indexer(as_text(logged))


def _actions(logged: pd.Series, prompts: list[str]) -> np.ndarray:
    action = _places(logged, prompts)
    refuse(logged, action < 0, "{} is not one of the candidate prompts")
    return action
