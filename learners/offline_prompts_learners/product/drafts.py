"""Ranking drafts by the sentences that they write."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from offline_prompts.tables.columns import as_text, find_column, refuse
from offline_prompts.tables.featuriser import Featuriser
from offline_prompts.tables.paths import with_paths
from offline_prompts.tables.reading import Source, like, read_table
from offline_prompts.text.cached_encoder import BATCH
from offline_prompts_learners.evaluation.ab_table import CONFIDENCE
from offline_prompts_learners.product.chooser import Chooser
from offline_prompts_learners.product.scorer import Scorer, Texts

_MOSTLY = 0.5
_RESULTS = ("sentences", "score", "score_lower", "score_upper", "unfamiliar")


def score(
    policy: str | Path | Chooser, table: Source, *, sentence: str | None = None, by: str | None = None
) -> pd.DataFrame:
    """The table with each sentence's predicted reward as `score`, between `score_lower` and `score_upper`.

    `unfamiliar` marks a sentence that is unlike any that was logged, whose score is a guess. Any feature of the
    policy that the table lacks is taken at its logged mean. With `by`, a column such as the draft's name,
    there is one row for each of its values, with means over its sentences. The best come first, and after
    all others any that are mostly unfamiliar.
    """
    chooser = policy if isinstance(policy, Chooser) else Chooser.load(policy)
    featuriser = chooser.featuriser
    scorer = chooser.scorer
    if scorer is None:
        raise ValueError("this policy cannot score: learn again, from logs with 20 or more rows that have a sentence")
    names = [sentence] if sentence else [featuriser.names["sentence"], "sentence"]
    featuriser.ready_encoder()
    given = read_table(table, lone=names, keep_blank=isinstance(table, pd.DataFrame))
    rows = with_paths(given, [*names, *filter(None, [by]), *(one.name for one in featuriser.user + featuriser.query)])
    sentences = as_text(rows[find_column(rows, *names)])
    refuse(sentences, sentences.isna(), "the sentence is empty")
    obs = _observations(featuriser, rows)
    scores = []
    unfamiliar = []
    for start in range(0, len(rows), BATCH):
        texts = Texts.of(sentences.iloc[start : start + BATCH].tolist(), featuriser.encode)
        scores.append(scorer.scores(texts, obs[start : start + BATCH]))
        unfamiliar.append(scorer.unfamiliar(texts))

    minimise = featuriser.goal is not None and featuriser.goal.minimise
    if by is None:
        columns = _intervals(scorer, np.concatenate(scores), np.arange(len(rows)))
        return like(table, given.assign(**columns, unfamiliar=np.concatenate(unfamiliar)))
    labels = as_text(rows[find_column(rows, by)], verbatim=True)
    if labels.name in _RESULTS:
        raise ValueError(f"the result has a column {labels.name!r} of its own: rename the one that `by=` names")
    refuse(labels, labels.isna(), "the draft has no name")
    draft, drafts = pd.factorize(labels)
    count = np.bincount(draft)
    summary = pd.DataFrame(
        {labels.name: drafts, "sentences": count, **_intervals(scorer, np.concatenate(scores), draft)}
    )
    summary["unfamiliar"] = np.bincount(draft, np.concatenate(unfamiliar)) / count
    order = np.lexsort([summary["score"] * (1 if minimise else -1), summary["unfamiliar"] > _MOSTLY])
    return summary.iloc[order].reset_index(drop=True)


def _observations(featuriser: Featuriser, rows: pd.DataFrame) -> np.ndarray:
    """A feature that the table lacks is at its logged mean, which NaN stands for."""
    parts = [np.empty((len(rows), 0), np.float32)]
    for feature in featuriser.user + featuriser.query:
        name = find_column(rows, feature.name, required=False)
        if name is None:
            parts.append(np.full((len(rows), sum(feature.widths)), np.nan, np.float32))
        else:
            parts.append(feature.table(rows[name], featuriser.encode))
    return np.concatenate(parts, axis=1)


def _intervals(scorer: Scorer, scores: np.ndarray, group: np.ndarray) -> dict[str, np.ndarray]:
    """Of the mean reward in each (n,) `group`. Its rows' errors go together, so they are averaged draw by draw."""
    errors = pd.DataFrame(scores[:, 1:]).groupby(group).mean().to_numpy()
    spread = np.sqrt(np.square(errors).mean(1) + scorer.unexplained)
    margin = (stdtrit(errors.shape[1], (1 + CONFIDENCE) / 2) * spread)[group]
    value, lower, upper = (
        np.bincount(group, scorer.reward(scores[:, 0] + shift)) / np.bincount(group) for shift in (0, -margin, margin)
    )
    return {"score": value, "score_lower": lower, "score_upper": upper}
