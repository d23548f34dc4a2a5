"""The interface: a contextual bandit with an auxiliary output, made of four swappable parts that work on batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

CHUNK = 2**20  # Entries of a rows-by-prompts array held at once.
FREE_TEXT = -1  # The action that a simulator is given for a prompt that is no candidate.

Info = dict[str, np.ndarray]  # What is known of some contexts beside their features, with an entry for each.


class Contexts(NamedTuple):
    """A batch of users with their queries."""

    user: np.ndarray  # (n, user_dim)
    query: np.ndarray  # (n, query_dim)
    user_id: np.ndarray | None = None
    item_id: np.ndarray | None = None
    query_text: np.ndarray | None = None

    @property
    def obs(self) -> np.ndarray:
        return np.concatenate([self.user, self.query], axis=1, dtype=np.float32)

    def take(self, rows: slice | np.ndarray) -> "Contexts":
        return Contexts._make([None if field is None else field[rows] for field in self])


class Prompts(NamedTuple):
    """The candidates. An action is an index into them."""

    embedding: np.ndarray  # (n_prompts, prompt_dim)
    text: Sequence[str] | None = None


class Sentences(NamedTuple):
    embedding: np.ndarray  # (n, sentence_dim)
    text: np.ndarray | None = None


class Generator(Protocol):
    """The frozen LLM: one sentence per (query features, prompt index) row, and nothing about reward.

    A generator whose calls cost nothing says so with `free = True`, and learners then need no budget for it.
    One that takes free text has `from_text(query, texts)`, which gives `Sentences`, and `embed(texts)`.
    """

    def __call__(self, query: np.ndarray, action: np.ndarray, rng: np.random.Generator, /) -> Sentences: ...


class Policy(Protocol):
    def probs(self, obs: np.ndarray, /) -> np.ndarray:
        """(n, n_prompts) probabilities for (n, user_dim + query_dim) observations."""


ContextSource = Callable[[int, np.random.Generator], Contexts]
RewardSimulator = Callable[[Contexts, np.ndarray, Sentences], np.ndarray]


@dataclass(frozen=True)
class Bandit:
    """`contexts(n, rng)` draws users and queries, and `simulator(contexts, action, sentences)` gives mean rewards.

    Rewards are those means plus normal noise, or with `binary` a click at that rate. `values(contexts)`, where known,
    is the (n, n_prompts) expected reward of every prompt. `sentence_dim` saves a call to the generator.
    `contexts` may also have `info(contexts)`, and `pick(options, n, rng)` for the options of `reset`.
    """

    contexts: ContextSource
    prompts: Prompts
    generator: Generator
    simulator: RewardSimulator
    reward_std: float = 0.0
    binary: bool = False
    values: Callable[[Contexts], np.ndarray] | None = None
    sentence_dim: int | None = None
    embedding_spans: Sequence[tuple[int, int]] = ()  # As in `LoggedDataset`.
    held_out: Contexts | None = None  # If given, policies are evaluated on these, and not on fresh draws.

    def __post_init__(self) -> None:
        if not self.reward_std >= 0:
            raise ValueError(f"reward_std must be at least 0, not {self.reward_std}")

    def __deepcopy__(self, memo: object) -> "Bandit":
        return self

    @property
    def n_prompts(self) -> int:
        return len(self.prompts.embedding)

    def respond(
        self, contexts: Contexts, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[Sentences, np.ndarray, np.ndarray]:
        """The sentences, their mean rewards and the observed rewards."""
        return self._rewarded(contexts, action, self.generator(contexts.query, action, rng), rng)

    def respond_to_text(
        self, contexts: Contexts, texts: Sequence[str], rng: np.random.Generator
    ) -> tuple[Sentences, np.ndarray, np.ndarray]:
        """As `respond`, for prompts that need not be candidates."""
        if not hasattr(self.generator, "from_text"):
            raise ValueError(f"an action must be one of the {self.n_prompts} prompts: this env takes no free text")
        if len(texts) != len(contexts.user) or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"actions in free text must be {len(contexts.user)} string(s), none of them blank")
        if (action := self.indices_of(texts)) is not None:  # The simulator may have these scored already.
            return self.respond(contexts, action, rng)
        sentences = self.generator.from_text(contexts.query, texts)
        return self._rewarded(contexts, np.full(len(texts), FREE_TEXT), sentences, rng)

    def indices_of(self, texts: Iterable[str]) -> np.ndarray | None:
        """Of those prompts, or None unless all are candidates."""
        places = [self._places.get(text) for text in texts]
        return None if None in places else np.array(places)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {text: place for place, text in enumerate(self.prompts.text or ())}

    def info(self, contexts: Contexts) -> Info:
        if hasattr(self.contexts, "info"):
            return self.contexts.info(contexts)
        labels = {name: getattr(contexts, name) for name in ("user_id", "item_id", "query_text")}
        return {name: np.asarray(values) for name, values in labels.items() if values is not None}

    def pick(self, options: Mapping[str, Any], n: int, rng: np.random.Generator) -> Contexts:
        """`n` contexts that agree with the `options`, and are otherwise random."""
        if not hasattr(self.contexts, "pick"):
            raise ValueError(f"this env's reset takes no options, such as {next(iter(options))!r}")
        return self.contexts.pick(options, n, rng)

    def _rewarded(
        self, contexts: Contexts, action: np.ndarray, sentences: Sentences, rng: np.random.Generator
    ) -> tuple[Sentences, np.ndarray, np.ndarray]:
        mean = self.simulator(contexts, action, sentences)
        if self.binary:
            return sentences, mean, (rng.random(len(action)) < mean).astype(float)
        return sentences, mean, mean + rng.normal(0, self.reward_std, len(action))


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows, each small enough that `width` entries a row fit the memory budget."""
    size = max(1, CHUNK // max(1, width))
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def checked_probs(policy: Policy | None, obs: np.ndarray, n_prompts: int, **more: Any) -> np.ndarray:
    """The policy's probabilities, verified. None is the uniform policy."""
    if policy is None:
        return np.full((len(obs), n_prompts), 1 / n_prompts)
    probs = np.asarray(policy.probs(obs, **more))
    name = type(policy).__name__
    if probs.shape != (len(obs), n_prompts):
        raise ValueError(f"{name}.probs gave shape {probs.shape}, not {(len(obs), n_prompts)}")
    bad = ~((abs(probs.sum(1) - 1) < 1e-3) & (probs.min(1) >= 0))
    if bad.any():
        raise ValueError(f"{name}.probs: row {bad.argmax()} is not a probability distribution")
    return probs


def sample_actions(probs: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """One action per row of `probs`, from one uniform draw in [0, 1) each."""
    mass = probs.cumsum(1, dtype=np.float64)
    return (mass <= draws[:, None] * mass[:, -1:]).sum(1)
