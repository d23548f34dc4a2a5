"""Which column of a team's table is what."""

import contextlib
import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from offline_prompts.checks import one_of
from offline_prompts.tables import times
from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.columns import NOTES, as_numbers, as_text, find_column, plain_name, refuse
from offline_prompts.tables.feedback import FATES, REPEATED, join_feedback, refuse_blending, settle_missing
from offline_prompts.tables.files.dsjson import WEIGHT
from offline_prompts.tables.goal import Goal, Named, columns_named
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.paths import JOINED, is_prefix, with_paths
from offline_prompts.tables.privacy import EMAIL
from offline_prompts.tables.reading import Source, read_table
from offline_prompts.tables.readings import kind_of
from offline_prompts.tables.served import SERVED, Served
from offline_prompts.tables.trials import as_rates
from offline_prompts.tables.where import Condition, Where, conditions, filtered

_SINGLE = ("prompt", "reward", "propensity", "sentence", "user_id", "time", "allowed", "weight")
_DEFAULT_NAMES = {"time": times.USUAL_NAMES, "weight": (WEIGHT,)}  # Any other role goes by its own.
_KNOWN_BEFORE = ("user_id", "time", "allowed")  # The choice of prompt, so that a team may name them as features.
_JOINING = ("join_on", "missing_feedback", "repeated_feedback")
_NONE = "none"
_ROWS_TO_SPOT_DATES = 100


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Column names; None looks for a column of the role's own name. Only the prompt and the reward must exist.

    `user` and `query` take names or patterns, and default to `user_*` and `query` or `query_*`. `user_id` and `time`
    are not features. For `user`, `query` or `time`, "none" looks for no column. `category` and `text` name columns
    whose kind is not to be guessed. `minimise`, `cost` and `guardrail` are as in `Goal.of`, and the rest as in
    `feedback`.
    With `trials`, a column of impressions, the reward's column counts the clicks among them.
    Any name may be a path into a column, as in `paths`, and `prompt` may be several. `where` is as in `conditions`.
    """

    prompt: str | Sequence[str] | None = None
    reward: str | None = None
    propensity: str | None = None
    sentence: str | None = None
    user_id: str | None = None
    time: str | None = None
    allowed: str | None = None
    trials: str | None = None
    weight: str | None = None
    where: Where | Sequence[Condition] | None = None
    user: Sequence[str] | None = None
    query: Sequence[str] | None = None
    category: Sequence[str] | None = None
    text: Sequence[str] | None = None
    minimise: bool | None = None
    cost: Named | None = None
    guardrail: Named | None = None
    feedback: Source | Sequence[Source] | None = None
    join_on: str | None = None
    missing_feedback: str | None = None
    repeated_feedback: str | None = None

    def single(self, role: str) -> Any:
        """The name that is given for a role of one column, if any."""
        given = getattr(self, role)
        return JOINED.join(given) or None if role == "prompt" and isinstance(given, list | tuple) else given

    @property
    def named(self) -> list[str]:
        """All the columns, paths and patterns of the logs that it mentions."""
        groups = [*map(self.single, (*_SINGLE, "trials")), self.user, self.query, self.category, self.text]
        names = [name for group in groups for name in (group if isinstance(group, list | tuple) else [group])]
        names += columns_named(self.cost, "cost") + columns_named(self.guardrail, "guardrail")
        return [name for name in names if isinstance(name, str)]


def open_logs(source: Source | Sequence[Source], layout: Layout, usual: dict[str, str] | None = None) -> LogTable:
    """Reads one table, or several with the same columns. `usual` has other default names for the single columns."""
    one_of("repeated_feedback", layout.repeated_feedback, None, *REPEATED)
    if (layout.feedback is None) != (layout.join_on is None):
        raise ValueError("`feedback=` and `join_on=` go together")
    table = read_table(source, repeated=layout.repeated_feedback)
    notes = list(table.attrs.pop(NOTES, []))
    served: Served | None = table.attrs.pop(SERVED, None)
    usual = usual or {}
    if served is not None:
        if layout.reward is None and usual.get("reward") in served.metrics:
            layout = replace(layout, reward=usual["reward"])
        layout = _as_the_live_policy(layout, served, notes)
        usual = {role: served.column_for(role) for role in _SINGLE}
    table, applied = _one_table(table, layout, usual, notes, may_blend=served is None)
    names = _single_columns(table, layout, usual, [] if served is None else served.attributes)
    goal = Goal.of(table, names["reward"], layout.minimise, layout.cost, layout.guardrail)
    joining = {name: value for name in _JOINING if (value := getattr(layout, name))}
    every_attribute = layout.user is None and layout.query is None
    if served is not None:
        table = _with_feedback_due(table, names["reward"], goal, notes)
        layout = _for_served(layout, served, table, names["reward"])
        joining |= {"missing_feedback": "zero"} if layout.missing_feedback == "zero" else {}
    if "trials" in names:
        if goal.guardrails:
            raise ValueError("`guardrail=` needs a row for each request, so it does not go with `trials=`")
        table = as_rates(table, names, layout.missing_feedback)
    metric, rated = settle_missing(table[names["reward"]], layout.missing_feedback)
    if layout.feedback is None and not rated.all():
        notes.append(f"{(~rated).sum()} of {len(table)} log rows had no feedback{FATES[layout.missing_feedback]}.")
    omitted = [] if served is None else [name for name in served.attributes if table[name].hasnans]
    unrated = table[metric.isna()]
    if len(unrated):
        table, rated, metric = (part[metric.notna()] for part in (table, rated, metric))

    prompt = as_text(table[names["prompt"]], verbatim=True)
    refuse(prompt, prompt.isna(), "the prompt is empty. Leave out rows that have none with `where=`")
    when = _times(table, names, layout, notes)
    guessed = "allowed" in names and layout.allowed is None
    if guessed and not PromptIndex(prompt.unique().tolist()).is_named_in(table[names["allowed"]]):
        del names["allowed"]
    user, query = _features(table, layout, names, goal)
    if when is None and layout.time is None and layout.user != []:
        when = _only_dates(table.drop(columns=[*names.values(), *user, *query]), names, notes)
    propensity = as_numbers(table[names["propensity"]], required=True) if "propensity" in names else None
    if propensity is not None:
        refuse(table[names["propensity"]], (propensity <= 0) | (propensity > 1), "{} is not a probability in (0, 1]")
    else:
        notes.append(
            "The logs have no propensities, so they are estimated from the features and the time. "
            "That holds only if nothing else swayed the choice of prompt."
        )
    if "weight" in names:
        refuse(table[names["weight"]], as_numbers(table[names["weight"]], required=True) <= 0, "{} is not above 0")
    if not user | query and layout.user is None:
        notes.append(
            "There are no user or query features, so everyone gets one prompt. Name them with `user=` and `query=`."
        )
    return LogTable(
        table=table,
        names=names,
        user=user,
        query=query,
        prompt=prompt,
        reward=metric,
        propensity=propensity,
        times=when,
        goal=goal,
        rated=rated,
        unrated=unrated,
        notes=notes,
        where=applied,
        joining=joining,
        served=served,
        every_attribute=every_attribute,
        omitted=omitted,
    )


def _as_the_live_policy(layout: Layout, served: Served, notes: list[str]) -> Layout:
    """With its goal and its rules for feedback, for what the `layout` leaves open, unless that names another reward."""
    settings, lacking = served.settings()
    if layout.reward not in (None, settings.get("reward", served.own["reward"])):
        return layout
    kept = {name: value for name, value in settings.items() if getattr(layout, name) is None}
    if kept:
        notes.append(f"As for the live policy: {', '.join(f'`{name}=` {value}' for name, value in kept.items())}.")
    notes += lacking
    return replace(layout, **kept)


def _with_feedback_due(table: pd.DataFrame, reward: str, goal: Goal, notes: list[str]) -> pd.DataFrame:
    """A log folder's rows, less those whose costs have not come yet."""
    if table[reward].isna().all():
        raise ValueError(f"no decision has a {reward} yet: send feedback with the decisions' ids")
    waiting = table[list(goal.cost)].isna().any(axis=1)
    if waiting.any():
        notes.append(f"{waiting.sum()} decisions were left out, for want of their {' or '.join(goal.cost)}.")
    return table[~waiting] if waiting.any() else table


