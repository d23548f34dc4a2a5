"""The fitted sentence model."""

import torch
from torch import Tensor, nn

from offline_prompts_learners.data import Data, to_tensor
from offline_prompts_learners.nn.layers import buffer, dot_with_table, lookup, mlp
from offline_prompts_learners.nn.sampling import normal, seeded
from offline_prompts_learners.nn.scaling import Standardise
from offline_prompts_learners.saving import stored_as

# Stored policies depend on these two.
HIDDEN = 64
_SAME_QUERY = 1e-3  # An encoder's last digits vary from batch to batch, so queries this close are the same one.
_PROBES = 6  # Random directions, which find the one query that may be the same faster than all features would.
_NUMBERS_PER_CALL = 2**15  # Copying this many takes about as long as one more call into PyTorch.


@stored_as("StandIn")
class SentenceModel(nn.Module):
    """Takes the place of p_LLM(s | q, a) with a normal distribution, in the standard units of `outputs`.

        mean(q, a) = q linear + offset[a]                        what queries and prompts add
                     + shift(q) + mixing (weights(q) * factor[a])   their interaction, if `rank` is not 0
                     + memory[q, a]                              what was really written, for `remembered` queries

    `noise` is the variance that is left in each dimension. `tower` gives the shift and the weights.
    """

    def __init__(self, inputs: Standardise, outputs: Standardise, n_prompts: int, rank: int, remembered: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.n_prompts = n_prompts
        self.rank = rank
        self.remembered = remembered
        self.dim = len(outputs.mean)

        query_dim = len(inputs.mean)
        places = n_prompts + 1  # The last place in each table holds the mean over the prompts.
        self.linear = buffer(torch.zeros(query_dim, self.dim))
        self.offset = buffer(torch.zeros(places, self.dim))
        self.tower = mlp(query_dim, HIDDEN, HIDDEN, self.dim + rank) if rank else None
        self.mixing = nn.Parameter(torch.zeros(self.dim, rank))
        self.factor = buffer(torch.zeros(places, rank))
        self.queries = buffer(torch.zeros(remembered, query_dim))
        self.memory = buffer(torch.zeros(remembered, places, self.dim))
        self.noise = buffer(torch.zeros(()))

    @property
    def unit(self) -> float:
        """The length, in the embeddings' own units, of one standard unit."""
        return float(self.outputs.scale[0])

    def mean(self, query: Tensor, prompts: Tensor) -> Tensor:
        """(b, k, dim) for (b, query_dim) queries, as logged."""
        query = self.inputs(query)
        by_query = query @ self.linear
        by_prompt = lookup(self.offset, prompts)
        if self.tower is None:
            mean = by_query[:, None] + by_prompt
        else:
            shift, weights = self.tower(query).split([self.dim, self.rank], 1)
            mean = self._interaction(weights, prompts).add_(by_prompt).add_((by_query + shift)[:, None])
        if self.remembered:
            nearest, same = self._recognise(query)
            memory = lookup(self.memory.flatten(0, 1), nearest[:, None] * len(self.offset) + prompts)
            mean.addcmul_(memory, same.float()[:, None, None])
        return mean

    def liked(
        self, taste: Tensor, query: Tensor, prompts: Tensor, sentence: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """(b, k): each row's (b, dim) `taste` times `mean` plus any `noise`, or times the (b, k, dim) `sentence`.

        No mean sentence is made, which saves a factor of `dim` in memory.
        """
        if sentence is not None:
            return (sentence @ taste[:, :, None])[:, :, 0]
        query = self.inputs(query)
        by_query = query @ self.linear
        dots = dot_with_table(taste, self.offset, prompts)
        if self.tower is not None:
            shift, weights = self.tower(query).split([self.dim, self.rank], 1)
            by_query = by_query + shift
            dots += dot_with_table(weights * (taste @ self.mixing), self.factor, prompts)
        if self.remembered:
            self._add_memory(dots, taste, query, prompts)
        if noise is not None:
            dots += taste @ noise[0].T
        return dots.add_((taste * by_query).sum(1, keepdim=True))

    def mean_over_prompts(self, query: Tensor) -> Tensor:
        """(b, 1, dim): what the query alone gives."""
        return self.mean(query, torch.full((1, 1), self.n_prompts, device=query.device))

    def sample(self, query: Tensor, action: Tensor, rng: torch.Generator) -> Tensor:
        """(b, dim): one sentence for each query and (b,) prompt."""
        mean = self.mean(query, action[:, None])[:, 0]
        return mean + self.noise.sqrt() * normal(mean.shape, rng, mean.device)

    def logged(self, data: Data) -> Tensor:
        """(n, dim): the logged sentences, in this model's units."""
        return self.outputs(logged_embeddings(data))

    def _add_memory(self, dots: Tensor, taste: Tensor, query: Tensor, prompts: Tensor) -> None:
        nearest, same = self._recognise(query)
        known = torch.where(same)[0]
        known = known[nearest[known].argsort(stable=True)]
        places, counts = nearest[known].unique_consecutive(return_counts=True)
        own = prompts.expand(len(query), -1)
        if len(known) * prompts.shape[1] * self.dim <= _NUMBERS_PER_CALL * len(places):
            memory = lookup(self.memory.flatten(0, 1), nearest[known, None] * len(self.offset) + own[known])
            dots[known] += (memory @ taste[known, :, None])[:, :, 0]
            return
        for place, rows in zip(places.tolist(), known.split(counts.tolist()), strict=True):
            dots[rows] += dot_with_table(taste[rows], self.memory[place], prompts if len(prompts) == 1 else own[rows])

    def _recognise(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """For (b, query_dim) standardised queries: the nearest remembered one, and whether it is the same."""
        probe = normal((query.shape[1], _PROBES), seeded(0), query.device).double()
        keys, remembered = (part.double() @ probe for part in (query, self.queries))
        nearest = torch.addmm(remembered.square().sum(1), keys, remembered.T, alpha=-2).min(1).indices
        return nearest, (query - self.queries[nearest]).norm(dim=1) < _SAME_QUERY

    def _interaction(self, weights: Tensor, prompts: Tensor) -> Tensor:
        """(b, k, dim): the same product either way, in whichever order is cheaper."""
        factor = lookup(self.factor, prompts)
        if prompts.shape[1] < self.dim:
            return (factor * weights[:, None]) @ self.mixing.T
        return factor @ (self.mixing * weights[:, None]).mT


def logged_embeddings(data: Data) -> Tensor:
    """(n, dim), in the embeddings' own units."""
    if data.logs.sentence_embedding is None:
        raise ValueError("sentence_embedding is missing from the logs, and this method needs it")
    return to_tensor(data.logs.sentence_embedding, data.device)
