"""The projection onto the simplex, against a general solver and its defining properties."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_mhc.manifolds import simplex
from tests.support.models import assert_same

LOGITS = st.lists(st.floats(-5, 5), min_size=1, max_size=8)
FLOORS = st.sampled_from([0.0, 0.1, 0.6, 1.0])


@given(LOGITS, st.floats(0.2, 5), FLOORS)
def test_a_general_solver_finds_the_same_point(logits, temperature, floor):
    target, size = np.array(logits) / temperature, len(logits)
    solved = scipy.optimize.minimize(
        lambda x: (0.5 * ((x - target) ** 2).sum(), x - target),
        np.eye(size)[-1],
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * (size - 1) + [(floor, None)],
        constraints=scipy.optimize.LinearConstraint(np.ones(size), 1, 1),
        tol=1e-12,
    )
    found = simplex(torch.tensor(logits, dtype=torch.float64), temperature, floor)
    np.testing.assert_allclose(found.numpy(), solved.x, atol=1e-6)


@given(LOGITS, FLOORS, st.sampled_from([1.0, 20.0, 1e8]))
def test_the_result_is_on_the_simplex_at_any_scale(logits, floor, scale):
    weights = simplex(scale * torch.tensor(logits), floor=floor)
    assert weights.min() >= 0 and weights[-1] >= floor
    assert weights.sum().item() == pytest.approx(1, abs=1e-6)


def test_zeros_are_exact_and_temperature_thins_them():
    logits = torch.tensor([1.0, 0.5, -0.25, -1.0])
    assert_same(simplex(logits), torch.tensor([0.75, 0.25, 0, 0]))
    assert [int((simplex(logits, temperature) == 0).sum()) for temperature in (0.1, 1, 2.5, 5)] == [3, 2, 1, 0]


@pytest.mark.parametrize(("temperature", "floor"), [(1, 0), (0.5, 0.1), (3, 0.4), (1, 1)])
def test_gradcheck(temperature, floor):
    logits = torch.randn(3, 7, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: simplex(values, temperature, floor), logits)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"floor": 1.1}, {"logits": torch.zeros(2, 0)}])
def test_bad_arguments_are_refused(settings):
    with pytest.raises(ValueError, match=r"must be|needs logits"):
        simplex(**{"logits": torch.zeros(3)} | settings)
