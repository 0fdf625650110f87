"""Train a tokenizer on a corpus, or give one a chat template."""

import math
from collections.abc import Container, Iterator, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_mhc.app.data.chats import Chat
from hf_mhc.app.data.corpus import Corpus, hash_of
from hf_mhc.app.data.encoding import adds_bos
from hf_mhc.app.data.rows import Content, Text

_EOS = "<|endoftext|>"
_MOST_CHARACTERS = 64_000_000
_MOST_FILES = 256
_CHUNK_CHARACTERS = 1 << 20


def train(corpora: Sequence[Corpus], size: int, held_out: Container[int]) -> PreTrainedTokenizerFast:
    """Train a byte-level BPE tokenizer of `size` tokens, skipping the rows whose `hash_of_text` is in `held_out`."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[_EOS], initial_alphabet=alphabet)
    trainer.show_progress = False
    bpe.train_from_iterator(_sample(corpora, held_out), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=_EOS)


def set_chat_template(tokenizer: PreTrainedTokenizerBase, template: str) -> None:
    """Give the tokenizer a chat template, with BOS in front if the tokenizer adds BOS and the template does not."""
    # BOS goes into the template itself, so that chats begin alike in training and in inference.
    lacks_bos = adds_bos(tokenizer) and "bos_token" not in template and tokenizer.bos_token not in template
    tokenizer.chat_template = "{{ bos_token }}" + template if lacks_bos else template


def hash_of_text(where: str, content: Content) -> int:
    """Hash what a new tokenizer would learn from a row."""
    return hash_of(ascii(_texts(where, content)).encode())


def _texts(where: str, content: Content) -> list[str]:
    if not isinstance(content, Text | Chat):
        raise ValueError(f"{where} holds input_ids. Give the tokenizer that made them as model.tokenizer.")
    return [content.text] if isinstance(content, Text) else [turn["content"] for turn in content.turns]


def _sample(corpora: Sequence[Corpus], held_out: Container[int]) -> Iterator[str]:
    """Yield an equal share of text from the beginning of each file. A short file leaves its share to the later ones."""
    parts = [(corpus, part) for corpus in corpora for part in corpus.files.parts]
    parts = parts[:: math.ceil(len(parts) / _MOST_FILES)]
    remaining = _MOST_CHARACTERS
    for number, (corpus, part) in enumerate(parts):
        for_later_files = remaining - remaining // (len(parts) - number)
        for where, content in corpus.contents([part]):
            if hash_of_text(where, content) in held_out:
                continue
            for text in _texts(where, content):
                share = text[: remaining - for_later_files].encode(errors="replace").decode()
                yield from (share[at : at + _CHUNK_CHARACTERS] for at in range(0, len(share), _CHUNK_CHARACTERS))
                remaining = max(for_later_files, remaining - len(text))
            if remaining == for_later_files:
                break
