"""Telling a reasoning model's thoughts from its answer."""

import re

_NAME = "(think|thinking|thought)"
_OPENING = re.compile(f"<{_NAME}>")
_CLOSING = re.compile(f"</{_NAME}>")


def shows_thoughts(reply: str) -> bool:
    return bool(_OPENING.match(reply.lstrip()) or _CLOSING.search(reply))


def answer_in(reply: str) -> str:
    """What follows the thoughts, which is nothing if they were cut off. A chat template may have opened them."""
    answer = _CLOSING.split(reply)[-1]
    return "" if _OPENING.match(answer.lstrip()) else answer


def without_room_to_think(chat: str) -> str:
    """Closes the thoughts that a chat template opens for the model, as DeepSeek-R1's does."""
    opened = re.search(f"<{_NAME}>\\s*$", chat)
    return f"{chat}\n</{opened[1]}>\n\n" if opened else chat
