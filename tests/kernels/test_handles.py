"""Compiled code lets a kernel run only on the tensors that it was prepared for."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_mhc.kernels import Formula
from hf_mhc.kernels.cpu import forward
from hf_mhc.kernels.cpu.handles import Expected, checked
from hf_mhc.kernels.cpu.jobs import Sizes
from tests.support.models import assert_same

SHAPES = (3, 2, 5), (3, 2, 5), (3, 4), (3, 5)  # out, streams, gates, update


@pytest.fixture
def write():
    sizes = Sizes(parts=1, tokens=3, n=2, width=5, is_bf16=False, gate_count=4)
    return checked(forward.write, sizes, Formula(0.0, 0, True), [Expected(shape) for shape in SHAPES])


class Subclass(torch.Tensor):
    pass


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


UNFIT = {
    "None": lambda tensor: None,
    "an array": torch.Tensor.numpy,
    "a subclass": lambda tensor: tensor.as_subclass(Subclass),
    "sparse": torch.Tensor.to_sparse,
    "MKLDNN": torch.Tensor.to_mkldnn,
    "another device": lambda tensor: tensor.to("meta"),
    "another dtype of the same size": lambda tensor: tensor.view(torch.int32),
    "another dimension": lambda tensor: tensor.unsqueeze(-1),
    "fewer tokens": lambda tensor: tensor[:2],
    "narrower": lambda tensor: tensor[..., 1:].contiguous(),
    "another shape of the same size": lambda tensor: tensor.view(tensor.shape[::-1]),
    "strided": lambda tensor: tensor.mT.contiguous().mT,
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "freed": _freed,
}


@pytest.mark.parametrize("unfit", UNFIT)
def test_an_unfit_tensor_is_turned_down_in_silence(unfit, write, capfd):
    for index in range(len(SHAPES)):
        out, *_ = tensors = [torch.ones(shape) for shape in SHAPES]
        tensors[index] = UNFIT[unfit](tensors[index].clone())
        assert not write(*tensors)
        assert out.eq(1).all()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("count", [3, 5])
def test_another_number_of_tensors_is_turned_down(count, write):
    assert not write(*[torch.ones(shape) for shape in (*SHAPES, (1,))[:count]])


def test_parameters_and_views_into_a_buffer_fit(write):
    out, streams, gates, update = (torch.randint(9, (2, *shape)).float()[1] for shape in SHAPES)
    assert write(out, streams, torch.nn.Parameter(gates), update)
    assert_same(out, streams + gates[:, 2:, None] * update[:, None])


@pytest.mark.parametrize("last", [torch.ones, lambda shape: torch.ones(shape).double(), lambda _: Subclass()])
def test_a_call_keeps_no_reference_and_drops_none(last, write):
    tensors = [*(torch.nn.Parameter(torch.ones(shape)) for shape in SHAPES[:-1]), last(SHAPES[-1])]
    watched = [torch.nn.Parameter, Subclass, *tensors]
    before, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(1000):
        write(*tensors)
    assert sys.getallocatedblocks() - blocks < 100
    assert list(map(sys.getrefcount, watched)) == before


def test_an_error_on_the_way_is_raised(write):
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_):
            raise LookupError("not now")

    tensors = [torch.ones(shape) for shape in SHAPES]
    with Refusing(), pytest.raises(LookupError, match="not now"):
        write(*tensors)


def test_threads_can_share_it(write):
    def run(value):
        out, *given = [torch.full(shape, float(value)) for shape in SHAPES]
        return all(write(out.zero_(), *given) and out.eq(value + value**2).all() for _ in range(500))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(1, 9)))
