"""Write results into a folder safely: under a lock, atomically, and without removing a user's files."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

# This file lists the files of the result in its folder, so that the next result removes those and no others.
LEDGER = ".written.json"
SCRATCH = ".unfinished-"  # The prefix of a temporary folder that is still being written.
_READY = ".ready"  # A folder with a complete result that has yet to be moved into place.
LOCK = ".in-use"

# A model does not load without its config, so that is removed first and written last.
CONFIG_FILES = ("adapter_config.json", "config.json")
# If an earlier model left these behind, they would be loaded in place of the new model's shards or chat template.
_SHADOWING = ["model.safetensors", "chat_template.jinja"]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Lock `folder` against other runs, and complete any save that was killed while its files were being moved.

    Yields whether there was such a save. The system releases the lock when the process ends, however that happens.
    """
    refuse_occupied(folder, overwrite=True)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK, blocking=False).acquire()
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
                (folder / LOCK).unlink()
                for path in created:
                    path.rmdir()


def refuse_occupied(folder: Path, overwrite: bool) -> None:
    """Raise, before any work is done, if a result cannot or should not go into `folder`."""
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ValueError(f"{str(path)!r} is a file. Choose a folder for the result.")
    if not overwrite and holds_anything(folder):
        raise ValueError(f"{str(folder)!r} is not empty. Choose another folder, or pass --overwrite.")


def holds_anything(folder: Path) -> bool:
    """Return whether the folder holds anything but the lock and the scratch folders of killed saves."""
    return any(not path.name.startswith((SCRATCH, LOCK)) for path in folder.glob("*"))


def refuse_existing_file(path: Path, overwrite: bool) -> None:
    refuse_occupied(path.parent, overwrite=True)
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise ValueError(f"{str(path)!r} exists. Choose another name, or pass --overwrite.")


def failed_save(folder: Path, error: Exception) -> OSError:
    """Return an error that gives the free space, because PyTorch's error for a full disk does not name the cause."""
    free = shutil.disk_usage(folder).free / 2**20
    return OSError(
        f"Saving to {str(folder)!r} failed ({error}). Its disk has {free:,.0f} MiB free. What was saved before is "
        "intact. If the disk is full, make room and run the same command again."
    )


def _remove_scratch(folder: Path) -> None:
    for path in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(path)


def write_file(path: Path, text: str) -> None:
    """Write a text file atomically."""
    with _scratch(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        (scratch / path.name).replace(path)


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder inside `folder`, and report any error while it is in use as a failed save."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder) as name:
            yield Path(name)
    except Exception as error:
        raise failed_save(folder, error) from error


@contextlib.contextmanager
def staged(folder: Path, replaces_result: bool = False) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` only once all of them are written.

    With `replaces_result`, the previous result's files are removed too, and `folder` must be locked. At every moment
    it then holds the old model, the new one, or none that loads.
    """
    with _scratch(folder) as scratch:
        new = scratch / "new"
        new.mkdir()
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
    """Replace the folder's result with the ready one, and return whether there was one. It is safe to rerun."""
    ready, ledger = folder / _READY, folder / LEDGER
    if not ready.is_dir():
        return False
    if (ready / LEDGER).is_file():
        old = json.loads(ledger.read_bytes()) if ledger.is_file() else []
        if any((folder / name).is_file() for name in CONFIG_FILES):
            old += _SHADOWING
        remove_files(folder, [*CONFIG_FILES, *old])
        (ready / LEDGER).replace(ledger)
    _move(ready, folder, sorted(files_below(ready), key=lambda name: name in CONFIG_FILES))
    shutil.rmtree(ready)
    return True


def printable(text: str) -> str:
    """Escape the control characters in a user's text, so that they cannot act on the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _move(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(folder / name)
