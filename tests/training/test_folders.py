"""A folder gives each row once, and none that is held out."""

import itertools

import datasets
import pytest

from tests.support import data


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name if name.endswith(".txt") else f'{{"text": "{name}"}}')
    return root


def rows_of(sequences, count=None):
    return {data.shown(row)[0].removesuffix("<end>") for row in itertools.islice(sequences, count)}


@pytest.mark.parametrize(
    ("read", "passed_over"),
    [
        (["moby-dick.txt", "night-train.txt", "the-turing-test.txt"], []),
        (["test-pilot.txt", "train-dreams.txt"], []),
        (["log-train.txt"], ["log-test.txt"]),
        (["corpus.jsonl"], ["test.jsonl"]),
        (["more.jsonl", "train-00-of-01-af3.jsonl"], ["my_test.jsonl"]),
        (["sft_train.jsonl"], ["gsm_test.jsonl"]),
        (["train/the-turing-test.txt"], ["valid/night-train.txt"]),
        (["rows.jsonl"], ["out/checkpoint-2/trainer_state.json", "out/checkpoint-2/tokenizer.json"]),
    ],
)
def test_which_names_are_splits(read, passed_over, tmp_path):
    assert data.texts(folder_of(tmp_path, *read, *passed_over)) == read


@pytest.mark.parametrize("pattern", ["", "*", "*/*.txt"])
def test_links_lead_to_no_row_twice(pattern, tmp_path):
    root = folder_of(tmp_path, "data/v2/a.txt", "elsewhere/b.txt", "beside.txt") / "data"
    links = {"latest": "v2", "v2/up": "..", "v2/top": "../..", "v2/copy.txt": "a.txt", "more": "../elsewhere"}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert sorted(data.texts(root / pattern)) == ["data/v2/a.txt", "elsewhere/b.txt"]


def test_a_saved_data_set_gives_its_own_shards_of_one_split(tmp_path):
    def save(shards, **splits):
        tables = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()}
        datasets.DatasetDict(tables).save_to_disk(tmp_path, num_shards=dict.fromkeys(splits, shards))

    save(2, train=["old", "older"])
    save(1, train=["new"], holdout=["unseen"])
    assert data.texts(tmp_path) == data.texts(tmp_path / "train") == ["new"]
    assert data.texts(tmp_path, split="holdout") == ["unseen"]
    with pytest.raises(ValueError, match="named for holdout, train"):
        data.texts(tmp_path, split="test")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_held_out_file_and_its_copy_are_not_trained_on(streaming, plain_folder, tmp_path):
    root = folder_of(tmp_path / "data", "a.txt", "sub/b.txt")
    (root / "c.txt").write_text("sub/b.txt")
    for train in (root, root / "**/*.txt", [root / "a.txt", root / "sub/b.txt"]):
        found = data.of_recipe(plain_folder, train=train, eval=root / "sub", streaming=streaming)
        assert rows_of(found.train, 9) == {"a.txt"}
    with pytest.raises(ValueError, match="All of it is held out"):
        data.of_recipe(plain_folder, train=root, eval=root, streaming=streaming)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_copies_of_a_row_are_held_out_with_it(streaming, plain_folder, tmp_path, caplog):
    rows = [f"row {number}" for number in range(21)]
    found = data.of_recipe(plain_folder, train=data.write(tmp_path / "a.jsonl", rows * 12), streaming=streaming)
    assert sorted([*rows_of(found.held_out), *rows_of(found.train, 300)]) == sorted(rows)
    assert "too low" not in caplog.text
    data.of_recipe(plain_folder, train=tmp_path / "a.jsonl", eval=tmp_path / "a.jsonl", streaming=streaming)
    assert "too low" in caplog.text
