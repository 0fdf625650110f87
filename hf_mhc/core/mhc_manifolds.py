"""The manifolds: maps from a connection's logits to the matrix that mixes the streams."""

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Tell whether `torch.func` or forward-mode differentiation is at work. They need ordinary PyTorch operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class Manifold(ABC):
    """A map from a connection's logits `[..., size]` to its mixing matrix `[..., n, n]`, the transpose of H_res.

    A subclass needs `start` and `forward`. If it is a dataclass, each field gets the option of that name.

    Attributes:
        unit_sums: Whether each column of the matrix sums to 1. The initialisation then preserves the base
            model's outputs exactly, whatever the logits.
        has_temperature: Whether `mixing_temperature` divides the logits.
        most_streams: The largest `expansion_rate` that it takes.
        rate_factor: Multiplies the learning rates of the parameters that set the logits.
    """

    unit_sums: ClassVar[bool] = False
    has_temperature: ClassVar[bool] = True
    most_streams: ClassVar[float] = math.inf
    rate_factor: ClassVar[float] = 1.0

    @abstractmethod
    def start(self, n: int) -> Tensor:
        """Return the initial logits, whose number is the manifold's size.

        They should give a matrix near the identity, at a point where the gradient is not zero.
        """

    @abstractmethod
    def forward(self, logits: Tensor, n: int) -> Tensor:
        """Return the matrix."""

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        """Return the gradient of the logits, from that of the matrix. By default, autograd derives it."""
        if torch.compiler.is_compiling():
            return torch.func.vjp(lambda values: self.forward(values, grad.shape[-1]), logits)[1](grad)[0]
        # Eager code uses plain autograd, because `torch.func` refuses to run while activations are offloaded.
        is_second_order = torch.is_grad_enabled() and logits.requires_grad
        with torch.enable_grad():
            values = logits if is_second_order else logits.detach().requires_grad_()
            matrix = self.forward(values, grad.shape[-1])
        if not matrix.requires_grad:
            return torch.zeros_like(logits)
        return torch.autograd.grad(matrix, values, grad, create_graph=torch.is_grad_enabled())[0]

    def __call__(self, logits: Tensor, n: int) -> Tensor:
        """Return the matrix, in fp32 or wider. Autograd keeps only the logits."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return self.forward(logits, n) if is_transformed() else _OnManifold.apply(logits, n, self)


class _OnManifold(torch.autograd.Function):
    """A manifold as one step of autograd, which saves the logits and none of the intermediate results."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, n: int, manifold: Manifold) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.manifold = manifold
        return manifold.forward(logits, n)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.manifold.backward(*ctx.saved_tensors, grad), None, None


@dataclass(frozen=True)
class Sinkhorn(Manifold):
    """Approximately doubly stochastic matrices, by Sinkhorn-Knopp iteration."""

    sinkhorn_iters: int
    mixing_init: float | None = field(default=None, kw_only=True)
    unit_sums = True

    def start(self, n: int) -> Tensor:
        # The default is far from saturation, where the matrix would never learn.
        return (2.0 if self.mixing_init is None else self.mixing_init) * torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        # In the log domain nothing underflows, and each half round is one operation. The tokens go last, because
        # PyTorch vectorises over the last axis, and a row of the matrix is too short for that.
        log_matrix = logits.movedim(-1, 0).unflatten(0, (n, n))
        for _ in range(self.sinkhorn_iters):
            log_matrix = log_matrix.log_softmax(1).log_softmax(0)
        return log_matrix.exp().movedim((0, 1), (-2, -1)).contiguous()


@dataclass(frozen=True)
class Permutations(Manifold):
    """Exactly doubly stochastic matrices, as a softmax over all permutation matrices (mHC-lite, arXiv 2601.05732)."""

    unit_sums = True
    most_streams = 5

    def start(self, n: int) -> Tensor:
        # The identity comes first. Its share gives a diagonal of about 0.7, as Sinkhorn's initial logits do.
        logits = torch.zeros(math.factorial(n))
        logits[0] = math.log(len(logits)) + 0.5
        return logits

    def forward(self, logits: Tensor, n: int) -> Tensor:
        return (logits.softmax(-1) @ _permutation_matrices(n, logits.device, logits.dtype)).unflatten(-1, (n, n))

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        shares = logits.softmax(-1)
        grad_shares = grad.flatten(-2) @ _permutation_matrices(grad.shape[-1], logits.device, logits.dtype).T
        return shares * (grad_shares - (shares * grad_shares).sum(-1, keepdim=True))


