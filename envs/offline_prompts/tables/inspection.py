"""How a table of logs is understood."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables.allowed import PromptIndex
from offline_prompts.tables.exports import EXPORTS, Export, recognise
from offline_prompts.tables.files.sources import parts_of
from offline_prompts.tables.layout import Layout, open_logs
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.proposing import NO_PROMPT, NO_REWARD, holds_only_scores, holds_scores, propose
from offline_prompts.tables.reading import Source, read_table
from offline_prompts.tables.rendered import refuse_rendered_prompts

_FILES_TOLD_APART = 200  # More are taken to be parts of one table.
_NAMES_SCORES = re.compile("score|feedback", re.IGNORECASE)


def inspect_logs(logs: Source | Sequence[Source], **columns: Any) -> dict[str, Any]:
    """How the logs are understood. Checks every cell that learning would read, and loads no model.

    If they are a tool's export that needs settings, the result has its name in `export`, and the `settings` that were
    proposed and used. It has only those and `notes` if some setting must be filled in by hand.
    """
    layout = Layout(**columns)
    sources = [logs] if isinstance(logs, str | Path | pd.DataFrame) else list(logs)
    if layout.prompt or layout.reward:
        return _described(open_logs(sources, layout))
    sources = [read_table(one) if _is_piped(one) else one for one in sources]  # A pipe can be read only once.
    try:
        return _described(open_logs(sources, layout))
    except ValueError:
        found = _as_export(sources, layout)
        if found is None:
            raise
    export, sources, settings, notes = found
    settings |= {name: value for name, value in columns.items() if value is not None}
    names = ["-" if isinstance(one, pd.DataFrame) else str(one) for one in sources]
    known = {
        "export": export.name,
        "logs": names,
        "settings": {name: value for name, value in settings.items() if value},
    }
    if NO_PROMPT in settings["prompt"] or settings["reward"] == NO_REWARD:
        return known | {"notes": notes}
    try:
        described = _described(open_logs(sources, Layout(**settings)))
    except ValueError as error:
        return known | {"notes": [*notes, f"One thing is left to mend: {error}"]}
    return described | known | {"notes": notes + described["notes"]}


def _is_piped(source: Source) -> bool:
    if isinstance(source, pd.DataFrame):
        return False
    return str(source) == "-" or Path(source).is_fifo()


def _as_export(sources: list[Source], layout: Layout) -> tuple[Export, list[Source], dict[str, Any], list[str]] | None:
    """The export, those of the `sources` that are its logs, and the settings and notes that are proposed."""
    files = [one for source in sources for one in _files(source)]
    tables = (
        [read_table(one) for one in files] if len(files) <= _FILES_TOLD_APART else [read_table(sources)] * len(files)
    )
    export = next(filter(None, map(recognise, tables)), None)
    if export is None:
        if any(holds_scores(tables[0], one.scores) for one in EXPORTS):
            raise ValueError(
                "these are a tool's scores: give them beside the traces or runs that they are of"
            ) from None
        return None
    is_log = [recognise(table) is export and not holds_only_scores(table, export) for table in tables]
    is_log = is_log if any(is_log) else [True] * len(files)
    logs = sources if all(is_log) else [file for file, kept in zip(files, is_log, strict=True) if kept]
    others = [file for file, kept in zip(files, is_log, strict=True) if not kept]
    table = tables[0] if len(files) == 1 else read_table(logs)
    feedback = layout.feedback or others
    settings, notes = propose(export, table, read_table(feedback) if feedback else None)
    if not feedback and settings["reward"] == NO_REWARD and (feedback := _scores_beside(export, files[0], table)):
        settings, notes = propose(export, table, read_table(feedback))
    return export, logs, {"feedback": feedback or None} | settings, notes


def _files(source: Source) -> list[Source]:
    if isinstance(source, pd.DataFrame):
        return [source]
    return [f"{part.path}#{part.inside}" if part.inside else str(part.path) for part in parts_of(source)]


def _scores_beside(export: Export, file: Source, table: pd.DataFrame) -> list[Source]:
    """In the file's own events or rows, or in files beside it whose names say that they hold scores."""
    if isinstance(file, pd.DataFrame) or export.scores is None:
        return []
    beside = [
        path for path in sorted(Path(file).parent.iterdir()) if _NAMES_SCORES.search(path.name) and path != Path(file)
    ]
    inside = [f"{file}#events"] * ("events" in table) + [str(file)] * ("traceId" in table)
    for option in [*inside, *map(str, beside)]:
        with contextlib.suppress(ValueError):
            if holds_scores(read_table(option), export.scores):
                return [option]
    return []


def _described(table: LogTable) -> dict[str, Any]:
    refuse_rendered_prompts(table)
    counts = table.counts["rows"]
    if (allowed := table.optional("allowed")) is not None:
        index = PromptIndex(table.prompts)
        index.logged_masks(allowed, index.places(table.prompt))
    for guardrail in table.goal.guardrails:
        table.for_guardrail(guardrail)
    used = [*table.names.values(), *table.user, *table.query, *table.goal.cost, *table.goal.guardrails]
    features = [
        {"name": name, "role": role, "kind": kind, "missing": int(table.parsed(name).isna().sum())}
        for role, group in (("user", table.user), ("query", table.query))
        for name, kind in group.items()
    ]
    propensity = None if table.propensity is None else [float(table.propensity.min()), float(table.propensity.max())]
    return {
        "rows": len(table.table),
        "prompts": len(counts),
        "rows_per_prompt": [int(counts.min()), int(counts.max())],
        "reward_type": "binary" if table.is_rate else "continuous",
        "mean_reward": float(np.average(table.metric, weights=table.weight if "weight" in table.names else None)),
        "propensity_range": propensity,
        "columns": table.names,
        "goal": dataclasses.asdict(table.goal),
        "features": features,
        "unused": [name for name in table.table if name not in used],
        "notes": table.notes,
    }
