"""Users' own kinds of connection and manifolds, for the command line."""

import importlib
import pickle
import sys
from pathlib import Path
from typing import Any


def load(name: str) -> None:
    """Import a module by its name or its file. Importing it registers what it defines."""
    path = Path(name)
    if path.suffix == ".py" and not path.is_file():
        raise ValueError(f"There is no plugin file {name!r}. Paths are relative to the current folder.")
    sys.path.append(str(path.resolve().parent if path.suffix == ".py" else Path.cwd()))
    module = importlib.import_module(path.stem if path.suffix == ".py" else name)
    if path.suffix == ".py" and Path(module.__file__ or "").resolve() != path.resolve():
        raise ValueError(f"The plugin {name!r} has the name of another module, {module.__file__}. Rename it.")


def registered() -> bytes:
    """For a new process, which may have no way to import what was defined in a script or a notebook."""
    import cloudpickle

    return cloudpickle.dumps([dict(table) for table in _tables()])


def restore(state: bytes) -> None:
    for table, entries in zip(_tables(), pickle.loads(state), strict=True):
        table.update(entries)


def _tables() -> list[dict[str, Any]]:
    from hf_mhc import options
    from hf_mhc.connections.registry import CONNECTIONS
    from hf_mhc.core.mhc_manifolds import MANIFOLDS

    return [options.KINDS, CONNECTIONS, MANIFOLDS]
