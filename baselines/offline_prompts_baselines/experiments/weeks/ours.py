"""The loop as a team runs it, but on a simulated clock and without HTTP."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offline_prompts.tables.files.events import DECISION, FEEDBACK, POLICY, record
from offline_prompts_baselines.experiments.weeks.traffic import Week
from offline_prompts_learners.product import Chooser
from offline_prompts_learners.product.server.deciding import Decider, Plan

_FIRST_DAY = "2026-01-05"


def prompt_names(count: int) -> list[str]:
    return [f"p{place}" for place in range(count)]


def decide(decider: Decider, week: Week, salt: int) -> tuple[list[Any], np.ndarray]:
    """Each request's decision, and its prompt's place in the plan's list. `salt` gives each run other keys."""
    names = np.array(decider.plan.listed)
    asked = zip(week.attributes.to_dict("records"), week.user.tolist(), week.allowed, strict=True)
    decisions: list[Any] = decider.decide(
        [
            decider.read(attributes, f"{salt}-{user}", None if allowed.all() else names[allowed].tolist())
            for attributes, user, allowed in asked
        ]
    )
    return decisions, pd.Index(names).get_indexer(pd.Index([decision["prompt"] for decision in decisions]))


class SimulatedServer:
    """Decides as `serve` does, and writes the same log folder."""

    def __init__(self, folder: Path, plan: Plan, salt: int) -> None:
        self.folder = folder
        self._plan = plan
        self._salt = salt
        self._pending: list[tuple[float, dict[str, Any]]] = []
        self._decisions = 0
        folder.mkdir(parents=True)

    def serve(self, week: Week, chooser: Chooser | None) -> np.ndarray:
        """Each request's prompt, by its place in the plan's list."""
        decider = Decider(chooser, self._plan)
        decisions, action = decide(decider, week, self._salt)
        events = [(week.day[0], record(POLICY, decider.description))]
        outcomes = zip(decisions, week.day, week.reward(action).tolist(), week.arrival, strict=True)
        for number, (decision, day, reward, arrival) in enumerate(outcomes, self._decisions):
            events.append((day, record(DECISION, decision | {"id": f"d{number}"})))
            if not np.isnan(reward):
                events.append((arrival, record(FEEDBACK, {"id": f"d{number}", "reward": reward})))
        self._decisions += len(decisions)
        self._pending += events
        return action

    def log_until(self, day: float) -> None:
        due = [event for event in self._pending if event[0] < day]
        self._pending = [event for event in self._pending if event[0] >= day]
        lines = (
            json.dumps(event | {"time": time}) + "\n"
            for (_, event), time in zip(due, _times(when for when, _ in due), strict=True)
        )
        (self.folder / f"{day}.jsonl").write_text("".join(lines), "ascii")


def _times(days: Iterable[float]) -> list[str]:
    microseconds = (np.fromiter(days, float) * 86_400e6).astype("timedelta64[us]")
    return np.datetime_as_string(np.datetime64(_FIRST_DAY, "us") + microseconds, timezone="UTC").tolist()
