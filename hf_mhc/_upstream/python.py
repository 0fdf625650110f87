"""Python's private names."""

import functools
import os
from collections.abc import Callable


def variable_probe(name: str) -> Callable[[], object]:
    """True while the environment has a value for it. `os.environ.get` raises twice to find that it has none."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]
