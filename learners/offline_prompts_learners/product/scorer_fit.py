"""Fitting a `Scorer`: a mixed model in which each query has a level, so that sentences compare within a query."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from offline_prompts.text import ngrams
from offline_prompts.text.cached_encoder import CachedEncoder
from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.models.reward.levels import Grouping
from offline_prompts_learners.models.reward.response import Rewards
from offline_prompts_learners.models.reward.sides import Side, context_sides
from offline_prompts_learners.models.sentences.recurring import distinct_queries
from offline_prompts_learners.nn.blocks import Block, ByLevel, Product, Sparse
from offline_prompts_learners.nn.evidence import Variance
from offline_prompts_learners.nn.layers import append_one
from offline_prompts_learners.nn.mixed import Component, MixedModel
from offline_prompts_learners.nn.sampling import independent, shuffled
from offline_prompts_learners.product.scorer import SLOTS, Scorer, Texts, mean_rarity

_MIN_ROWS = 20
_MAX_ROWS = 50_000
_MAX_GRAMS = 2**22  # In all rows together. Beyond, a sample of the rows is used.
_DRAWS = 24  # From the posterior. They give a standard error to within a seventh.
_CROSSED_COMPONENTS = 16  # Of a sentence, that the user's features may change the worth of.
_EXAMPLES = 2000
_ODD_SHARE = 0.01  # Of new sentences like the logged ones, that each sign would call unfamiliar.
_LENGTH_MARGIN = 0.2  # In log characters, beyond the logged range.
_TEXT = Variance(0.02)  # Never absent, so that an interval allows for an effect that the logs could not show.
_OTHER = Variance(0.05, prior_absent=0.35)
_CROSSED = Variance(0.004, prior_absent=0.6)
_NEW = ("prompt", "sentence")  # Levels of which a draft is always a new one.


@dataclass(frozen=True, eq=False)
class _Part:
    """A block, with the sides of the context and of the sentence that it is a product of, if it is one."""

    name: str
    block: Block
    variance: Variance
    context: Side | None = None
    sentence: Side | None = None


@torch.no_grad()
def fit_scorer(
    data: Data, sentences: pd.Series, encode: CachedEncoder, seed: int, stratum: np.ndarray
) -> Scorer | None:
    """From the rows whose entry in the (n,) `sentences` is not a gap. None if there are too few.

    Each (n,) `stratum`, such as a stretch of time, has a level of its own.
    """
    rng = independent(seed, "scorer")
    written = data.rows[to_tensor(sentences.notna().to_numpy(), data.device)]
    if len(written) < _MIN_ROWS:
        return None
    typical = Texts.of(sentences.dropna().head(_MIN_ROWS).tolist(), encode).grams.nnz / _MIN_ROWS
    rows = shuffled(written, rng)[: min(_MAX_ROWS, int(_MAX_GRAMS / max(typical, 1)))].sort().values
    data = data.take(rows)
    of_row, distinct = pd.factorize(sentences.iloc[rows.numpy()])
    texts = Texts.of(distinct.tolist(), encode)
    rarity = ngrams.rarity(texts.grams)
    query = distinct_queries(data.logs.query).of_row

    dense = to_tensor(texts.dense[of_row], data.device)
    context = append_one(data.obs_scaler(data.obs))
    parts = _products(data, context, dense) + _grams(ngrams.weighted(texts.grams, rarity)[of_row])
    groups = {"query": query, "user": data.design.cluster, "prompt": data.logs.action, "sentence": of_row}
    groups["stratum"] = stratum[rows.numpy()]
    parts += [part for name, labels in groups.items() if labels is not None for part in _levels(name, labels)]

    rewards = Rewards.of(data, temper=False)
    is_rate = rewards.log_odds is not None
    untuned = MixedModel([Component(part.block, part.variance) for part in parts], 1.0)
    model = untuned.tuned(rewards.response(), rng, rewards.errors, known_noise=is_rate)
    weights, row_weight = rewards.fitted(model, torch.ones_like(rewards.value))
    weights = torch.cat([weights, model.posterior_errors(row_weight, _DRAWS, rng)], 1)
    fitted = {
        part: (own.view(*block.shape, -1), variance)
        for (block, variance), own in zip(model.components, weights.split(model.sizes), strict=True)
        for part in parts
        if part.block is block
    }

    scaler = data.obs_scaler
    hidden = (variance.of_weights(part.block.band)[0] for part, (_, variance) in fitted.items() if part.name in _NEW)
    return Scorer(
        mean=scaler.mean.numpy(),
        spread=scaler.scale.numpy(),
        bounds=np.stack([np.asarray(scaler.low), np.asarray(scaler.high)]),
        rarity=rarity,
        origin=rewards.log_odds if rewards.log_odds is not None else float(data.reward_scaler.mean),
        scale=rewards.unit if is_rate else float(data.reward_scaler.scale),
        is_rate=is_rate,
        rewards=[float(data.logs.reward.min()), float(data.logs.reward.max())],
        unexplained=float(sum(hidden)),
        **_tables({part: table for part, (table, _) in fitted.items()}, context.shape[1], dense.shape[1]),
        **_familiar(texts, rarity, query[np.unique(of_row, return_index=True)[1]]),
    )


def _products(data: Data, context: Tensor, dense: Tensor) -> list[_Part]:
    everyone = Side.constant(context)
    any_sentence = Side.constant(dense)
    vector, length = torch.arange(dense.shape[1] - 1).split(dense.shape[1] - 2)
    of_sentence = Side.of("meaning", dense, vector, torch.ones(len(vector)))
    of_sentence += Side.of("length", dense, length, torch.ones(1))
    of_context = context_sides(data, context)
    pairs = [(everyone, any_sentence, Variance(1.0))]
    pairs += [(everyone, side, _TEXT) for side in of_sentence]
    pairs += [(side, any_sentence, _OTHER) for side in of_context]
    pairs += [
        (one, side.first(_CROSSED_COMPONENTS), _CROSSED)
        for one in of_context
        if one.name == "user"
        for side in of_sentence
    ]
    return [
        _Part("product", Product(context @ one.basis, one.band, dense @ other.basis, other.band), variance, one, other)
        for one, other, variance in pairs
    ]


def _grams(weighted: sparse.csr_array) -> list[_Part]:
    return [_Part("words", Sparse(weighted[:, :SLOTS]), _TEXT), _Part("characters", Sparse(weighted[:, SLOTS:]), _TEXT)]


def _levels(name: str, labels: np.ndarray) -> list[_Part]:
    grouping = Grouping.unseen(torch.tensor(labels))
    if grouping is None:
        return []
    block = ByLevel(grouping.of_row, len(grouping.rows), torch.ones(len(labels), 1), torch.zeros(1, dtype=torch.long))
    return [_Part(name, block, replace(_OTHER, guess=_TEXT.guess) if name in _NEW else _OTHER)]


def _tables(weights: dict[_Part, Tensor], context_dim: int, sentence_dim: int) -> dict[str, Any]:
    """The scorer's weights, from each part's (a, b, 1 + draws)."""
    on_context = torch.zeros(context_dim, 1 + _DRAWS)
    on_sentence = torch.zeros(sentence_dim, 1 + _DRAWS)
    context_basis = torch.zeros(context_dim, 0)
    sentence_bases = [torch.zeros(sentence_dim, 0)]
    crossed = []
    for part, table in weights.items():
        if part.context is None or part.sentence is None:
            continue
        if not part.sentence.name:
            on_context += part.context.basis @ table[:, 0]
        elif not part.context.name:
            on_sentence += part.sentence.basis @ table[0]
        else:
            context_basis = part.context.basis
            sentence_bases.append(part.sentence.basis)
            crossed.append(table)
    tables = {
        "on_context": on_context,
        "on_sentence": on_sentence,
        "on_grams": torch.cat(
            [table[:, 0] for part, table in weights.items() if isinstance(part.block, Sparse)]
        ).half(),
        "context_basis": context_basis,
        "sentence_basis": torch.cat(sentence_bases, 1),
        "on_both": torch.cat(crossed, 1) if crossed else torch.zeros(0, 0, 1 + _DRAWS),
    }
    return {name: table.numpy() for name, table in tables.items()}


def _familiar(texts: Texts, rarity: np.ndarray, query: np.ndarray) -> dict[str, Any]:
    """The bounds that nearly all logged sentences keep, each judged without those of its own `query` if it can be."""
    sample = np.random.default_rng(0).permutation(len(query))[:_EXAMPLES]
    examples = texts.directions[sample]
    group = query[sample] if len(np.unique(query)) >= _MIN_ROWS else sample
    similarity = np.where(group[:, None] == group, -1, examples @ examples.T).max(1)
    # An n-gram's rarity, had the text itself not been counted.
    without_own = 1 + np.log((1 + len(query)) / texts.grams.sum(0).clip(1))
    lengths = texts.dense[:, -2]
    return {
        "examples": examples.astype(np.float16),
        "least_similarity": float(np.quantile(similarity, _ODD_SHARE)),
        "log_lengths": [float(lengths.min() - _LENGTH_MARGIN), float(lengths.max() + _LENGTH_MARGIN)],
        "most_rarity": float(np.quantile(mean_rarity(texts, without_own), 1 - _ODD_SHARE)),
    }
