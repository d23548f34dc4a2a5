"""Finding the rows of new logs that a policy has already seen, from the rows' fingerprints."""

import numpy as np

_RUN = 64  # Rows. Even of clicks alone, so many in the same order are no chance.
_DISTINCT = 0.99  # Where this share of fresh rows would be unlike all old ones, a match is taken for a copy.
_TOO_MANY = 6  # Standard deviations.
_HASH_BASE = np.uint64(1_000_003)


def seen_before(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, bool]:
    """Which new rows are old ones, and whether that is certain.

    Where rows differ from each other, a match is a copy. Where they do not, as with a few categories and clicks,
    fresh rows match too. Then only long runs in the same order count, and too many other matches are an error.
    """
    _, counts = np.unique(old, return_counts=True)
    novelty = (counts == 1).sum() / len(old)  # The chance that a fresh row is unlike all old ones (Good and Turing).
    matches = np.isin(new, old)
    if novelty >= _DISTINCT:
        return matches, True
    if len(new) == len(old) and (np.sort(new) == np.sort(old)).all():
        return matches, True
    seen = np.zeros(len(new), bool)
    if min(len(old), len(new)) >= _RUN:
        seen = np.convolve(np.isin(_runs(new), _runs(old)), np.ones(_RUN)) > 0
    rest = matches[~seen]
    expected_novel = novelty * len(rest)
    deviation = np.sqrt(expected_novel * (1 + 2 * len(rest) / len(old)))  # Of the count, and of `novelty` itself.
    if expected_novel - (~rest).sum() > _TOO_MANY * deviation + 1:
        raise ValueError("more of these rows match the training logs than fresh rows would: pass only newer logs")
    return seen, False


def _runs(rows: np.ndarray) -> np.ndarray:
    """A hash of each run of consecutive rows."""
    total = np.zeros(len(rows) - _RUN + 1, np.uint64)
    for offset in range(_RUN):
        total = total * _HASH_BASE + rows[offset : offset + len(total)]
    return total
