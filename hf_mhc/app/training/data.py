"""A recipe's tokenizer, its training and held-out data, and the number of steps that its budget allows."""

import functools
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
from hf_mhc.app.data import corpus, files, streaming, tokenizer
from hf_mhc.app.data.corpus import HELD_OUT_STEP, MOST_HELD_OUT, Corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.rows import Content
from hf_mhc.app.data.sequences import SequenceFormat, Sequences, facts_of
from hf_mhc.app.data.streaming import SourceReader, StreamingDataset
from hf_mhc.app.recipe import DataSource, Recipe
from hf_mhc.app.training import checkpoints

Rows = list[tuple[str, Content]]  # Pairs of a row's location and its content.

_LOGGER = logging.getLogger(__name__)
# A held-out source may be huge. With `max_eval_rows`, only this many of its rows are looked for in the training data.
_MOST_COMPARED = 20_000


class RecipeData:
    """A recipe's data, in which no training row has the same tokens as a held-out row.

    `resume_from` is the checkpoint to resume, or a folder with the tokenizer that the recipe has trained. `reserved`
    lists the sources that other runs of a comparison are evaluated on, whose rows are not trained on either.
    """

    train: Sequences | StreamingDataset

    def __init__(
        self,
        recipe: Recipe,
        args: TrainingArguments,
        resume_from: Path | None = None,
        reserved: Sequence[DataSource] = (),
    ) -> None:
        self.section = data = recipe.data
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self.format = SequenceFormat(data.max_length, data.pack, data.isolate_documents)
        self._most_rows = data.max_eval_rows and max(data.max_eval_rows, _MOST_COMPARED)
        record = checkpoints.record(resume_from) if resume_from and checkpoints.is_complete(resume_from) else {}
        # Old checkpoints (see `migrations`) chose their held-out rows by position, and did not record them.
        self._held_out_by_position = migrations.is_data_version_1(record)
        # The hashes of the rows that are held out of `data.train`: of their tokens or, when streaming, of their
        # contents. It is None until they have been chosen.
        self.held_out_hashes: list[int] | None = [] if data.eval else record.get("held_out")
        self._find_files(reserved)
        streamed_rows = self._choose_streamed_rows() if data.streaming and not data.eval else []
        self.tokenizer, indices = self._tokenizer(recipe, resume_from, streamed_rows)
        if (template := data.chat_template_text()) is not None:
            tokenizer.set_chat_template(self.tokenizer, template)
        self.encoder = Encoder(self.tokenizer, data.loss_on == "replies")

        eval_documents = self._tokenized(self.eval_corpora)
        reserved_documents = self._tokenized(self._reserved)
        if shared := len(np.intersect1d(_hashes(eval_documents), _hashes(reserved_documents))):
            raise ValueError(
                f"compare.validation shares rows with data.eval ({shared} of them), so the rates would be chosen on "
                "the data that is reported. Remove those rows from one of the two."
            )
        # Training rows with these hashes are dropped.
        self._eval_hashes = set(_hashes(reserved_documents))
        if not self.evaluates_on_training_data:
            self._eval_hashes.update(_hashes(eval_documents))
        documents, order = self._open_streaming(args, streamed_rows) if data.streaming else self._read(indices)
        if eval_documents is not None:
            documents = eval_documents
            order = np.arange(len(documents))
        elif not len(order):
            raise ValueError(f"{data.train} has no row to hold out that the model has not seen. Set data.eval.")
        self.held_out = Sequences(documents, self.format, order[: data.max_eval_rows])
        self.held_out.warn()
        ranges = [each.ranges for each in (self.train, self.held_out) if isinstance(each, Sequences)]
        self.longest = data.max_length if data.streaming else int(np.diff(np.concatenate(ranges)).max())
        if self.evaluates_on_training_data:
            _LOGGER.warning("eval_loss is a loss on rows of data.train, so it will be too low for new text.")

    def steps(self, args: TrainingArguments, budget: int | None) -> int:
        """Return the number of steps in the whole run."""
        if budget:
            return math.ceil(budget / self.tokens_per_step(args))
        if args.max_steps > 0:
            return int(args.max_steps)
        assert isinstance(self.train, Sequences)  # A recipe that streams must set one of the two.
        return math.ceil(args.num_train_epochs * math.ceil(len(self.train) / layout.global_batch_size(args)))

    def tokens_per_step(self, args: TrainingArguments) -> float:
        """Return a step's mean number of tokens, without padding. It is the same in every process and resume."""
        rows = layout.global_batch_size(args)
        if isinstance(self.train, Sequences):
            return self.train.tokens / math.ceil(len(self.train) / rows)
        return float(rows * (self.format.max_length if self.format.pack else self.open_shard(0, 1, "").mean_length()))

    def open_shard(self, index: int, count: int, seed: str | None = None) -> StreamingDataset:
        """Open one of `count` streaming datasets that divide the training rows between them."""
        sources = [SourceReader(group, self.encoder, self.format, index, count) for group in self._groups]
        for source in sources:
            source.eval_hashes = self._eval_hashes
            source.held_out_hashes = self._held_out_token_hashes
        return StreamingDataset(sources, self.section.shuffle_buffer, f"{self.seed} {index}" if seed is None else seed)

    def _tokenized(self, corpora: Sequence[Corpus]) -> datasets.Dataset | None:
        return corpus.tokenized(corpora, self.encoder, self._most_rows) if corpora else None

    def _find_files(self, reserved: Sequence[DataSource]) -> None:
        """Open the corpora. Training skips the sources that are also held out, unless it has no others."""
        data = self.section
        sources = data.sources("train")
        open_corpus = functools.partial(Corpus, replies_only=data.loss_on == "replies", streaming=data.streaming)
        self.eval_corpora = [open_corpus(source) for source in data.sources("eval")]
        reserved_corpora = [open_corpus(source) for source in reserved]
        self._reserved = reserved_corpora if _not_among(sources, reserved_corpora) else []
        training_only = _not_among(sources, self.eval_corpora)
        self.evaluates_on_training_data = not training_only
        held_out = [Path(part).resolve() for each in self.eval_corpora for part in each.local_parts]
        self.corpora = [open_corpus(source, held_out=held_out) for source in training_only or sources]
        # Each weighted source is streamed by itself, and sources without weights are streamed as one.
        self._groups = [[each] for each in self.corpora] if self.corpora[0].source.weight else [self.corpora]
        # An old checkpoint's streaming position counted held-out files too, so it is void if any are now skipped.
        skips_files = any(files.HELD_OUT in each.files.skipped.values() for each in self.corpora)
        self.restarts_streaming = self._held_out_by_position and (skips_files or len(self.corpora) < len(sources))

    def _tokenizer(
        self, recipe: Recipe, resume_from: Path | None, streamed_rows: Rows
    ) -> tuple[PreTrainedTokenizerBase, np.ndarray | None]:
        """Load or train the tokenizer. Also return the held-out rows' indices, if they had to be chosen to train it."""
        section = recipe.model
        if section.tokenizer or section.config is None:
            return pretrained.load_tokenizer(str(section.tokenizer or section.name_or_path)), None
        eval_rows = () if self.evaluates_on_training_data else corpus.contents(self.eval_corpora, self._most_rows)
        rows = itertools.chain(streamed_rows, eval_rows, corpus.contents(self._reserved, self._most_rows))
        unseen = set(itertools.starmap(tokenizer.hash_of_text, rows))
        indices = None
        if self.held_out_hashes is None and not self._held_out_by_position:
            hashes = np.fromiter(itertools.starmap(tokenizer.hash_of_text, corpus.contents(self.corpora)), np.int64)
            indices = _indices_to_hold_out(hashes, unseen)
            unseen.update(hashes[indices].tolist())
        if resume_from is not None and (resume_from / FULL_TOKENIZER_FILE).is_file():
            return pretrained.load_tokenizer(str(resume_from)), indices
        return tokenizer.train(self.corpora, section.config["vocab_size"], unseen), indices

    def _read(self, indices: np.ndarray | None) -> tuple[datasets.Dataset, np.ndarray]:
        """Set `train`, and return all documents with the indices of those that are held out."""
        documents = corpus.tokenized(self.corpora, self.encoder)
        hashes = _hashes(documents)
        order = np.arange(len(documents))
        if not self.section.eval:
            if len(documents) < 2:
                raise ValueError(f"{self.section.train} has one row, so none can be held out. Set data.eval.")
            order = np.random.default_rng(0).permutation(order)
            if (hashes == hashes[0]).all():  # Data that is one row over and over has none to spare.
                self.held_out_hashes = hashes[:1].tolist()
                self.evaluates_on_training_data = True
            elif self._held_out_by_position:
                self.held_out_hashes = migrations.legacy_held_out(hashes[order].tolist(), is_streamed=False)
            elif self.held_out_hashes is None:
                if indices is None:
                    indices = _indices_to_hold_out(hashes, self._eval_hashes)
                self.held_out_hashes = hashes[indices].tolist()
        is_dropped = np.isin(hashes[order], list(self._eval_hashes))
        is_held_out = np.isin(hashes[order], self.held_out_hashes or [])
        kept = order[~is_dropped if self.evaluates_on_training_data else ~(is_dropped | is_held_out)]
        if not len(kept):
            raise ValueError(f"All rows of {self.section.train} are held out. {streaming.ALL_HELD_OUT_REMEDY}")
        self.train = Sequences(documents, self.format, kept)
        self.train.counts["dropped"] = int(is_dropped.sum())
        self.train.warn()
        return documents, _distinct(hashes, order[is_held_out])

    def _choose_streamed_rows(self) -> Rows:
        """Return the rows to hold out: every tenth distinct one early in each source, or those of the checkpoint."""
        candidates = {group[0]: [row_hash for row_hash, _ in streaming.first_rows(group[0])] for group in self._groups}
        # A source that is one row over and over has none to spare. A source of several files is taken to be varied.
        several = {group[0] for group in self._groups if sum(len(each.files.parts) for each in group) > 1}
        varied = {first: each for first, each in candidates.items() if first in several or len(set(each) - {None}) > 1}
        self.evaluates_on_training_data = not varied
        candidates = varied or candidates
        if self._held_out_by_position:
            self.held_out_hashes = [
                each for hashes in candidates.values() for each in migrations.legacy_held_out(hashes, True)
            ]
        elif self.held_out_hashes is None:
            distinct = (list(dict.fromkeys(filter(None, hashes))) for hashes in candidates.values())
            self.held_out_hashes = [each for hashes in distinct for each in hashes[::HELD_OUT_STEP]]
        wanted = set(self.held_out_hashes)
        by_source = [
            {row_hash: row for row_hash, row in streaming.first_rows(first) if row_hash in wanted}.values()
            for first in candidates
        ]
        # The sources' rows alternate, so that `max_eval_rows` takes some of each.
        return list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_source))))

    def _open_streaming(self, args: TrainingArguments, rows: Rows) -> tuple[datasets.Dataset | None, np.ndarray]:
        """Set `train`, and return the documents of the held-out `rows`, with the indices of those to evaluate on."""
        documents = corpus.in_memory(self.encoder.documents(rows)) if rows else None
        self._held_out_token_hashes = set(() if self.evaluates_on_training_data else _hashes(documents))
        self.train = self.open_shard(layout.data_rank(args), layout.data_size(args))
        return documents, np.flatnonzero(~np.isin(_hashes(documents), list(self._eval_hashes)))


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
    """Return the indices in `order` without those whose hash has occurred earlier in it."""
    return order[np.sort(np.unique(hashes[order], return_index=True)[1])]


def _indices_to_hold_out(hashes: np.ndarray, dropped: Iterable[int]) -> np.ndarray:
    """Return the indices of a tenth of the distinct rows that are not `dropped`. The choice is deterministic."""
    order = np.random.default_rng(0).permutation(len(hashes))
    distinct = _distinct(hashes, order[~np.isin(hashes[order], list(dropped))])
    return distinct[: np.clip(len(distinct) // HELD_OUT_STEP, 1, MOST_HELD_OUT)]
