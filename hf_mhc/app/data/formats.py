"""Read the rows of one file, keeping every value as it was typed, and resuming from any saved position.

`datasets` turns "007" into 7 and drops extra cells. pandas and pyarrow tell neither a row's line nor its byte offset.
"""

import csv
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self, TextIO, TypeAlias

import datasets
import fsspec
import pyarrow
import pyarrow.parquet
import tenacity
from fsspec.compression import compr, zstd

Part: TypeAlias = str | datasets.Dataset  # A path, the URL of a file on the Hub, or a downloaded data set.
Rows = Iterator[tuple[str, Any]]  # Pairs of a location, such as "Line 3", and a row.

MOST_CHARACTERS, _MOST_DEPTH = 50_000_000, 100  # The limits of one row.
_TOO_DEEP = f"is nested more than {_MOST_DEPTH} deep. Flatten or remove it."
_QUOTING = "Put a cell in quotes if it holds a delimiter or a quote, and double the quotes within it."
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, pyarrow.ArrowException)
_MOST_TITLE_LINES = 20
_BATCH_ROWS = 256


class _Decimal(float):
    """A number that a template shows as it was typed: 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _is_outage(error: BaseException) -> bool:
    """Return whether a failed request is worth retrying, as it is unless the file is missing or access is refused."""
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return isinstance(error, Exception) and not isinstance(error, FileNotFoundError) and status not in range(400, 408)


_JSON = json.JSONDecoder(parse_float=_Decimal)
# `datasets` does not wait for a server that answers 502 or 503.
_with_retries = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_outage),
    wait=tenacity.wait_fixed(30),
    stop=tenacity.stop_after_attempt(30),
    reraise=True,
)


def ending(name: str) -> str | None:
    """Return the suffix that names a known format, such as .jsonl for a.jsonl.gz."""
    path = PurePosixPath(name.lower())
    found = (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix
    return found if found in _READERS else None


def column_key(name: str) -> str:
    """Normalise a column's name, so that case and spacing make no difference."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Reader:
    """An iterator over one file's rows, as pairs of a location (for error messages) and a dict of columns.

    A table's header is the line that holds one of the column sets in `headers`. `documents` says what a row of a
    `.txt` is. `position` is that of an earlier reader, from which this one continues.
    """

    def __init__(self, part: Part, headers: Sequence[set[str]], documents: str, position: Sequence[int] = ()) -> None:
        self.part, self.headers, self.documents = part, headers, documents
        self.name = part if isinstance(part, str) else f"{part.info.dataset_name}"
        self.count, self.line, self._offset = position or (0, 0, 0)
        self._text: TextIO | None = None
        self._rows = self._read()
        self._characters_left = MOST_CHARACTERS  # How many more the current row may have.

    @property
    def position(self) -> tuple[int, int, int]:
        """Return the numbers of rows and of lines that have been read, and the offset of the next line."""
        return self.count, self.line, self._offset if self._text is None else self._text.tell()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, dict[str, Any]]:
        try:
            location, row = next(self._rows)
            if not isinstance(row, dict | str):
                raise ValueError(f'{location} is not a row. Write it as {{"column": "value"}}.')
            if _is_too_deep(row):
                raise ValueError(f"{location} {_TOO_DEEP}")
        except UnicodeError:
            raise ValueError(f"Cannot read {self.name!r}: it is not in UTF-8. Save it again, as UTF-8.") from None
        except (*_READ_ERRORS, ValueError) as error:
            remedy = ". Check the file, or the connection to it." if isinstance(error, _READ_ERRORS) else ""
            raise ValueError(f"Cannot read {self.name!r}: {error}{remedy}") from error
        self.count += 1
        self._characters_left = MOST_CHARACTERS
        return f"{location} of {self.name}", {"text": row} if isinstance(row, str) else row

    def _read(self) -> Rows:
        """Open the file, decompressing it if need be, and yield its rows with the reader for its format."""
        if not isinstance(self.part, str):
            yield from self._numbered(self.part.with_format("arrow").iter(_BATCH_ROWS))
            return
        if (known := ending(self.name)) is None:
            raise ValueError(f"its format is unknown. {ENDINGS_RULE}")
        with _open_on_hub(self.name) if self.name.startswith("hf://") else Path(self.name).open("rb") as self.file:
            unpacked = compr[_COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())](self.file, mode="rb")
            yield from _READERS[known](self, unpacked)

    def _decode(self, file: BinaryIO) -> TextIO:
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig")
        return self._text

    def _from_position(self, text: TextIO) -> Iterator[str]:
        """Yield the lines from the saved offset on, counting them and enforcing the limit on a row's length."""
        text.seek(self._offset)
        for line in _lines(text):
            self.line += 1
            self._characters_left -= len(line)
            if "\0" in line:
                raise ValueError(f"Line {self.line} holds NUL bytes, as UTF-16 does. Save it again, as UTF-8.")
            if self._characters_left < 0:
                raise ValueError(
                    f"Line {self.line} makes a row of over {MOST_CHARACTERS:,} characters. Split it into shorter rows."
                )
            # Files that were joined with `cat` have byte-order marks within.
            yield line.removeprefix("\ufeff")

    def _numbered(self, batches: Iterable[pyarrow.RecordBatch], first: int = 0) -> Rows:
        """Return the rows of `batches` that have not been read yet. `first` is how many rows precede the batches."""
        rows = enumerate((row for batch in batches for row in batch.to_pylist()), first + 1)
        return ((f"Row {number}", _without_nulls(row)) for number, row in rows if number > self.count)

    def _txt(self, file: BinaryIO) -> Rows:
        lines = self._from_position(self._decode(file))
        for first in filter(str.strip, lines):
            rest = {"lines": (), "paragraphs": itertools.takewhile(str.strip, lines), "files": lines}[self.documents]
            yield f"Line {self.line}", "".join([first, *rest]).rstrip("\n")

    def _json(self, file: BinaryIO) -> Rows:
        """Yield the rows of JSON Lines, or of a single JSON document, which is read whole."""
        text = self._decode(file)
        top = [line.strip() for line in itertools.islice(filter(str.strip, _lines(text)), 2)]
        # `Dataset.to_json` writes JSON Lines under the ending .json.
        looks_like_lines = len(top) > 1 and top[0][0] != "[" and top[0][-1] in '}"'
        is_indented_document = top[:1] in (["["], ["{"])
        if (ending(self.name) != ".json" or not top or looks_like_lines) and not is_indented_document:
            lines = filter(str.strip, self._from_position(text))
            yield from ((f"Line {self.line}", _parse_json(line, self.line)) for line in lines)
        else:
            text.seek(0)
            rows = enumerate(_rows_in(_parse_json(text.read()), self.headers), 1)
            yield from ((f"Row {number}", row) for number, row in rows if number > self.count)

    def _table(self, file: BinaryIO) -> Rows:
        """Yield the rows of a CSV or TSV file, whose header may come after a title."""
        csv.field_size_limit(MOST_CHARACTERS + 1)
        text = self._decode(file)
        top = list(itertools.islice(_lines(text), _MOST_TITLE_LINES))
        index, header, dialect = _find_header(top, "\t" if ending(self.name) == ".tsv" else ",;\t|", self.headers)
        if duplicates := [name for name in header if name.strip() and header.count(name) > 1]:
            raise ValueError(f"Two columns are named {duplicates[0]!r}. Rename one.")
        first = self.line + 1 if self.count else index + 2  # The number of the line on which the next row begins.
        lines = itertools.islice(self._from_position(text), first - 1 - self.line, None)
        try:
            for cells in csv.reader(lines, strict=True, **dialect):
                if self.line > first and dialect["delimiter"] == "\t" and _joins_rows(cells):
                    raise csv.Error(f"a quote joins it with the rows up to line {self.line}")
                if any(map(str.strip, cells)):
                    if any(header[len(cells) :]) or any(cells[len(header) :]):
                        raise ValueError(f"Line {first} has {len(cells)} cells, not {len(header)}. {_QUOTING}")
                    yield f"Line {first}", dict(zip(header, cells, strict=False))
                first = self.line + 1
        except csv.Error as error:
            raise ValueError(f"Line {first} has broken quoting ({error}). {_QUOTING}") from None

    def _parquet(self, file: BinaryIO) -> Rows:
        """Yield the rows of a Parquet file, without reading the row groups that lie before the saved position."""
        table = pyarrow.parquet.ParquetFile(file)
        first = 0
        for group in range(table.num_row_groups):
            size = table.metadata.row_group(group).num_rows
            if first + size > self.count:
                yield from self._numbered(table.iter_batches(_BATCH_ROWS, [group]), first)
            first += size

    def _arrow(self, file: BinaryIO) -> Rows:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        table = pyarrow.ipc.open_file(file) if has_footer else pyarrow.ipc.open_stream(file)
        return self._numbered(map(table.get_batch, range(table.num_record_batches)) if has_footer else table)


