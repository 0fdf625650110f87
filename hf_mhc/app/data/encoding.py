"""From a row's content to its tokens, and to which of them are scored."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_mhc.app.data import chats, formats
from hf_mhc.app.data.chats import STAND_IN, Chat, Turn
from hf_mhc.app.data.rows import Content, Text, Tokens

IGNORED_LABEL = -100

# A tokenizer takes some 250 bytes for each character that it is given at once.
_BATCH_ROWS, _BATCH_CHARACTERS, _MOST_IN_A_CHAT = 1000, 1 << 20, 4_000_000
_PIECE, _CONTEXT = _BATCH_CHARACTERS // 8, 1024
_ANY_CHAT = Chat([{"role": role, "content": STAND_IN} for role in ("user", "assistant")], {})


class Document(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None = None  # None scores every token.
    goes_on: bool = False  # in the next sequence, where it is too long for one

    def part(self, start: int, stop: int | None = None) -> "Document":
        return Document(self.ids[start:stop], None if self.labels is None else self.labels[start:stop], self.goes_on)


class Encoder:
    """With `replies_only`, the loss is on the assistant's turns, or on a text's last column."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, replies_only: bool = False) -> None:
        self.tokenizer, self.replies_only = tokenizer, replies_only
        self.begin, self.end, self.vocabulary = tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)
        self.adds_begin = adds_begin(tokenizer)

    def documents(self, contents: Iterable[tuple[str, Content]]) -> Iterator[Document]:
        batch, size = [], 0
        for where, content in contents:
            batch.append((where, content))
            size += len(content.text) if isinstance(content, Text) else _BATCH_CHARACTERS
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield from self._encode(batch)
                batch, size = [], 0
        yield from self._encode(batch)

    @functools.cached_property
    def ends(self) -> list[int]:
        """The end token, and the one with which the chat template ends a reply."""
        return [each for each in dict.fromkeys([self.end, self._usual_reply_end]) if each is not None]

    @functools.cached_property
    def _usual_reply_end(self) -> int | None:
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            return self._reply_end(_ANY_CHAT, 1)
        return None

    def _reply_end(self, chat: Chat, index: int) -> int | None:
        """Return the first special token that the chat template writes after the turn at `index`, if that is last."""
        text = self._render(chat, chats.with_stand_in(chat.turns[: index + 1], index))
        [after] = self._ids([text.rpartition(STAND_IN)[2].strip()], False)
        special = self.tokenizer.added_tokens_decoder.keys() - {self.begin} | {self.end}
        return next((each for each in after if each in special), None)

    def _with_ends(self, chat: Chat) -> Chat:
        """Add the end token to each reply if the chat template writes none, or the model would never learn to stop."""
        replies = [at for at, turn in enumerate(chat.turns) if turn["role"] == "assistant" and "tool_calls" not in turn]
        if not replies or self._usual_reply_end is not None or self._reply_end(chat, replies[0]) is not None:
            return chat
        if (end := self.tokenizer.eos_token) is None:
            raise ValueError("it ends a reply with no token, and the tokenizer has no end token. Give one that has")
        turns = list(chat.turns)
        for at in replies:
            turns[at] = turns[at] | {"content": turns[at]["content"].removesuffix(end) + end}
        return chat._replace(turns=turns)

    def _encode(self, batch: list[tuple[str, Content]]) -> Iterator[Document]:
        """Texts go to the tokenizer together, which then uses every core."""
        texts = [_checked(each.text, where) for where, each in batch if isinstance(each, Text)]
        encoded = self._of_any_length(texts)
        for where, content in batch:
            if isinstance(content, Text):
                yield self._of_text(content, next(encoded), where)
            elif isinstance(content, Tokens):
                yield self._of_tokens(content, where)
            elif content.is_text and self.tokenizer.chat_template is None:
                prompt, completion = (turn["content"] for turn in content.turns)
                yield next(self._encode([(where, Text(prompt + completion, prompt))]))._replace(goes_on=False)
            else:
                yield self._of_chat(content, where)

    def _ids(self, texts: list[str], with_special: bool = True) -> list[list[int]]:
        unused = dict.fromkeys(("return_attention_mask", "return_token_type_ids", "verbose"), False)
        return list(self.tokenizer(texts, add_special_tokens=with_special, **unused)["input_ids"]) if texts else []

    def _of_any_length(self, texts: list[str]) -> Iterator[np.ndarray]:
        short = iter(self._ids([text for text in texts if len(text) <= _BATCH_CHARACTERS]))
        return (self._in_pieces(x) if len(x) > _BATCH_CHARACTERS else np.array(next(short), np.int32) for x in texts)

    def _in_pieces(self, text: str) -> np.ndarray:
        """Each piece begins where a token does. It is read after what precedes it, whose tokens are then dropped."""

        def is_between_tokens(at: int) -> bool:
            before, across = self._ids([text[at - _CONTEXT : at], text[at - _CONTEXT : at + _CONTEXT]], False)
            return before == across[: len(before)]

        cuts = [next(filter(is_between_tokens, itertools.count(at))) for at in range(_PIECE, len(text), _PIECE)]
        spans = itertools.pairwise([0, *cuts, len(text)])
        [bare], [framed] = (self._ids(["a"], x) for x in (False, True))
        before = framed.index(bare[0])
        pieces = [np.array(framed[:before], np.int32)]
        while group := [(max(start - _CONTEXT, 0), start, stop) for start, stop in itertools.islice(spans, 8)]:
            ids = self._ids([text[first:last] for first, *lasts in group for last in lasts], False)
            pieces += [np.array(each[len(lead) :], np.int32) for lead, each in zip(ids[::2], ids[1::2], strict=True)]
        return np.concatenate([*pieces, np.array(framed[before + len(bare) :], np.int32)])

    def _of_text(self, content: Text, ids: np.ndarray, where: str) -> Document:
        if self.end is not None and ids[-1:].tolist() != [self.end]:
            ids = np.append(ids, np.int32(self.end))
        if not self.replies_only:
            return self._document(ids, None, self.adds_begin)._replace(goes_on=True)
        if content.prompt is None:
            raise ValueError(
                f"{where} is one text, with no reply to score. Give conversations, or a template whose last column is "
                "the reply. Or leave loss_on at all."
            )
        return self._document(ids, _after(next(self._of_any_length([content.prompt])), ids), self.adds_begin)

    def _of_tokens(self, content: Tokens, where: str) -> Document:
        labels = [label for label in content.labels or () if label != IGNORED_LABEL]
        if outside := [each for each in (*content.input_ids, *labels) if not 0 <= each < self.vocabulary]:
            raise ValueError(f"{where} holds the token {outside[0]}, of {self.vocabulary}. Use its own tokenizer.")
        if self.replies_only and content.labels is None:
            raise ValueError(f"{where} has no labels that mark a reply. Add them, or leave loss_on at all.")
        ids, given = (None if each is None else np.array(each, np.int32) for each in content)
        return Document(np.asarray(ids), given, goes_on=len(labels) == len(content.labels or ()))

    def _of_chat(self, chat: Chat, where: str) -> Document:
        if self.tokenizer.chat_template is None:
            raise ValueError("The tokenizer has no chat template. Give data.chat_template, or use an instruct model.")
        try:
            chat = self._with_ends(chat)
            whole = _checked(self._render(chat, chat.turns), "the chat", _MOST_IN_A_CHAT)
            chats.refuse_lost_turns(functools.partial(self._render, chat), chat.turns, whole)
            return self._document(*self._scored(chat, whole), True)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{where} does not fit the chat template: {error}") from error

    def _scored(self, chat: Chat, whole: str) -> tuple[np.ndarray, np.ndarray | None]:
        replies = [index for index, turn in enumerate(chat.turns) if turn["role"] == "assistant"]
        unwanted = [index for index in replies if chat.turns[index].get("weight") in (0, "0")]
        is_one_stretch = chat.prompt_turns and set(range(chat.prompt_turns, len(chat.turns))) <= set(replies)
        if not unwanted and (is_one_stretch or not self.replies_only):
            ids, is_scored = np.array(self._ids([whole], False)[0]), np.array(True)
        elif not self.tokenizer.is_fast:
            raise ValueError("this tokenizer cannot say where its tokens lie. Use one with a tokenizer.json")
        elif not unwanted and (marked := self._marked(self.tokenizer.get_chat_template(None, chat.arguments["tools"]))):
            found = self._apply(chat, chat.turns, chat_template=marked, return_assistant_tokens_mask=True)
            ids, is_scored = np.array(found["input_ids"]), np.array(found["assistant_masks"], bool)
            # Some templates close the marks before the reply's end token.
            for stop in np.flatnonzero(is_scored[:-1] & ~is_scored[1:]) + 1:
                if len(near := np.flatnonzero(np.isin(ids[max(stop - 2, 0) : stop + 2], self.ends))):
                    is_scored[stop : stop - 1 + near[0]] = True
        else:
            found = self.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, stops = np.array(found["input_ids"]), np.array(found["offset_mapping"])[:, 1]
            is_scored = np.full(len(ids), not self.replies_only)
            for index in replies:
                first, last = chats.reply_span(functools.partial(self._render, chat), chat.turns, index, whole)
                is_scored[(first < stops) & (stops <= last)] = index not in unwanted
        if self.replies_only and chat.prompt_turns:
            [prompt] = self._ids([self._render(chat, chat.turns[: chat.prompt_turns], True)], False)
            is_scored = is_scored & _after(prompt, ids)
        return ids, is_scored if is_scored.ndim else None

    @functools.cache  # noqa: B019
    def _marked(self, template: str) -> str | None:
        """TRL's copy of a template with generation marks, or the template if it has its own."""
        from trl.chat_template_utils import get_training_chat_template, has_generation_markers

        with contextlib.suppress(ValueError):
            if template == self.tokenizer.get_chat_template():
                template = get_training_chat_template(self.tokenizer, require_prefix_preservation=False) or template
        return template if has_generation_markers(template) else None

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """The templates of some vision-language models show only content that comes in parts."""
        with contextlib.suppress(jinja2.TemplateError):
            return STAND_IN not in self.tokenizer.apply_chat_template(_ANY_CHAT.turns[:1], tokenize=False)
        return False

    def _apply(self, chat: Chat, turns: list[Turn], **settings: Any) -> Any:
        if self._takes_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return self.tokenizer.apply_chat_template(turns, **settings, **chat.arguments)

    def _render(self, chat: Chat, turns: list[Turn], prompts: bool = False) -> str:
        return str(self._apply(chat, turns, tokenize=False, add_generation_prompt=prompts))

    def _document(self, ids: np.ndarray, is_scored: np.ndarray | None, may_double_begin: bool) -> Document:
        ids = ids.astype(np.int32, copy=False)
        labels = None if is_scored is None else np.where(is_scored, ids, np.int32(IGNORED_LABEL))
        return Document(ids, labels).part(int(may_double_begin and ids[:2].tolist() == [self.begin] * 2))


def adds_begin(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it puts BOS before a text."""
    return bool(tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def _after(prompt: Iterable[int], ids: np.ndarray) -> np.ndarray:
    """The prompt's last token may merge with the reply's first, so the reply begins where the two differ."""
    return np.arange(len(ids)) >= chats.shared_start(prompt, ids)


def _checked(text: str, where: str, most: int = formats.MOST_CHARACTERS) -> str:
    if len(text) > most:
        raise ValueError(f"{where} has over {most:,} characters. Split it into shorter rows.")
    try:
        text.isascii() or text.encode()
    except UnicodeError as error:
        raise ValueError(f"{where} holds half of a character (a lone surrogate): {error}. Remove it.") from None
    return text
