"""The JSON Lines that `serve` writes: a record for each decision, each feedback, and each policy that it takes up."""

import itertools
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from offline_prompts.storage import KEY, VERSIONS
from offline_prompts.tables.files.frames import from_records

DECISION = "decision"
FEEDBACK = "feedback"
POLICY = "policy"
_REQUIRED = {DECISION: {"id", "time", "prompt", "propensity", "version"}, FEEDBACK: {"id", "time"}, POLICY: {"version"}}
_LINES_AT_ONCE = 2**15


def record(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Every line names its format, so that files may be cut or joined at any line."""
    return {KEY: VERSIONS["log folder"], "type": kind, **fields}


def is_record(value: Any) -> bool:
    return isinstance(value, dict) and KEY in value and "type" in value


@dataclass
class Events:
    """Of one file or many, in pieces. `attributes` has the rows of `decisions`, and `metrics` those of `feedback`."""

    decisions: list[pd.DataFrame] = field(default_factory=list)
    attributes: list[pd.DataFrame] = field(default_factory=list)
    feedback: list[pd.DataFrame] = field(default_factory=list)
    metrics: list[pd.DataFrame] = field(default_factory=list)
    policies: list[dict[str, Any]] = field(default_factory=list)
    torn: int = 0

    def read(self, values: Iterable[tuple[str, Any]], torn: Sized) -> None:
        """Adds a file's lines, each after its place. `torn` has any broken last line, once all are read."""
        remaining = iter(values)
        while batch := list(itertools.islice(remaining, _LINES_AT_ONCE)):
            by_kind: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _REQUIRED}
            for place, value in batch:
                by_kind[_taken_kind(place, value)].append(value)
            self.attributes.append(from_records([one.pop("attributes", None) or {} for one in by_kind[DECISION]]))
            self.decisions.append(from_records(by_kind[DECISION]))
            self.metrics.append(from_records([one.pop("metrics", None) or {} for one in by_kind[FEEDBACK]]))
            self.feedback.append(from_records(by_kind[FEEDBACK]))
            self.policies += by_kind[POLICY]
        self.torn += len(torn)


def _taken_kind(place: str, value: Any) -> str:
    """The record's type, which is taken out of it with its format."""
    if not is_record(value):
        raise ValueError(f"{place} is not a record that serve wrote")
    version = value.pop(KEY)
    kind = str(value.pop("type"))
    if not isinstance(version, int | float):
        raise ValueError(f"{place} is not as serve wrote it: {KEY} is {version!r}, and not a number")
    if version != VERSIONS["log folder"]:
        raise ValueError(f"{place} has log folder format version {version!r}: upgrade offline-prompts to open it")
    if fault := _fault_in(kind, value):
        raise ValueError(f"{place} is not a whole decision, feedback or policy: {fault}")
    return kind


def _fault_in(kind: str, fields: dict[str, Any]) -> str | None:
    if kind not in _REQUIRED:
        return f"its type is {kind[:40]!r}"
    if not _REQUIRED[kind] <= fields.keys():
        return f"it has no {', '.join(sorted(_REQUIRED[kind] - fields.keys()))}"
    if not isinstance(fields.get("attributes") or fields.get("metrics") or {}, dict):
        return "its attributes or metrics are not an object"
    return None
