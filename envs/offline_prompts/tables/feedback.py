"""Joining logs with the feedback that lives in a second table."""

import contextlib
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from offline_prompts.checks import one_of
from offline_prompts.tables.columns import TEXT, as_keys, as_numbers, as_text, find_column, plain_name, refuse
from offline_prompts.tables.paths import column_of
from offline_prompts.tables.times import USUAL_NAMES, read_times

FATES = {None: "", "zero": " and count as reward 0", "drop": " and were dropped"}
REPEATED = ("mean", "sum", "max", "last")
# Columns that say what a score is of: in any table, and in one that holds nothing but feedback.
_NAMES_A_SCORE = re.compile(r"(^|_)(score|metric|feedback|rating|eval|evaluation|evaluator)_(name|key)$")
_NAMES_FEEDBACK = re.compile(
    r"(name|key|kind|type|metric|measure|evaluator|criterion|signal|event|(event|score|feedback|metric)_(name|type))"
)
_NAMES_SHOWN = 10


def join_feedback(
    logs: pd.DataFrame,
    scores: pd.DataFrame,
    join_on: str,
    reward: str,
    missing: str | None = None,
    repeated: str | None = None,
    chosen_by: Collection[str] = (),
) -> tuple[pd.DataFrame, str]:
    """The logs with the feedback's `reward` column, blank where there is none, and a sentence on what did not match.

    `join_on` is the key's column, or "logs_column=feedback_column". `missing` ("zero" or "drop") settles logs without
    feedback, and `repeated` ("mean", "sum", "max" or "last") several scores for one key; each is needed if it arises.
    `chosen_by` has the feedback's columns whose values were asked for by name.
    """
    one_of("missing_feedback", missing, *FATES)
    one_of("repeated_feedback", repeated, None, *REPEATED)
    ours, _, theirs = join_on.partition("=")
    key = as_keys(column_of(logs, ours)).astype(TEXT)
    advice = "If a trace has several spans, keep the one that wrote the reply with `where=`"
    refuse(
        key,
        key.isna() | key.duplicated(),
        f"{{}} is not a key of its own, so feedback cannot be matched to this row. {advice}",
    )
    try:
        their_key = as_keys(column_of(scores, theirs or ours)).astype(TEXT)
        place = pd.Index(key).get_indexer(their_key)
        written = column_of(scores, reward)
        refuse_blending(
            scores, (place >= 0) & written.notna(), [*chosen_by, str(their_key.name), str(written.name)], alone=True
        )
        value = as_numbers(written)
        wanted = (place >= 0) & value.notna()
        if repeated is None:
            advice = "say how to combine its scores with `repeated_feedback=`: mean, sum, max or last"
            refuse(their_key[wanted], their_key[wanted].duplicated(), f"{{}} has feedback twice: {advice}")
    except ValueError as error:
        raise ValueError(f"feedback: {error}") from None
    if not wanted.any():
        raise ValueError(f"no feedback matches the logs: keys look like {key.iloc[0]!r} and {their_key.iloc[0]!r}")
    rows = np.flatnonzero(wanted)
    rows = rows[_oldest_first(scores.iloc[rows])] if repeated == "last" else rows
    matched = value.iloc[rows].groupby(place[rows]).agg(repeated or "last").reindex(range(len(key))).set_axis(key.index)
    lacking = int(matched.isna().sum())
    unused = int((place < 0).sum())
    if missing is None:
        advice = f"{lacking} of {len(logs)} rows have none. Say what that means with `missing_feedback=`: zero or drop"
        refuse(key, matched.isna(), f"{{}} has no feedback; {advice}")
    joined = logs.assign(**{find_column(logs, reward, required=False) or reward: matched})
    note = f"{lacking} of {len(logs)} log rows had no feedback{FATES[missing]}; "
    note += f"{unused} of {len(scores)} feedback rows matched no log row."
    return joined, note


def _oldest_first(scores: pd.DataFrame) -> np.ndarray:
    """An order of the rows: by a column of dates with a usual name, or else as they come."""
    if (name := find_column(scores, *USUAL_NAMES, required=False)) is not None:
        with contextlib.suppress(ValueError):
            if (times := read_times(scores[name], named=False)).are_dates:
                return times.values.argsort(kind="stable")
    return np.arange(len(scores))


def refuse_blending(scores: pd.DataFrame, used: pd.Series, chosen_by: Collection[str], alone: bool = False) -> None:
    """Scores of several names, such as thumbs and toxicity, are no one reward. `alone` is for a table of scores."""
    asked = {
        find_column(scores, name, required=False) or find_column(scores, f"attributes.{name}", required=False)
        for name in chosen_by
    }
    naming = [name for name in scores if _NAMES_A_SCORE.search(plain_name(name))]
    for name in naming or [name for name in scores if alone and _NAMES_FEEDBACK.fullmatch(plain_name(name))]:
        found = as_text(scores[name][used]).dropna().unique().tolist()
        is_id = len(found) == used.sum() > _NAMES_SHOWN
        if len({text.casefold() for text in found}) > 1 and name not in asked and not is_id:
            shown = ", ".join(repr(text[:40]) for text in found[:_NAMES_SHOWN])
            raise ValueError(
                f"column {name!r} has scores of several names: {shown}. "
                f"Pick one with `where=` {name}={found[0][:40]}, or name each that is to be blended"
            )


def settle_missing(column: pd.Series, missing: str | None) -> tuple[pd.Series, pd.Series]:
    """The rewards, with blanks as 0 or, for rows to drop, NaN; and which rows were rated."""
    one_of("missing_feedback", missing, *FATES)
    reward = as_numbers(column)
    rated = reward.notna()
    if missing is None or not rated.any():
        advice = ". If that means no feedback, say what it counts as with `missing_feedback=`: zero or drop"
        refuse(column, ~rated, "{} is not a number" + (advice if rated.any() else ""))
    return reward.fillna(0) if missing == "zero" else reward, rated
