"""The backward kernels. Each thread runs one until no part of the job is left."""

import numpy as np

from hf_mhc.kernels.cpu.algebra import product
from hf_mhc.kernels.cpu.compiler import helper, inlined
from hf_mhc.kernels.cpu.gates import (
    alpha_of,
    count_gates,
    count_logits,
    gather,
    row_vector,
    scatter,
    set_logits,
    sigmoid,
    sinkhorn,
    sinkhorn_backward,
)
from hf_mhc.kernels.cpu.jobs import Job, claim, finishes_last
from hf_mhc.kernels.cpu.memory import Matrix, Rows, fetch, matrix, padded, put, registers, scratch
from hf_mhc.kernels.cpu.phi import complete_gradient, logit_of, pack_logits, pack_phi, packed_rows, phi_row
from hf_mhc.kernels.cpu.tiles import (
    as_hidden,
    as_streams,
    as_update,
    fetch_streams,
    flat_rows,
    gates_of,
    load_source,
    next_tile,
    pitch,
)
from hf_mhc.kernels.cpu.vectors import LANES, SPAN, TILE, element, fma, load, splat, splat_tokens, store, total


def write_backward(job: Job) -> None:
    """Find the gradients of a write's update and gates. `job.source.streams` is the written streams' gradient."""
    streams = as_streams(job, job.source.streams)
    grad, grad_post = registers(), registers()
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            _zero(job, grad_post)
            for c in range(0, job.size.width, SPAN):
                fetch_streams(job, streams, token, c, grad)
                _write_backward_vector(job, token, c, grad, grad_post)
            _put_grad_post(job, token, grad_post)


def mixing_gradient(job: Job) -> None:
    """Find the gradient of the mixing matrix, for a manifold whose backward pass runs in PyTorch."""
    n = job.size.n
    x = flat_rows(job, 1)
    sums = registers()
    grad = as_streams(job, job.downstream.grad_mixed)
    out = matrix(job.out, job.size.tokens * n, n)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            load_source(job, token, x, 0)
            for i in range(n):
                _dot_streams(job, grad, token * n + i, x, 0, job.formula.unit_sums, sums)
                for j in range(n):
                    out[token * n + j, i] = total(load(sums, j, 0))


def room_for_a_part(n: int, width: int, logits: int) -> tuple[int, int]:
    """Return the shape of one part's partial sums. Each logit has a row: the gradients of `phi`, bias and alpha."""
    return padded.py_func(2 * n + logits, 4), n * padded.py_func(width, SPAN) + LANES


def read_backward(job: Job) -> None:
    """Find a read's gradients. `job.out` is workspace, with a `room_for_a_part` for each part."""
    n = job.size.n
    given = job.downstream
    rows = 2 * n + job.size.logits
    packed = packed_rows(job)
    gate_count = count_gates(job)
    length = n * pitch(job)
    is_dynamic = job.weights.phi != 0
    needs_phi = is_dynamic and job.gradients.streams != 0
    runs_sinkhorn = job.formula.iters > 0 and job.size.logits > 0

    x = flat_rows(job, TILE)
    phi = flat_rows(job, packed if needs_phi else 0)
    through_phi = flat_rows(job, TILE if needs_phi else 0)
    projection = scratch(rows + 1, TILE)
    logits = scratch(rows, TILE)
    grad = scratch(max(rows + 1, gate_count), TILE)
    row_softmax = scratch(n * n, TILE)
    sums = scratch(2 * job.formula.iters * n, TILE)
    factors = scratch(TILE, padded(packed, 4))
    if needs_phi:
        pack_phi(job, phi)
    for _ in range(job.size.parts):
        part, start, stop = claim(job)
        if part == job.size.parts:
            break
        grad_weights = matrix(job.out + 4 * part * padded(rows, 4) * (length + LANES), padded(rows, 4), length + LANES)
        _clear(grad_weights, 0 if job.gradients.phi else length)
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            gather(grad, 0, given.grad_gates, gate_count, first, count)
            for t in range(count):
                load_source(job, first + t, x, t)
                _add_gate_gradients(job, first + t, x, t, runs_sinkhorn, grad)
            if is_dynamic:
                gather(projection, 0, given.projection, rows + 1, first, count)
            elif job.weights.projected:
                gather(projection, 0, job.weights.projected, rows, first, count)
                store(projection, rows, 0, splat_tokens(1))
            set_logits(job, projection, logits)
            if runs_sinkhorn:
                sinkhorn(job, logits, row_softmax, sums)
                sinkhorn_backward(job, logits, row_softmax, sums, grad)
            elif job.size.logits:
                gather(grad, 2 * n, given.grad_logits, job.size.logits, first, count)
            _logits_backward(job, projection, logits, grad, grad_weights)
            if job.weights.projected:
                # The layer's first read made this projection, so it propagates the gradient, also through the RMS.
                scatter(job.gradients.projected, rows, first, count, grad, 0)
                store(grad, rows, 0, splat_tokens(0))
            pack_logits(job, grad)
            if job.gradients.phi:
                for k in range(packed):
                    for t in range(count):
                        factors[t, k] = grad[k, t]
                upcoming = next_tile(job, job.source.streams, first)
                product(grad_weights, True, packed, factors, x, count, length, upcoming)
            if needs_phi:
                product(through_phi, False, count, grad, phi, packed, length, next_tile(job, given.grad_mixed, first))
            if job.gradients.streams:
                for t in range(count):
                    _put_source_gradients(job, first + t, x, through_phi, t, grad[rows, t])
        if finishes_last(job):
            _sum_parts(job, rows, length)


