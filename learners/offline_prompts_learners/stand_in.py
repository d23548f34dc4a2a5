"""A stand-in for the generator, learned from logged sentences and from any that the real one is asked for."""

import numpy as np
import torch
from torch import Tensor, nn

from offline_prompts.bandit import Generator, Sentences, chunks
from offline_prompts_learners.descent import fit_network, hold_out
from offline_prompts_learners.modules import Dense, Standardise, Stored, buffer, lookup, mlp, with_one

_RANK = 32
_MEMORY = 2**23  # Numbers kept about particular (query, prompt) pairs.


class StandIn(Stored):
    """Predicts a sentence's mean as a query's part, a prompt's part and their low-rank interaction.

    For queries that recur, `memory` corrects that by what each prompt really wrote. `noise` is the variance left
    in each dimension. An instance is itself a generator, and so can be handed to a learner or an agent.
    """

    free = True

    def __init__(self, inputs: Standardise, outputs: Standardise, n_prompts: int, rank: int, remembered: int) -> None:
        super().__init__()
        self.inputs, self.outputs, self.rank = inputs, outputs, rank
        query_dim, self.dim = len(inputs.mean), len(outputs.mean)
        self.tower = mlp(query_dim, 64, 64, self.dim + rank) if rank else None
        self.mixing = nn.Parameter(torch.zeros(self.dim, rank))
        self.linear = buffer(torch.zeros(query_dim, self.dim))
        size = n_prompts + 1  # The last place in each table is the mean of the others.
        self.offset, self.factor = buffer(torch.zeros(size, self.dim)), buffer(torch.zeros(size, rank))
        self.queries = buffer(torch.zeros(remembered, query_dim))
        self.memory = buffer(torch.zeros(remembered, size, self.dim))
        self.noise = buffer(torch.zeros(()))

    def mean(self, query: Tensor, prompts: Tensor) -> Tensor:
        """(b, k, dim), in the standard units of `outputs`."""
        query = self.inputs(query)
        base, by_prompt = query @ self.linear, lookup(self.offset, prompts)
        if self.tower is None:
            mean = base[:, None] + by_prompt
        else:
            shift, weights = self.tower(query).split([self.dim, self.rank], 1)
            factor = lookup(self.factor, prompts)
            if factor.shape[1] < self.dim:  # The same product, in whichever order is cheaper.
                mixed = (factor * weights[:, None]) @ self.mixing.T
            else:
                mixed = factor @ (self.mixing * weights[:, None]).mT
            mean = mixed.add_(by_prompt).add_((base + shift)[:, None])
        if len(self.queries):
            # Encoders' outputs vary in their last digits from batch to batch, so a query is matched within a margin.
            distance, nearest = torch.cdist(query, self.queries, compute_mode="donot_use_mm_for_euclid_dist").min(1)
            remembered = lookup(self.memory.flatten(0, 1), nearest[:, None] * len(self.offset) + prompts)
            mean.addcmul_(remembered, (distance < 1e-3).float()[:, None, None])
        return mean

    def centre(self, query: Tensor) -> Tensor:
        """(b, 1, dim): the mean over all prompts, which is what the query alone gives."""
        return self.mean(query, torch.full((1, 1), len(self.offset) - 1, device=query.device))

    @torch.no_grad()
    def forward(self, query: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Sentences:
        device = self.offset.device
        asked = torch.tensor(query, dtype=torch.float32, device=device), torch.tensor(action, device=device)[:, None]
        mean = self.mean(*asked)[:, 0]
        jitter = torch.as_tensor(rng.standard_normal(mean.shape, np.float32), device=device)
        return Sentences(self.outputs.undo(mean + self.noise.sqrt() * jitter).cpu().numpy())


def ask(generator: Generator, query: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    embedding = np.asarray(generator(query, action, rng).embedding, np.float32)
    if embedding.ndim != 2 or len(embedding) != len(action) or not np.isfinite(embedding).all():
        raise ValueError(f"generator must give one finite embedding per row, and gave shape {embedding.shape}")
    return embedding


def pairs_to_ask(
    query: np.ndarray, n_prompts: int, budget: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Every (logged query, prompt) pair if the budget allows, else random ones, spread evenly over the prompts."""
    distinct = query[_distinct(query)[0]]
    turn = np.arange(min(budget, len(distinct) * n_prompts))
    action = rng.permutation(n_prompts)[turn % n_prompts]
    first = rng.integers(len(distinct), size=n_prompts)
    return distinct[(first[action] + turn // n_prompts) % len(distinct)], action


@torch.no_grad()
def fit_stand_in(
    query: Tensor, action: Tensor, sentence: Tensor, prompt_embedding: Tensor, generator: torch.Generator
) -> StandIn:
    inputs, outputs = Standardise.of(query), Standardise.of(sentence, jointly=True)
    prompt = Standardise.of(prompt_embedding)(prompt_embedding)
    n_prompts, dim = len(prompt), sentence.shape[1]
    first, group, count = (torch.as_tensor(part, device=query.device) for part in _distinct(query.cpu().numpy()))
    raw, query, target = query, inputs(query), outputs(sentence)

    recurring = count.argsort(descending=True, stable=True)[: min(1024, _MEMORY // (n_prompts * dim))]
    # A query earns its table by filling a good part of it, or by being one of few.
    recurring = recurring[count[recurring] >= (min(8, n_prompts / 4) if len(count) <= 256 else n_prompts / 4)]
    slot = torch.full_like(count, -1).index_put_((recurring,), torch.arange(len(recurring), device=query.device))[group]
    pair = (slot * n_prompts + action)[slot >= 0]
    seen = pair.bincount(minlength=len(recurring) * n_prompts)[:, None]
    complete = bool((slot >= 0).all() and (seen > 0).all())

    linear, offset, residual = _additive(query, action, target, prompt)
    net = _Interaction(query.shape[1], prompt, dim).to(query.device)
    train, held_out = hold_out(torch.arange(len(action), device=query.device), generator, 0.1)

    def error(rows: Tensor) -> Tensor:
        return (net(query[rows], action[rows]) - residual[rows]).square().mean()

    def helps(steps: int, margin: float) -> bool:
        net.own.zero_()
        fit_network(net, error, train, held_out, generator, min(steps, len(train) // 4))
        return bool(error(held_out) < (1 - margin) * residual[held_out].square().mean())

    # A short trial saves the long one where queries and prompts simply add up.
    interacts = not complete and helps(200, 0.01) and helps(1500, 0.03)
    stand_in = StandIn(inputs, outputs, n_prompts, _RANK * interacts, len(recurring)).to(query.device)
    if stand_in.tower is not None:
        explained = torch.cat([net(query[rows], action[rows]) for rows in chunks(len(action), 64)])
        linear, offset, residual = _additive(query, action, target - explained, prompt)
        own, factor = net.by_prompt(torch.arange(n_prompts, device=query.device))
        offset += own + net.mixing.bias
        stand_in.factor = _with_mean(factor)
        stand_in.tower.load_state_dict(net.by_query.state_dict())
        stand_in.mixing.copy_(net.mixing.weight)
    stand_in.linear, stand_in.offset = linear, _with_mean(offset)
    noise = residual.square().mean()

    if len(recurring):
        stand_in.queries = query[first[recurring]]
        known, asked = raw[slot >= 0], action[slot >= 0, None]
        fitted = torch.cat([stand_in.mean(known[rows], asked[rows])[:, 0] for rows in chunks(len(known), 1024)])
        miss = target[slot >= 0] - fitted
        mean = miss.new_zeros(len(seen), dim).index_add_(0, pair, miss) / seen.clamp_min(1)
        repeats = len(pair) - int((seen > 0).sum())
        # Only repeats of a pair tell its own quirks from the generator's randomness. Without any, assume none.
        within = (miss - mean[pair]).square().mean(1).sum() / max(repeats, 1)
        between = (miss.square().mean() - within).clamp_min(1e-12)
        memory = mean * seen * between / (seen * between + within + 1e-20)
        stand_in.memory = _with_mean(memory.view(len(recurring), n_prompts, dim))
        covered = (seen > 0).float().mean() * len(pair) / len(action)
        noise = covered * within + (1 - covered) * noise
    stand_in.noise = noise
    return stand_in.requires_grad_(False)


def _with_mean(table: Tensor) -> Tensor:
    return torch.cat([table, table.mean(-2, keepdim=True)], -2)


def _distinct(query: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct query's first row, each row's distinct query, and their counts."""
    rows = np.ascontiguousarray(np.pad(query, ((0, 0), (0, 1))))
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True, return_counts=True)[1:]


def _additive(query: Tensor, action: Tensor, target: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fits query @ linear + offset[action], each offset shrunk towards a linear function of the prompt's embedding.

    Also gives each row's residual as it would be had the row not been used for its prompt's offset.
    """

    def least_squares(features: Tensor, values: Tensor) -> Tensor:
        gram = (features.T @ features).double()
        gram += torch.eye(len(gram), device=gram.device) * (1 + 1e-6 * len(features))
        return torch.linalg.solve(gram, (features.T @ values).double()).float()

    count = action.bincount(minlength=len(prompt))[:, None].float()
    logged, prompt = count[:, 0] > 0, with_one(prompt)
    offset = target.new_zeros(len(prompt), target.shape[1])
    for _ in range(6):
        linear = least_squares(query, target - offset[action])
        rest = target - query @ linear
        mean = torch.zeros_like(offset).index_add_(0, action, rest) / count.clamp_min(1)
        prior = prompt @ least_squares(prompt[logged], mean[logged])
        repeats = len(action) - int(logged.sum())
        within = (rest - mean[action]).square().mean(1).sum() / max(repeats, 1)
        between = ((rest - prior[action]).square().mean() - within).clamp_min(1e-9)
        pull = within / between + 1e-9
        offset = prior + (mean - prior) * count / (count + pull)
    others = (count * (mean - prior))[action] - (rest - prior[action])
    return linear, offset, rest - prior[action] - others * (count[action] > 1) / (count[action] - 1 + pull)


class _Interaction(nn.Module):
    """What `StandIn` stores as tables, in the form that is trained: prompts share a network over their embeddings."""

    def __init__(self, query_dim: int, prompt: Tensor, dim: int) -> None:
        super().__init__()
        self.prompt, self.sizes = prompt, [dim, _RANK]
        self.by_query, self.shared = mlp(query_dim, 64, 64, dim + _RANK), mlp(prompt.shape[1], 64, 64, dim + _RANK)
        self.own = nn.Parameter(torch.zeros(len(prompt) if len(prompt) <= 4096 else 0, dim + _RANK))
        self.mixing = Dense(_RANK, dim)

    def by_prompt(self, action: Tensor) -> tuple[Tensor, ...]:
        vectors = self.shared(self.prompt[action])
        return (vectors + 0.3 * self.own.index_select(0, action) if len(self.own) else vectors).split(self.sizes, 1)

    def forward(self, query: Tensor, action: Tensor) -> Tensor:
        (shift, weights), (offset, factor) = self.by_query(query).split(self.sizes, 1), self.by_prompt(action)
        return shift + offset + self.mixing(weights * factor)
