"""A layer's worth of kernels on random inputs, under a chosen backend."""

import os
from unittest import mock

import torch

from hf_mhc.core.mhc_manifolds import Identity, Sinkhorn
from hf_mhc.kernels import Formula, Unwritten, Weights, read, write
from tests.support.models import assert_near

SINKHORN, IDENTITY = Sinkhorn(20), Identity()


def backend(name):
    return mock.patch.dict(os.environ, HF_MHC_BACKEND=name)


def inputs(
    tokens=(2, 19), n=4, width=80, dtype=torch.float32, scale=1.0, manifold=SINKHORN, dynamic=True, device="cpu"
):
    """Leaves, by name: the streams, and for each of two sublayers its connection and a gain."""
    logits, found = len(manifold.start(n)), {"streams": (scale * torch.randn(*tokens, n, width)).to(dtype)}
    for index in range(2):
        found[f"gain{index}"] = torch.randn(width)
        for suffix, rows, gains in (("", 2 * n, 2), ("_res", logits, 1)):
            if rows:
                found[f"bias{suffix}{index}"] = torch.randn(rows)
            if rows and dynamic:
                found[f"phi{suffix}{index}"] = torch.randn(rows, n * width) * (n * width) ** -0.5
                found[f"alpha{suffix}{index}"] = 0.5 + torch.rand(gains)
    return {name: _leaf(name, tensor.to(device)) for name, tensor in found.items()}


def _leaf(name, tensor):
    return tensor.requires_grad_() if name == "streams" else torch.nn.Parameter(tensor)


def weights(leaves, index):
    return Weights(*(leaves.get(f"{name}{index}") for name in Weights._fields))


def formula(manifold=SINKHORN, n=4):
    return Formula(1e-5, getattr(manifold, "sinkhorn_iters", 0), manifold.unit_sums, reads_whole=n == 1)


def layer(leaves, manifold=SINKHORN, constants=None):
    state = leaves["streams"]
    constants = constants or formula(manifold, state.shape[-2])
    for index in range(2):
        hidden, route = read(state, weights(leaves, index), constants, manifold)
        state = Unwritten(route, (hidden * leaves[f"gain{index}"]).to(hidden.dtype))
    return write(state)


def grouped_inputs(sublayers=2, **settings):
    """The first sublayer has the rows of `phi` for all."""
    found = inputs(manifold=IDENTITY, **settings)
    for index in range(2, sublayers):
        found |= {
            f"{name}{index}": _leaf(name, found[f"{name}1"].data.roll(index)) for name in ("gain", "alpha", "bias")
        }
    phi = found.pop("phi1").data
    return found | {"phi_later0": _leaf("phi", torch.cat([phi.roll(index, 1) for index in range(sublayers - 1)]))}


def grouped_layer(leaves, manifold=IDENTITY):
    state, parts = leaves["streams"], [None]
    n = state.shape[-2]
    for index in range(sum(name.startswith("gain") for name in leaves)):
        own = weights(leaves, index)._replace(projected=parts[index])
        hidden, route = read(state, own, formula(manifold, n), manifold)
        state = Unwritten(route, (hidden * leaves[f"gain{index}"]).to(hidden.dtype))
        if index == 0:
            parts += route.later.split(2 * n, -1)
    return write(state)


def results(name, leaves, manifold=SINKHORN, function=layer):
    """The layer's output with and without autograd, and every gradient that is asked for."""
    with backend(name):
        output = function(leaves, manifold)
        with torch.no_grad():
            inference = function(leaves, manifold)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output)
    wanted = {key: leaf for key, leaf in leaves.items() if leaf.requires_grad}
    grads = torch.autograd.grad(output, list(wanted.values()), direction, materialize_grads=True)
    return {"output": output.detach(), "inference": inference, **dict(zip(wanted, grads, strict=True))}


def assert_matches_reference(name, leaves, manifold=SINKHORN, in_fp64=False, function=layer):
    # A 16-bit result passes through up to four roundings, each of half its epsilon.
    dtype = leaves["streams"].dtype
    tolerance = 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    given = {key: leaf.detach().double().requires_grad_() for key, leaf in leaves.items()} if in_fp64 else leaves
    actual, expected = results(name, leaves, manifold, function), results("reference", given, manifold, function)
    assert actual["output"].dtype == dtype
    assert_near(by_connection(actual), by_connection(expected), tolerance)


def by_connection(found):
    """Join each connection's three gains, which are one vector in the formulas.

    Alone, a gain's gradient is a single sum over all tokens. Where its terms cancel, it gives no scale for an error.
    """
    joined = {}
    for name, value in found.items():
        key = name.replace("alpha_res", "alpha")
        joined[key] = torch.cat([joined[key], value]) if key in joined else value
    return joined
