"""Tokenize a row's content, and label the tokens that are scored, which are those that the loss is computed on."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jinja2
import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_mhc.app.data import chats, formats
from hf_mhc.app.data.chats import PLACEHOLDER, Chat, Turn
from hf_mhc.app.data.rows import Content, Text, Tokens

IGNORED_LABEL = -100

# A tokenizer takes some 250 bytes of memory for each character that it is given at once, so batches are limited.
_BATCH_ROWS, _BATCH_CHARACTERS = 1000, 1 << 20
_MOST_CHAT_CHARACTERS = 4_000_000
# A text that is longer than a batch is tokenized in pieces, each with some of the preceding text as context.
_PIECE, _CONTEXT = _BATCH_CHARACTERS // 8, 1024
_PROBE_CHAT = Chat([{"role": role, "content": PLACEHOLDER} for role in ("user", "assistant")], {})


class Document(NamedTuple):
    """The tokens of one row."""

    ids: np.ndarray
    labels: np.ndarray | None = None  # None scores every token.
    may_split: bool = False  # Whether tokens beyond `max_length` continue in the next sequence, or are cut off.

    def part(self, start: int, stop: int | None = None) -> "Document":
        return Document(self.ids[start:stop], None if self.labels is None else self.labels[start:stop], self.may_split)


class Encoder:
    """A tokenizer of rows. With `replies_only`, only the assistant's turns or a template's last column are scored."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, replies_only: bool = False) -> None:
        self.tokenizer, self.replies_only = tokenizer, replies_only
        self.bos_id, self.eos_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.vocab_size = len(tokenizer)
        self.adds_bos = adds_bos(tokenizer)

    def documents(self, contents: Iterable[tuple[str, Content]]) -> Iterator[Document]:
        """Yield a document for each row. Texts are batched, so that the tokenizer can use every core."""
        batch, size = [], 0
        for where, content in contents:
            batch.append((where, content))
            size += len(content.text) if isinstance(content, Text) else _BATCH_CHARACTERS
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield from self._encode(batch)
                batch, size = [], 0
        yield from self._encode(batch)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """Return the ids at which generation should stop: EOS, and the token that ends a reply in the chat template."""
        return [each for each in dict.fromkeys([self.eos_id, self._usual_reply_end]) if each is not None]

    @functools.cached_property
    def _usual_reply_end(self) -> int | None:
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            return self._reply_end(_PROBE_CHAT, 1)
        return None

    def _reply_end(self, chat: Chat, index: int) -> int | None:
        """Return the first special token that the chat template writes after a chat's last turn, cut at `index`."""
        text = self._render(chat, chats.with_placeholder(chat.turns[: index + 1], index))
        [after] = self._ids([text.rpartition(PLACEHOLDER)[2].strip()], False)
        special = self.tokenizer.added_tokens_decoder.keys() - {self.bos_id} | {self.eos_id}
        return next((each for each in after if each in special), None)

    def _with_end_tokens(self, chat: Chat) -> Chat:
        """Add the end token to each reply if the chat template writes none, or the model would never learn to stop."""
        replies = [at for at, turn in enumerate(chat.turns) if turn["role"] == "assistant" and "tool_calls" not in turn]
        if not replies or self._usual_reply_end is not None or self._reply_end(chat, replies[0]) is not None:
            return chat
        if (end := self.tokenizer.eos_token) is None:
            raise ValueError(
                "it ends a reply with no special token, and the tokenizer has no end token, so the model could not "
                "learn to stop. Use a tokenizer with an eos_token"
            )
        turns = list(chat.turns)
        for at in replies:
            turns[at] = turns[at] | {"content": turns[at]["content"].removesuffix(end) + end}
        return chat._replace(turns=turns)

    def _encode(self, batch: list[tuple[str, Content]]) -> Iterator[Document]:
        texts = [_checked(each.text, where) for where, each in batch if isinstance(each, Text)]
        encoded = self._tokenize(texts)
        for where, content in batch:
            if isinstance(content, Text):
                yield self._encode_text(content, next(encoded), where)
            elif isinstance(content, Tokens):
                yield self._encode_tokens(content, where)
            elif content.is_text and self.tokenizer.chat_template is None:
                prompt, completion = (turn["content"] for turn in content.turns)
                document = next(self._encode([(where, Text(prompt + completion, prompt))]))
                yield document._replace(may_split=False)
            else:
                yield self._encode_chat(content, where)

    def _ids(self, texts: list[str], with_special: bool = True) -> list[list[int]]:
        unused = dict.fromkeys(("return_attention_mask", "return_token_type_ids", "verbose"), False)
        return list(self.tokenizer(texts, add_special_tokens=with_special, **unused)["input_ids"]) if texts else []

    def _tokenize(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Yield the ids of each text. Short texts are tokenized in one batch, and long ones in pieces."""
        short = iter(self._ids([text for text in texts if len(text) <= _BATCH_CHARACTERS]))
        for text in texts:
            yield self._in_pieces(text) if len(text) > _BATCH_CHARACTERS else np.array(next(short), np.int32)

    def _in_pieces(self, text: str) -> np.ndarray:
        """Tokenize a long text piece by piece, to the ids that it would get as a whole.

        Each piece begins at a token boundary. It is tokenized with the text before it, whose tokens are then dropped.
        """

        def is_between_tokens(at: int) -> bool:
            before, across = self._ids([text[at - _CONTEXT : at], text[at - _CONTEXT : at + _CONTEXT]], False)
            return before == across[: len(before)]

        cuts = [next(filter(is_between_tokens, itertools.count(at))) for at in range(_PIECE, len(text), _PIECE)]
        spans = itertools.pairwise([0, *cuts, len(text)])
        # A one-letter text shows which special tokens the tokenizer puts before and after any text.
        [bare] = self._ids(["a"], with_special=False)
        [framed] = self._ids(["a"], with_special=True)
        prefix_length = framed.index(bare[0])
        pieces = [np.array(framed[:prefix_length], np.int32)]
        while group := [(max(start - _CONTEXT, 0), start, stop) for start, stop in itertools.islice(spans, 8)]:
            contexts = self._ids([text[first:start] for first, start, _ in group], False)
            extended = self._ids([text[first:stop] for first, _, stop in group], False)
            pieces += [np.array(ids[len(context) :], np.int32) for context, ids in zip(contexts, extended, strict=True)]
        return np.concatenate([*pieces, np.array(framed[prefix_length + len(bare) :], np.int32)])

    def _encode_text(self, content: Text, ids: np.ndarray, where: str) -> Document:
        """Append EOS to a text's ids and, with `replies_only`, mask its prompt."""
        if self.eos_id is not None and ids[-1:].tolist() != [self.eos_id]:
            ids = np.append(ids, np.int32(self.eos_id))
        if not self.replies_only:
            return self._document(ids, None, self.adds_bos)._replace(may_split=True)
        if content.prompt is None:
            raise ValueError(
                f"{where} is one text, with no reply to score. Give conversations, or a template whose last column is "
                "the reply. Or leave loss_on at all."
            )
        return self._document(ids, _after_prompt(next(self._tokenize([content.prompt])), ids), self.adds_bos)

    def _encode_tokens(self, content: Tokens, where: str) -> Document:
        """Check a pre-tokenized row against the vocabulary, and return it unchanged as a document."""
        labels = [label for label in content.labels or () if label != IGNORED_LABEL]
        if outside := [each for each in (*content.input_ids, *labels) if not 0 <= each < self.vocab_size]:
            raise ValueError(
                f"{where} holds the token {outside[0]}, but the tokenizer has only {self.vocab_size}. Use the "
                "tokenizer that made these input_ids."
            )
        if self.replies_only and content.labels is None:
            raise ValueError(f"{where} has no labels that mark a reply. Add them, or leave loss_on at all.")
        given_labels = None if content.labels is None else np.array(content.labels, np.int32)
        masks_nothing = len(labels) == len(content.labels or ())
        return Document(np.array(content.input_ids, np.int32), given_labels, may_split=masks_nothing)

    def _encode_chat(self, chat: Chat, where: str) -> Document:
        if self.tokenizer.chat_template is None:
            raise ValueError("The tokenizer has no chat template. Give data.chat_template, or use an instruct model.")
        try:
            chat = self._with_end_tokens(chat)
            whole = _checked(self._render(chat, chat.turns), "the chat", _MOST_CHAT_CHARACTERS)
            chats.refuse_lost_turns(functools.partial(self._render, chat), chat.turns, whole)
            return self._document(*self._tokenize_chat(chat, whole), True)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{where} does not fit the chat template: {error}") from error

    def _tokenize_chat(self, chat: Chat, whole: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the ids of `whole`, the rendered chat, and a mask of those that are scored, or None if all are."""
        replies = [index for index, turn in enumerate(chat.turns) if turn["role"] == "assistant"]
        # A reply with `weight: 0` is never scored.
        zero_weight = [index for index in replies if chat.turns[index].get("weight") in (0, "0")]
        completion_is_all_replies = chat.prompt_turns and set(range(chat.prompt_turns, len(chat.turns))) <= set(replies)
        if not zero_weight and (completion_is_all_replies or not self.replies_only):
            ids = np.array(self._ids([whole], False)[0])
            is_scored = np.array(True)  # A scalar stands for every token.
        elif not self.tokenizer.is_fast:
            raise ValueError("finding the replies needs a fast tokenizer's offsets. Use one with a tokenizer.json")
        elif not zero_weight and (
            marked := self._marked(self.tokenizer.get_chat_template(None, chat.arguments["tools"]))
        ):
            encoded = self._apply(chat, chat.turns, chat_template=marked, return_assistant_tokens_mask=True)
            ids = np.array(encoded["input_ids"])
            is_scored = np.array(encoded["assistant_masks"], bool)
            # Some templates close the generation marks just before the reply's end token, which must be scored too.
            for stop in np.flatnonzero(is_scored[:-1] & ~is_scored[1:]) + 1:
                if len(near := np.flatnonzero(np.isin(ids[max(stop - 2, 0) : stop + 2], self.stop_ids))):
                    is_scored[stop : stop - 1 + near[0]] = True
        else:
            encoded = self.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids = np.array(encoded["input_ids"])
            stops = np.array(encoded["offset_mapping"])[:, 1]
            is_scored = np.full(len(ids), not self.replies_only)
            for index in replies:
                first, last = chats.reply_span(functools.partial(self._render, chat), chat.turns, index, whole)
                is_scored[(first < stops) & (stops <= last)] = index not in zero_weight
        if self.replies_only and chat.prompt_turns:
            [prompt] = self._ids([self._render(chat, chat.turns[: chat.prompt_turns], True)], False)
            is_scored = is_scored & _after_prompt(prompt, ids)
        return ids, is_scored if is_scored.ndim else None

    @functools.cache  # noqa: B019
    def _marked(self, template: str) -> str | None:
        """Return the template with {% generation %} marks, from TRL if it has none itself, or None if TRL has none."""
        from trl.chat_template_utils import get_training_chat_template, has_generation_markers

        with contextlib.suppress(ValueError):
            if template == self.tokenizer.get_chat_template():
                template = get_training_chat_template(self.tokenizer, require_prefix_preservation=False) or template
        return template if has_generation_markers(template) else None

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Return whether the chat template needs content as a list of parts, as some vision-language models' do."""
        with contextlib.suppress(jinja2.TemplateError):
            return PLACEHOLDER not in self.tokenizer.apply_chat_template(_PROBE_CHAT.turns[:1], tokenize=False)
        return False

    def _apply(self, chat: Chat, turns: list[Turn], **settings: Any) -> Any:
        if self._takes_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return self.tokenizer.apply_chat_template(turns, **settings, **chat.arguments)

    def _render(self, chat: Chat, turns: list[Turn], generation_prompt: bool = False) -> str:
        return str(self._apply(chat, turns, tokenize=False, add_generation_prompt=generation_prompt))

    def _document(self, ids: np.ndarray, is_scored: np.ndarray | None, may_double_bos: bool) -> Document:
        """Build a document from ids and their mask, dropping a doubled BOS if it may have one."""
        ids = ids.astype(np.int32, copy=False)
        labels = None if is_scored is None else np.where(is_scored, ids, np.int32(IGNORED_LABEL))
        document = Document(ids, labels)
        return document.part(1) if may_double_bos and ids[:2].tolist() == [self.bos_id, self.bos_id] else document


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer puts BOS before a text."""
    return bool(tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def _after_prompt(prompt: Iterable[int], ids: np.ndarray) -> np.ndarray:
    """Mask the ids that follow the prompt. Its last token may merge with the reply's first, which is then scored."""
    return np.arange(len(ids)) >= chats.common_prefix_length(prompt, ids)


def _checked(text: str, where: str, most: int = formats.MOST_CHARACTERS) -> str:
    """Return the text, or raise if it is too long or is not valid Unicode."""
    if len(text) > most:
        raise ValueError(f"{where} has over {most:,} characters. Split it into shorter rows.")
    try:
        if not text.isascii():
            text.encode()
    except UnicodeError as error:
        raise ValueError(
            f"{where} is not valid Unicode: it holds a lone surrogate, such as half of an escaped emoji ({error}). "
            "Remove that character."
        ) from None
    return text
