"""Training data that is read as it is needed, and can go on from a saved state without reading earlier rows again.

The streams of `datasets` drop their shuffle buffer at a resume, and read each open shard again from its start.
"""

import collections
import itertools
import logging
import random
import statistics
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from hf_mhc import migrations
from hf_mhc.app.data import sequences
from hf_mhc.app.data.corpus import HELD_OUT_STEP, MOST_HELD_OUT, Corpus, hash_of
from hf_mhc.app.data.encoding import Document, Encoder
from hf_mhc.app.data.formats import Reader
from hf_mhc.app.data.rows import Content
from hf_mhc.app.data.sequences import Row, SequenceFormat

OTHER_ROWS_OR_BOTH = "Give other rows to train on, or name one file as both data.train and data.eval."

_LOGGER = logging.getLogger(__name__)
_OPEN_FILES = 8  # They are read side by side, so that a small buffer mixes them.
_BATCH_ROWS, _BATCH_CHARACTERS = 64, 1 << 16
# With fewer files for each process, their shares could differ much in size, so rows are dealt out instead.
_FILES_A_PROCESS = 16


def first_rows(corpus: Corpus) -> Iterator[tuple[int | None, tuple[str, Content] | None]]:
    """Yield the rows that can be held out of a stream, each after the hash of its content. A blank one is None."""
    for where, row in itertools.islice(corpus.reader(corpus.found.parts[0]), HELD_OUT_STEP * MOST_HELD_OUT):
        content = corpus.template.content(row, where)
        yield (hash_of(ascii(content).encode()), (where, content)) if content else (None, None)


class SourceReader:
    """One process's endless sequences from a source that has a weight, or from all sources together."""

    def __init__(
        self, corpora: Sequence[Corpus], encoder: Encoder, shape: SequenceFormat, rank: int, processes: int
    ) -> None:
        self.encoder, self.shape = encoder, shape
        self.name, self.weight = ", ".join(each.source.source for each in corpora), corpora[0].source.weight or 1
        self.files = [(corpus, part) for corpus in corpora for part in corpus.found.parts]
        indices = range(len(self.files))
        by_file = len(indices) >= _FILES_A_PROCESS * processes
        self.own_files, self.deal = (indices[rank::processes], (0, 1)) if by_file else (indices, (rank, processes))
        # The hashes of the tokens of rows to leave out: those of held-out sources, and those taken from this stream.
        self.dropped: Container[int] = ()
        self.taken: Container[int] = ()
        self.waiting: list[int] = []
        self.open: dict[int, Reader] = {}
        self.read: dict[int, tuple[int, int]] = {}  # For each file, how many rows have been read, and their checksum.
        self.pending: collections.deque[Document] = collections.deque()
        self.counts: collections.Counter[str] = collections.Counter()

    def next(self, draws: random.Random) -> Row:
        while not sequences.is_scored(row := sequences.joined(list(self._pieces(draws)), self.shape)):
            self.counts["without_reply"] += not self.shape.pack and len(row["labels"]) > 1
        self.counts["sequences"] += 1
        return row

    def has_more(self, draws: random.Random) -> bool:
        """Whether this pass has another whole sequence."""
        while sum(len(each.ids) for each in self.pending) < (self.shape.max_length if self.shape.pack else 1):
            if not self.open and not self.waiting:
                return False
            self._read_on(draws)
        return True

    def state(self) -> dict[str, Any]:
        positions = {index: list(map(str, reader.position)) for index, reader in self.open.items()}
        pending = [[each if each is None else torch.tensor(each) for each in document] for document in self.pending]
        place = {"waiting": list(self.waiting), "open": positions, "read": dict(self.read), "files": len(self.files)}
        return place | {"pending": pending, "counts": dict(self.counts)}

    def restore(self, state: dict[str, Any], has_changed: bool) -> None:
        """Files that have changed are read again up to their places, and must be the same so far."""
        self.waiting, self.read, self.counts = state["waiting"], state["read"], collections.Counter()
        self.counts.update(state["counts"])
        if has_changed and (state["files"] != len(self.files) or not all(map(self._is_as_it_was, self.read))):
            raise ValueError(
                f"{self.name} has other files now, or has changed in rows that the run has read, so its place in this "
                "stream is lost. Undo that, or give the checkpoint as model.name_or_path of a new run."
            )
        for index, position in state["open"].items():
            self.open[index] = self._reader(index, () if has_changed else list(map(int, position)))
            collections.deque(itertools.islice(self.open[index], int(position[0]) * has_changed), maxlen=0)
        for ids, labels, goes_on in state["pending"]:
            self.pending.append(Document(ids.numpy(), None if labels is None else labels.numpy(), bool(goes_on)))

    def _is_as_it_was(self, index: int) -> bool:
        count, checksum = self.read[index]
        return _checksum((row for _, row in itertools.islice(self._reader(index), count)), 0) == checksum

    def _reader(self, index: int, position: Sequence[int] = ()) -> Reader:
        return self.files[index][0].reader(self.files[index][1], position)

    def _pieces(self, draws: random.Random) -> Iterator[Document]:
        room = self.shape.max_length
        while room:
            while not self.pending:
                self._read_on(draws)
            yield (document := self.pending.popleft()).part(0, room)
            if (rest := len(document.ids) - room) > 0 and (self.shape.pack or document.goes_on):
                self.pending.appendleft(document.part(room))
            elif rest > 0:
                self.counts.update(cut=1, cut_tokens=rest)
            room = max(-rest, 0) * self.shape.pack

    def _read_on(self, draws: random.Random) -> None:
        """Tokenize some more rows, and queue those that are not held out."""
        for document in self.encoder.documents(self._some_rows(draws)):
            row_hash = hash_of(document.ids.data)
            if row_hash in self.dropped:
                if self.counts["passes"] == 1:
                    self.counts["dropped"] += 1
            elif row_hash not in self.taken:
                self.pending.append(document)
                self.counts["rows"] += 1

    def _some_rows(self, draws: random.Random) -> Iterator[tuple[str, Content]]:
        if not self.open and not self.waiting:
            self._begin_pass(draws)
        while self.waiting and len(self.open) < _OPEN_FILES:
            index = self.waiting.pop()
            self.open[index] = self._reader(index)
        index = draws.choice(list(self.open))
        reader, (rank, processes), rows, size = self.open[index], self.deal, 0, 0
        for where, row in reader:
            count, checksum = self.read.get(index, (0, 0))
            if reader.count == count + 1:
                self.read[index] = reader.count, _checksum([row], checksum)
            content = (index + reader.count) % processes == rank and self.files[index][0].template.content(row, where)
            if content:
                yield where, content
                rows, size = rows + 1, size + len(content[0])
            if rows == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                return
        del self.open[index]

    def _begin_pass(self, draws: random.Random) -> None:
        name, counts = self.name, self.counts
        # A corpus may be shorter than a block, but then each pass adds a token.
        if not counts["sequences"] and counts["passes"] > (self.shape.max_length if counts["rows"] else 0):
            remedy = OTHER_ROWS_OR_BOTH if counts["dropped"] else "Give more rows, or raise max_length."
            raise ValueError(f"{name} leaves this process nothing to train on. {remedy}")
        if counts["passes"] == 1:
            _LOGGER.warning("%s has been read to its end. Its rows now come again.", name)
        counts["passes"] += 1
        self.waiting = draws.sample(self.own_files, len(self.own_files))


