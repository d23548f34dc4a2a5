"""The joint model's terms. Each is something about the context times something about the prompt."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from offline_prompts_learners.data import MANY_PROMPTS, Data
from offline_prompts_learners.models.reward.levels import Grouping
from offline_prompts_learners.models.reward.sides import Side, by_category
from offline_prompts_learners.nn.evidence import Variance

# The share of the rewards' variance that a term is guessed to explain, and the chance that it explains none.
_INTERCEPT = Variance(1.0)
_LEVEL = Variance(0.05, prior_absent=0.35)
_INTERACTION = Variance(0.004, prior_absent=0.6)
# What makes a prompt better for everyone is never absent, so the model is an A/B test when nothing else helps.
_IDENTITY = Variance(0.01, spread=1.0)
_FEATURE = Variance(0.006, spread=1.0)
# The best of many more prompts than this is the one with the most noise in its favour, so there each term must show.
MAX_TESTED_PROMPTS = 100

# Sides are cut to their leading components, where a term would have more weights than the rows could teach.
_ROWS_PER_WEIGHT = 3
_WEIGHTS = (512, 6144)
_MAX_QUADRATIC = 1024
_WEIGHTS_PER_ROW = 4  # Of a term that has weights for each level or prompt, which cost far less.
_MAX_SLOPES = 32  # For each level.
# What a prompt writes for a new text is known only on average. A term for the logged sentence sharpens each prompt's
# mean, but hides whatever the prompt does for some texts alone. With this many rows a prompt, the second matters more.
_ROWS_WITHOUT_SENTENCE = 200

SENTENCE = "sentence"
CHANGE = "change in the sentence"  # From the query's usual one.
MEAN_SENTENCE = "mean sentence"
EMBEDDING = "embedding"


@dataclass(frozen=True, eq=False)
class Term:
    """`context` times `prompt`, where None is the prompt's identity. If `quadratic`, both sides are of the context."""

    context: Side | Grouping
    prompt: Side | None
    variance: Variance
    quadratic: bool = False

    @property
    def reads(self) -> str:
        """What it knows of the prompt: a side's name, "identity", or nothing."""
        return "" if self.quadratic else "identity" if self.prompt is None else self.prompt.name


def all_terms(
    data: Data, contexts: list[Side], features: list[Side], groupings: list[Grouping], inputs: Tensor
) -> Iterator[Term]:
    """The first of the `contexts` and of the prompt's `features` is the constant. `inputs` are the contexts'."""
    rows = len(data)
    weights = min(max(_WEIGHTS[0], rows // _ROWS_PER_WEIGHT), _WEIGHTS[1])
    everyone, *contexts = contexts
    every_prompt, *features = features
    text_query = any(side.name == "query text" for side in contexts)

    def meets(context: Side | Grouping, feature: Side) -> bool:
        """A text's own sentence mostly restates it, so the two together would only fit the query's level again."""
        is_text = text_query and context.name.startswith("query")
        if isinstance(context, Grouping):
            return feature.name == CHANGE and not is_text
        if is_text:
            return feature.name in (MEAN_SENTENCE, EMBEDDING)
        return context.name != "curves" and feature.name != MEAN_SENTENCE

    yield Term(everyone, every_prompt, _INTERCEPT)
    rows_suffice = rows >= _ROWS_WITHOUT_SENTENCE * data.n_prompts
    many = bool(features) and data.n_prompts > MAX_TESTED_PROMPTS
    yield Term(everyone, None, _INTERACTION if many else _IDENTITY)
    for feature in features:
        if feature.name != SENTENCE and not (feature.name == CHANGE and text_query and rows_suffice):
            yield Term(everyone, feature, _INTERACTION if many else _FEATURE)
    for context in contexts:
        yield Term(context, every_prompt, _LEVEL)
        if data.n_prompts <= MANY_PROMPTS and not (context.name == "curves" and rows < context.width * data.n_prompts):
            for part in by_category(data, context, inputs):
                yield Term(part.first(rows // data.n_prompts), None, _INTERACTION)
        most = _WEIGHTS[0] if context.name == "query text" else weights
        for feature in features:
            if meets(context, feature):
                yield Term(*_cut(context, feature, most), _INTERACTION)
    for one, other in itertools.combinations(contexts, 2):
        if {one.name.split()[0], other.name.split()[0]} == {"user", "query"}:
            yield Term(*_cut(one, other, min(weights, _MAX_QUADRATIC)), _INTERACTION, quadratic=True)

    for grouping in groupings:
        slopes = min(_MAX_SLOPES, rows // len(grouping.rows) // _ROWS_PER_WEIGHT)
        yield Term(grouping, every_prompt, _LEVEL)
        if levels_with_cells(grouping, data.n_prompts):
            yield Term(grouping, None, _INTERACTION)
        for feature in features:
            if meets(grouping, feature) and slopes:
                yield Term(grouping, feature.first(slopes), _INTERACTION)
        for context in contexts:
            if (grouping.name, context.name) == ("query", "user") and context.width <= slopes:
                yield Term(grouping, context, _INTERACTION, quadratic=True)


def nuisance(grouping: Grouping, every_prompt: Side) -> Term:
    """A level for groups that a policy cannot recognise. It only keeps their effect out of the other terms."""
    return Term(grouping, every_prompt, _LEVEL)


def levels_with_cells(grouping: Grouping, n_prompts: int) -> int:
    """How many of the commonest levels have rows enough for a weight with each prompt."""
    return int((grouping.rows * _WEIGHTS_PER_ROW >= n_prompts).sum())


def _cut(one: Side, other: Side, weights: int) -> tuple[Side, Side]:
    one = one.first(max(int(weights**0.5), weights // other.width))
    return one, other.first(weights // one.width)
