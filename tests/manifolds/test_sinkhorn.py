"""Sinkhorn's iteration, against worked examples and its known properties."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_mhc.manifolds import sinkhorn

EXAMPLE = torch.tensor([[3, 1, 0.5], [0.5, 2, 1], [1, 0.5, 3]]).log()


@st.composite
def logits(draw, bound):
    n = draw(st.integers(1, 6))
    values = draw(st.lists(st.floats(-bound, bound), min_size=n * n, max_size=n * n))
    return torch.tensor(values, dtype=torch.float64).view(n, n)


def test_worked_example_after_twenty_rounds():
    expected = torch.tensor([[0.645, 0.252, 0.103], [0.131, 0.616, 0.252], [0.224, 0.131, 0.645]])
    torch.testing.assert_close(sinkhorn(EXAMPLE, 20), expected, rtol=0, atol=5e-4)


def test_worked_example_after_two_rounds():
    matrix = sinkhorn(EXAMPLE, 2)
    torch.testing.assert_close(matrix.sum(1), torch.tensor([1.000, 1.007, 0.993]), rtol=0, atol=5e-4)
    torch.testing.assert_close(matrix.sum(0), torch.ones(3))


@pytest.mark.parametrize("iters", [1, 2, 20])
def test_gradient_is_that_of_the_truncated_iteration(iters):
    values = (2 * torch.randn(2, 4, 4, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: sinkhorn(x, iters), values)


def test_backward_keeps_only_the_logits():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        sinkhorn(torch.randn(5, 4, 4, requires_grad=True))
    assert len(saved) == 1


def test_every_pattern_of_extreme_logits_is_finite():
    patterns = torch.cartesian_prod(*[torch.tensor([-100.0, 100.0])] * 9).view(-1, 3, 3).requires_grad_()
    matrix = sinkhorn(patterns)
    (matrix * torch.randn_like(matrix)).sum().backward()
    torch.testing.assert_close(matrix.sum(-2), torch.ones(512, 3))
    assert patterns.grad.isfinite().all()


@given(logits(100), st.integers(1, 30))
def test_columns_sum_to_one(values, iters):
    matrix = sinkhorn(values, iters)
    assert (matrix >= 0).all()
    torch.testing.assert_close(matrix.sum(0), torch.ones_like(matrix[0]))


@given(logits(1.5), st.integers(1, 30))
def test_row_error_falls_at_birkhoffs_rate(values, iters):
    # In Hilbert's metric, each half round contracts by tanh(diameter / 4).
    spread = float(values.max() - values.min())
    bound = math.expm1(2 * spread * math.tanh(spread / 2) ** (2 * iters - 2))
    assert (sinkhorn(values, iters).sum(1) - 1).abs().max() <= bound + 1e-12


@given(logits(5), st.integers(1, 30))
def test_row_shifts_change_nothing_and_permutations_carry_over(values, iters):
    order = torch.arange(len(values)).roll(1)
    shifted = values + 7 * torch.arange(len(values))[:, None]
    torch.testing.assert_close(sinkhorn(shifted[order], iters), sinkhorn(values, iters)[order])


def test_low_precision_logits_are_normalised_in_fp32():
    assert sinkhorn(EXAMPLE.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize(("shape", "iters", "message"), [((3, 4), 20, "square"), ((3, 3), 0, "from 1 to")])
def test_bad_arguments(shape, iters, message):
    with pytest.raises(ValueError, match=message):
        sinkhorn(torch.zeros(shape), iters)
