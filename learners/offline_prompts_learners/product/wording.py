"""A judgement in words: the decision, and what to do next."""

import datetime
from dataclasses import dataclass

import numpy as np

from offline_prompts.tables.log_table import LogTable
from offline_prompts_learners.evaluation import Estimate
from offline_prompts_learners.evaluation.judgement import Judgement
from offline_prompts_learners.evaluation.planning import is_unseen
from offline_prompts_learners.evaluation.study import Study
from offline_prompts_learners.product.comparing import Baseline

_PROMPT_CHARACTERS = 60
_MAX_PERCENT = 10  # Times the baseline. A larger lift only says that the baseline is near 0.


def quoted(prompt: str) -> str:
    text = " ".join(prompt.split())
    return f"“{text[: _PROMPT_CHARACTERS - 1]}…”" if len(text) > _PROMPT_CHARACTERS else f"“{text}”"


def day(days: float) -> str:
    date = datetime.date(1970, 1, 1) + datetime.timedelta(days=int(np.floor(days)))
    return f"{date.day} {date:%B %Y}"


@dataclass(frozen=True)
class Wording:
    """`judged` is in the team's terms. `policy` is what to call the new policy in a sentence.

    `single` is its one first choice, if it is known to have just one. `study` is of one of the logs' `parts`.
    """

    judged: Judgement
    table: LogTable
    study: Study
    named: Baseline
    policy: str
    single: int | None = None
    parts: int = 1

    @property
    def metric(self) -> str:
        name = self.table.names["reward"]
        costs = " and ".join(self.table.goal.cost)
        return f"{name} {'with' if self.table.goal.minimise else 'net of'} the price of {costs}" if costs else name

    @property
    def baseline(self) -> str:
        if self.judged.baseline == "against":
            return "the saved policy"
        if self.judged.baseline == "control":
            return f"the control {quoted(str(self.named.control))}"
        logs = self.study.data.logs
        times = self.table.times
        shares = self.study.latest_shares
        what = "the logged choice of prompts" if shares is None else "the logged mix of prompts"
        if shares is not None and shares.max() == 1:
            what = quoted((logs.prompt_text or [])[int(shares.argmax())])
        if self.judged.baseline == "logging":
            return what
        if times is not None and times.are_dates and logs.time is not None:
            return f"{what} since {day(logs.time[self.study.is_latest].min())}"
        return f"{what} in the latest {self.parts * self.study.is_latest.sum():,} rows"

    def level(self, value: float) -> str:
        """A value of the metric."""
        return f"{value:.1%}" if self.table.is_rate else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    def change(self, gain: float) -> str:
        """The change in the metric that a gain is: in percent of the baseline, unless that is near 0."""
        change = -gain if self.table.goal.minimise else gain
        if self.has_percent:
            percent = 100 * change / abs(self.judged.baseline_value)
            return f"{percent:+.{0 if abs(percent) >= 10 else 1}f}%"
        return f"{change:+.3g}"

    def span(self, lower: float, upper: float) -> str:
        """An interval of gains, as changes from low to high."""
        ends = (upper, lower) if self.table.goal.minimise else (lower, upper)
        return " to ".join(map(self.change, ends))

    @property
    def has_percent(self) -> bool:
        """Whether the baseline is far enough from 0 to divide by."""
        base = abs(self.judged.baseline_value)
        value = self.judged.gain
        one_sign = bool((self.table.metric >= 0).all() or (self.table.metric <= 0).all())
        clear_of_zero = one_sign or base > self.judged.value.upper - self.judged.value.lower
        return clear_of_zero and base * _MAX_PERCENT > max(abs(value.value), np.finfo(float).tiny)

    @property
    def breached(self) -> list[str]:
        return [name for name, gain in self.judged.guardrails.items() if gain.verdict == "worse"]

    def guardrail_name(self, column: str) -> str:
        return f"{column} among rated rows" if column == self.table.names["reward"] else column

    @property
    def kept(self) -> str | None:
        """The prompt that is both the baseline and the policy's first choice, if there is one."""
        logs = self.study.data.logs
        running = self.named.control_in(logs)
        shares = self.study.latest_shares
        if self.judged.baseline in ("logging", "latest") and shares is not None and shares.max() == 1:
            running = int(shares.argmax())
        same = running is not None and running == self.single and self.study.data.offered is None
        return quoted((logs.prompt_text or [])[running]) if same and running is not None else None

    @property
    def decision(self) -> str:
        """One sentence."""
        gain = self.judged.gain
        effect = f"changes {self.metric} by {self.change(gain.value)} ({self.span(gain.lower, gain.upper)})"
        effect = f"against {self.baseline}, it {effect}"
        if self.kept is not None and gain.verdict != "better":
            return f"Keep {self.kept}: it runs now, and these logs show no prompt with better {self.metric}."
        if self.breached:
            harmed = " and ".join(map(self.guardrail_name, self.breached))
            return f"Do not ship {self.policy} yet: {effect}, and it clearly worsens {harmed}."
        if gain.verdict != "unclear":
            return f"{'Ship' if gain.verdict == 'better' else 'Do not ship'} {self.policy}: {effect}."
        if not gain.explores or gain.standard_error is None:
            return f"Keep {self.baseline} for now: these logs cannot compare it fairly with {self.policy}."
        return f"Do not ship {self.policy} on these logs alone: {effect}, so it may gain or lose."

    @property
    def next_step(self) -> str | None:
        gain = self.judged.gain
        step = self.judged.next_step
        if self.judged.verdict != "unclear":
            return None
        if self.breached == [self.table.names["reward"]]:
            return (
                "Learn again from the rated rows alone. If more ratings are the aim, write the blanks as 0 in the logs."
            )
        if self.breached:
            return "If that harm is a price worth paying, name the column in `cost=` with its price, and learn again."
        if not gain.explores:
            return (
                "The logs show no exploration: like requests always got the same prompt. From now on, pick the prompt "
                "at random for some of the traffic, say 10%, and log the probability of each choice as `propensity`."
            )
        if not self.study.estimable:
            return (
                "With so many prompts, the chance that each had cannot be estimated, so no gain is claimed. From now "
                "on, log the probability of each choice as `propensity`."
            )
        if not self.judged.test_rows:
            return "Give the prompts to users afresh, at random, or test on users whom the policy has not learned from."
        if self.kept is not None:
            return "A prompt whose range in the table reaches above 0 may yet win, given more of the traffic."
        if is_unseen(gain):
            return (
                "These logs hardly hold the policy's choices. Try it on a random share of the traffic, and look again."
            )
        if step is None:
            return "The gain seen is too small for any test to settle. Try prompts that differ more."
        size = f"{step.rows:,} requests" if step.users is None else f"{step.users:,} new users ({step.rows:,} requests)"
        text = f"To settle a change of this size, try it on a random {step.explore:.0%} of the traffic, "
        text += f"until the test has about {size} in all."
        if step.rows_as_now is not None:
            text += f" Or keep the traffic split as it is now, for about {step.rows_as_now:,} more requests."
        return text

    @property
    def advice(self) -> list[str]:
        return [] if self.next_step is None else [self.next_step]

    @property
    def summary(self) -> list[str]:
        guardrails = [
            f"Guardrail {self.guardrail_name(name)}: {self.guardrail(name, gain)}."
            for name, gain in self.judged.guardrails.items()
        ]
        return [self.decision, *guardrails]

    def guardrail(self, name: str, gain: Estimate) -> str:
        """The change in one guardrail, in its own units and direction."""
        if gain.verdict == "unclear" and is_unseen(gain):
            return "unknown, since it was hardly measured for the new policy's prompts"
        better = self.table.guardrails[name]
        change = -gain if better == "lower" else gain
        state = {"better": "improves", "worse": "clearly worse", "unclear": "no clear change"}[gain.verdict]
        return f"{change.value:+.3g} ({change.lower:+.3g} to {change.upper:+.3g}), where {better} is better: {state}"
