"""Launch a kernel, in the configuration that Triton's autotuner finds fastest among a few."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from hf_mhc.kernels.triton.tiles import Shape

# Block sizes, and options such as `num_warps`.
Settings = dict[str, int]
Grid = tuple[int, ...] | Callable[[Settings], tuple[int, ...]]

_LEAST_TUNED_VALUES = 1 << 22  # A smaller launch is over too soon for its time to say anything.


def launch(
    kernel: Any, grid: Grid, streams: Tensor, choices: list[Settings], *arguments: Any, **constants: Any
) -> None:
    """Tuning waits for the GPU, and its choice can change a sum's rounding. Where that matters, the first one runs."""
    arguments = arguments if triton.knobs.runtime.interpret else bound(arguments)
    is_tuned = (
        len(choices) > 1
        and streams.is_cuda
        and streams.numel() >= _LEAST_TUNED_VALUES
        and not (torch.cuda.is_current_stream_capturing() or torch.are_deterministic_algorithms_enabled())
    )
    # Under a device map, the tensors need not be on the current device.
    with torch.cuda.device_of(streams):
        if is_tuned:
            tuned(kernel, streams.dtype, *(tuple(each.items()) for each in choices))[grid](*arguments, **constants)
        else:
            kernel[grid](*arguments, **constants, **choices[0])


def bound(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_constant(each) if type(each) is Shape else each for each in arguments)


@functools.cache
def _constant(shape: Shape) -> Shape:
    """Triton 3.6's compiler does not take a constant's fields for constants."""
    return Shape._make(map(triton.language.constexpr, shape))


@functools.cache
def tuned(kernel: Any, _: torch.dtype, *choices: tuple[tuple[str, int], ...]) -> Any:
    configs = []
    for blocks in map(dict, choices):
        options = {name: blocks.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in blocks}
        configs.append(triton.Config(blocks, **options))
    return triton.autotune(configs, key=["width", "S"])(kernel)


def is_nvidia() -> bool:
    return torch.version.hip is None


def precision() -> str:
    """Of the products with `phi`. Three passes of TF32 keep fp32's precision, on the tensor cores."""
    if not is_nvidia():
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def settings(warps: int, **blocks: int) -> Settings:
    # With 128 registers a thread, two programs of eight warps share a multiprocessor. AMD's wavefronts are 64 wide.
    own = {"num_warps": warps, "maxnreg": 128} if is_nvidia() else {"num_warps": warps // 2}
    # From Triton 3.10 on, a product and a sum are one instruction only on request.
    return own | {"num_stages": 1, "enable_fp_fusion": True} | blocks
