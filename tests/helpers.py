import contextlib
import io
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import offline_prompts as op
from offline_prompts_baselines.cli import main

SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def synthetic(**settings):
    return gym.make("OfflinePrompts/Synthetic-v0", **{"variant": "released", "world_seed": 500, **settings})


def python(*arguments, check=True, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0 or not check, done.stderr[-3000:]
    return done


@dataclass
class Ran:
    stdout: str
    stderr: str
    returncode: int


def command(*arguments, cwd=".", check=True):
    """Runs `offline-prompts` in this process, which saves importing PyTorch again."""
    out, argv = io.StringIO(), ["offline-prompts", *map(str, arguments)]
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(sys, "path", list(sys.path)),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    status = ended.value.code
    ran = Ran(out.getvalue(), f"{status}\n", 1) if isinstance(status, str) else Ran(out.getvalue(), "", status or 0)
    assert ran.returncode == 0 or not check, ran.stderr
    return ran


def program(name):
    return os.path.join(os.path.dirname(sys.executable), name)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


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


def plain_logs(action, reward, propensity, n_prompts=2, user=None, **more):
    """Logs with no query, sentences or similarity between prompts."""
    user = np.zeros((len(action), 1)) if user is None else user
    return op.LoggedDataset(
        user=user,
        query=user[:, :0],
        action=action,
        reward=reward,
        propensity=propensity,
        prompt_embedding=np.eye(n_prompts),
        **more,
    )
