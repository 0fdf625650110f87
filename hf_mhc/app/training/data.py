"""From rows of data to batches of tokens."""

import json
import logging
import string
from collections.abc import Iterator
from itertools import chain
from typing import Any

import datasets
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_mhc.app.recipe import DataSection
from hf_mhc.app.training import sources

IGNORED_LABEL = -100

_LOGGER = logging.getLogger(__name__)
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

    Conversations go, as JSON, into the column `messages`, for the tokenizer's chat template.
    """
    fields, rows = _template_fields(template), sources.open_rows(source, split, subset)
    _, first = next(rows(), ("", {}))
    is_chat = "messages" in first and (template == "{messages}" or (template == "{text}" and "text" not in first))
    column = "messages" if is_chat else "text"

    def render() -> Iterator[dict[str, str]]:
        is_empty = True
        for place, row in rows():
            where = f"{place} of {source}"
            if text := _conversation(row, where) if is_chat else _text(row, template, fields, where):
                is_empty = False
                yield {column: text}
        if is_empty:
            raise ValueError(f"{source} holds no text. Give data with at least one row.")

    try:
        return datasets.Dataset.from_generator(render, datasets.Features({column: datasets.Value("string")}))
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, UnicodeError):
            raise ValueError(f"{source} holds half of a character: {error.__cause__}. Remove it.") from None
        raise error.__cause__ or error from None


def _text(row: dict[str, Any], template: str, fields: list[str], where: str) -> str | None:
    if absent := [field for field in fields if field not in row]:
        raise ValueError(
            f"{where} has no column {absent[0]!r}; its columns are {list(row)}. Name them in the template, as in "
            f'"Question: {{question}} Answer: {{answer}}". {sources.HEADER_RULE}'
        )
    values = [row[field] for field in fields]
    if all(value is None or not str(value).strip() for value in values):
        return None
    if None in values:
        raise ValueError(f"{where} has no {fields[values.index(None)]!r}. Fix or remove it.")
    return template.format_map(row)


def _conversation(row: dict[str, Any], where: str) -> str | None:
    turns = row.get("messages", [None])
    if turns and not all(isinstance(turn, dict) and turn.get("role") and "content" in turn for turn in turns):
        raise ValueError(
            f"{where} is not a conversation. Write messages as a list, in JSON or Parquet, "
            'such as [{"role": "user", "content": "Hello"}].'
        )
    return json.dumps(turns, default=str) if turns else None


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
            rows = tokenizer.apply_chat_template(list(map(json.loads, batch["messages"])), return_dict=True)[
                "input_ids"
            ]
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
