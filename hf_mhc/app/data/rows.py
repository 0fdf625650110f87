"""Interpret a row, by way of the recipe's template, as a text, a conversation or token ids."""

import itertools
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hf_mhc.app.data import chats, formats
from hf_mhc.app.data.chats import Chat
from hf_mhc.app.recipe import DEFAULT_TEMPLATE


class Text(NamedTuple):
    text: str
    prompt: str | None = None  # The text before the template's last column, if it has several columns.


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int] | None


Content = Text | Chat | Tokens

# The sets of columns that the default template recognises, in order of preference.
_LAYOUTS = (("input_ids",), ("text",), ("messages",), ("conversations",), ("prompt", "completion"))


class Template:
    """A reader of rows by a format string. `for_replies` prefers a row's chat columns to its `text` column."""

    def __init__(self, template: str, for_replies: bool = False) -> None:
        remedy = "Write columns as {name}, and double any other brace."
        try:
            self.pieces = list(string.Formatter().parse(template))
        except ValueError as error:
            raise ValueError(f"Cannot read the template {template!r}: {error}. {remedy}") from None
        self.fields = tuple(field for _, field, _, _ in self.pieces if field is not None)
        if not self.fields:
            raise ValueError(f"The template {template!r} uses no column. {remedy}")
        self.is_default = template == DEFAULT_TEMPLATE
        self.has_only_columns = not any(literal.strip() for literal, *_ in self.pieces)
        self.layouts: Sequence[tuple[str, ...]] = _LAYOUTS if self.is_default else (self.fields,)
        if for_replies:
            self.layouts = sorted(self.layouts, key=lambda layout: layout == ("text",))
        self.headers = [set(map(formats.column_key, layout)) for layout in self.layouts]

    def content(self, row: dict[str, Any], where: str) -> Content | None:
        """Return the row's content, or None if it is blank. `where` locates the row in error messages."""
        if len(row) == 1 and self.is_default and type(text := row.get("text")) is str:
            return Text(text) if text.strip() else None
        present = [found for layout in self.layouts if (found := _columns(row, layout, where))]
        if not present:
            absent = next(field for field in self.fields if not _columns(row, [field], where))
            raise ValueError(
                f"{where} has no column {absent!r}; its columns are {list(row)}. Name them in the template, as in "
                '"Question: {question} Answer: {answer}".'
            )
        values = next((found for found in present if not all(map(_is_blank, found.values()))), None)
        if values is None:
            return None
        if missing := [name for name, value in values.items() if value is None]:
            raise ValueError(f"{where} has no {missing[0]!r}. Fill in that column, or remove the row.")
        layout = tuple(values)
        if self.has_only_columns and layout == ("input_ids",):
            return _tokens(values | (_columns(row, ["labels"], where) or {}), row.get("attention_mask"), where)
        turns = [name for name, value in values.items() if chats.holds_turns(value)]
        is_chat = layout in (("messages",), ("conversations",)) or (self.is_default and layout != ("text",))
        if self.has_only_columns and (is_chat or (turns and len(layout) <= 2)):
            return chats.read(list(values.values()), row, where)
        if turns:
            raise ValueError(
                f"In {where}, {turns[0]!r} holds the turns of a conversation, which cannot go into a text. "
                f"Use the template {{{turns[0]}}} alone, and they go through the chat template."
            )
        return self._text(values, where)

    def _text(self, values: dict[str, Any], where: str) -> Text:
        """Fill in the template with a row's values."""
        formatter = string.Formatter()
        parts: list[str] = []
        prompt = ""
        for literal, field, spec, conversion in self.pieces:
            parts.append(literal)
            if field is not None:
                prompt = "".join(parts)
                value = chats.as_text(values[field], where)
                parts.append(format(formatter.convert_field(value, conversion), spec or ""))
        return Text("".join(parts), prompt if len(self.fields) > 1 else None)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _columns(row: dict[str, Any], names: Iterable[str], where: str) -> dict[str, Any] | None:
    """Return the row's values for `names`, ignoring case and spacing, or None if it lacks one of those columns."""
    found = {}
    for name in names:
        keys = [name] if name in row else [key for key in row if formats.column_key(key) == formats.column_key(name)]
        if len(keys) > 1:
            raise ValueError(f"{where} has the columns {keys}, and either could be {name!r}. Name one in the template.")
        if not keys:
            return None
        found[name] = row[keys[0]]
    return found


def _tokens(values: dict[str, Any], mask: Any, where: str) -> Tokens:
    """Validate a pre-tokenized row, and drop the padding that its attention mask marks."""
    lists = {name: chats.from_json(value) for name, value in (values | {"attention_mask": mask}).items()}
    for name, value in lists.items():
        is_ids = isinstance(value, list) and all(type(each) is int for each in value)
        if value is not None and not (is_ids and len(value) == len(lists["input_ids"])):
            raise ValueError(f"In {where}, {name} must be a list of whole numbers, one for each token. Fix it.")

    mask = lists["attention_mask"] or itertools.repeat(1)
    ids, labels = (list(itertools.compress(lists.get(name) or (), mask)) for name in Tokens._fields)
    return Tokens(ids, labels or None)
