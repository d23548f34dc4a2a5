"""Tells the code that computed a result from any other."""

import hashlib
from functools import cache
from importlib import metadata, resources
from pathlib import Path

_PACKAGES = ("offline_prompts", "offline_prompts_learners", "offline_prompts_baselines")
_LIBRARIES = ("numpy", "scipy", "scikit-learn", "torch", "vowpalwabbit", "mabwiser", "coba", "contextualbandits")
_SHIPPED = (".py", ".txt", ".safetensors", ".parquet")


@cache
def code_hash() -> str:
    """Of our packages' code and data, and of the versions of the libraries that compute. It is the same anywhere."""
    found = hashlib.blake2b(digest_size=8)
    for package in _PACKAGES:
        for path in sorted(Path(str(resources.files(package))).rglob("*")):
            if path.suffix in _SHIPPED:
                found.update(path.read_bytes())
    for name in _LIBRARIES:
        for library in metadata.distributions(name=name):
            found.update(f"{name} {library.version.partition('+')[0]}".encode())
    return found.hexdigest()
