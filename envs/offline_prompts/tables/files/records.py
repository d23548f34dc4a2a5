"""JSON: a record a line, an array of them, or a document that holds a list of them."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pandas as pd

from offline_prompts.tables.files import dsjson, events
from offline_prompts.tables.files.frames import from_records
from offline_prompts.tables.files.sources import MAX_DOCUMENT_BYTES

# Where tools keep their rows. Those with common names count only in a file that is one object, or in an API's pages.
_BATCHES = ("resourceSpans.scopeSpans.spans", "resourceLogs.scopeLogs.logRecords", "results.results")
_WRAPPERS = ("data", "runs", "results", "rows", "items")
_PAGING = ("meta", "cursors", "pagination", "has_more", "next")
_SAMPLE = 100
_DECODER = json.JSONDecoder()


class TornLine(ValueError):
    """The last line stops short, as when a file is copied while it is written."""


def read_json(file: IO[str], inside: str | None, keep_blank: bool, served: events.Events) -> pd.DataFrame:
    """`inside` is the path of a list whose items are the rows: in the file, or in each of its usual rows.

    With `keep_blank`, DSJSON's events are requests, and need no label. What `serve` wrote goes to `served` instead.
    """
    torn: list[TornLine] = []
    values = _values(file, torn)
    sample = list(itertools.islice(values, _SAMPLE))
    values = itertools.chain(sample, values)
    if sample and events.is_record(sample[0][1]):
        served.read(values, torn)
        return pd.DataFrame()
    if any(dsjson.is_event(value) for _, value in sample):
        return dsjson.read_events(values, torn, as_requests=keep_blank)
    if len(sample) == 1 and inside is None:
        values = (row for place, value in values for row in zip(itertools.repeat(place), _transposed(value)))
    table = from_records(_rows(values, inside, alone=len(sample) == 1))
    if torn:
        raise torn[0]
    if inside and sample and table.empty:
        raise ValueError(f"it has no list of objects at {inside!r}")
    return table


def _values(file: IO[str], torn: list[TornLine]) -> Iterator[tuple[str, Any]]:
    """Each top-level value, or each item of one that is an array, after its place for messages."""
    is_first = True
    for number, line in enumerate(file, 1):
        text = line.strip(" \t\r\n\ufeff")
        if not text:
            continue
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError) as error:
            # Only a value that is laid out over several lines fails at the very end of its first.
            if is_first and getattr(error, "pos", 0) >= len(text):
                yield from _in_document(line + file.read(MAX_DOCUMENT_BYTES), number)
                return
            if is_first or any(rest.strip() for rest in file):
                raise _fault(error, number) from None
            torn.append(TornLine(f"line {number}, the last, is cut short or is not JSON"))
            return
        is_first = False
        if end < len(text):
            yield from _in_document(text, number)
        elif type(value) is dict:
            yield f"line {number}", value
        else:
            yield from _items(value, number)


def _in_document(text: str, line: int) -> Iterator[tuple[str, Any]]:
    if len(text) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"it is over the limit of {MAX_DOCUMENT_BYTES // 2**20} MB for JSON: write a record a line")
    first_line = line
    end = 0
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", end, start)
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _fault(
                error, first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line
            ) from None
        yield from _items(value, line)
        line += text.count("\n", start, end)


def _items(value: Any, line: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        return ((f"item {place} of the array at line {line}", item) for place, item in enumerate(value, 1))
    return iter([(f"line {line}", value)])


def _fault(error: Exception, line: int) -> ValueError:
    if isinstance(error, json.JSONDecodeError):
        return ValueError(f"line {line} is not JSON: {error.msg.removesuffix(' at')} at character {error.colno}")
    return ValueError(f"line {line} is nested too deeply, or has a number of thousands of digits")


def _rows(values: Iterable[tuple[str, Any]], inside: str | None, alone: bool) -> Iterator[dict[str, Any]]:
    paths = [path.split(".") for path in (*_BATCHES, *_WRAPPERS)]
    roots = {steps[0] for steps in paths}
    for place, value in values:
        if not isinstance(value, dict):
            raise ValueError(f"{place} is not a JSON object")
        if inside is None and roots.isdisjoint(value):
            yield value
            continue
        is_page = alone or value.keys() <= {*_WRAPPERS, *_PAGING}
        rows = next(filter(None, (_unnested(value, steps) for steps in paths if steps[1:] or is_page)), [value])
        if inside is None:
            yield from rows
        else:
            steps = inside.split(".")
            yield from _unnested(value, steps) or (inner for row in rows for inner in _unnested(row, steps))


def _transposed(value: Any) -> list[Any]:
    """The rows of an object that pandas wrote column by column, or with `orient="split"`. Any other is one row."""
    if not isinstance(value, dict) or len(value) < 2:
        return [value]
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    by_number = all(isinstance(one, dict) and one and all(map(str.isdigit, one)) for one in value.values())
    columns = [list(one.values()) if by_number else one for one in value.values()]
    if all(isinstance(one, list) and len(one) == len(columns[0]) > 1 for one in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]


def _unnested(value: dict[str, Any], steps: list[str]) -> list[dict[str, Any]]:
    """The objects in the list at that path. They inherit their parents' ids, and OpenTelemetry's `resource`."""
    inner = value.get(steps[0])
    children = [inner] if isinstance(inner, dict) and steps[1:] else inner
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        return []
    inherited = {
        name: field for name, field in value.items() if name.endswith(("Id", "_id")) or name in ("id", "resource")
    }
    children = [inherited | child for child in children]
    return [row for child in children for row in _unnested(child, steps[1:])] if steps[1:] else children
