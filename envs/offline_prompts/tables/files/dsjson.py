"""Vowpal Wabbit's decision service JSON, for contextual bandits that choose one action."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import pandas as pd

from offline_prompts.tables.cells import as_json
from offline_prompts.tables.columns import NOTES
from offline_prompts.tables.files.frames import from_records

WEIGHT = "sampling_weight"
_MARKS = {"_label_cost", "_label_Action", "_labelIndex", "_label_probability", "_label_ca", "_outcomes", "EventId"}
_CONTENT = ("_tag", "_text")  # Any other key with an underscore is no feature.
Option = dict[str, Any]


def is_event(value: Any) -> bool:
    has_context = isinstance(value, dict) and isinstance(value.get("c"), dict)
    return has_context and bool(_MARKS & value.keys() or value["c"].keys() & {"_multi", "_slots"})


def read_events(events: Iterable[tuple[str, Any]], torn: Sized, as_requests: bool) -> pd.DataFrame:
    """One row per decision, with the shared context as `user_*`. `torn` has any broken last line, once all are read.

    `as_requests` keeps every event, and reads no labels.
    """
    actions = _Actions()
    skipped = Counter[str]()

    def rows() -> Iterator[dict[str, Any]]:
        for place, event in events:
            try:
                kind = _unsupported_kind(event)
                reason = None if as_requests and "c" in event else _reason_to_skip(event)
                row = {} if kind or reason else _row(event, actions, as_requests)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{place} is not a DSJSON decision ({type(error).__name__}: {error})") from error
            if kind:
                raise ValueError(f"{place}: {kind} are not supported, only one action for each event")
            if reason:
                skipped[reason] += 1
            else:
                yield row

    table = from_records(rows())
    skipped["torn last line"] = len(torn)
    counts = ", ".join(f"{count} {reason}" for reason, count in skipped.items() if count)
    if table.empty:
        raise ValueError(f"it has no labelled decisions, but {counts}")
    names = actions.names()
    menus = [as_json([names[option] for option in menu]) if menu else None for menu in actions.menus]
    table["allowed"] = table["allowed"].map(menus.__getitem__)
    if not as_requests:
        table["prompt"] = table["prompt"].map(names.__getitem__)
        table = table.drop(columns=WEIGHT) if (table[WEIGHT] == 1).all() else table
    table = table.drop(columns="timestamp") if table["timestamp"].isna().any() else table
    table.attrs = {NOTES: [f"Skipped in the DSJSON: {counts}."]} if counts else {}
    return table


def _unsupported_kind(event: dict[str, Any]) -> str | None:
    context = event.get("c", {})
    if "_slots" in context or "_outcomes" in event:
        in_slate = any("_slot_id" in option for option in context.get("_multi", []))
        return "slates" if in_slate else "conditional contextual bandits (CCB, with slots)"
    return "continuous actions (CATS)" if "_label_ca" in event else None


def _reason_to_skip(event: dict[str, Any]) -> str | None:
    """Vowpal Wabbit learns from none of these either."""
    if "c" not in event:
        return "line(s) that are no decision"
    if event.get("_skipLearn"):
        return "event(s) marked _skipLearn"
    if event.get("_label_cost") is None:
        return "unlabelled event(s)"
    return "event(s) with no actions" if event["c"].get("_multi") == [] or event.get("a") == [] else None


def _row(event: dict[str, Any], actions: "_Actions", as_request: bool) -> dict[str, Any]:
    """`prompt` and `allowed` are places in `actions`, whose names depend on the whole file."""
    options = event["c"].get("_multi")
    if options is None:
        options = [_numbered(number) for number in event.get("a", [])]
    elif len(options) > 1 and options.count(options[0]) == len(options):  # Only their places tell them apart.
        options = [_numbered(place + 1) for place in range(len(options))]
    menu = actions.add(options)
    return {
        "id": event.get("EventId"),
        "timestamp": event.get("Timestamp"),
        **({} if as_request else _label(event, actions, menu)),
        "allowed": actions.menus.setdefault(tuple(sorted(menu)), len(actions.menus)),
        **_flat(event["c"], "user_"),
    }


def _label(event: dict[str, Any], actions: "_Actions", menu: list[int]) -> dict[str, Any]:
    number = event.get("_label_Action") or next(iter(event.get("a", [])), 0)  # From 1.
    if "_multi" not in event["c"] and number:
        (action,) = actions.add([_numbered(number)])
    elif (index := event.get("_labelIndex", number - 1)) in range(len(menu)):
        action = menu[int(index)]
    else:
        raise ValueError(f"the label's action is not one of the event's {len(menu)}")
    dropped = event.get("pdrop") or 0
    if not 0 <= dropped < 1:
        raise ValueError(f"pdrop is {dropped}, and must be from 0 to under 1")
    return {
        "prompt": action,
        "reward": 0.0 - event["_label_cost"],
        "propensity": event["_label_probability"] if "_label_probability" in event else event["p"][0],
        WEIGHT: 1 / (1 - dropped),
    }


def _numbered(number: int) -> Option:
    return {"_tag": str(number)}


class _Actions:
    """The distinct options of a file, and the sets in which they were offered."""

    def __init__(self) -> None:
        self.options: list[Option] = []
        self.menus: dict[tuple[int, ...], int] = {}
        self._places: dict[str, int] = {}

    def add(self, options: list[Option]) -> list[int]:
        """Each one's place."""
        places = [self._places.setdefault(repr(option), len(self._places)) for option in options]
        for place, option in zip(places, options, strict=True):
            if place == len(self.options):
                self.options.append(dict(option))
        return places

    def names(self) -> list[str]:
        """By the shortest means that tells apart the actions of every event: their order may change between events."""
        whole = [_spelled_out(option) for option in self.options]
        features = [_flat(option, "") for option in self.options]
        id_keys = dict.fromkeys(
            key for one in features for key in one if key.lower().rpartition(".")[2] in ("id", "prompt")
        )
        same_key = len({tuple(one) for one in features}) == 1
        ways: list[Callable[[Option, dict[str, Any]], Any]] = [
            lambda option, flat: option.get("_tag") or next((flat[key] for key in flat if key in id_keys), None),
            *(lambda option, flat, key=key: flat.get(key) for key in id_keys),  # type: ignore[misc]
            lambda option, flat: _only_feature(flat, same_key),
        ]
        for way in ways:
            found = list(map(way, self.options, features))
            names = [str(name) for name in found]
            apart = all(len({names[at] for at in menu}) == len({whole[at] for at in menu}) for menu in self.menus)
            if apart and None not in found:
                return names
        return whole


def _only_feature(features: dict[str, Any], same_key: bool) -> Any:
    """Its value, or for an indicator such as {"tone_calm": 1} its name."""
    if len(features) != 1:
        return None
    ((key, value),) = features.items()
    return value if same_key or isinstance(value, str) else key if value == 1 else None


def _spelled_out(option: Option) -> str:
    kept = {key: value for key, value in option.items() if key in _CONTENT or not key.startswith("_")}
    return json.dumps(kept, sort_keys=True, ensure_ascii=False)


def _flat(value: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(value, dict | list):
        return {prefix.removesuffix("."): value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    kept = [(key, item) for key, item in items if key == "_text" or not str(key).startswith("_")]
    return {name: leaf for key, item in kept for name, leaf in _flat(item, f"{prefix}{key}.").items()}
