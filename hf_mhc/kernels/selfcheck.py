"""Check a backend's kernels on a device, by comparing their results with the reference in fp64.

Triton's kernels must pass this check before they are used, and `hf-mhc check-kernels` prints its findings.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mhc.core.mhc_manifolds import Manifold, Sinkhorn
from hf_mhc.core.mhc_reference import Formula, StreamsAndWrites, Unwritten, Weights
from hf_mhc.kernels import fused, ops, reference
from hf_mhc.manifolds import SinkhornWithEps

# The reference runs on this many tokens, in fp64 on the CPU.
_TOKENS = 9
# The kernels run on copies of those tokens: on a GPU, as many as make up this number of values, to keep it busy.
_VALUES_ON_A_GPU = 1 << 22
_DECODED_TOKENS = 3
_ROUNDS = 3  # With more rounds, Sinkhorn's iteration would converge, and hide a wrong round.
_EPS = 0.01  # Large enough for a missing epsilon to show.
_OUT_OF_MEMORY_TEXTS = ("out of memory", "ALLOC_FAILED")  # As the driver and cuBLAS word it.

Tensors = dict[str, Tensor]


class Case(NamedTuple):
    """Everything about a connection that decides which kernel code it runs, and so what must be checked."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    mixing_logits: int
    is_gated: bool = False  # Whether it is Qwen4's read, to which the fields about `phi` and mixing do not apply.
    is_dynamic: bool = True
    has_sinkhorn: bool = True
    has_sinkhorn_eps: bool = False
    unit_sums: bool = True
    reads_whole: bool = False
    is_grouped: bool = False  # If so, `mixing_logits` counts the logits of the layer's later reads.
    update_dtype: torch.dtype | None = None  # The dtype of the sublayers' outputs, if autocast makes it narrower.

    def __str__(self) -> str:
        text = f"{self.n} streams of width {self.width} in {self.dtype}"
        if self.update_dtype:
            text += f" with updates in {self.update_dtype}"
        if self.is_gated:
            text = f"a gated read of {text}"
        elif self.is_grouped:
            text = f"a grouped layer of {text}"
        return text.replace("torch.", "")


class Finding(NamedTuple):
    """The verdict on one result of the kernels, such as the forward pass or one gradient."""

    name: str
    error: float  # The largest absolute error, divided by the largest magnitude in the reference's result.
    limit: float  # The largest error that is allowed.
    repeats: bool  # Whether a second run was bit-identical.

    @property
    def is_good(self) -> bool:
        return self.repeats and self.error <= self.limit

    def __str__(self) -> str:
        repeats = "" if self.repeats else ", and a second run was not bit-identical"
        return f"{self.name}: off by {self.error:.1e}, where {self.limit:.1e} is allowed{repeats}"


def compare(backend: str, case: Case) -> list[Finding]:
    """Run the case's forward pass, backward pass and decoding, and return a finding for each result.

    An exception from a kernel is passed on.
    """
    # A new thread escapes the caller's thread-local state: autocast, inference mode, activation checkpointing, fake
    # tensors, and the memory pool of a CUDA graph.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compare, backend, case).result()


def fault(backend: str, case: Case) -> str | None:
    """Return why the backend must not run this case, or None if it may. An out-of-memory error is raised instead."""
    try:
        return next((str(each) for each in compare(backend, case) if not each.is_good), None)
    except Exception as error:
        # Falling back would not help, as the reference needs more memory still. The caller may retry a smaller batch.
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY_TEXTS):
            error.add_note(
                "The mHC kernels were being checked before their first use. Free some memory, or set "
                "HF_MHC_BACKEND=triton to skip the check."
            )
            raise
        return f"{type(error).__name__}: {error}"


