"""Compile kernels with Numba, and keep the result on disk.

A kernel calls dozens of helpers. Numba would treat each as a program of its own, which it optimises and turns into
machine code before it does the same again within every caller. The classes here leave that work to the kernel alone.
"""

import contextlib
import functools
import gc
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.typing import Signature

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _LinkOnlyLibrary(JITCodeLibrary):
    """A helper's LLVM code, which is only ever linked into its callers."""

    def _optimize_final_module(self) -> None:
        """Skip the optimisation, which the kernel's own covers."""

    def _finalize_specific(self) -> None:
        # Callers link the copy that is made here. The original's new linkage tells LLVM to emit no machine code for it.
        self._finalized = True
        self._get_module_for_linking()
        for function in self.get_defined_functions():
            function.linkage = "available_externally"
        super()._finalize_specific()


class _HelperCompiler(Compiler):
    """Numba's usual pipeline, with a `_LinkOnlyLibrary` for its result."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _Helper(CPUDispatcher):
    """A function that only compiled code can call. It is compiled once, and not again for each constant argument."""

    def get_call_template(self, args: Sequence[types.Type], kws: dict[str, types.Type]) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


def _decorator(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    return functools.partial(_Helper, targetoptions=_OPTIONS | options, pipeline_class=_HelperCompiler)


# This decorator is for helpers that allocate arrays, which needs Numba's runtime.
allocating_helper = _decorator()
# Without the runtime, passing an array changes no reference count.
helper = _decorator(_nrt=False)
# This one is for helpers that are small, or that take or return a vector.
inlined = _decorator(_nrt=False, forceinline=True)
# A function without the runtime cannot return an array view, so Numba copies such a helper's body into its caller.
inlined_by_numba = numba.njit(inline="always")


@functools.cache
def compiled(kernel: Callable[..., None], signature: Signature) -> CFunc:
    """Return the kernel as a C function, from the disk if possible. Keeping it here keeps its `address` valid."""
    # Numba notices changes only in the kernel's own file. Its cache is named after the function, so that name gets a
    # digest of all the files.
    kernel.__qualname__ = f"{kernel.__name__}_{_digest()}"
    build = functools.partial(numba.cfunc, signature, error_model="numpy")
    with _garbage_collection_paused():
        try:
            try:
                return build(cache=True)(kernel)
            except (EOFError, pickle.UnpicklingError):  # A full disk has left a truncated file in the cache.
                FunctionCache(kernel).flush()
                return build(cache=True)(kernel)
        except (RuntimeError, OSError):  # No folder for the cache is writable, or the disk is full.
            return build()(kernel)


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector. The compiler's allocations would make it scan the whole heap several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
