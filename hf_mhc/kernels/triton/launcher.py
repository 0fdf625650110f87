"""Launch a kernel. Its settings follow from the connection's shape alone, so every run sums in the same order."""

import functools

import torch
import triton
from torch import Tensor

from hf_mhc.kernels.triton.tiles import Shape


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    threads: int,
    on: Tensor,
    *arguments: object,
    registers: int | None = None,
) -> None:
    """On the device of the tensor `on`, which under a device map need not be the current one."""
    arguments = arguments if triton.knobs.runtime.interpret else bound(arguments)
    with torch.cuda.device_of(on):
        kernel[grid](*arguments, **options(threads, _warp_size(on.device), None if torch.version.hip else registers))


def options(threads: int, warp_size: int, registers: int | None) -> dict[str, int]:
    """Only NVIDIA's compiler takes a number of registers."""
    # From Triton 3.10 on, a product and a sum are one instruction only on request.
    found = {"num_warps": max(1, threads // warp_size), "num_stages": 1, "enable_fp_fusion": True}
    return found | {"maxnreg": registers} if registers else found


def bound(arguments: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(_constant(each) if type(each) is Shape else each for each in arguments)


@functools.cache
def _constant(shape: Shape) -> Shape:
    """Triton 3.6's compiler does not take a constant's fields for constants."""
    return Shape._make(map(triton.language.constexpr, shape))


@functools.cache
def _warp_size(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32
