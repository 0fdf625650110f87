"""What every fused backend must pass. A test class inherits it, and names its backend, device and dtypes."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_mhc import retrofit
from hf_mhc.core.mhc_manifolds import Identity, Permutations, Simplex, Sinkhorn, Unconstrained
from hf_mhc.kernels import Formula, qwen4
from hf_mhc.manifolds import SinkhornWithEps
from tests.support import kernels, models
from tests.support.models import assert_near, assert_same


class Calls(TorchDispatchMode):
    """Records the calls of this package's ops."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "hf_mhc":
            self.seen.append((op, args, result))
        return result

    def results_of(self, name):
        return [result for op, _, result in self.seen if op is getattr(torch.ops.hf_mhc, name).default]


class KernelChecks:
    backend: str
    device = "cpu"
    dtypes = (torch.float32, torch.bfloat16)
    manifold = kernels.SINKHORN

    @pytest.fixture(autouse=True)
    def poisoned_outputs(self):
        """In this mode PyTorch fills new tensors with NaN, so a value that a kernel skips shows."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield
        torch.use_deterministic_algorithms(False)

    def inputs(self, **settings):
        return kernels.inputs(device=self.device, **settings)

    def check(self, leaves):
        kernels.assert_matches_reference(self.backend, leaves, self.manifold)

    def results(self, leaves, **settings):
        return kernels.results(self.backend, leaves, self.manifold, **settings)

    @pytest.mark.parametrize(
        ("n", "width"), [(1, 7), (2, 1), (3, 131), (4, 64), (4, 161), (5, 33), (6, 16), (7, 9), (8, 70)]
    )
    def test_any_stream_count_and_width(self, n, width):
        for dtype in self.dtypes:
            self.check(self.inputs(n=n, width=width, dtype=dtype))

    def test_one_token_in_every_dtype(self):
        # Against fp64: with no sum over tokens, the reference's own 16-bit rounding would exceed the tolerance.
        for dtype in self.dtypes:
            leaves = self.inputs(tokens=(1, 1), n=2, width=600, dtype=dtype)
            kernels.assert_matches_reference(self.backend, leaves, self.manifold, in_fp64=True)

    @pytest.mark.parametrize("tokens", [(1, 3), (0, 3), (2, 0), (3, 45)])
    def test_any_token_count(self, tokens):
        self.check(self.inputs(tokens=tokens))

    @pytest.mark.parametrize("scale", [1e4, 1e-4])
    def test_extreme_activations(self, scale):
        self.check(self.inputs(scale=scale))

    @pytest.mark.parametrize("iters", [1, 2, 20])
    def test_any_round_count(self, iters):
        kernels.assert_matches_reference(self.backend, self.inputs(tokens=(1, 3)), Sinkhorn(iters))

    @pytest.mark.parametrize("dynamic", [True, False])
    @pytest.mark.parametrize("manifold", [Permutations(), Simplex(0.1), Identity(), Unconstrained()], ids=repr)
    def test_every_manifold(self, manifold, dynamic):
        for dtype in self.dtypes[:2]:
            leaves = self.inputs(tokens=(1, 5), n=3, width=20, dtype=dtype, manifold=manifold, dynamic=dynamic)
            kernels.assert_matches_reference(self.backend, leaves, manifold)

    @pytest.mark.parametrize(
        ("sublayers", "tokens", "n", "width"),
        [(2, 17, 2, 300), (3, 3, 3, 20), (4, 18, 4, 9), (2, 1, 1, 7), (2, 0, 2, 8)],
    )
    def test_a_grouped_layer(self, sublayers, tokens, n, width):
        for dtype in self.dtypes[:2]:
            leaves = kernels.grouped_inputs(
                sublayers, tokens=(1, tokens), n=n, width=width, dtype=dtype, device=self.device
            )
            kernels.assert_matches_reference(self.backend, leaves, kernels.IDENTITY, True, kernels.grouped_layer)

    @pytest.mark.parametrize("wanted", ["streams", "phi_later0", "alpha1", "gain0"])
    def test_one_gradient_of_a_grouped_layer_alone(self, wanted):
        leaves = kernels.grouped_inputs(tokens=(1, 5), n=2, width=20, device=self.device)
        leaves = {name: leaf.requires_grad_(name == wanted) for name, leaf in leaves.items()}
        kernels.assert_matches_reference(self.backend, leaves, kernels.IDENTITY, function=kernels.grouped_layer)

    @pytest.mark.parametrize(("tokens", "narrow"), [(3, (0, 1)), (17, (0,)), (3, (1,))])
    def test_updates_under_autocast_are_taken_as_they_are(self, tokens, narrow):
        def layer(leaves, manifold, widen=False):
            state = leaves["streams"]
            for index in range(2):
                hidden, route = kernels.read(state, kernels.weights(leaves, index), kernels.formula(manifold), manifold)
                update = hidden.bfloat16() if index in narrow else hidden
                state = kernels.Unwritten(route, update.float() if widen else update)
            return kernels.write(state)

        leaves, under_autocast = (
            self.inputs(tokens=(1, tokens), n=2, width=40),
            torch.autocast(self.device, torch.bfloat16),
        )
        with Calls() as calls:
            found = self.results(leaves, function=under_autocast(layer))
        assert_same(found, self.results(leaves, function=functools.partial(layer, widen=True)))
        taken = {
            each.dtype for op, args, _ in calls.seen if "write" in str(op) for each in args if torch.is_tensor(each)
        }
        assert torch.bfloat16 in taken

    def test_a_native_formula(self):
        manifold = SinkhornWithEps(3, 0.02)
        formula = Formula(1e-5, 3, False, pre_eps=0.1, post_scale=1.5, post_eps=0.2, sinkhorn_eps=0.02)
        leaves, function = (
            self.inputs(tokens=(1, 5), n=3, width=20),
            functools.partial(kernels.layer, constants=formula),
        )
        assert_near(
            *(
                kernels.by_connection(kernels.results(name, leaves, manifold, function))
                for name in (self.backend, "reference")
            )
        )

    @pytest.mark.parametrize("is_grouped", [False, True])
    def test_second_derivatives(self, is_grouped):
        def penalty_gradients(name):
            with kernels.backend(name):
                first = torch.autograd.grad(layer(leaves).sin().sum(), [*leaves.values()], create_graph=True)
                second = torch.autograd.grad(sum(each.square().sum() for each in first), [*leaves.values()])
            return kernels.by_connection(dict(zip(leaves, second, strict=True)))

        inputs = kernels.grouped_inputs if is_grouped else kernels.inputs
        layer = kernels.grouped_layer if is_grouped else functools.partial(kernels.layer, manifold=self.manifold)
        leaves = inputs(tokens=(1, 5), width=20, device=self.device)
        assert_near(penalty_gradients(self.backend), penalty_gradients("reference"))

    def test_strided_inputs(self):
        leaves = self.inputs()
        for name, leaf in leaves.items():
            leaves[name] = torch.stack([leaf, leaf + 1], -1).detach()[..., 0].requires_grad_()
        assert not leaves["streams"].is_contiguous()
        self.check(leaves)

    def test_saturated_logits_stay_finite(self):
        leaves = self.inputs()
        for name in ("bias0", "bias_res0", "bias_res1"):
            leaves[name] = (100 * leaves[name].detach().sign()).requires_grad_()
        found = self.results(leaves)
        assert all(value.isfinite().all() for value in found.values())
        assert_near(found["output"], kernels.results("reference", leaves, self.manifold)["output"])

    def test_a_nan_stays_in_its_token(self):
        for dtype in self.dtypes:
            leaves = self.inputs(tokens=(1, 5), dtype=dtype)
            leaves["streams"].data[0, 2, 1, 3] = torch.nan
            output = self.results(leaves)["output"]
            assert output.isnan().flatten(2).any(-1).tolist() == [[False, False, True, False, False]]

    @pytest.mark.parametrize("wanted", ["streams", "phi0", "phi_res1", "alpha1", "bias0", "bias_res1", "gain1"])
    def test_one_gradient_alone(self, wanted):
        leaves = {name: leaf.requires_grad_(name == wanted) for name, leaf in self.inputs().items()}
        self.check(leaves)

    def test_gradients_that_nobody_needs_are_skipped(self):
        def computed(wanted):
            leaves = {name: leaf.requires_grad_(name == wanted) for name, leaf in self.inputs().items()}
            with Calls() as calls:
                self.results(leaves)
            return [(out[0] is not None, out[3] is not None) for out in calls.results_of("read_backward")]

        # For each read, last first: the streams' gradient, and phi's.
        assert computed("streams") == [(True, False), (True, False)]
        assert computed("phi0") == [(True, False), (False, True)]
        assert computed("bias1") == [(False, False)]

    def test_two_runs_give_the_same_bits(self):
        leaves = self.inputs(tokens=(1, 45))
        assert_same(self.results(leaves), self.results(leaves))

    def gated_read(self, backend, dtype, shape=(2, 3, 3, 70), twice=False):
        generator = torch.Generator().manual_seed(0)
        streams, logits = (3 * torch.randn(shape, generator=generator).to(self.device, dtype) for _ in range(2))
        weight = torch.randn(shape[-2:], generator=generator).to(self.device)
        leaves = {"streams": streams, "logits": logits, "weight": weight}
        with kernels.backend(backend):
            streams, logits, weight = (each.requires_grad_() for each in leaves.values())
            output = qwen4.gated_mean(qwen4.norm_streams(streams, weight, 0.1), logits)
            found = torch.autograd.grad(output, list(leaves.values()), output.detach(), create_graph=twice)
            if twice:
                found = torch.autograd.grad(sum(each.square().sum() for each in found), list(leaves.values()))
        return dict(zip(leaves, found, strict=True)) | {"output": output}

    def test_the_native_gated_read_matches_the_reference(self):
        for dtype in self.dtypes:
            limit = max(1e-5, 2 * torch.finfo(dtype).eps)
            assert_near(self.gated_read(self.backend, dtype), self.gated_read("reference", dtype), limit)
        assert_near(*(self.gated_read(backend, torch.float32, twice=True) for backend in (self.backend, "reference")))

    def test_ops_pass_opcheck(self):
        with Calls() as calls:
            self.gated_read(self.backend, torch.float32, (1, 2, 2, 8))
            self.results(self.inputs(tokens=(1, 3), width=8))
            kernels.results(self.backend, self.inputs(tokens=(1, 3), n=2, width=8, manifold=Simplex(0.1)), Simplex(0.1))
            grouped = kernels.grouped_inputs(tokens=(1, 3), n=2, width=8, device=self.device)
            kernels.results(self.backend, grouped, kernels.IDENTITY, kernels.grouped_layer)
        assert len({op for op, *_ in calls.seen}) == 9
        for op, args, _ in calls.seen:
            torch.library.opcheck(op, tuple(a.detach() if torch.is_tensor(a) else a for a in args))

    def test_compiles_without_a_graph_break(self):
        leaves, compiled = self.inputs(), torch.compile(kernels.layer, fullgraph=True, backend="aot_eager")
        assert_near(self.results(leaves, function=compiled), kernels.results("reference", leaves, self.manifold))

    def test_a_whole_model_matches_the_reference(self):
        # With converged rounds, the last mixing matrix would not reach the streams' mean, and its gradient would be 0.
        model, ids = models.moved(sinkhorn_iters=2).to(self.device), models.IDS.to(self.device)
        with kernels.backend("reference"):
            expected = models.gradients(model, ids) | {"logits": models.logits(model, ids)}
        with kernels.backend(self.backend), Calls() as calls:
            actual = models.gradients(model, ids) | {"logits": models.logits(model, ids)}
        assert {args[0] for _, args, _ in calls.seen} == {self.backend}
        assert_near(kernels.by_connection(actual), kernels.by_connection(expected))

    @pytest.mark.parametrize("n", [2, 4])
    def test_the_start_is_exact_in_bf16(self, n):
        model, ids = models.plain().to(self.device, torch.bfloat16), models.IDS.to(self.device)
        expected = models.logits(model, ids)
        with kernels.backend(self.backend):
            assert_same(models.logits(retrofit(model, expansion_rate=n), ids), expected)
