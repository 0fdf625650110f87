import os

import datasets
import pandas
import pytest

from hf_mhc.app.training import data
from hf_mhc.app.training.evaluation import mean_loss
from tests.support import models, training

TABLE = pandas.DataFrame({"q": ['Say "007", {twice}', "Café?"], "a": ["007", "NA"]})
EXPECTED = ['Say "007", {twice} -> 007', "Café? -> NA"]
WRITERS = {
    "jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "json": lambda path: TABLE.to_json(path, orient="records"),
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "parquet": TABLE.to_parquet,
}


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_gives_the_same_texts(ending, tmp_path):
    path = tmp_path / f"my data [1].{ending}"
    WRITERS[ending](path)
    assert list(data.load_texts(str(path), "{q} -> {a}", "train")["text"]) == EXPECTED


def test_a_data_set_by_name_and_split(tmp_path):
    WRITERS["jsonl"](tmp_path / "test.jsonl")
    TABLE[:1].to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    assert list(data.load_texts(str(tmp_path), "{q} -> {a}", "test")["text"]) == EXPECTED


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
    assert list(data.load_texts(str(path), "{q} -> {a}", "train")["text"]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"text": "2020-01-01"}\n{"text": "2021-01-01"}', ["2020-01-01", "2021-01-01"]),
        ("a.jsonl", '{"text": 1}\n{"text": 2.5}\n{"text": "007"}', ["1", "2.5", "007"]),
        ("a.csv", 'text\r\n"two\r\nlines"\r\n,\r\nlast,\r\n', ["two\nlines", "last"]),
        ("a.csv", "id, text\n1, spaced", ["spaced"]),
        pytest.param("a.csv", "text\n" + "x" * 200_000, ["x" * 200_000], id="long cell"),
        ("a.TXT", '\ufeff{a} "b"\r\n\r\n c\r\n', ['{a} "b"', " c"]),
    ],
)
def test_values_stay_as_typed(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert list(data.load_texts(str(tmp_path / name), "{text}", "train")["text"]) == expected


def test_an_edited_file_is_read_again_even_with_its_old_date(tmp_path):
    for text in ("one", "two"):
        (tmp_path / "a.txt").write_text(text)
        os.utime(tmp_path / "a.txt", (0, 0))
        assert list(data.load_texts(str(tmp_path / "a.txt"), "{text}", "train")["text"]) == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"other": "x"}\n', "no column 'text'"),
        ("a.jsonl", b'{"text": "x"}\n\n{"text": \n', "Line 3 is not JSON"),
        ("a.jsonl", b'{"text": "x"}\n[1]', "Line 2 is not a row"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a character"),
        ("a.json", b'[\n{"text": "x"},\n]', "is not JSON"),
        ("a.csv", b"My data\nid,text\n1,x\n", "no title above"),
        ("a.csv", b"My data,\nid,text\n1,x\n", "no title above"),
        ("a.csv", b"text\nWind, then rain\n", "Line 2 has 2 cells"),
        ("a.csv", b"text,id\nx,1\ny\n", "Line 3 has 1 cells"),
        ("a.csv", b"text,text\nx,y\n", "Two columns"),
        ("a.tsv", b'text\n"Hi," she said\n', "Line 2 has broken quoting"),
        ("a.csv", "text\nCafé".encode("cp1252"), "not in UTF-8"),
        ("a.txt", "Café".encode("utf-16"), "not in UTF-8"),
        ("a.parquet", b"PAR1", "Cannot read"),
        *((f"a.{ending}", b"\n \n", "holds no text") for ending in ("txt", "csv", "json", "jsonl")),
        ("a.docx", b"x", "Cannot tell the format"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as error:
        data.load_texts(str(tmp_path / name), "{text}", "train")
    assert name in str(error.value)


def test_cutting_is_reported_and_packing_loses_nothing(caplog):
    texts = datasets.Dataset.from_dict({"text": ["abcdefgh", "ab"]})
    assert list(map(len, data.tokenize(texts, models.tokenizer(), 4)["input_ids"])) == [4, 3]
    assert "1 of 2 texts were cut" in caplog.text
    assert list(map(len, data.tokenize(texts, models.tokenizer(), 5, pack=True)["input_ids"])) == [5, 5, 2]


def test_held_out_loss_does_not_depend_on_the_batch_size():
    model = models.moved()
    assert mean_loss(model, training.rows(), 5) == pytest.approx(mean_loss(model, training.rows(), 1), rel=1e-5)


def test_conversations_go_through_the_chat_template(tmp_path):
    chat = [{"role": "user", "content": "Hi {x}"}, {"role": "assistant", "content": "Ho"}]
    path, tokenizer = tmp_path / "chats.jsonl", models.tokenizer()
    pandas.DataFrame({"messages": [chat, []], "id": [1, 2]}).to_json(path, orient="records", lines=True)
    texts = data.load_texts(str(path), "{text}", "train")
    [row] = data.tokenize(texts, tokenizer, 64)
    assert tokenizer.decode(row["input_ids"]) == "user: Hi {x}<end>assistant: Ho<end>"
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        data.tokenize(texts, tokenizer, 64)
    pandas.DataFrame({"messages": ["Hi"]}).to_csv(tmp_path / "chats.csv")
    with pytest.raises(ValueError, match=r"Line 2 of .* is not a conversation"):
        data.load_texts(str(tmp_path / "chats.csv"), "{text}", "train")
