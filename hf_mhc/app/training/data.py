"""A recipe's tokenizer, its training and held-out data, and the steps that its budget comes to."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.tokenization_utils_base import FULL_TOKENIZER_FILE

from hf_mhc import migrations
from hf_mhc.app import pretrained
from hf_mhc.app.cluster import layout
from hf_mhc.app.data import corpus, files, stream, tokenizer
from hf_mhc.app.data.corpus import HELD_OUT_STEP, MOST_HELD_OUT, Corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.rows import Content
from hf_mhc.app.data.sequences import SequenceFormat, Sequences, facts_of
from hf_mhc.app.data.stream import SourceReader, Stream
from hf_mhc.app.recipe import DataSource, Recipe
from hf_mhc.app.training import checkpoints

Rows = list[tuple[str, Content]]  # Each row comes after its place.

_LOGGER = logging.getLogger(__name__)
# With `max_eval_rows`, a held-out source may be huge, so at most this many further rows are looked for in training.
_MOST_COMPARED = 20_000


class Data:
    """A recipe's data, in which no row is trained on that has the tokens of a held-out row.

    `earlier` is the checkpoint to resume, or a folder with the tokenizer that the recipe has trained. The `reserved`
    sources are those that other runs of a comparison are measured on, and their rows are not trained on either.
    """

    train: Sequences | Stream

    def __init__(
        self, recipe: Recipe, args: TrainingArguments, earlier: Path | None = None, reserved: Sequence[DataSource] = ()
    ) -> None:
        self.section = data = recipe.data
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self.shape = SequenceFormat(data.max_length, data.pack, data.isolate_documents)
        self._most_rows = data.max_eval_rows and max(data.max_eval_rows, _MOST_COMPARED)
        record = checkpoints.record(earlier) if earlier and checkpoints.is_whole(earlier) else {}
        self._was_by_place = migrations.has_first_data_rules(record)
        # The hashes of the rows that are held out of `data.train`: of their tokens, or in a stream of their contents.
        self.chosen: list[int] | None = [] if data.eval else record.get("held_out")
        self._find_files(reserved)
        streamed_rows = self._choose_in_stream() if data.streaming and not data.eval else []
        self.tokenizer, places = self._tokenizer(recipe, earlier, streamed_rows)
        if (template := data.chat_template_text()) is not None:
            tokenizer.set_chat_template(self.tokenizer, template)
        self.encoder = Encoder(self.tokenizer, data.loss_on == "replies")

        of_eval, of_reserved = (
            corpus.tokenized(each, self.encoder, self._most_rows) if each else None
            for each in (self.eval_corpora, self._reserved)
        )
        if shared := len(np.intersect1d(_hashes(of_eval), _hashes(of_reserved))):
            raise ValueError(
                f"compare.validation shares rows with data.eval ({shared} of them), so the rates would be chosen on "
                "the data that is reported. Remove those rows from one of the two."
            )
        self._dropped = {*_hashes(of_reserved), *(() if self.evaluates_on_training_data else _hashes(of_eval))}
        documents, order = self._stream(args, streamed_rows) if data.streaming else self._read(places)
        if of_eval is not None:
            documents, order = of_eval, np.arange(len(of_eval))
        elif not len(order):
            raise ValueError(f"{data.train} has no row to hold out that the model has not seen. Set data.eval.")
        self.held_out = Sequences(documents, self.shape, order[: data.max_eval_rows])
        self.held_out.warn()
        ranges = [each.ranges for each in (self.train, self.held_out) if isinstance(each, Sequences)]
        self.longest = data.max_length if data.streaming else int(np.diff(np.concatenate(ranges)).max())
        if self.evaluates_on_training_data:
            _LOGGER.warning("eval_loss is a loss on rows of data.train, so it will be too low for new text.")

    def steps(self, args: TrainingArguments, budget: int | None) -> int:
        """Return the number of steps in the whole run."""
        if budget or args.max_steps > 0:
            return math.ceil(budget / self.tokens_a_step(args)) if budget else int(args.max_steps)
        assert isinstance(self.train, Sequences)  # A recipe with a stream has one of the two.
        return math.ceil(args.num_train_epochs * math.ceil(len(self.train) / layout.sequences_a_step(args)))

    def tokens_a_step(self, args: TrainingArguments) -> float:
        """Return a step's mean number of tokens, without padding. It is the same in every process and resume."""
        rows = layout.sequences_a_step(args)
        if isinstance(self.train, Sequences):
            return self.train.tokens / math.ceil(len(self.train) / rows)
        return float(rows * (self.shape.max_length if self.shape.pack else self.lane(0, 1, "").mean_length()))

    def lane(self, number: int, count: int, seed: str | None = None) -> Stream:
        """Open one of `count` streams that share out the rows."""
        feeds = [SourceReader(group, self.encoder, self.shape, number, count) for group in self._groups]
        for feed in feeds:
            feed.dropped, feed.taken = self._dropped, self._taken
        return Stream(feeds, self.section.shuffle_buffer, f"{self.seed} {number}" if seed is None else seed)

    def _find_files(self, reserved: Sequence[DataSource]) -> None:
        """Open the corpora. Training passes over held-out sources, unless the user has named no others for it."""
        data, sources = self.section, self.section.sources("train")
        reading = data.loss_on == "replies", data.streaming
        self.eval_corpora, others = ([Corpus(each, *reading) for each in x] for x in (data.sources("eval"), reserved))
        self._reserved = others if _not_among(sources, others) else []
        apart = _not_among(sources, self.eval_corpora)
        self.evaluates_on_training_data = not apart
        held_out = [Path(part).resolve() for each in self.eval_corpora for part in each.local_parts]
        self.corpora = [Corpus(each, *reading, held_out) for each in apart or sources]
        self._groups = [[each] for each in self.corpora] if self.corpora[0].source.weight else [self.corpora]
        # By the first rules, a place in a stream counted the held-out files too.
        passes_over = any(files.HELD_OUT in each.found.passed_over.values() for each in self.corpora)
        self.restarts_stream = self._was_by_place and (passes_over or len(self.corpora) < len(sources))

    def _tokenizer(
        self, recipe: Recipe, earlier: Path | None, streamed_rows: Rows
    ) -> tuple[PreTrainedTokenizerBase, np.ndarray | None]:
        """Load or train the tokenizer. Also return the places of held-out rows, if they had to be chosen before it."""
        section = recipe.model
        if section.tokenizer or section.config is None:
            return pretrained.load_tokenizer(str(section.tokenizer or section.name_or_path)), None
        of_eval = () if self.evaluates_on_training_data else corpus.contents(self.eval_corpora, self._most_rows)
        rows = itertools.chain(streamed_rows, of_eval, corpus.contents(self._reserved, self._most_rows))
        unseen, places = set(itertools.starmap(tokenizer.hash_of_text, rows)), None
        if self.chosen is None and not self._was_by_place:
            hashes = np.fromiter(itertools.starmap(tokenizer.hash_of_text, corpus.contents(self.corpora)), np.int64)
            places = _places_to_hold_out(hashes, unseen)
            unseen.update(hashes[places].tolist())
        if earlier is not None and (earlier / FULL_TOKENIZER_FILE).is_file():
            return pretrained.load_tokenizer(str(earlier)), places
        return tokenizer.train(self.corpora, section.config["vocab_size"], unseen), places

    def _read(self, places: np.ndarray | None) -> tuple[datasets.Dataset, np.ndarray]:
        """Set `train`, and return its documents with the places of those that are held out."""
        documents = corpus.tokenized(self.corpora, self.encoder)
        hashes, order = _hashes(documents), np.arange(len(documents))
        if not self.section.eval:
            if len(documents) < 2:
                raise ValueError(f"{self.section.train} has one row, so none can be held out. Set data.eval.")
            order = np.random.default_rng(0).permutation(order)
            if (hashes == hashes[0]).all():
                self.chosen, self.evaluates_on_training_data = hashes[:1].tolist(), True
            elif self._was_by_place:
                self.chosen = migrations.held_out_by_place(hashes[order].tolist(), is_streamed=False)
            elif self.chosen is None:
                self.chosen = hashes[_places_to_hold_out(hashes, self._dropped) if places is None else places].tolist()
        is_dropped, is_chosen = (np.isin(hashes[order], list(each or ())) for each in (self._dropped, self.chosen))
        kept = order[~is_dropped if self.evaluates_on_training_data else ~(is_dropped | is_chosen)]
        if not len(kept):
            raise ValueError(f"All rows of {self.section.train} are held out. {stream.OTHER_ROWS_OR_BOTH}")
        self.train = Sequences(documents, self.shape, kept)
        self.train.losses["dropped"] = int(is_dropped.sum())
        self.train.warn()
        return documents, _distinct(hashes, order[is_chosen])

    def _choose_in_stream(self) -> Rows:
        """Return every tenth distinct row at the start of each feed's first file, or those that a checkpoint names."""
        starts = {group[0]: [each for each, _ in stream.first_rows(group[0])] for group in self._groups}
        # A source that is one row over and over has none to spare.
        several = {group[0] for group in self._groups if sum(len(each.found.parts) for each in group) > 1}
        varied = {first: each for first, each in starts.items() if first in several or len(set(each) - {None}) > 1}
        starts, self.evaluates_on_training_data = varied or starts, not varied
        if self._was_by_place:
            self.chosen = [each for hashes in starts.values() for each in migrations.held_out_by_place(hashes, True)]
        elif self.chosen is None:
            distinct = (list(dict.fromkeys(filter(None, hashes))) for hashes in starts.values())
            self.chosen = [each for hashes in distinct for each in hashes[::HELD_OUT_STEP]]
        chosen = set(self.chosen)
        found = ({each: row for each, row in stream.first_rows(first) if each in chosen}.values() for first in starts)
        return list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*found))))

    def _stream(self, args: TrainingArguments, rows: Rows) -> tuple[datasets.Dataset | None, np.ndarray]:
        """Set `train`, and return the documents of the `rows` that are held out of it, with their places."""
        documents = corpus.in_memory(self.encoder.documents(rows)) if rows else None
        self._taken = set(() if self.evaluates_on_training_data else _hashes(documents))
        self.train = self.lane(layout.data_rank(args), layout.data_size(args))
        return documents, np.flatnonzero(~np.isin(_hashes(documents), list(self._dropped)))


