"""The texts of the pretraining study: books, and the source of Python's standard library.

Each has a part to train on, one to tune on, and one to report.
"""

import json
import shutil
import sysconfig
from pathlib import Path

HELD_OUT_BOOKS = {"tuning": "our-mutual-friend.txt", "test": "middlemarch.txt"}
# A file's place in every 25 decides its part.
CYCLE, HELD_OUT_PLACES = 25, {0: "test", 12: "tuning"}
MOST_CHARACTERS = 30_000  # Or a few generated tables would fill the text.
NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages"}


def write_books(books: Path, folder: Path) -> None:
    (folder / "train").mkdir(parents=True, exist_ok=True)
    # Every fourth paragraph, so that a shorter text covers the whole book.
    lines = {name: (books / book).read_bytes().splitlines(keepends=True)[::4] for name, book in HELD_OUT_BOOKS.items()}
    # Two books can share a short line of dialogue, and rates may not be tuned on a row that is reported.
    reported = set(lines["test"])
    (folder / "test.txt").write_bytes(b"".join(lines["test"]))
    (folder / "tuning.txt").write_bytes(b"".join(line for line in lines["tuning"] if line not in reported))
    for path in books.glob("*.txt"):
        if path.name not in HELD_OUT_BOOKS.values():
            shutil.copyfile(path, folder / "train" / path.name)


def library_files() -> list[str]:
    """The start of each file of the running Python's standard library, without its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if NOT_LIBRARY.isdisjoint(path.relative_to(root).parts))
    return [path.read_text(encoding="utf-8", errors="replace")[:MOST_CHARACTERS] for path in paths]


def write_code(folder: Path) -> None:
    parts: dict[str, list[str]] = {"train": [], "tuning": [], "test": []}
    for place, text in enumerate(dict.fromkeys(filter(str.strip, library_files()))):
        parts[HELD_OUT_PLACES.get(place % CYCLE, "train")].append(json.dumps({"text": text}) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
