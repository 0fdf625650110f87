"""Data as a recipe's run gets it."""

import json

import datasets
from transformers import TrainingArguments

from hf_mhc.app.data import corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.sequences import SequenceFormat, Sequences
from hf_mhc.app.recipe import DataSource, Recipe
from hf_mhc.app.training.data import RecipeData
from tests.support import models


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path


def opened(source, template="{text}", replies=False, **settings):
    return corpus.Corpus(DataSource(source=str(source), template=template, **{"split": "train"} | settings), replies)


def texts(*arguments, **settings):
    return [content.text for _, content in opened(*arguments, **settings).contents()]


def sequences(source, tokenizer=None, shape=(4096,), template="{text}", replies=False):
    encoder = Encoder(tokenizer or models.tokenizer(), replies)
    return Sequences(
        corpus.in_memory(encoder.documents(opened(source, template, replies).contents())), SequenceFormat(*shape)
    )


def shown(row, tokenizer=None):
    """All of a sequence, and what is scored."""
    decode = (tokenizer or models.tokenizer()).decode
    return decode(row["input_ids"]), decode(row["labels"][row["labels"] >= 0])


def of_recipe(base, rank=0, processes=1, **data):
    training = {"output_dir": "unused", "max_steps": 1}
    recipe = Recipe(
        model={"name_or_path": str(base)}, data=json.loads(json.dumps(data, default=str)), training=training
    )
    kind = type("Arguments", (TrainingArguments,), {"process_index": rank, "world_size": processes})
    return RecipeData(recipe, kind(use_cpu=True))


def as_the_first_release_had_it(rows, tokenizer, max_length, pack):
    """Training and held-out sequences, by way of `datasets`."""

    def encode(batch):
        ids = [[*each, tokenizer.eos_token_id] for each in tokenizer(batch["text"])["input_ids"]]
        joined = [token for each in ids for token in each]
        ids = [joined[at : at + max_length] for at in range(0, len(joined), max_length)] if pack else ids
        return {"input_ids": [each[:max_length] for each in ids if len(each) > 1]}

    parts = datasets.Dataset.from_dict({"text": rows}).train_test_split(test_size=len(rows) // 10, seed=0).values()
    return [list(part.map(encode, batched=True, remove_columns="text")["input_ids"]) for part in parts]