def _not_among(sources: Iterable[DataSource], corpora: Sequence[Corpus]) -> list[DataSource]:
    """Return the sources that are neither a file of these corpora nor the same split on the Hub."""

    def name(source: DataSource) -> object:
        is_on_hub = files.is_on_hub(source)
        return (source.source, source.subset, source.split) if is_on_hub else Path(source.source).expanduser().resolve()

    names = {name(each.source) for each in corpora if not each.local_parts}
    names |= {Path(part).resolve() for each in corpora for part in each.local_parts}
    return [each for each in sources if name(each) not in names]


def _hashes(documents: datasets.Dataset | None) -> np.ndarray:
    return np.empty(0, np.int64) if documents is None else facts_of(documents)[:, 3]


def _distinct(hashes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return `order` without the places whose hash has come earlier in it."""
    return order[np.sort(np.unique(hashes[order], return_index=True)[1])]


def _places_to_hold_out(hashes: np.ndarray, dropped: Iterable[int]) -> np.ndarray:
    """Draw a tenth of the distinct rows that are not dropped, and always the same ones."""
    order = np.random.default_rng(0).permutation(len(hashes))
    distinct = _distinct(hashes, order[~np.isin(hashes[order], list(dropped))])
    return distinct[: np.clip(len(distinct) // HELD_OUT_STEP, 1, MOST_HELD_OUT)]