def _lines(text: TextIO) -> Iterator[str]:
    """Iterate over lines with `readline`, because iterating over the file itself would disable `tell`."""
    return iter(lambda: text.readline(MOST_CHARACTERS + 1), "")


def _open_on_hub(url: str) -> fsspec.spec.AbstractBufferedFile:
    file = _with_retries(fsspec.filesystem("hf").open)(url)
    file.read = _with_retries(file.read)
    return file


def _parse_json(text: str, line: int = 0) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        where = f"Line {line or error.lineno} is not JSON ({error.msg}, at column {error.colno})"
        raise ValueError(f"{where}. Fix or remove it.") from None
    except RecursionError:
        where = f"Line {line}" if line else "A row"
        raise ValueError(f"{where} {_TOO_DEEP}") from None


def _rows_in(document: Any, headers: Sequence[set[str]]) -> list[Any]:
    """Return the rows of a JSON document, which is a list of rows, has such a list under a key, or is a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = [each for each in document.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(tables := [each for each in lists if _has_columns(each[0], headers)]) == 1 and not _has_columns(
        document, headers
    ):
        return tables[0]
    is_single = "input_ids" in document or (lists and not tables)
    values = [document["text"]] if "text" in document else document.values()
    if not is_single and all(isinstance(value, list | dict) for value in values):
        raise ValueError(
            f"It holds columns or several tables, {list(document)[:5]}. Write one list of rows, as "
            'DataFrame.to_json(orient="records") does.'
        )
    return [document]


def _is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(_MOST_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [child for each in nested for child in (each.values() if isinstance(each, dict) else each)]
    return True


def _without_nulls(value: Any, is_row: bool = True) -> Any:
    """Remove null keys from nested objects, because Arrow gives each of them the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each, False) for key, each in value.items() if is_row or each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(each, False) for each in value]
    return value


