"""Affine maps from an encoder's many dimensions to a few."""

from typing import Any

import numpy as np

_ROUNDING = 1e-5  # A component that is this small beside the largest, or beside the mean, is float32 rounding.


def principal_components(vectors: Any, dim: int, whiten: bool = False) -> np.ndarray:
    """PCA of (n, inputs) vectors, dense or sparse, as an (inputs + 1, dim) matrix whose last row is the offset.

    Columns beyond the data's rank are zero. The outputs' mean variance is 1. With `whiten` each one's is, at the
    price of distorting distances.
    """
    from sklearn.decomposition import PCA  # Slow to import, and not needed to project.

    rows, inputs = vectors.shape
    matrix = np.zeros((inputs, dim))
    mean = np.asarray(vectors.mean(0, dtype=float))
    if dim and (vectors.max(axis=0) - vectors.min(axis=0)).sum():
        if isinstance(vectors, np.ndarray):
            pca = PCA(min(dim, rows, inputs), svd_solver="full")
        else:
            pca = PCA(min(dim, rows - 1), svd_solver="arpack", random_state=0)
        pca.fit(vectors.astype(float))
        std = pca.singular_values_ / np.sqrt(rows)
        std = std[std > _ROUNDING * max(std[0], np.abs(mean).max())]
        if len(std):
            scale = std if whiten else np.sqrt(np.mean(std**2))
            matrix[:, : len(std)] = pca.components_[: len(std)].T / scale
    return np.vstack([matrix, -mean @ matrix]).astype(np.float32)


def project(vectors: Any, projection: np.ndarray) -> np.ndarray:
    """(n, dim), for a `projection` from `principal_components`."""
    return vectors @ projection[:-1] + projection[-1]
