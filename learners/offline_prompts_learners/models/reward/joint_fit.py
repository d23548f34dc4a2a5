"""Fitting the joint model: from its terms to blocks, and from their weights to a `Joint`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from offline_prompts.bandit import chunks
from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.models.reward.joint import Joint, LevelEffects, LowRank
from offline_prompts_learners.models.reward.levels import Grouping, find_groupings
from offline_prompts_learners.models.reward.response import Rewards
from offline_prompts_learners.models.reward.sides import Expansion, Side, context_sides
from offline_prompts_learners.models.reward.terms import (
    CHANGE,
    EMBEDDING,
    MAX_TESTED_PROMPTS,
    MEAN_SENTENCE,
    SENTENCE,
    Term,
    all_terms,
    levels_with_cells,
    nuisance,
)
from offline_prompts_learners.models.sentences import SentenceModel
from offline_prompts_learners.models.sentences.recurring import distinct_queries
from offline_prompts_learners.nn.blocks import Block, ByLevel, Product
from offline_prompts_learners.nn.evidence import Variance
from offline_prompts_learners.nn.layers import append_one
from offline_prompts_learners.nn.mixed import Component, MixedModel
from offline_prompts_learners.nn.sampling import shuffled

_TUNING_ROWS = 30_000  # Variances are found on no more than this many,
_TUNING_ROWS_PER_LEVEL = 12  # unless it takes more to see levels recur.
_FIRST_NOISE = 0.7
_TRIED_SHARE = 0.1  # Of the variance, that a term is allowed while forms are compared.
_TRIED_STEPS = 12


class JointFit:
    """The `terms` that the evidence leaves, with their variances. `models` then fits them to any of the rows."""

    def __init__(self, data: Data, rng: torch.Generator, sentences: SentenceModel | None) -> None:
        self.data = data
        self._sentences = sentences
        self.rewards = Rewards.of(data)
        self._inputs = Expansion.of(data, rng)
        self.groupings = find_groupings(data)
        self._tables = {EMBEDDING: data.prompt_features}
        if sentences is not None:
            self._tables[MEAN_SENTENCE] = sentences.offset[:-1] - sentences.offset[-1]
            self._logged = sentences.logged(data)

        size = max([_TUNING_ROWS, *(_TUNING_ROWS_PER_LEVEL * len(one.rows) for one in self.groupings)])
        rows = data.rows if len(data) <= size else shuffled(data.rows, rng)[:size].sort().values
        terms = self._all_terms(rows[:: 1 + len(rows) // _TUNING_ROWS])
        # Each category has a term of its own, and so a chance to look important by luck.
        self.chances = max(
            1,
            sum(term.prompt is None and isinstance(term.context, Side) and term.context.is_category for term in terms),
        )
        rewards = self.rewards.take(rows)
        clicks = rewards.log_odds is not None
        terms = self._with_one_form(terms, rows, rewards)
        untuned = MixedModel(self._components(terms, rows), 1.0 if clicks else _FIRST_NOISE)
        self._mixed = untuned.tuned(
            rewards.response(), rng, rewards.errors, clicks, strict=data.n_prompts > MAX_TESTED_PROMPTS
        )

        found = {id(block): variance for block, variance in self._mixed.components}
        pairs = zip(terms, untuned.components, strict=True)
        self.terms = [replace(term, variance=found[id(block)]) for term, (block, _) in pairs if id(block) in found]
        # The share of the rewards' variance that each term stands for.
        self.shares = [
            float(variance.of_weights(block.band) @ block.diagonal(torch.ones_like(rewards.value[:, 0]))) / len(rows)
            for block, variance in self._mixed.components
        ]
        if len(rows) < len(data):
            self._mixed = MixedModel(self._components(self.terms, data.rows), self._mixed.noise)

    def models(self, rows: Sequence[Tensor], sentences: Sequence[SentenceModel | None]) -> list[Joint]:
        """One from each set of `rows`, which predicts with the sentence model that is given for it."""
        inside = torch.zeros(len(self.data), len(rows), device=self.data.device)
        for column, own in enumerate(rows):
            inside[own, column] = 1
        weights, _ = self.rewards.fitted(self._mixed, inside)
        return [self._model(column, own) for column, own in zip(self.rewards.unit * weights.T, sentences, strict=True)]

    def _features(self, rows: Tensor) -> dict[str, Tensor]:
        """The parts of z in `Joint`, short of the 1."""
        parts = {name: table[self.data.action[rows]] for name, table in self._tables.items()}
        if self._sentences is not None:
            parts[SENTENCE] = self._logged[rows]
            parts[CHANGE] = self._logged[rows] - self._sentences.mean_over_prompts(self.data.query[rows])[:, 0]
        return parts

    def _all_terms(self, sample: Tensor) -> list[Term]:
        data = self.data
        context = self._inputs(data.obs[sample])
        parts = self._features(sample)
        inputs = append_one(torch.cat(list(parts.values()), 1))
        columns = torch.arange(inputs.shape[1] - 1, device=data.device).split(
            [part.shape[1] for part in parts.values()]
        )
        features = [Side.constant(inputs)]
        for name, own in zip(parts, columns, strict=True):
            if name != SENTENCE or data.query.shape[1]:  # With no query, it is the change.
                features += Side.of(name, inputs, own, inputs.new_ones(len(own)))

        contexts = [Side.constant(context), *context_sides(data, context)]
        terms = list(all_terms(data, contexts, features, self.groupings, context))
        menu = None if data.offered is None else distinct_queries(np.packbits(data.offered.cpu().numpy(), 1)).of_row
        for labels in (data.design.cluster, menu, data.design.period):
            if labels is not None and (grouping := Grouping.unseen(to_tensor(labels, data.device))):
                terms.append(nuisance(grouping, features[0]))
        return terms

    def _with_one_form(self, terms: list[Term], rows: Tensor, rewards: Rewards) -> list[Term]:
        """Contexts may respond to the whole sentence, or to what the prompt changed in it. The better fit decides."""
        crossed = [term for term in terms if isinstance(term.context, Side) and term.context.name]
        forms = [[term for term in crossed if term.reads == name] for name in (SENTENCE, CHANGE)]
        if not all(forms):
            return terms
        target, weight = rewards.response()(None)

        def error(form: list[Term]) -> float:
            blocks = [Component(block, Variance(_TRIED_SHARE)) for block, _ in self._components(form, rows)]
            fitted = MixedModel(blocks, 1.0).solve(target, weight, steps=_TRIED_STEPS).fitted
            return float((weight * target * (target - fitted)).sum())  # The penalised sum of squares.

        worse = max(forms, key=error)
        return [term for term in terms if term not in worse]

    def _components(self, terms: list[Term], rows: Tensor) -> list[Component]:
        data = self.data
        of_context = [term.context for term in terms] + [term.prompt for term in terms if term.quadratic]
        of_prompt = [term.prompt for term in terms if not term.quadratic]
        parts: dict[Side, list[Tensor]] = {side: [] for side in of_context + of_prompt if isinstance(side, Side)}
        for part in chunks(len(rows), self._inputs.dim):
            context = self._inputs(data.obs[rows[part]])
            features = append_one(torch.cat(list(self._features(rows[part]).values()), 1))
            for side, own in parts.items():
                own.append((features if side in of_prompt else context) @ side.basis)
        values = {side: torch.cat(parts.pop(side)) for side in list(parts)}

        def block(context: Side | Grouping, prompt: Side | None) -> Block:
            if isinstance(context, Side) and prompt is not None:
                return Product(values[context], context.band, values[prompt], prompt.band)
            if isinstance(context, Side):
                return ByLevel(data.action[rows], data.n_prompts, values[context], context.band)
            if prompt is not None:
                return ByLevel(context.of_row[rows], len(context.rows), values[prompt], prompt.band)
            cell = context.of_row[rows] * data.n_prompts + data.action[rows]
            cells = levels_with_cells(context, data.n_prompts) * data.n_prompts
            return ByLevel(cell, cells, data.reward.new_ones(len(rows), 1), cell.new_zeros(1))

        return [Component(block(term.context, term.prompt), term.variance) for term in terms]

    def _model(self, weights: Tensor, sentences: SentenceModel | None) -> Joint:
        data = self.data
        tables = {
            term: flat.reshape(block.shape)
            for term, (block, _), flat in zip(
                self.terms, self._mixed.components, weights.split(self._mixed.sizes), strict=True
            )
        }
        embedding = torch.cat(list(self._tables.values()), 1)
        width = embedding.shape[1] + (0 if sentences is None else 2 * sentences.dim) + 1
        weight = weights.new_zeros(self._inputs.dim, width)
        weight[-1, -1] = self.rewards.log_odds or 0.0
        own = []
        quadratic = []
        for term, table in tables.items():
            if not isinstance(term.context, Side):
                continue
            if term.prompt is None:
                own.append((term.context.basis, table))
            elif term.quadratic:
                quadratic.append((term.context.basis @ table, term.prompt.basis))
            else:
                weight += term.context.basis @ table @ term.prompt.basis.T

        # What has no weight is left out, which makes the policy smaller and faster.
        used = weight[:, :-1].any(0) | any(
            isinstance(term.context, Grouping) and term.reads == CHANGE for term in tables
        )
        used[embedding.shape[1] :] = used[embedding.shape[1] :].any()
        kept = pad(used, (0, 1), value=True)
        model = Joint(
            self._inputs,
            data.user_dim,
            embedding[:, used[: embedding.shape[1]]],
            sentences if used[embedding.shape[1] :].any() else None,
            weight[:, kept],
            _stacked(own, self._inputs.dim, data.n_prompts, data.device),
            _stacked(quadratic, self._inputs.dim, self._inputs.dim, data.device),
            [self._effects(one, tables, kept) for one in self.groupings if any(term.context is one for term in tables)],
            data.reward_scaler if self.rewards.log_odds is None else None,
        )
        model.fingerprint = data.fingerprint
        return model

    def _effects(self, grouping: Grouping, tables: dict[Term, Tensor], kept: Tensor) -> LevelEffects:
        """`kept` is which of the prompt's features the model has."""
        data = self.data
        own = torch.zeros(0, data.n_prompts, device=data.device)
        taste = []
        slopes = []
        for term, table in tables.items():
            if term.context is not grouping:
                continue
            if term.prompt is None:
                own = table.view(-1, data.n_prompts)
            elif term.quadratic:
                slopes.append((_with_last_row(table), term.prompt.basis))
            else:
                taste.append((_with_last_row(table), term.prompt.basis[kept]))
        assert grouping.levels is not None
        levels = len(grouping.rows) + 1
        return LevelEffects(
            grouping.levels,
            _stacked(taste, levels, int(kept.sum()), data.device),
            _stacked(slopes, levels, self._inputs.dim, data.device),
            _with_last_row(own),
        )


def _stacked(pairs: list[tuple[Tensor, Tensor]], rows: int, columns: int, device: torch.device) -> LowRank:
    """The sum of matrices that are each given as (left, right)."""
    nothing = torch.zeros(rows, 0, device=device), torch.zeros(columns, 0, device=device)
    return LowRank(*(torch.cat(sides, 1) for sides in zip(nothing, *pairs, strict=True)))


def _with_last_row(table: Tensor) -> Tensor:
    return pad(table, (0, 0, 0, 1))
