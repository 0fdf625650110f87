"""A stream's batches, for any number of processes.

A run has one lane, a stream with a place of its own, for each process that it began with. A step takes as many
sequences from each. Later processes divide that step between them, and so train on the very same sequences.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import TrainingArguments

from hf_mhc.app.cluster import hosts, layout
from hf_mhc.app.data.sequences import Row
from hf_mhc.app.data.stream import Stream


class ShardedStream(torch.utils.data.IterableDataset[Row]):
    """`open_lane` takes a lane's number and how many there are."""

    def __init__(self, open_lane: Callable[[int, int], Stream], args: TrainingArguments, earlier: Path | None) -> None:
        stored = next(earlier.glob("stream-1-of-*.pt"), None) if earlier else None
        self.count = int(stored.stem.rpartition("-")[2]) if stored else layout.data_size(args)
        self.args, size = args, layout.sequences_a_step(args)
        self.from_each, share = size // self.count, size // layout.data_size(args)
        self.own = range(layout.data_rank(args) * share, (layout.data_rank(args) + 1) * share)
        self.streams = {lane: open_lane(lane, self.count) for lane in sorted({at // self.from_each for at in self.own})}

    def __len__(self) -> int:
        """To Trainer, the whole run is one epoch."""
        return int(self.args.max_steps) * len(self.own)

    def __iter__(self) -> Iterator[Row]:
        skipped = self.own.start % self.from_each
        while True:
            rows = [row for stream in self.streams.values() for row in itertools.islice(stream, self.from_each)]
            yield from rows[skipped : skipped + len(self.own)]

    def save(self, checkpoint: Path) -> None:
        """Every process calls this, and the main one writes."""
        is_first = self.args.process_index % layout.sharing_a_batch(self.args) == 0
        begun_here = [lane for lane in self.streams if is_first and lane * self.from_each in self.own]
        for states in hosts.to_main({lane: self.streams[lane].state() for lane in begun_here}):
            for lane, state in states.items():
                torch.save(state, self._file(checkpoint, lane))

    def dropped_rows(self) -> int:
        """Count the rows that the lanes have dropped. Every process calls this, and the main one gets the sum."""
        parts = hosts.to_main({lane: stream.losses["dropped"] for lane, stream in self.streams.items()})
        return sum({lane: count for part in parts for lane, count in part.items()}.values())

    def restore(self, checkpoint: Path, has_other_data: bool) -> None:
        for lane, stream in self.streams.items():
            if not (path := self._file(checkpoint, lane)).is_file():
                raise ValueError(
                    f"{str(checkpoint)!r} has no {path.name}, so its place in the data is unknown. Resume it as it "
                    "began, or give it as model.name_or_path of a new run."
                )
            stream.restore(torch.load(path, weights_only=True), has_other_data)

    def _file(self, checkpoint: Path, lane: int) -> Path:
        return checkpoint / f"stream-{lane + 1}-of-{self.count}.pt"
