"""From documents to what the model gets: sequences that are cut or packed, and batches of them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from hf_mhc.app.data.encoding import IGNORED_LABEL, Document

# Lists or arrays: `input_ids`, `labels` and, where attention stays inside each document, `position_ids`.
Row = dict[str, Any]

_LOGGER = logging.getLogger(__name__)
# Documents are packed in groups of this many. TRL's packing would write a second copy, in another order.
_GROUP = 1000


class SequenceFormat(NamedTuple):
    max_length: int
    pack: bool = False
    isolate_documents: bool = False


def facts_of(documents: datasets.Dataset) -> np.ndarray:
    return np.concatenate([each.flatten().to_numpy() for each in documents.data.column("facts").chunks]).reshape(-1, 4)


class Sequences(torch.utils.data.Dataset[Row]):
    """The documents that `order` names, in sequences of at most `max_length`. Tokens stay on disk."""

    def __init__(self, documents: datasets.Dataset, shape: SequenceFormat, order: np.ndarray | None = None) -> None:
        self.documents, self.shape, most = documents, shape, shape.max_length
        self.order = np.arange(len(documents)) if order is None else order
        lengths, first_scored, goes_on, _ = facts_of(documents)[self.order].T
        is_unscored = (first_scored < 0) | (first_scored >= (np.inf if shape.pack else most))
        kept = np.where(shape.pack | (goes_on > 0), lengths, np.minimum(lengths, most))
        self.losses = {"rows": len(kept), "dropped": 0, "without_reply": int(is_unscored.sum())}
        self.losses |= {"cut": int((kept < lengths).sum()), "cut_tokens": int((lengths - kept).sum())}
        # Documents lie end to end. A stretch of that line, one document or a group, is divided into sequences.
        self.edges = edges = np.concatenate([[0], np.cumsum(lengths)])
        firsts = edges[: -1 : _GROUP if shape.pack else 1]
        lasts = np.append(firsts[1:], edges[-1]) if shape.pack else firsts + kept * ~is_unscored
        counts = -((firsts - lasts) // most)
        starts = np.repeat(firsts - most * (np.cumsum(counts) - counts), counts) + most * np.arange(counts.sum())
        self.ranges = np.stack([starts, np.minimum(starts + most, np.repeat(lasts, counts))], 1)
        # A single token predicts nothing, and neither does a block that is all prompt.
        self.ranges = self.ranges[np.diff(self.ranges)[:, 0] > 1]
        if shape.pack and documents.data.column("labels").null_count < len(documents):
            self.ranges = self.ranges[[is_scored(self[index]) for index in range(len(self))]]
        if not len(self) and self.losses["without_reply"]:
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
        warn_of_losses(self.losses)


def warn_of_losses(losses: Mapping[str, int]) -> None:
    if losses["dropped"]:
        _LOGGER.warning("%(dropped)d rows of data.train are dropped, because they are held out too.", losses)
    if losses["cut"]:
        _LOGGER.warning("%(cut)d of %(rows)d rows were cut to max_length, and lost %(cut_tokens)d tokens.", losses)
    if losses["without_reply"]:
        _LOGGER.warning("%(without_reply)d of %(rows)d rows are left out: their reply is cut off, or missing.", losses)


def joined(pieces: Sequence[Document], shape: SequenceFormat) -> Row:
    ids = np.concatenate([piece.ids for piece in pieces])
    labels = np.concatenate([piece.ids if piece.labels is None else piece.labels for piece in pieces])
    if not shape.isolate_documents:
        return {"input_ids": ids, "labels": labels}
    positions = np.concatenate([np.arange(len(piece.ids), dtype=np.int32) for piece in pieces])
    # Nothing that a document's first token may see predicts it.
    return {"input_ids": ids, "labels": np.where(positions == 0, IGNORED_LABEL, labels), "position_ids": positions}


def is_scored(row: Row) -> bool:
    return bool((row["labels"][1:] != IGNORED_LABEL).any())


def collate(rows: list[Row], length: int = 0) -> dict[str, Tensor]:
    """Pad on the right, to at least `length`. Padding is masked, so the tokenizer needs no padding token."""

    def padded(name: str, value: int) -> Tensor:
        columns = [torch.tensor(row.get(name, row["input_ids"]), dtype=torch.long) for row in rows]
        return pad_sequence([*columns, torch.empty(length, dtype=torch.long)], True, value)[:-1]

    ids = padded("input_ids", -1)
    labels = padded("labels", IGNORED_LABEL)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}
    return batch | ({"position_ids": padded("position_ids", 0)} if "position_ids" in rows[0] else {})


def model_inputs(batch: dict[str, Tensor]) -> dict[str, Any]:
    """Transformers takes positions that begin again for separate documents, if there is no mask and no cache."""
    if "position_ids" not in batch:
        return batch
    return {name: value for name, value in batch.items() if name != "attention_mask"} | {"use_cache": False}


@torch.no_grad()
def refuse_leaks(model: PreTrainedModel) -> None:
    """Recurrent layers, and some families' masks, carry one packed document into the next."""
    was_training, ids = model.training, torch.tensor([[1, 2, 3, 4, 5, 6], [7, 8, 9, 4, 5, 6]], device=model.device)
    positions = (torch.arange(6, device=model.device) % 3).expand_as(ids)
    first, second = model.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits.float()
    model.train(was_training)
    if (first - second)[3:].abs().max() > 1e-4 * (first - second)[:3].abs().max():
        raise ValueError("This model cannot keep attention inside each packed document. Turn isolate_documents off.")
