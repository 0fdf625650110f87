"""Split, truncate or pack documents into sequences, and collate those into batches."""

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

# A sequence: `input_ids`, `labels` and, if attention stays inside each document, `position_ids`, as lists or arrays.
Row = dict[str, Any]

_LOGGER = logging.getLogger(__name__)
# Documents are packed in groups of this many. TRL's packing is not used: it would write a second, reordered copy.
_GROUP = 1000


class SequenceFormat(NamedTuple):
    max_length: int
    pack: bool = False
    isolate_documents: bool = False


def facts_of(documents: datasets.Dataset) -> np.ndarray:
    """Return a row for each document: its length, first scored index, `may_split` and hash."""
    return np.concatenate([each.flatten().to_numpy() for each in documents.data.column("facts").chunks]).reshape(-1, 4)


class Sequences(torch.utils.data.Dataset[Row]):
    """The documents at the indices in `order`, as sequences of at most `max_length`. The tokens stay on disk."""

    def __init__(
        self, documents: datasets.Dataset, sequence_format: SequenceFormat, order: np.ndarray | None = None
    ) -> None:
        self.documents, self.format = documents, sequence_format
        self.order = np.arange(len(documents)) if order is None else order
        max_length, pack, _ = sequence_format
        lengths, first_scored, may_split, _ = facts_of(documents)[self.order].T
        is_unscored = (first_scored < 0) | (first_scored >= (np.inf if pack else max_length))
        kept = np.where(pack | (may_split > 0), lengths, np.minimum(lengths, max_length))
        self.counts = {
            "rows": len(kept),
            "dropped": 0,
            "without_reply": int(is_unscored.sum()),
            "cut": int((kept < lengths).sum()),
            "cut_tokens": int((lengths - kept).sum()),
        }
        # With all documents laid end to end, `offsets` says where each begins, and `ranges` holds each sequence's start
        # and stop. A span (one document, or a group of them when packing) is divided into sequences of `max_length`.
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        if pack:
            span_starts = self.offsets[:-1:_GROUP]
            span_stops = np.append(span_starts[1:], self.offsets[-1])
        else:
            span_starts = self.offsets[:-1]
            span_stops = span_starts + np.where(is_unscored, 0, kept)
        per_span = (span_stops - span_starts + max_length - 1) // max_length
        index_in_span = np.arange(per_span.sum()) - np.repeat(np.cumsum(per_span) - per_span, per_span)
        starts = np.repeat(span_starts, per_span) + max_length * index_in_span
        stops = np.minimum(starts + max_length, np.repeat(span_stops, per_span))
        # A single token predicts nothing, and neither does a packed sequence that is all prompt.
        self.ranges = np.stack([starts, stops], 1)[stops - starts > 1]
        if pack and documents.data.column("labels").null_count < len(documents):
            self.ranges = self.ranges[[is_scored(self[index]) for index in range(len(self))]]
        if not len(self) and self.counts["without_reply"]:
            raise ValueError("No row has a reply within max_length, so there is nothing to score. Raise max_length.")
        if not len(self):
            raise ValueError("No text has two tokens or more, so there is nothing to predict. Give longer texts.")

    @property
    def tokens(self) -> int:
        return int(np.diff(self.ranges).sum())

    def __len__(self) -> int:
        return len(self.ranges)

    def __getitem__(self, index: int) -> Row:
        start, stop = self.ranges[index]
        pieces = []
        for at in range(np.searchsorted(self.offsets, start, "right") - 1, np.searchsorted(self.offsets, stop)):
            row = self.documents.data.fast_slice(self.order[at], 1)
            part = slice(max(start - self.offsets[at], 0), stop - self.offsets[at])
            ids, labels = (row[name][0].values for name in ("input_ids", "labels"))
            pieces.append(Document(ids.to_numpy()[part], None if labels is None else labels.to_numpy()[part]))
        return concatenate(pieces, self.format)

    def warn(self) -> None:
        warn_of_omissions(self.counts)


def warn_of_omissions(counts: Mapping[str, int]) -> None:
    """Warn of the rows and tokens that are dropped, truncated or left without a reply."""
    if counts["dropped"]:
        _LOGGER.warning("%(dropped)d rows of data.train are dropped, because they are held out too.", counts)
    if counts["cut"]:
        _LOGGER.warning("%(cut)d of %(rows)d rows were cut to max_length, and lost %(cut_tokens)d tokens.", counts)
    if counts["without_reply"]:
        _LOGGER.warning("%(without_reply)d of %(rows)d rows are left out: their reply is cut off, or missing.", counts)


def concatenate(pieces: Sequence[Document], sequence_format: SequenceFormat) -> Row:
    """Join pieces of documents into one sequence. To isolate them, the positions restart at each piece."""
    ids = np.concatenate([piece.ids for piece in pieces])
    labels = np.concatenate([piece.ids if piece.labels is None else piece.labels for piece in pieces])
    if not sequence_format.isolate_documents:
        return {"input_ids": ids, "labels": labels}
    positions = np.concatenate([np.arange(len(piece.ids), dtype=np.int32) for piece in pieces])
    # A document's first token is not scored, because the position before it belongs to another document.
    return {"input_ids": ids, "labels": np.where(positions == 0, IGNORED_LABEL, labels), "position_ids": positions}


def is_scored(row: Row) -> bool:
    return bool((row["labels"][1:] != IGNORED_LABEL).any())


def collate(rows: list[Row], length: int = 0) -> dict[str, Tensor]:
    """Pad on the right, to at least `length`. Padding is masked, so the tokenizer needs no padding token."""

    def padded(name: str, value: int) -> Tensor:
        columns = [torch.tensor(row.get(name, row["input_ids"]), dtype=torch.long) for row in rows]
        # An extra row of `length` sets the least width, and is dropped again.
        return pad_sequence([*columns, torch.empty(length, dtype=torch.long)], True, value)[:-1]

    ids = padded("input_ids", -1)
    labels = padded("labels", IGNORED_LABEL)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}
    if "position_ids" in rows[0]:
        batch["position_ids"] = padded("position_ids", 0)
    return batch


def model_inputs(batch: dict[str, Tensor]) -> dict[str, Any]:
    """Return the model's inputs. Transformers isolates documents by `position_ids` only without a mask or a cache."""
    if "position_ids" not in batch:
        return batch
    return {name: value for name, value in batch.items() if name != "attention_mask"} | {"use_cache": False}


@torch.no_grad()
def refuse_leaks(model: PreTrainedModel) -> None:
    """Raise if one packed document affects the next, as it does through recurrent layers and some families' masks."""
    was_training = model.training
    # Each row packs two documents of three tokens, and the rows differ only in the first.
    ids = torch.tensor([[1, 2, 3, 4, 5, 6], [7, 8, 9, 4, 5, 6]], device=model.device)
    positions = (torch.arange(6, device=model.device) % 3).expand_as(ids)
    first, second = model.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits.float()
    model.train(was_training)
    if (first - second)[3:].abs().max() > 1e-4 * (first - second)[:3].abs().max():
        raise ValueError("This model cannot keep attention inside each packed document. Turn isolate_documents off.")
