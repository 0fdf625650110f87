"""Run a backend's kernels on a device, and hold them to the reference."""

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

# The reference takes these tokens in fp64 on the CPU. The kernels take copies of them, enough to fill a GPU.
_TOKENS, _VALUES_ON_A_GPU = 9, 1 << 22
_DECODED = 3
_ROUNDS = 3  # More would converge, and hide a wrong one.
_EPS = 0.01
_SIGNS_OF_SHORTAGE = ("out of memory", "ALLOC_FAILED")  # As the driver and cuBLAS word it.

Tensors = dict[str, Tensor]


class Case(NamedTuple):
    """All that decides which code a connection runs."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    mixing_logits: int
    is_gated: bool = False  # Whether it is Qwen4's read, to which the rest does not apply.
    is_dynamic: bool = True
    has_sinkhorn: bool = True
    has_sinkhorn_eps: bool = False
    unit_sums: bool = True
    reads_whole: bool = False
    is_grouped: bool = False  # If so, `mixing_logits` counts the logits of the layer's later reads.
    update_dtype: torch.dtype | None = None  # Of the sublayers' outputs, where autocast makes them narrower.

    def __str__(self) -> str:
        read = "a gated read of " if self.is_gated else "a grouped layer of " if self.is_grouped else ""
        dtypes = str(self.dtype) + (f" with updates in {self.update_dtype}" if self.update_dtype else "")
        return f"{read}{self.n} streams of width {self.width} in {dtypes.replace('torch.', '')}"


class Finding(NamedTuple):
    """Of one result: its largest error, as a share of its largest value."""

    name: str
    error: float
    limit: float
    repeats: bool  # Whether a second run gave the same bits.

    @property
    def is_good(self) -> bool:
        return self.repeats and self.error <= self.limit

    def __str__(self) -> str:
        repeats = "" if self.repeats else ", and a second run gave other bits"
        return f"{self.name}: off by {self.error:.1e}, where {self.limit:.1e} is allowed{repeats}"


def compare(backend: str, case: Case) -> list[Finding]:
    """Forward, backward and decoding. What a kernel raises is passed on."""
    # A new thread has none of the caller's modes: autocast, inference, checkpointing, fake tensors, or a graph's pool.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compare, backend, case).result()


def fault(backend: str, case: Case) -> str | None:
    """Return why the backend must not run this case, if there is a reason. A shortage of memory is none."""
    try:
        return next((str(each) for each in compare(backend, case) if not each.is_good), None)
    except Exception as error:
        # The reference needs more memory still, and a caller may well try again with a smaller batch.
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS_OF_SHORTAGE):
            error.add_note("The mHC kernels were being checked. Free some memory, or set HF_MHC_BACKEND=triton.")
            raise
        return f"{type(error).__name__}: {error}"


def _compare(backend: str, case: Case) -> list[Finding]:
    streams, weights = _inputs(case)
    run: Callable[[str, Case, Tensors, Tensors], tuple[Tensors, Tensors]] = _gated_read if case.is_gated else _layer
    each_token, summed = run("reference", case, *({k: v.double() for k, v in x.items()} for x in (streams, weights)))
    copies = 2 if case.device.type == "cpu" else max(2, _VALUES_ON_A_GPU // streams["streams"].numel())
    expected = each_token | {name: copies * value for name, value in summed.items()}
    # Autograd's thread for the device may be the one that waits for this check.
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch.cuda.device(case.device if case.device.type == "cuda" else -1),
        torch.autocast(case.device.type, case.update_dtype, enabled=case.update_dtype is not None),
    ):
        streams = {name: torch.cat([value.to(case.device)] * copies) for name, value in streams.items()}
        weights = {name: value.to(case.device) for name, value in weights.items()}
        first, second = (dict.__or__(*run(backend, case, streams, weights)) for _ in range(2))
        return [
            Finding(name, _error(first[name], value), _limit(case), _is_same(first[name], second[name]))
            for name, value in expected.items()
        ]


def _inputs(case: Case) -> tuple[Tensors, Tensors]:
    """What each token has, and weights that are far from their start."""
    generator, n, width = torch.Generator().manual_seed(0), case.n, case.width

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    streams, weights = {name: random(_TOKENS, n, width).to(case.dtype) for name in ("streams", "direction")}, {}
    if case.is_gated:
        streams |= {"logits": random(_TOKENS, n, width).to(case.dtype), "gates": random(_TOKENS, 2 * n)}
        return streams, {"norm": random(n, width)}
    if case.is_grouped:
        for name, rows in (("phi 0", 2 * n), ("phi_later 0", case.mixing_logits)):
            weights[name] = random(rows, n * width) * (n * width) ** -0.5
        for index in range(1 + case.mixing_logits // (2 * n)):
            weights |= {f"bias {index}": 0.5 * random(2 * n), f"alpha {index}": 0.5 + 0.5 * random(2).sigmoid()}
        return streams, weights
    for index in range(2):
        for suffix, rows, gains in (("", 2 * n, 2), ("_res", case.mixing_logits, 1)):
            if rows:
                weights[f"bias{suffix} {index}"] = 0.5 * random(rows)
            if rows and case.is_dynamic:
                weights[f"phi{suffix} {index}"] = random(rows, n * width) * (n * width) ** -0.5
                weights[f"alpha{suffix} {index}"] = 0.5 + 0.5 * random(gains).sigmoid()
    return streams, weights


def _layer(backend: str, case: Case, tokens: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
    """Results for each token, and results that are sums over the tokens."""
    streams, leaves = tokens["streams"].detach().requires_grad_(), {k: v.requires_grad_() for k, v in weights.items()}
    output = _connections(backend, case, streams, leaves)
    grad_streams, *grads = torch.autograd.grad(output, [streams, *leaves.values()], tokens["direction"])
    with torch.no_grad():
        prefill, decoding = (_connections(backend, case, each, leaves) for each in (streams, streams[:_DECODED]))
    # A gain's gradient is one sum whose terms may cancel, so alone it gives no scale for an error.
    groups: dict[str, list[Tensor]] = {}
    for name, grad in zip(leaves, grads, strict=True):
        kind = name.split()[0] if name.startswith("phi") else "the biases and gains"
        groups.setdefault(f"gradient of {kind}", []).append(grad.flatten())
    found = {"forward": output.detach(), "prefill": prefill, "decoding": decoding}
    return found | {"gradient of the streams": grad_streams}, {name: torch.cat(each) for name, each in groups.items()}


def _connections(backend: str, case: Case, streams: Tensor, leaves: Tensors) -> Tensor:
    """Around sublayers that reverse their input, which keeps its bits."""
    sinkhorn = SinkhornWithEps(_ROUNDS, _EPS) if case.has_sinkhorn_eps else Sinkhorn(_ROUNDS)
    manifold = sinkhorn if case.has_sinkhorn else _AnyManifold(case.mixing_logits)
    constants = {"pre_eps": _EPS, "post_scale": 1.5, "post_eps": _EPS, "sinkhorn_eps": _EPS * case.has_sinkhorn_eps}
    formula = Formula(_EPS, _ROUNDS * case.has_sinkhorn, case.unit_sums, case.reads_whole, **constants)
    state: Tensor | Unwritten = streams
    projected: list[Tensor] = []
    for index in range(sum(name.startswith("bias ") for name in leaves)):
        weights = Weights._make(leaves.get(f"{name} {index}") for name in Weights._fields)
        weights = weights._replace(projected=projected.pop(0) if projected else None)
        if backend == "reference":
            hidden, gates = reference.read(streams, weights, formula, manifold)
            later = reference.project_for_later(streams, weights, formula)
            state = streams = reference.write(streams, gates, hidden.flip(-1), formula)
        else:
            hidden, route = fused.read(state, weights, formula, manifold, backend)
            state, later = Unwritten(route, hidden.flip(-1).to(case.update_dtype or case.dtype)), route.later
        if later is not None:
            projected = list(later.split(2 * case.n, -1))
    return state if isinstance(state, Tensor) else fused.write(state)


def _gated_read(backend: str, case: Case, tokens: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
    """Each step by itself: its result, and the gradients of its two inputs."""
    streams, grad, logits, gates = (tokens[name] for name in ("streams", "direction", "logits", "gates"))
    weight, hidden, formula = weights["norm"], grad[:, 0].flip(-1), Formula(0.0, 0, False)
    if backend == "reference":
        norm = _with_gradients(lambda x, w: reference.norm_streams(x, w, _EPS), grad, streams, weight)
        mean = _with_gradients(reference.gated_mean, hidden, streams, logits)
        write = _with_gradients(lambda g, u: reference.write(streams, g, u, formula), grad, gates, hidden)
    else:
        given, update = (streams, weight, _EPS), hidden.to(case.update_dtype or case.dtype)
        norm = ops.norm_streams(backend, *given), *ops.norm_streams_backward(backend, grad, *given)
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
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


def _error(found: Tensor, expected: Tensor) -> float:
    """`found` may hold several copies of `expected`. A NaN gives NaN, which is within no limit."""
    expected = expected.to(found.device, torch.float32)
    return float((found.reshape(-1, *expected.shape) - expected).abs_().max() / expected.abs().max().clamp(min=1e-6))


def _is_same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def _limit(case: Case) -> float:
    """A 16-bit result passes through several roundings, each of half its epsilon. TF32 has the digits of fp16."""
    if (narrowest := case.update_dtype or case.dtype) is not torch.float32:
        return 4 * torch.finfo(narrowest).eps
    is_tf32 = case.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 4 * torch.finfo(torch.float16).eps if is_tf32 else 1e-4


@dataclass(frozen=True)
class _AnyManifold(Manifold):
    """Stands for a manifold outside the kernels, of which they know only the number of logits."""

    size: int

    def start(self, n: int) -> Tensor:
        return torch.zeros(self.size)

    def forward(self, logits: Tensor, n: int) -> Tensor:
        weights = torch.arange(n * n * self.size, device=logits.device).view(n, n, -1).to(logits.dtype).square().sin()
        return ((logits[..., None, None, :] * weights).sum(-1) * self.size**-0.5).softmax(-2)
