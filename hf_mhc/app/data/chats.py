"""Conversations: their layouts in a row, and which of their rendered characters the assistant wrote."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Turns = list[dict[str, Any]]
# From turns, and whether to add the prompt for a reply, to text.
Render = Callable[[Turns, bool], str]

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_STAND_IN = "\ue000\ue001"  # Private characters, which no template changes.


class Chat(NamedTuple):
    turns: Turns
    arguments: dict[str, Any]  # of the chat template, such as the tools
    prompt_turns: int = 0  # in a row with a prompt and a completion
    is_text: bool = False  # whether those two were plain texts


def from_json(value: Any) -> Any:
    """A table's cell holds a list as JSON text, and so do many data sets."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(value)
    return value


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def read(values: list[Any], row: dict[str, Any], where: str) -> Chat:
    """`values` is a conversation, or a prompt and a completion."""
    tools = from_json(row.get("tools"))
    if tools and not isinstance(tools, list):
        raise ValueError(f"In {where}, tools must be a list of JSON schemas. Fix it.")
    arguments = {"tools": list(map(from_json, tools)) if tools else None, **(row.get("chat_template_kwargs") or {})}
    if len(values) == 1:
        turns = _turns(from_json(values[0]), where)
        # ShareGPT's layout may keep the system prompt in a column.
        if "conversations" in row and row.get("system") and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": row["system"]})
        return Chat(turns, arguments)
    prompt, completion = (
        _turns(value, where) if isinstance(value, list) else [{"role": role, "content": str(value)}]
        for value, role in zip(values, ("user", "assistant"), strict=True)
    )
    return Chat(prompt + completion, arguments, len(prompt), not any(isinstance(value, list) for value in values))


def reply_spans(render: Render, chat: Chat, whole: str) -> Iterator[tuple[int, int]]:
    """Where each of the assistant's turns begins and ends in `whole`, for a template without generation marks."""
    turns = chat.turns
    for index, turn in enumerate(turns):
        if turn["role"] != "assistant":
            continue
        if index and whole.startswith(through := render(turns[: index + 1], False)):
            before = render(turns[:index], True)
            if through.startswith(before) and before != render(turns[:index], False):
                yield len(before), len(through)
                continue
        # This template writes a turn differently once others follow, or has no prompt for a reply.
        marked = [*turns[:index], {"role": "assistant", "content": _STAND_IN}]
        before, found, after = render(marked + turns[index + 1 :], False).partition(_STAND_IN)
        if not found:
            raise ValueError("the template does not show where a reply is. Give one with {% generation %} marks")
        later = after[shared_start(after, render(marked, False).partition(_STAND_IN)[2]) :]
        yield shared_start(before, whole), len(whole) - shared_start(later[::-1], whole[::-1])


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two have in common before they differ."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _turns(value: Any, where: str) -> Turns:
    turns = [_turn(each) for each in value] if isinstance(value, list) else []
    if not turns or not all(turn.get("role") and "content" in turn for turn in turns):
        raise ValueError(
            f'{where} is not a conversation. Write it as a list, such as [{{"role": "user", "content": "Hello"}}].'
        )
    return turns


def _turn(given: Any) -> dict[str, Any]:
    turn = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "from" in turn and "role" not in turn:
        speaker = str(turn.pop("from")).lower()
        turn["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
        if speaker == "function_call" and not isinstance(calls := from_json(turn.get("value", "")), str):
            calls = calls if isinstance(calls, list) else [calls]
            turn["tool_calls"], turn["value"] = [{"type": "function", "function": call} for call in calls], ""
        if "value" in turn:
            turn["content"] = turn.pop("value")
    if calls := from_json(turn.pop("tool_calls", None)):
        turn = {"content": ""} | turn | {"tool_calls": list(map(_call, calls))}
    return turn


def _call(call: Any) -> Any:
    """OpenAI's layout has the arguments as JSON text, which templates would quote again."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    return call | {"function": function | {"arguments": from_json(function.get("arguments", {}))}}
