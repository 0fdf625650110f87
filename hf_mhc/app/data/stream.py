"""Training data that is read as it is needed, and can go on from a saved state without reading earlier rows again."""

import collections
import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hf_mhc.app.data import sequences
from hf_mhc.app.data.corpus import HELD_OUT_SHARE, MOST_HELD_OUT, Corpus
from hf_mhc.app.data.encoding import Document, Encoder
from hf_mhc.app.data.formats import Reader
from hf_mhc.app.data.rows import Content
from hf_mhc.app.data.sequences import Row, Shape

_LOGGER = logging.getLogger(__name__)
_OPEN_FILES = 8  # They are read side by side, so that a small buffer mixes them.
_BATCH_ROWS, _BATCH_CHARACTERS = 64, 1 << 16
# With fewer files for each process, their shares could differ much in size, so rows are dealt out instead.
_FILES_A_PROCESS = 16
_HELD_OUT_STEP = round(1 / HELD_OUT_SHARE)


def held_out_rows(corpus: Corpus) -> Iterator[tuple[str, Content]]:
    """Every tenth row from the start of a feed's first file."""
    reader = corpus.reader(0)
    for place, row in itertools.islice(reader, _HELD_OUT_STEP * MOST_HELD_OUT):
        where = f"{place} of {reader.name}"
        if _is_held_out(0, reader) and (content := corpus.template.content(row, where)) is not None:
            yield where, content


def _is_held_out(index: int, reader: Reader) -> bool:
    return index == 0 and reader.count % _HELD_OUT_STEP == 1 and reader.count < _HELD_OUT_STEP * MOST_HELD_OUT


class Feed:
    """One process's endless sequences from a source that has a weight, or from all sources together."""

    def __init__(
        self, corpora: Sequence[Corpus], encoder: Encoder, shape: Shape, holds_out: bool, rank: int, processes: int
    ) -> None:
        self.encoder, self.shape, self.holds_out = encoder, shape, holds_out
        self.name, self.weight = ", ".join(each.source.source for each in corpora), corpora[0].source.weight or 1
        self.files = [(corpus, number) for corpus in corpora for number in range(len(corpus.found.parts))]
        indices = range(len(self.files))
        by_file = len(indices) >= _FILES_A_PROCESS * processes
        self.own_files, self.deal = (indices[rank::processes], (0, 1)) if by_file else (indices, (rank, processes))
        self.waiting: list[int] = []
        self.open: dict[int, Reader] = {}
        self.pending: collections.deque[Document] = collections.deque()
        self.counts = dict.fromkeys(("passes", "rows", "cut", "without_reply", "sequences"), 0)

    def next(self, chance: random.Random) -> Row:
        while True:
            row = sequences.joined(self._block(chance) if self.shape.pack else [self._cut(chance)], self.shape)
            if sequences.is_scored(row):
                self.counts["sequences"] += 1
                return row
            self.counts["without_reply"] += not self.shape.pack and len(row["labels"]) > 1

    def has_more(self, chance: random.Random) -> bool:
        """Whether this pass has another whole sequence."""
        while self._pending_tokens() < (self.shape.max_length if self.shape.pack else 1):
            if not self.open and not self.waiting:
                return False
            self._read(chance)
        return True

    def state(self) -> dict[str, Any]:
        positions = {index: list(map(str, reader.position)) for index, reader in self.open.items()}
        pending = [[each if each is None else torch.tensor(each) for each in document] for document in self.pending]
        return {"waiting": list(self.waiting), "open": positions, "pending": pending, "counts": dict(self.counts)}

    def restore(self, state: dict[str, Any]) -> None:
        self.waiting, self.counts = state["waiting"], state["counts"]
        self.open = {index: self._reader(index, list(map(int, at))) for index, at in state["open"].items()}
        documents = (Document._make(x if x is None else x.numpy() for x in each) for each in state["pending"])
        self.pending = collections.deque(documents)

    def _reader(self, index: int, position: Sequence[int] = (0, 0, 0)) -> Reader:
        corpus, number = self.files[index]
        return corpus.reader(number, position)

    def _cut(self, chance: random.Random) -> Document:
        document = self._document(chance)
        self.counts["cut"] += len(document.ids) > self.shape.max_length
        return _part(document, slice(self.shape.max_length))

    def _block(self, chance: random.Random) -> list[Document]:
        pieces, room = [], self.shape.max_length
        while room:
            document = self._document(chance)
            pieces.append(_part(document, slice(room)))
            if len(document.ids) > room:
                self.pending.appendleft(_part(document, slice(room, None)))
            room -= len(pieces[-1].ids)
        return pieces

    def _document(self, chance: random.Random) -> Document:
        while not self.pending:
            self._read(chance)
        return self.pending.popleft()

    def _pending_tokens(self) -> int:
        return sum(len(document.ids) for document in self.pending)

    def _read(self, chance: random.Random) -> None:
        batch = self._some_rows(chance)
        self.counts["rows"] += len(batch)
        self.pending.extend(self.encoder.encode(batch))

    def _some_rows(self, chance: random.Random) -> list[tuple[str, Content]]:
        if not self.open and not self.waiting:
            self._begin_pass(chance)
        while self.waiting and len(self.open) < _OPEN_FILES:
            index = self.waiting.pop()
            self.open[index] = self._reader(index)
        index = chance.choice(list(self.open))
        reader, (rank, processes), batch, size = self.open[index], self.deal, [], 0
        for place, row in reader:
            if (index + reader.count) % processes != rank or (self.holds_out and _is_held_out(index, reader)):
                continue
            where = f"{place} of {reader.name}"
            if (content := self.files[index][0].template.content(row, where)) is not None:
                batch.append((where, content))
                size += len(content[0])
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                return batch
        del self.open[index]
        return batch

    def _begin_pass(self, chance: random.Random) -> None:
        name, counts = self.name, self.counts
        # A corpus may be shorter than a block, but then each pass adds a token.
        if (
            counts["passes"]
            and not counts["sequences"]
            and (not counts["rows"] or counts["passes"] > self.shape.max_length)
        ):
            raise ValueError(f"{name} leaves this process nothing to train on. Give more rows, or raise max_length.")
        if counts["passes"] == 1:
            _LOGGER.warning("%s has been read to its end. Its rows now come again.", name)
        counts["passes"] += 1
        self.waiting = chance.sample(self.own_files, len(self.own_files))


