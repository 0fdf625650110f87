"""Train a tokenizer on a corpus, or give one a chat template."""

from collections.abc import Container, Iterator, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_mhc.app.data.chats import Chat
from hf_mhc.app.data.corpus import Corpus, hash_of
from hf_mhc.app.data.encoding import adds_begin
from hf_mhc.app.data.rows import Content, Text

_END = "<|endoftext|>"
_MOST_CHARACTERS, _MOST_FILES, _PIECE = 64_000_000, 256, 1 << 20


def train(corpora: Sequence[Corpus], size: int, held_out: Container[int]) -> PreTrainedTokenizerFast:
    """Train a byte-level BPE on an equal share of the start of each file, without the rows of those hashes."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet)
    trainer.show_progress = False
    core.train_from_iterator(_sample(corpora, held_out), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END)


def set_chat_template(tokenizer: PreTrainedTokenizerBase, given: str) -> None:
    # In the template itself, so that chats begin alike in training and afterwards.
    lacks_begin = adds_begin(tokenizer) and "bos_token" not in given and tokenizer.bos_token not in given
    tokenizer.chat_template = "{{ bos_token }}" + given if lacks_begin else given


def hash_of_text(where: str, content: Content) -> int:
    """Hash what a new tokenizer would learn from a row."""
    return hash_of(ascii(_texts(where, content)).encode())


def _texts(where: str, content: Content) -> list[str]:
    if not isinstance(content, Text | Chat):
        raise ValueError(f"{where} holds input_ids. Give the tokenizer that made them as model.tokenizer.")
    return [content.text] if isinstance(content, Text) else [turn["content"] for turn in content.turns]


def _sample(corpora: Sequence[Corpus], held_out: Container[int]) -> Iterator[str]:
    parts = [(corpus, part) for corpus in corpora for part in corpus.found.parts]
    parts, left = parts[:: -(-len(parts) // _MOST_FILES)], _MOST_CHARACTERS
    for number, (corpus, part) in enumerate(parts):
        keep = left - left // (len(parts) - number)
        for where, content in corpus.contents([part]):
            if hash_of_text(where, content) in held_out:
                continue
            for text in _texts(where, content):
                share = text[: left - keep].encode(errors="replace").decode()
                yield from (share[at : at + _PIECE] for at in range(0, len(share), _PIECE))
                left = max(keep, left - len(text))
            if left == keep:
                break
