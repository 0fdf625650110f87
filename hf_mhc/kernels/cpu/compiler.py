"""Compile kernels with Numba, and keep the result on disk."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.typing import Signature

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

allocating_helper = numba.njit(**_OPTIONS)
# Without Numba's runtime, passing an array costs no reference count.
helper = numba.njit(_nrt=False, **_OPTIONS)
# For what is small, or takes or returns a vector.
inlined = numba.njit(_nrt=False, forceinline=True, **_OPTIONS)
# For what returns a view, which a function without the runtime cannot.
pasted = numba.njit(inline="always")


@functools.cache
def compiled(kernel: Callable[..., None], signature: Signature) -> CFunc:
    """A C function. The cache keeps its `address` valid."""
    # Numba watches only the kernel's own file, and names its cache after the function.
    kernel.__qualname__ = f"{kernel.__name__}_{_digest()}"
    build = functools.partial(numba.cfunc, signature, error_model="numpy")
    try:
        try:
            function = build(cache=True)(kernel)
        except (EOFError, pickle.UnpicklingError):  # A full disk has cut the cache short.
            FunctionCache(kernel).flush()
            function = build(cache=True)(kernel)
    except (RuntimeError, OSError):  # No folder for the cache is writable, or the disk is full.
        function = build()(kernel)
    return function


@functools.cache
def _digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
