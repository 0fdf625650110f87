"""A source with its files, and its tokenized documents in the cache of `datasets`."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import datasets
from datasets.fingerprint import Hasher

from hf_mhc.app.data import files, formats
from hf_mhc.app.data.encoding import IGNORED_LABEL, Document, Encoder
from hf_mhc.app.data.rows import Content, Template
from hf_mhc.app.recipe import DataSource

# Without `data.eval`, one distinct row in `HELD_OUT_STEP` is held out, up to `MOST_HELD_OUT` rows.
HELD_OUT_STEP, MOST_HELD_OUT = 10, 500

_IDS = datasets.List(datasets.Value("int32"))
# A document's "facts" are its length, the index of its first scored token (or -1), `may_split`, and its tokens' hash.
_FEATURES = datasets.Features({"input_ids": _IDS, "labels": _IDS, "facts": datasets.List(datasets.Value("int64"), 4)})
# This package's code is part of the cache key, because another release may read the same file differently.
_CODE_HASH = Hasher.hash([path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))])


@contextlib.contextmanager
def _explain_cache_errors() -> Iterator[None]:
    """Re-raise a disk error with the cache's location and a remedy, and unwrap any other error from `datasets`."""
    try:
        yield
    except (OSError, datasets.exceptions.DatasetGenerationError) as raised:
        error = raised if isinstance(raised, OSError) else raised.__cause__ or raised
        if not getattr(error, "errno", None) or isinstance(error, ConnectionError):
            raise error from None
        remedy = "Make room, or set HF_DATASETS_CACHE to another folder (HF_HOME moves the downloads too)."
        raise OSError(f"Cannot write the cache {datasets.config.HF_DATASETS_CACHE}: {error}. {remedy}") from error


def identity(source: DataSource, streaming: bool = False) -> str:
    """Return `files.identity`, with cache errors explained."""
    with _explain_cache_errors() if files.is_on_hub(source) else contextlib.nullcontext():
        return files.identity(source, streaming)


class Corpus:
    """A source, with its files and its template."""

    def __init__(
        self, source: DataSource, replies_only: bool = False, streaming: bool = False, held_out: Sequence[Path] = ()
    ) -> None:
        self.source = source
        self.template = Template(source.template, replies_only)
        with _explain_cache_errors() if files.is_on_hub(source) else contextlib.nullcontext():
            self.files = files.find(source, streaming, held_out)
        self.local_parts = [] if files.is_on_hub(source) else self.files.parts
        files.report(source, self.files)

    def reader(self, part: formats.Part, position: Sequence[int] = ()) -> formats.Reader:
        return formats.Reader(part, self.template.headers, self.source.documents, position)

    def contents(self, parts: Sequence[formats.Part] = ()) -> Iterator[tuple[str, Content]]:
        """Yield the location and the content of each row that is not blank, from `parts` or from all files."""
        is_empty = True
        for where, row in itertools.chain.from_iterable(map(self.reader, parts or self.files.parts)):
            if content := self.template.content(row, where):
                is_empty = False
                yield where, content
        if is_empty and not parts:
            raise ValueError(f"{self.source.source} holds no text. Give data with at least one row.")

    def cache_key(self) -> list[object]:
        # Local files are identified by their contents. The URL of a file on the Hub already holds its commit.
        identities = [(files.digest(part), Path(part).suffixes[-2:]) for part in self.local_parts] or self.files.parts
        return [self.source.template, self.source.documents, identities]


def contents(corpora: Iterable[Corpus], most_rows: int | None = None) -> Iterator[tuple[str, Content]]:
    """Return the rows of all corpora in order, as `Corpus.contents` gives them."""
    return itertools.islice(itertools.chain.from_iterable(corpus.contents() for corpus in corpora), most_rows)


def tokenized(corpora: Sequence[Corpus], encoder: Encoder, most_rows: int | None = None) -> datasets.Dataset:
    """Tokenize the corpora into a data set with a row for each document."""

    def rows() -> Iterator[dict[str, object]]:
        return map(_row, encoder.documents(contents(corpora, most_rows)))

    key = Hasher.hash([_CODE_HASH, *map(Corpus.cache_key, corpora), encoder.tokenizer, encoder.replies_only, most_rows])
    with _explain_cache_errors():
        return datasets.Dataset.from_generator(rows, _FEATURES, fingerprint=key, writer_batch_size=100)


def in_memory(documents: Iterable[Document]) -> datasets.Dataset:
    """Return the documents in the form that `tokenized` gives, without the cache."""
    return datasets.Dataset.from_list(list(map(_row, documents)), _FEATURES)


def hash_of(content: bytes | memoryview) -> int:
    """Return a 64-bit hash that is the same in every process and release."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _row(document: Document) -> dict[str, object]:
    ids, labels, may_split = document
    scored = [0] if labels is None else (labels[1:] != IGNORED_LABEL).nonzero()[0]
    facts = [len(ids), 1 + int(scored[0]) if len(scored) else -1, int(may_split), hash_of(ids.data)]
    return {"input_ids": ids, "labels": labels, "facts": facts}
