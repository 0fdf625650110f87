"""What the Triton kernels compile to, for GPUs that are not there."""

import functools

import pytest
import torch
import triton
import triton.language as tl

from hf_mhc.core.mhc_manifolds import Identity, Permutations
from hf_mhc.kernels import Formula, qwen4
from hf_mhc.kernels.triton.tiles import Tile, load_hidden, token_block
from hf_mhc.manifolds import SinkhornWithEps
from tests.support import kernels, triton_compiler

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NVIDIA = [target for target in triton_compiler.TARGETS if target.startswith("sm_") and target != "sm_75"]
WITHOUT_STREAMS = {"split_phi", "find_gates", "add_up"}
KERNELS = WITHOUT_STREAMS | {"read", "read_few", "write", "write_backward", "through_gates", "through_streams"}
KERNELS |= {"norm_streams", "norm_streams_backward", "norm_weight_backward", "gated_mean", "gated_mean_backward"}
SHARED_BYTES = 64 * 1024  # AMD's. The least of NVIDIA's targets is sm_89, with 99 KiB.


def compiled(target, n, width, dtype, tokens=17):
    """For a training step, a decoding step and a gated read."""
    leaves = kernels.inputs((1, tokens), n, width, DTYPES[dtype])
    with triton_compiler.compiling(target) as found, kernels.backend("triton"):
        output, streams = kernels.layer(leaves), leaves["streams"]
        torch.autograd.grad(output, list(leaves.values()), output, allow_unused=True)
        qwen4.gated_mean(qwen4.norm_streams(streams, torch.ones(n, width), 1e-6), streams).sum().backward()
        with torch.no_grad():
            kernels.layer(kernels.inputs((1, tokens % 16), n, width, DTYPES[dtype]))
    assert {built.name for built in found.values()} == KERNELS
    return found


def slow_but(quick, values):
    return [pytest.param(*each, marks=[] if each == quick else [pytest.mark.slow]) for each in values]


SHAPES = [(4, 4096), (4, 2048), (4, 768), (2, 4096)]
MATRIX = [(target, *shape, dtype) for target in NVIDIA for shape in SHAPES for dtype in ("bf16", "fp32")]


@pytest.mark.parametrize(("target", "n", "width", "dtype"), slow_but(("sm_90", 4, 4096, "bf16"), MATRIX))
def test_nothing_but_memory_holds_a_kernel_back(target, n, width, dtype):
    for built in compiled(target, n, width, dtype).values():
        code = triton_compiler.machine_code(built)
        assert code.stream_bits == (set() if built.name in WITHOUT_STREAMS else {128}), built.name
        assert (code.barriers_in_loops, code.spilled) == (0, 0), built.name
        assert built.metadata.shared <= SHARED_BYTES, built.name
        assert "tt.dot" not in built.asm["ttir"], built.name


OTHER_PATHS = {
    "static": {"dynamic": False},
    "unmixed": {"manifold": Identity()},
    "outside": {"manifold": Permutations()},
    "native": {"manifold": SinkhornWithEps(20, 1e-6)},
    "frozen": {},
    "narrow": {"n": 2, "width": 1},
    "odd": {"n": 3, "width": 131},
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("path", OTHER_PATHS)
def test_every_other_path_compiles_without_a_spill(path, dtype):
    manifold, layer = OTHER_PATHS[path].get("manifold", kernels.SINKHORN), kernels.layer
    if path == "native":
        layer = functools.partial(layer, constants=Formula(1e-6, 20, False, pre_eps=1e-6, sinkhorn_eps=1e-6))
    with triton_compiler.compiling("sm_90") as found:
        for tokens in (1, 17):
            leaves = kernels.inputs((1, tokens), dtype=DTYPES[dtype], **{"width": 4096} | OTHER_PATHS[path])
            for name, leaf in leaves.items():
                leaf.requires_grad_(not (path == "frozen" and name.startswith("phi")))
            kernels.results("triton", leaves, manifold, layer)
    assert found and [each.name for each in found.values() if triton_compiler.machine_code(each).spilled] == []


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 17])
def test_bf16_updates_beside_streams_in_fp32_compile_without_a_spill(tokens):
    leaves = kernels.inputs((1, tokens), width=4096)
    with triton_compiler.compiling("sm_90") as found, kernels.backend("triton"), torch.autocast("cpu", torch.bfloat16):
        state = leaves["streams"]
        for index in range(2):
            hidden, route = kernels.read(state, kernels.weights(leaves, index), kernels.formula(), kernels.SINKHORN)
            state = kernels.Unwritten(route, hidden.bfloat16())
        kernels.write(state).sum().backward()
    assert any("bf16" in built.asm["ttir"] for built in found.values() if built.name == "write")
    assert [each.name for each in found.values() if triton_compiler.machine_code(each).spilled] == []


def test_the_number_of_tokens_changes_no_code():
    assert compiled("sm_90", 4, 4096, "bf16").keys() == compiled("sm_90", 4, 4096, "bf16", tokens=162).keys()


@triton.jit
def wasteful(streams, out, tokens, width):
    """A value for each thread, a sum over all warps for each token, and more live values than there are registers."""
    kept = tl.load(out + tl.arange(0, 1 << 16))
    for token in range(tokens):
        kept *= tl.sum(load_hidden(streams, width, Tile(token_block(token, 1), tokens, tl.arange(0, 256), width)))
    tl.store(out + tl.arange(0, 1 << 16), kept)


def test_the_reader_of_machine_code_sees_each_fault():
    built = triton_compiler.build("sm_90", wasteful, 256, torch.ones(1, dtype=torch.bfloat16), torch.ones(1), 5, 256)
    code = triton_compiler.machine_code(built)
    assert code.stream_bits == {16} and code.barriers_in_loops > 0 and code.spilled > 0


EVERYTHING = [(target, n, dtype) for target in triton_compiler.TARGETS for n in range(1, 9) for dtype in DTYPES]


@pytest.mark.parametrize(("target", "n", "dtype"), slow_but(("gfx942", 2, "fp16"), EVERYTHING))
def test_all_that_auto_accepts_compiles(target, n, dtype):
    assert max(built.metadata.shared for built in compiled(target, n, 4096, dtype).values()) <= SHARED_BYTES


GROUPED = [(target, n, width, dtype) for target in NVIDIA for n, width in SHAPES[1:] for dtype in ("bf16", "fp32")]


@pytest.mark.parametrize(("target", "n", "width", "dtype"), slow_but(("sm_90", 2, 4096, "bf16"), GROUPED))
def test_nor_does_anything_else_hold_back_a_grouped_layer(target, n, width, dtype):
    with triton_compiler.compiling(target) as found:
        for tokens in (1, 17):
            leaves = kernels.grouped_inputs(tokens=(1, tokens), n=n, width=width, dtype=DTYPES[dtype])
            kernels.results("triton", leaves, kernels.IDENTITY, kernels.grouped_layer)
    assert found
    for built in found.values():
        code = triton_compiler.machine_code(built)
        assert code.stream_bits == (set() if built.name in WITHOUT_STREAMS else {128}), built.name
        assert (code.barriers_in_loops, code.spilled) == (0, 0), built.name
