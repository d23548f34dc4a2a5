"""Such a table, read and checked."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from offline_prompts.bandit import Contexts, Prompts, Sentences
from offline_prompts.tables.columns import TEXT, as_text, find_column, refuse
from offline_prompts.tables.features import DEFAULT_ENCODER, Feature
from offline_prompts.tables.layout import Layout, open_logs
from offline_prompts.tables.reading import Source
from offline_prompts.tables.vectors import embed_prompts, embedding_spans, fit_features, vectors
from offline_prompts.text.cached_encoder import CachedEncoder

_USUAL_IDS = ("context_id", "query_id")


class ReplayTable:
    """A cell is one context with one prompt. `mean` is (contexts, prompts): the mean reward of each cell's rows.

    The columns are found and read as `learn` does. `context` names the one that tells contexts apart, by default
    `context_id` or `query_id`, and it is no feature. Without one, rows with the same features are one context.
    Contexts that share a value of the column `split_by` are held out together; by default, those with equal features.
    """

    def __init__(
        self,
        table: Source,
        *,
        prompt: str | None = None,
        reward: str | None = None,
        sentence: str | None = None,
        user: Sequence[str] | None = None,
        query: Sequence[str] | None = None,
        context: str | None = None,
        split_by: str | None = None,
        missing_feedback: str | None = None,
        encoder: str = DEFAULT_ENCODER,
    ) -> None:
        layout = Layout(
            prompt=prompt,
            reward=reward,
            sentence=sentence,
            user=user,
            query=query,
            time="none",
            minimise=False,
            missing_feedback=missing_feedback,
        )
        logs = open_logs(table, layout)
        rows = logs.table
        ids = find_column(rows, *[context] if context else _USUAL_IDS, required=bool(context))
        kinds = [{name: kind for name, kind in group.items() if name != ids} for group in (logs.user, logs.query)]
        alike = _labels(rows, [name for group in kinds for name in group])
        of_row = alike if ids is None else _labels(rows, [ids])
        first = np.unique(of_row, return_index=True)[1]
        if ids is not None:
            refuse(rows[ids], alike != alike[first][of_row], "the context {} has other features in an earlier row")
        together = alike if alike.any() else of_row
        self.group = (together if split_by is None else _labels(rows, [str(find_column(rows, split_by))]))[first]

        names = logs.prompts
        cell = of_row * len(names) + pd.factorize(as_text(logs.prompt), sort=True)[0]
        self._size = np.bincount(cell, minlength=len(first) * len(names)).reshape(len(first), len(names))
        if not self._size.all():
            lacking, unmet = np.argwhere(self._size == 0)[0]
            raise ValueError(
                f"every context must meet every prompt, but {np.sum(self._size == 0)} of the pairs have no row. "
                f"The context of row {rows.index[first[lacking]]} has none for {names[unmet]!r}"
            )
        self._start = self._size.cumsum().reshape(self._size.shape) - self._size
        self._by_cell = cell.argsort(kind="stable")
        self.reward = logs.metric
        self.mean = np.bincount(cell, self.reward).reshape(self._size.shape) / self._size

        self._encode = CachedEncoder(encoder, declared=True)
        distinct = rows.iloc[first]
        of_user, of_query = fit_features(distinct, kinds[0], kinds[1], self._encode)
        text = next((name for name, kind in kinds[1].items() if kind == "text"), None)
        self.contexts = Contexts(
            user=vectors(of_user, distinct, self._encode),
            query=vectors(of_query, distinct, self._encode),
            item_id=np.arange(len(first)),
            query_text=None if text is None else as_text(distinct[text]).astype(TEXT).fillna("").to_numpy(object),
        )
        self.embedding_spans = embedding_spans(of_user + of_query)
        self.prompts = Prompts(embed_prompts(names, self._encode), names)

        written = logs.optional("sentence")
        self._written = (
            None if written is None or written.isna().all() else as_text(written, verbatim=True).astype(TEXT).fillna("")
        )
        self._feature = None if self._written is None else Feature.fit(self._written, "text", self._encode, "document")
        self.sentence_dim = 0 if self._feature is None else sum(self._feature.widths)
        self._embedding = np.zeros((len(rows), self.sentence_dim), np.float32)
        self._encoded = np.zeros(len(rows), bool)

    def draw(self, context: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(n,): one row of each of those cells."""
        return self._by_cell[self._start[context, action] + rng.integers(self._size[context, action])]

    def sentences(self, rows: np.ndarray) -> Sentences:
        """Each is encoded when it is first drawn: logs need few of a large table's."""
        if self._feature is None or self._written is None:
            return Sentences(self._embedding[rows])
        if len(new := np.unique(rows[~self._encoded[rows]])):
            self._embedding[new] = self._feature.table(self._written.iloc[new], self._encode)
            self._encoded[new] = True
        return Sentences(self._embedding[rows], self._written.iloc[rows].to_numpy(object))


def _labels(table: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """(n,), from 0: equal for rows that agree in all those columns."""
    if not columns:
        return np.zeros(len(table), np.int64)
    texts = pd.DataFrame({name: as_text(table[name]).to_numpy() for name in columns})
    return texts.groupby(columns, dropna=False).ngroup().to_numpy()
