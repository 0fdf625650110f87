"""The pretraining study's text, as rows of 128 token ids."""

import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

FOLDER = Path("out/study/books")
TUNING, TEST = "our-mutual-friend.txt", "middlemarch.txt"
LENGTH, VOCABULARY = 128, 1024


def write(books: Path) -> None:
    """The texts for `recipes/study/pretraining.yaml`, and their rows."""
    from hf_mhc.app.data import corpus, tokenizer
    from hf_mhc.app.data.encoding import Encoder
    from hf_mhc.app.data.sequences import Sequences, Shape
    from hf_mhc.app.recipe import DataSection

    (FOLDER / "train").mkdir(parents=True, exist_ok=True)
    for path in books.glob("*.txt"):
        if path.name not in (TUNING, TEST):
            shutil.copyfile(path, FOLDER / "train" / path.name)
    for name, book in (("tuning", TUNING), ("test", TEST)):
        # Every fourth paragraph, so that a shorter text covers the whole book.
        (FOLDER / f"{name}.txt").write_bytes(b"".join((books / book).read_bytes().splitlines(keepends=True)[::4]))

    def corpora(name: str) -> list[corpus.Corpus]:
        return [
            corpus.Corpus(source, False, False) for source in DataSection(train=str(FOLDER / name)).sources("train")
        ]

    encoder, found = Encoder(tokenizer.train(corpora("train"), VOCABULARY)), {}
    for name in ("train", "tuning.txt", "test.txt"):
        packed = Sequences(corpus.tokenized(corpora(name), encoder), Shape(LENGTH, True, False))
        ids = (packed[index]["input_ids"] for index in range(len(packed)))
        found[Path(name).stem] = np.array([row for row in ids if len(row) == LENGTH], np.int16)
    np.savez_compressed(FOLDER / "rows.npz", **found)


def rows() -> dict[str, Tensor]:
    return {name: torch.from_numpy(ids) for name, ids in np.load(FOLDER / "rows.npz").items()}
