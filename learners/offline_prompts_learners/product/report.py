"""The report in words, and as one self-contained page."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from offline_prompts.bandit import chunks
from offline_prompts.logs import LoggedDataset
from offline_prompts.tables.columns import as_text
from offline_prompts.tables.layout import LogTable
from offline_prompts_learners.auto import Report
from offline_prompts_learners.estimates import Estimate
from offline_prompts_learners.product.chooser import Chooser

ADVICE = {
    "better": "The policy beats the logging policy on rows it never saw. Ship it, and keep logging.",
    "unclear": "These logs cannot tell whether the policy beats the logging policy. Do not ship it on their strength.",
    "worse": "The policy does worse than the logging policy. Do not ship it.",
}
_SAMPLE, _SHOWN = 5000, 15


def estimate_notes(gain: Estimate, explores: bool) -> list[str]:
    if not explores:
        return [
            "The logs show no exploration: like requests always got the same prompt. From now on, pick the prompt at "
            "random for some of the traffic, say 10%, and log the probability of each choice as `propensity`."
        ]
    notes = []
    if gain.unsupported > 0.01:
        notes.append(f"{gain.unsupported:.0%} of the policy's choices have no like in the logs, and may pay anything.")
    if gain.effective_rows < 30:
        notes.append(
            f"The estimate is worth {gain.effective_rows:.0f} rows. More logs or fewer prompts would narrow it."
        )
    return notes


def page(report: Report, notes: list[str], chooser: Chooser, table: LogTable, dataset: LoggedDataset) -> str:
    rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:_SAMPLE])
    obs = dataset[rows].obs
    favourite = np.concatenate(
        [chooser.policy.probs(obs[part]).argmax(1) for part in chunks(len(obs), dataset.n_prompts)]
    )
    counts, written = np.bincount(favourite), table.optional("sentence")
    features = {name: table.parsed(name, rows) for name, kind in (table.user | table.query).items() if kind != "date"}
    prompts = []
    for action in np.argsort(-counts, kind="stable")[: min(_SHOWN, np.count_nonzero(counts))]:
        logged = np.flatnonzero(dataset.action == action)
        prompts.append(
            {
                "text": chooser.prompts[action],
                "share": counts[action] / len(rows),
                "logged_share": len(logged) / len(dataset),
                "traits": _traits(features, favourite == action),
                "examples": []
                if written is None
                else as_text(written.iloc[logged[:50]]).dropna().unique()[:2].tolist(),
            }
        )
    gains = {"the logging policy": report.gain, "the best single prompt": report.gain_over_best_single}
    template = jinja2.Environment(autoescape=True).from_string(
        (Path(__file__).parent / "report.html").read_text("utf-8")
    )
    return template.render(
        report=report,
        advice=ADVICE[report.verdict],
        notes=notes,
        gains=gains,
        reach=1.05 * max(max(-gain.lower, gain.upper) for gain in gains.values()) or 1,
        best_single=chooser.prompts[report.best_single],
        explore=chooser.policy.epsilon,
        prompts=prompts,
        in_use=np.count_nonzero(counts),
        n_prompts=dataset.n_prompts,
        least_propensity=None if table.propensity is None else table.propensity.min(),
        kinds=table.user | table.query,
    )


def _traits(features: dict[str, pd.Series], group: np.ndarray) -> list[str]:
    """The three attributes in which a prompt's audience differs most from everyone."""
    found: list[tuple[Any, str]] = []
    for name, column in features.items():
        if column.dtype == float:
            inside, overall = column[group].mean(), column.mean()
            found.append((abs(inside - overall) / (column.std() or 1), f"{name}: {inside:.3g} (overall {overall:.3g})"))
        elif len(shares := column[group].value_counts() / group.sum()):
            everyone = column.value_counts()[shares.index] / len(column)
            level = (shares - everyone).idxmax()
            text = f"{name} = {level[:80]}: {shares[level]:.0%} (overall {everyone[level]:.0%})"
            found.append((2.5 * (shares - everyone)[level], text))
    return [text for gap, text in sorted((pair for pair in found if pair[0] > 0.25), reverse=True)[:3]]
