"""Fitting the sentence model, to the logged sentences and to any that the LLM is asked for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import chunks
from offline_prompts.fingerprint import check_order
from offline_prompts.logs import LoggedDataset, Unrated
from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.models.llm import BudgetedLLM
from offline_prompts_learners.models.sentences.additive import Additive, fit_additive
from offline_prompts_learners.models.sentences.interaction import RANK, fit_interaction
from offline_prompts_learners.models.sentences.model import HIDDEN, SentenceModel, logged_embeddings
from offline_prompts_learners.models.sentences.recurring import Recurring, distinct_queries
from offline_prompts_learners.nn.scaling import Standardise

_ROWS_PER_SET_QUERY = 100  # Texts that recur so often are a set list, such as a catalogue's titles.
_RARELY_NEW = 0.05  # Of the requests.
_ROWS_TO_HIDE_ONE = 50  # For each prompt. Among so many, one row hardly moves its prompt's mean sentence.


class _Examples(NamedTuple):
    """The logged rows come first."""

    query: Tensor  # (m, query_dim)
    action: Tensor  # (m,)
    sentence: Tensor  # (m, dim)


def fit_sentences(data: Data, rng: torch.Generator, llm: BudgetedLLM | None = None) -> SentenceModel:
    """Spends the budget of `llm`, unless less covers every pair of a logged query and a prompt."""
    return SentenceFit(data, rng, llm, None).model


class SentenceFit:
    """`model` has learned from the logs, from any `unrated` rows, and from what `llm` was asked to write."""

    @torch.no_grad()
    def __init__(self, data: Data, rng: torch.Generator, llm: BudgetedLLM | None, unrated: Unrated | None) -> None:
        self._data = data
        self._examples = examples = _examples(data, llm, unrated)
        self._inputs = Standardise.of(examples.query)
        self._outputs = Standardise.of(examples.sentence, jointly=True)
        self._label = to_tensor(distinct_queries(examples.query.cpu().numpy()).of_row, data.device)
        self._query = self._inputs(examples.query)
        self._target = self._outputs(examples.sentence)
        self._interaction = None

        every_row = torch.arange(len(self._label), device=data.device)
        additive = self._additive(every_row)
        is_text = any(start >= data.user_dim for start, _ in data.logs.embedding_spans)
        is_free_text = is_text and len(every_row) < _ROWS_PER_SET_QUERY * (self._label.max() + 1)
        # Of free text, a network would learn only the topic.
        if not is_free_text and not self._memory_suffices(every_row):
            unexplained = additive.residual - additive.of_query
            self._interaction = fit_interaction(self._query, examples.action, unexplained, data.prompt_features, rng)
        if self._interaction is not None:
            for rows in chunks(len(every_row), HIDDEN):
                self._target[rows] -= self._interaction(self._query[rows], examples.action[rows])
            additive = self._additive(every_row)
        self._additive_of_all = additive
        self.model = self._model(every_row, additive)

    @torch.no_grad()
    def from_rows(self, rows: Tensor) -> SentenceModel:
        """The model as if the logs had only these `rows`, for a policy that is to be judged on the others.

        A model that remembered a row's sentence would favour the logged prompt just when that had done well.
        """
        kept = torch.cat([rows, torch.arange(len(self._data), len(self._label), device=rows.device)])
        if len(self._label) >= _ROWS_TO_HIDE_ONE * self._data.n_prompts:
            return self._model(kept, self._additive_of_all) if self.model.remembered else self.model
        return self._model(kept, self._additive(kept))

    def _memory_suffices(self, every_row: Tensor) -> bool:
        """Whether it holds every prompt's sentence for every logged query, and new queries are rare.

        The chance of a new one is the share of the logs' rows whose query came once (Good, 1953).
        """
        once = int((self._label[: len(self._data)].bincount() == 1).sum())
        return once <= _RARELY_NEW * len(self._data) and self._recurring(every_row).coverage >= 1

    def _additive(self, rows: Tensor) -> Additive:
        action = self._examples.action[rows]
        return fit_additive(
            self._query[rows], self._label[rows], action, self._target[rows], self._data.prompt_features
        )

    def _recurring(self, rows: Tensor) -> Recurring:
        return Recurring.of(self._label[rows], self._examples.action[rows], self._data.n_prompts, self._target.shape[1])

    def _model(self, rows: Tensor, additive: Additive) -> SentenceModel:
        data = self._data
        interaction = self._interaction
        recurring = self._recurring(rows)
        rank = 0 if interaction is None else RANK
        model = SentenceModel(self._inputs, self._outputs, data.n_prompts, rank, len(recurring.first_row))
        model.to(data.device)
        offset = additive.offset
        if interaction is not None and model.tower is not None:
            own_offset, factor = interaction.offset_and_factor(data.prompts[0])
            offset = offset + own_offset + interaction.mixing.bias
            model.factor = _with_mean_over_prompts(factor)
            model.tower.load_state_dict(interaction.tower.state_dict())
            model.mixing.copy_(interaction.mixing.weight)
        model.linear.copy_(additive.linear)
        model.offset = _with_mean_over_prompts(offset)
        model.noise = additive.residual.square().mean()
        if model.remembered:
            model.queries = self._query[rows[recurring.first_row]]
            rows = rows[recurring.rows]
            residual = self._target[rows] - self._query[rows] @ additive.linear
            memory, within_cells = recurring.shrunken_means(residual - additive.offset[self._examples.action[rows]])
            model.memory = _with_mean_over_prompts(memory.view(model.remembered, model.n_prompts, model.dim))
            model.noise = recurring.coverage * within_cells + (1 - recurring.coverage) * model.noise
        return model.requires_grad_(False)


def _examples(data: Data, llm: BudgetedLLM | None, unrated: Unrated | None) -> _Examples:
    examples = _Examples(data.query, data.action, logged_embeddings(data))
    if unrated is not None and len(unrated.action):
        examples = _joined(examples, _checked(unrated, data))
    if llm is None or not llm.remaining:
        return examples
    check_order(llm.generator, data.fingerprint)
    query, action = _pairs_to_ask(data.logs.query, data.n_prompts, llm.remaining, llm.rng)
    written = llm.write(query, action)
    if written.shape[1] != examples.sentence.shape[1]:
        raise ValueError(
            f"generator gave {written.shape[1]} dimensions, and the logs have {examples.sentence.shape[1]}"
        )
    return _joined(examples, (query, action, written))


def _checked(unrated: Unrated, data: Data) -> tuple[np.ndarray, ...]:
    """As the logs' own fields are."""
    query, action, sentence = unrated
    rows = LoggedDataset(
        user=np.zeros((len(action), 0)),
        query=query,
        action=action,
        reward=np.zeros(len(action)),
        sentence_embedding=sentence,
        prompt_embedding=data.logs.prompt_embedding,
    )
    sentence = np.asarray(rows.sentence_embedding)
    if (rows.query.shape[1], sentence.shape[1]) != (data.query.shape[1], logged_embeddings(data).shape[1]):
        raise ValueError("the unrated rows' queries and sentences must be as wide as those of the logs")
    return rows.query, rows.action, sentence


def _joined(examples: _Examples, more: tuple[np.ndarray, ...]) -> _Examples:
    pairs = zip(examples, more, strict=True)
    return _Examples(*(torch.cat([old, to_tensor(new, old.device).to(old.dtype)]) for old, new in pairs))


def _pairs_to_ask(
    query: np.ndarray, n_prompts: int, budget: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct (logged query, prompt) pairs. Prompts take turns, each going through the queries from a random one."""
    distinct = query[distinct_queries(query).first_row]
    turn = np.arange(min(budget, len(distinct) * n_prompts))
    action = rng.permutation(n_prompts)[turn % n_prompts]
    start = rng.integers(len(distinct), size=n_prompts)
    return distinct[(start[action] + turn // n_prompts) % len(distinct)], action


def _with_mean_over_prompts(table: Tensor) -> Tensor:
    """(..., n_prompts, d) to (..., n_prompts + 1, d)"""
    return torch.cat([table, table.mean(-2, keepdim=True)], -2)
