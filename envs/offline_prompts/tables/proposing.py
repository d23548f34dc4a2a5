"""Proposing settings for a tool's export, from what its columns hold."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from offline_prompts.tables.columns import TEXT, as_numbers, as_text, find_column, plain_name
from offline_prompts.tables.exports import Export, Scores
from offline_prompts.tables.paths import JOINED, inner_names, with_paths
from offline_prompts.tables.privacy import may_name_people

# In place of a column that the user has to name.
NO_PROMPT = "PROMPT_COLUMN"
NO_REWARD = "REWARD_COLUMN"
_NAMES_A_PROMPT = re.compile(r"prompt|variant|template|version|experiment|(^|_)arm$")
_BY_PEOPLE = re.compile(r"thumb|feedback|rating|like|helpful|click|accept|reward|satisf|csat|resolved|user")
_NO_SCORE = re.compile(r"cost|token|latency|usage|count|time|public|bookmark|version|idx|index|seed|temperature|id$")
_MAX_LEVELS = 50  # Of a field that is offered as a feature.


def holds_scores(table: pd.DataFrame, scores: Scores | None) -> bool:
    return scores is not None and all(_count(table, name) for name in scores.marks)


def holds_only_scores(table: pd.DataFrame, export: Export) -> bool:
    return holds_scores(table, export.scores) and not any(_has_all_parts(table, name) for name in export.prompt)


def propose(export: Export, logs: pd.DataFrame, feedback: pd.DataFrame | None) -> tuple[dict[str, Any], list[str]]:
    """Settings as `Layout` takes them, less the feedback's own path; and notes on the choices that were open."""
    notes: list[str] = []
    logs, where = _calls(export, logs, feedback)
    fields = _fields(logs, export.metadata) if export.metadata else []
    named = [name for name in fields if _NAMES_A_PROMPT.search(plain_name(name.rpartition(".")[2]))]
    rendered = [name for name in export.prompt if name.endswith(".system") or name == "name"]
    tried = [*(name for name in export.prompt if name not in rendered), *named, *rendered]
    present = [name for name in tried if _has_all_parts(logs, name)]
    prompt = next((name for name in present if _count(logs, name) > 1), next(iter(present), None))
    settings: dict[str, Any] = {"prompt": [NO_PROMPT] if prompt is None else _varying_parts(logs, prompt)}
    if prompt is None:
        notes.append("No column names each row's prompt. Log the template's name, and give that column as `prompt=`.")
    elif len(_values(logs, first := settings["prompt"][0])) < len(logs):
        where.append(f"logs:{first}!=")
        logs = logs.loc[_values(logs, first).index]

    for name, value in export.failures:
        if (_values(logs, name) == value).any():
            where.append(f"{name}!={value}")
    if prompt is not None and feedback is not None and not _best_key(export, logs, feedback)[0]:
        # Each trace has several calls, so the feedback can be of only one kind of them.
        kinds = _values(logs, first := settings["prompt"][0])
        where.append(f"logs:{first}={(kind := kinds.mode().iloc[0])}")
        notes.append(f"A trace has several calls. Check that {kind} is the one that users rated.")
        logs = logs.loc[kinds.index[kinds == kind]]

    if feedback is not None and export.scores is not None:
        settings |= _joined(export, export.scores, logs, feedback, where, notes)
    else:
        settings |= _own_reward(export, logs, where, notes)
    for role, names in {"query": export.query, "sentence": export.sentence, **export.others}.items():
        if found := next(filter(None, (_texts(logs, name, several=role == "query") for name in names)), None):
            settings[role] = found if role == "query" else found[0]
    of_user = [name for name in logs if plain_name(name).startswith("user_") and plain_name(name) != "user_id"]
    if any(_BY_PEOPLE.search(plain_name(name).removeprefix("user_")) for name in of_user):
        settings["user"] = ["none"]  # Or a score such as user-rating would be taken for an attribute.
        fields += [name for name in of_user if not _BY_PEOPLE.search(plain_name(name).removeprefix("user_"))]
    used = [settings.get("reward"), *settings["prompt"], *named]
    fields = [name for name in fields if "gen_ai." not in name]
    features = [
        name
        for name in fields
        if name not in used and not may_name_people(name) and 1 < _count(logs, name) <= _MAX_LEVELS
    ]
    if features:
        notes.append(f"If they are known before the prompt is chosen, add these with `user=`: {', '.join(features)}.")
    return {"where": where or None} | settings, notes


def _calls(export: Export, logs: pd.DataFrame, feedback: pd.DataFrame | None) -> tuple[pd.DataFrame, list[str]]:
    """The rows that are calls to the LLM, or that have the feedback; and the condition that keeps them."""
    options = []
    for name, wanted in export.calls:
        column = as_text(logs[find_column(logs, name)]).str.casefold()
        value = as_text(logs[find_column(logs, name)]).mode().iloc[0] if wanted == "*" else wanted
        if (kept := (column == value.casefold()).to_numpy()).any():
            options.append((logs[kept], [] if kept.all() else [f"{name}={value}"]))
    if feedback is not None and export.scores is not None:
        return max(options or [(logs, [])], key=lambda option: _best_key(export, option[0], feedback)[0])
    rated = [option for option in options if any(_expanded(option[0], name) for name in export.reward)]
    return next(iter(rated or options), (logs, []))