def _for_served(layout: Layout, served: Served, table: pd.DataFrame, reward: str) -> Layout:
    """With a log folder's defaults for what the `layout` leaves open."""
    layout = replace(layout, missing_feedback=layout.missing_feedback or served.missing_means(table, reward))
    if layout.user is not None and layout.query is not None:
        return layout
    user, query, labels = served.features(table)
    named = [*_matching(table, layout.user, [], []), *_matching(table, layout.query, [], [])]
    found = {"user": user, "query": query}
    left_open = {role: names for role, names in found.items() if getattr(layout, role) is None}
    changes: dict[str, Any] = {role: [name for name in names if name not in named] for role, names in left_open.items()}
    changes["category"] = [*labels, *_matching(table, layout.category, [], [])]
    return replace(layout, **changes)


def _one_table(
    logs: pd.DataFrame, layout: Layout, usual: dict[str, str], notes: list[str], may_blend: bool
) -> tuple[pd.DataFrame, list[Condition]]:
    """The wanted rows, with their feedback and a column for each path, and the conditions that applied.

    `may_blend` is whether the logs could hold scores of several names.
    """
    tables = {"logs": logs}
    if layout.feedback is not None:
        tables["feedback"] = read_table(layout.feedback)
        notes += tables["feedback"].attrs.pop(NOTES, [])
    on_filters, applied = filtered(tables, conditions(layout.where))
    chosen_by = {role: [one.column for one in applied if one.table == role and not one.negated] for role in tables}
    table = with_paths(tables["logs"], [*layout.named, *usual.values()])
    reward = layout.reward or usual.get("reward", "reward")
    if layout.join_on:
        settings = layout.missing_feedback, layout.repeated_feedback, chosen_by["feedback"]
        table, note = join_feedback(table, tables["feedback"], layout.join_on, reward, *settings)
        on_filters.append(note)
    elif may_blend and (found := find_column(table, reward, required=False)):
        refuse_blending(table, table[found].notna(), [*chosen_by["logs"], found, *layout.named])
    notes += on_filters
    return table, applied


