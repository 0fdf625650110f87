"""No held-out row is trained on, by the model or by its tokenizer, and a loss on training data says so."""

import itertools
import json

import pytest
from transformers import TrainingArguments

from hf_mhc.app.recipe import DataSource, Recipe
from hf_mhc.app.training.data import RecipeData
from tests.support import data, models

ROWS = [f"row {number}" for number in range(40)]
# No two have a letter in common, so a tokenizer has merges for a row only if it has seen that row.
WORDS = [letter * 8 for letter in "abcdefghijklmnopqrst"]

either_way = pytest.mark.parametrize("streaming", [False, True], ids=["read", "streamed"])


def texts(found, part, count=200):
    ids = [row["input_ids"] for row in itertools.islice(part, count)]
    return set(found.tokenizer.batch_decode(ids, skip_special_tokens=True))


def opened(model, reserved=(), **section):
    section = json.loads(json.dumps(section, default=str))
    recipe = Recipe(model=model, data=section, training={"output_dir": "unused", "max_steps": 1})
    return RecipeData(
        recipe, TrainingArguments(use_cpu=True), reserved=[DataSource(source=str(each)) for each in reserved]
    )


@either_way
@pytest.mark.parametrize("form", ["texts", "tokens", "beyond max_eval_rows"])
def test_rows_of_data_eval_are_dropped_and_counted(form, streaming, plain_folder, tmp_path):
    tokenizer, rows = models.tokenizer(), [*ROWS, ROWS[0]]
    if form == "tokens":
        rows = [{"input_ids": [*tokenizer.encode(row), tokenizer.eos_token_id]} for row in rows]
    train, held_out = data.write(tmp_path / "a.jsonl", rows), data.write(tmp_path / "b.jsonl", [*ROWS[:4], "other"])
    most = 2 if form == "beyond max_eval_rows" else None
    found = data.of_recipe(plain_folder, train=train, eval=held_out, streaming=streaming, max_eval_rows=most)
    assert texts(found, found.train) == set(ROWS[4:]) and found.train.counts["dropped"] == 5
    assert len(found.held_out) == (most or 5) and not found.evaluates_on_training_data


@either_way
def test_reserved_rows_are_neither_trained_on_nor_reported(streaming, plain_folder, tmp_path):
    train, validation = data.write(tmp_path / "a.jsonl", ROWS), data.write(tmp_path / "b.jsonl", ROWS[:25])
    found = opened({"name_or_path": str(plain_folder)}, [validation], train=train, streaming=streaming)
    assert sorted([*texts(found, found.train), *texts(found, found.held_out)]) == ROWS[25:]


@either_way
def test_a_copy_of_the_held_out_file_leaves_nothing_to_train_on(streaming, plain_folder, tmp_path):
    train, held_out = (data.write(tmp_path / name, ROWS) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(ValueError, match="name one file as both"):
        next(iter(data.of_recipe(plain_folder, train=train, eval=held_out, streaming=streaming).train))


@either_way
def test_one_row_over_and_over_gives_a_loss_on_training_data(streaming, plain_folder, tmp_path):
    found = data.of_recipe(plain_folder, train=data.write(tmp_path / "a.jsonl", ["same"] * 5), streaming=streaming)
    assert texts(found, found.train) == texts(found, found.held_out) == {"same"} and found.evaluates_on_training_data


@either_way
def test_the_metrics_count_dropped_rows_and_label_a_loss_on_training_data(streaming, train, tmp_path, caplog):
    rows, part = data.write(tmp_path / "a.jsonl", ROWS), data.write(tmp_path / "b.jsonl", ROWS[:3])
    keys = ["smollm2-135m/full", f"data.train={rows}", f"data.streaming={streaming}", "training.max_steps=1"]
    apart = train(*keys, "model.mhc.enabled=false", f"data.eval={part}")
    assert apart["dropped_rows"] == 3 and "eval_loss_is_on_training_data" not in apart
    assert "3 rows of data.train are dropped" in caplog.text
    both = train(*keys, "model.mhc.enabled=false", f"data.eval={rows}", "data.max_eval_rows=2", "--overwrite")
    assert both["eval_loss_is_on_training_data"] is True and "dropped_rows" not in both


@either_way
@pytest.mark.parametrize("held_out", ["data.eval", "taken from data.train", "reserved"])
def test_a_trained_tokenizer_sees_only_the_training_rows(held_out, streaming, tmp_path):
    train, part = data.write(tmp_path / "a.jsonl", WORDS * 2), data.write(tmp_path / "b.jsonl", WORDS[3:6])
    found = opened(
        {"config": {"model_type": "llama", "vocab_size": 400}},
        [part] if held_out == "reserved" else [],
        train=train,
        eval=part if held_out == "data.eval" else None,
        streaming=streaming,
    )
    learned = {word for word in WORDS if len(found.tokenizer.encode(word)) < len(word)}
    assert learned == texts(found, found.train) and learned.isdisjoint(texts(found, found.held_out))
    assert len(learned) < len(WORDS)
