"""From documents to what the model gets: sequences that are cut or packed, and batches of them."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_mhc.app.data.encoding import IGNORED_LABEL, Document

# Lists or arrays: `input_ids`, `labels` and, where attention stays inside each document, `position_ids`.
Row = dict[str, Any]

_LOGGER = logging.getLogger(__name__)
# Documents are packed in groups of this many, and each group ends with a shorter block.
_GROUP = 1000


class Shape(NamedTuple):
    max_length: int
    pack: bool = False
    isolate_documents: bool = False


class Sequences(torch.utils.data.Dataset[Row]):
    """The documents that `order` names, each cut to `max_length`, or packed into blocks. Tokens stay on disk."""

    def __init__(self, documents: datasets.Dataset, shape: Shape, order: np.ndarray | None = None) -> None:
        self.documents, self.shape = documents, shape
        self.order = np.arange(len(documents)) if order is None else order
        sizes = [chunk.flatten().to_numpy() for chunk in documents.data.column("sizes").chunks]
        lengths, first_scored = np.concatenate(sizes).reshape(-1, 2)[self.order].T
        # Documents lie end to end, and a sequence is a range of that line.
        self.edges = edges = np.concatenate([[0], np.cumsum(lengths)])
        if shape.pack:
            bounds = [*edges[:-1:_GROUP], edges[-1]]
            ranges = [(np.arange(*group, shape.max_length), group[1]) for group in itertools.pairwise(bounds)]
            starts = np.concatenate([each for each, _ in ranges])
            stops = np.concatenate([np.minimum(each + shape.max_length, end) for each, end in ranges])
        else:
            starts, stops = edges[:-1], np.minimum(edges[1:], edges[:-1] + shape.max_length)
        self.ranges = np.stack([starts, stops], 1)
        is_unscored = (first_scored < 0) | (first_scored >= (np.inf if shape.pack else shape.max_length))
        self.cut_rows = 0 if shape.pack else int((lengths > shape.max_length).sum())
        self.rows_without_reply = int(is_unscored.sum())
        # A single token predicts nothing, and neither does a sequence that is all prompt.
        is_kept = stops - starts > 1
        if not shape.pack:
            is_kept &= ~is_unscored
        elif documents.data.column("labels").null_count < len(documents):
            is_kept &= [is_scored(self[index]) for index in range(len(self))]
        self.ranges = self.ranges[is_kept]
        if not len(self) and self.rows_without_reply:
            raise ValueError("No row has a reply within max_length, so there is nothing to score. Raise max_length.")
        if not len(self):
            raise ValueError("No text has two tokens or more, so there is nothing to predict. Give longer texts.")

    @property
    def tokens(self) -> int:
        return int(np.diff(self.ranges).sum())

    def __len__(self) -> int:
        return len(self.ranges)

    def __getitem__(self, index: int) -> Row:
        (start, stop), pieces = self.ranges[index], []
        for at in range(np.searchsorted(self.edges, start, "right") - 1, np.searchsorted(self.edges, stop)):
            row = self.documents.data.fast_slice(self.order[at], 1)
            part = slice(max(start - self.edges[at], 0), stop - self.edges[at])
            ids, labels = (row[name][0].values for name in ("input_ids", "labels"))
            pieces.append(Document(ids.to_numpy()[part], None if labels is None else labels.to_numpy()[part]))
        return joined(pieces, self.shape)

    def warn(self) -> None:
        warn_of_losses(len(self.order), self.cut_rows, self.rows_without_reply, self.shape)


def warn_of_losses(rows: int, cut: int, without_reply: int, shape: Shape) -> None:
    if cut:
        _LOGGER.warning("%d of %d texts were cut to max_length, %d tokens.", cut, rows, shape.max_length)
    if without_reply:
        _LOGGER.warning("%d of %d rows are left out: their reply is cut off entirely, or missing.", without_reply, rows)


def joined(pieces: Sequence[Document], shape: Shape) -> Row:
    ids = np.concatenate([piece.ids for piece in pieces])
    labels = np.concatenate([piece.ids if piece.labels is None else piece.labels for piece in pieces])
    if not shape.isolate_documents:
        return {"input_ids": ids, "labels": labels}
    positions = np.concatenate([np.arange(len(piece.ids), dtype=np.int32) for piece in pieces])
    # Nothing that a document's first token may see predicts it.
    return {"input_ids": ids, "labels": np.where(positions == 0, IGNORED_LABEL, labels), "position_ids": positions}


def is_scored(row: Row) -> bool:
    return bool((row["labels"][1:] != IGNORED_LABEL).any())


def collate(rows: list[Row]) -> dict[str, Tensor]:
    """Pad on the right. Padding is masked, so the tokenizer needs no padding token."""

    def padded(name: str, value: int) -> Tensor:
        columns = [torch.tensor(row.get(name, row["input_ids"]), dtype=torch.long) for row in rows]
        return pad_sequence(columns, True, value)

    ids = padded("input_ids", -1)
    batch = {
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
        "labels": padded("labels", IGNORED_LABEL),
    }
    return batch | ({"position_ids": padded("position_ids", 0)} if "position_ids" in rows[0] else {})


def model_inputs(batch: dict[str, Tensor]) -> dict[str, Any]:
    """Transformers takes positions that begin again for separate documents, if there is no mask and no cache."""
    if "position_ids" not in batch:
        return batch
    return {name: value for name, value in batch.items() if name != "attention_mask"} | {"use_cache": False}


@torch.no_grad()
def refuse_leaks(model: Any) -> None:
    """Recurrent layers, and some families' masks, carry one packed document into the next."""
    was_training, ids = model.training, torch.tensor([[1, 2, 3, 4, 5, 6], [7, 8, 9, 4, 5, 6]], device=model.device)
    positions = (torch.arange(6, device=model.device) % 3).expand_as(ids)
    first, second = model.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits.float()
    model.train(was_training)
    if (first - second)[3:].abs().max() > 1e-4 * (first - second)[:3].abs().max():
        raise ValueError("This model cannot keep attention inside each packed document. Turn isolate_documents off.")
