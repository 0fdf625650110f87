import json
import re
import shutil
from importlib import resources

import datasets
import pandas
import pytest
import trl
from tokenizers import processors

from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.tokenizer import set_chat_template
from hf_mhc.app.recipe import DataSection
from tests.support import data, models

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Hi {x}", "Ho", "Tide?", "Low"], strict=True)
]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "Asks.", "parameters": {"type": "object", "properties": {}}},
    }
]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
WITH_TOOLS = [
    CHAT[2],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "0.4 m"},
    CHAT[3],
]
WHOLE = "user: Hi {x}<end>assistant: Ho<end>user: Tide?<end>assistant: Low<end>"
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in CHAT]
AS_OTHERS_WRITE_IT = [
    {"Role": " Human", "Content": [{"type": "text", "text": "Hi "}, {"type": "text", "text": "{x}"}]},
    {"role": "GPT", "content": [{"type": "output_text", "text": "Ho"}]},
    {"role": "USER", "content": ["Tide?"]},
    {"role": "model", "content": {"type": "text", "text": "Low"}},
]
TURN = "{% for turn in messages %}{{ turn.role }}: CONTENT{% endfor %}"


def with_template(name):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = resources.files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", tokenizer.chat_template))), special_tokens=True
    )
    return tokenizer


@pytest.mark.parametrize(
    ("row", "template", "whole", "scored"),
    [
        ({"messages": CHAT, "text": "Not this."}, "{text}", WHOLE, "Ho<end>Low<end>"),
        ({"messages": json.dumps(CHAT)}, "{messages}", WHOLE, "Ho<end>Low<end>"),
        ({"conversations": SHAREGPT}, "{text}", WHOLE, "Ho<end>Low<end>"),
        ({"messages": AS_OTHERS_WRITE_IT}, "{text}", WHOLE, "Ho<end>Low<end>"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, "{text}", WHOLE, "Low<end>"),
        ({"prompt": json.dumps(CHAT[:3]), "completion": CHAT[3]}, "{text}", WHOLE, "Low<end>"),
        ({"dialogue": CHAT}, "{dialogue}", WHOLE, "Ho<end>Low<end>"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, "{prompt}{completion}", WHOLE, "Low<end>"),
        ({"prompt": "Tide?", "completion": "Low"}, "{text}", "user: Tide?<end>assistant: Low<end>", "Low<end>"),
        ({"q": "Tide?", "a": "Low"}, "Q: {q} A: {a}.", "Q: Tide? A: Low.<end>", "Low.<end>"),
    ],
)
def test_each_layout_and_its_replies(row, template, whole, scored, tmp_path):
    [found] = data.sequences(data.write(tmp_path / "a.jsonl", [row]), template=template, replies=True)
    assert data.shown(found) == (whole, scored)


def test_all_is_scored_by_default_and_mistakes_are_named(tmp_path):
    path, tokenizer = data.write(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": []}]), models.tokenizer()
    assert list(map(data.shown, data.sequences(path))) == [(WHOLE, WHOLE)]
    with pytest.raises(ValueError, match="'messages' holds the turns"):
        data.sequences(path, template="Chat: {messages}")
    with pytest.raises(ValueError, match=r"Line 1 of .* is not a conversation"):
        data.sequences(data.write(tmp_path / "b.jsonl", [{"messages": "Hi"}]))
    with pytest.raises(ValueError, match="no reply to score"):
        data.sequences(data.write(tmp_path / "b.jsonl", ["Hi"]), replies=True)
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match=r"data\.chat_template"):
        data.sequences(path, tokenizer)
    [row] = data.sequences(
        data.write(tmp_path / "b.jsonl", [{"prompt": "a", "completion": "b"}]), tokenizer, replies=True
    )
    assert data.shown(row) == ("ab<end>", "b<end>")


def scored_with(template, row, tmp_path, replies=True):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = template
    return data.shown(data.sequences(data.write(tmp_path / "a.jsonl", [row]), tokenizer, replies=replies)[0])