def _best_key(export: Export, logs: pd.DataFrame, feedback: pd.DataFrame) -> tuple[int, str, str]:
    """The most feedback that a key of the logs' own matches, with that key and the feedback's."""
    assert export.scores is not None
    pairs = [(ours, export.scores.key) for ours in export.keys]
    pairs += [("id", "observation_id"), ("spanId", "spanId"), ("spanId", "parentSpanId")]
    found = [(0, *pairs[0])]
    for ours, theirs in pairs:
        key = _values(logs, ours)
        their_key = _values(feedback, theirs)
        if key.is_unique:
            found.append((int(their_key.isin(key).sum()), ours, theirs))
    return max(found, key=lambda one: one[0])


def _joined(
    export: Export, scores: Scores, logs: pd.DataFrame, feedback: pd.DataFrame, where: list[str], notes: list[str]
) -> dict[str, Any]:
    names = _values(feedback, scores.name)
    if len(names):
        name = _preferred(names.value_counts().index.tolist(), notes)
        where.append(f"feedback:{scores.name}={name}")
        feedback = feedback.loc[names.index[names == name]]
    _, ours, theirs = _best_key(export, logs, feedback)
    reward = max(scores.values, key=lambda name: min(_count(feedback, name), 2))  # The first that varies.
    settings = {"join_on": ours if ours == theirs else f"{ours}={theirs}", "reward": reward, "missing_feedback": "drop"}
    return settings | ({} if _values(feedback, theirs).is_unique else {"repeated_feedback": "mean"})


def _own_reward(export: Export, logs: pd.DataFrame, where: list[str], notes: list[str]) -> dict[str, Any]:
    found = [name for pattern in export.reward for name in _expanded(logs, pattern)]
    if not export.reward:
        unknown = [name for name in [*logs, *_fields(logs, "metadata")] if not _NO_SCORE.search(plain_name(name))]
        found = [path for name in dict.fromkeys(unknown) for path in (name, f"{name}[0]") if _holds_numbers(logs, path)]
    if not found:
        notes.append("It has no scores. Export them too, and give both files; or name their column with `reward=`.")
        return {"reward": NO_REWARD}
    reward = found[0] if found[0] in export.reward else _preferred(found, notes)
    if export.scores and reward in export.scores.values and (names := _values(logs, export.scores.name)).nunique() > 1:
        where.append(f"{export.scores.name}={_preferred(names.value_counts().index.tolist(), notes)}")
    return {"reward": reward} | ({"missing_feedback": "drop"} if len(_values(logs, reward)) < len(logs) else {})


def _preferred(names: Sequence[str], notes: list[str]) -> str:
    """The score that people seem to have given, or else the first."""
    chosen = next((name for name in names if _BY_PEOPLE.search(name.lower().replace("feedback_stats", ""))), names[0])
    if others := [name for name in names if name != chosen]:
        notes.append(f"The reward is {chosen}. The other scores are {', '.join(others[:10])}.")
    return chosen


def _values(table: pd.DataFrame, name: str) -> pd.Series:
    """As texts, without gaps. Empty if there is no such column, or it holds lists or objects."""
    try:
        table = with_paths(table, [name])
        return as_text(table[find_column(table, name)]).dropna().astype(TEXT)
    except ValueError:
        return pd.Series([], dtype=TEXT)


def _count(table: pd.DataFrame, name: str) -> int:
    return _values(table, name).nunique()


def _has_all_parts(table: pd.DataFrame, name: str) -> bool:
    return all(_count(table, part) for part in name.split(JOINED))


def _varying_parts(table: pd.DataFrame, name: str) -> list[str]:
    first, *others = name.split(JOINED)
    return [first, *(part for part in others if _count(table, part) > 1 or "version" in part)]


def _holds_numbers(table: pd.DataFrame, name: str) -> bool:
    try:
        return as_numbers(_values(table, name)).nunique() > 1
    except ValueError:
        return False


def _fields(table: pd.DataFrame, outer: str) -> list[str]:
    flattened = [name for name in table if name.startswith(f"{outer}.")]
    return list(dict.fromkeys(flattened + inner_names(table, outer)))


def _expanded(table: pd.DataFrame, pattern: str) -> list[str]:
    start, star, end = pattern.partition(".*")
    names = [name for name in _fields(table, start) if name.endswith(end)] if star else [pattern]
    return [name for name in names if _count(table, name)]


def _texts(table: pd.DataFrame, pattern: str, several: bool) -> list[str]:
    """The names that have values. Of a pattern's, those that vary, with the longest texts first."""
    names = _expanded(table, pattern)
    if "*" in pattern:
        names = [name for name in names if _count(table, name) > 1 and not _NAMES_A_PROMPT.search(plain_name(name))]
        names.sort(key=lambda name: -_values(table, name).str.len().mean())
    return names if several else names[:1]
