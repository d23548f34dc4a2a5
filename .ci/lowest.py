"""Prints pip constraints that hold each dependency at its lower bound in pyproject.toml.

PyTorch is left to constraints.txt: its older releases come with gigabytes of CUDA libraries.
"""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
for requirement in project["dependencies"] + extras:
    name, _, bound = requirement.partition(">=")
    if bound and name != "torch":
        print(f"{name.partition('[')[0]}=={bound}")  # A constraint may name no extra.
