"""The backward kernels. Each thread runs one until no part of the job is left."""

from typing import NamedTuple

import numpy as np

from hf_mhc.kernels.cpu.algebra import NOTHING, add_product, dots
from hf_mhc.kernels.cpu.compiler import allocating_helper, helper
from hf_mhc.kernels.cpu.gates import alpha_of, gather, get, set_logits, sigmoid, sinkhorn, sinkhorn_backward
from hf_mhc.kernels.cpu.jobs import Job, claim, finishes_last
from hf_mhc.kernels.cpu.memory import Matrix, fetch, matrix, padded, put, registers, scratch
from hf_mhc.kernels.cpu.tiles import (
    as_hidden,
    as_streams,
    fetch_streams,
    flat_rows,
    gates_of,
    load_phi,
    load_source,
    next_tile,
    phi_row,
    pitch,
)
from hf_mhc.kernels.cpu.vectors import LANES, SPAN, TILE, element, fma, load, splat, splat_tokens, store, total


class _Token(NamedTuple):
    """Scratch space for one token."""

    grad: Matrix  # of the mixed streams
    offsets: Matrix  # the streams, less their origin
    by_mix: Matrix


@allocating_helper
def _token_scratch(job: Job) -> _Token:
    n, row = job.size.n, pitch(job) + LANES
    return _Token(scratch(n, row), scratch(n, row), scratch(n, padded(n, 4)))


def write_backward(job: Job) -> None:
    """The source's streams are the gradient of the written ones."""
    nowhere = matrix(0, 0, 0)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            _through_write(job, token, nowhere, np.intp(0))


def mixing_gradient(job: Job) -> None:
    n, x, work = job.size.n, flat_rows(job, np.intp(1)), _token_scratch(job)
    for _ in range(job.size.parts):
        _, start, stop = claim(job)
        for token in range(start, stop):
            load_source(job, token, x, np.intp(0))
            _set_by_mix(job, token, x, np.intp(0), work)
            for j in range(n):
                for i in range(n):
                    matrix(job.out, job.size.tokens * n, n)[token * n + j, i] = work.by_mix[j, i]


def read_backward(job: Job) -> None:
    """`job.out` has room for each part's sums over its tokens: for each logit, a row of `phi` and two numbers."""
    n, given, is_dynamic = job.size.n, job.downstream, job.weights.phi != 0
    rows, gate_count = 2 * n + job.size.logits, n * (n + 2) if job.size.logits else 2 * n
    length, runs_sinkhorn = n * pitch(job), job.formula.iters > 0 and job.size.logits > 0
    x, by_x, work = flat_rows(job, np.intp(TILE)), flat_rows(job, np.intp(TILE)), _token_scratch(job)
    phi = flat_rows(job, rows if is_dynamic and job.by_source.streams else 0)
    projection, logits, grad = scratch(rows + 1, TILE), scratch(rows, TILE), scratch(max(rows + 1, gate_count), TILE)
    by_rows, sums, factors = (
        scratch(n * n, TILE),
        scratch(2 * job.formula.iters * n, TILE),
        scratch(TILE, padded(rows, 4)),
    )
    if len(phi):
        load_phi(job, phi)
    for _ in range(job.size.parts):
        part, start, stop = claim(job)
        if part == job.size.parts:
            break
        by_weights = matrix(job.out + 4 * part * padded(rows, 4) * (length + LANES), padded(rows, 4), length + LANES)
        _clear(by_weights, length * (job.by_weights.phi == 0))
        for first in range(start, stop, TILE):
            count = min(TILE, stop - first)
            gather(grad, np.intp(0), given.grad_gates, gate_count, first, count)
            for t in range(count):
                load_source(job, first + t, x, t)
                _through_gates(job, first + t, x, by_x, t, grad)
                if runs_sinkhorn:
                    _set_by_mix(job, first + t, x, t, work)
                    for j in range(n):
                        for i in range(n):
                            grad[(2 + j) * n + i, t] += element(work.by_mix, j, i)
            if is_dynamic:
                gather(projection, np.intp(0), given.projection, rows + 1, first, count)
            set_logits(job, projection, logits)
            if runs_sinkhorn:
                sinkhorn(job, logits, by_rows, sums)
                sinkhorn_backward(job, logits, by_rows, sums, grad)
            elif job.size.logits:
                gather(grad, 2 * n, given.grad_logits, job.size.logits, first, count)
            _through_logits(job, projection, logits, grad, by_weights)
            if job.by_weights.phi:
                for k in range(rows):
                    for t in range(count):
                        factors[t, k] = grad[k, t]
                add_product(by_weights, rows, factors, x, count, length, next_tile(job, job.source.streams, first))
            if len(phi):
                add_product(by_x, count, grad, phi, rows, length, next_tile(job, given.grad_mixed, first))
            for t in range(count if job.by_source.streams else 0):
                _put_by_streams(job, first + t, x, by_x, t, grad[rows, t])
                if job.source.update:
                    _through_write(job, first + t, by_x, t)
        if finishes_last(job):
            _sum_parts(job, rows, length)


@helper
def _clear(values: Matrix, first: int) -> None:
    for row in range(len(values)):
        for c in range(first, values.shape[1]):
            values[row, c] = 0


