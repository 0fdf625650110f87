"""The packed `phi`, which is `phi` stacked on `phi_res` or `phi_later` in the form that the products take.

Sinkhorn's rounds begin with a softmax of each row of logits, and a shift of a row does not change its softmax. So the
diagonal logit is subtracted from its row, and is then zero and needs no product. With four streams, that leaves 20 of
24 rows.
"""

from hf_mhc.kernels.cpu.compiler import helper, inlined
from hf_mhc.kernels.cpu.gates import row_vector
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, Rows, fetch, put
from hf_mhc.kernels.cpu.tiles import pitch
from hf_mhc.kernels.cpu.vectors import SPAN, splat, splat_tokens, store


@inlined
def phi_row(job: Job, weights: Job, k: int, ahead: int) -> Rows:
    """Return logit k's row of `phi` as n rows. If `weights` is the job's gradients, return that row's gradient."""
    n, width = job.size.n, job.size.width
    further = weights.phi_res if weights.phi_res else weights.phi_later
    address = weights.phi + 4 * k * n * width if k < 2 * n else further + 4 * (k - 2 * n) * n * width
    return Rows(address, width, 0, ahead)


@inlined
def packed_rows(job: Job) -> int:
    """Return the number of rows in the packed `phi`."""
    return 2 * job.size.n + job.size.logits - _left_out(job)


@inlined
def logit_of(job: Job, packed: int) -> int:
    """Return the index of the logit that a row of the packed `phi` gives."""
    n = job.size.n
    return packed + (packed - 2 * n) // n + 1 if packed >= 2 * n and _left_out(job) else packed


@helper
def pack_phi(job: Job, out: Matrix) -> None:
    """Copy `phi` into scratch space, with each mixing row less its diagonal row where Sinkhorn allows that."""
    n = job.size.n
    for packed in range(packed_rows(job)):
        k = logit_of(job, packed)
        is_shifted = packed >= 2 * n and _left_out(job) > 0
        rows, origin = phi_row(job, job.weights, k, 1), phi_row(job, job.weights, _diagonal(job, k // n - 2), 1)
        for j in range(n):
            for c in range(0, job.size.width, SPAN):
                values = fetch(rows, j, c)
                store(out, packed, j * pitch(job) + c, values - fetch(origin, j, c) if is_shifted else values)


@helper
def pack_logits(job: Job, values: Matrix) -> None:
    """Move the rows of `values` from the order of the logits to that of the packed `phi`."""
    for packed in range(2 * job.size.n, packed_rows(job)):
        store(values, packed, 0, row_vector(values, logit_of(job, packed)))


@helper
def unpack_logits(job: Job, values: Matrix) -> None:
    """Reverse `pack_logits`, with zeros in the rows of the diagonal."""
    for packed in range(packed_rows(job) - 1, 2 * job.size.n - 1, -1):
        store(values, logit_of(job, packed), 0, row_vector(values, packed))
    for row in range(_left_out(job)):
        store(values, _diagonal(job, row), 0, splat_tokens(0))


@helper
def complete_gradient(job: Job) -> None:
    """Fill in the diagonal's rows of the gradient of `phi`, since the gradients of a softmax's logits sum to zero."""
    n = job.size.n
    for row in range(_left_out(job)):
        for j in range(n):
            for c in range(0, job.size.width, SPAN):
                values = splat(0)
                for column in range(n):
                    if column != row:
                        values = values - fetch(phi_row(job, job.gradients, (2 + row) * n + column, 0), j, c)
                put(phi_row(job, job.gradients, _diagonal(job, row), 1), j, c, values)


@inlined
def _left_out(job: Job) -> int:
    """Return how many rows the packed `phi` leaves out."""
    return job.size.n if job.formula.iters and job.size.logits else 0


@inlined
def _diagonal(job: Job, row: int) -> int:
    """Return the index of the logit on the mixing matrix's diagonal in this row."""
    return (2 + row) * job.size.n + row