def test_no_turn_vanishes_or_shows_as_python_writes_it(tmp_path):
    known = "{% for turn in messages if turn.role != 'critic' %}{{ turn.content }};{% endfor %}"
    result = {"role": "tool", "content": {"depth": None}}
    assert scored_with(known, {"messages": [CHAT[2], result]}, tmp_path, False)[0] == 'Tide?;{"depth": null};'
    for turn, message in [
        ({"role": "critic", "content": "Wrong"}, "leaves out turn 2, whose role is 'critic'"),
        (WITH_TOOLS[1], "leaves out the tool call of turn 2"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}, "part that is not text"),
    ]:
        with pytest.raises(ValueError, match=f"Line 1 of.*{message}"):
            scored_with(known, {"messages": [CHAT[2], turn]}, tmp_path, False)
    of_parts = TURN.replace("CONTENT", "{% for part in turn.content %}{{ part.text }}{% endfor %}<end>")
    assert scored_with(of_parts, {"messages": CHAT}, tmp_path) == (WHOLE, "Ho<end>Low<end>")


@pytest.mark.parametrize("replies", [False, True])
@pytest.mark.parametrize("content", ["{{ turn.content }}", "{% generation %}{{ turn.content }}{% endgeneration %}"])
def test_a_reply_gets_the_end_token_if_the_template_ends_it_with_none(content, replies, tmp_path):
    template = TURN.replace(
        "CONTENT", "{% if turn.role == 'user' %}{{ turn.content }}{% else %}" + content + "{% endif %};"
    )
    row = {"messages": [*CHAT[:3], CHAT[3] | {"content": "Low<end>"}]}
    whole, scored = scored_with(template, row, tmp_path, replies)
    assert whole == "user: Hi {x};assistant: Ho<end>;user: Tide?;assistant: Low<end>;"
    assert "Ho<end>" in scored and "Low<end>" in scored


def test_a_template_that_wants_a_system_turn_keeps_its_own_end_and_no_end_token_at_all_is_refused(tmp_path):
    strict = "{{ raise_exception('No system turn') if messages[0].role != 'system' }}"
    row = {"messages": [{"role": "system", "content": "Be brief"}, *CHAT]}
    assert scored_with(strict + TURN.replace("CONTENT", "{{ turn.content }}<end>"), row, tmp_path)[0].endswith(WHOLE)
    tokenizer = models.tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = TURN.replace("CONTENT", "{{ turn.content }};"), None
    with pytest.raises(ValueError, match="ends a reply with no special token"):
        data.sequences(tmp_path / "a.jsonl", tokenizer)


def test_a_reply_of_weight_0_is_not_scored_where_all_else_is(tmp_path):
    row = {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}
    assert scored_with(models.tokenizer().chat_template, row, tmp_path, False)[1] == WHOLE.replace("Ho<end>", "")


@pytest.mark.parametrize("gap", ["", " "])
def test_the_end_token_is_scored_outside_the_marks_too_and_tools_get_their_template(gap, tmp_path):
    reply = "{% generation %}{{ turn.content }}{% endgeneration %}"
    marked = TURN.replace(
        "CONTENT",
        "{% if turn.role == 'assistant' %}" + reply + "{% else %}-{{ turn.content }}{% endif %}" + gap + "<end>",
    )
    templates = {"default": marked, "tool_use": "{{ tools[0].function.name }}" + marked}
    whole, scored = scored_with(templates, {"messages": CHAT, "tools": TOOLS}, tmp_path)
    assert whole.startswith("tideuser") and scored == f"Ho{gap}<end>Low{gap}<end>"


