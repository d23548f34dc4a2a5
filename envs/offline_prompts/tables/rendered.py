"""Telling a column of rendered prompts, whose template was filled in for each user, from one of candidates."""

import re

from offline_prompts.tables.columns import as_text
from offline_prompts.tables.log_table import LogTable
from offline_prompts.tables.privacy import EMAIL

_NEARLY_ALL = 0.8
_MIN_PROMPTS = 16  # Fewer may each have run once in a small sample.
_MAX_ADDRESSES = 5  # A team's own prompts may name a few.
_SHORT_ID = re.compile(r"[a-zA-Z]?\d{1,6}")
_SAMPLE = 100_000


def refuse_rendered_prompts(logs: LogTable) -> None:
    """Nothing can be learned of such prompts, and a policy would store what they say of people."""
    if sign := _sign_of_rendering(logs):
        raise ValueError(
            f"column {logs.names['prompt']!r}: {sign}, as rendered prompts do, whose template was filled in with each "
            "user's details. Name the template's name, version or id with `prompt=`. If these really are the "
            "candidates, list them in `prompts=`"
        )


def _sign_of_rendering(logs: LogTable) -> str | None:
    rows = logs.counts["rows"]
    if len(rows) < _MIN_PROMPTS:
        return None
    are_ids = all(_SHORT_ID.fullmatch(text) for text in rows.index)
    if "trials" not in logs.names and not are_ids and (once := (rows == 1).sum()) > _NEARLY_ALL * rows.sum():
        return f"{once} of {rows.sum()} rows have a prompt of their own"
    texts = rows.index[:_SAMPLE]
    if len(addresses := {found for text in texts if "@" in text for found in EMAIL.findall(text)}) > _MAX_ADDRESSES:
        return f"the prompts hold {len(addresses)} different e-mail addresses"
    if (user := logs.optional("user_id")) is not None and sum(" " in text for text in texts) > len(texts) / 2:
        users = as_text(user.head(_SAMPLE)).groupby(as_text(logs.prompt.head(_SAMPLE)).array, observed=True)
        repeated = users.nunique()[users.count() > 1]
        if len(repeated) >= _MIN_PROMPTS and (repeated == 1).mean() > _NEARLY_ALL and user.head(_SAMPLE).nunique() > 1:
            return f"{(repeated == 1).sum()} prompts each recur for one user only"
    return None
