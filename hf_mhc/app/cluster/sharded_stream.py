"""Shard a streaming dataset so that a run sees the same sequences, whatever number of ranks it is resumed with.

A run has one shard, with a position of its own, for each data-parallel rank that it began with. A step takes equally
many sequences from each shard. The current ranks divide those between them, so a rank may read several shards, or
share one with other ranks.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import TrainingArguments

from hf_mhc.app.cluster import hosts, layout
from hf_mhc.app.data.sequences import Row
from hf_mhc.app.data.streaming import StreamingDataset


class ShardedStream(torch.utils.data.IterableDataset[Row]):
    """This rank's part of each step. `open_shard` takes a shard's index and the number of shards."""

    def __init__(
        self, open_shard: Callable[[int, int], StreamingDataset], args: TrainingArguments, resume_from: Path | None
    ) -> None:
        self.args = args
        stored = next(resume_from.glob("stream-1-of-*.pt"), None) if resume_from else None
        self.count = int(stored.stem.rpartition("-")[2]) if stored else layout.data_size(args)
        self.per_shard = layout.global_batch_size(args) // self.count
        per_rank = layout.global_batch_size(args) // layout.data_size(args)
        # The indices, among the sequences of a step, of those that this rank trains on.
        self.indices = range(layout.data_rank(args) * per_rank, (layout.data_rank(args) + 1) * per_rank)
        needed = sorted({index // self.per_shard for index in self.indices})
        self.shards = {shard: open_shard(shard, self.count) for shard in needed}

    def __len__(self) -> int:
        """Return this rank's number of sequences in the whole run, which Trainer then treats as one epoch."""
        return int(self.args.max_steps) * len(self.indices)

    def __iter__(self) -> Iterator[Row]:
        skipped = self.indices.start % self.per_shard
        while True:
            rows = [row for dataset in self.shards.values() for row in itertools.islice(dataset, self.per_shard)]
            yield from rows[skipped : skipped + len(self.indices)]

    def save(self, checkpoint: Path) -> None:
        """Write each shard's state into the checkpoint. Every process calls this, and the main one writes."""
        # Of the ranks that read a shard, the one that trains on its first sequence sends its state.
        is_first = self.args.process_index % layout.ranks_per_batch(self.args) == 0
        to_send = [shard for shard in self.shards if is_first and shard * self.per_shard in self.indices]
        for states in hosts.to_main({shard: self.shards[shard].state() for shard in to_send}):
            for shard, state in states.items():
                torch.save(state, self._file(checkpoint, shard))

    def dropped_rows(self) -> int:
        """Count the rows that the shards have dropped. Every process calls this, and the main one gets the sum."""
        parts = hosts.to_main({shard: dataset.counts["dropped"] for shard, dataset in self.shards.items()})
        return sum({shard: count for part in parts for shard, count in part.items()}.values())

    def restore(self, checkpoint: Path, has_other_data: bool) -> None:
        """Restore the position of each of this rank's shards from the checkpoint."""
        for shard, dataset in self.shards.items():
            if not (path := self._file(checkpoint, shard)).is_file():
                raise ValueError(
                    f"{str(checkpoint)!r} has no {path.name}, so its position in the streamed data is unknown. Resume "
                    "it with its original data settings, or give it as model.name_or_path of a new run."
                )
            dataset.restore(torch.load(path, weights_only=True), has_other_data)

    def _file(self, checkpoint: Path, shard: int) -> Path:
        return checkpoint / f"stream-{shard + 1}-of-{self.count}.pt"
