"""How many tokens a stream has, from a sample of it."""

import statistics

import fsspec
import pyarrow.parquet

from hf_mhc.app.data import formats
from hf_mhc.app.data.corpus import Corpus
from hf_mhc.app.data.encoding import Encoder
from hf_mhc.app.data.stream import Stream

_MOST_READ, _MOST_ENCODED, _MOST_SIZES = 8_000_000, 200_000, 32  # characters, characters and files


def passes(stream: Stream, tokens: float) -> float | None:
    """How often a run of so many tokens goes through the source that it repeats most."""
    try:
        corpora = ({corpus for corpus, _ in feed.files} for feed in stream.feeds)
        sizes = [sum(_tokens(corpus, stream.feeds[0].encoder) for corpus in group) for group in corpora]
    except ValueError:  # The run itself names a bad row, if it gets that far.
        return None
    return max(tokens * weight / sum(stream.weights) / size for weight, size in zip(stream.weights, sizes, strict=True))


def _tokens(corpus: Corpus, encoder: Encoder) -> float:
    sample, sampled, read, bytes_read = [], 0.0, 0.0, 0.0
    for part in (parts := corpus.found.parts):
        reader, share = corpus.reader(part), 1.0
        for where, row in reader:
            read += len(str(row))
            if sampled < _MOST_ENCODED and (content := corpus.template.content(row, where)):
                sample.append((where, content))
                sampled = read
            if read > _MOST_READ and (share := _share_read(reader)) < 1:
                break
        bytes_read += share * _size(part)
        if read > _MOST_READ:
            read *= len(parts) * statistics.fmean(map(_size, parts[:: len(parts) // _MOST_SIZES + 1])) / bytes_read
            break
    return max(1, read * sum(len(each.ids) for each in encoder.documents(sample)) / max(sampled, 1))


def _share_read(reader: formats.Reader) -> float:
    if formats.ending(reader.name) == ".parquet":
        return float(reader.count / pyarrow.parquet.read_metadata(reader.file).num_rows)
    return float(reader.file.tell() / _size(reader.name))


def _size(part: str) -> int:
    return int(fsspec.filesystem("hf" if part.startswith("hf://") else "file").size(part))
