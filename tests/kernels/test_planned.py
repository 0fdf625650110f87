"""The CPU's planned operations give the bits of those that the library checks, or leave the work to it."""

import pytest
import torch

from hf_mhc.kernels import library
from hf_mhc.kernels.cpu import planned
from hf_mhc.manifolds.identity import Identity
from hf_mhc.manifolds.permutations import Permutations
from tests.support import kernels
from tests.support.models import assert_same

PLANNED = {"read", "write", "write_backward", "read_backward"}


@pytest.fixture
def compare(monkeypatch):
    """Returns the planned operations that were left to the library."""

    def run(leaves, manifold=kernels.SINKHORN):
        names, launch = [], library.launch
        monkeypatch.setattr(library, "launch", lambda *given: names.append(given[1]) or launch(*given))
        actual, left = kernels.results("cpu", leaves, manifold), PLANNED.intersection(names)
        monkeypatch.setattr(planned, "shapes_of", lambda *_: None)
        assert_same(actual, kernels.results("cpu", leaves, manifold))
        assert PLANNED.issubset(names)
        return left

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("manifold", [kernels.SINKHORN, Identity(), Permutations()], ids=str)
def test_every_form_of_connection_is_planned(manifold, dynamic, dtype, compare):
    assert not compare(kernels.inputs(dtype=dtype, manifold=manifold, dynamic=dynamic), manifold)


@pytest.mark.parametrize("frozen", ["streams", "phi"])
def test_frozen_tensors_are_planned_for(frozen, compare):
    leaves = kernels.inputs()
    assert not compare({name: leaf.requires_grad_(not name.startswith(frozen)) for name, leaf in leaves.items()})


def test_a_plan_serves_one_number_of_threads(compare, threads):
    leaves = kernels.inputs(tokens=(1, 301), width=400)
    threads(1)
    kernels.results("cpu", leaves)
    threads(3)
    assert not compare(leaves)


@pytest.mark.parametrize(
    ("name", "left"), [("streams", PLANNED - {"write_backward"}), ("phi_res1", {"read", "read_backward"})]
)
def test_a_strided_tensor_is_left_to_the_library(name, left, compare):
    leaves = kernels.inputs()
    leaves[name].data = leaves[name].data.mT.contiguous().mT
    assert compare(leaves) == left
