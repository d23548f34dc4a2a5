"""Affine maps from an encoder's many dimensions to a few."""

import numpy as np


def principal_components(vectors: np.ndarray, dim: int, whiten: bool = False) -> np.ndarray:
    """PCA as an (inputs + 1, dim) matrix whose last row is the offset. Columns beyond the data's rank are zero.

    The outputs' mean variance is 1. With `whiten` each one's is, at the price of distorting distances.
    """
    mean = vectors.mean(0, dtype=float)
    _, spread, axes = np.linalg.svd((vectors - mean) / np.sqrt(len(vectors)), full_matrices=False)
    rank = min(dim, int((spread > 1e-5 * max(spread[0], np.abs(mean).max())).sum()))
    matrix = np.zeros((vectors.shape[1], dim))
    if rank:
        matrix[:, :rank] = axes[:rank].T / (spread[:rank] if whiten else np.sqrt(np.mean(spread[:rank] ** 2)))
    return np.vstack([matrix, -mean @ matrix]).astype(np.float32)


def project(vectors: np.ndarray, projection: np.ndarray) -> np.ndarray:
    return vectors @ projection[:-1] + projection[-1]
