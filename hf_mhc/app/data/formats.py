"""The rows of one file, with every value as it was typed, and from any place that an earlier reader had reached.

The JSON and CSV loaders of `datasets` change values: "007" becomes 7, a date gains a time, and surplus cells vanish.
"""

import contextlib
import csv
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, Self, TextIO

import fsspec
import pyarrow
import pyarrow.parquet
from fsspec.compression import compr, zstd

Documents = Literal["lines", "paragraphs", "files"]
# Each row comes with its place, such as "Line 3".
Rows = Iterator[tuple[str, Any]]

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, pyarrow.ArrowException)
_LONGEST_CELL = 2**31 - 1
_MOST_TITLE_LINES = 20
_BATCH = 256  # rows


class _Decimal(float):
    """A number that a template shows as it was typed: 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


_JSON = json.JSONDecoder(parse_float=_Decimal)


def ending(name: str) -> str | None:
    """That of the format, before any compression's."""
    path = PurePosixPath(name.lower())
    found = (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix
    return found if found in _READERS else None


def column_key(name: str) -> str:
    """A column's case and spacing make no difference."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Reader:
    """An iterator of places and rows.

    Args:
        part: A path, an address on the Hub, or a downloaded data set.
        headers: Sets of columns. A table's header is the line that holds one of them.
        documents: What a row of a `.txt` is.
        position: That of an earlier reader, to go on from.
    """

    def __init__(
        self, part: Any, headers: Sequence[set[str]], documents: Documents, position: Sequence[int] = (0, 0, 0)
    ) -> None:
        self.part, self.headers, self.documents = part, headers, documents
        self.name = part if isinstance(part, str) else f"{part.info.dataset_name}"
        self.count, self.line, self._offset = position
        self._text: TextIO | None = None
        self._rows = self._read()

    @property
    def position(self) -> tuple[int, int, int]:
        """The rows and the lines that have been read, and where the next line begins."""
        return self.count, self.line, self._offset if self._text is None else self._text.tell()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, dict[str, Any]]:
        place, row = next(self._rows)
        self.count += 1
        if not isinstance(row, dict | str):
            raise ValueError(f'Cannot read {self.name!r}: {place} is not a row. Write it as {{"column": "value"}}.')
        return place, {"text": row} if isinstance(row, str) else row

    def _read(self) -> Rows:
        if not isinstance(self.part, str):
            yield from self._numbered(self.part.with_format("arrow").iter(_BATCH), 0)
            return
        try:
            with self._open() as file:
                yield from _READERS[ending(self.name) or ""](self, file)
        except UnicodeDecodeError:
            raise ValueError(f"Cannot read {self.name!r}: it is not in UTF-8. Save it again, as UTF-8.") from None
        except _DAMAGED as error:
            raise ValueError(f"Cannot read {self.name!r}: {error}. Check it, and copy or write it again.") from error
        except ValueError as error:
            raise ValueError(f"Cannot read {self.name!r}: {error}") from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        if ending(self.name) is None:
            raise ValueError(f"its format is unknown. {ENDINGS_RULE}")
        compression = _COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())
        with fsspec.open(self.name) if self.name.startswith("hf://") else Path(self.name).open("rb") as file:
            yield compr[compression](file, mode="rb")

    def _as_text(self, file: BinaryIO) -> TextIO:
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig")
        return self._text

    def _lines(self, text: TextIO) -> Iterator[str]:
        """From the position. Iterating over the file itself would disable `tell`."""
        text.seek(self._offset)
        for line in iter(text.readline, ""):
            self.line += 1
            yield line

    def _numbered(self, batches: Iterator[Any], first: int) -> Rows:
        rows = enumerate((row for batch in batches for row in batch.to_pylist()), first + 1)
        return ((f"Row {number}", _without_nulls(row)) for number, row in rows if number > self.count)

    def _txt(self, file: BinaryIO) -> Rows:
        lines = self._lines(self._as_text(file))
        if self.documents == "lines":
            yield from ((f"Line {self.line}", line.removesuffix("\n")) for line in lines if line.strip())
        elif self.documents == "files":
            yield "The text", "".join(lines).strip("\n")
        else:
            for first in filter(str.strip, lines):
                place, rest = f"Line {self.line}", itertools.takewhile(str.strip, lines)
                yield place, "".join([first, *rest]).removesuffix("\n")

    def _json(self, file: BinaryIO) -> Rows:
        text = self._as_text(file)
        # `Dataset.to_json` writes JSON Lines under the ending .json.
        first = next(filter(str.strip, iter(text.readline, "")), "")
        if ending(self.name) == ".json" and first.lstrip().startswith("["):
            text.seek(0)
            rows = enumerate(_parsed(text.read(), 0), 1)
            yield from ((f"Row {number}", row) for number, row in rows if number > self.count)
            return
        # Files that were joined with `cat` have byte-order marks within.
        for line in filter(str.strip, (line.removeprefix("\ufeff") for line in self._lines(text))):
            yield f"Line {self.line}", _parsed(line, self.line)

    def _table(self, file: BinaryIO) -> Rows:
        csv.field_size_limit(_LONGEST_CELL)
        text = self._as_text(file)
        top = list(itertools.islice(iter(text.readline, ""), _MOST_TITLE_LINES))
        index, header, dialect = _find_header(top, "\t" if ending(self.name) == ".tsv" else ",;\t|", self.headers)
        if twice := [name for name in header if name.strip() and header.count(name) > 1]:
            raise ValueError(f"Two columns are named {twice[0]!r}. Rename one.")
        lines = itertools.islice(self._lines(text), 0 if self.count else index + 1, None)
        remedy = "Put a cell in quotes if it holds a delimiter or a quote, and double the quotes within it."
        try:
            for cells in csv.reader(lines, strict=True, **dialect):
                if not any(map(str.strip, cells)):
                    continue
                if any(header[len(cells) :]) or any(cells[len(header) :]):
                    raise ValueError(f"Line {self.line} has {len(cells)} cells, and the header {len(header)}. {remedy}")
                yield f"Line {self.line}", dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise ValueError(f"Line {self.line} has broken quoting ({error}). {remedy}") from None

    def _parquet(self, file: BinaryIO) -> Rows:
        table, first = pyarrow.parquet.ParquetFile(file), 0
        for group in range(table.num_row_groups):
            size = table.metadata.row_group(group).num_rows
            if first + size > self.count:
                yield from self._numbered(table.iter_batches(_BATCH, [group]), first)
            first += size

    def _arrow(self, file: BinaryIO) -> Rows:
        return self._numbered(pyarrow.ipc.open_stream(file), 0)


def _parsed(text: str, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        where = f"Line {line or error.lineno} is not JSON ({error.msg}, at column {error.colno})"
        raise ValueError(f"{where}. Fix or remove it.") from None


def _without_nulls(value: Any, is_row: bool = True) -> Any:
    """Arrow gives each nested object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each, False) for key, each in value.items() if is_row or each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(each, False) for each in value]
    return value


