"""The Triton backend. `hf_mhc.kernels.library` describes each function.

Block sizes follow from the shapes alone. There is no autotuning and no host synchronisation, so CUDA graphs work.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from hf_mhc.kernels.triton import backward, forward, sinkhorn

Maybe = Tensor | None

_PROGRAMS = 512  # Enough to fill a large GPU. Sums are split into shares until there are this many.
_MOST_SHARES = 32
_TILE_VALUES = 4096  # In a tile that takes no matrix product.
_PHI_VALUES = 4096  # In a block of phi.
_DOT_SIDE = 16  # The least that tl.dot takes.


def read(
    streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool,
    phi: Maybe, alpha: Maybe, bias: Tensor, phi_res: Maybe, alpha_res: Maybe, bias_res: Maybe,
    eps: float, iters: int, keep_projection: bool,
    written: Maybe, hidden: Tensor, gates: Tensor, projection: Maybe,
) -> None:  # fmt: skip
    tokens, width, shape = _sizes(streams, gates)
    logits = 0 if bias_res is None else len(bias_res)
    blocks, partial, shares = _product_blocks(streams, shape, logits), None, 0
    if phi is not None:
        programs = triton.cdiv(tokens, blocks["TOKENS"])
        shares = _shares(programs, triton.cdiv(width, blocks["COLUMNS"]))
        partial = gates.new_empty((tokens, shares, 2 * shape["N"] + logits + 1))
        _launch(
            forward.project, (programs, shares), streams, earlier, update, phi, phi_res, written, partial,
            tokens, width, UNIT_SUMS=unit_sums, **shape, **blocks,
        )  # fmt: skip
    elif earlier is not None and update is not None and written is not None:
        write(streams, earlier, update, unit_sums, written)
    tile = _tile(width, shape)
    _launch(
        forward.read, (triton.cdiv(tokens, tile["TOKENS"]),), streams if written is None else written, partial,
        alpha, bias, alpha_res, bias_res, hidden, gates, projection, tokens, width, shares, eps,
        LOGITS=logits, ROWS=blocks["ROWS"], **shape, **tile,
    )  # fmt: skip
    if iters and logits:
        _launch_sinkhorn(sinkhorn.normalise_gates, tokens, iters, shape["N"], gates)


def write(streams: Tensor, earlier: Tensor, update: Tensor, unit_sums: bool, written: Tensor) -> None:
    tokens, width, shape = _sizes(streams, earlier)
    tile = _tile(width, shape)
    grid = (triton.cdiv(tokens, tile["TOKENS"]), triton.cdiv(width, tile["COLUMNS"]))
    _launch(forward.write, grid, streams, earlier, update, written, tokens, width, UNIT_SUMS=unit_sums, **shape, **tile)


def write_backward(grad: Tensor, gates: Tensor, update: Tensor, grad_update: Tensor, grad_gates: Tensor) -> None:
    tokens, width, shape = _sizes(grad, gates)
    tile = _tile(width, shape)
    grid = (triton.cdiv(tokens, tile["TOKENS"]),)
    _launch(backward.write_backward, grid, grad, gates, update, grad_update, grad_gates, tokens, width, **shape, **tile)


def gate_gradients(
    streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool,
    gates: Tensor, grad: Tensor, grad_hidden: Tensor, grad_gates: Tensor,
) -> None:  # fmt: skip
    tokens, width, shape = _sizes(streams, gates)
    tile = _tile(width, shape)
    _launch(
        backward.gate_gradients, (triton.cdiv(tokens, tile["TOKENS"]),), streams, earlier, update,
        grad, grad_hidden, grad_gates, tokens, width, UNIT_SUMS=unit_sums, **shape, **tile,
        maxnreg=128,  # Left to itself, the assembler spills for sm_80 to save registers.
    )  # fmt: skip


def sinkhorn_backward(logits: Tensor, grad: Tensor, n: int, iters: int, grad_logits: Tensor) -> None:
    _launch_sinkhorn(sinkhorn.sinkhorn_backward, logits.numel() // (n * n), iters, n, logits, grad, grad_logits)


def read_backward(
    streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool,
    gates: Tensor, grad: Tensor, grad_hidden: Tensor, phi: Maybe, phi_res: Maybe, grad_projection: Maybe,
    for_source: bool, for_phi: bool,
    grad_streams: Maybe, grad_earlier: Maybe, grad_update: Maybe, grad_phi: Maybe,
) -> None:  # fmt: skip
    tokens, width, shape = _sizes(streams, gates)
    n, blocks = shape["N"], _product_blocks(streams, shape, 0 if phi_res is None else len(phi_res))
    programs = triton.cdiv(width, blocks["COLUMNS"])
    shares = _shares(programs, triton.cdiv(tokens, blocks["TOKENS"]))
    post_shares = None if grad_earlier is None else gates.new_empty((programs, tokens, n))
    phi_shares = None if grad_phi is None else gates.new_empty((shares, *grad_phi.shape))
    _launch(
        backward.read_backward, (programs, shares), streams, earlier, update, gates, grad, grad_hidden,
        phi, phi_res, grad_projection, grad_streams, post_shares, grad_update, phi_shares, tokens, width,
        UNIT_SUMS=unit_sums, **shape, **blocks,
    )  # fmt: skip
    if grad_earlier is not None and post_shares is not None:
        grad_earlier.view(tokens, -1)[:, n : 2 * n] = post_shares.sum(0)
    if phi_shares is not None:
        torch.sum(phi_shares, 0, out=grad_phi)


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    # Under a device map, the tensors need not be on the current device.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **{"num_warps": 8} | constants)


def _launch_sinkhorn(kernel: Any, tokens: int, iters: int, n: int, *tensors: Tensor) -> None:
    slots = triton.next_power_of_2(n)
    block = max(1, 256 // slots**2)
    grid = (triton.cdiv(tokens, block),)
    _launch(kernel, grid, tensors[0], *tensors[1:], tokens, iters, N=n, SLOTS=slots, TOKENS=block, num_warps=2)


def _sizes(streams: Tensor, gates: Tensor) -> tuple[int, int, dict[str, int]]:
    n, width = streams.shape[-2:]
    return streams.numel() // (n * width), width, {"N": n, "SLOTS": triton.next_power_of_2(n), "GATES": gates.shape[-1]}


def _tile(width: int, shape: dict[str, int]) -> dict[str, int]:
    values = _TILE_VALUES // shape["SLOTS"]
    columns = min(values, max(64, triton.next_power_of_2(width)))
    return {"TOKENS": values // columns, "COLUMNS": columns}


def _product_blocks(streams: Tensor, shape: dict[str, int], logits: int) -> dict[str, Any]:
    rows = max(_DOT_SIDE, triton.next_power_of_2(2 * shape["N"] + logits))
    return {
        "LOGITS": logits,
        "ROWS": rows,
        "TOKENS": _DOT_SIDE,
        "COLUMNS": min(128, _PHI_VALUES // rows) // shape["SLOTS"],
        # TF32 holds 16-bit streams exactly, and phi as finely as fp16 would. Three passes of it match fp32.
        "PRECISION": "tf32x3" if streams.dtype == torch.float32 else "tf32",
        "num_stages": 2,
    }


def _shares(programs: int, most: int) -> int:
    return min(triton.cdiv(_PROGRAMS, programs), most, _MOST_SHARES)
