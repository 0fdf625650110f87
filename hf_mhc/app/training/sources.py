"""The rows of a data file or a Hub data set, one at a time, with every value as it was typed.

The JSON and CSV loaders of `datasets` change values: "007" becomes 7, a date gains a time, and surplus cells vanish.
"""

import contextlib
import csv
import functools
import glob
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import datasets

# Each row comes with its place, such as "Line 3".
Rows = Iterator[tuple[str, dict[str, Any]]]

HEADER_RULE = "A table's first line must name its columns, with no title above."
_LONGEST_CELL = 2**31 - 1


def open_rows(source: str, split: str, subset: str | None) -> Callable[[], Rows]:
    """A function that reads the rows. Its pickle changes with the data, so it can key a cache."""
    path = Path(source).expanduser()
    suffix, endings = path.suffix.lower(), (*_READERS, ".parquet")
    if not path.is_file():
        if suffix in endings:
            raise ValueError(f"There is no file {source!r}. Paths are relative to the current folder.")
        return functools.partial(_numbered, datasets.load_dataset(source, subset, split=split))
    if suffix not in endings:
        raise ValueError(f"Cannot tell the format of {source!r}. Give it one of the endings {', '.join(endings)}.")
    if suffix in _READERS:
        return functools.partial(_read, path, identity(source))
    try:
        return functools.partial(_numbered, datasets.Dataset.from_parquet(glob.escape(str(path.resolve()))))
    except (datasets.exceptions.DatasetsError, ValueError) as error:
        raise ValueError(f"Cannot read {source!r}: {error.__cause__ or error}. Write or copy it again.") from error


def identity(source: str | None) -> str | None:
    """Of a file, the hash of its contents, so that it may move. Of anything else, its name."""
    if source is None or not (path := Path(source).expanduser()).is_file():
        return source
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _numbered(rows: datasets.Dataset) -> Rows:
    return ((f"Row {number}", row) for number, row in enumerate(rows, 1))


def _read(path: Path, _identity: str | None) -> Rows:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for place, row in _READERS[path.suffix.lower()](file):
                if not isinstance(row, dict | str):
                    raise ValueError(f'{place} is not a row. Write it as {{"column": "value"}}.')
                yield place, {"text": row} if isinstance(row, str) else row
    except UnicodeDecodeError:
        raise ValueError(f"Cannot read {str(path)!r}: it is not in UTF-8. Save it again, as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}") from None


def _lines(file: TextIO) -> Iterator[tuple[str, Any]]:
    return ((f"Line {number}", line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip())


def _json_lines(file: TextIO) -> Iterator[tuple[str, Any]]:
    for place, line in _lines(file):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{place} is not JSON ({error.msg}, at column {error.colno}). Fix or remove it.") from None


def _json(file: TextIO) -> Iterator[tuple[str, Any]]:
    # `Dataset.to_json` writes JSON Lines under this ending.
    if not _first_line(file).lstrip().startswith("["):
        return _json_lines(file)
    try:
        return ((f"Row {number}", row) for number, row in enumerate(json.load(file), 1))
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {error.lineno} is not JSON ({error.msg}, at column {error.colno}). Fix it.") from None


def _table(file: TextIO, delimiters: str) -> Rows:
    csv.field_size_limit(_LONGEST_CELL)
    dialect: Any = {"delimiter": delimiters[0]}
    with contextlib.suppress(csv.Error):  # A single column has no delimiter.
        sniffed = csv.Sniffer().sniff(_first_line(file), delimiters)
        dialect = {"delimiter": sniffed.delimiter, "skipinitialspace": sniffed.skipinitialspace}
    reader = csv.reader(file, strict=True, **dialect)
    remedy = "Put a cell in quotes if it holds a delimiter or a quote, and double the quotes within it."
    try:
        filled = (cells for cells in reader if any(map(str.strip, cells)))
        header = next(filled, [])
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"Two columns are named {twice[0]!r}. Rename one.")
        for cells in filled:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ValueError(
                    f"Line {reader.line_num} has {len(cells)} cells, and the header {len(header)}. "
                    f"{HEADER_RULE} {remedy}"
                )
            yield f"Line {reader.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} has broken quoting ({error}). {remedy}") from None


def _first_line(file: TextIO) -> str:
    line = next(filter(str.strip, file), "")
    file.seek(0)
    return line


_READERS: dict[str, Callable[[TextIO], Iterator[tuple[str, Any]]]] = {
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": functools.partial(_table, delimiters=",;\t"),
    ".tsv": functools.partial(_table, delimiters="\t"),
    ".txt": _lines,
}
