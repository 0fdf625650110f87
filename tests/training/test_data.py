import itertools
import json
import math
import os
import random

import datasets
import fsspec
import pandas
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, processors
from transformers import PreTrainedTokenizerFast

from hf_mhc.app.data import encoding, formats
from hf_mhc.app.data.rows import Text
from hf_mhc.app.data.sequences import collate, model_inputs, refuse_leaks, warn_of_omissions
from hf_mhc.app.training.evaluation import mean_loss
from tests.support import data, families, models, processes, training

TABLE = pandas.DataFrame({"q": ['Say "007", {twice}', "Café?"], "a": ["007", "NA"]})
EXPECTED = ['Say "007", {twice} -> 007', "Café? -> NA"]
WRITERS = {
    "jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "json": lambda path: TABLE.to_json(path, orient="records"),
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "parquet": TABLE.to_parquet,
    "arrow": TABLE.to_feather,
}


@pytest.mark.parametrize("packing", ["", ".gz", ".zst", ".bz2", ".xz"])
@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_gives_the_same_texts_packed_or_not(ending, packing, tmp_path):
    WRITERS[ending](tmp_path / "plain")
    with fsspec.open(str(tmp_path / f"packed{packing}"), "wb", compression="infer") as file:
        file.write((tmp_path / "plain").read_bytes())
    path = (tmp_path / f"packed{packing}").rename(tmp_path / f"my data [1].{ending}{packing.upper()}")
    assert data.texts(path, "{q} -> {a}") == EXPECTED
    if packing:
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(ValueError, match=r"Cannot read.*my data"):
            data.texts(path, "{q} -> {a}")


def test_every_route_gives_the_same_tokens_and_says_what_it_read(plain_folder, tmp_path, capsys):
    rows = [f"{number:04}" for number in range(30)]
    first = data.write(tmp_path / "all/a.ndjson", rows[:10])
    (tmp_path / "all/b").mkdir()
    (second := tmp_path / "all/b/part.csv").write_text("\n".join(["Text", *rows[10:20]]))
    (third := tmp_path / "all/c.txt").write_text("\n".join(rows[20:]))
    for name in ("README.txt", "cover.png", "._c.txt"):
        (tmp_path / "all" / name).write_text("Not this.")

    def tokens(source):
        found = data.of_recipe(plain_folder, train=source, pack=True, max_length=8).train
        return [found[index]["input_ids"].tolist() for index in range(len(found))]

    expected = tokens(data.write(tmp_path / "one.jsonl", rows))
    assert tokens([first, second, third]) == tokens(tmp_path / "all/*") == expected
    capsys.readouterr()
    assert tokens(tmp_path / "all") == expected
    read, passed = capsys.readouterr().err.split("Passing over")
    assert (
        all(str(path) in read for path in (first, second, third)) and "README.txt" in passed and "cover.png" in passed
    )


