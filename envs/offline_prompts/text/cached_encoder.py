"""A text encoder that remembers: recent texts in memory, and those of whole tables on disk."""

import os
import sys
import threading
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from offline_prompts.progress import tracked
from offline_prompts.text.cache import VectorCache
from offline_prompts.text.projection import project
from offline_prompts.text.sentence_encoder import SentenceEncoder, revision_of

if TYPE_CHECKING:
    from offline_prompts.text.encoder import TextEncoder

BATCH = 4096  # Texts whose unprojected vectors are held at once.
_TEXTS_TO_SHOW_PROGRESS = 1024
_MEMORY = 2**26  # Bytes to remember: 40,000 texts at 384 dimensions, or 200,000 short ones at 20.
_BYTES_PER_ENTRY = 256  # About what an entry costs beside its numbers.
_PROBE = "Where is my order? It was due on 3 May, and the café needs it."  # Stored policies depend on it.
_MAX_DRIFT = 0.05  # Of its vector's length. Rounding to bfloat16 moves it by about 0.01.
_ENCODERS: "weakref.WeakSet[CachedEncoder]" = weakref.WeakSet()


class Pin(NamedTuple):
    """Which encoder a policy learned with: its name, its `revision`, and its `vector` for a fixed text."""

    name: str
    revision: str
    vector: list[float]


class CachedEncoder:
    """Encodes with the model `name`, from the hub or a folder, and then applies any `projection`.

    If `declared`, that is a `SentenceEncoder`. Else it is a `TextEncoder`, as worlds are built with.
    The model loads at the first text that is not remembered. Threads take turns. A copy or a pickle carries neither
    the model nor the memory.
    """

    def __init__(
        self,
        name: str,
        dtype: str = "float32",
        projection: np.ndarray | None = None,
        declared: bool = False,
        pin: Pin | None = None,
        is_llm: bool = False,
    ) -> None:
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.dtype = dtype
        self.projection = projection
        self.declared = declared
        self.pin = pin
        self.is_llm = is_llm
        self._lock = threading.Lock()
        _ENCODERS.add(self)
        self._memory: LRUCache[tuple[str, str], np.ndarray] = LRUCache(
            _MEMORY, lambda vector: vector.nbytes + _BYTES_PER_ENTRY
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.dtype, self.projection, self.declared, self.pin, self.is_llm)

    def pin_down(self) -> None:
        """From now on, a copy takes this revision, and refuses a model that encodes otherwise."""
        self.pin = Pin(self.name, self._revision, self([_PROBE], keep=True)[0].tolist())

    def ready(self) -> int:
        """Loads the model now, and checks it against any `pin`. Gives its number of dimensions."""
        with self._lock:
            return self._encode([_PROBE], "query").shape[1]

    def __call__(self, texts: Iterable[str], role: str = "query", keep: bool = False) -> np.ndarray:
        """(n, dim). With `keep`, vectors are looked for on disk, and new ones are left there for later runs."""
        texts = list(texts)
        with self._lock:
            found = {text: self._memory[role, text] for text in texts if (role, text) in self._memory}
            new = [text for text in dict.fromkeys(texts) if text not in found]
            for start in range(0, len(new), BATCH):
                batch = new[start : start + BATCH]
                vectors = self._kept(batch, role) if keep else self._encode(batch, role)
                vectors = vectors if self.projection is None else project(vectors, self.projection)
                for text, vector in zip(batch, vectors, strict=True):
                    found[text] = self._memory[role, text] = vector.copy()  # A view would keep its batch alive.
        return np.stack([found[text] for text in texts])

    def _kept(self, texts: list[str], role: str) -> np.ndarray:
        cache = VectorCache([self.name, self._revision, role if self.declared else f"mean in {self.dtype}"])
        found = cache.get(texts)
        new = sorted((text for text in texts if text not in found), key=len)
        starts = range(0, len(new), _TEXTS_TO_SHOW_PROGRESS)
        for start in tracked(starts, "Encoding text", len(starts) > 1 and sys.stderr.isatty()):
            batch = new[start : start + _TEXTS_TO_SHOW_PROGRESS]
            encoded = dict(zip(batch, self._encode(batch, role), strict=True))
            cache.put(encoded)
            found |= encoded
        return np.stack([found[text] for text in texts])

    def _encode(self, texts: list[str], role: str) -> np.ndarray:
        return self._as_declared.encode(texts, role) if self.declared else self._mean_of_states.encode(texts)

    @cached_property
    def _revision(self) -> str:
        is_pinned = self.pin is not None and self.pin.name == self.name and not Path(self.name).is_absolute()
        return self.pin.revision if self.pin and is_pinned else revision_of(self.name)

    @cached_property
    def _as_declared(self) -> SentenceEncoder:
        encoder = SentenceEncoder(self.name, self._revision)
        if self.pin is not None:
            ours = encoder.encode([_PROBE], "query")[0]
            theirs = np.array(self.pin.vector)
            if ours.shape != theirs.shape or np.linalg.norm(ours - theirs) > _MAX_DRIFT * np.linalg.norm(theirs):
                raise ValueError(f"{self.name} is not the encoder that the policy learned with, {self.pin.name}")
        return encoder

    @cached_property
    def _mean_of_states(self) -> "TextEncoder":
        from offline_prompts.text.encoder import TextEncoder  # Slow to import.

        return TextEncoder(self.name, self.dtype, self.is_llm)


def _unlock_all() -> None:
    """A thread that held a lock at a fork does not exist in the child."""
    for encoder in _ENCODERS:
        encoder._lock = threading.Lock()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_unlock_all)
