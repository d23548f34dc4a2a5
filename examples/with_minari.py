"""Records episodes, with their sentences' embeddings, as a Minari dataset in a temporary folder."""

import os
import tempfile

import gymnasium as gym
import minari

with tempfile.TemporaryDirectory() as folder:
    os.environ["MINARI_DATASETS_PATH"] = folder
    env = minari.DataCollector(gym.make("offline_prompts:OfflinePrompts/MovieDesc-v0"), record_infos=True)
    for seed in range(20):
        env.reset(seed=seed)
        env.step(env.action_space.sample())
    dataset = env.create_dataset("movies/uniform-v0", algorithm_name="uniform", description="Uniform prompts.")
    print(dataset.total_episodes, "episodes; the first sentence:", dataset[0].infos["sentence"][1])