def _find_header(top: list[str], delimiters: str, headers: Sequence[set[str]]) -> tuple[int, list[str], dict[str, Any]]:
    """The first line that names the wanted columns. Failing that, the first line, so that an error can show it."""
    candidates, lines = [], [(index, line) for index, line in enumerate(top) if line.strip()]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0][1], re.IGNORECASE)):  # Excel's
        delimiters, lines = declared[1], lines[1:]
    for index, line in lines:
        dialects: list[dict[str, Any]] = [
            {"delimiter": each, "skipinitialspace": 0 < line.count(each) == line.count(f"{each} ")}
            for each in delimiters
        ]
        splits = [(next(csv.reader([line], **dialect)), dialect) for dialect in dialects]
        cells, dialect = max(splits, key=lambda each: (_names(each[0], headers), len(each[0])))
        candidates.append((index, cells, dialect))
    named = [each for each in candidates if _names(each[1], headers)]
    # A title of one word may be a column's name too.
    wide = [each for each in named if sum(map(bool, each[1])) > 1]
    return next(iter(wide or named or candidates), (0, [], {}))


def _names(cells: list[str], headers: Sequence[set[str]]) -> bool:
    return any(header <= set(map(column_key, cells)) for header in headers)


_READERS: dict[str, Callable[[Reader, BinaryIO], Rows]] = {
    ".jsonl": Reader._json,
    ".ndjson": Reader._json,
    ".json": Reader._json,
    ".csv": Reader._table,
    ".tsv": Reader._table,
    ".txt": Reader._txt,
    ".parquet": Reader._parquet,
    ".arrow": Reader._arrow,
}
ENDINGS_RULE = f"Data files end in {', '.join(_READERS)}, and then in .gz, .zst, .bz2 or .xz if they are compressed."
