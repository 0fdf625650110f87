"""Run the pretraining study of docs/results.md with `hf-mhc compare`, and gather its figures. It resumes."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas

from benchmarks import texts

FOLDER = Path("out/study")
# A virtual machine's page faults take a varying share of a step, so each run's heap keeps the memory that it frees.
KEPT_HEAP = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x7fffffffffff:glibc.malloc.hugetlb=1"
LEADS = ("recipes/study/leads.yaml", "--plugin", "benchmarks/leads.py")
ON_CODE = (f"data.train={FOLDER}/code/train.jsonl", f"data.eval={FOLDER}/code/tuning.jsonl")
# For each comparison's folder, its arguments.
STUDIES = {
    "books-ladder": ("recipes/study/books.yaml",),
    "code-ladder": ("recipes/study/code.yaml",),
    "books-leads": LEADS,
    "code-leads": (*LEADS, *ON_CODE),
}
# For each file of figures, the tables that go into it.
GATHERED = {"pretraining": "table.csv", "pretraining-runs": "held-out.csv", "pretraining-rates": "tuning.csv"}


def compare(study: str) -> None:
    command = [sys.executable, "-m", "hf_mhc", "compare", *STUDIES[study], f"training.output_dir={FOLDER / study}"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "GLIBC_TUNABLES": KEPT_HEAP})


def gathered(name: str) -> pandas.DataFrame:
    """Of every study, and of each size of a ladder. Of a run's losses, only that at its end."""
    tables = {
        (study, folder.name.partition("-")[2] if folder.name != study else ""): pandas.read_csv(folder / name)
        for study in STUDIES
        for folder in sorted((FOLDER / study).glob("sizes/*")) or [FOLDER / study]
        if (folder / name).is_file()
    }
    table = pandas.concat(tables, names=["study", "size"]).reset_index(["study", "size"])
    # A heap that keeps what is freed says nothing of a run's memory.
    return (table[table.step == table.steps] if "step" in table else table).drop(columns="peak_mib", errors="ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="a folder with a .txt for each book, and a paragraph on each line")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    args = parser.parse_args()
    texts.write_books(args.books, FOLDER / "books")
    texts.write_code(FOLDER / "code")
    for study in args.only:
        compare(study)
    for file, name in GATHERED.items():
        gathered(name).to_csv(args.out / f"{file}.csv", index=False, float_format="%.6g")
    shutil.copyfile(FOLDER / "books-ladder/ladder.png", args.out / "pretraining.png")


if __name__ == "__main__":
    main()
