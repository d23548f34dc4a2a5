"""The policies that a folder has held. Each is kept whole under `versions/`, and names the one that it replaced."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from offline_prompts.storage import KEY, header, latest, parse_header, replacing, replacing_files
from offline_prompts_learners.product import folder as stored
from offline_prompts_learners.product.folder import FILES, HISTORY_FILE, REPORT_FILE, VERSIONS_FOLDER, Stored

_NO_POLICY = "none"


class Change(NamedTuple):
    """The version that a folder has now, and the one that it had, if any."""

    version: str | None
    replaced: str | None


def save(folder: str | Path, policy: Stored, page: str, force: bool) -> str | None:
    """All of the files, or none. Gives the version that they replace, if it is one to return to."""
    stored.check_free(folder, force)
    with _succeeding(Path(folder), policy.version) as (new, replaced):
        for part in policy:
            if part is not None:
                part.save(new)
        (new / REPORT_FILE).write_text(page, "utf-8")
        stored.check_free(folder, force)
    return replaced if _is_step(replaced, policy.version) else None


def ship(candidate: str | Path, policy: str | Path) -> Change:
    """Puts a copy of the policy in `candidate` into the folder `policy`, and keeps the one that it replaces."""
    version = stored.load(Path(candidate)).version
    stored.check_free(policy, force=True)
    with _succeeding(Path(policy), version) as (new, replaced):
        _copy(Path(candidate), new)
        (new / HISTORY_FILE).unlink(missing_ok=True)
        stored.load(new)  # It may have been replaced while it was copied.
    return Change(version, replaced)


def rollback(policy: str | Path, to: str | None = None) -> Change:
    """Returns the folder to the policy before its present one, or `to` any that it has held. None is deleted.

    With `to="none"` it holds no policy, and a server returns to its list of prompts.
    """
    folder = Path(policy)
    if not folder.is_dir() or not any(latest(folder / name).exists() for name in (*FILES, VERSIONS_FOLDER)):
        raise ValueError(f"{folder} is not a policy's folder")
    if to == _NO_POLICY:
        with replacing_files(folder, FILES) as new:
            replaced = _keep(folder)
            _write_history(new, None)
        return Change(None, replaced)
    kept = sorted(path.name for path in (folder / VERSIONS_FOLDER).glob("[!.]*"))
    wanted = to or _previous(folder)
    if wanted not in kept:
        problem = f"has no version {wanted!r}" if wanted else "has no earlier policy"
        others = f", or one that it has held: {', '.join(kept)}" * bool(kept)
        raise ValueError(f"{folder} {problem}. `to=` takes {_NO_POLICY}, which returns a server to its list{others}")
    source = folder / VERSIONS_FOLDER / str(wanted)
    version = stored.load(source).version
    with replacing_files(folder, FILES) as new:
        _copy(source, new)
        replaced = _keep(folder)
    return Change(version, replaced)


@contextmanager
def _succeeding(folder: Path, version: str) -> Iterator[tuple[Path, str | None]]:
    """Gives a scratch folder for the files of that `version`, and the version that they will replace."""
    with replacing_files(folder, FILES) as new:
        replaced = _keep(folder)
        yield new, replaced
        if previous := replaced if _is_step(replaced, version) else _previous(folder):
            _write_history(new, previous)


def _is_step(replaced: str | None, version: str) -> bool:
    """Nobody wants to return to the same policy, or to a damaged one."""
    return replaced not in (None, version) and not str(replaced).startswith("damaged")


def _write_history(folder: Path, previous: str | None) -> None:
    (folder / HISTORY_FILE).write_text(header("history", {"previous": previous})[KEY], "utf-8")


def _keep(folder: Path) -> str | None:
    """Copies the folder's policy, if it has one, to its place among the versions. Gives its version."""
    files = [file for name in FILES if (file := latest(folder / name)).exists()]
    if stored.is_empty(folder):
        return None
    try:
        version = stored.load(folder).version
    except ValueError:
        version = "damaged-" + hashlib.blake2b(b"".join(map(Path.read_bytes, files)), digest_size=4).hexdigest()
    with replacing(folder / VERSIONS_FOLDER / version) as copy:
        copy.mkdir()
        _copy(folder, copy)
    return version


def _previous(folder: Path) -> str | None:
    path = latest(folder / HISTORY_FILE)
    return parse_header(path.read_bytes(), "history", path).get("previous") if path.exists() else None


def _copy(source: Path, target: Path) -> None:
    for name in FILES:
        if (file := latest(source / name)).exists():
            with replacing(target / name) as copy:
                shutil.copy(file, copy)
