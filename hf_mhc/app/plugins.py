"""Load users' own kinds of connection and manifolds for the command line, and pass them to worker processes."""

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
    """Serialise the registered kinds and manifolds by value, since a worker cannot import a script or a notebook."""
    import cloudpickle

    return cloudpickle.dumps([dict(registry) for registry in _registries()])


def restore(state: bytes) -> None:
    """Register in this process what `registered` serialised in another."""
    for registry, entries in zip(_registries(), pickle.loads(state), strict=True):
        registry.update(entries)


def _registries() -> list[dict[str, Any]]:
    from hf_mhc import options
    from hf_mhc.connections.registry import CONNECTIONS
    from hf_mhc.core.mhc_manifolds import MANIFOLDS

    return [options.KINDS, CONNECTIONS, MANIFOLDS]
