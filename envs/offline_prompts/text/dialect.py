"""How one OpenAI-compatible server differs from the others: the fields it takes, and the form of its replies."""

import re
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from offline_prompts.text.thinking import answer_in, shows_thoughts

LIMITS = ("max_tokens", "max_completion_tokens")
# What to send for a field that a server refuses, if anything. No one name for the limit works everywhere: OpenAI's
# reasoning models refuse the first, and llama-cpp-python ignores the second.
_INSTEAD = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None}
_UNSUPPORTED = re.compile(
    "support|unknown|unrecogni[sz]ed|unexpected|not (allowed|permitted)|deprecated", re.IGNORECASE
)
_ENDED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "")
_CUT_OFF = ("length", "max_tokens", "model_length")


class Reply(NamedTuple):
    """`answer` is empty if there is none to keep."""

    answer: str
    finish_reason: str
    thought: bool

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason in _CUT_OFF

    @classmethod
    def of(cls, completion: Any) -> "Reply":
        if not completion.choices:
            return cls("", "no choices", False)
        choice = completion.choices[0]
        reason = str(choice.finish_reason or "").lower()
        text = getattr(choice.message, "content", None) or ""
        if isinstance(text, list):  # Parts, some of which are thoughts.
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        thought = (
            shows_thoughts(text)
            or _counts_thoughts(completion.usage)
            or any(getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content"))
        )
        return cls(answer_in(text) if reason in (*_ENDED, *_CUT_OFF) else "", reason, thought)


def _counts_thoughts(usage: Any) -> bool:
    """OpenAI counts them apart, and Gemini in the total alone."""
    if getattr(getattr(usage, "completion_tokens_details", None), "reasoning_tokens", None):
        return True
    total, *parts = (getattr(usage, f"{name}_tokens", None) for name in ("total", "prompt", "completion"))
    return None not in (total, *parts) and total > sum(parts)  # type: ignore[operator, arg-type]


class Dialect:
    """What a server's refusals and replies have shown of it so far. Threads may share one."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = overrides
        self.thinks = False
        self._refused: frozenset[str] = frozenset()
        self._lock = threading.Lock()

    @property
    def sets_limit(self) -> bool:
        """Whether the limit on tokens is ours to set."""
        return not any(self.overrides.get(name) for name in LIMITS)

    def fields(self, usual: Mapping[str, Any]) -> dict[str, Any]:
        """The `usual` ones as this server takes them, and then the overrides, in which None removes a field."""
        ours = {name: value for name, value in usual.items() if self.sets_limit or name not in LIMITS}
        renamed: dict[Any, Any] = {
            _INSTEAD[name] if name in self._refused else name: value for name, value in ours.items()
        }
        return {name: value for name, value in {**renamed, **self.overrides}.items() if name and value is not None}

    def learn_from(self, refusal: str, sent: Mapping[str, Any]) -> bool:
        """Whether the refusal is of a field that was `sent` and can be done without."""
        ours = [name for name in _INSTEAD if name in sent and name not in self.overrides]
        refused = {name for name in ours if re.search(rf"\b{name}\b", refusal) and _UNSUPPORTED.search(refusal)}
        with self._lock:
            self._refused |= refused
        return bool(refused)
