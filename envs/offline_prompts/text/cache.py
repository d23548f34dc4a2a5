"""The persistent sentence cache: one SQLite file per (model, settings)."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

VERSION = 1


def cache_folder() -> Path:
    return Path(os.environ.get("OFFLINE_PROMPTS_CACHE") or user_cache_path("offline-prompts"))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class SentenceCache:
    """Maps instructions to sentences. Every write is a transaction, so a kill loses only the batch under way."""

    def __init__(self, settings: Mapping[str, object], folder: str | Path | None = None) -> None:
        self.path = Path(folder or cache_folder()) / f"sentences-v{VERSION}-{digest(settings)}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def turn(self) -> FileLock:
        """Held while generating, so that a second process waits and then finds the sentences here.

        The ranks of one `accelerate launch` work on disjoint instructions and do not wait for each other.
        """
        return FileLock(f"{self.path}.{os.environ.get('RANK', '0')}.lock")

    def get(self, instructions: Iterable[str]) -> dict[str, str]:
        with closing(self._connect()) as db:
            query = "SELECT sentence FROM sentences WHERE key = ?"
            return {text: row[0] for text in instructions for row in db.execute(query, (digest(text),))}

    def put(self, sentences: Mapping[str, str]) -> None:
        with closing(self._connect()) as db, db:
            rows = ((digest(text), sentence) for text, sentence in sentences.items())
            db.executemany("INSERT OR IGNORE INTO sentences VALUES (?, ?)", rows)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, timeout=600)
        db.execute("CREATE TABLE IF NOT EXISTS sentences (key TEXT PRIMARY KEY, sentence TEXT NOT NULL) WITHOUT ROWID")
        return db
