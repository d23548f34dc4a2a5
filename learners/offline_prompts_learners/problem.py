"""Logs as tensors, with everything that learners derive from them and share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from offline_prompts.bandit import Generator, chunks
from offline_prompts.logs import LoggedDataset
from offline_prompts_learners.cloning import LoggingPolicy
from offline_prompts_learners.modules import Standardise, by_query
from offline_prompts_learners.policies import MANY_PROMPTS
from offline_prompts_learners.stand_in import StandIn, ask, fit_stand_in, pairs_to_ask

Table = Callable[[Tensor, Tensor], Tensor]  # (b,) rows and (1, k) prompts to (b, k) numbers
MAX_TABLE = 2**26  # Entries of a rows-by-prompts table kept between steps: 256 MB.
PAID_CALLS, FREE_CALLS = 10_000, 100_000


class Problem:
    """`reward` is standardised, and `rewards` converts to and from its units. The cached parts are fitted on demand."""

    def __init__(
        self,
        logs: LoggedDataset,
        generator: Generator | None = None,
        seed: int = 0,
        device: str = "cpu",
        generator_calls: int | None = None,
    ) -> None:
        if not isinstance(logs, LoggedDataset):
            raise ValueError(f"logs must be a LoggedDataset, not a {type(logs).__name__}")
        if generator_calls is not None and generator_calls < 0:
            raise ValueError(f"generator_calls must be at least 0, not {generator_calls}")
        self.logs, self.generator, self.device = logs, generator, torch.device(device)
        self.rng, self.torch_rng = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        free = getattr(generator, "free", False)
        self.budget = (FREE_CALLS if free else PAID_CALLS) if generator_calls is None else generator_calls
        self.unlimited = free and generator_calls is None
        self.n_prompts, self.user_dim = logs.n_prompts, logs.user.shape[1]
        self.obs, self.action = self.tensor(logs.obs), torch.tensor(logs.action, device=device)
        self.query = self.obs[:, self.user_dim :]
        self.inputs, self.rewards = Standardise.of(self.obs), Standardise.of(self.tensor(logs.reward))
        self.reward = self.rewards(self.tensor(logs.reward))
        self.rows = torch.arange(len(logs), device=device)
        self.prompts = torch.arange(self.n_prompts, device=device)[None]
        self.pool = np.arange(self.n_prompts)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self.device)

    @cached_property
    def prompt_features(self) -> Tensor:
        embedding = self.tensor(self.logs.prompt_embedding)
        return Standardise.of(embedding)(embedding)

    @cached_property
    def logging(self) -> LoggingPolicy:
        return LoggingPolicy(self.logs, self.obs, self.action, self.torch_rng)

    @cached_property
    def propensity(self) -> Tensor:
        return self.logging.propensity() if self.logs.propensity is None else self.tensor(self.logs.propensity)

    @cached_property
    def stand_in(self) -> StandIn:
        """Fitted on the logged sentences, and on as many from the generator as the budget allows."""
        logs = self.logs
        if logs.sentence_embedding is None:
            raise ValueError("sentence_embedding is missing from the logs, and this learner needs it")
        query, action, sentence = logs.query, logs.action, logs.sentence_embedding
        if self.generator is not None and self.budget:
            asked, prompts = pairs_to_ask(query, self.n_prompts, self.budget, self.rng)
            written = ask(self.generator, asked, prompts, self.rng)
            if written.shape[1] != sentence.shape[1]:
                raise ValueError(f"generator gave {written.shape[1]} dimensions, and the logs have {sentence.shape[1]}")
            self.budget -= len(prompts)
            query, action, sentence = np.r_[query, asked], np.r_[action, prompts], np.r_[sentence, written]
        action_tensor, embedding = torch.tensor(action, device=self.device), self.tensor(logs.prompt_embedding)
        return fit_stand_in(self.tensor(query), action_tensor, self.tensor(sentence), embedding, self.torch_rng)

    @cached_property
    def sentence(self) -> Tensor:
        """The logged sentences, in the stand-in's units."""
        return self.stand_in.outputs(self.tensor(np.asarray(self.logs.sentence_embedding)))

    def write(self, rows: Tensor, action: Tensor) -> Tensor:
        """A sentence for each row's query: the generator's while the budget lasts, and then the stand-in's."""
        writer: Generator = self.stand_in
        if self.generator is not None and (self.unlimited or self.budget >= len(rows)):
            writer, self.budget = self.generator, self.budget - len(rows)
        written = ask(writer, self.query[rows].cpu().numpy(), action.cpu().numpy(), self.rng)
        return self.stand_in.outputs(self.tensor(written))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.torch_rng).to(self.device)

    def some_prompts(self, size: int = 1024) -> Tensor:
        """(1, k): all prompts, or a sample of `pool` if there are many."""
        if self.n_prompts <= MANY_PROMPTS:
            return self.prompts
        return torch.tensor(
            np.sort(self.rng.choice(self.pool, min(size, len(self.pool)), replace=False)), device=self.device
        )[None]

    def in_chunks(self) -> list[Tensor]:
        """All rows, in parts that fit the memory budget, with equal queries together."""
        order = by_query(self.query)
        return [order[part] for part in chunks(len(order), self.n_prompts)]

    @torch.no_grad()
    def cached(self, table: Table) -> Table:
        """The same table, computed once if it fits in memory."""
        if self.n_prompts > MANY_PROMPTS or len(self.rows) * self.n_prompts > MAX_TABLE:
            return table
        values = self.obs.new_empty(len(self.rows), self.n_prompts)
        for rows in self.in_chunks():
            values[rows] = table(rows, self.prompts)
        return lambda rows, prompts: values.index_select(0, rows)


@dataclass(frozen=True)
class Batch:
    """What a credit function is given. Row-wise numbers are (b, 1), so that they broadcast over prompts."""

    problem: Problem
    rows: Tensor  # (b,)
    prompts: Tensor  # (1, k)
    probs: Tensor  # (b, k): the current policy, detached

    @property
    def reward(self) -> Tensor:
        return self.problem.reward[self.rows, None]

    @property
    def propensity(self) -> Tensor:
        return self.problem.propensity[self.rows, None]

    @property
    def chosen(self) -> Tensor:
        """(b, k): 1 at the logged prompt."""
        place = torch.searchsorted(self.prompts[0], self.problem.action[self.rows, None])
        return torch.zeros_like(self.probs).scatter_(1, place, 1.0)

    def of(self, table: Table) -> Tensor:
        return table(self.rows, self.prompts)
