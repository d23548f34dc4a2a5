"""Trains Stable-Baselines3's PPO, and evaluates it as a policy."""

import gymnasium as gym
from stable_baselines3 import PPO

import offline_prompts as op

env = gym.make("OfflinePrompts/Synthetic-v0", variant="released", n_prompts=10)
model = PPO("MlpPolicy", env, n_steps=512, learning_rate=3e-3, seed=0, device="cpu").learn(4096)
print(f"optimality {op.evaluate(env, op.as_policy(model, env)).optimality:.2f}")
