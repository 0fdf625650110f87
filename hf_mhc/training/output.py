"""Write a result into a folder without harming what is there."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hf_mhc.integrations.adapter_files import SIDECAR

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "config.json")
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json", SIDECAR)


def refuse_occupied(folder: Path, overwrite: bool) -> None:
    """Fail, before any work is done, if a result cannot or should not go into `folder`."""
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ValueError(f"{str(path)!r} is a file. Choose a folder for the result.")
    if not overwrite and folder.is_dir() and any(folder.iterdir()):
        raise ValueError(f"{str(folder)!r} is not empty. Choose another folder, or pass --overwrite.")


def refuse_existing_file(path: Path, overwrite: bool) -> None:
    refuse_occupied(path.parent, overwrite=True)
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise ValueError(f"{str(path)!r} exists. Choose another name, or pass --overwrite.")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` only once all of them are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        scratch = Path(name)
        yield scratch
        written = {path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()}
        for relative in sorted(written):
            (folder / relative).parent.mkdir(exist_ok=True)
            (scratch / relative).replace(folder / relative)
    # An earlier result's weights, sharded differently or as an adapter, could be loaded in place of the new ones.
    for pattern in _WEIGHTS + _ADAPTER:
        for path in folder.glob(pattern):
            if path.relative_to(folder) not in written:
                path.unlink()
