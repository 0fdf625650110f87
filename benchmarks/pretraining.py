"""Run the pretraining comparison of docs/results.md. It resumes where it was stopped."""

import argparse
import shutil
from pathlib import Path

from benchmarks.study import figures
from hf_mhc.app.comparison.job import compare
from hf_mhc.app.comparison.plan import load_plan

DATA = Path("out/study/books")
TUNING, TEST = "our-mutual-friend.txt", "middlemarch.txt"


def write_data(books: Path) -> None:
    (DATA / "train").mkdir(parents=True, exist_ok=True)
    for path in books.glob("*.txt"):
        if path.name not in (TUNING, TEST):
            shutil.copyfile(path, DATA / "train" / path.name)
    # Every fourth paragraph, so that a shorter text covers the whole book.
    (DATA / "test.txt").write_bytes(b"".join((books / TEST).read_bytes().splitlines(keepends=True)[::4]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="the folder with the nine books, one paragraph a line")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    args = parser.parse_args()
    write_data(args.books)
    plan = load_plan(Path("recipes/study/pretraining.yaml"))
    table = compare(plan).drop(columns=["seconds", "peak_mib"])
    table.to_csv(args.out / "pretraining.csv", index=False, float_format="%.4f")
    figures(plan.folder).to_csv(args.out / "pretraining-runs.csv", float_format="%.4f")
