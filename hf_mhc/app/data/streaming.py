"""A streaming dataset that resumes from a saved state without reading earlier rows again.

The `IterableDataset` of `datasets` drops its shuffle buffer at a resume, and reads each open file from its beginning.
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

ALL_HELD_OUT_REMEDY = "Give other rows to train on, or name one file as both data.train and data.eval."

_LOGGER = logging.getLogger(__name__)
_OPEN_FILES = 8  # This many files are read side by side, so that even a small shuffle buffer mixes them.
_BATCH_ROWS, _BATCH_CHARACTERS = 64, 1 << 16
# With fewer files than this for each shard, the shards could differ much in size, so rows are divided instead.
_FILES_PER_SHARD = 16


def first_rows(corpus: Corpus) -> Iterator[tuple[int | None, tuple[str, Content] | None]]:
    """Yield the candidates for held-out rows as (hash, (location, content)), or as (None, None) for a blank row."""
    for where, row in itertools.islice(corpus.reader(corpus.files.parts[0]), HELD_OUT_STEP * MOST_HELD_OUT):
        content = corpus.template.content(row, where)
        # Checkpoints store this hash, and it covers the names of the content's class and fields.
        yield (hash_of(ascii(content).encode()), (where, content)) if content else (None, None)


class SourceReader:
    """An endless supply of sequences from one shard of a weighted source, or of all unweighted sources together."""

    def __init__(
        self, corpora: Sequence[Corpus], encoder: Encoder, sequence_format: SequenceFormat, shard: int, shards: int
    ) -> None:
        self.encoder, self.format = encoder, sequence_format
        self.name = ", ".join(corpus.source.source for corpus in corpora)
        self.weight = corpora[0].source.weight or 1
        self.files = [(corpus, part) for corpus in corpora for part in corpus.files.parts]
        # A shard is either every nth file with all of its rows, or every nth row of all files.
        self.file_indices = range(len(self.files))
        self.row_offset, self.row_stride = shard, shards
        if len(self.files) >= _FILES_PER_SHARD * shards:
            self.file_indices = self.file_indices[shard::shards]
            self.row_offset, self.row_stride = 0, 1
        # Rows with these hashes of their tokens are skipped.
        self.eval_hashes: Container[int] = ()  # They occur in a held-out source too, and are counted as dropped.
        self.held_out_hashes: Container[int] = ()  # They were held out of this source itself.
        self.unopened: list[int] = []  # The indices of the files that this pass has yet to open.
        self.readers: dict[int, Reader] = {}
        self.progress: dict[int, tuple[int, int]] = {}  # For each file, the number of rows read and their checksum.
        self.pending: collections.deque[Document] = collections.deque()
        self.counts: collections.Counter[str] = collections.Counter()

    def next(self, rng: random.Random) -> Row:
        """Return the next sequence that has a scored token, beginning another pass over the files if need be."""
        while not sequences.is_scored(row := sequences.concatenate(list(self._pieces(rng)), self.format)):
            if not self.format.pack and len(row["labels"]) > 1:
                self.counts["without_reply"] += 1
        self.counts["sequences"] += 1
        return row

    def has_more(self, rng: random.Random) -> bool:
        """Return whether this pass has another whole sequence, reading ahead to find out."""
        while sum(len(document.ids) for document in self.pending) < (self.format.max_length if self.format.pack else 1):
            if not self.readers and not self.unopened:
                return False
            self._read_more(rng)
        return True

    def state(self) -> dict[str, Any]:
        """Return the position to resume from. Its keys are stored in checkpoints, so they cannot change."""
        pending = [[field if field is None else torch.tensor(field) for field in document] for document in self.pending]
        return {
            "waiting": list(self.unopened),
            "open": {index: list(map(str, reader.position)) for index, reader in self.readers.items()},
            "read": dict(self.progress),
            "files": len(self.files),
            "pending": pending,
            "counts": dict(self.counts),
        }

    def restore(self, state: dict[str, Any], has_changed: bool) -> None:
        """Resume from `state`. If the data `has_changed`, first verify that the rows read so far are still the same."""
        self.unopened = state["waiting"]
        self.progress = state["read"]
        self.counts = collections.Counter(state["counts"])
        if has_changed and (state["files"] != len(self.files) or not all(map(self._is_unchanged, self.progress))):
            raise ValueError(
                f"{self.name} has other files now, or has changed in rows that the run has read, so the run's position "
                "in it is lost. Undo that, or give the checkpoint as model.name_or_path of a new run."
            )
        for index, position in state["open"].items():
            if has_changed:  # The stored byte offset may be stale, so the rows are skipped one by one.
                self.readers[index] = self._reader(index)
                for _ in itertools.islice(self.readers[index], int(position[0])):
                    pass
            else:
                self.readers[index] = self._reader(index, list(map(int, position)))
        for ids, labels, may_split in state["pending"]:
            self.pending.append(Document(ids.numpy(), None if labels is None else labels.numpy(), bool(may_split)))

    def _is_unchanged(self, index: int) -> bool:
        count, checksum = self.progress[index]
        return _checksum((row for _, row in itertools.islice(self._reader(index), count)), 0) == checksum

    def _reader(self, index: int, position: Sequence[int] = ()) -> Reader:
        corpus, part = self.files[index]
        return corpus.reader(part, position)

    def _pieces(self, rng: random.Random) -> Iterator[Document]:
        """Yield the pieces of documents that make up the next sequence. Without packing, there is just one."""
        room = self.format.max_length
        while room:
            while not self.pending:
                self._read_more(rng)
            document = self.pending.popleft()
            yield document.part(0, room)
            excess = len(document.ids) - room
            if excess > 0 and (self.format.pack or document.may_split):
                self.pending.appendleft(document.part(room))
            elif excess > 0:
                self.counts.update(cut=1, cut_tokens=excess)
            room = max(-excess, 0) if self.format.pack else 0

    def _read_more(self, rng: random.Random) -> None:
        """Tokenize some more rows, and queue those that are not held out."""
        for document in self.encoder.documents(self._batch_of_rows(rng)):
            row_hash = hash_of(document.ids.data)
            if row_hash in self.eval_hashes:
                if self.counts["passes"] == 1:
                    self.counts["dropped"] += 1
            elif row_hash not in self.held_out_hashes:
                self.pending.append(document)
                self.counts["rows"] += 1

    def _batch_of_rows(self, rng: random.Random) -> Iterator[tuple[str, Content]]:
        """Yield this shard's next few rows from one of the open files, chosen at random."""
        if not self.readers and not self.unopened:
            self._begin_pass(rng)
        while self.unopened and len(self.readers) < _OPEN_FILES:
            index = self.unopened.pop()
            self.readers[index] = self._reader(index)
        index = rng.choice(list(self.readers))
        reader = self.readers[index]
        corpus, _ = self.files[index]
        rows = size = 0
        for where, row in reader:
            count, checksum = self.progress.get(index, (0, 0))
            if reader.count == count + 1:  # Only the first pass extends the checksum.
                self.progress[index] = reader.count, _checksum([row], checksum)
            is_in_shard = (index + reader.count) % self.row_stride == self.row_offset
            if is_in_shard and (content := corpus.template.content(row, where)):
                yield where, content
                rows += 1
                size += len(content[0])
            if rows == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                return
        del self.readers[index]

    def _begin_pass(self, rng: random.Random) -> None:
        """Shuffle the files for another pass. Raise if the passes so far show that no sequence will ever come."""
        counts = self.counts
        # A corpus may be shorter than a packed sequence, but each pass adds a token, so `max_length` passes suffice.
        if not counts["sequences"] and counts["passes"] > (self.format.max_length if counts["rows"] else 0):
            remedy = ALL_HELD_OUT_REMEDY if counts["dropped"] else "Give more rows, or raise max_length."
            raise ValueError(f"{self.name} leaves this process nothing to train on. {remedy}")
        if counts["passes"] == 1:
            _LOGGER.warning("%s has been read to its end. Its rows will now be repeated.", self.name)
        counts["passes"] += 1
        self.unopened = rng.sample(self.file_indices, len(self.file_indices))