@helper
def _clear(values: Matrix, first: int) -> None:
    """Set each row to zero from the column `first` on."""
    for row in range(len(values)):
        for c in range(first, values.shape[1]):
            values[row, c] = 0


@inlined
def _zero(job: Job, sums: Matrix) -> None:
    for j in range(job.size.n):
        store(sums, j, 0, splat(0))


@inlined
def _dot_streams(job: Job, rows: Rows, row: int, x: Matrix, t: int, less_first: bool, sums: Matrix) -> None:
    """Multiply a row by each stream of `x[t]`, and leave a vector of partial sums for each stream.

    With `less_first`, the first stream is subtracted from each stream beforehand.
    """
    step = pitch(job)
    _zero(job, sums)
    for c in range(0, step, SPAN):
        values = fetch(rows, row, c)
        origin = load(x, t, c) if less_first else splat(0)
        for j in range(job.size.n):
            store(sums, j, 0, fma(values, load(x, t, j * step + c) - origin, load(sums, j, 0)))


@helper
def _add_gate_gradients(job: Job, token: int, x: Matrix, t: int, with_mix: bool, grad: Matrix) -> None:
    """Add the gradients of `pre` and of the mixing matrix to `grad`."""
    n = job.size.n
    sums = registers()
    grad_mixed = as_streams(job, job.downstream.grad_mixed)
    _dot_streams(job, as_hidden(job, job.downstream.grad_hidden), token, x, t, False, sums)
    for j in range(n):
        grad[j, t] += total(load(sums, j, 0))
    if not with_mix:
        return
    for i in range(n):
        _dot_streams(job, grad_mixed, token * n + i, x, t, job.formula.unit_sums, sums)
        for j in range(n):
            grad[(2 + j) * n + i, t] += total(load(sums, j, 0))


@helper
def _logits_backward(job: Job, projection: Matrix, logits: Matrix, grad: Matrix, grad_weights: Matrix) -> None:
    """Propagate `grad` from the gates back to `phi @ vec(X)`, and add to the gradients of bias and alpha.

    The last row of `grad` becomes the factor of X in the gradient that comes through the RMS.
    """
    n = job.size.n
    rows = 2 * n + job.size.logits
    length = n * pitch(job)
    pre_scale = 0.0 if job.formula.reads_whole else 1.0
    inverse_rms = row_vector(projection, rows)
    through_rms = splat_tokens(0)
    for k in range(rows):
        grad_logit = row_vector(grad, k)
        if k < 2 * n:
            share = sigmoid(row_vector(logits, k))
            grad_logit = grad_logit * share * (1.0 - share) * (job.formula.post_scale if k >= n else pre_scale)
        grad_alpha = grad_logit * row_vector(projection, k)
        grad_weights[k, length] += total(grad_logit)
        grad_weights[k, length + 1] += total(grad_alpha)
        through_rms = fma(alpha_of(job, k), grad_alpha, through_rms)
        store(grad, k, 0, grad_logit * inverse_rms * alpha_of(job, k))
    store(grad, rows, 0, through_rms * inverse_rms * inverse_rms / (-n * job.size.width))


