"""A recipe's tokenizer, its training and held-out data, and the steps that its budget comes to."""

import itertools
import logging
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.tokenization_utils_base import FULL_TOKENIZER_FILE

from hf_mhc.app import pretrained
from hf_mhc.app.cluster import layout
from hf_mhc.app.data import corpus, tokenizer
from hf_mhc.app.data.corpus import HELD_OUT_STEP, MOST_HELD_OUT, Corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.sequences import Sequences, Shape, facts_of
from hf_mhc.app.data.stream import Feed, Stream
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import checkpoints

_LOGGER = logging.getLogger(__name__)


class Data:
    """A tokenizer that the recipe trains, and the choice of held-out rows, come from the folder `earlier` if it can."""

    train: Sequences | Stream
    _unseen: Sequence[Collection[int]] = ()  # For each feed of a stream, the hashes of its held-out rows.

    def __init__(self, recipe: Recipe, args: TrainingArguments, earlier: Path | None = None) -> None:
        self.section = data = recipe.data
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self.shape = Shape(data.max_length, data.pack, data.isolate_documents, data.version)
        self.eval_corpora = [Corpus(each, data.loss_on == "replies", data.streaming) for each in data.sources("eval")]
        held_out = [Path(part).resolve() for each in self.eval_corpora for part in each.local_parts if data.version > 1]
        apart = [each for each in data.sources("train") if Path(each.source).resolve() not in held_out]
        sources = apart or data.sources("train")
        self.corpora = [Corpus(each, data.loss_on == "replies", data.streaming, held_out) for each in sources]
        self.tokenizer = _tokenizer(recipe, self.corpora, earlier)
        self.encoder = Encoder(self.tokenizer, data.loss_on == "replies")
        # The hashes of the rows that are held out of `data.train`, once they have been chosen.
        chosen = checkpoints.record(earlier).get("held_out") if earlier and data.version > 1 else None
        self.chosen: list[int] | None = [] if data.eval else chosen
        documents, order = self._stream(args) if data.streaming else self._read()
        if data.eval:
            documents = corpus.tokenized(self.eval_corpora, self.encoder, data.max_eval_rows)
            order = np.arange(len(documents))
        elif not len(order):
            raise ValueError(f"{data.train} has no row to hold out that the model has not seen. Set data.eval.")
        self.held_out = Sequences(documents, self.shape, order[: data.max_eval_rows])
        self.held_out.warn()
        ranges = [each.ranges for each in (self.train, self.held_out) if isinstance(each, Sequences)]
        self.longest = data.max_length if data.streaming else int(np.diff(np.concatenate(ranges)).max())
        if not apart or np.isin(self.held_out.hashes, getattr(self.train, "hashes", ())).any():
            _LOGGER.warning("Some held-out rows are in data.train too, so the held-out loss will be too low.")

    def steps(self, args: TrainingArguments, budget: int | None) -> int:
        """Those of the whole run."""
        if budget or args.max_steps > 0:
            return math.ceil(budget / self.tokens_a_step(args)) if budget else int(args.max_steps)
        assert isinstance(self.train, Sequences)  # A recipe with a stream has one of the two.
        return math.ceil(args.num_train_epochs * math.ceil(len(self.train) / layout.sequences_a_step(args)))

    def tokens_a_step(self, args: TrainingArguments) -> float:
        """On average, without padding. It is the same in every process, and after a resume."""
        rows = layout.sequences_a_step(args)
        if isinstance(self.train, Sequences):
            return self.train.tokens / math.ceil(len(self.train) / rows)
        return float(rows * (self.shape.max_length if self.shape.pack else self.lane(0, 1, "").mean_length()))

    def lane(self, number: int, count: int, seed: str | None = None) -> Stream:
        """One of `count` streams that share out the rows."""
        groups = [[each] for each in self.corpora] if self.corpora[0].source.weight else [self.corpora]
        feeds = [Feed(group, self.encoder, self.shape, number, count) for group in groups]
        for feed, held_out in zip(feeds, self._unseen, strict=False):
            feed.held_out = held_out
        return Stream(feeds, self.section.shuffle_buffer, f"{self.seed} {number}" if seed is None else seed)

    def _read(self) -> tuple[datasets.Dataset, np.ndarray]:
        """Sets `train`, and gives the rows that it leaves out."""
        documents = corpus.tokenized(self.corpora, self.encoder)
        hashes, order = facts_of(documents)[:, 3], np.arange(len(documents))
        if len(documents) < 2 and not self.section.eval:
            raise ValueError(f"{self.section.train} has one row, so none can be held out. Add rows, or set data.eval.")
        # Copies of a row are held out with it, unless there is nothing else.
        hashes = hashes if self.shape.version > 1 and len(set(hashes)) > 1 else order
        order = order if self.section.eval else np.random.default_rng(0).permutation(order)
        distinct = order[np.sort(np.unique(hashes[order], return_index=True)[1])]
        if self.chosen is None:
            self.chosen = hashes[distinct[: np.clip(len(distinct) // HELD_OUT_STEP, 1, MOST_HELD_OUT)]].tolist()
        self.train = Sequences(documents, self.shape, order[~np.isin(hashes[order], self.chosen)])
        self.train.warn()
        return documents, distinct[np.isin(hashes[distinct], self.chosen)]

    def _stream(self, args: TrainingArguments) -> tuple[datasets.Dataset | None, np.ndarray]:
        self.train = self.lane(layout.data_rank(args), layout.data_size(args))
        found = [feed.hold_out(self.chosen) for feed in self.train.feeds if not self.section.eval]
        self.chosen = self.chosen or [key for rows in found for key in rows]
        for feed in self.train.feeds:  # Sources may have rows in common.
            feed.held_out = feed.held_out and set(self.chosen)
        self._unseen = [feed.held_out for feed in self.train.feeds]
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*(rows.values() for rows in found)))
        rows = list(filter(None, in_turn))[: self.section.max_eval_rows]
        return corpus.in_memory(self.encoder.documents(rows)) if rows else None, np.arange(len(rows))


def _tokenizer(recipe: Recipe, corpora: list[Corpus], earlier: Path | None) -> PreTrainedTokenizerBase:
    section = recipe.model
    if section.tokenizer or section.config is None:
        found = pretrained.load_tokenizer(str(section.tokenizer or section.name_or_path))
    elif earlier is not None and (earlier / FULL_TOKENIZER_FILE).is_file():
        found = pretrained.load_tokenizer(str(earlier))
    else:
        found = tokenizer.train(corpora, section.config["vocab_size"])
    if (template := recipe.data.chat_template_text()) is not None:
        tokenizer.set_chat_template(found, template)
    return found
