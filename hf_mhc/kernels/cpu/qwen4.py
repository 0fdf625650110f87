"""The kernels of Qwen4's gated read, forward and backward."""

import numpy as np

from hf_mhc.kernels.cpu.compiler import inlined
from hf_mhc.kernels.cpu.gates import sigmoid
from hf_mhc.kernels.cpu.jobs import Job, claim
from hf_mhc.kernels.cpu.memory import Rows, fetch, put
from hf_mhc.kernels.cpu.tiles import as_hidden, as_streams
from hf_mhc.kernels.cpu.vectors import SPAN, fma, splat, total


def norm_streams(job: Job) -> None:
    """Normalise each stream by its own RMS, and scale each channel by 1 plus its weight."""
    n, width, given = job.size.n, job.size.width, job.operands
    x, out = as_hidden(job, given.streams), as_hidden(job, job.out)
    weight = Rows(given.second, width, 0, 1)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for row in range(start * n, stop * n):
            inverse_rms = _inverse_rms(job, x, row)
            for c in range(0, width, SPAN):
                put(out, row, c, fetch(x, row, c) * inverse_rms * (fetch(weight, row % n, c) + 1.0))


def norm_streams_backward(job: Job) -> None:
    """Find the gradients of `norm_streams`. Each part adds its share of the weight's to zeros in `job.out`."""
    n, width, given = job.size.n, job.size.width, job.operands
    x, grad = as_hidden(job, given.streams), as_hidden(job, given.grad)
    grad_x = as_hidden(job, job.operand_gradients.streams)
    weight, grad_weight = Rows(given.second, width, 0, 1), Rows(job.out, width, 0, 1)
    for _ in range(job.size.parts):
        part, start, stop = claim(job)
        for row in range(start * n, stop * n):
            inverse_rms = _inverse_rms(job, x, row)
            j = row % n
            along = splat(0)
            for c in range(0, width, SPAN):
                product = fetch(grad, row, c) * fetch(x, row, c) * inverse_rms
                put(grad_weight, part * n + j, c, fetch(grad_weight, part * n + j, c) + product)
                along = fma(product, fetch(weight, j, c) + 1.0, along)
            pull = total(along) * inverse_rms / width
            for c in range(0, width, SPAN):
                scaled = fetch(grad, row, c) * (fetch(weight, j, c) + 1.0)
                put(grad_x, row, c, (scaled - fetch(x, row, c) * pull) * inverse_rms)


def gated_mean(job: Job) -> None:
    """Average the streams, with a sigmoid gate on each channel of each."""
    n, given = job.size.n, job.operands
    x, logits, out = as_streams(job, given.streams), as_streams(job, given.second), as_hidden(job, job.out)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            for c in range(0, job.size.width, SPAN):
                sums = splat(0)
                for row in range(token * n, (token + 1) * n):
                    sums = fma(sigmoid(fetch(logits, row, c)), fetch(x, row, c), sums)
                put(out, token, c, sums / n)


def gated_mean_backward(job: Job) -> None:
    """Find the gradients of `gated_mean` for the streams and the logits."""
    n, given = job.size.n, job.operands
    x, logits, grad = as_hidden(job, given.streams), as_hidden(job, given.second), as_hidden(job, given.grad)
    grad_x, grad_logits = as_hidden(job, job.operand_gradients.streams), as_hidden(job, job.operand_gradients.second)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for row in range(start * n, stop * n):
            for c in range(0, job.size.width, SPAN):
                gate = sigmoid(fetch(logits, row, c))
                through = fetch(grad, row // n, c) * gate * (1.0 / n)
                put(grad_x, row, c, through)
                put(grad_logits, row, c, through * fetch(x, row, c) * (1.0 - gate))


@inlined
def _inverse_rms(job: Job, x: Rows, row: int) -> float:
    squares = splat(0)
    for c in range(0, job.size.width, SPAN):
        values = fetch(x, row, c)
        squares = fma(values, values, squares)
    return 1.0 / np.sqrt(total(squares) / job.size.width + job.formula.eps)