class Stream(torch.utils.data.IterableDataset[Row]):
    """Sequences from several feeds, drawn by their weights, through a shuffle buffer."""

    def __init__(self, feeds: Sequence[SourceReader], buffer_size: int, seed: str) -> None:
        self.feeds, self.buffer_size, self.draws = feeds, buffer_size, random.Random(seed)
        self.weights = [feed.weight for feed in feeds]
        self.buffers: list[list[Row]] = [[] for _ in feeds]

    def __iter__(self) -> Iterator[Row]:
        while True:
            [index] = self.draws.choices(range(len(self.feeds)), self.weights)
            buffer = self.filled(index)
            yield buffer.pop(self.draws.randrange(len(buffer)))

    def filled(self, index: int) -> list[Row]:
        """The buffer runs empty at the end of each pass, so that no row comes twice before another has come once."""
        feed, buffer = self.feeds[index], self.buffers[index]
        while not buffer or (len(buffer) < self.buffer_size and feed.has_more(self.draws)):
            buffer.append(feed.next(self.draws))
        return buffer

    def mean_length(self) -> float:
        """Estimate the mean length of a sequence from what the buffers hold."""
        lengths = ([len(row["input_ids"]) for row in self.filled(index)] for index in range(len(self.feeds)))
        return statistics.fmean(list(map(statistics.fmean, lengths)), self.weights)

    @property
    def losses(self) -> collections.Counter[str]:
        """The counts of what has been read, cut and left out so far."""
        return sum((feed.counts for feed in self.feeds), collections.Counter())

    def state(self) -> dict[str, Any]:
        """Only tensors and plain values, which load without running code."""
        buffers = [[{name: torch.tensor(row[name]) for name in row} for row in rows] for rows in self.buffers]
        return {"chance": self.draws.getstate(), "buffers": buffers, "feeds": [feed.state() for feed in self.feeds]}

    def restore(self, state: dict[str, Any], has_changed: bool = False) -> None:
        state = migrations.stream_state(state)
        self.draws.setstate(state["chance"])
        self.buffers = [[{name: row[name].numpy() for name in row} for row in rows] for rows in state["buffers"]]
        for feed, own in zip(self.feeds, state["feeds"], strict=True):
            feed.restore(own, has_changed)


def _checksum(rows: Iterable[object], checksum: int) -> int:
    for row in rows:
        checksum = zlib.crc32(ascii(row).encode(), checksum)
    return checksum
