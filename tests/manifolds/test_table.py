"""Properties that every manifold in `MANIFOLDS` must have."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_mhc import options
from hf_mhc.core import mhc_manifolds

MANIFOLDS = {
    name: mhc_manifolds.create_manifold(options.StreamOptions(manifold=name)) for name in mhc_manifolds.MANIFOLDS
}


@pytest.mark.parametrize("name", MANIFOLDS)
def test_gradcheck(name):
    logits = torch.randn(4, len(MANIFOLDS[name].start(3)), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: MANIFOLDS[name](values, 3), logits)


@pytest.mark.parametrize("name", MANIFOLDS)
def test_offloaded_activations_give_the_same_gradient(name):
    logits = torch.randn(4, len(MANIFOLDS[name].start(3)), requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        found = torch.autograd.grad(MANIFOLDS[name](logits, 3).sin().sum(), logits)
    torch.testing.assert_close(found, torch.autograd.grad(MANIFOLDS[name](logits, 3).sin().sum(), logits))


@pytest.mark.parametrize("name", MANIFOLDS)
@pytest.mark.parametrize("n", range(1, 6))
def test_the_start_is_near_the_identity_with_unit_sums(name, n):
    matrix = MANIFOLDS[name](MANIFOLDS[name].start(n), n)
    assert matrix.diagonal().min() > 0.6
    torch.testing.assert_close(matrix.sum(0), torch.ones(n))


@given(st.integers(1, 5), st.integers(0, 1000), st.sampled_from([0.1, 1, 100]))
def test_permutations_are_doubly_stochastic(n, seed, scale):
    manifold = MANIFOLDS["permutations"]
    matrix = manifold(scale * torch.randn(len(manifold.start(n)), generator=torch.Generator().manual_seed(seed)), n)
    assert matrix.min() >= 0
    torch.testing.assert_close(torch.stack([matrix.sum(0), matrix.sum(1)]), torch.ones(2, n))
