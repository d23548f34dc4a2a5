"""Which files a name stands for, and their bytes, checked against the limits before anything is parsed."""

import codecs
import glob
import gzip
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

MAX_BYTES = 4 * 2**30  # Unpacked.
MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_LINE_BYTES = 2**26
MAX_DOCUMENT_BYTES = 2**30  # Of JSON that is not a record a line. It is parsed whole.
STANDARD_INPUT = "-"
_BLOCK = 2**20
_NOT_DATA = (".crc", ".md", ".html")
_BY_CONTENT = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}
_BY_SUFFIX = {
    "csv": (".csv", ".tsv"),
    "json": (".json", ".jsonl", ".ndjson", ".dsjson"),
    "parquet": (".parquet", ".pq"),
    "xlsx": (".xlsx", ".xlsm"),
    "unsupported": (".xls", ".ods", ".zip", ".zst", ".bz2", ".xz"),
}


@dataclass(frozen=True)
class Part:
    """A file. `inside` names its sheet, or its list of rows. `partition` has the columns in its folders' names."""

    path: Path
    inside: str | None = None
    partition: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "standard input" if str(self.path) == STANDARD_INPUT else str(self.path)


def parts_of(source: str | Path) -> list[Part]:
    """A file, standard input, or the files in a folder or that match a pattern, in the order of their names."""
    name = str(source)
    inside = None
    if "#" in name and not Path(name).exists():
        name, _, inside = name.rpartition("#")
    path = Path(name)
    if name == STANDARD_INPUT or (path.exists() and not path.is_dir()):
        return [Part(path, inside)]
    if any(path.glob("*.safetensors")):
        raise ValueError(f"{source} holds a policy or another model, and is no folder of tables")
    roots = [path] if path.is_dir() else [Path(match) for match in glob.glob(name, recursive=True)]
    found = {file for root in roots for file in ([root] if root.is_file() else _data_files(root))}
    if not found:
        raise ValueError(f"{source}: {'the folder has no tables' if roots else 'no such file'}")
    return [Part(file, inside, _partition(file)) for file in sorted(found, key=_natural_order)]


def kind_by_name(path: Path) -> str | None:
    suffix = Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix
    kind = next((kind for kind, suffixes in _BY_SUFFIX.items() if suffix in suffixes), None)
    if kind == "unsupported":
        raise ValueError(f"{suffix} files are not supported: use CSV, TSV, JSON, Parquet or xlsx, or gzip")
    return kind


@contextmanager
def opened(part: Part) -> Iterator[tuple[IO[bytes], str]]:
    """The unpacked bytes, which can be read again from the start, and their kind: csv, json, parquet or xlsx."""
    with ExitStack() as stack:
        is_piped = str(part.path) == STANDARD_INPUT
        file: Any = sys.stdin.buffer if is_piped else stack.enter_context(part.path.open("rb"))
        if is_piped or not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            copy.writelines(_blocks(file))
            file = copy
        check_size(file.seek(0, 2))
        if _start(file).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        start = _start(file)
        is_json = re.match(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[{\]])', start)
        kind = kind_by_name(part.path)
        kind = _BY_CONTENT.get(start[:4]) or kind or ("json" if is_json else "csv")
        if kind in ("csv", "json"):
            _check_text(file, MAX_LINE_BYTES if kind == "csv" else MAX_DOCUMENT_BYTES)
        elif isinstance(file, gzip.GzipFile):  # These formats are read back and forth.
            copy = stack.enter_context(tempfile.TemporaryFile())
            copy.writelines(_blocks(file))
            file = copy
        file.seek(0)
        yield file, kind


def check_size(size: int = 0, rows: int = 0, columns: int = 0) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"unpacked, it is over the limit of {MAX_BYTES / 2**30:g} GB")
    if rows > MAX_ROWS:
        raise ValueError(f"it is over the limit of {MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise ValueError(f"it is over the limit of {MAX_COLUMNS:,} columns")


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(1024)
    file.seek(0)
    return start


def _blocks(file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK):
        size += len(block)
        check_size(size)
        yield block


def _check_text(file: IO[bytes], longest_line: int) -> None:
    """Reads to the end, which is where gzip checks its sum."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    length = 0
    for block in _blocks(file):
        try:
            decoder.decode(block)
            fault = block.find(b"\0")
        except UnicodeDecodeError as error:
            fault = error.start
        if fault >= 0:
            line += block.count(b"\n", 0, fault)
            raise ValueError(f"line {line} is not utf-8 text: the file is damaged, or must be saved as UTF-8")
        end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        length = length + len(block) if end < 0 else len(block) - end
        if length > longest_line:
            raise ValueError(f"line {line} is over the limit of {longest_line // 2**20} MB")
        line += block.count(b"\n")
        check_size(rows=line)


def _data_files(folder: Path) -> Iterator[Path]:
    """Without hidden files, and the markers that Spark and its like leave beside the parts."""
    for file in folder.rglob("*"):
        hidden = any(name.startswith((".", "_", "~$")) for name in file.relative_to(folder).parts)
        if file.is_file() and not hidden and file.suffix.lower() not in _NOT_DATA:
            yield file


def _partition(file: Path) -> dict[str, str]:
    pairs = [name.split("=", 1) for name in file.parts[:-1] if "=" in name]
    return {name: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for name, value in pairs}


def _natural_order(file: Path) -> str:
    """part-2 comes before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file))
