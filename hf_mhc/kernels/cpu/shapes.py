"""What the streams' shape implies for the other tensors of a job."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hf_mhc.kernels.cpu import DTYPES, handles
from hf_mhc.kernels.cpu.handles import Attempt, Expected
from hf_mhc.kernels.cpu.jobs import Kernel, Sizes, count_parts, in_order
from hf_mhc.kernels.types import Formula


class Shapes:
    def __init__(self, streams: Expected, sizes: Sizes, formula: Formula, is_dynamic: bool) -> None:
        *tokens, n, width = streams.shape
        self.sizes, self.formula, logits = sizes, formula, sizes.logits
        self.streams, self.hidden = streams, Expected((*tokens, width), streams.dtype)
        self.gates = Expected((*tokens, n * (n + 2) if logits else 2 * n))
        self.projection = Expected((*tokens, 2 * n + logits + 1)) if is_dynamic else None
        self.grad_logits = Expected((*tokens, logits)) if logits and not formula.iters else None
        self.weights = [
            Expected(each) if rows and exists else None
            for rows, alphas in ((2 * n, 2), (logits, 1))
            for each, exists in (((rows, n * width), is_dynamic), ((alphas,), is_dynamic), ((rows,), True))
        ]

    def source(self, writes: int) -> tuple[Expected | None, ...]:
        return self.streams, *(self.gates, self.hidden) * writes, *(None, None) * (2 - writes)

    def attempt(self, kernel: Kernel, writes: int, out: Expected | None, **sections: Sequence[Any]) -> Attempt:
        """It takes `out`, the source's tensors, and those of the other sections in the order of a job."""
        first, second = (self.gates.shape[-1] * (writes > index) for index in range(2))
        sizes = self.sizes._replace(gate_count=first, second_gate_count=second)
        return handles.checked(kernel, sizes, self.formula, (out, *in_order(source=self.source(writes), **sections)))


@functools.lru_cache(maxsize=64)
def shapes_of(
    streams: Sequence[int], dtype: torch.dtype, formula: Formula, is_dynamic: bool, logits: int, threads: int
) -> Shapes | None:
    """None where compiled code cannot check the tensors. With Sinkhorn's rounds, any logits are n * n."""
    count, (n, width) = math.prod(streams[:-2]), streams[-2:]
    if not count or dtype not in DTYPES or not handles.ARE_AVAILABLE:
        return None
    parts, logits = count_parts(count, n * width, threads), n * n if logits and formula.iters else logits
    sizes = Sizes(parts, count, n, width, dtype is torch.bfloat16, logits)
    return Shapes(Expected(tuple(streams), dtype), sizes, formula, is_dynamic)