def _joins_rows(cells: list[str]) -> bool:
    """Return whether a stray quote has merged whole rows into these cells, as it can in a TSV that quotes nothing."""
    return all(line.count("\t") == len(cells) - 1 for line in "\t".join(cells).split("\n") if line)


def _find_header(top: list[str], delimiters: str, headers: Sequence[set[str]]) -> tuple[int, list[str], dict[str, Any]]:
    """Return the header's line index, its cells and the CSV dialect.

    The header is the first line that names the wanted columns, or else the first line, so that an error can show it.
    """
    candidates = []
    lines = [(index, line) for index, line in enumerate(top) if line.strip()]
    # Excel may declare the delimiter on a line of its own.
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0][1], re.IGNORECASE)):
        delimiters, lines = declared[1], lines[1:]
    for index, line in lines:
        dialects: list[dict[str, Any]] = [
            {"delimiter": each, "skipinitialspace": 0 < line.count(each) == line.count(f"{each} ")}
            for each in delimiters
        ]
        splits = [(next(csv.reader([line], **dialect)), dialect) for dialect in dialects]
        candidates.append((index, *max(splits, key=lambda each: (_has_columns(each[0], headers), len(each[0])))))
    named = [each for each in candidates if _has_columns(each[1], headers)]
    # A one-word title above the table may equal a column's name, so a line of several cells is preferred.
    wide = [each for each in named if sum(map(bool, each[1])) > 1]
    return next(iter(wide or named or candidates), (0, [], {}))


def _has_columns(cells: Iterable[str], headers: Sequence[set[str]]) -> bool:
    return any(header <= set(map(column_key, cells)) for header in headers)


_READERS: dict[str, Callable[[Reader, BinaryIO], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Reader._json),
    **dict.fromkeys((".csv", ".tsv"), Reader._table),
    **{".txt": Reader._txt, ".parquet": Reader._parquet, ".arrow": Reader._arrow, ".feather": Reader._arrow},
}
ENDINGS_RULE = f"Data files end in {', '.join(_READERS)}, and then in .gz, .zst, .bz2 or .xz if they are compressed."