@helper
def _set_by_mix(job: Job, token: int, x: Matrix, t: int, work: _Token) -> None:
    n, step, grad, unit_sums = job.size.n, pitch(job), as_streams(job, job.downstream.grad_mixed), job.formula.unit_sums
    for c in range(0, step, SPAN):
        origin = load(x, t, c) if unit_sums else splat(0)
        for j in range(n):
            store(work.offsets, j, c, load(x, t, j * step + c) - origin)
            store(work.grad, j, c, fetch(grad, token * n + j, c))
    dots(work.by_mix, work.grad, n, work.offsets, n, step, NOTHING)


@helper
def _through_gates(job: Job, token: int, x: Matrix, by_x: Matrix, t: int, grad: Matrix) -> None:
    """Set `by_x[t]` to what reaches the streams past the gates, and add the gradient of `pre` to `grad`."""
    n, step, given, own, by_pre = job.size.n, pitch(job), job.downstream, registers(), registers()
    grad_mixed, grad_hidden = as_streams(job, given.grad_mixed), as_hidden(job, given.grad_hidden)
    gates = gates_of(job, given.gates, n * (n + 2) if job.size.logits else 2 * n, token)
    for j in range(n):
        store(by_pre, j, 0, splat(0))
    for c in range(0, step, SPAN):
        fetch_streams(job, grad_mixed, token, c, own)
        incoming = fetch(grad_hidden, token, c)
        for j in range(n):
            store(by_pre, j, 0, fma(incoming, load(x, t, j * step + c), load(by_pre, j, 0)))
            values = incoming * element(gates, 0, j)
            if len(gates) > 2:
                for i in range(n):
                    values = fma(element(gates, 2 + j, i), load(own, i, 0), values)
            else:
                values = values + load(own, j, 0)
            store(by_x, t, j * step + c, values)
    for j in range(n):
        grad[j, t] += total(load(by_pre, j, 0))


@helper
def _through_logits(job: Job, projection: Matrix, logits: Matrix, grad: Matrix, by_weights: Matrix) -> None:
    """Take `grad` on to `phi @ vec(X)`. Its last row becomes the multiple of X that comes through the RMS."""
    n, rows, length = job.size.n, 2 * job.size.n + job.size.logits, job.size.n * pitch(job)
    inverse_rms, through_rms = get(projection, rows), splat_tokens(0)
    for k in range(rows):
        by_logit = get(grad, k)
        if k < 2 * n:
            share = sigmoid(get(logits, k))
            by_logit = (
                by_logit * share * (1.0 - share) * (job.formula.post_scale if k >= n else 1 - job.formula.reads_whole)
            )
        by_alpha = by_logit * get(projection, k)
        by_weights[k, length] += total(by_logit)
        by_weights[k, length + 1] += total(by_alpha)
        through_rms = fma(alpha_of(job, k), by_alpha, through_rms)
        store(grad, k, 0, by_logit * inverse_rms * alpha_of(job, k))
    store(grad, rows, 0, through_rms * inverse_rms * inverse_rms / (-n * job.size.width))


@helper
def _put_by_streams(job: Job, token: int, x: Matrix, by_x: Matrix, t: int, through_rms: np.float32) -> None:
    out, n, step = as_streams(job, job.by_source.streams), job.size.n, pitch(job)
    for j in range(n):
        for c in range(0, out.width, SPAN):
            values = fma(through_rms, load(x, t, j * step + c), load(by_x, t, j * step + c))
            store(by_x, t, j * step + c, values)
            put(out, token * n + j, c, values)


@helper
def _through_write(job: Job, token: int, by_x: Matrix, t: int) -> None:
    """The gradients of a write's update and `post`. That of its result is in `by_x`, or else the source's streams."""
    n, step, count, sums = job.size.n, pitch(job), job.size.gate_count, registers()
    gates, by_gates = gates_of(job, job.source.gates, count, token), matrix(job.by_source.gates, job.size.tokens, count)
    streams, updates = as_streams(job, job.source.streams), as_hidden(job, job.source.update)
    out = as_hidden(job, job.by_source.update)
    for i in range(n):
        store(sums, i, 0, splat(0))
    for c in range(0, step, SPAN):
        update, by_update = fetch(updates, token, c), splat(0)
        for i in range(n):
            grad = load(by_x, t, i * step + c) if len(by_x) else fetch(streams, token * n + i, c)
            by_update = fma(element(gates, 1, i), grad, by_update)
            store(sums, i, 0, fma(grad, update, load(sums, i, 0)))
        put(out, token, c, by_update)
    for k in range(count):
        by_gates[token, k] = 0
    for i in range(n):
        by_gates[token, n + i] = total(load(sums, i, 0))


@helper
def _sum_parts(job: Job, rows: int, length: int) -> None:
    """In their order, so that a run repeats to the bit."""
    n, out, height = job.size.n, job.by_weights, padded(rows, 4)
    parts = matrix(job.out, job.size.parts * height, length + LANES)
    for k in range(rows):
        for j in range(n if out.phi else 0):
            for c in range(0, job.size.width, SPAN):
                values = splat(0)
                for part in range(job.size.parts):
                    values = values + load(parts, part * height + k, j * pitch(job) + c)
                put(phi_row(job, out, k, 1), j, c, values)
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
