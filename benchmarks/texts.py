"""Write the texts of the pretraining study. Each has a part to train on, one to tune on, and one to report."""

import json
import sysconfig
from collections.abc import Iterable
from pathlib import Path

# A file's place among every 25 decides which part it goes to.
CYCLE = 25
HELD_OUT_PLACES = {0: "test", 12: "tuning"}
# Without a limit, a few generated tables would fill the text.
MOST_CHARACTERS = 36_000
# The repetitive tables in `encodings` would be no sample of ordinary code.
LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "encodings"}
TUNING_PROBLEMS = 200


def write_code(folder: Path) -> None:
    """Write the beginning of each file of the running Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if LEFT_OUT.isdisjoint(path.relative_to(root).parts))
    texts = (path.read_text(encoding="utf-8", errors="replace")[:MOST_CHARACTERS] for path in paths)
    parts: dict[str, list[str]] = {"train": [], "tuning": [], "test": []}
    for place, text in enumerate(dict.fromkeys(filter(str.strip, texts))):
        parts[HELD_OUT_PLACES.get(place % CYCLE, "train")].append(text)
    for name, part in parts.items():
        _write(folder / f"{name}.jsonl", part)


def write_gsm8k(gsm8k: Path, folder: Path) -> None:
    """Write GSM8K's first 3,000 training problems and its first 500 test problems, each with its worked answer."""

    def problems(name: str, count: int) -> list[str]:
        rows = map(json.loads, (gsm8k / name).read_bytes().splitlines()[:count])
        return [f"{row['question']}\n{row['answer']}" for row in rows]

    train = problems("train.jsonl", 3000)
    _write(folder / "train.jsonl", train[:-TUNING_PROBLEMS])
    _write(folder / "tuning.jsonl", train[-TUNING_PROBLEMS:])
    _write(folder / "test.jsonl", problems("test.jsonl", 500))


def _write(path: Path, texts: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