def test_a_folders_splits_and_subsets(tmp_path):
    for name in ("en/train-0.jsonl", "en/more.jsonl", "en/test.jsonl", "de/train.jsonl"):
        data.write(tmp_path / name, [name])
    assert data.texts(tmp_path / "en") == ["en/more.jsonl", "en/train-0.jsonl"]
    with pytest.raises(ValueError, match="are named for train"):
        data.texts(tmp_path / "de", split="test")
    configs = [{"config_name": name, "data_files": f"{name}/train*"} for name in ("en", "de")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert data.texts(tmp_path, subset="de") == ["de/train.jsonl"]
    datasets.Dataset.from_dict({"text": ["007"]}).save_to_disk(tmp_path / "saved")
    assert data.texts(tmp_path / "saved") == ["007"]


@pytest.mark.parametrize(
    ("documents", "expected"),
    [("lines", ["a", "b", "c"]), ("paragraphs", ["a\nb", "c"]), ("files", ["a\nb\n \n\nc"])],
)
def test_the_documents_of_a_text(documents, expected, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\r\na\r\nb\r\n \r\n\r\nc\r\n")
    assert data.texts(tmp_path / "a.txt", documents=documents) == expected


@pytest.mark.parametrize("pack", [False, True])
def test_the_split_and_the_blocks_are_those_that_datasets_makes(pack, plain_folder, tmp_path):
    rows = [str(number**3) for number in range(2500)]
    found = data.of_recipe(plain_folder, train=data.write(tmp_path / "a.jsonl", rows), max_length=12, pack=pack)
    actual = [
        [part[index]["input_ids"].tolist() for index in range(len(part))] for part in (found.train, found.held_out)
    ]
    assert actual == data.as_the_first_release_had_it(rows, models.tokenizer(), 12, pack)


def test_a_data_set_by_name_and_split(tmp_path):
    WRITERS["jsonl"](tmp_path / "test.jsonl")
    TABLE[:1].to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    assert data.texts(tmp_path, "{q} -> {a}", split="test") == EXPECTED


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n\n"])
@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("JSONL", TABLE.to_json(orient="records", lines=True)),
        ("Json", TABLE.to_json(orient="records", lines=True)),
        ("json", TABLE.to_json(orient="records", indent=2)),
        *(("CSV", TABLE.to_csv(index=False, sep=sep, quoting=quoting)) for sep in ",;\t" for quoting in (0, 1)),
        ("TSV", TABLE.to_csv(sep="\t")),
    ],
)
def test_files_as_people_save_them(ending, text, line_end, mark, tmp_path):
    path = tmp_path / f"My data (2) [new]*.{ending}"
    path.write_bytes((mark + f"\n{text}\n".replace("\n", line_end)).encode())
    assert data.texts(path, "{q} -> {a}") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"text": "2020-01-01"}\n{"text": "2021-01-01"}', ["2020-01-01", "2021-01-01"]),
        ("a.jsonl", '{"text": 1}\n{"text": 2.5}\n{"text": "007"}', ["1", "2.5", "007"]),
        ("a.csv", 'text\r\n"two\r\nlines"\r\n,\r\nlast,\r\n', ["two\nlines", "last"]),
        ("a.jsonl", '{"text": 1.50}\n{"text": true}\n{"text": ["é", null]}', ["1.50", "true", '["é", null]']),
        ("a.jsonl", '{" Text": "x"}\n\ufeff{"text": "y"}', ["x", "y"]),
        ("a.csv", "id, text\n1, spaced", ["spaced"]),
        ("a.jsonl", '[\n{"text": "x"},\n{"text": "y"}\n]', ["x", "y"]),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\tsix 6" long', ["two\nlines", 'six 6" long']),
        ("a.json", '{\n"version": 1,\n"data": [{"text": "x"}, {"text": "y"}]\n}', ["x", "y"]),
        ("a.json", '{\n"text": "x",\n"tags": [{"text": "y"}]\n}', ["x"]),
        *(
            ("a.csv", f"{title}\n\nId; TEXT \n1;x, y", ["x, y"])
            for title in ("My data", "Ships, 2024;", "Text", "sep=;")
        ),
        pytest.param("a.csv", "text\n" + "x" * 200_000, ["x" * 200_000], id="long cell"),
        ("a.TXT", '\ufeff{a} "b"\r\n\r\n c\r\n', ['{a} "b"', " c"]),
    ],
)
def test_values_stay_as_typed(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert data.texts(tmp_path / name, "{text}") == expected


def test_an_edited_file_is_read_again_even_with_its_old_date(plain_folder, tmp_path):
    for text in ("one", "two"):
        (path := tmp_path / "a.txt").write_text(text)
        os.utime(path, (0, 0))
        assert data.shown(data.of_recipe(plain_folder, train=path, eval=path).train[0])[0] == f"{text}<end>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"other": "x"}\n', "no column 'text'"),
        ("a.jsonl", b'{"text": "x"}\n\n{"text": \n', "Line 3 is not JSON"),
        ("a.jsonl", b'{"text": "x"}\n[1]', "Line 2 is not a row"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "holds a lone surrogate"),
        ("a.json", b'[\n{"text": "x"},\n]', "is not JSON"),
        ("a.csv", b"id,body\n1,x\n", "no column 'text'"),
        ("a.csv", b"Text,TEXT\nx,y\n", "either could be"),
        ("a.jsonl", b'{"input_ids": [1, 999]}', "the token 999"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "one for each token"),
        ("a.csv", b"text\nWind, then rain\n", "Line 2 has 2 cells"),
        ("a.csv", b"text,id\nx,1\ny\n", "Line 3 has 1 cells"),
        ("a.csv", b"text,text\nx,y\n", "Two columns"),
        ("a.tsv", b'text\n"Hi," she said\n', "Line 2 has broken quoting"),
        ("a.csv", "text\nCafé".encode("cp1252"), "not in UTF-8"),
        ("a.txt", "Café".encode("utf-16"), "not in UTF-8"),
        ("a.txt", b"Fog\n" + "Tide".encode("utf-16-le"), "Line 2 holds NUL bytes"),
        ("a.tsv", b'text\tid\nok\t1\n"Fog\t2\nSix inches, 6"\t3\n', "Line 3 has broken quoting.*up to line 4"),
        ("a.csv", b'text\nok\n"Fog\nTide\n', "Line 3 has broken quoting"),
        ("a.json", TABLE.rename(columns={"q": "text"}).to_json().encode(), "holds columns"),
        ("a.json", b'{"name": "log", "text": ["x", "y"]}', "holds columns"),
        ("a.json", b'{"train": [{"text": "x"}], "test": [{"text": "y"}]}', "several tables"),
        *(
            pytest.param("a.jsonl", b'"x"\n{"a": %b}' % (b"[" * n + b"]" * n), "Line 2 is nested", id=f"{n} deep")
            for n in (101, 100_000)
        ),
        ("a.parquet", b"PAR1", "Cannot read"),
        *((f"a.{ending}", b"\n \n", "holds no text") for ending in ("txt", "csv", "json", "jsonl")),
        ("a.docx", b"x", "format is unknown"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as error:
        data.sequences(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_long_text_goes_on_and_only_a_prompt_with_its_completion_is_cut(streaming, plain_folder, tmp_path, caplog):
    rows = ["abcdefghijklmnopqrstuvwxyz", "ab", {"prompt": "x", "completion": "y" * 30}, {"input_ids": [9] * 22}]
    settings = {"eval": data.write(tmp_path / "b.jsonl", ["ok"]), "max_length": 20, "streaming": streaming}
    found = data.of_recipe(plain_folder, train=data.write(tmp_path / "a.jsonl", rows), **settings).train
    texts = sorted(data.shown(row)[0] for row in itertools.islice(found, 6))
    nine = models.tokenizer().decode([9])
    assert texts == sorted([rows[0][:20], "uvwxyz<end>", "ab<end>", "user: x<end>assistant: y", nine * 20, nine * 2])
    warn_of_omissions(found.counts)
    assert "1 of 4 rows were cut to max_length, and lost 30 tokens" in caplog.text


def test_packing_loses_nothing(tmp_path):
    path = data.write(tmp_path / "a.jsonl", ["abcdefgh", "ab"])
    assert [data.shown(row)[0] for row in data.sequences(path, shape=(5, True))] == ["abcde", "fgh<end>a", "b<end>"]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_a_text_that_is_read_in_pieces_gets_the_tokens_of_the_whole(style, monkeypatch):
    text = (processes.ROOT / "recipes/data/harbour-log-train.txt").read_text()
    text += "".join(random.Random(0).choices("港口船霧ee", k=3000))
    core = ByteLevelBPETokenizer(add_prefix_space=True) if style == "bytes" else SentencePieceBPETokenizer()
    core.train_from_iterator([text], 500, special_tokens=["<s>", "</s>"], show_progress=False)
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, bos_token="<s>", eos_token="</s>")
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(encoding, "_PIECE", 301)
    monkeypatch.setattr(encoding, "_CONTEXT", 64)
    [document] = encoding.Encoder(tokenizer).documents([("Line 1", Text(text))])
    assert document.ids.tolist() == tokenizer.encode(text)


@pytest.mark.parametrize(("name", "documents"), [("a.txt", "lines"), ("a.txt", "files"), ("a.csv", "lines")])
def test_a_row_over_the_limit_is_refused_with_its_line(name, documents, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MOST_CHARACTERS", 100)
    (tmp_path / name).write_text("text\n" + "x" * 90 + "\n" + "x" * (90 if documents == "files" else 200))
    with pytest.raises(ValueError, match=f"{name}': Line 3 makes a row of over"):
        data.texts(tmp_path / name, documents=documents)


def test_a_cache_that_cannot_be_written_is_named(plain_folder, tmp_path, monkeypatch):
    path = data.write(tmp_path / "a.jsonl", ["ab", "cd"])
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", path / "cache")
    with pytest.raises(OSError, match=r"a\.jsonl/cache.*set HF_DATASETS_CACHE"):
        data.of_recipe(plain_folder, train=path)


def test_token_ids_are_used_as_they_are(tmp_path):
    rows = [
        {"input_ids": [5, 6, 7], "text": "x"},
        {"input_ids": [0, 8, 9], "attention_mask": [0, 1, 1], "labels": [-100, -100, 9]},
    ]
    batch = collate(list(data.sequences(data.write(tmp_path / "a.jsonl", rows))))
    assert batch["input_ids"].tolist() == [[5, 6, 7], [8, 9, 0]]
    assert batch["labels"].tolist() == [[5, 6, 7], [-100, 9, -100]]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_isolated_documents_have_the_loss_and_the_gradients_of_unpacked_ones(family, tmp_path):
    path, model = data.write(tmp_path / "a.jsonl", ["abc", "defgh", "ijklmnop", "qr", "s"]), models.moved(family)

    def gradient(*shape):
        loss = model(**model_inputs(collate(list(data.sequences(path, shape=shape))))).loss
        return torch.cat(
            [loss[None], *map(torch.flatten, torch.autograd.grad(loss, model.model.layers[0].parameters()))]
        )

    refuse_leaks(model)
    torch.testing.assert_close(gradient(19, True, True), gradient(19))
    assert abs(gradient(19, True)[0] - gradient(19)[0]) > 1e-3


def test_a_model_that_cannot_isolate_documents_is_refused():
    with pytest.raises(ValueError, match="isolate_documents"):
        refuse_leaks(families.plain("mamba"))


def test_perplexity_and_bits_per_byte(cli, plain_folder, tmp_path):
    found = json.loads(
        cli("evaluate", plain_folder, "--data", data.write(tmp_path / "a.jsonl", ["Café", "ab"]), "--json")
    )
    # A token is a byte. Of the 7, the two first are not predicted, and two end tokens are.
    assert found["bits_per_byte"] == pytest.approx(found["eval_loss"] * 7 / 5 / math.log(2))
    assert found["perplexity"] == pytest.approx(math.exp(found["eval_loss"]))


def test_held_out_loss_does_not_depend_on_the_batch_size():
    model = models.moved()
    assert mean_loss(model, training.rows(), 5) == pytest.approx(mean_loss(model, training.rows(), 1), rel=1e-5)
