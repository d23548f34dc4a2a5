"""How everything is stored: atomically, under a format name and version, and without pickle."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

VERSIONS = {
    "logs": 3,
    "policy": 5,
    "world": 2,
    "featuriser": 4,
    "scorer": 2,
    "build step": 1,
    "wide embeddings": 1,
    "log folder": 1,
    "history": 1,
}
KEY = "offline_prompts"
_CHECKED = ("policy", "featuriser", "scorer")  # Formats whose header has a checksum.
_SCRATCH = ".partial-"
_NEXT = ".next"  # Within a folder: whole files that have taken the place of its own, and are yet to be moved there.


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Gives a scratch path that takes the place of `path`, a file or folder, if the block succeeds."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_SCRATCH) as scratch:
        new = Path(scratch) / path.name
        yield new
        if new.is_dir() and path.is_dir():
            # No system call swaps two full folders. A kill between these two leaves both in the scratch folder.
            os.replace(path, Path(scratch) / f"{path.name}.old")
        _settle(new, like=path)
        os.replace(new, path)


@contextmanager
def replacing_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Gives a scratch folder whose files together take the place of those `names` in `folder`, if the block succeeds.

    The folder itself stays, with its owner and permissions, and so it may be a mount point. One rename commits all of
    the files, and `latest` finds them from then on, even after a kill.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _move_next(folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=_SCRATCH) as scratch:
        new = Path(scratch) / _NEXT
        new.mkdir()
        yield new
        for name in names:
            (new / name).touch()  # An empty file stands for one that is to go.
            _settle(new / name, like=folder / name if (folder / name).exists() else folder / names[0])
        os.replace(new, folder / _NEXT)
    _move_next(folder)


def latest(path: Path) -> Path:
    """Where that file of a folder is, which `replacing_files` may be in the middle of. It need not exist."""
    waiting = path.parent / _NEXT / path.name
    try:
        return waiting if waiting.stat().st_size else waiting / "gone"
    except OSError:
        return path


def is_scratch(name: str) -> bool:
    return name == _NEXT or name.startswith(_SCRATCH)


def check_writable(path: str | Path) -> None:
    """Before long work, that the file could be written. Nothing is left behind."""
    folder = next(parent for parent in Path(path).resolve().parents if parent.exists())
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=_SCRATCH) as probe:
            probe.write(b"probe")
            probe.flush()
    except OSError as error:
        raise ValueError(f"cannot write in {folder}: {error.strerror}") from None


def _move_next(folder: Path) -> None:
    with suppress(FileNotFoundError):  # There is nothing to move, or another process is moving it too.
        for file in (folder / _NEXT).iterdir():
            if file.stat().st_size:
                os.replace(file, folder / file.name)
            else:
                (folder / file.name).unlink(missing_ok=True)
                file.unlink()
        (folder / _NEXT).rmdir()


def _settle(new: Path, like: Path) -> None:
    """Puts a file's bytes on the disk, and gives it the permissions of the one that it replaces."""
    if new.is_file():
        with new.open("rb+") as file:
            os.fsync(file.fileno())
        if like.is_file():
            shutil.copymode(like, new)


def header(kind: str, details: dict[str, Any]) -> dict[str, str]:
    return {KEY: json.dumps({"format": kind, "version": VERSIONS[kind], **details})}


def parse_header(text: str | bytes | None, kind: str, path: str | Path) -> dict[str, Any]:
    try:
        details = json.loads(text or "{}")
    except ValueError:
        raise ValueError(f"cannot open a {kind} at {path}: the file is damaged") from None
    if details.pop("format", None) != kind or "version" not in details:
        raise ValueError(f"{path} is not in the offline-prompts {kind} format")
    if (version := details.pop("version")) > VERSIONS[kind]:
        raise ValueError(f"{path} has {kind} format version {version}: upgrade offline-prompts to open it")
    return details


def save_arrays(path: str | Path, kind: str, arrays: dict[str, np.ndarray], details: dict[str, Any]) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    _move_next(Path(path).parent)
    with replacing(path) as new:
        checked = details | {"checksum": _checksum(contiguous, details)} if kind in _CHECKED else details
        new.write_bytes(safetensors.numpy.save(contiguous, header(kind, checked)))


def load_arrays(path: str | Path, kind: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    for retries in (1, 0):  # The file may be moved between finding it and opening it.
        try:
            with safetensors.safe_open(latest(Path(path)), "numpy") as file:
                details = parse_header((file.metadata() or {}).get(KEY), kind, path)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                break
        except (safetensors.SafetensorError, OSError) as error:
            if not retries:
                raise ValueError(f"cannot open a {kind} at {path}: {error}") from error
    if details.pop("checksum", None) not in (None, _checksum(arrays, details)):
        raise ValueError(f"cannot open a {kind} at {path}: the file is damaged")
    return arrays, details


def _checksum(arrays: dict[str, np.ndarray], details: dict[str, Any]) -> int:
    of_arrays = sum(zlib.crc32(array.reshape(-1).view(np.uint8).data) for array in arrays.values())
    return of_arrays + zlib.crc32(json.dumps([sorted(arrays), details]).encode())
