"""What every frozen LLM shares: each instruction is generated once, and only a real sentence is kept."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

from offline_prompts.text.cache import SentenceCache, digest

SENTENCE_END = r"(?<!\b[A-Z])(?<!\b[DJMS]r)(?<!\bMrs)(?<!\bSt)(?<!\bvs)(?<!\b\d)[.!?]|\n"


class LLM(Protocol):
    def generate(self, instructions: list[str]) -> list[str]: ...


class GenerationError(RuntimeError):
    """The LLM gave no sentence. Whatever it finished before is in the cache."""


@dataclass(kw_only=True)
class CachedLLM(ABC):
    """Settings common to all back ends.

    `temperature` 0 decodes greedily; above 0, a sample depends only on `seed` and the instruction.
    `stop` is a regular expression: the answer ends with its first match. `cache` is the cache's folder.
    """

    max_new_tokens: int = 30
    temperature: float = 0.0
    seed: int = 0
    stop: str | None = None
    batch_size: int = 256
    cache: str | Path | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or self.batch_size < 1 or self.temperature < 0:
            raise ValueError("max_new_tokens and batch_size must be at least 1, and temperature at least 0")

    def __deepcopy__(self, memo: object) -> Self:
        # Gymnasium deep-copies the arguments of `make`, and a frozen model has no state worth copying.
        return self

    def generate(self, instructions: Sequence[str]) -> list[str]:
        """One sentence per instruction, in order."""
        if isinstance(instructions, str):
            raise ValueError("instructions must be a list of strings, not one string")
        sampling = [self.temperature, self.seed] if self.temperature else None
        settings = {"model": self._identity(), "tokens": self.max_new_tokens, "stop": self.stop, "sampling": sampling}
        cache = SentenceCache(settings, self.cache, self._revision)
        known = cache.get(set(instructions))
        missing = sorted(set(instructions) - known.keys())  # Sorting puts shared prefixes in the same batch.
        for start in range(0, len(missing), self.batch_size):
            batch = missing[start : start + self.batch_size]
            with cache.turn():
                known |= cache.get(batch)
                fresh = {}
                try:
                    for instruction, sentence in self._complete([text for text in batch if text not in known]):
                        fresh[instruction] = sentence
                finally:
                    cache.put(fresh)
            known |= fresh
        if empty := [text for text in missing if text not in known]:
            message = f"the LLM's reply was empty for {len(empty)} instruction(s), first {empty[0]!r}"
            raise GenerationError(f"{message}: {why}" if (why := self._why_empty.get(empty[0])) else message)
        return [known[text] for text in instructions]

    @cached_property
    def _why_empty(self) -> dict[str, str]:
        """By instruction, for a back end that knows."""
        return {}

    @cached_property
    def _revision(self) -> str | None:
        """Which model is behind the name just now, for a back end that can tell."""
        return None

    def _sentence(self, answer: str) -> str:
        return answer[: self._stop_at(answer)].strip()

    def _stop_at(self, answer: str) -> int | None:
        blank = len(answer) - len(answer.lstrip())
        match = re.compile(self.stop).search(answer, blank) if self.stop else None
        return match.end() if match else None

    def _request_seed(self, instruction: str) -> int:
        return int(digest([self.seed, instruction]), 16) % 2**31

    @abstractmethod
    def _identity(self) -> object:
        """Everything else that decides the output, as JSON data."""

    @abstractmethod
    def _complete(self, instructions: list[str]) -> Iterator[tuple[str, str]]:
        """Yields (instruction, sentence) in any order, and nothing for an instruction that got no reply."""