def _compare(backend: str, case: Case) -> list[Finding]:
    tokens, weights = _inputs(case)
    run = _run_gated_read if case.is_gated else _run_layer
    tokens_in_fp64 = {name: value.double() for name, value in tokens.items()}
    weights_in_fp64 = {name: value.double() for name, value in weights.items()}
    per_token, summed = run("reference", case, tokens_in_fp64, weights_in_fp64)
    copies = 2 if case.device.type == "cpu" else max(2, _VALUES_ON_A_GPU // tokens["streams"].numel())
    expected = per_token | {name: copies * value for name, value in summed.items()}
    with (
        # The check may have been started from autograd's thread for this device, which then cannot run a backward pass.
        torch.autograd.set_multithreading_enabled(False),
        torch.cuda.device(case.device if case.device.type == "cuda" else -1),
        torch.autocast(case.device.type, case.update_dtype, enabled=case.update_dtype is not None),
    ):
        tokens = {name: torch.cat([value.to(case.device)] * copies) for name, value in tokens.items()}
        weights = {name: value.to(case.device) for name, value in weights.items()}

        def run_kernels() -> Tensors:
            per_token, summed = run(backend, case, tokens, weights)
            return per_token | summed

        first, second = run_kernels(), run_kernels()
        return [
            Finding(
                name,
                _relative_error(first[name], value),
                _tolerance(case),
                _is_bit_identical(first[name], second[name]),
            )
            for name, value in expected.items()
        ]


def _inputs(case: Case) -> tuple[Tensors, Tensors]:
    """Return random tensors with a row for each token, and random weights that are far from their initial values.

    "direction" is the gradient of the output. The name of a connection's weight ends in that connection's index.
    """
    generator = torch.Generator().manual_seed(0)
    n, width = case.n, case.width

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    tokens = {name: random(_TOKENS, n, width).to(case.dtype) for name in ("streams", "direction")}
    weights = {}
    if case.is_gated:
        tokens |= {"logits": random(_TOKENS, n, width).to(case.dtype), "gates": random(_TOKENS, 2 * n)}
        return tokens, {"norm": random(n, width)}
    if case.is_grouped:
        for name, rows in (("phi 0", 2 * n), ("phi_later 0", case.mixing_logits)):
            weights[name] = random(rows, n * width) * (n * width) ** -0.5
        for index in range(1 + case.mixing_logits // (2 * n)):
            weights |= {f"bias {index}": 0.5 * random(2 * n), f"alpha {index}": 0.5 + 0.5 * random(2).sigmoid()}
        return tokens, weights
    for index in range(2):
        for suffix, rows, scales in (("", 2 * n, 2), ("_res", case.mixing_logits, 1)):
            if rows:
                weights[f"bias{suffix} {index}"] = 0.5 * random(rows)
            if rows and case.is_dynamic:
                weights[f"phi{suffix} {index}"] = random(rows, n * width) * (n * width) ** -0.5
                weights[f"alpha{suffix} {index}"] = 0.5 + 0.5 * random(scales).sigmoid()
    return tokens, weights


def _run_layer(backend: str, case: Case, tokens: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
    """Run one layer's connections, and return the results for each token, and those that are sums over the tokens."""
    streams = tokens["streams"].detach().requires_grad_()
    leaves = {name: weight.requires_grad_() for name, weight in weights.items()}
    output = _forward(backend, case, streams, leaves)
    grad_streams, *grads = torch.autograd.grad(output, [streams, *leaves.values()], tokens["direction"])
    with torch.no_grad():
        prefill = _forward(backend, case, streams, leaves)
        decoding = _forward(backend, case, streams[:_DECODED_TOKENS], leaves)
    # The gradient of a scale `alpha` is a single sum whose terms may cancel, so an error relative to it alone could be
    # huge. It is compared together with the biases' gradients.
    groups: dict[str, list[Tensor]] = {}
    for name, grad in zip(leaves, grads, strict=True):
        kind = name.split()[0] if name.startswith("phi") else "the biases and scales"
        groups.setdefault(f"gradient of {kind}", []).append(grad.flatten())
    found = {"forward": output.detach(), "prefill": prefill, "decoding": decoding}
    return found | {"gradient of the streams": grad_streams}, {name: torch.cat(each) for name, each in groups.items()}


def _forward(backend: str, case: Case, streams: Tensor, leaves: Tensors) -> Tensor:
    """Return the streams after one layer. Each sublayer only reverses its input's channels, and so adds no rounding."""
    sinkhorn = SinkhornWithEps(_ROUNDS, _EPS) if case.has_sinkhorn_eps else Sinkhorn(_ROUNDS)
    manifold = sinkhorn if case.has_sinkhorn else _AnyManifold(case.mixing_logits)
    formula = Formula(
        eps=_EPS,
        iters=_ROUNDS if case.has_sinkhorn else 0,
        unit_sums=case.unit_sums,
        reads_whole=case.reads_whole,
        pre_eps=_EPS,
        post_scale=1.5,
        post_eps=_EPS,
        sinkhorn_eps=_EPS if case.has_sinkhorn_eps else 0.0,
    )
    state: Tensor | Unwritten = streams
    projected: list[Tensor] = []
    connection_count = sum(name.startswith("bias ") for name in leaves)
    for index in range(connection_count):
        weights = Weights._make(leaves.get(f"{name} {index}") for name in Weights._fields)
        weights = weights._replace(projected=projected.pop(0) if projected else None)
        if backend == "reference":
            hidden, gates = reference.read(streams, weights, formula, manifold)
            later = reference.project_for_later(streams, weights, formula)
            state = streams = reference.write(streams, gates, hidden.flip(-1), formula)
        else:
            hidden, route = fused.read(state, weights, formula, manifold, backend)
            state = Unwritten(route, hidden.flip(-1).to(case.update_dtype or case.dtype))
            later = route.later
        if later is not None:
            projected = list(later.split(2 * case.n, -1))
    return state if isinstance(state, Tensor) else fused.write(state)


def _run_gated_read(backend: str, case: Case, tokens: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
    """Run each step of Qwen4's read by itself, and return results and gradients in the form that `_run_layer` does."""
    streams, grad, logits, gates = (tokens[name] for name in ("streams", "direction", "logits", "gates"))
    weight = weights["norm"]
    hidden = grad[:, 0].flip(-1)  # It serves as the gradient of the mean, and as the update of the write.
    formula = Formula(eps=0.0, iters=0, unit_sums=False)
    if backend == "reference":
        norm = _with_gradients(lambda x, w: reference.norm_streams(x, w, _EPS), grad, streams, weight)
        mean = _with_gradients(reference.gated_mean, hidden, streams, logits)
        write = _with_gradients(lambda g, u: reference.write(streams, g, u, formula), grad, gates, hidden)
    else:
        norm_inputs = (streams, weight, _EPS)
        update = hidden.to(case.update_dtype or case.dtype)
        norm = ops.norm_streams(backend, *norm_inputs), *ops.norm_streams_backward(backend, grad, *norm_inputs)
        mean = (
            ops.gated_mean(backend, streams, logits),
            *ops.gated_mean_backward(backend, hidden, streams, logits),
        )
        written = ops.write(backend, StreamsAndWrites(streams, gates, update), formula)
        write = written, *ops.write_backward(backend, grad, gates, update)
    found = dict(zip(("norm", "gradient of the norm's input"), norm[:2], strict=True))
    found.update(zip(("mean", "gradient of the mean's input", "gradient of the logits"), mean, strict=True))
    found.update(zip(("write", "gradient of the gates", "gradient of the update"), write, strict=True))
    return found, {"gradient of the norm's weight": norm[2]}


def _with_gradients(function: Callable[[Tensor, Tensor], Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the function's result, followed by the gradient of each input, given `grad` for the result."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the largest error of `found`, which may hold several copies of `expected`, relative to the largest value.

    A NaN in `found` gives NaN, which is within no limit.
    """
    expected = expected.to(found.device, torch.float32)
    return float((found.reshape(-1, *expected.shape) - expected).abs_().max() / expected.abs().max().clamp(min=1e-6))


def _is_bit_identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def _tolerance(case: Case) -> float:
    """Return the relative error that is allowed for the case's narrowest dtype."""
    # A 16-bit result passes through several roundings, each of up to half its epsilon.
    if (narrowest := case.update_dtype or case.dtype) is not torch.float32:
        return 4 * torch.finfo(narrowest).eps
    # TF32 has the same precision as fp16.
    is_tf32 = case.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 4 * torch.finfo(torch.float16).eps if is_tf32 else 1e-4


@dataclass(frozen=True)
class _AnyManifold(Manifold):
    """An arbitrary manifold that runs in PyTorch. The kernels know such a manifold only by its number of logits."""

    size: int

    def start(self, n: int) -> Tensor:
        return torch.zeros(self.size)

    def forward(self, logits: Tensor, n: int) -> Tensor:
        weights = torch.arange(n * n * self.size, device=logits.device).view(n, n, -1).to(logits.dtype).square().sin()
        return ((logits[..., None, None, :] * weights).sum(-1) * self.size**-0.5).softmax(-2)
