"""Write a result into a folder without harming what is there."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "config.json")
_SCRATCH = ".unfinished-"
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json", "mhc_*.json", "mhc_*.safetensors")


def refuse_occupied(folder: Path, overwrite: bool) -> None:
    """Fail, before any work is done, if a result cannot or should not go into `folder`."""
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ValueError(f"{str(path)!r} is a file. Choose a folder for the result.")
    if not overwrite and holds_anything(folder):
        raise ValueError(f"{str(folder)!r} is not empty. Choose another folder, or pass --overwrite.")


def holds_anything(folder: Path) -> bool:
    """What a killed save left behind does not count."""
    return any(not path.name.startswith(_SCRATCH) for path in folder.glob("*"))


def refuse_existing_file(path: Path, overwrite: bool) -> None:
    refuse_occupied(path.parent, overwrite=True)
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise ValueError(f"{str(path)!r} exists. Choose another name, or pass --overwrite.")


def failed_save(folder: Path, error: Exception) -> OSError:
    """On a full disk, each library raises an error of its own, and PyTorch's does not name the cause."""
    free = shutil.disk_usage(folder).free / 2**20
    return OSError(
        f"Saving to {str(folder)!r} failed ({error}). Its disk has {free:,.0f} MiB free. What was saved before is "
        "intact. If the disk is full, make room and run the same command again."
    )


def remove_scratch(folder: Path) -> None:
    for path in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(path)


def write_file(path: Path, text: str) -> None:
    """Whole or not at all."""
    with _scratch(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        (scratch / path.name).replace(path)


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as name:
            yield Path(name)
    except Exception as error:
        raise failed_save(folder, error) from error


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` only once all of them are written."""
    with _scratch(folder) as scratch:
        yield scratch
        written = {path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()}
        for relative in sorted(written):
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (scratch / relative).replace(folder / relative)
    # An earlier result's weights, sharded differently or as an adapter, could be loaded in place of the new ones.
    for pattern in _WEIGHTS + _ADAPTER:
        for path in folder.glob(pattern):
            if path.relative_to(folder) not in written:
                path.unlink()
