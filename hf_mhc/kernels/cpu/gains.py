"""Channel gains, within a kernel. A value rounds as it would between two separate steps."""

from hf_mhc.kernels.cpu.compiler import allocating_helper, inlined
from hf_mhc.kernels.cpu.jobs import Job
from hf_mhc.kernels.cpu.memory import Matrix, Rows, fetch, padded, round_to_bf16, scratch
from hf_mhc.kernels.cpu.vectors import SPAN, Vector, exp, fma, load, store

# The rows of `excesses`.
UPDATE, SECOND_UPDATE, HIDDEN = range(3)


@allocating_helper
def excesses(job: Job) -> Matrix:
    """By how much each gain exceeds 1. Without gains, there are no rows."""
    addresses, width = (job.gains.update, job.gains.second_update, job.gains.hidden), job.size.width
    out = scratch(len(addresses) if max(addresses) else 0, padded(width, SPAN))
    for row in range(len(addresses)):
        for c in range(0, width if addresses[row] else 0, SPAN):
            store(out, row, c, _as_stored(job, exp(fetch(Rows(addresses[row], width, 0, 0), 0, c)) - 1.0))
    return out


@inlined
def gained(job: Job, excess: Matrix, row: int, c: int, values: Vector) -> Vector:
    if not len(excess):
        return values
    values = _as_stored(job, values)
    return _as_stored(job, fma(values, load(excess, row, c), values))


@inlined
def _as_stored(job: Job, values: Vector) -> Vector:
    return round_to_bf16(values) if job.size.is_bf16 else values
