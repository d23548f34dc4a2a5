"""What a reader should know before trusting a judgement."""

import numpy as np

from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.columns import as_text
from offline_prompts_learners.data import implausible
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.product.wording import Wording, quoted

_NOTABLE_UNSUPPORTED = 0.01
_FEW_EFFECTIVE_ROWS = 30
_STOPPED_ROWS = 12  # A prompt has stopped if the latest period would have had this many rows of it, and has none.
_UNITS = {
    "user": ("Users", "users"),
    "features": ("Rows with the same features", "such groups"),
    "time": ("All the traffic of an hour or a day", "such stretches"),
}


def caveats(words: Wording) -> list[str]:
    return [*on_ratings(words), *words.table.notes, *_on_design(words), *_on_support(words)]


def on_ratings(words: Wording) -> list[str]:
    """If prompts are rated at different rates, what that does to the reward as it was defined."""
    table = words.table
    only_clicks = table.unrated.empty and table.reward[table.rated].nunique() == 1  # Then the rate is the reward.
    if not table.rates_differ or only_clicks:
        return []
    counts = table.counts[table.counts["rows"] >= table.counts["rows"].median() / 2]
    rate = counts["rated"] / counts["rows"]
    most = rate.idxmax()
    least = rate.idxmin()
    text = f"Prompts are rated at different rates: {quoted(most)} in {rate[most]:.1%} of its rows, and "
    text += f"{quoted(least)} in {rate[least]:.1%}. "
    if not table.unrated.empty:
        text += f"Unrated rows are left out, so {words.metric} is the mean among those who rate. That is fair only if "
        return [text + "the prompts draw ratings from people who feel alike."]
    among_rated = table.reward[table.rated].groupby(as_text(table.prompt)[table.rated], observed=True).mean()
    among_rated = among_rated[among_rated.index.isin(counts.index)]
    best = among_rated.idxmin() if table.goal.minimise else among_rated.idxmax()
    text += f"Unrated rows count as 0, so {words.metric} also measures how often a prompt is rated. Among rated rows, "
    text += f"{quoted(most)} has {words.level(among_rated[most])}"
    text += ", which is the best." if best == most else f", and {quoted(best)} has {words.level(among_rated[best])}."
    return [text + " To judge by rated rows alone, set `missing_feedback=` to drop."]


def _on_design(words: Wording) -> list[str]:
    judged = words.judged
    study = words.study
    logs = study.data.logs
    notes = []
    if words.table.goal.minimise:
        notes.append(f"Lower {words.metric} counts as better.")
    if judged.randomised_by != "request":
        who, units = _UNITS[judged.randomised_by]
        rows = len(logs) if words.parts == 1 else len(words.table.table)
        notes.append(f"{who} kept the same prompt, so the evidence is {judged.units:,} {units}, not {rows:,} rows.")
    if not np.ptp(logs.reward):
        notes.append(f"Every row has the same {words.metric}, so no prompt can be told from another.")
    if judged.baseline == "control" and logs.allowed is not None:
        notes.append("Where a row does not allow the control, the baseline is an even mix of what it allows.")
    if logs.time is None and logs.propensity is None and 0 < np.count_nonzero(np.diff(logs.action)) < logs.n_prompts:
        notes.append(
            "Each prompt's rows come in one block, which is taken to be a sorted test. If the prompts ran one after "
            "another, this verdict does not hold: name the time column with `time=`."
        )
    if judged.periods > 1:
        notes.append(
            f"The choice of prompts changed over time. They are compared only within the {judged.periods} periods "
            "in which it stayed the same."
            + (" With no time column, the rows are taken to be oldest first." if logs.time is None else "")
        )
        if stopped := _stopped(logs, study.is_latest):
            notes.append(
                f"The latest rows no longer use {', '.join(map(quoted, stopped[:3]))}"
                f"{' and others' if stopped[3:] else ''}. Name prompts that may not come back in `retired=`."
            )
    if judged.baseline == "logging" and logs.time is None and _vary_unexplained(study):
        notes.append(
            "The propensities vary for reasons that the features do not show, so the baseline is the average "
            "over all rows. If they changed over time, name the time column with `time=`."
        )
    return notes


def _on_support(words: Wording) -> list[str]:
    gain = words.judged.gain
    logs = words.study.data.logs
    if not gain.explores:
        return []
    notes = []
    if logs.propensity is not None and (faulty := int(implausible(logs, logs.propensity).sum())):
        notes.append(f"Propensities too small to be true were replaced by the prompt's usual one, in {faulty} row(s).")
    if gain.unsupported > _NOTABLE_UNSUPPORTED:
        notes.append(f"{gain.unsupported:.0%} of the policy's choices have no like in the logs, and may pay anything.")
    if gain.effective_rows < _FEW_EFFECTIVE_ROWS:
        notes.append(
            f"The estimate is worth {gain.effective_rows:.0f} rows. More logs or fewer prompts would narrow it."
        )
    return notes


def _vary_unexplained(study: Study) -> bool:
    explained = study.latest_shares is not None or study.logging.reads_context or study.data.offered is not None
    propensity = study.data.logs.propensity
    return propensity is not None and bool(np.ptp(propensity)) and not explained


def _stopped(logs: LoggedDataset, latest: np.ndarray) -> list[str]:
    before, now = (np.bincount(logs.action[rows], minlength=logs.n_prompts) for rows in (~latest, latest))
    stopped = (now == 0) & (before / before.sum() * latest.sum() >= _STOPPED_ROWS)
    return [(logs.prompt_text or [])[prompt] for prompt in np.flatnonzero(stopped).tolist()]
