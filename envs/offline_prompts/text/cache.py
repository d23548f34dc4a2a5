"""The persistent caches of sentences and of vectors: one SQLite file for each model and its settings."""

import hashlib
import json
import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from offline_prompts.text.thinking import shows_thoughts

VERSION = 1


def cache_folder() -> Path:
    return Path(os.environ.get("OFFLINE_PROMPTS_CACHE") or user_cache_path("offline-prompts"))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class SentenceCache:
    """Maps instructions to sentences. Every write is a transaction, so a kill loses only the batch under way.

    The file for some `settings` belongs to the first `revision` of the model that opens it. Others get their own.
    """

    def __init__(
        self, settings: Mapping[str, object], folder: str | Path | None = None, revision: str | None = None
    ) -> None:
        self.path = Path(folder or cache_folder()) / f"sentences-v{VERSION}-{digest(settings)}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if revision is not None and self._owner(revision) != revision:
            self.path = self.path.with_name(f"sentences-v{VERSION}-{digest([settings, revision])}.sqlite")

    def _owner(self, otherwise: str) -> str:
        if self.path.exists() and not os.access(self.path, os.W_OK):
            with closing(self._connect()) as db, suppress(sqlite3.OperationalError):  # It may have no such table.
                return db.execute("SELECT revision FROM model").fetchone()[0]
            return otherwise
        with closing(self._connect()) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS model (revision TEXT NOT NULL)")
            db.execute("INSERT INTO model SELECT ? WHERE NOT EXISTS (SELECT * FROM model)", (otherwise,))
            return db.execute("SELECT revision FROM model").fetchone()[0]

    def turn(self) -> FileLock:
        """Held while generating, so that a second process waits and then finds the sentences here.

        The ranks of one `accelerate launch` work on disjoint instructions and do not wait for each other.
        """
        return FileLock(f"{self.path}.{os.environ.get('RANK', '0')}.lock")

    def get(self, instructions: Iterable[str]) -> dict[str, str]:
        with closing(self._connect()) as db:
            query = "SELECT sentence FROM sentences WHERE key = ?"
            found = {text: row[0] for text in instructions for row in db.execute(query, (digest(text),))}
        # Release 0.1.0 stored a reasoning model's thoughts.
        return {text: sentence for text, sentence in found.items() if not shows_thoughts(sentence)}

    def put(self, sentences: Mapping[str, str]) -> None:
        with closing(self._connect()) as db, db:
            rows = ((digest(text), sentence) for text, sentence in sentences.items())
            db.executemany("INSERT OR REPLACE INTO sentences VALUES (?, ?)", rows)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, timeout=600)
        db.execute("CREATE TABLE IF NOT EXISTS sentences (key TEXT PRIMARY KEY, sentence TEXT NOT NULL) WITHOUT ROWID")
        return db


class VectorCache:
    """Maps texts to their vectors. It holds a hash of each text, and only its owner can read it.

    Where it cannot be used, as on a read-only disk, it warns and remembers nothing.
    """

    def __init__(self, settings: object) -> None:
        self.path = cache_folder() / f"vectors-v{VERSION}-{digest(settings)}.sqlite"

    def get(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        query = "SELECT vector FROM vectors WHERE key = ?"
        with self._optional(), closing(self._connect()) as db:
            return {text: np.frombuffer(row[0], "<f4") for text in texts for row in db.execute(query, (digest(text),))}
        return {}

    def put(self, vectors: Mapping[str, np.ndarray]) -> None:
        with self._optional(), closing(self._connect()) as db, db:
            rows = ((digest(text), vector.astype("<f4").tobytes()) for text, vector in vectors.items())
            db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            warnings.warn(f"encoded texts are not kept, since {self.path} cannot be used: {error}", stacklevel=1)

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)
        db = sqlite3.connect(self.path, timeout=600)
        db.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB NOT NULL)")
        return db
