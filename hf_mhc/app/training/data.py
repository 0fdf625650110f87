"""A recipe's tokenizer, its training and held-out data, and the steps that its budget comes to."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainingArguments
from transformers.tokenization_utils_base import FULL_TOKENIZER_FILE

from hf_mhc.app import pretrained
from hf_mhc.app.data import corpus, stream, tokenizer
from hf_mhc.app.data.corpus import HELD_OUT_SHARE, MOST_HELD_OUT, Corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.sequences import Sequences, Shape
from hf_mhc.app.recipe import Recipe


class Data:
    """A tokenizer that the recipe trains is taken from the folder `trained_earlier`, if that has one."""

    train: Sequences | stream.Stream
    held_out: Sequences

    def __init__(self, recipe: Recipe, args: TrainingArguments, trained_earlier: Path | None = None) -> None:
        self.section = data = recipe.data
        self.shape, replies_only = Shape(data.max_length, data.pack, data.isolate_documents), data.loss_on == "replies"
        self.corpora, self.eval_corpora = (
            [Corpus(source, replies_only, data.streaming) for source in data.sources(part)]
            for part in ("train", "eval")
        )
        self.tokenizer = _tokenizer(recipe, self.corpora, trained_earlier)
        self.encoder = Encoder(self.tokenizer, replies_only)
        if self.eval_corpora:
            self.held_out = Sequences(corpus.tokenized(self.eval_corpora, self.encoder, data.max_eval_rows), self.shape)
        if data.streaming:
            self._stream(args)
        else:
            self._read()
        self.held_out.warn()

    def steps(self, args: TrainingArguments, budget: int | None) -> int:
        """Those of the whole run."""
        if budget:
            return math.ceil(budget / self.tokens_a_step(args))
        if args.max_steps > 0:
            return int(args.max_steps)
        batches = math.ceil(len(self.train) / args.train_batch_size / args.world_size)
        return math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))

    def tokens_a_step(self, args: TrainingArguments) -> float:
        """On average, without padding. It is the same in every process, and after a resume."""
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if isinstance(self.train, Sequences):
            return self.train.tokens / math.ceil(len(self.train) / rows)
        return float(rows * (self.shape.max_length if self.shape.pack else self._new_stream(0, 1, "").mean_length()))

    def _read(self) -> None:
        documents, order = corpus.tokenized(self.corpora, self.encoder), None
        if not self.eval_corpora:
            if len(documents) < 2:
                raise ValueError(
                    f"{self.section.train} has a single row, so none can be held out. Add rows, or set data.eval."
                )
            size = max(1, min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(documents))))
            held_out, order = np.split(np.random.default_rng(0).permutation(len(documents)), [size])
            self.held_out = Sequences(documents, self.shape, held_out[: self.section.max_eval_rows])
        self.train = Sequences(documents, self.shape, order)
        self.train.warn()

    def _stream(self, args: TrainingArguments) -> None:
        seed = args.seed if args.data_seed is None else args.data_seed
        self.train = self._new_stream(args.process_index, args.world_size, f"{seed} {args.process_index}")
        if not self.eval_corpora:
            by_feed = itertools.zip_longest(*(stream.held_out_rows(group[0]) for group in self._groups()))
            rows = itertools.islice(filter(None, itertools.chain.from_iterable(by_feed)), self.section.max_eval_rows)
            self.held_out = Sequences(corpus.in_memory(self.encoder.documents(rows)), self.shape)

    def _new_stream(self, rank: int, processes: int, seed: str) -> stream.Stream:
        holds_out = not self.eval_corpora
        feeds = [stream.Feed(group, self.encoder, self.shape, holds_out, rank, processes) for group in self._groups()]
        return stream.Stream(feeds, self.section.shuffle_buffer, seed)

    def _groups(self) -> list[list[Corpus]]:
        return [[each] for each in self.corpora] if self.corpora[0].source.weight else [self.corpora]


def _tokenizer(recipe: Recipe, corpora: list[Corpus], trained_earlier: Path | None) -> Any:
    section = recipe.model
    if section.tokenizer or section.config is None:
        found = pretrained.load_tokenizer(str(section.tokenizer or section.name_or_path))
    elif trained_earlier is not None and (trained_earlier / FULL_TOKENIZER_FILE).is_file():
        found = pretrained.load_tokenizer(str(trained_earlier))
    else:
        found = tokenizer.train(corpora, section.config["vocab_size"])
    if recipe.data.chat_template is not None:
        tokenizer.set_chat_template(found, recipe.data.chat_template)
    return found
