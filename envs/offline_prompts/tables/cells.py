"""What one cell means, as people and programs spell it."""

import datetime
import decimal
import hashlib
import json
import math
import re
import unicodedata
from typing import Any

import dateutil.parser
import numpy as np
import pandas as pd

LARGEST = 1e18  # A larger number is a fault or a code.
EXACT_WHOLE = 2**53  # From here on, a float has lost a whole number's last digits.
MAX_CELL = 2**22  # Characters.
UNSURE = "?"  # In place of a decimal mark, where there is reason to think that it may be either.
_FLOAT32_CHARACTERS = 12
_LONGEST_NUMBER = 400  # Characters: the largest float, written out, has fewer.
_MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "nil", "unknown", "missing", "-", "--", "?", "\\n"]
)
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_THUMBS = {
    **dict.fromkeys(
        ["up", "thumbsup", "thumbup", "upvote", "👍", "like", "liked", "positive", "good", "helpful", "pass", "t"], 1.0
    ),
    **dict.fromkeys(
        ["down", "thumbsdown", "thumbdown", "downvote", "👎", "dislike", "disliked", "negative", "bad"], 0.0
    ),
    **dict.fromkeys(["unhelpful", "nothelpful", "fail", "f"], 0.0),
}
_AROUND_THUMBS = re.compile("[ _:\ufe0f\U0001f3fb-\U0001f3ff-]")  # With an emoji's skin tones.
_WHOLE_FLOAT = re.compile(r"(-?\d++)\.0+")
_PLAIN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?")
_GROUPED = r"[+-]?[1-9]\d{{0,2}}({0}\d{{3}})+({1}\d*)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](\d\d){{1,2}}"
    rf"|\d\d?[ -]{_MONTH},?[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ t,]+\d\d?:\d\d.*)?",
    re.IGNORECASE,
)


def text_of(cell: Any) -> str | None:
    """A cell as text, the same for 7, 7.0 and "7". None if it is empty."""
    if isinstance(cell, str):
        if len(cell) > MAX_CELL:
            raise ValueError(f"the cell is over the limit of {MAX_CELL:,} characters")
        return valid_unicode(cell) if cell.strip() else None
    if isinstance(cell, bytes):
        return text_of(cell.decode("utf-8", "backslashreplace"))
    if isinstance(cell, list | tuple | set | dict | np.ndarray):
        raise ValueError("a list or an object is not one value: name a part of it, as in tags[0] or input.user")
    if pd.isna(cell):
        return None
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    return str(int(cell)) if isinstance(cell, float | np.floating) and float(cell).is_integer() else str(cell)


