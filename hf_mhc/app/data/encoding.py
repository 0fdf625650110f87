"""From a row's content to its tokens, and to which of them are scored."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
import numpy as np

from hf_mhc.app.data import chats
from hf_mhc.app.data.chats import Chat
from hf_mhc.app.data.rows import Content, Text, Tokens

IGNORED_LABEL = -100

_BATCH_ROWS, _BATCH_CHARACTERS = 1000, 1 << 20


class Document(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None = None  # None scores every token.


class Encoder:
    """With `replies_only`, the loss is on the assistant's turns, or on a text's last column."""

    def __init__(self, tokenizer: Any, replies_only: bool = False) -> None:
        self.tokenizer, self.replies_only = tokenizer, replies_only
        self.begin, self.end, self.vocabulary = tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)
        self.adds_begin = adds_begin(tokenizer)

    def documents(self, contents: Iterable[tuple[str, Content]]) -> Iterator[Document]:
        batch, size = [], 0
        for where, content in contents:
            batch.append((where, content))
            size += len(content.text) if isinstance(content, Text) else _BATCH_CHARACTERS
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield from self.encode(batch)
                batch, size = [], 0
        yield from self.encode(batch)

    def encode(self, batch: list[tuple[str, Content]]) -> Iterator[Document]:
        """Texts go to the tokenizer together, which then uses every core."""
        batch = [(where, self._joined(content)) for where, content in batch]
        texts = [(where, content.text) for where, content in batch if isinstance(content, Text)]
        for where, text in texts:
            _refuse_half_characters(text, where)
        encoded = iter(self._ids([text for _, text in texts]) if texts else ())
        for where, content in batch:
            if isinstance(content, Text):
                yield self._of_text(content, next(encoded), where)
            elif isinstance(content, Tokens):
                yield self._of_tokens(content, where)
            else:
                yield self._of_chat(content, where)

    def _ids(self, texts: list[str], **settings: Any) -> list[list[int]]:
        unused = {"return_attention_mask": False, "return_token_type_ids": False}
        return list(self.tokenizer(texts, verbose=False, **unused, **settings)["input_ids"])

    def _joined(self, content: Content) -> Content:
        """Without a chat template, a prompt and a completion are one text."""
        if isinstance(content, Chat) and content.is_text and self.tokenizer.chat_template is None:
            prompt, completion = (turn["content"] for turn in content.turns)
            return Text(prompt + completion, prompt)
        return content

    def _of_text(self, content: Text, ids: list[int], where: str) -> Document:
        if self.end is not None and ids[-1:] != [self.end]:
            ids.append(self.end)
        if not self.replies_only:
            return self._document(ids, None, self.adds_begin)
        if content.prompt is None:
            raise ValueError(
                f"{where} is one text, with no reply to score. Give conversations, or a template whose last column is "
                "the reply. Or leave loss_on at all."
            )
        return self._document(ids, _after(self._ids([content.prompt])[0], ids), self.adds_begin)

    def _of_tokens(self, content: Tokens, where: str) -> Document:
        labels = [label for label in content.labels or () if label != IGNORED_LABEL]
        if outside := [each for each in (*content.ids, *labels) if not 0 <= each < self.vocabulary]:
            raise ValueError(
                f"{where} holds the token {outside[0]}, and the tokenizer has {self.vocabulary}. "
                "Use the tokenizer that made these input_ids."
            )
        if self.replies_only and content.labels is None:
            raise ValueError(
                f"{where} has input_ids, but no labels that mark a reply. Add them, or leave loss_on at all."
            )
        return Document(np.array(content.ids, np.int32), content.labels and np.array(content.labels, np.int32))  # type: ignore[arg-type]

    def _of_chat(self, chat: Chat, where: str) -> Document:
        if self.tokenizer.chat_template is None:
            raise ValueError(
                "The data holds conversations, but the tokenizer has no chat template. Give one as data.chat_template, "
                "or use an instruct model."
            )
        try:
            _refuse_half_characters(whole := self._render(chat, chat.turns), where)
            ids, is_scored = self._replies(chat, whole) if self.replies_only else (self._plain_ids(whole), None)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{where} does not fit the chat template: {error}") from error
        return self._document(ids, is_scored, True)

    def _replies(self, chat: Chat, whole: str) -> tuple[list[int], np.ndarray]:
        if not chat.prompt_turns:
            return self._assistant_turns(chat, whole)
        prompt = self._plain_ids(self._render(chat, chat.turns[: chat.prompt_turns], True))
        if all(turn["role"] == "assistant" for turn in chat.turns[chat.prompt_turns :]):
            ids = self._plain_ids(whole)
            return ids, _after(prompt, ids)
        ids, is_scored = self._assistant_turns(chat, whole)
        return ids, is_scored & _after(prompt, ids)

    def _assistant_turns(self, chat: Chat, whole: str) -> tuple[list[int], np.ndarray]:
        if not self.tokenizer.is_fast:
            raise ValueError("this tokenizer cannot say where its tokens lie. Use one with a tokenizer.json")
        if self._marked_template:
            found = self.tokenizer.apply_chat_template(
                chat.turns, chat_template=self._marked_template, return_assistant_tokens_mask=True, **chat.arguments
            )
            return found["input_ids"], np.array(found["assistant_masks"], bool)
        found = self.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends, is_scored = np.array([end for _, end in found["offset_mapping"]]), np.zeros(len(found["input_ids"]), bool)
        for start, stop in chats.reply_spans(functools.partial(self._render, chat), chat, whole):
            is_scored |= (start < ends) & (ends <= stop)
        return found["input_ids"], is_scored

    @functools.cached_property
    def _marked_template(self) -> str | None:
        """The tokenizer's template if it has generation marks, or TRL's marked copy of it."""
        from trl.chat_template_utils import get_training_chat_template

        try:
            marked = get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
        except ValueError:
            return None
        return str(marked or self.tokenizer.get_chat_template())

    def _render(self, chat: Chat, turns: chats.Turns, prompts: bool = False) -> str:
        return str(
            self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompts, **chat.arguments)
        )

    def _plain_ids(self, text: str) -> list[int]:
        return self._ids([text], add_special_tokens=False)[0]

    def _document(self, ids: list[int], is_scored: np.ndarray | None, may_double_begin: bool) -> Document:
        surplus = int(may_double_begin and ids[:2] == [self.begin] * 2)
        tokens = np.array(ids, np.int32)
        labels = None if is_scored is None else np.where(is_scored, tokens, IGNORED_LABEL).astype(np.int32)[surplus:]
        return Document(tokens[surplus:], labels)


def adds_begin(tokenizer: Any) -> bool:
    """Whether it puts BOS before a text."""
    return bool(tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def _after(prompt: list[int], ids: list[int]) -> np.ndarray:
    """The prompt's last token may merge with the reply's first, so the reply begins where the two differ."""
    return np.arange(len(ids)) >= chats.shared_start(prompt, ids)


def _refuse_half_characters(text: str, where: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeError as error:
        raise ValueError(f"{where} holds half of a character: {error}. Remove it.") from None
