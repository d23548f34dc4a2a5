"""How everything is stored: atomically, under a format name and version, and without pickle."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

VERSIONS = {"logs": 3, "policy": 4, "world": 1, "featuriser": 3, "scorer": 1, "build step": 1, "wide embeddings": 1}
KEY = "offline_prompts"


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Gives a scratch path that takes the place of `path`, a file or folder, if the block succeeds."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        new = Path(scratch) / path.name
        yield new
        if new.is_dir() and path.is_dir():
            # No system call swaps two full folders. A kill between these two leaves both in the scratch folder.
            os.replace(path, Path(scratch) / f"{path.name}.old")
        os.replace(new, path)


def header(kind: str, details: dict[str, Any]) -> dict[str, str]:
    return {KEY: json.dumps({"format": kind, "version": VERSIONS[kind], **details})}


def parse_header(text: str | bytes | None, kind: str, path: str | Path) -> dict[str, Any]:
    details = json.loads(text or "{}")
    if details.pop("format", None) != kind:
        raise ValueError(f"{path} is not in the offline-prompts {kind} format")
    if (version := details.pop("version")) > VERSIONS[kind]:
        raise ValueError(f"{path} has {kind} format version {version}: upgrade offline-prompts to open it")
    return details


def save_arrays(path: str | Path, kind: str, arrays: dict[str, np.ndarray], details: dict[str, Any]) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as new:
        new.write_bytes(safetensors.numpy.save(contiguous, header(kind, details)))


def load_arrays(path: str | Path, kind: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            details = parse_header((file.metadata() or {}).get(KEY), kind, path)
            return {name: file.get_tensor(name) for name in file.keys()}, details  # noqa: SIM118
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"cannot open a {kind} at {path}: {error}") from error