class StreamingDataset(torch.utils.data.IterableDataset[Row]):
    """Sequences from several sources, drawn by their weights, each through a shuffle buffer."""

    def __init__(self, sources: Sequence[SourceReader], buffer_size: int, seed: str) -> None:
        self.sources, self.buffer_size = sources, buffer_size
        self.rng = random.Random(seed)
        self.weights = [source.weight for source in sources]
        self.buffers: list[list[Row]] = [[] for _ in sources]

    def __iter__(self) -> Iterator[Row]:
        while True:
            [index] = self.rng.choices(range(len(self.sources)), self.weights)
            buffer = self._filled_buffer(index)
            yield buffer.pop(self.rng.randrange(len(buffer)))

    def _filled_buffer(self, index: int) -> list[Row]:
        """Top up and return a source's buffer. It drains at the end of each pass, so that passes do not mix."""
        source, buffer = self.sources[index], self.buffers[index]
        while not buffer or (len(buffer) < self.buffer_size and source.has_more(self.rng)):
            buffer.append(source.next(self.rng))
        return buffer

    def mean_length(self) -> float:
        """Estimate the mean length of a sequence from what the buffers hold."""
        lengths = ([len(row["input_ids"]) for row in self._filled_buffer(index)] for index in range(len(self.sources)))
        return statistics.fmean(list(map(statistics.fmean, lengths)), self.weights)

    @property
    def counts(self) -> collections.Counter[str]:
        """Return the counts of what has been read, truncated and left out so far."""
        return sum((source.counts for source in self.sources), collections.Counter())

    def state(self) -> dict[str, Any]:
        """Return the state to resume from, in tensors and plain values that load with `weights_only`."""
        buffers = [[{name: torch.tensor(row[name]) for name in row} for row in rows] for rows in self.buffers]
        return {"chance": self.rng.getstate(), "buffers": buffers, "feeds": [source.state() for source in self.sources]}

    def restore(self, state: dict[str, Any], has_changed: bool = False) -> None:
        state = migrations.stream_state(state)
        self.rng.setstate(state["chance"])
        self.buffers = [[{name: row[name].numpy() for name in row} for row in rows] for rows in state["buffers"]]
        for source, source_state in zip(self.sources, state["feeds"], strict=True):
            source.restore(source_state, has_changed)


def _checksum(rows: Iterable[object], checksum: int) -> int:
    for row in rows:
        checksum = zlib.crc32(ascii(row).encode(), checksum)
    return checksum
