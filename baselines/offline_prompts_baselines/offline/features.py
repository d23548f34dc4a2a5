"""The features that rivals get: the same information as our learners have, on scales that suit a regression."""

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import RidgeCV

import offline_prompts as op
from offline_prompts.text.projection import principal_components, project

PENALTIES = np.logspace(-1, 5, 13)
COMPONENTS = 32  # That wider contexts and sentences are cut to, where they are multiplied or split on.
_PCA_ROWS = 4000


def context_features(logs: op.LoggedDataset, width: int | None = None) -> Callable[[np.ndarray], np.ndarray]:
    """Standardises contexts, with each embedding as one feature, and keeps at most `width` principal components."""
    mean = logs.obs.mean(0)
    scale = logs.obs.std(0)
    for start, stop in logs.embedding_spans:
        scale[start:stop] = np.linalg.norm(scale[start:stop])
    scale[scale == 0] = 1
    if not len(mean):
        return lambda obs: np.zeros((len(obs), 1))
    if width is None or len(mean) <= width:
        return lambda obs: (obs - mean) / scale
    projection = principal_components((logs.obs[:_PCA_ROWS] - mean) / scale, width)
    return lambda obs: project((obs - mean) / scale, projection)


def mean_sentences(logs: op.LoggedDataset) -> np.ndarray:
    """(n_prompts, d): the components of what each prompt wrote beyond what the query explains."""
    vectors = logs.prompt_embedding
    if logs.sentence_embedding is not None:
        written = logs.sentence_embedding - logs.sentence_embedding.mean(0)
        if logs.query.shape[1]:
            written = written - RidgeCV(PENALTIES).fit(logs.query, written).predict(logs.query).reshape(written.shape)
        vectors = np.zeros((logs.n_prompts, written.shape[1]))
        np.add.at(vectors, logs.action, written)
        vectors /= np.bincount(logs.action, minlength=logs.n_prompts).clip(1)[:, None]
    if not vectors.shape[1]:
        vectors = np.eye(logs.n_prompts, min(logs.n_prompts, COMPONENTS))
    return project(vectors, principal_components(vectors, min(COMPONENTS, *vectors.shape)))
