"""Read conversations in their various layouts, and locate the assistant's replies in the rendered text."""

import contextlib
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from hf_mhc.app.data.formats import column_key

Turn = dict[str, Any]
Render = Callable[[list[Turn], bool], str]  # Applies the chat template to turns, with `add_generation_prompt` or not.

PLACEHOLDER = "\ue000\ue001"  # Private-use characters, which no template changes, so they show where content goes.
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant")


class Chat(NamedTuple):
    turns: list[Turn]
    arguments: dict[str, Any]  # Keyword arguments of the chat template, such as the tools.
    prompt_turns: int = 0  # How many of the turns are the prompt, in a row with a prompt and a completion.
    is_text: bool = False  # Whether that prompt and completion were plain texts.


def from_json(value: Any) -> Any:
    """Parse a string that holds a JSON list or object, as a CSV cell may. Return any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return json.loads(value)
    return value


def as_text(value: Any, where: str) -> Any:
    """Return the value, or JSON for a bool, list or dict, of which a template would show the Python repr."""
    if isinstance(value, bytes):
        raise ValueError(f"{where} holds bytes. Store them as text.")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else value


def holds_turns(value: Any) -> bool:
    """Return whether `value` is a turn or a list of turns, in ShareGPT's layout or OpenAI's."""
    first = value[0] if isinstance(value, list) and value else value
    keys = set(map(column_key, first)) if isinstance(first, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and ("content" in keys or first is not value))


def read(values: list[Any], row: dict[str, Any], where: str) -> Chat:
    """Build a chat from `values`, which holds either a conversation, or a prompt and a completion."""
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
    """Raise if `whole`, the rendered chat, lacks a turn or a tool call. Many templates skip roles they do not know."""
    for index, turn in enumerate(turns):
        names = [call["function"].get("name", "") for call in turn.get("tool_calls", ())]
        if not all(name in whole for name in names):
            raise ValueError(f"it leaves out the tool call of turn {index + 1}. Give a template that supports tools")
        # Content that is missing may only have been rewritten, as by a template that drops earlier reasoning.
        is_changed = not names and turn["content"].strip() not in whole
        if is_changed and PLACEHOLDER not in render(with_placeholder(turns, index), False):
            raise ValueError(
                f"it leaves out turn {index + 1}, whose role is {turn['role']!r}. Change the role, or remove the turn"
            )


def reply_span(render: Render, turns: list[Turn], index: int, whole: str) -> tuple[int, int]:
    """Return the character span in `whole` of the assistant's turn at `index`, without using generation marks."""
    if index and whole.startswith(through := render(turns[: index + 1], False)):
        before = render(turns[:index], True)
        if through.startswith(before) and before != render(turns[:index], False):
            return len(before), len(through)
    # This template renders a turn differently once others follow, or has no generation prompt. So the reply is taken
    # to be whatever lies between the text of the earlier turns and that of the later ones.
    marked = with_placeholder(turns, index)
    before, found, after = render(marked, False).partition(PLACEHOLDER)
    if not found:
        raise ValueError("the template does not show where a reply is. Give one with {% generation %} marks")
    later = after[common_prefix_length(after, render(marked[: index + 1], False).partition(PLACEHOLDER)[2]) :]
    return common_prefix_length(before, whole), len(whole) - common_prefix_length(later[::-1], whole[::-1])


def common_prefix_length(first: Iterable[object], second: Iterable[object]) -> int:
    """Return the length of the longest common prefix."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def with_placeholder(turns: list[Turn], index: int) -> list[Turn]:
    """Return the turns with the content of one replaced by `PLACEHOLDER`."""
    return [*turns[:index], {"role": turns[index]["role"], "content": PLACEHOLDER}, *turns[index + 1 :]]


def _turns(value: Any, where: str) -> list[Turn]:
    turns = [_turn(each, where) for each in (value if isinstance(value, list) else [value])]
    if not turns or not all(turn["role"] and "content" in turn for turn in turns):
        example = '[{"role": "user", "content": "Hello"}]'
        raise ValueError(f"{where} is not a conversation. Write it as a list, such as {example}.")
    return turns


def _turn(given: Any, where: str) -> Turn:
    """Normalise a turn to the layout that chat templates expect: `role`, `content` and perhaps `tool_calls`."""
    turn = {column_key(key): each for key, each in given.items() if each is not None} if isinstance(given, dict) else {}
    speaker = column_key(str(turn.get("role") or turn.pop("from", "")))
    turn["role"] = _ROLES.get(speaker, speaker)
    if "value" in turn:
        turn["content"] = turn["value"]
    if speaker == "function_call" and not isinstance(calls := from_json(turn.get("content", "")), str):
        turn |= {"content": "", "tool_calls": calls}
    if calls := from_json(turn.pop("tool_calls", None) or turn.pop("function_call", None)):
        turn = {"content": ""} | turn | {"tool_calls": list(_calls(calls, where))}
    if "content" in turn:
        turn["content"] = _content(turn["content"], turn["role"], where)
    return turn


def _content(content: Any, role: str, where: str) -> str:
    """Return a turn's content as one string: text parts are joined, and a tool's structured result becomes JSON."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if all(isinstance(text, str) for text in texts) and (role != "tool" or texts != parts):
        return "".join(texts)  # type: ignore[arg-type]
    if role != "tool" and any(isinstance(part, dict) and "type" in part for part in parts):
        raise ValueError(f"In {where}, a turn's content has a part that is not text. Remove it: recipes train on text.")
    return str(as_text(content, where))


def _calls(calls: Any, where: str) -> Iterator[dict[str, Any]]:
    """Yield tool calls with their arguments parsed. OpenAI's are JSON text, which templates would quote again."""
    for call in calls if isinstance(calls, list) else [calls]:
        if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
            raise ValueError(f'In {where}, a tool call is not like {{"name": "tide", "arguments": {{}}}}. Fix it.')
        envelope = call if "function" in call else {"type": "function"}
        yield envelope | {"function": function | {"arguments": from_json(function.get("arguments", {}))}}
