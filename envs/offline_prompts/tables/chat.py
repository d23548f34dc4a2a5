"""The system prompt, the query and the reply in chat messages, in the shapes of OpenAI, LangChain and others."""

from collections.abc import Iterator, Mapping
from typing import Any

from offline_prompts.tables.cells import from_json

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
}
_HOLDERS = ("messages", "choices", "generations", "message", "contents", "candidates")
_CONTENTS = ("content", "parts", "text", "value", "raw")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "raw_text")


def said_by(role: str, value: Any) -> str | None:
    """All of the system's messages, or the last of another `role`'s. Text with no role is the user's or the reply."""
    messages = list(_messages(value))
    if not messages:
        return None if role == "system" else _text(value) or None
    texts = [text for speaker, message in messages if speaker == role and (text := _text(message))]
    return ("\n".join(texts) if role == "system" else texts[-1]) if texts else None


def _messages(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _messages(item)
    elif isinstance(value, Mapping):
        body = value.get("kwargs") or value.get("data")  # LangChain wraps a message in either.
        body = body if isinstance(body, Mapping) else value
        if speaker := _speaker(value, body):
            yield speaker, body
            return
        if value.get("system"):
            yield "system", value["system"]
        for holder in _HOLDERS:
            yield from _messages(from_json(value.get(holder)))


def _speaker(message: Mapping[str, Any], body: Mapping[str, Any]) -> str | None:
    if isinstance(role := body.get("role"), str):
        return ROLES.get(role.lower(), role)
    path = message.get("id")  # As in ["langchain", "schema", "messages", "HumanMessage"].
    kinds = [body.get("type"), message.get("type"), path[-1] if isinstance(path, list) and path else None]
    return next(filter(None, (ROLES.get(str(kind).lower().partition("message")[0]) for kind in kinds)), None)


def _text(value: Any) -> str:
    """Without images, tool calls and thinking."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if not isinstance(value, Mapping):
        return value if isinstance(value, str) else ""
    if value.get("type") not in (*_TEXT_PARTS, "message", "Generation", *ROLES) and "role" not in value:
        return ""
    return next(filter(None, (_text(value.get(name)) for name in (*_CONTENTS, *_HOLDERS))), "")
