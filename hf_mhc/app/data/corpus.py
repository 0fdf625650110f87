"""Sources with their files, and all their tokens in the cache of `datasets`."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
from datasets.fingerprint import Hasher

from hf_mhc.app.data import files, formats
from hf_mhc.app.data.encoding import IGNORED_LABEL, Document, Encoder
from hf_mhc.app.data.rows import Content, Template
from hf_mhc.app.recipe import Source

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 500

_IDS = datasets.List(datasets.Value("int32"))
_FEATURES = datasets.Features({"input_ids": _IDS, "labels": _IDS, "sizes": datasets.List(datasets.Value("int64"), 2)})


class Corpus:
    """One source, whose files have been found."""

    def __init__(self, source: Source, replies_only: bool = False, streaming: bool = False) -> None:
        self.source, self.template = source, Template(source.template, replies_only)
        self.found = files.find(source, streaming)
        files.report(source, self.found)

    def reader(self, index: int, position: Sequence[int] = (0, 0, 0)) -> formats.Reader:
        return formats.Reader(self.found.parts[index], self.template.headers, self.source.documents, position)

    def contents(self) -> Iterator[tuple[str, Content]]:
        rows = (self.template.contents(self.reader(index)) for index in range(len(self.found.parts)))
        contents = itertools.chain.from_iterable(rows)
        if (first := next(contents, None)) is None:
            raise ValueError(f"{self.source.source} holds no text. Give data with at least one row.")
        return itertools.chain([first], contents)

    def cache_key(self) -> list[Any]:
        def key(part: Any) -> Any:
            if not isinstance(part, str):
                return Hasher.hash(part)
            # A file's address on the Hub holds its commit.
            return part if part.startswith("hf://") else (files.digest(part), Path(part).suffixes[-2:])

        return [self.source.template, self.source.documents, *map(key, self.found.parts)]


def tokenized(corpora: Sequence[Corpus], encoder: Encoder, most_rows: int | None = None) -> datasets.Dataset:
    """A row for each document. Its `sizes` are its length, and the place of the first token that is predicted."""

    def rows() -> Iterator[dict[str, Any]]:
        contents = itertools.chain.from_iterable(corpus.contents() for corpus in corpora)
        return map(_row, encoder.documents(itertools.islice(contents, most_rows)))

    keys = [corpus.cache_key() for corpus in corpora]
    key = Hasher.hash([_code_digest(), keys, encoder.tokenizer, encoder.replies_only, most_rows])
    try:
        return datasets.Dataset.from_generator(rows, _FEATURES, fingerprint=key)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def in_memory(documents: Iterable[Document]) -> datasets.Dataset:
    """As `tokenized` gives them."""
    if not (rows := list(map(_row, documents))):
        raise ValueError("The first file has no row to hold out. Set data.eval.")
    return datasets.Dataset.from_list(rows, _FEATURES)


def _row(document: Document) -> dict[str, Any]:
    ids, labels = document
    scored = [0] if labels is None else (labels[1:] != IGNORED_LABEL).nonzero()[0]
    return {"input_ids": ids, "labels": labels, "sizes": [len(ids), 1 + int(scored[0]) if len(scored) else -1]}


@functools.cache
def _code_digest() -> str:
    """Another release may read the same file differently."""
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    ).hexdigest()
