"""Vowpal Wabbit's decision service JSON."""

import json
from collections.abc import Iterable
from typing import Any

import pandas as pd


def read_dsjson(lines: Iterable[str]) -> pd.DataFrame:
    """One row per decision: `prompt`, `reward` (minus the cost), `propensity`, and `user_*` from the shared context.

    Lines that are no decision, such as late rewards, and decisions marked `_skipLearn` are left out, as VW does.
    """
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            event = json.loads(line) if line.strip() else {}
            if "c" not in event or event.get("_skipLearn"):
                continue
            action = event.get("_label_Action") or event["a"][0]
            options = event["c"].get("_multi")
            rows.append(
                {
                    "id": event.get("EventId"),
                    "prompt": _name(options[event.get("_labelIndex", action - 1)]) if options else str(action),
                    "reward": 0.0 - event["_label_cost"],
                    "propensity": event["_label_probability"] if "_label_probability" in event else event["p"][0],
                    **_flat(event["c"], "user_"),
                }
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"line {number} is not a DSJSON decision ({type(error).__name__}: {error})") from error
    return pd.DataFrame(rows)


def _name(option: dict[str, Any]) -> str:
    """An action's place in the list may change between events, so it goes by its id, or else by its features."""
    features = _flat(option, "")
    ids = [value for key, value in features.items() if key.lower().rpartition(".")[2] in ("id", "prompt")]
    if "_tag" in option or ids or len(features) == 1:
        return str(option.get("_tag") or next(iter(ids or features.values())))
    return json.dumps(option, sort_keys=True, ensure_ascii=False)


def _flat(value: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(value, dict | list):
        return {prefix.removesuffix("."): value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    kept = [(key, item) for key, item in items if key == "_text" or not str(key).startswith("_")]
    return {name: leaf for key, item in kept for name, leaf in _flat(item, f"{prefix}{key}.").items()}
