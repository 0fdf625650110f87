"""Kernels work on raw memory, so no tensor that differs from what they expect may reach one."""

import weakref

import pytest
import torch

from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites, Weights
from hf_mhc.kernels import ops
from hf_mhc.kernels.types import Downstream, Needs
from tests.support import kernels
from tests.support.models import assert_same

FORMULA = Formula(1e-5, 2, True)


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


UNFIT = {
    "None": lambda tensor: None,
    "another device": lambda tensor: tensor.to("meta"),
    "another dtype of the same size": lambda tensor: tensor.view(torch.int32),
    "another dimension": lambda tensor: tensor.unsqueeze(0),
    "narrower": lambda tensor: tensor[..., 1:].contiguous(),
    "freed": _freed,
}


@pytest.fixture
def tensors():
    """Those of `read_backward`, which takes the most."""
    leaves = {name: leaf.detach() for name, leaf in kernels.inputs(tokens=(2, 3), width=5).items()}
    streams, weights = leaves["streams"], kernels.weights(leaves, 0)
    hidden, gates, projection, _ = ops.read("cpu", StreamsAndWrites(streams), weights, FORMULA, True)
    return [streams, gates, hidden, *weights[:6], gates, projection, streams.sin(), hidden.sin(), gates.sin()]


def backward(tensors):
    source, weights, downstream = StreamsAndWrites(*tensors[:3]), Weights(*tensors[3:9]), Downstream(*tensors[9:], None)
    return ops.read_backward("cpu", source, weights, FORMULA, downstream, Needs(True, True))


@pytest.mark.parametrize("unfit", UNFIT)
def test_an_unfit_tensor_is_refused_after_fit_ones_have_passed(unfit, tensors):
    backward(tensors)
    for index in range(1, len(tensors)):
        with pytest.raises(ValueError, match=r"Streams of shape \[2, 3, 4, 5\] need|no memory"):
            backward([*tensors[:index], UNFIT[unfit](tensors[index].clone()), *tensors[index + 1 :]])


def test_a_strided_tensor_gives_the_same_bits(tensors):
    expected = backward(tensors)
    for index, tensor in enumerate(tensors):
        strided = torch.stack([tensor, tensor + 1], -1)[..., 0]
        assert_same(backward([*tensors[:index], strided, *tensors[index + 1 :]]), expected)


def test_an_update_is_narrower_only_beside_streams_in_fp32(tensors):
    streams, gates, update = tensors[:3]
    for unfit in (StreamsAndWrites(streams.bfloat16(), gates, update), StreamsAndWrites(streams, gates, update.half())):
        with pytest.raises(ValueError, match="as first_update"):
            ops.write("cpu", unfit, FORMULA)


def test_rows_for_later_reads_are_not_taken_for_those_of_the_mixing(tensors):
    weights = Weights(*tensors[3:9])
    for unfit in (weights._replace(phi_later=weights.phi_res), weights._replace(alpha_res=None, bias_res=None)):
        with pytest.raises(ValueError, match="need None as phi_"):
            ops.read("cpu", StreamsAndWrites(tensors[0]), unfit, FORMULA, True)


def test_a_plan_is_made_once_and_keeps_no_tensor(tensors):
    ops._plan_once.cache_clear()
    clones = [tensor.clone() for tensor in tensors]
    alive = [weakref.ref(tensor) for tensor in (*clones, *backward(clones)) if tensor is not None]
    del clones
    assert [each() for each in alive] == [None] * len(alive)
    backward(tensors)
    assert ops._plan_once.cache_info()[:2] == (1, 1)


def test_a_second_write_needs_a_first(tensors):
    streams, gates, update = tensors[:3]
    with pytest.raises(ValueError, match="need None as second_gates"):
        ops.write("cpu", StreamsAndWrites(streams, None, None, gates, update), FORMULA)


@pytest.mark.parametrize("unfit", UNFIT)
def test_an_unfit_projection_for_a_later_read_is_refused(unfit):
    leaves = kernels.grouped_inputs(tokens=(2, 3), width=5)
    weights = kernels.weights(leaves, 1)._replace(projected=UNFIT[unfit](torch.ones(2, 3, 8)))
    with pytest.raises(ValueError, match=r"Streams of shape \[2, 3, 4, 5\] need|no memory"):
        ops.read("cpu", StreamsAndWrites(leaves["streams"]), weights, FORMULA._replace(iters=0), True)


def test_what_ran_in_inference_mode_runs_outside_it():
    leaves = kernels.inputs(tokens=(5, 1), width=24)
    with torch.inference_mode():
        first = kernels.layer(leaves)
    with torch.no_grad():
        second = kernels.layer(leaves)
    assert_same(first, second)
    assert not second.is_inference()
