import os
import socket
import subprocess
import sys

import gymnasium as gym
import numpy as np

SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def synthetic(**settings):
    return gym.make("OfflinePrompts/Synthetic-v0", **{"variant": "released", "world_seed": 500, **settings})


def python(*arguments, check=True, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0 or not check, done.stderr[-3000:]
    return done


def command(*arguments, **options):
    return python("-m", "offline_prompts_baselines.cli", *arguments, **options)


def program(name):
    return os.path.join(os.path.dirname(sys.executable), name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Probs:
    """A policy from a function."""

    def __init__(self, function):
        self.probs = function


def always(prompt, n_prompts):
    return Probs(lambda obs: np.eye(n_prompts)[np.full(len(obs), prompt)])
