"""Launch a kernel. Its settings follow from the connection's shape alone, so every run sums in the same order."""

import collections
import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
import triton

from hf_mhc._upstream.triton import direct_launcher
from hf_mhc.kernels.triton.tiles import KernelSpec
from hf_mhc.kernels.types import Launch

_ALIGNMENT = 16  # Triton compiles other code for a pointer that is a multiple of this many bytes.
_Examples = ParamSpec("_Examples")


class Kernel:
    """A kernel with its grid and its last arguments. Only its first launch goes through Triton's JIT.

    Later launches run the code that the JIT chose then, so they must differ from the first only in their addresses,
    which must be as aligned, and in the integers that the kernel does not specialise on. `planned` sees to the former.
    """

    def __init__(
        self,
        function: triton.JITFunction,
        grid: tuple[int, ...],
        threads: int,
        *last: object,
        registers: int | None = None,
    ) -> None:
        self.function, self.grid, self.threads, self.registers, self.last = function, grid, threads, registers, last
        self.next_launch: Callable[..., None] | None = None

    def __call__(self, *arguments: object) -> None:
        if self.next_launch:
            self.next_launch(*arguments, *self.last)
            return
        compiled = launch(self.function, self.grid, self.threads, self.registers, *arguments, *self.last)
        if compiled is not None:  # The interpreter compiles nothing.
            self.next_launch = direct_launcher(compiled, self.grid)


def planned(prepare: Callable[_Examples, Callable[..., None]]) -> Callable[_Examples, Launch]:
    """Make a backend's function from one that prepares an op's kernels, and returns a function of the op's records."""

    @functools.wraps(prepare)
    def plan(*examples: _Examples.args, **named: _Examples.kwargs) -> Launch:
        by_alignment: dict[Any, Callable[..., None]] = collections.defaultdict(lambda: prepare(*examples, **named))

        def run(addresses: list[int], *records: Any) -> None:
            kernels, streams = by_alignment[tuple([each % _ALIGNMENT for each in addresses])], records[0].streams
            # Under a device map, the streams need not be on the current device.
            if streams.is_cuda and streams.get_device() != torch.cuda.current_device():
                with torch.cuda.device_of(streams):
                    kernels(*records)
            else:
                kernels(*records)

        return run

    return plan


def launch(
    function: triton.JITFunction, grid: tuple[int, ...], threads: int, registers: int | None, *arguments: object
) -> Any:
    """Launch through Triton's JIT on the current device, and return the compiled kernel."""
    if triton.knobs.runtime.interpret:
        function[grid](*arguments)
        return None
    warp_size = triton.runtime.driver.active.get_current_target().warp_size
    return function[grid](*bound(arguments), **options(threads, warp_size, None if torch.version.hip else registers))


def options(threads: int, warp_size: int, registers: int | None) -> dict[str, int]:
    """Return the compiler's options. Only NVIDIA's takes a number of registers."""
    # From Triton 3.10 on, a product and a sum are one instruction only on request.
    found = {"num_warps": max(1, threads // warp_size), "num_stages": 1, "enable_fp_fusion": True}
    return found | {"maxnreg": registers} if registers else found


def bound(arguments: tuple[object, ...]) -> tuple[object, ...]:
    """Return the arguments as the JIT must get them."""
    return tuple(_constant(each) if type(each) is KernelSpec else each for each in arguments)


@functools.cache
def _constant(shape: KernelSpec) -> KernelSpec:
    """Wrap each field in `constexpr`, since Triton 3.6 does not treat a constant tuple's fields as constants."""
    return KernelSpec._make(map(triton.language.constexpr, shape))
