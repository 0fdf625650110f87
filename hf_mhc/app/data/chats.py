"""Conversations: their layouts in a row, and which of their rendered characters the assistant wrote."""

import contextlib
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from hf_mhc.app.data.formats import column_key

Turn = dict[str, Any]
Render = Callable[[list[Turn], bool], str]  # From turns, and whether to add the prompt for a reply, to text.

STAND_IN = "\ue000\ue001"  # Private characters, which no template changes.
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant")


class Chat(NamedTuple):
    turns: list[Turn]
    arguments: dict[str, Any]  # of the chat template, such as the tools
    prompt_turns: int = 0  # in a row with a prompt and a completion
    is_text: bool = False  # whether those two were plain texts


def from_json(value: Any) -> Any:
    """A table's cell holds a list as JSON text, and so do many data sets."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return json.loads(value)
    return value


def as_text(value: Any, where: str) -> Any:
    """JSON, for a value that a template would show as Python writes it."""
    if isinstance(value, bytes):
        raise ValueError(f"{where} holds bytes. Store them as text.")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else value


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    keys = set(map(column_key, first)) if isinstance(first, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and ("content" in keys or first is not value))


def read(values: list[Any], row: dict[str, Any], where: str) -> Chat:
    """`values` is a conversation, or a prompt and a completion."""
    tools = from_json(row.get("tools"))
    if tools and not isinstance(tools, list):
        raise ValueError(f"In {where}, tools must be a list of JSON schemas. Fix it.")
    arguments = {"tools": list(map(from_json, tools)) if tools else None, **(row.get("chat_template_kwargs") or {})}
    if len(values) == 1:
        turns = _turns(from_json(values[0]), where)
        has_system_column = row.get("system") and turns[0]["role"] != "system"
        return Chat([{"role": "system", "content": row["system"]}, *turns] if has_system_column else turns, arguments)
    given = [from_json(value) if holds_turns(from_json(value)) else None for value in values]
    prompt, completion = (
        _turns(turns or {"role": role, "content": value}, where)
        for turns, value, role in zip(given, values, ("user", "assistant"), strict=True)
    )
    return Chat(prompt + completion, arguments, len(prompt), not any(given))


def refuse_lost_turns(render: Render, turns: list[Turn], whole: str) -> None:
    """Many templates have a branch for each role that they know, and none for the rest."""
    for index, turn in enumerate(turns):
        names = [call["function"].get("name", "") for call in turn.get("tool_calls", ())]
        if not all(name in whole for name in names):
            raise ValueError(f"it leaves out the tool call of turn {index + 1}. Give one with tools")
        # It may only have changed the content, as by dropping earlier reasoning.
        is_changed = not names and turn["content"].strip() not in whole
        if is_changed and STAND_IN not in render(with_stand_in(turns, index), False):
            raise ValueError(f"it leaves out turn {index + 1}, whose role is {turn['role']!r}. Rename or remove it")


def reply_span(render: Render, turns: list[Turn], index: int, whole: str) -> tuple[int, int]:
    """Where one of the assistant's turns begins and ends in `whole`, without the help of generation marks."""
    if index and whole.startswith(through := render(turns[: index + 1], False)):
        before = render(turns[:index], True)
        if through.startswith(before) and before != render(turns[:index], False):
            return len(before), len(through)
    # This template writes a turn differently once others follow, or has no prompt for a reply.
    marked = with_stand_in(turns, index)
    before, found, after = render(marked, False).partition(STAND_IN)
    if not found:
        raise ValueError("the template does not show where a reply is. Give one with {% generation %} marks")
    later = after[shared_start(after, render(marked[: index + 1], False).partition(STAND_IN)[2]) :]
    return shared_start(before, whole), len(whole) - shared_start(later[::-1], whole[::-1])


def shared_start(first: Iterable[object], second: Iterable[object]) -> int:
    """How many items the two have in common before they differ."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def with_stand_in(turns: list[Turn], index: int) -> list[Turn]:
    """Return the turns with the content of one replaced by `STAND_IN`."""
    return [*turns[:index], {"role": turns[index]["role"], "content": STAND_IN}, *turns[index + 1 :]]


def _turns(value: Any, where: str) -> list[Turn]:
    turns = [_turn(each, where) for each in (value if isinstance(value, list) else [value])]
    if not turns or not all(turn["role"] and "content" in turn for turn in turns):
        example = '[{"role": "user", "content": "Hello"}]'
        raise ValueError(f"{where} is not a conversation. Write it as a list, such as {example}.")
    return turns


def _turn(given: Any, where: str) -> Turn:
    turn = {column_key(key): each for key, each in given.items() if each is not None} if isinstance(given, dict) else {}
    speaker = column_key(str(turn.get("role") or turn.pop("from", "")))
    turn = turn | {"role": _ROLES.get(speaker, speaker)} | ({"content": turn["value"]} if "value" in turn else {})
    if speaker == "function_call" and not isinstance(calls := from_json(turn.get("content", "")), str):
        turn |= {"content": "", "tool_calls": calls}
    if calls := from_json(turn.pop("tool_calls", None) or turn.pop("function_call", None)):
        turn = {"content": ""} | turn | {"tool_calls": list(_calls(calls, where))}
    return turn | ({"content": _content(turn["content"], turn["role"], where)} if "content" in turn else {})


def _content(content: Any, role: str, where: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if all(isinstance(text, str) for text in texts) and (role != "tool" or texts != parts):
        return "".join(texts)  # type: ignore[arg-type]
    if role != "tool" and any(isinstance(part, dict) and "type" in part for part in parts):
        raise ValueError(f"In {where}, a turn's content has a part that is not text. Remove it: recipes train on text.")
    return str(as_text(content, where))


def _calls(calls: Any, where: str) -> Iterator[dict[str, Any]]:
    """OpenAI's layout has the arguments as JSON text, which templates would quote again."""
    for call in calls if isinstance(calls, list) else [calls]:
        if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
            raise ValueError(f'In {where}, a tool call is not like {{"name": "tide", "arguments": {{}}}}. Fix it.')
        around = call if "function" in call else {"type": "function"}
        yield around | {"function": function | {"arguments": from_json(function.get("arguments", {}))}}
