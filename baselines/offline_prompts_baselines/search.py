"""Policy search: maximising a noisy function of a few parameters. The methods are those of Powell's chapter 7."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import minimize

from offline_prompts.checks import one_of
from offline_prompts.logs import LoggedDataset
from offline_prompts_baselines.online.runner import Agent, run_online
from offline_prompts_learners import Evaluator

Objective = Callable[[dict[str, Any], int], float]  # From parameters and a seed to one noisy result.
Bounds = Mapping[str, tuple[float, float]]
_PERTURBATION_DECAY = 0.101  # Spall's (1998) exponent.
_RUNS_PER_WEIGHT = 2  # At random points, before a quadratic is trusted.


@dataclass(frozen=True)
class Search:
    """The `best` parameters found, and each run's parameters and result."""

    best: dict[str, Any]
    trials: list[tuple[dict[str, Any], float]]


def online_objective(
    env: Any, make_agent: Callable[..., Agent], steps: int, goal: str = "cumulative_reward"
) -> Objective:
    """`make_agent(env, seed=, **parameters)` by "cumulative_reward" or "final_value"."""
    one_of("goal", goal, "cumulative_reward", "final_value")
    return lambda parameters, seed: getattr(
        run_online(env, make_agent(env, seed=seed, **parameters), steps, seed), goal
    )


def logs_objective(logs: LoggedDataset, make_learner: Callable[..., Any], test_fraction: float = 0.3) -> Objective:
    """`make_learner(seed=, **parameters)` by its estimated value on held-out logs, which flatters the winner."""
    train, test = logs.split(test_fraction)
    evaluator = Evaluator(test)
    return lambda parameters, seed: evaluator.value(make_learner(seed=seed, **parameters).fit(train)).value


class _Trials:
    """Runs an objective at points of the unit cube, so that every parameter has the same scale."""

    def __init__(self, objective: Objective, bounds: Bounds, seed: int) -> None:
        if not all(low < high for low, high in bounds.values()):
            raise ValueError("each parameter's bounds must be (low, high), with low below high")
        self.objective = objective
        self.bounds = bounds
        self.rng = np.random.default_rng(seed)
        self.done: list[tuple[dict[str, Any], float]] = []

    def at(self, point: np.ndarray) -> dict[str, Any]:
        return {
            name: float(low + x * (high - low))
            for (name, (low, high)), x in zip(self.bounds.items(), point, strict=True)
        }

    def run(self, parameters: dict[str, Any], seed: int | None = None) -> float:
        value = float(self.objective(parameters, self.new_seed() if seed is None else seed))
        if not np.isfinite(value):
            raise ValueError(f"the objective gave {value} at {parameters}")
        self.done.append((parameters, value))
        return value

    def new_seed(self) -> int:
        return int(self.rng.integers(2**31))


def spsa(
    objective: Objective,
    bounds: Bounds,
    iterations: int = 50,
    *,
    start: Mapping[str, float] | None = None,
    batch: int = 2,
    step_rule: str = "harmonic",
    step: float = 0.1,
    patience: float = 10.0,
    perturbation: float = 0.1,
    seed: int = 0,
) -> Search:
    """Simultaneous perturbation, with gradients averaged over `batch` pairs of runs that share a seed.

    The step is `step * patience / (patience + n)`, where n counts iterations ("harmonic") or the gradient's reversals
    ("kesten"). Steps and perturbations are shares of each range; gradients are in units of their running size.
    """
    one_of("step_rule", step_rule, "harmonic", "kesten")
    trials = _Trials(objective, bounds, seed)
    point = np.array(
        [0.5 if start is None else (start[name] - low) / (high - low) for name, (low, high) in bounds.items()]
    )
    previous = np.zeros(len(point))
    count = 0
    squares = 0.0
    for iteration in range(1, iterations + 1):
        gradient = np.zeros(len(point))
        for _ in range(batch):
            shift = trials.rng.choice([-1, 1], len(point)) * perturbation / iteration**_PERTURBATION_DECAY
            shared = trials.new_seed()
            up = np.clip(point + shift, 0, 1)
            down = np.clip(point - shift, 0, 1)
            rise = trials.run(trials.at(up), shared) - trials.run(trials.at(down), shared)
            gradient += rise / (up - down) / batch
        squares += float(gradient @ gradient)
        usual_size = np.sqrt(squares / iteration) or 1
        point = np.clip(point + step * patience / (patience + count) * gradient / usual_size, 0, 1)
        count += step_rule == "harmonic" or bool(gradient @ previous < 0)
        previous = gradient
    return Search(trials.at(point), trials.done)


def grid_search(
    objective: Objective, grid: Mapping[str, Sequence[Any]], budget: int = 50, *, theta: float = 2.0, seed: int = 0
) -> Search:
    """Interval estimation: after a run at each point, runs the one with the highest mean + theta * standard error."""
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    trials = _Trials(objective, {}, seed)
    if budget < len(points):
        raise ValueError(f"budget must be at least the grid's {len(points)} points")
    results = [[trials.run(point)] for point in points]
    for extra in range(budget - len(points)):
        means = np.array([np.mean(runs) for runs in results])
        counts = np.array([len(runs) for runs in results])
        # The noise is pooled over points. Until runs repeat, the spread between points stands in for it.
        noise = np.sqrt((means.var() + sum(len(runs) * np.var(runs) for runs in results)) / (extra + 1))
        index = int(np.argmax(means + theta * noise / np.sqrt(counts)))
        results[index].append(trials.run(points[index]))
    return Search(points[int(np.argmax([np.mean(runs) for runs in results]))], trials.done)


def response_surface(
    objective: Objective,
    bounds: Bounds,
    budget: int = 50,
    *,
    sampling: str = "deviation",
    rho: float = 0.2,
    seed: int = 0,
) -> Search:
    """Fits a quadratic, and samples at its optimum ("greedy"), `rho` from it ("deviation"), or with normal noise of
    standard deviation `rho` ("excitation"). `rho` is a share of each range.
    """
    one_of("sampling", sampling, "greedy", "deviation", "excitation")
    trials = _Trials(objective, bounds, seed)
    size = len(bounds)

    def features(point: np.ndarray) -> np.ndarray:
        return np.outer(np.append(point, 1), np.append(point, 1))[np.triu_indices(size + 1)]

    def optimum() -> np.ndarray:
        values = np.array([value for _, value in trials.done])
        weights = np.linalg.lstsq(np.array([features(point) for point in points]), values / (values.std() or 1))[0]
        start = max(points, key=lambda point: features(point) @ weights)
        return minimize(lambda point: -features(point) @ weights, start, bounds=[(0, 1)] * size).x

    points: list[np.ndarray] = []
    opening = _RUNS_PER_WEIGHT * len(features(np.zeros(size)))
    if budget < opening:
        raise ValueError(f"budget must be at least {opening} for {size} parameters")
    while len(points) < budget:
        draw = trials.rng.standard_normal(size)
        shift = {"greedy": 0 * draw, "deviation": draw / np.linalg.norm(draw), "excitation": draw}[sampling]
        points.append(trials.rng.random(size) if len(points) < opening else np.clip(optimum() + rho * shift, 0, 1))
        trials.run(trials.at(points[-1]))
    return Search(trials.at(optimum()), trials.done)