def _single_columns(
    table: pd.DataFrame, layout: Layout, usual: dict[str, str], attributes: list[str]
) -> dict[str, str]:
    """A request's `attributes` take no role unasked, whatever their names, but for the user's id."""
    names: dict[str, str] = {}
    for role in _SINGLE:
        given = layout.single(role)
        if role == "time" and given == _NONE and _NONE not in table:
            continue
        defaults = [*([usual[role]] if role in usual else []), *_DEFAULT_NAMES.get(role, [role])]
        barred = [] if role == "user_id" else attributes
        free = table.columns if given else [name for name in table if name not in (*names.values(), *barred)]
        try:
            found = find_column(
                free, *[given] if given else defaults, required=bool(given) or role in ("prompt", "reward")
            )
        except ValueError as error:
            raise ValueError(f"{error} (name it with `{role}=`)") from None
        if found is not None:
            names[role] = found
    # Never guessed: without it, a column of that name is no reason to read the reward as a count.
    counted = layout.trials or usual.get("trials")
    if counted and (found := find_column(table, counted, required=bool(layout.trials))):
        names["trials"] = found
    return names


def _times(table: pd.DataFrame, names: dict[str, str], layout: Layout, notes: list[str]) -> times.Times | None:
    """A column that was only guessed at, and holds something else, gives way to the next of a usual name."""
    if "time" not in names:
        return None
    if layout.time:
        return times.read_times(table[names["time"]], named=True)
    guessed = names.pop("time")
    free = [name for name in table if name not in names.values()]
    others = (find_column(free, name, required=False) for name in times.USUAL_NAMES)
    for name in dict.fromkeys([guessed, *filter(None, others)]):
        try:
            found = times.read_times(table[name], named=False)
        except ValueError as error:
            if kind_of(table[name]) == "date":  # Then it is the time, and some cell needs mending.
                raise ValueError(f'{error} (to do without the time, pass `time=` "{_NONE}")') from None
            notes.append(
                f"The column {name!r} is not used as the time: it holds no dates or order. Name one with `time=`."
            )
        else:
            names["time"] = name
            return found
    return None


