import numpy as np
import pytest

import offline_prompts_baselines as ob

BOUNDS = {"x": (0, 10), "y": (-0.1, 0.1)}


def hill(parameters, seed):
    """Its top is at x = 7, y = -0.04. The noise depends on the point too, so a shared seed does not cancel it."""
    x, y = (parameters["x"] - 7) / 10, (parameters["y"] + 0.04) / 0.2
    return 100 * (1 - x * x - y * y - x * y) + np.random.default_rng([seed, int(1e6 * (2 + x + y))]).normal()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "search",
    [
        lambda seed: ob.spsa(hill, BOUNDS, 100, step_rule="harmonic", seed=seed),
        lambda seed: ob.spsa(hill, BOUNDS, 100, step_rule="kesten", start={"x": 0, "y": 0.1}, seed=seed),
        lambda seed: ob.grid_search(hill, {"x": [1, 4, 7, 10], "y": [-0.1, -0.04, 0.02]}, 60, seed=seed),
        *(
            lambda seed, how=how: ob.response_surface(hill, BOUNDS, 60, sampling=how, seed=seed)
            for how in ("greedy", "deviation", "excitation")
        ),
    ],
)
def test_each_search_finds_the_top(search, seed):
    best = search(seed).best
    assert best["x"] == pytest.approx(7, abs=0.8) and best["y"] == pytest.approx(-0.04, abs=0.016)


def test_interval_estimation_spends_its_budget_near_the_top():
    trials = ob.grid_search(hill, {"x": [0, 3, 7], "y": [-0.04]}, 40).trials
    assert len(trials) == 40 and sum(parameters["x"] == 7 for parameters, _ in trials) > 30


def test_a_failed_objective_is_reported():
    with pytest.raises(ValueError, match="nan"):
        ob.spsa(lambda parameters, seed: np.nan, BOUNDS)
