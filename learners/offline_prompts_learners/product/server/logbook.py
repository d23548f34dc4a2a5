"""Appending to the log folder. Each process has files of its own, so replicas need not know of each other."""

import contextlib
import datetime
import os
import secrets
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from offline_prompts.tables.files.events import POLICY, record

_FILE_BYTES = 2**28  # Then the next file is begun, as it is on each new day.
_NOT_FOR_OTHERS = 0o640  # The logs hold what users sent.


class Logbook:
    """Once `append` returns, the lines outlive the process. After the next `sync` they outlive the machine too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: int | None = None
        self._day: datetime.date | None = None
        self._described: dict[str, Any] | None = None  # The policy that this file last described.
        self._swapping = threading.Lock()

    def append(self, kind: str, events: Iterable[dict[str, Any]], policy: dict[str, Any]) -> None:
        """All of the lines, or an `OSError` and none. Each file describes a `policy` before anything that it did."""
        now = datetime.datetime.now(datetime.UTC)
        file, size = self._open(now)
        time = now.isoformat(timespec="microseconds")
        records = [] if policy is self._described else [record(POLICY, {"time": time, **policy})]
        records += [record(kind, {"time": time, **event}) for event in events]
        # In ASCII, a line that is cut anywhere is still text.
        lines = memoryview(b"".join(to_json(one, ensure_ascii=True, inf_nan_mode="null") + b"\n" for one in records))
        try:
            while lines:
                lines = lines[os.write(file, lines) :]
        except OSError:
            try:
                os.ftruncate(file, size)
            except OSError:
                self._day = None  # The broken line must stay its file's last.
            raise
        self._described = policy

    def sync(self) -> None:
        """May take a while, and may run beside `append`."""
        with self._swapping:
            if self._file is None:
                return
            file = os.dup(self._file)
        _sync_and_close(file)

    def close(self) -> None:
        with self._swapping:
            file = self._file
            self._file = None
        if file is not None:
            threading.Thread(target=_sync_and_close, args=[file]).start()

    def _open(self, now: datetime.datetime) -> tuple[int, int]:
        """The file to write to, and its size."""
        if self._file is not None:
            status = os.fstat(self._file)
            is_deleted = not status.st_nlink
            if not is_deleted and status.st_size < _FILE_BYTES and now.date() == self._day:
                return self._file, status.st_size
            self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{now:%Y-%m-%dT%H%M%S}-{secrets.token_hex(4)}.jsonl"
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, _NOT_FOR_OTHERS)
        self._day = now.date()
        self._described = None
        return self._file, 0


def _sync_and_close(file: int) -> None:
    with contextlib.suppress(OSError):  # Pipes and some mounts have nothing to sync. A failing disk fails `append`.
        os.fsync(file)
    os.close(file)
