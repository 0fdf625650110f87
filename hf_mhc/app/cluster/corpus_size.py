"""Estimate the number of tokens in a streaming dataset from a sample of it."""

import statistics

import fsspec
import pyarrow.parquet

from hf_mhc.app.data import formats
from hf_mhc.app.data.corpus import Corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.streaming import StreamingDataset

_MOST_READ = 8_000_000  # characters
_MOST_ENCODED = 200_000  # characters
_MOST_SIZES = 32  # The number of files whose size is looked up.


def passes(dataset: StreamingDataset, tokens: float) -> float | None:
    """Estimate how often a run of `tokens` tokens goes through the source that it repeats most."""
    try:
        groups = ({corpus for corpus, _ in source.files} for source in dataset.sources)
        sizes = [sum(_tokens(corpus, dataset.sources[0].encoder) for corpus in group) for group in groups]
    except ValueError:  # A bad row is no reason to fail here: the run reports it, if it gets that far.
        return None
    shares = [tokens * weight / sum(dataset.weights) for weight in dataset.weights]
    return max(share / size for share, size in zip(shares, sizes, strict=True))


def _tokens(corpus: Corpus, encoder: Encoder) -> float:
    """Estimate a corpus's tokens as its bytes, times characters per byte, times tokens per character."""
    parts = corpus.files.parts
    sample = []
    sampled_characters = characters = bytes_read = 0.0
    for part in parts:
        reader = corpus.reader(part)
        fraction = 1.0
        for where, row in reader:
            characters += len(str(row))
            if sampled_characters < _MOST_ENCODED and (content := corpus.template.content(row, where)):
                sample.append((where, content))
                sampled_characters = characters
            if characters > _MOST_READ and (fraction := _fraction_read(reader)) < 1:
                break
        bytes_read += fraction * _size(part)
        if characters > _MOST_READ:
            mean_size = statistics.fmean(map(_size, parts[:: len(parts) // _MOST_SIZES + 1]))
            characters *= len(parts) * mean_size / bytes_read
            break
    sampled_tokens = sum(len(document.ids) for document in encoder.documents(sample))
    return max(1, characters * sampled_tokens / max(sampled_characters, 1))


def _fraction_read(reader: formats.Reader) -> float:
    if formats.ending(reader.name) == ".parquet":
        return float(reader.count / pyarrow.parquet.read_metadata(reader.file).num_rows)
    return float(reader.file.tell() / _size(reader.name))


def _size(part: str) -> int:
    return int(fsspec.filesystem("hf" if part.startswith("hf://") else "file").size(part))
