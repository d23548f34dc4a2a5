import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run in parallel, a process a core.

import gymnasium as gym
import pytest
import torch
from hypothesis import settings

import offline_prompts as op
from offline_prompts_learners.models.reward import candidates

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLINE_PROMPTS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def bilinear_only(monkeypatch):
    """Model selection without the networks, which take nearly all its time. For tests of what comes around it."""
    monkeypatch.setattr(candidates, "FAMILIES", ["bilinear"])
    monkeypatch.setattr(candidates, "networks", lambda joint: [])


@pytest.fixture(scope="session")
def easy_env():
    return gym.make("OfflinePrompts/Synthetic-v0", variant="released", n_prompts=12, reward_std=0.3, world_seed=500)


@pytest.fixture(scope="session")
def easy_logs(easy_env):
    return op.collect(easy_env, 2000, seed=0)
