"""From star ratings to the likes and dislikes that the simulator learns from."""

import itertools

import numpy as np
import pandas as pd


def binarise_and_prune(
    ratings: pd.DataFrame,
    positive_from: float,
    negative_to: float,
    min_each: int,
    balance: bool,
    seed: int = 0,
    half_stars_dislike: bool = False,
) -> pd.DataFrame:
    """Rows of (user, item, liked) in which every user and item has `min_each` likes and as many dislikes.

    With `half_stars_dislike`, a rating that is neither whole nor a like is a dislike. With `balance`, each user's
    commoner label is then thinned to the size of the other, which may leave an item with fewer than `min_each`.
    """
    if positive_from <= negative_to:
        raise ValueError(f"positive_from ({positive_from}) must be above negative_to ({negative_to})")
    stars = ratings["rating"].to_numpy()
    liked = stars >= positive_from
    rows = np.flatnonzero(liked | (stars <= negative_to) | (half_stars_dislike & (stars % 1 != 0)))
    codes = [pd.factorize(ratings[column])[0] for column in ("user", "item")]
    while len(rows):
        enough = np.ones(len(rows), bool)
        for code in codes:
            counts = np.bincount(2 * code[rows] + liked[rows], minlength=2 * code.max() + 2).reshape(-1, 2)
            enough &= (counts.min(1) >= min_each)[code[rows]]
        if enough.all():
            if balance:
                rows = rows[_balanced(codes[0][rows], liked[rows], np.random.default_rng(seed))]
            return ratings.iloc[rows][["user", "item"]].assign(liked=liked[rows]).reset_index(drop=True)
        rows = rows[enough]
    raise ValueError(
        f"pruning left no ratings: no set of users and movies has {min_each} likes (from {positive_from:g} stars) and "
        f"{min_each} dislikes (up to {negative_to:g}) each. "
        "Lower `min_each=` or `positive_from=`"
    )


def _balanced(user: np.ndarray, liked: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which ratings to keep, at random, so that each user has as many likes as dislikes."""
    side = 2 * user + liked
    fewer = np.bincount(side, minlength=2 * user.max() + 2).reshape(-1, 2).min(1)
    order = rng.permutation(len(side))
    place = np.empty(len(side), int)
    place[order] = pd.Series(order).groupby(side[order]).cumcount()
    return place < fewer[user]


def varied_order(genres: list[str], popularity: np.ndarray) -> list[int]:
    """Orders movies so that any first few are varied: each genre in turn gives its most rated movie."""
    by_genre: dict[str, list[int]] = {}
    for movie in np.argsort(-popularity, kind="stable").tolist():
        for genre in genres[movie].split(", "):
            by_genre.setdefault(genre, []).append(movie)
    turns = itertools.zip_longest(*(by_genre[genre] for genre in sorted(by_genre)))
    return list(dict.fromkeys(movie for turn in turns for movie in turn if movie is not None))
