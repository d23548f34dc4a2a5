"""Trains Stable-Baselines3's PPO, and evaluates it as a policy."""

import gymnasium as gym
import torch
from stable_baselines3 import PPO

import offline_prompts as op

env = gym.make("OfflinePrompts/Synthetic-v0", variant="released", n_prompts=10)
model = PPO("MlpPolicy", env, n_steps=512, learning_rate=3e-3, seed=0, device="cpu").learn(4096)


class Trained:
    @torch.no_grad()
    def probs(self, obs):
        return model.policy.get_distribution(torch.as_tensor(obs)).distribution.probs.numpy()


print(f"optimality {op.evaluate(env, Trained()).optimality:.2f}")