def test_tools_give_the_same_tokens_in_every_spelling(tmp_path):
    tokenizer, call = (
        with_template("llama3_1"),
        {"type": "function", "function": CALL["function"] | {"arguments": '{"port": "Oban"}'}},
    )
    speakers = [
        ("human", "Tide?"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", "0.4 m"),
        ("gpt", "Low"),
    ]
    rows = [
        {"messages": WITH_TOOLS, "tools": TOOLS},
        {
            "messages": [WITH_TOOLS[0], {"role": "assistant", "content": None, "tool_calls": [call]}, *WITH_TOOLS[2:]],
            "tools": json.dumps(TOOLS),
        },
        {"conversations": [{"from": who, "value": text} for who, text in speakers], "tools": TOOLS},
    ]
    expected = tokenizer.apply_chat_template(WITH_TOOLS, tools=TOOLS)["input_ids"]
    assert [row["input_ids"].tolist() for row in data.sequences(data.write(tmp_path / "a.jsonl", rows), tokenizer)] == [
        expected
    ] * 3
    pandas.DataFrame([{"messages": WITH_TOOLS, "tools": json.dumps(TOOLS)}]).to_parquet(tmp_path / "a.parquet")
    assert data.sequences(tmp_path / "a.parquet", tokenizer)[0]["input_ids"].tolist() == expected


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *((name, {"messages": CHAT}) for name in ("smollm2", "gemma3", "llama3", "phi3", "qwen3")),
        *((name, {"messages": WITH_TOOLS, "tools": json.dumps(TOOLS)}) for name in ("qwen2_5", "llama3_1")),
        ("qwen3", {"prompt": CHAT[:3], "completion": CHAT[3:]}),
    ],
)
def test_labels_equal_trls(name, row, tmp_path, monkeypatch):
    tokenizer, path = with_template(name), data.write(tmp_path / "a.jsonl", [row])
    args = trl.SFTConfig(
        str(tmp_path), assistant_only_loss="messages" in row, max_length=None, use_cpu=True, bf16=False
    )
    table = datasets.Dataset.from_list([row], on_mixed_types="use_json")
    trainer = trl.SFTTrainer(models.plain(), args, train_dataset=table, processing_class=tokenizer)
    expected = trainer.data_collator([trainer.train_dataset[0]])["labels"][0].tolist()
    assert data.sequences(path, tokenizer, replies=True)[0]["labels"].tolist() == expected
    # What finds the replies in a template that TRL does not know. TRL's copy of Qwen3's renders other text.
    if name != "qwen3":
        monkeypatch.setattr(Encoder, "_marked", lambda *_: None)
        assert data.sequences(path, tokenizer, replies=True)[0]["labels"].tolist() == expected


def test_replies_in_a_template_that_rewrites_earlier_turns(tmp_path):
    tokenizer = with_template("qwen3")
    tokenizer.chat_template += "{# Not one that TRL knows. #}"
    [row] = data.sequences(data.write(tmp_path / "a.jsonl", [{"messages": CHAT}]), tokenizer, replies=True)
    assert data.shown(row, tokenizer)[1] == "Ho<|im_end|>\n<think>\n\n</think>\n\nLow<|im_end|>\n"


def test_replies_with_packing_and_with_cutting(tmp_path, caplog):
    late = [{"role": "user", "content": "x" * 90}, CHAT[1]]
    path = data.write(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": late}])
    packed = data.sequences(path, shape=(30, True), replies=True)
    assert [data.shown(row)[1] for row in packed] == ["Ho<end>", "Low<end>", "Ho<end>"]
    (cut := data.sequences(path, shape=(60,), replies=True)).warn()
    assert len(cut) == 1 and "1 of 2 rows are left out: their reply is cut off" in caplog.text


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"])
def test_exactly_one_bos(template, tmp_path):
    tokenizer = with_template("smollm2")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 258)])
    (tmp_path / "own.jinja").write_text(template)
    set_chat_template(tokenizer, DataSection(train="a", chat_template=str(tmp_path / "own.jinja")).chat_template_text())
    rows = ["a", "<s>a", *({"messages": [{"role": "user", "content": text}]} for text in ("a<end>", "<s>a<end>"))]
    found = data.sequences(data.write(tmp_path / "a.jsonl", rows), tokenizer)
    assert [data.shown(row, tokenizer)[0] for row in found] == ["<s>a<end>"] * 4


def test_a_recipes_template_is_previewed_trained_and_saved_and_the_model_stops(train, cli, plain_folder, tmp_path):
    base, tokenizer = shutil.copytree(plain_folder, tmp_path / "base"), models.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["~"]})
    tokenizer.save_pretrained(base)
    template = (
        "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}~{% endfor %}{{ '[a]' if add_generation_prompt }}"
    )
    path = data.write(tmp_path / "a.jsonl", [{"messages": CHAT}] * 4)
    keys = [f"data.train={path}", f"data.eval={path}", f"data.chat_template={template}", "data.loss_on=replies"]
    keys.append(f"model.name_or_path={base}")
    shown = cli("preview", "recipes/smollm2-135m/full.yaml", *keys)
    assert "[u]Hi {x}~[a]\u27e6Ho~\u27e7[u]Tide?~[a]\u27e6Low~\u27e7" in shown
    train("smollm2-135m/full", *keys, "training.learning_rate=1e-2", "training.max_steps=30")
    assert cli("generate", tmp_path / "out", "Hi {x}", "--chat", "--max-new-tokens", 9) == "Ho\n"