def _only_dates(unused: pd.DataFrame, names: dict[str, str], notes: list[str]) -> times.Times | None:
    """With no column of a usual name, the time is the one `unused` column of dates, if there is just one."""
    found = {}
    for name in unused:
        with contextlib.suppress(ValueError):
            if kind_of(unused[name].head(_ROWS_TO_SPOT_DATES)) == "date":
                found[name] = times.read_times(unused[name], named=True)
    if len(found) > 1:
        notes.append(f"The columns {', '.join(map(repr, found))} hold dates. Name the time of each row with `time=`.")
    if len(found) != 1:
        return None
    ((names["time"], when),) = found.items()
    notes.append(f"The column {names['time']!r} is taken as the time of each row.")
    return when


def _features(
    table: pd.DataFrame, layout: Layout, names: dict[str, str], goal: Goal
) -> tuple[dict[str, str], dict[str, str]]:
    """The user's columns and the query's, each with its kind."""
    outcomes = [*(name for role, name in names.items() if role not in _KNOWN_BEFORE), *goal.cost, *goal.guardrails]
    holders = [name for name in table if any(is_prefix(name, outcome) for outcome in outcomes)]
    taken = [*names.values(), *outcomes, *holders]
    # The other fields of an outcome's object, such as user_feedback.comment, are no more known than it is.
    parents = {name.rpartition(".")[0] for name in outcomes} - {"", "user", "query"}
    beside = [name for name in table if any(is_prefix(parent, name) for parent in parents)]
    query = _matching(table, layout.query, ["query", "query_*"], taken + beside * (layout.query is None))
    user = _matching(table, layout.user, ["user_*"], taken + query + beside * (layout.user is None))
    if leaked := [name for name in user + query if name in outcomes]:
        raise ValueError(f"column {leaked[0]!r} is not known before the prompt is chosen, so it cannot be a feature")
    forced = {name: kind for kind in ("category", "text") for name in _matching(table, getattr(layout, kind), [], [])}
    if names.get("user_id") in user:
        forced.setdefault(names["user_id"], "category")
    kinds = {name: forced.get(name) or kind_of(table[name]) for name in user + query}
    return {name: kinds[name] for name in user}, {name: kinds[name] for name in query}


def _matching(table: pd.DataFrame, given: Sequence[str] | None, default: list[str], taken: Any) -> list[str]:
    if given in (_NONE, [_NONE]) and _NONE not in table:
        return []
    free = sorted((name for name in table if name not in taken and not EMAIL.search(name)), key=plain_name)
    found: list[str] = []
    for pattern in default if given is None else [given] if isinstance(given, str) else given:
        if given is None or ("*" in pattern and pattern not in table):
            matches = [name for name in free if fnmatch.fnmatchcase(plain_name(name), plain_name(pattern))]
            found += matches if matches or given is None else [str(find_column(table, pattern))]
        else:
            found.append(str(find_column(table, pattern)))
    return list(dict.fromkeys(found))
