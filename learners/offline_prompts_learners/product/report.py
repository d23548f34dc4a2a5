"""The report as one self-contained page, for a reader who has to decide."""

import re
from pathlib import Path
from typing import Any, NamedTuple, Self

import jinja2
import numpy as np

from offline_prompts.bandit import chunks
from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.log_table import LogTable
from offline_prompts_learners.evaluation.row_policy import RowPolicy
from offline_prompts_learners.methods.auto import Fit
from offline_prompts_learners.methods.report import Report
from offline_prompts_learners.product import audiences
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.notes import on_ratings
from offline_prompts_learners.product.timeline import COLOURS, Timeline
from offline_prompts_learners.product.wording import Wording, day

_PROMPTS_SHOWN = 20
_AUDIENCES_SHOWN = 10
_PLOT_MARGIN = 1.05


class Sample(NamedTuple):
    """What the page shows of the rows that were learned from."""

    table: LogTable
    outcomes: LoggedDataset  # Of all of them, without features.
    period: np.ndarray
    rows: np.ndarray  # A sample,
    logs: LoggedDataset  # with its features.
    confirmed: list[int]

    @classmethod
    def of(cls, table: LogTable, logs: LoggedDataset, fit: Fit) -> Self:
        rows = audiences.sample_rows(logs)
        none = np.empty((len(logs), 0), np.float32)
        outcomes = logs.replace(user=none, query=none, sentence_embedding=None, embedding_spans=())
        return cls(table, outcomes, fit.trial.study.data.design.period, rows, logs[rows], audiences.confirmed(fit))


def page(report: Report, words: Wording, notes: list[str], chooser: Chooser, sample: Sample) -> str:
    """The report as HTML. Of logged text it holds only prompts and common categories, all escaped."""
    table = words.table
    logs = sample.outcomes
    first_choice = _first_choices(chooser, sample.logs)
    share = np.bincount(first_choice, minlength=logs.n_prompts) / len(first_choice)

    # The policy's own prompts come first where not all fit, and then the table is in order of lift.
    prompts = report.prompts.reset_index().assign(index=range(logs.n_prompts), share=share)
    prompts = prompts.sort_values(["share", "lift_lower"], ascending=False).head(_PROMPTS_SHOWN)
    prompts = prompts.sort_values("lift", ascending=False)
    plotted = prompts[prompts["rows"] > 0].nlargest(len(COLOURS), ["share", "rows"])["index"].tolist()
    if logs.n_prompts > _PROMPTS_SHOWN:  # Then no one prompt has rows enough for a line.
        plotted = [prompt for prompt in plotted if np.mean(logs.action == prompt) >= 1 / _PROMPTS_SHOWN]
    limits = chooser.policy.limits
    times = table.times
    rating_notes = on_ratings(words)

    environment = jinja2.Environment(autoescape=True)
    environment.filters["settings"] = lambda text: re.sub(r"`([a-z_]+)=?`", r"“\1”", text)
    return environment.from_string((Path(__file__).parent / "report.html").read_text("utf-8")).render(
        report=report,
        words=words,
        rating_notes=rating_notes,
        notes=[note for note in notes if note not in rating_notes],
        dates=None if times is None or not times.are_dates else (day(times.values.min()), day(times.values.max())),
        requests=len(table.table) + len(table.unrated),
        prompts=prompts.to_dict("records"),
        texts=chooser.prompts,
        retired=[] if limits is None else np.flatnonzero(limits.retired.cpu()).tolist(),
        reach=_PLOT_MARGIN * prompts[["lift_lower", "lift_upper"]].abs().max(axis=None) or 1,
        direction=-1 if table.goal.minimise else 1,
        timeline=Timeline.of(sample.table, logs, sample.period, plotted),
        audiences=_audiences(sample, first_choice, share),
        in_use=np.count_nonzero(share),
        explore=_share_explored(chooser, sample.logs, first_choice),
        least_propensity=None if table.propensity is None else table.propensity.min(),
        kinds=table.user | table.query,
    )


def _first_choices(chooser: Chooser, logs: LoggedDataset) -> np.ndarray:
    greedy = RowPolicy.of(chooser.policy.exploring(0.0), logs)
    rows = np.arange(len(logs))
    return np.concatenate([greedy.probs(rows[part]).argmax(1) for part in chunks(len(logs), logs.n_prompts)])


def _share_explored(chooser: Chooser, logs: LoggedDataset, first_choice: np.ndarray) -> float:
    """The uniform share, or if that is more, the share of other prompts than the first choice."""
    if chooser.policy.doubt is None:
        return chooser.policy.epsilon
    policy = RowPolicy.of(chooser.policy, logs)
    rows = np.arange(len(logs))
    parts = chunks(len(logs), logs.n_prompts)
    kept = np.concatenate([np.take_along_axis(policy.probs(rows[at]), first_choice[at, None], 1) for at in parts])
    return max(chooser.policy.epsilon, round(1 - float(kept.mean()), 2))


def _audiences(sample: Sample, first_choice: np.ndarray, share: np.ndarray) -> list[dict[str, Any]]:
    """Largest first. The best single prompt's is shown only beside some other."""
    columns = audiences.columns_of(sample.table, sample.rows)
    return [
        {"prompt": prompt, "share": share[prompt], "traits": audiences.traits(columns, first_choice == prompt)}
        for prompt in sorted(sample.confirmed, key=lambda prompt: -share[prompt])[:_AUDIENCES_SHOWN]
        if share[prompt] and len(sample.confirmed) > 1
    ]
