"""Run by test_triton.py, because the stub driver changes its process for good."""

import ctypes
from typing import NamedTuple

import pytest
import torch
import triton

from benchmarks.stub_driver import StubDriver
from hf_mhc.core.mhc_manifolds import Simplex
from hf_mhc.kernels import qwen4
from hf_mhc.kernels.triton import launcher
from tests.support import kernels

DRIVER = StubDriver()
C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class Launched(NamedTuple):
    name: str
    handle: int
    grid: tuple
    threads: int
    stream: int
    parameters: list


def parameters_of(kinds, arguments):
    """The C type and the value of each argument that is no constant, by the compiled kernel's signature."""
    for kind, argument in zip(kinds, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from parameters_of(kind, argument)
        elif kind.startswith("*"):
            yield ctypes.c_uint64, argument.data_ptr()
        elif kind != "constexpr":
            yield C_TYPES[kind], C_TYPES[kind](argument).value


@pytest.fixture
def launches(monkeypatch):
    """Holds each launch that reaches the driver to what Triton's JIT would choose for its arguments, and lists it."""
    found, call = [], launcher.Kernel.__call__

    def checked_call(kernel, *given):
        arguments, options = (*given, *kernel.last), launcher.options(kernel.threads, 32, kernel.registers)
        compiled = kernel.function.warmup(*launcher.bound(arguments), grid=kernel.grid, **options)
        kinds, values = zip(*parameters_of(compiled.src.signature.values(), arguments), strict=True)
        arrived = []

        def note(config, handle, addresses):
            seen = [kind.from_address(addresses[index]).value for index, kind in enumerate(kinds)]
            arrived.append(Launched(compiled.name, handle, tuple(config.grid), config.block[0], config.stream, seen))

        DRIVER.listen(note)
        call(kernel, *given)
        grid = (*kernel.grid, 1, 1)[:3]
        assert arrived == [Launched(compiled.name, compiled.function, grid, kernel.threads, DRIVER.stream, [*values])]
        found.extend(arrived)

    monkeypatch.setattr(launcher.Kernel, "__call__", checked_call)
    return found


def inputs(tokens=17, **settings):
    return kernels.inputs((1, tokens), n=2, width=16, **settings)


def gated_read():
    streams = torch.ones(3, 2, 16, requires_grad=True)
    qwen4.gated_mean(qwen4.norm_streams(streams, torch.ones(2, 16), 0.5), streams).sum().backward()


WORK = {
    "training": lambda: kernels.results("triton", inputs(dtype=torch.bfloat16)),
    "decoding": torch.no_grad()(lambda: kernels.layer(inputs(1))),
    "grouped": lambda: kernels.results(
        "triton", kernels.grouped_inputs(tokens=(1, 17), n=2, width=16), kernels.IDENTITY, kernels.grouped_layer
    ),
    "a manifold outside": lambda: kernels.results("triton", inputs(manifold=Simplex(0.1), dynamic=False), Simplex(0.1)),
    "gated": gated_read,
}


@pytest.mark.parametrize("work", WORK)
def test_every_argument_arrives_at_the_first_launch_and_at_later_ones_which_skip_the_jit(work, launches, monkeypatch):
    WORK[work]()
    first = [each.name for each in launches]
    monkeypatch.setattr(launcher, "launch", None)
    monkeypatch.setattr(DRIVER, "stream", DRIVER.stream + 1)
    WORK[work]()
    assert first and [each.name for each in launches] == 2 * first


@torch.no_grad()
def test_a_tensor_that_is_less_aligned_gets_code_of_its_own(launches):
    leaves = inputs(1)
    kernels.layer(leaves)
    kernels.layer(leaves | {"phi0": torch.zeros(1 + leaves["phi0"].numel())[1:].view_as(leaves["phi0"])})
    kernels.layer(leaves)
    aligned, shifted, again = (each.handle for each in launches[::3])
    assert aligned == again != shifted


def test_a_profiler_that_comes_later_sees_each_launch(launches):
    WORK["decoding"]()
    names, hooks = [], triton.knobs.runtime.launch_enter_hook

    def note(launch):
        names.append(launch.get()["name"])

    hooks.add(note)
    try:
        WORK["decoding"]()
    finally:
        hooks.remove(note)
    assert names == ["read_few", "read_few", "write"]
