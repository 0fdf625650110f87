"""Find the files of a source, which is a file, a glob, a folder, or a data set on the Hub."""

import collections
import filecmp
import functools
import glob
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS
from huggingface_hub import DatasetCard

from hf_mhc.app import output
from hf_mhc.app.data import formats
from hf_mhc.app.recipe import DataSource

HELD_OUT = "held out"  # One of the reasons in `SourceFiles.skipped`.

_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)(\.\w+)?|state\.json|(~\$|cache-).*", re.I)
_SIGNS_OF_A_RUN = (output.LEDGER, output.LOCK, "trainer_state.json")
_SPLIT_OF = {keyword: str(split) for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords}
_MOST_LISTED = 40
# Streamed data above this many bytes is not hashed, so that the first step need not wait for all of it to be read.
_MOST_HASHED = 256 << 20


class SourceFiles(NamedTuple):
    parts: list[formats.Part]
    skipped: dict[str, str]  # For each file that is not read, the reason.


def is_on_hub(source: DataSource) -> bool:
    """Return whether the source looks like a Hub name, and is neither a data file's name nor an existing path."""
    name = source.source
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not formats.ending(name) and not Path(name).exists()


def find(source: DataSource, streaming: bool = False, held_out: Sequence[Path] = ()) -> SourceFiles:
    """Return a source's files. In a folder or a glob, the `held_out` files are skipped, and so are their copies."""
    name = source.source
    path = Path(name).expanduser()
    if path.is_file():
        return SourceFiles([str(path)], {})
    if is_on_hub(source):
        parts = (
            _split_files(name, source)
            if streaming
            else [datasets.load_dataset(name, source.subset, split=source.split)]
        )
        return SourceFiles(parts, {})
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise ValueError(f"There is no file or folder {name!r}. Paths are relative to the current folder.")
    is_run = functools.cache(lambda folder: any((folder / sign).is_file() for sign in _SIGNS_OF_A_RUN))
    reasons = {
        file: "a run's output" if any(map(is_run, set(file.parents) - {path, *path.parents})) else _reason_to_skip(file)
        for file in sorted(_walk(matches))
    }
    data = [file for file, reason in reasons.items() if not reason]
    sizes = {each.stat().st_size for each in held_out}
    same_size = (file for file in data if file.stat().st_size in sizes)
    reasons |= {file: HELD_OUT for file in same_size if any(filecmp.cmp(file, each, False) for each in held_out)}
    if path.is_dir():
        reasons |= dict.fromkeys(_other_splits(path, data, source), f"not in {source.split}")
    if not (read := [str(file) for file, reason in reasons.items() if not reason]):
        why = "All of it is held out. Give data.eval other files." if held_out and data else formats.ENDINGS_RULE
        raise ValueError(f"{name!r} holds no data file to read. {why}")
    return SourceFiles(list(read), {str(file): reason for file, reason in reasons.items() if reason})


def report(source: DataSource, found: SourceFiles) -> None:
    """Print which files are read and which are skipped, to standard error."""
    read = [part for part in found.parts if isinstance(part, str) and part != source.source]
    lines = [f"Reading {source.source}" + (f", {len(read)} in all:" if len(read) > 1 else ""), *_listed(read)]
    if found.skipped:
        lines += ["Passing over:", *_listed([f"{name} ({reason})" for name, reason in found.skipped.items()])]
    print(*lines, sep="\n", file=sys.stderr)


def identity(source: DataSource, streaming: bool = False) -> str:
    """Return a hash of the contents of local files, so that they may move, or the commit of a data set on the Hub."""
    if is_on_hub(source):
        return f"{source.source}@{datasets.load_dataset_builder(source.source, source.subset).hash}"
    stats = {part: Path(part).stat() for part in find(source).parts}
    if streaming and sum(stat.st_size for stat in stats.values()) > _MOST_HASHED:
        digests = [f"{stat.st_size} bytes at {stat.st_mtime_ns}" for stat in stats.values()]
    else:
        digests = list(map(digest, stats))
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _split_files(name: str, source: DataSource) -> list[str]:
    """Return the files that `datasets` assigns to the source's split, by the data set's card or by their names."""
    by_split = datasets.load_dataset_builder(name, source.subset).config.data_files
    if source.split not in by_split:
        raise ValueError(f"{name!r} has no split {source.split!r}. Choose from {', '.join(map(str, by_split))}.")
    return list(by_split[source.split])