_known_permutations: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}


@torch.compiler.assume_constant_result
def _permutation_matrices(n: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    if (matrices := _known_permutations.get((n, device, dtype))) is None:
        orders = itertools.permutations(range(n))
        rows = [[float(to == column) for to in order for column in range(n)] for order in orders]
        with torch.inference_mode(False):
            matrices = torch.tensor(rows, device=device, dtype=dtype)
        # A fake tensor, as in an export, has no values and must not be cached.
        if type(matrices) is Tensor:
            _known_permutations[n, device, dtype] = matrices
    return matrices


@dataclass(frozen=True)
class Simplex(Manifold):
    """Matrices whose columns are projected onto the simplex, with at least `identity_floor` on the diagonal."""

    identity_floor: float
    unit_sums = True

    def start(self, n: int) -> Tensor:
        # With a diagonal of 1, the projection would be a vertex, which has no gradient.
        return 0.6 * torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        reserved = self._reserved(logits, n)
        return (reserved + simplex_excess(logits.unflatten(-1, (n, n)), reserved)).mT

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        n = grad.shape[-1]
        support = simplex_excess(logits.unflatten(-1, (n, n)), self._reserved(logits, n)) > 0
        mean = (grad.mT * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True).clamp(min=1)
        return ((grad.mT - mean) * support).flatten(-2)

    def _reserved(self, logits: Tensor, n: int) -> Tensor:
        return self.identity_floor * torch.eye(n, dtype=logits.dtype, device=logits.device)


def simplex_excess(values: Tensor, reserved: Tensor, revives: bool = False) -> Tensor:
    """Project `values` onto the simplex, and return what each entry gets beyond the share `reserved` for it.

    With `revives`, an entry at zero gets the gradient that it would have just above zero.
    """
    free = values.detach() - reserved
    # A common shift does not change the projection. Without it, adding `total` to large values would round it away.
    free = free - free.amax(-1, keepdim=True)
    total = 1 - reserved.sum(-1, keepdim=True)
    counts = torch.arange(1, free.shape[-1] + 1, device=free.device)
    # The candidate thresholds rise until the last entry of the support, and fall after it.
    threshold = ((free.sort(descending=True).values.cumsum(-1) - total) / counts).amax(-1, keepdim=True)
    result = (free - threshold).clamp(min=0)
    if not (values.requires_grad or is_transformed()):
        return result
    # The projection is piecewise linear. The term added here has the value 0, and gives autograd that slope.
    support = result > 0
    change = (values - values.detach()).nan_to_num()
    change = change if revives else change * support
    return result + (change - support * change.sum(-1, keepdim=True) / support.sum(-1, keepdim=True).clamp(min=1))


@dataclass(frozen=True)
class Identity(Manifold):
    """No mixing. It has no logits, so the kernels never ask for the matrix."""

    unit_sums = True
    has_temperature = False

    def start(self, n: int) -> Tensor:
        return torch.empty(0)

    def forward(self, logits: Tensor, n: int) -> Tensor:
        return torch.eye(n).to(logits).expand(*logits.shape[:-1], n, n)


@dataclass(frozen=True)
class Unconstrained(Manifold):
    """Any matrix, as in the original hyper-connections: a control for studies of stability."""

    has_temperature = False
    # No constraint damps an update, and its effect compounds over depth. At the full learning rates, SmolLM2 diverges.
    rate_factor = 0.1

    def start(self, n: int) -> Tensor:
        return torch.eye(n).flatten()

    def forward(self, logits: Tensor, n: int) -> Tensor:
        return logits.unflatten(-1, (n, n))

    def backward(self, logits: Tensor, grad: Tensor) -> Tensor:
        return grad.flatten(-2)


MANIFOLDS: dict[str, type[Manifold]] = {
    "sinkhorn": Sinkhorn,
    "permutations": Permutations,
    "simplex": Simplex,
    "identity": Identity,
    "unconstrained": Unconstrained,
}


def manifold_options(manifold: type[Manifold]) -> list[str]:
    """Return the names of the options that the constructor of `manifold` takes."""
    return [each.name for each in dataclasses.fields(manifold)] if dataclasses.is_dataclass(manifold) else []


def create_manifold(options: Any) -> Manifold:
    """Build the manifold that a connection's options name."""
    manifold = MANIFOLDS[options.manifold]
    return manifold(**{name: getattr(options, name) for name in manifold_options(manifold)})
