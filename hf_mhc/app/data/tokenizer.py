"""Train a tokenizer on a corpus, or give one a chat template."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_mhc.app.data.chats import Chat
from hf_mhc.app.data.corpus import Corpus
from hf_mhc.app.data.encoding import adds_begin
from hf_mhc.app.data.rows import Text

_END = "<|endoftext|>"
_MOST_CHARACTERS, _MOST_FILES = 64_000_000, 256


def train(corpora: Sequence[Corpus], size: int) -> PreTrainedTokenizerFast:
    """A byte-level BPE, from an equal share of the start of each file."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(_sample(corpora), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END)


def set_chat_template(tokenizer: Any, given: str) -> None:
    """`given` is a Jinja template, or the name of a file that holds one."""
    if "{%" not in given and "{{" not in given:
        if not (path := Path(given).expanduser()).is_file():
            raise ValueError(f"The chat template {given!r} is neither Jinja nor a file. Give one or the other.")
        given = path.read_text(encoding="utf-8-sig")
    # In the template itself, so that chats begin alike in training and afterwards.
    lacks_begin = adds_begin(tokenizer) and "bos_token" not in given and tokenizer.bos_token not in given
    tokenizer.chat_template = "{{ bos_token }}" * lacks_begin + given


def _sample(corpora: Sequence[Corpus]) -> Iterator[str]:
    parts = [(corpus, index) for corpus in corpora for index in range(len(corpus.found.parts))]
    parts, left = parts[:: -(-len(parts) // _MOST_FILES)], _MOST_CHARACTERS
    for number, (corpus, index) in enumerate(parts):
        keep = left - left // (len(parts) - number)
        for where, content in corpus.template.contents(corpus.reader(index)):
            if not isinstance(content, Text | Chat):
                raise ValueError(f"{where} holds input_ids. Give the tokenizer that made them as model.tokenizer.")
            texts = [content.text] if isinstance(content, Text) else [str(turn["content"]) for turn in content.turns]
            for text in texts:
                yield text[: left - keep].encode(errors="replace").decode()
                left = max(keep, left - len(text))
            if left == keep:
                break