def _walk(paths: list[Path]) -> Iterator[Path]:
    """Yield each file at or below `paths` once, except hidden ones. Links come last, so that real names win."""
    pending = collections.deque(paths)
    # The parents count as seen, so that a link to one of them does not pull in everything around the source.
    seen = set(paths[0].resolve().parents) - set(map(Path.resolve, paths))
    while pending:
        path = pending.popleft()
        if (real := path.resolve()) in seen:
            continue
        seen.add(real)
        if not path.is_dir():
            yield path
        for child in sorted(path.glob("[!.]*")):
            if child.is_symlink():
                pending.append(child)
            else:
                pending.appendleft(child)


def _reason_to_skip(file: Path) -> str | None:
    if _NOT_DATA.fullmatch(file.name) or file.name in FILES_TO_IGNORE:
        return "not data"
    if file.suffix == ".arrow" and (state := file.with_name("state.json")).is_file():
        shards = json.loads(state.read_bytes()).get("_data_files")
        return "left from an earlier save" if shards and {"filename": file.name} not in shards else None
    return None if formats.ending(file.name) else "no known format"


def _other_splits(folder: Path, files: list[Path], source: DataSource) -> list[Path]:
    """Return those of a folder's `files` that belong to another split than the source's."""
    card = folder / "README.md"
    wanted = _SPLIT_OF.get(source.split, source.split)
    has_configs = card.is_file() and b"configs:" in card.read_bytes() and DatasetCard.load(card).data.get("configs")
    if source.subset or has_configs:
        declared = {Path(each).resolve() for each in _split_files(str(folder), source)}
        return [file for file in files if file.resolve() not in declared]
    splits = _splits(folder, files, source.split)
    # Files that name no split go with the training data.
    others = [file for file in files if splits.get(file, "train") != wanted]
    if files and others == files and (splits or wanted not in _SPLIT_OF):
        named = ", ".join(sorted(set(splits.values()))) or "no split"
        raise ValueError(
            f"The files in {source.source!r} are named for {named}, not {wanted}. Choose one with data.train_split, "
            "data.eval_split or --split, or name a file."
        )
    return others if splits else []


def _splits(folder: Path, files: list[Path], asked: str) -> dict[Path, str]:
    """Return the split of each file whose path names one. `asked` counts as a split's name too.

    The rule of `datasets` would take the book night-train.txt for a split, and drop the files that name none.
    """
    words = "|".join(map(re.escape, [asked.lower(), *_SPLIT_OF]))
    # The groups are what precedes a split's name, that name as a whole word, and what follows it up to the suffix.
    pattern = re.compile(rf"([^/]*?)(?<![^\W\d_])({words})(?![^\W\d_])([^/.]*)")
    names = {}  # For each file, the other letters of its name (its title) and the split.
    for file in files:
        if folder in file.parent.parents and (file.parent.parent / "dataset_dict.json").is_file():
            names[file] = "", file.parent.name
        elif found := pattern.search(file.relative_to(folder).as_posix().lower()):
            split = asked if found[2] == asked.lower() else found[2]
            names[file] = re.sub(r"-of-.*|[\W\d_]", "", found[1] + found[3]), split
    # A word such as "train" may be part of a title. It names a split only if it stands alone in some name, if two
    # splits share a title, or if every file has such a word and none is a .txt.
    titles = [title for title, _ in set(names.values())]
    is_in_all = all(file in names and formats.ending(file.name) != ".txt" for file in files)
    names_are_splits = "" in titles or len(set(titles)) < len(titles) or is_in_all or asked not in _SPLIT_OF
    return {file: _SPLIT_OF.get(split, split) for file, (_, split) in names.items() if names_are_splits}


def _listed(lines: list[str]) -> list[str]:
    shown = lines[:_MOST_LISTED]
    if len(lines) > _MOST_LISTED:
        shown.append(f"and {len(lines) - _MOST_LISTED} more, which `hf-mhc preview --json` lists")
    return [f"  {line}" for line in shown]
