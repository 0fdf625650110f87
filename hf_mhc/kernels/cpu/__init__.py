"""The CPU backend: kernels that Numba compiles at first use. `hf_mhc.kernels.library` describes each function."""

import torch
from torch import Tensor

from hf_mhc.kernels.cpu import backward, forward, sinkhorn
from hf_mhc.kernels.cpu.jobs import Job, count_parts, run

Maybe = Tensor | None


def read(
    streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool,
    phi: Maybe, alpha: Maybe, bias: Tensor, phi_res: Maybe, alpha_res: Maybe, bias_res: Maybe,
    eps: float, iters: int, keep_projection: bool,
    written: Maybe, hidden: Tensor, gates: Tensor, projection: Maybe,
) -> None:  # fmt: skip
    job = _job(
        streams, gates, unit_sums, earlier=earlier, update=update,
        phi=phi, alpha=alpha, bias=bias, phi_res=phi_res, alpha_res=alpha_res, bias_res=bias_res,
        written=written, hidden=hidden, projection=projection,
    )  # fmt: skip
    job.eps, job.iters, job.logits = eps, iters, 0 if bias_res is None else bias_res.shape[0]
    run(forward.read, job)


def write(streams: Tensor, earlier: Tensor, update: Tensor, unit_sums: bool, written: Tensor) -> None:
    run(forward.write, _job(streams, earlier, unit_sums, earlier=earlier, update=update, written=written))


def write_backward(grad: Tensor, gates: Tensor, update: Tensor, grad_update: Tensor, grad_gates: Tensor) -> None:
    job = _job(
        grad, gates, False, grad=grad, earlier=gates, update=update, grad_update=grad_update, grad_earlier=grad_gates
    )
    run(backward.write_backward, job)


def gate_gradients(
    streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool,
    gates: Tensor, grad: Tensor, grad_hidden: Tensor, grad_gates: Tensor,
) -> None:  # fmt: skip
    job = _job(
        streams, gates, unit_sums, earlier=earlier, update=update,
        grad=grad, grad_hidden=grad_hidden, grad_gates=grad_gates,
    )  # fmt: skip
    run(backward.gate_gradients, job)


def sinkhorn_backward(logits: Tensor, grad: Tensor, n: int, iters: int, grad_logits: Tensor) -> None:
    tokens = logits.numel() // (n * n)
    job = Job(parts=count_parts(tokens, n * n * iters), tokens=tokens, n=n, iters=iters)
    job.mixing_logits, job.grad, job.grad_logits = logits.data_ptr(), grad.data_ptr(), grad_logits.data_ptr()
    run(sinkhorn.backward, job)


def read_backward(
    streams: Tensor, earlier: Maybe, update: Maybe, unit_sums: bool,
    gates: Tensor, grad: Tensor, grad_hidden: Tensor, phi: Maybe, phi_res: Maybe, grad_projection: Maybe,
    for_source: bool, for_phi: bool,
    grad_streams: Maybe, grad_earlier: Maybe, grad_update: Maybe, grad_phi: Maybe,
) -> None:  # fmt: skip
    job = _job(
        streams, gates, unit_sums, earlier=earlier, update=update,
        grad=grad, grad_hidden=grad_hidden, phi=phi, phi_res=phi_res, grad_projection=grad_projection,
        grad_streams=grad_streams, grad_earlier=grad_earlier, grad_update=grad_update, grad_phi=grad_phi,
    )  # fmt: skip
    job.logits = 0 if phi_res is None else phi_res.shape[0]
    if grad_phi is None or job.parts == 1:
        run(backward.read_backward, job)
        return
    by_part = grad_phi.new_zeros((job.parts, *grad_phi.shape))
    job.grad_phi = by_part.data_ptr()
    run(backward.read_backward, job)
    torch.sum(by_part, 0, out=grad_phi)


def _job(streams: Tensor, gates: Tensor, unit_sums: bool, **tensors: Maybe) -> Job:
    n, width = streams.shape[-2:]
    tokens = streams.numel() // (n * width)
    return Job(
        parts=count_parts(tokens, n * width),
        tokens=tokens,
        n=n,
        width=width,
        gate_count=gates.shape[-1],
        is_bf16=streams.dtype == torch.bfloat16,
        unit_sums=unit_sums,
        streams=streams.data_ptr(),
        gates=gates.data_ptr(),
        **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
    )
