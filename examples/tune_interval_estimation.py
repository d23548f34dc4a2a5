"""How much to explore depends on the objective: reward while learning, or the value of what was learned."""

import gymnasium as gym

import offline_prompts_baselines as ob

env = gym.make("offline_prompts:OfflinePrompts/Synthetic-v0", sentence_map="linear", n_prompts=50, reward_std=0.5)
for goal in ("cumulative_reward", "final_value"):
    objective = ob.online_objective(env, ob.IntervalEstimation, steps=300, goal=goal)
    print(goal, ob.grid_search(objective, {"theta": [0, 0.5, 2, 8]}, budget=24).best)
