"""Tunes DSO's bandwidth from the logs alone, and then checks the result in the environment."""

import gymnasium as gym

import offline_prompts as op
import offline_prompts_baselines as ob
from offline_prompts_learners import DSO

env = gym.make("OfflinePrompts/Synthetic-v0", variant="released", n_prompts=200)
logs = op.collect(env, 4000)
objective = ob.logs_objective(logs, lambda seed, exponent: DSO(seed=seed, bandwidth=2**exponent))
bandwidth = 2 ** ob.response_surface(objective, {"exponent": (0, 5)}, budget=10).best["exponent"]
print(f"bandwidth {bandwidth:.1f}, optimality {op.evaluate(env, DSO(bandwidth=bandwidth).fit(logs)).optimality:.2f}")
