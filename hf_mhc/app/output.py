"""Write a result into a folder without harming what is there."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

# The files that were written into the folder that holds this one.
LEDGER = ".written.json"

SCRATCH, _READY, _LOCK = ".unfinished-", ".ready", ".in-use"
# Without these a folder does not load, so they go first and come last.
_KEYSTONES = ("adapter_config.json", "config.json")
# Left by an earlier model, these would load in place of a new model's shards, or beside its tokenizer.
_SHADOWING = ["model.safetensors", "chat_template.jinja"]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Keep other runs out. The system releases the lock when its process ends, however that happens.

    Yields whether a result that had been written whole was still to be moved into place, which it now is.
    """
    refuse_occupied(folder, overwrite=True)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK, blocking=False).acquire()
    except filelock.Timeout:
        raise ValueError(
            f"{str(folder)!r} is in use by another run. Wait for it to end, or choose another folder."
        ) from None
    with lock:
        try:
            _remove_scratch(folder)
            yield _move_into_place(folder)
        finally:
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
                for path in created:
                    path.rmdir()


def refuse_occupied(folder: Path, overwrite: bool) -> None:
    """Fail, before any work is done, if a result cannot or should not go into `folder`."""
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ValueError(f"{str(path)!r} is a file. Choose a folder for the result.")
    if not overwrite and holds_anything(folder):
        raise ValueError(f"{str(folder)!r} is not empty. Choose another folder, or pass --overwrite.")


def holds_anything(folder: Path) -> bool:
    """What a killed save left behind does not count."""
    return any(not path.name.startswith((SCRATCH, _LOCK)) for path in folder.glob("*"))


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


def _remove_scratch(folder: Path) -> None:
    for path in folder.glob(f"{SCRATCH}*"):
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
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as name:
            yield Path(name)
    except Exception as error:
        raise failed_save(folder, error) from error


@contextlib.contextmanager
def staged(folder: Path, replaces_result: bool = False) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` only once all of them are written.

    If it `replaces_result`, the folder holds the old model, or the new one, or none that loads. It must be locked.
    """
    with _scratch(folder) as scratch:
        (new := scratch / "new").mkdir()
        yield new
        if replaces_result:
            (new / LEDGER).write_text(json.dumps(files_below(new)), encoding="utf-8")
            new.replace(folder / _READY)
            _move_into_place(folder)
        else:
            _move(new, folder, files_below(new))


def files_below(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove the named files, and the folders within `folder` that this leaves empty."""
    for path in (folder / name for name in names):
        if path.parent.resolve().is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()


def _move_into_place(folder: Path) -> bool:
    """Each step can be done again after a kill."""
    ready, ledger = folder / _READY, folder / LEDGER
    if not ready.is_dir():
        return False
    if (ready / LEDGER).is_file():
        old = json.loads(ledger.read_bytes()) if ledger.is_file() else []
        if any((folder / name).is_file() for name in _KEYSTONES):
            old += _SHADOWING
        remove_files(folder, [*_KEYSTONES, *old])
        (ready / LEDGER).replace(ledger)
    _move(ready, folder, sorted(files_below(ready), key=lambda name: name in _KEYSTONES))
    shutil.rmtree(ready)
    return True


def _move(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(folder / name)
