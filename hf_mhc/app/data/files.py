"""Which files a source stands for: a file, a glob, a folder, or a data set on the Hub."""

import glob
import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS
from huggingface_hub import DatasetCard

from hf_mhc.app.data import formats
from hf_mhc.app.recipe import Source

_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)(\.\w+)?|state\.json", re.IGNORECASE)
_SPLIT_OF = {keyword: str(split) for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords}
_MOST_LISTED = 40
_HEAD = 4096  # bytes


class Found(NamedTuple):
    """A part is a path, the address of a file on the Hub, or a downloaded data set."""

    parts: list[Any]
    passed_over: dict[str, str]  # with the reason


def find(source: Source, streaming: bool = False) -> Found:
    name, path = source.source, Path(source.source).expanduser()
    if path.is_file():
        if formats.ending(name) is None:
            raise ValueError(f"Cannot tell the format of {name!r}. {formats.ENDINGS_RULE}")
        return Found([str(path)], {})
    if path.is_dir():
        return _in_folder(path, source)
    if matches := [Path(each) for each in glob.glob(str(path), recursive=True)]:  # noqa: PTH207
        below = [file for match in matches for file in (_below(match) if match.is_dir() else [match])]
        return _sift(name, list(dict.fromkeys(below)), {})
    if not _is_hub_name(name):
        raise ValueError(f"There is no file or folder {name!r}. Paths are relative to the current folder.")
    if not streaming:
        return Found([datasets.load_dataset(name, source.subset, split=source.split)], {})
    return Found(_declared(name, source), {})


def report(source: Source, found: Found) -> None:
    """Say which files are read, and which are not."""
    read = [part for part in found.parts if isinstance(part, str)]
    lines = [f"Reading {source.source}" + (f", {len(read)} in all:" if len(read) > 1 else "")]
    lines += _listed(read) if read != [source.source] else []
    if found.passed_over:
        lines += ["Passing over:", *_listed([f"{name} ({reason})" for name, reason in found.passed_over.items()])]
    print(*lines, sep="\n", file=sys.stderr)


def identity(source: Source, streaming: bool = False) -> str:
    """Of local files, a hash of their contents, so that they may move. Of a data set on the Hub, its name."""
    if _is_hub_name(source.source) and not Path(source.source).exists():
        return source.source
    digests = [digest(part, is_quick=streaming) for part in find(source).parts]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def digest(path: str, is_quick: bool = False) -> str:
    """A quick one reads only the start and the size, so that a streamed corpus need not be read first."""
    with Path(path).open("rb") as file:
        if is_quick:
            return hashlib.sha256(file.read(_HEAD) + str(Path(path).stat().st_size).encode()).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and formats.ending(name) is None


def _in_folder(folder: Path, source: Source) -> Found:
    files, card = _below(folder), folder / "README.md"
    if source.subset or (card.is_file() and "configs:" in card.read_text("utf-8", "replace") and _has_configs(card)):
        declared = {Path(each).resolve() for each in _declared(str(folder), source)}
        return _sift(source.source, files, {file: "another split" for file in files if file.resolve() not in declared})
    splits = {file: _named_split(file.relative_to(folder), source.split) for file in files if _reason(file) is None}
    wanted = _SPLIT_OF.get(source.split, source.split)
    if wanted not in splits.values():
        if splits and None not in splits.values():
            present = ", ".join(sorted(set(map(str, splits.values()))))
            raise ValueError(f"The files in {source.source!r} are named for {present}. Set the split, or name a file.")
        return _sift(source.source, files, {})
    # Files that name no split go with the training data.
    kept = {wanted, None} if wanted == "train" else {wanted}
    others = {file: f"not in the split {source.split}" for file, split in splits.items() if split not in kept}
    return _sift(source.source, files, others)


def _has_configs(card: Path) -> bool:
    return bool(DatasetCard.load(card).data.get("configs"))


def _named_split(relative: Path, asked: str) -> str | None:
    if asked not in _SPLIT_OF and re.search(rf"(^|/){re.escape(asked)}[-./]", relative.as_posix()):
        return asked
    words = re.split(r"[-._ 0-9/]", relative.as_posix().lower())
    return next((_SPLIT_OF[word] for word in words if word in _SPLIT_OF), None)


def _declared(name: str, source: Source) -> list[str]:
    """The files that a data set's card, or their names, give to the split."""
    by_split = datasets.load_dataset_builder(name, source.subset).config.data_files
    if source.split not in by_split:
        raise ValueError(f"{name!r} has no split {source.split!r}. Choose from {', '.join(map(str, by_split))}.")
    return list(by_split[source.split])


def _below(folder: Path) -> list[Path]:
    """Through links, and without hidden files."""
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / name for name in names if not (folder / name).is_dir()]


def _reason(file: Path) -> str | None:
    if _NOT_DATA.fullmatch(file.name) or file.name in FILES_TO_IGNORE or file.name.startswith(("~$", "cache-")):
        return "not data"
    return "no known format" if formats.ending(file.name) is None else None


def _sift(name: str, files: Sequence[Path], left_out: dict[Path, str]) -> Found:
    reasons = {str(file): _reason(file) or left_out.get(file) for file in sorted(files)}
    if not (read := [file for file, reason in reasons.items() if reason is None]):
        raise ValueError(f"{name!r} holds no data file. {formats.ENDINGS_RULE}")
    return Found(read, {file: reason for file, reason in reasons.items() if reason})


def _listed(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LISTED
    more = [f"and {rest} more, which `hf-mhc preview --json` lists"] if rest > 0 else []
    return [f"  {line}" for line in (*lines[:_MOST_LISTED], *more)]