def valid_unicode(text: str) -> str:
    """With "?" for half an emoji, which a logger that cuts text short may leave."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def normalised(text: str) -> str:
    """Equal for texts that differ only in padding, or in how Unicode spells the same characters."""
    return unicodedata.normalize("NFKC", text).strip()


def normalised_of(cell: Any) -> str | None:
    text = text_of(cell)
    return text and normalised(text)


def identity(text: str) -> str:
    """Of a label. It is also equal for "7" and "7.0", which is how a column of whole numbers with gaps gets written."""
    text = normalised(text)
    return whole[1] if text.endswith("0") and (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def identity_of(cell: Any) -> str | None:
    """The same for a typed value as for the text that a file would hold of it."""
    if isinstance(cell, datetime.timedelta):
        cell = pd.Timedelta(cell)
    elif isinstance(cell, datetime.datetime):
        cell = cell if cell is pd.NaT else str(cell).removesuffix(" 00:00:00")
    elif (
        type(cell) is float
        and len(repr(cell)) > _FLOAT32_CHARACTERS
        and abs(cell) < 2**24
        and float(np.float32(cell)) == cell
    ):
        cell = np.float32(cell)  # It was one, before pandas widened it.
    text = text_of(cell)
    return text and identity(text)


def hashed(text: str) -> str:
    """What a policy holds of a value, which may be a person's."""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def from_json(value: Any) -> Any:
    """What a string holds if it is JSON, and else the very `value`."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_missing(text: str | None) -> bool:
    return text is None or text.strip().lower() in _MISSING


def decimal_mark(text: str) -> str | None:
    """ "." or ",", if this spelling of a number shows which one marks decimals."""
    text = _bare(text).removesuffix("%")
    readings = [mark for mark in ".," if _read(text, mark) is not None]
    return readings[0] if len(readings) == 1 else None


def number_of(cell: Any, mark: str | None = None) -> float:
    """NaN if the cell is missing. `mark` is the column's decimal mark, `UNSURE`, or None for no sign of one."""
    if isinstance(cell, int | float | np.number | np.bool_ | decimal.Decimal):
        value = math.inf if isinstance(cell, int) and abs(cell) > LARGEST else float(cell)
    elif is_missing(text := text_of(cell)):
        return math.nan
    elif (bare := _bare(str(text))) in _TRUTH:
        return _TRUTH[bare]
    elif (word := _AROUND_THUMBS.sub("", bare)) in _THUMBS:
        return _THUMBS[word]
    else:
        scale = 100 if bare.endswith("%") else 1
        bare = bare.removesuffix("%")
        readings = [_read(bare, one) for one in (mark if mark in (".", ",") else ".", ".", ",")]
        in_doubt = mark == UNSURE or (mark is None and "," in bare)
        if in_doubt and None not in readings and readings[1] != readings[2]:
            sign = "comma" if "," in bare else "point"
            raise ValueError(
                f"the {sign} in {text!r} may mark decimals or thousands: write it without, or as the logs do"
            )
        if readings == [None] * 3:
            raise ValueError(f"{shown(text)} is not a number")
        value = next(reading for reading in readings if reading is not None) / scale
    if abs(value) > LARGEST:
        raise ValueError(f"{shown(cell)} is too large a number")
    return value


def looks_numeric(text: str) -> bool:
    """Codes with leading zeros, such as postcodes, do not."""
    bare = _bare(text).removesuffix("%")
    return bare in _TRUTH or (not re.fullmatch(r"0\d+", bare) and any(_read(bare, mark) is not None for mark in ".,"))


def day_of(cell: Any, day_first: bool | None = None) -> float:
    """Days since 1970; NaN if the cell is missing."""
    if is_missing(text := text_of(cell)):
        return math.nan
    if len(str(text)) > _LONGEST_NUMBER or not (match := DATE.fullmatch(str(text).strip())):
        raise ValueError(f"{shown(text)} is not a date")
    if match["first"]:
        first = int(match["first"])
        second = int(match["second"])
        if day_first is None and first != second and max(first, second) <= 12:
            raise ValueError(f"{text!r} may have the day or the month first: write dates as 2024-12-31")
        day_first = first > 12 or (second <= 12 and day_first)
    moment = dateutil.parser.parse(match[0], dayfirst=bool(day_first)) if match["first"] else pd.Timestamp(match[0])
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp() / 86_400


def shown(cell: Any) -> str:
    """For a message."""
    return repr(cell)[:80] if not isinstance(cell, int) or cell.bit_length() < _LONGEST_NUMBER else "the cell"


def _bare(text: str) -> str:
    if len(text := normalised(text)) > _LONGEST_NUMBER:
        return ""
    text = re.sub(r"[$€£¥]|(?<=\d)[\s'\u2019](?=\d{3})|\s(?=%)", "", text).strip().lower().replace("\u2212", "-")
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text


def _read(text: str, mark: str) -> float | None:
    other = "," if mark == "." else "."
    if re.fullmatch(_GROUPED.format(re.escape(other), re.escape(mark)), text):
        text = text.replace(other, "")
    elif other in text:
        return None
    text = text.replace(mark, ".")
    return float(text) if _PLAIN.fullmatch(text) else None
