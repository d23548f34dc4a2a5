"""What a team wants of a policy: a metric to raise or lower, costs to charge against it, and guardrails to keep."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import pandas as pd

from offline_prompts.checks import one_of, within
from offline_prompts.tables.columns import as_numbers, find_column, plain_name

Named: TypeAlias = str | Sequence[str] | tuple[str, Any] | Mapping[str, Any]

# A column's name says which way is better if it has one of these words. Earlier lists win: "cost_savings" is to be
# raised, and "revenue_loss" to be lowered.
_WORDS = (
    ("higher", "avoided fixed free minus neg negative no reduction resolved saved savings"),
    ("lower", "churn complaint complaints cost costs dislike down downvote error errors failure failures"),
    ("lower", "latency loss refund refunds regret toxicity unsubscribe"),
    ("higher", "accepted accuracy click clicked clicks conversion converted correct csat engagement helpful"),
    ("higher", "helpfulness liked nps profit quality rating retained retention revenue reward safety"),
    ("higher", "satisfaction success up"),
)


@dataclass(frozen=True)
class Goal:
    """`cost` has each column's price in units of the metric. `guardrails` says if "lower" or "higher" is better."""

    minimise: bool = False
    cost: dict[str, float] = field(default_factory=dict)
    guardrails: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, table: pd.DataFrame, metric: str, minimise: bool | None, cost: Named | None, guardrail: Named | None
    ) -> Self:
        """With the columns as `table` spells them. If `minimise` is None, the name of the `metric` decides."""
        one_of("minimise", minimise, None, True, False)
        if minimise is None:
            # A cost that is never above 0 has been negated already.
            minimise = _better_by_name(metric) == "lower" and bool(as_numbers(table[metric]).max() > 0)
        prices = {name: _price(name, price) for name, price in _settings(table, cost, "cost").items()}
        guardrails = {
            name: better or _better_by_name(name) or "lower"
            for name, better in _settings(table, guardrail, "guardrail").items()
        }
        for name, better in guardrails.items():
            one_of(f"what is better for the guardrail {name!r}", better, "lower", "higher")
        return cls(bool(minimise), prices, guardrails)

    def with_costs(self, table: pd.DataFrame, metric: pd.Series) -> pd.Series:
        """The `metric` after each cost's price, still in its own direction."""
        for name, price in self.cost.items():
            metric = metric + (price if self.minimise else -price) * as_numbers(table[name], required=True)
        return metric


def columns_named(given: Named | None, setting: str) -> list[str]:
    """In a `cost` or a `guardrail`, before the table is known. Each is there with and without any "=value"."""
    names = [name for item in _items(given, setting) for name in ([item] if isinstance(item, str) else item[:1])]
    return [*names, *(name.rsplit("=", 1)[0].strip() for name in names)]


def _items(given: Named | None, setting: str) -> list[Any]:
    if given is None:
        return []
    if not isinstance(given, Iterable):
        raise ValueError(f"`{setting}=` takes the names of columns, not {given!r}")
    is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], numbers.Real)
    return list(
        given.items() if isinstance(given, Mapping) else [given] if isinstance(given, str) or is_pair else given
    )


def _better_by_name(name: str) -> str | None:
    words = set(plain_name(name).split("_"))
    return next((better for better, listed in _WORDS if words & set(listed.split())), None)


def _settings(table: pd.DataFrame, given: Named | None, setting: str) -> dict[str, Any]:
    """From "column", "column=value", (column, number), several of those, or a mapping. None stands for no value."""
    found = {}
    for item in _items(given, setting):
        if isinstance(item, str):
            item = (item, None) if "=" not in item or item in table else item.rsplit("=", 1)
        name, value = item
        try:
            column = str(find_column(table, name.strip()))
        except ValueError as error:
            raise ValueError(f"`{setting}=`: {error}") from None
        if column in found:
            raise ValueError(f"`{setting}=` names {column!r} twice")
        found[column] = value.strip() if isinstance(value, str) else value
    return found


def _price(name: str, given: Any) -> float:
    try:
        price = 1.0 if given is None else float(given)
    except ValueError:
        raise ValueError(f"`cost=` takes COLUMN=PRICE, and {given!r} is not a number") from None
    within(f"the price of {name!r}", price, low=0)
    return price
