"""Other libraries' online agents, and the search for their best settings."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import offline_prompts_baselines as baselines

Settings = dict[str, float]
_STEP = 3  # The ratio between a setting and its neighbours.


class Peer(NamedTuple):
    """`make(env, seed, **settings)` gives the agent, if `library` is installed."""

    library: str
    make: Callable[..., Any]


def _vowpal_wabbit(env: Any, seed: int, gamma: float, rate: float | None = None) -> Any:
    """SquareCB. With no `rate`, it learns by coin betting, which has none."""
    learning = "--coin" if rate is None else f"-l {rate}"
    return baselines.VowpalWabbit(env, f"--squarecb --gamma_scale {gamma} -q xe {learning}", seed)


def _mabwiser(env: Any, seed: int, alpha: float, ridge: float) -> Any:
    from mabwiser.mab import LearningPolicy

    return baselines.MABWiser(env, LearningPolicy.LinUCB(alpha, ridge), seed=seed)


def _contextualbandits(env: Any, seed: int, alpha: float, ridge: float) -> Any:
    from contextualbandits.online import LinUCB

    policy = LinUCB(env.n_prompts, alpha, ridge, random_state=np.random.default_rng(seed))
    return baselines.ContextualBandits(env, policy)


def _shared_linucb(env: Any, seed: int, alpha: float, ridge: float) -> Any:
    """It stands for coba's, whose choices it makes in a small part of the time."""
    return baselines.LinUCB(env, alpha, ridge, seed)


PEERS = {
    "LinUCB": Peer("numpy", _shared_linucb),
    "VowpalWabbit": Peer("vowpalwabbit", _vowpal_wabbit),
    "VowpalWabbit, coin": Peer("vowpalwabbit", _vowpal_wabbit),
    "MABWiser": Peer("mabwiser", _mabwiser),
    "ContextualBandits": Peer("contextualbandits", _contextualbandits),
}


def installed() -> list[str]:
    return [name for name, peer in PEERS.items() if importlib.util.find_spec(peer.library)]


def climb(score: Callable[[Settings], float], start: Settings) -> list[tuple[Settings, float]]:
    """Every setting tried, with its score, and the best first. All its neighbours were tried, so it is at no edge.

    A neighbour has one setting multiplied or divided by three. The search moves on while one is better.
    """

    def settings_at(place: tuple[int, ...]) -> Settings:
        return {name: float(f"{start[name] * _STEP**power:.3g}") for name, power in zip(start, place, strict=True)}

    scores: dict[tuple[int, ...], float] = {}
    centre = (0,) * len(start)
    moves = np.concatenate([np.eye(len(start), dtype=int), -np.eye(len(start), dtype=int)])
    while True:
        for place in [centre, *map(tuple, (centre + moves).tolist())]:
            if place not in scores:
                scores[place] = score(settings_at(place))
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)  # Of equals, the earliest stays first.
        if ranked[0] == centre:
            return [(settings_at(place), scores[place]) for place in ranked]
        centre = ranked[0]
