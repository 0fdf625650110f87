"""From files or Hub data sets to batches of tokens."""

import glob
import logging
import string
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pandas
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_mhc.training.recipe import DataSection

IGNORED_LABEL = -100

_LOGGER = logging.getLogger(__name__)
_BOM_OR_UTF8 = {"encoding": "utf-8-sig"}
# Cells stay as typed: no "007" to 7, and no "NA" to a missing value.
_TABLE = _BOM_OR_UTF8 | {"na_filter": False, "index_col": False}
_READERS: dict[str, tuple[str, dict[str, Any]]] = {
    ".jsonl": ("json", _BOM_OR_UTF8),
    ".json": ("json", _BOM_OR_UTF8),
    ".csv": ("csv", _TABLE),
    ".tsv": ("csv", _TABLE | {"sep": "\t"}),
    ".parquet": ("parquet", {}),
    ".txt": ("text", _BOM_OR_UTF8),
}
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 500


def load_splits(data: DataSection) -> tuple[datasets.Dataset, datasets.Dataset]:
    """Training and held-out texts. Without `data.eval`, a fixed random part of the training data is held out."""
    train = load_texts(data.train, data.template, data.train_split, data.subset)
    if data.eval is not None:
        held_out = load_texts(data.eval, data.template, data.eval_split, data.subset)
    elif len(train) < 2:
        raise ValueError(f"{data.train} has a single row, so none can be held out. Add rows, or set data.eval.")
    else:
        size = max(1, min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(train))))
        train, held_out = train.train_test_split(test_size=size, seed=0).values()
    return train, first_rows(held_out, data.max_eval_rows)


def first_rows(rows: datasets.Dataset, limit: int | None) -> datasets.Dataset:
    return rows if limit is None else rows.take(min(limit, len(rows)))


def load_texts(source: str, template: str, split: str, subset: str | None = None) -> datasets.Dataset:
    """A data set with one column, `text`: each row of `source` put into `template`. Blank rows are dropped.

    Conversations stay in their column, `messages`, for the tokenizer's chat template.
    """
    fields = _template_fields(template)
    rows = _load_rows(source, split, subset)
    if "messages" in rows.column_names and template in (
        "{messages}",
        None if "text" in rows.column_names else "{text}",
    ):
        return _conversations(rows, source)
    if absent := [field for field in fields if field not in rows.column_names]:
        raise ValueError(
            f"{source} has no column {absent[0]!r}; its columns are {rows.column_names}. "
            'Name them in the template, as in "Question: {question} Answer: {answer}".'
        )

    def render(batch: dict[str, list[Any]], indices: list[int]) -> dict[str, list[str]]:
        texts = []
        for index, *values in zip(indices, *(batch[field] for field in fields), strict=True):
            if all(value is None or not str(value).strip() for value in values):
                continue
            if None in values:
                raise ValueError(
                    f"Row {index + 1} of {source} has no {fields[values.index(None)]!r}. Fix or remove it."
                )
            texts.append(template.format_map(dict(zip(fields, values, strict=True))))
        return {"text": texts}

    features = datasets.Features(text=datasets.Value("string"))
    texts = rows.map(
        render, batched=True, with_indices=True, remove_columns=rows.column_names, features=features, desc="Reading"
    )
    if not len(texts):
        raise ValueError(f"{source} holds no text. Give data with at least one row.")
    return texts


def _conversations(rows: datasets.Dataset, source: str) -> datasets.Dataset:
    def has_turns(messages: Any, index: int) -> bool:
        if messages and not all(isinstance(turn, dict) and turn.get("role") and "content" in turn for turn in messages):
            raise ValueError(
                f"Row {index + 1} of {source} is not a conversation. Write messages as a list, in JSON or Parquet, "
                'such as [{"role": "user", "content": "Hello"}].'
            )
        return bool(messages)

    return rows.select_columns("messages").filter(
        has_turns, input_columns="messages", with_indices=True, desc="Reading"
    )


def tokenize(
    texts: datasets.Dataset, tokenizer: PreTrainedTokenizerBase, max_length: int, pack: bool = False
) -> datasets.Dataset:
    """Each text with an end token, cut to `max_length`; or with `pack`, all of them joined and split into blocks."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    if "messages" in texts.column_names and tokenizer.chat_template is None:
        raise ValueError(
            "The data holds conversations, but the tokenizer has no chat template. Use an instruct model, or its "
            "tokenizer as model.tokenizer."
        )

    def encode(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if "messages" in batch:
            rows = tokenizer.apply_chat_template(batch["messages"], return_dict=True)["input_ids"]
        else:
            rows = tokenizer(batch["text"], verbose=False)["input_ids"]
            rows = [ids if ids[-1:] == end else ids + end for ids in rows]
        if pack:
            joined = list(chain.from_iterable(rows))
            rows = [joined[start : start + max_length] for start in range(0, len(joined), max_length)]
        # A single token predicts nothing.
        rows = [ids for ids in rows if len(ids) > 1]
        return {"input_ids": [ids[:max_length] for ids in rows], "was_cut": [len(ids) > max_length for ids in rows]}

    tokens = texts.map(encode, batched=True, remove_columns=texts.column_names, desc="Tokenising")
    if not len(tokens):
        raise ValueError("No text has two tokens or more, so there is nothing to predict. Give longer texts.")
    if cut := sum(sum(batch["was_cut"]) for batch in tokens.select_columns("was_cut").iter(10_000)):
        _LOGGER.warning("%d of %d texts were cut to max_length, %d tokens.", cut, len(tokens), max_length)
    return tokens.remove_columns("was_cut")


def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """Pad on the right. Padding is masked, so the tokenizer needs no padding token."""
    labels = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, IGNORED_LABEL)
    is_token = labels != IGNORED_LABEL
    return {"input_ids": labels * is_token, "attention_mask": is_token.long(), "labels": labels}


def _template_fields(template: str) -> list[str]:
    remedy = "Write columns as {name}, and double any other brace."
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise ValueError(f"Cannot read the template {template!r}: {error}. {remedy}") from None
    if not fields:
        raise ValueError(f"The template {template!r} uses no column. {remedy}")
    return list(dict.fromkeys(fields))


def _load_rows(source: str, split: str, subset: str | None) -> datasets.Dataset:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix in _READERS:
            raise ValueError(f"There is no file {source!r}. Paths are relative to the current folder.")
        return datasets.load_dataset(source, subset, split=split)
    if suffix not in _READERS:
        raise ValueError(f"Cannot tell the format of {source!r}. Give it one of the endings {', '.join(_READERS)}.")
    builder, settings = _READERS[suffix]
    try:
        if builder == "csv":
            header = pandas.read_csv(path, nrows=0, **settings).columns
            settings = settings | {"features": datasets.Features(dict.fromkeys(header, datasets.Value("string")))}
        return datasets.load_dataset(builder, data_files=glob.escape(str(path.resolve())), split="train", **settings)
    except (datasets.exceptions.DatasetsError, StopIteration, ValueError) as error:
        cause = str(error.__cause__ or error).strip() or "it is empty"
        raise ValueError(
            f"Cannot read {source!r} as {builder}: {cause}. Fix the file, and save it as UTF-8."
        ) from error