@helper
def _put_source_gradients(
    job: Job, token: int, x: Matrix, through_phi: Matrix, t: int, through_rms: np.float32
) -> None:
    """Store one token's gradients of the streams, and of the write that made them, in one sweep."""
    n = job.size.n
    step = pitch(job)
    given = job.downstream
    out = as_streams(job, job.gradients.streams)
    grad_mixed, grad_hidden = as_streams(job, given.grad_mixed), as_hidden(job, given.grad_hidden)
    gates = gates_of(job, given.gates, count_gates(job), token)
    grad, grad_x, grad_post = registers(), registers(), registers()
    _zero(job, grad_post)
    for c in range(0, step, SPAN):
        fetch_streams(job, grad_mixed, token, c, grad)
        incoming = fetch(grad_hidden, token, c)
        for j in range(n):
            values = load(through_phi, t, j * step + c) if len(through_phi) else splat(0)
            values = fma(element(gates, 0, j), incoming, fma(through_rms, load(x, t, j * step + c), values))
            if len(gates) > 2:
                for i in range(n):
                    values = fma(element(gates, 2 + j, i), load(grad, i, 0), values)
            else:
                values = values + load(grad, j, 0)
            put(out, token * n + j, c, values)
            store(grad_x, j, 0, values)
        if job.source.update:
            _write_backward_vector(job, token, c, grad_x, grad_post)
    if job.source.update:
        _put_grad_post(job, token, grad_post)


@inlined
def _write_backward_vector(job: Job, token: int, c: int, grad: Matrix, grad_post: Matrix) -> None:
    """Store one vector of the update's gradient, and add to that of `post`.

    `grad` has one vector of each stream of the written streams' gradient.
    """
    gates = gates_of(job, job.source.gates, job.size.gate_count, token)
    update = fetch(as_update(job, job.source.update), token, c)
    grad_update = splat(0)
    for i in range(job.size.n):
        grad_update = fma(element(gates, 1, i), load(grad, i, 0), grad_update)
        store(grad_post, i, 0, fma(load(grad, i, 0), update, load(grad_post, i, 0)))
    put(as_update(job, job.gradients.update), token, c, grad_update)


@inlined
def _put_grad_post(job: Job, token: int, grad_post: Matrix) -> None:
    """Store one token's gradient of the write's gates, which is zero for all but `post`."""
    grad_gates = matrix(job.gradients.gates, job.size.tokens, job.size.gate_count)
    for k in range(job.size.gate_count):
        grad_gates[token, k] = 0
    for i in range(job.size.n):
        grad_gates[token, job.size.n + i] = total(load(grad_post, i, 0))


@helper
def _sum_parts(job: Job, rows: int, length: int) -> None:
    """Add up the parts' gradients of the weights in a fixed order, so that repeated runs are bit-identical."""
    n = job.size.n
    out = job.gradients
    height = padded(rows, 4)
    parts = matrix(job.out, job.size.parts * height, length + LANES)
    for packed in range(packed_rows(job) if out.phi else 0):
        for j in range(n):
            for c in range(0, job.size.width, SPAN):
                values = splat(0)
                for part in range(job.size.parts):
                    values = values + load(parts, part * height + packed, j * pitch(job) + c)
                put(phi_row(job, out, logit_of(job, packed), 1), j, c, values)
    if out.phi:
        complete_gradient(job)
    for k in range(count_logits(job)):
        bias = matrix(out.bias + 4 * k if k < 2 * n else out.bias_res + 4 * (k - 2 * n), 1, 1)
        bias[0, 0] = 0
        for part in range(job.size.parts):
            bias[0, 0] += parts[part * height + k, length]
        if out.alpha:
            alpha = matrix(out.alpha + 4 * (k // n) if k < 2 * n else out.alpha_res, 1, 1)
            if k == 0 or k == n or k == 2 * n:
                alpha[0, 0] = 0
            for part in range(job.size.parts):
                alpha[0, 0] += parts[part * height + k, length + 1]
