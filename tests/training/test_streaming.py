import collections
import io
import itertools

import datasets
import fsspec
import pandas
import pytest
import torch

from hf_mhc.app.data import files, formats
from tests.support import data, hub

ROWS = [f"row {number} é" for number in range(400)]


def decoded(found, count):
    return found.tokenizer.batch_decode(
        [row["input_ids"] for row in itertools.islice(found.train, count)], skip_special_tokens=True
    )


@pytest.mark.parametrize(("count", "processes"), [(1, 1), (3, 2), (40, 2)])
def test_each_row_comes_once_in_one_process_and_none_that_is_held_out(count, processes, plain_folder, tmp_path):
    for index in range(count):
        data.write(tmp_path / f"{index:02}.jsonl", ROWS[index::count])
    seen = []
    for rank in range(processes):
        found = data.of_recipe(plain_folder, rank, processes, train=tmp_path, streaming=True, shuffle_buffer=50)
        rows = decoded(found, 500)
        seen += rows[: len(set(rows))]
    held_out = found.tokenizer.batch_decode([row["input_ids"] for row in found.held_out], skip_special_tokens=True)
    assert held_out == ROWS[::count][::10] and sorted(seen + held_out) == sorted(ROWS)
    assert seen[:20] != sorted(seen[:20], key=ROWS.index)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.json", "a.csv", "a.csv.xz", "a.txt", "a.parquet"]
)
def test_a_restored_stream_goes_on_without_the_earlier_rows(name, plain_folder, tmp_path, monkeypatch):
    table, path = pandas.DataFrame({"text": ROWS}), tmp_path / name
    with fsspec.open(str(path), "wb", compression="infer") as file:
        ending = formats.ending(name)
        if ending == ".parquet":
            table.to_parquet(file, row_group_size=50)
        else:
            text = (
                table.to_json(orient="records", lines=ending == ".jsonl")
                if "json" in ending
                else table.to_csv(index=False, header=ending == ".csv")
            )
            file.write(text.replace("\n", "\r\n").encode("utf-8-sig"))
    settings = {"train": path, "eval": data.write(tmp_path / "b.jsonl", ["ab"]), "streaming": True, "shuffle_buffer": 5}
    first, second = (data.of_recipe(plain_folder, pack=True, max_length=20, **settings) for _ in range(2))
    decoded(first, 70)
    torch.save(first.train.state(), saved := io.BytesIO())
    expected, read, following = decoded(first, 300), [], formats.Reader.__next__
    monkeypatch.setattr(formats.Reader, "__next__", lambda reader: read.append(following(reader)) or read[-1])
    second.train.restore(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert decoded(second, 300) == expected
    place, row = read[0]
    assert row["text"] == ROWS[192] and int(place.split()[1]) == 193 + (ending == ".csv")


def test_sources_are_mixed_by_weight_and_little_is_read_first(plain_folder, tmp_path):
    small = data.write(tmp_path / "a.jsonl", [f"a{number}" for number in range(20)])
    large = data.write(tmp_path / "b.jsonl", [{"body": "bbb"}] * 5000 + [{"broken": 1}])
    sources = [{"source": small, "weight": 3}, {"source": large, "weight": 1, "template": "{body}"}]
    found = data.of_recipe(plain_folder, train=sources, streaming=True, shuffle_buffer=10)
    assert collections.Counter(text[0] for text in decoded(found, 4000))["a"] == pytest.approx(3000, abs=85)


@pytest.mark.parametrize("pack", [False, True])
def test_a_stream_with_nothing_to_score_ends_with_a_message(pack, plain_folder, tmp_path):
    path = data.write(tmp_path / "a.jsonl", [{"input_ids": [3, 4], "labels": [-100, -100]}])
    found = data.of_recipe(
        plain_folder, train=path, eval=data.write(tmp_path / "b.jsonl", ["ab"]), streaming=True, pack=pack, max_length=8
    )
    with pytest.raises(ValueError, match="nothing to train on"):
        decoded(found, 1)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with hub.in_this_process(tmp_path / "downloads") as server:
        # That service, and the count of downloads, are no part of the stand-in.
        settings = {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False, "HF_HUB_OFFLINE": False}
        settings |= {"HF_ENDPOINT": server.url, "HF_DATASETS_CACHE": tmp_path / "cache"}
        settings["HUB_DATASETS_URL"] = server.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server
    fsspec.get_filesystem_class("hf").clear_instance_cache()


def test_the_hub_streams_values_as_typed_through_an_outage_and_counts_by_commit(server, plain_folder):
    tables = {"train-0.csv": b"text\n007\n", "train-1.csv": b"text\n010\n", "test.csv": b"text\n0042\n"}
    server.repos["tester/logs"], failures = tables, [502, 503, 504, 429] * 10
    server.outage = lambda method, path: method == "GET" and path.endswith("1.csv") and failures and failures.pop()
    found = data.of_recipe(plain_folder, train="tester/logs", eval="tester/logs", streaming=True)
    assert sorted(decoded(found, 2)) == ["007", "010"] and found.held_out.tokens == 5 and not failures
    [source] = found.section.sources("train")
    assert files.identity(source) == f"tester/logs@{server.revision('tester/logs')}"
