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
from offline_prompts.tables.cells import hashed, identity, normalised_of
from offline_prompts.tables.columns import as_keys, as_text, refuse, texts_by
from offline_prompts.tables.features import DEFAULT_ENCODER, Feature
from offline_prompts.tables.goal import Goal
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.readings import Reading
from offline_prompts.tables.vectors import embed_prompts, embedding_spans, fit_features, vectors
from offline_prompts.tables.where import Condition
from offline_prompts.text.cached_encoder import CachedEncoder, Pin
from offline_prompts.text.space import TextSpace

FEATURISER_FILE = "featuriser.safetensors"
MAX_PROMPTS = 100_000
_UNRATED_ROWS = 20_000  # That are read. More would hardly sharpen what a prompt is known to write.


@dataclass
class Featuriser:
    """`names` has the columns that it was fitted on, by role. Three fields record those rows.

    `seen` has their fingerprints (see `overlap`), `seen_until` their last time, and `seen_units` whom they gave which
    prompt, as hashes. Version 1 of the format has only the first. `where` and `joining` made the table.
    `run` ties it to the policy that was learned with it. Before version 4 it has none, and labels are `as_written`.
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
    where: list[Condition] = field(default_factory=list)
    joining: dict[str, str] = field(default_factory=dict)
    run: str | None = None
    as_written: bool = False
    from_log_folder: bool = False

    @classmethod
    def fit(cls, logs: LogTable, prompts: Sequence[str] | None = None, encoder: str = DEFAULT_ENCODER) -> Self:
        encode = CachedEncoder(encoder, declared=True)
        listed = logs.prompts if prompts is None else list(prompts)
        distinct_texts("prompts", [identity(text) for text in listed])
        if len(listed) > MAX_PROMPTS:
            raise ValueError(f"there are {len(listed)} distinct prompts, over the limit of {MAX_PROMPTS}")
        _actions(logs.prompt, listed)
        user, query = fit_features(logs.table, logs.user, logs.query, encode)
        for feature in user + query:
            feature.optional = feature.name in logs.omitted
        written = logs.optional("sentence")
        sentence = [] if written is None or written.isna().all() else [Feature.fit(written, "text", encode, "document")]
        embedding = embed_prompts(listed, encode)
        featuriser = cls(logs.names, user, query, sentence, listed, embedding, np.empty(0), encode)
        featuriser.seen = featuriser.fingerprints(logs)
        featuriser.goal = logs.goal
        if sentence or featuriser.reads_text:
            encode.pin_down()
        featuriser.where = logs.where
        featuriser.joining = logs.joining
        featuriser.from_log_folder = logs.served is not None
        if logs.times is not None and logs.times.are_dates:
            featuriser.seen_until = float(logs.times.values.max())
        return featuriser

    @property
    def reads_text(self) -> bool:
        """Whether a request needs the encoder."""
        return any(feature.reading.kind == "text" for feature in self.user + self.query)

    @property
    def width(self) -> int:
        """Of an observation."""
        return sum(sum(feature.widths) for feature in self.user + self.query)

    def with_prompts(self, prompts: Sequence[str]) -> Self:
        """With those of the `prompts` that it lacks after its own, as prompts of which nothing is known."""
        known = set(map(identity, self.prompts))
        added = [text for text in prompts if identity(text) not in known]
        embedding = np.pad(self.prompt_embedding, ((0, len(added)), (0, 0)))
        return dataclasses.replace(self, prompts=[*self.prompts, *added], prompt_embedding=embedding)

    def ready_encoder(self) -> None:
        """Loads it, and refuses another than the policy learned with, as far as the format's version can tell."""
        dimensions = self.encode.ready()
        for feature in self.user + self.query:
            if feature.projection is not None and len(feature.projection) != dimensions + 1:
                raise ValueError(f"{self.encode.name} is not the encoder that the policy learned with")

    def dataset(self, logs: LogTable) -> LoggedDataset:
        action = _actions(logs.prompt, self.prompts)
        written, user_id, allowed = (logs.optional(role) for role in ("sentence", "user_id", "allowed"))
        masks = None if allowed is None else PromptIndex(self.prompts).logged_masks(allowed, action)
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
            user_id=None if user_id is None else user_hashes(user_id),
            time=None if logs.times is None else logs.times.values,
            allowed=None if masks is None or masks.all() else masks,
            weight=logs.weight,
            embedding_spans=embedding_spans(self.user + self.query),
        )

    def unrated(self, logs: LogTable) -> Unrated | None:
        """What the prompts wrote in rows that were dropped for having no reward, or in a sample of those."""
        if not self.sentence or logs.unrated.empty:
            return None
        table = logs.unrated
        action = PromptIndex(self.prompts).places(table[logs.names["prompt"]])
        usable = np.flatnonzero((action >= 0) & as_text(table[logs.names["sentence"]]).notna())
        rows = np.sort(np.random.default_rng(0).permutation(usable)[:_UNRATED_ROWS])
        table = table.iloc[rows]
        sentences = self.sentence[0].table(table[logs.names["sentence"]], self.encode)
        return Unrated(self._vectors(self.query, table), action[rows], sentences)

    def observations(self, table: pd.DataFrame) -> np.ndarray:
        return self._vectors(self.user + self.query, table)

    def observation(self, attributes: Mapping[str, Any]) -> np.ndarray:
        """(1, features) for one request. A missing value must be given as None, so that a misspelt name is caught."""
        return self.encoded([self.values(attributes)])

    def values(self, attributes: Mapping[str, Any]) -> list[Any]:
        """The first step of `observation`, which finds all faults: each feature's value."""
        return [feature.value_in(attributes) for feature in self.user + self.query]

    def encoded(self, requests: Sequence[list[Any]]) -> np.ndarray:
        """(requests, features) from their `values`. It costs little more for many than for one."""
        columns = zip(self.user + self.query, zip(*requests, strict=True), strict=True)
        parts = [feature.encoded(list(values), self.encode) for feature, values in columns]
        return np.concatenate([np.empty((len(requests), 0), np.float32), *parts], axis=1)

    def fingerprints(self, logs: LogTable) -> np.ndarray:
        """A hash of each row's features, prompt and reward that survives a change of file format."""
        columns = [feature.reading.column(feature.column_in(logs.table)) for feature in self.user + self.query]
        prompt = texts_by(normalised_of, logs.prompt) if self.as_written else as_text(logs.prompt)
        total = np.zeros(len(logs.table), np.uint64)
        for column in [*columns, prompt, logs.reward]:
            values = (
                column.to_numpy(np.float32, na_value=np.inf) + 0
                if column.dtype == float
                else column.astype(object).to_numpy(na_value="")
            )
            total = total * np.uint64(1_000_003) + pd.util.hash_array(values)
        return total

    def save(self, folder: Path) -> None:
        arrays = {"prompt_embedding": self.prompt_embedding, "seen": self.seen}
        details: dict[str, Any] = {"names": self.names, "prompts": self.prompts, "encoder": self.encode.name}
        details["as_declared"] = self.encode.declared
        details |= {"seen_until": self.seen_until, "goal": self.goal and dataclasses.asdict(self.goal)}
        details |= {"where": list(map(dataclasses.asdict, self.where)), "run": self.run, "as_written": self.as_written}
        details |= {"joining": self.joining, "from_log_folder": self.from_log_folder}
        details["encoder_pin"] = self.encode.pin and self.encode.pin._asdict()
        if self.seen_units is not None:
            arrays["seen_units"] = self.seen_units
        for group in ("user", "query", "sentence"):
            features = enumerate(getattr(self, group))
            details[group] = [_stored(feature, f"{group}/{at}", arrays) for at, feature in features]
        save_arrays(folder / FEATURISER_FILE, "featuriser", arrays, details)

    @classmethod
    def load(cls, folder: Path, encoder: str | None = None) -> Self:
        arrays, details = load_arrays(folder / FEATURISER_FILE, "featuriser")
        details.setdefault("as_written", True)
        details["where"] = [Condition(**fields) for fields in details.get("where", [])]
        for group in ("user", "query", "sentence"):
            details[group] = [_feature(fields, f"{group}/{at}", arrays) for at, fields in enumerate(details[group])]
        pin = details.pop("encoder_pin", None)
        encode = CachedEncoder(
            encoder or details["encoder"], declared=details.pop("as_declared", False), pin=pin and Pin(**pin)
        )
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
    reading = fields.pop("reading") if "reading" in fields else {"kind": fields.pop("kind")}
    if "as_written" not in reading:  # Before version 4, which also hashes the levels.
        reading["as_written"] = True
        fields["levels"] = list(map(hashed, fields["levels"]))
    parts = {name.removeprefix(f"{key}/"): array for name, array in arrays.items() if name.startswith(f"{key}/")}
    space = TextSpace(fields.pop("role"), **parts) if parts else None
    return Feature(**fields, reading=Reading(**reading), projection=arrays.get(key), space=space)


def user_hashes(user_id: pd.Series) -> np.ndarray:
    """The same for an id in any table. Rows without an id are each their own user."""
    text = as_keys(user_id)
    hashes = pd.util.hash_array(text.astype(object).to_numpy(na_value="")) >> np.uint64(1)
    return np.where(text.isna(), -1 - np.arange(len(text)), hashes.astype(np.int64))


def _actions(logged: pd.Series, prompts: list[str]) -> np.ndarray:
    action = PromptIndex(prompts).places(logged)
    refuse(logged, action < 0, "{} is not one of the candidate prompts")
    return action
