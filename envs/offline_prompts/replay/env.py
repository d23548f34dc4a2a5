"""`OfflinePrompts/Replay-v0`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offline_prompts.bandit import Bandit, Contexts, Sentences
from offline_prompts.checks import within
from offline_prompts.env import PromptEnv, PromptVectorEnv
from offline_prompts.fingerprint import Fingerprint
from offline_prompts.replay.table import ReplayTable
from offline_prompts.tables.reading import Source


def replay_bandit(
    *, table: Source | ReplayTable, held_out: float = 1 / 3, split_seed: int = 0, **columns: Any
) -> Bandit:
    """Replays a `table` in which every context met every prompt, such as an offline evaluation.

    A step shows one row of the chosen prompt for the context: its sentence, if the table has any, and its reward.
    `reset` and `collect` draw from most of the contexts. `evaluate` is exact on the others, which are `held_out` of
    them, as `split_seed` decides. With 0, both use all. `columns` go to `ReplayTable`.
    """
    within("held_out", held_out, 0, 1)
    if isinstance(table, ReplayTable) and columns:
        raise ValueError(f"this table has been read already, so give {', '.join(columns)} to ReplayTable")
    read = table if isinstance(table, ReplayTable) else ReplayTable(table, **columns)
    groups = np.random.default_rng(split_seed).permutation(np.unique(read.group))
    count = max(1, round(held_out * len(groups))) if held_out else 0
    if count >= len(groups):
        raise ValueError(
            f"holding out {held_out:.0%} of {len(groups)} distinct contexts leaves none to learn from: "
            "pass `held_out=0`, or `split_by=` with a column that tells them apart"
        )
    tested = np.isin(read.group, groups[:count])
    parts = _Parts(read, np.flatnonzero(~tested))
    return _ReplayBandit(
        parts.contexts,
        read.prompts,
        _Generator(read),
        parts.simulator,
        values=parts.values,
        sentence_dim=read.sentence_dim,
        embedding_spans=read.embedding_spans,
        held_out=read.contexts.take(tested if count else ~tested),
        table=read,
    )


@dataclass(frozen=True)
class _Parts:
    table: ReplayTable
    shown: np.ndarray  # The contexts that are not held out.

    def contexts(self, n: int, rng: np.random.Generator) -> Contexts:
        return self.table.contexts.take(self.shown[rng.integers(len(self.shown), size=n)])

    def simulator(self, contexts: Contexts, action: np.ndarray, sentences: Sentences) -> np.ndarray:
        return self.table.mean[contexts.item_id, action]

    def values(self, contexts: Contexts) -> np.ndarray:
        return self.table.mean[np.asarray(contexts.item_id)]


class _Generator:
    """The table's sentences for a query, which is recognised by its features."""

    free = True

    def __init__(self, table: ReplayTable) -> None:
        self.table = table
        self.fingerprint = Fingerprint.of(table.prompts)
        self._context = {query.tobytes(): context for context, query in enumerate(table.contexts.query)}

    def __call__(self, query: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Sentences:
        context = np.array([self._context.get(row.tobytes(), -1) for row in np.asarray(query, np.float32)])
        if (context < 0).any():
            raise ValueError(f"query, row {context.argmin()}: not the features of one of this table's queries")
        return self.table.sentences(self.table.draw(context, action, rng))


@dataclass(frozen=True)
class _ReplayBandit(Bandit):
    table: ReplayTable = field(kw_only=True)

    def respond(
        self, contexts: Contexts, action: np.ndarray, rng: np.random.Generator
    ) -> tuple[Sentences, np.ndarray, np.ndarray]:
        """The sentence and the reward are those of one row."""
        rows = self.table.draw(np.asarray(contexts.item_id), action, rng)
        sentences = self.table.sentences(rows)
        return sentences, self.simulator(contexts, action, sentences), self.table.reward[rows]


class ReplayEnv(PromptEnv):
    __doc__ = replay_bandit.__doc__

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        super().__init__(replay_bandit(**settings), render_mode)


class ReplayVectorEnv(PromptVectorEnv):
    def __init__(
        self, num_envs: int = 1, render_mode: str | None = None, autoreset_mode: Any = "SameStep", **settings: Any
    ) -> None:
        super().__init__(replay_bandit(**settings), num_envs, render_mode, autoreset_mode)