class Stream(torch.utils.data.IterableDataset[Row]):
    """Sequences from several feeds, drawn by their weights, through a shuffle buffer."""

    def __init__(self, feeds: Sequence[Feed], buffer_size: int, seed: str) -> None:
        self.feeds, self.buffer_size, self.chance = feeds, buffer_size, random.Random(seed)
        self.weights = [feed.weight for feed in feeds]
        self.buffers: list[list[Row]] = [[] for _ in feeds]
        self.length = 0  # What a run will take. To Trainer, that is one epoch.

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Row]:
        while True:
            [index] = self.chance.choices(range(len(self.feeds)), self.weights)
            buffer = self.filled(index)
            yield buffer.pop(self.chance.randrange(len(buffer)))

    def filled(self, index: int) -> list[Row]:
        """The buffer runs empty at the end of each pass, so that no row comes twice before another has come once."""
        feed, buffer = self.feeds[index], self.buffers[index]
        while not buffer or (len(buffer) < self.buffer_size and feed.has_more(self.chance)):
            buffer.append(feed.next(self.chance))
        return buffer

    def mean_length(self) -> float:
        """Of a sequence, by what the buffers hold."""
        means = [
            sum(len(row["input_ids"]) for row in rows) / len(rows) for rows in map(self.filled, range(len(self.feeds)))
        ]
        return sum(weight * mean for weight, mean in zip(self.weights, means, strict=True)) / sum(self.weights)

    def warn(self) -> None:
        rows, cut, without_reply = (
            sum(feed.counts[name] for feed in self.feeds) for name in ("rows", "cut", "without_reply")
        )
        sequences.warn_of_losses(rows, cut, without_reply, self.feeds[0].shape)

    def state(self) -> dict[str, Any]:
        """Only tensors and plain values, which load without running code."""
        buffers = [
            [{name: torch.tensor(value) for name, value in row.items()} for row in rows] for rows in self.buffers
        ]
        return {"chance": self.chance.getstate(), "buffers": buffers, "feeds": [feed.state() for feed in self.feeds]}

    def restore(self, state: dict[str, Any]) -> None:
        self.chance.setstate(state["chance"])
        self.buffers = [
            [{name: value.numpy() for name, value in row.items()} for row in rows] for rows in state["buffers"]
        ]
        for feed, own in zip(self.feeds, state["feeds"], strict=True):
            feed.restore(own)


def _part(document: Document, part: slice) -> Document:
    return Document(document.ids[part], None if document.labels is None else document.labels[part])
