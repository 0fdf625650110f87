import datasets
import pandas
import pytest

from hf_mhc.training import data
from hf_mhc.training.evaluation import mean_loss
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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"other": "x"}\n', "no column 'text'"),
        ("a.jsonl", '{"text": "x"}\n{"text": \n', "Cannot read"),
        ("a.txt", "\n \n", "holds no text"),
        ("a.docx", "x", "Cannot tell the format"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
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
    with pytest.raises(ValueError, match=r"Row 1 of .* is not a conversation"):
        data.load_texts(str(tmp_path / "chats.csv"), "{text}", "train")
