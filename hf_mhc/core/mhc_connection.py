"""The interface of a kind of connection, and the gains that any kind can have on its channels."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .mhc_manifolds import is_transformed

# Every module that mHC adds is stored under a name with this ending.
SUFFIX = "_hc"


class Role(NamedTuple):
    """How a parameter trains.

    Attributes:
        name: Its key in `connection_lr`.
        rate: Its learning rate beside other weights, which falls in proportion where the optimizer's is below 2e-5.
            None follows the base's.
        rate_alone: Its rate where only connections train, if that differs.
        decays: Whether it gets weight decay.
        factor: Multiplies its rate, also one that the user has chosen.
        in_pretraining: Its rate under `connection_lr="pretraining"`, as a multiple of the base's. None keeps `rate`.
    """

    name: str
    rate: float | None = None
    rate_alone: float | None = None
    decays: bool = False
    factor: float = 1.0
    in_pretraining: float | None = None


class Site(NamedTuple):
    """Where a connection sits.

    Attributes:
        options: An instance of the kind's `Options`.
        width: The hidden size, C.
        position: How many connections of its stack of layers come before this one.
        eps: The epsilon of the base's norms.
        total: How many connections its stack has.
        layer: The index of its layer in the model's list of layers.
        sublayer: The name of its sublayer, usually "attn" or "ffn". A boundary has "enter" or "exit".
        position_in_layer: How many connections of its layer come before this one.
        total_in_layer: How many connections its layer has. A parallel block has one, named "attn".
        vocab_size: The number of token ids.
    """

    options: Any
    width: int
    position: int
    eps: float
    total: int = 1
    layer: int = 0
    sublayer: str = "attn"
    position_in_layer: int = 0
    total_in_layer: int = 1
    vocab_size: int = 0


class ConnectionModule(nn.Module):
    """A module whose parameters stay in fp32, and have rates of their own: a connection, or one of its `boundaries`.

    A boundary needs `start` and `forward`, which takes the state and returns the new one and None.

    Attributes:
        roles: For each parameter's name, how it trains. One that is left out trains at the base's rate.
        site: Where this instance sits.
        needs_token_ids: For an entry: whether `forward` takes the token ids, `[B, S]`, after the embeddings.
    """

    roles: ClassVar[Mapping[str, Role]] = {}
    needs_token_ids: ClassVar[bool] = False
    # An adapter must save the connections of its base if they have changed since they were loaded.
    checksum_as_loaded: int | None = None
    follows_config = True

    def __init__(self, site: Site, device: torch.device | None = None) -> None:
        super().__init__()
        self.move_to(site)
        for name, value in self.initial_values().items():
            self.register_parameter(name, nn.Parameter(torch.empty(value.shape, dtype=torch.float32, device=device)))
        self.reset_parameters()
        # This keeps a later `post_init` of Transformers, as in a wrapping model, from resetting trained values.
        self._is_hf_initialized = not any(parameter.is_meta for parameter in self.parameters())

    def move_to(self, site: Site) -> None:
        """Take a new site, as when an option or the model's layers have changed."""
        self.site = site

    def start(self) -> dict[str, Tensor]:
        """Return each parameter's initial value, by its name. The module gets those parameters as attributes."""
        raise NotImplementedError

    def initial_values(self) -> dict[str, Tensor]:
        """Call `start` with a fixed seed, without changing the state of the global random number generator."""
        with torch.device("cpu"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.site.position)
            return {name: value.float() for name, value in self.start().items()}

    def role(self, parameter: str) -> Role:
        """Return how the parameter of this name trains."""
        return self.roles.get(parameter) or Role(parameter)

    def resized(self, parameter: str, shape: torch.Size) -> Tensor:
        """Return the parameter in the shape that a new site calls for, with the same effect."""
        raise ValueError(
            f"{parameter} of {type(self).__name__} does not fit its layer's new place, or the new vocabulary. "
            "Undo that change, or implement resized() in that class."
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the parameters, except those that Transformers has loaded from a checkpoint."""
        for name, value in self.initial_values().items():
            parameter = getattr(self, name)
            if hasattr(parameter, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value.contiguous(), parameter.device_mesh, parameter.placements)
            if not getattr(parameter, "_is_hf_initialized", False):
                parameter.copy_(value)

    def checksum(self) -> int | None:
        """Return a number that changes with the parameters, or None where they are sharded or offloaded."""
        values = [parameter.detach() for parameter in self.parameters()]
        if any(type(each) is not Tensor or each.is_meta or not each.numel() for each in values):
            return None
        return sum(int(each.float().flatten().view(torch.int32).sum()) for each in values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Apply `fn` as `Module.to` does, but keep the parameters in fp32."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_dtype, recurse)


class BaseConnection(ConnectionModule):
    """What a model calls in place of `x + f(x)`, around each sublayer `f`. `hf_mhc.Connection` describes it."""

    @staticmethod
    def enter(hidden: Tensor, options: Any) -> Tensor:
        """Return the first state, from `[B, S, C]`."""
        raise NotImplementedError

    def read(self, state: Any) -> tuple[Tensor, Any]:
        """Return the sublayer's input `[B, S, C]`, in the state's dtype, and whatever `write` needs."""
        raise NotImplementedError

    @staticmethod
    def write(pending: Any, update: Tensor) -> Any:
        """Return the state after the sublayer, whose output is `update`."""
        raise NotImplementedError

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        """Return the state as one `[B, S, C]` tensor: for the model's head, and for `hidden_states`."""
        raise NotImplementedError

    @classmethod
    def boundaries(cls, options: Any) -> dict[str, type[ConnectionModule]]:
        """Return modules with parameters that stand in for `enter`, `exit` or both, by those names."""
        return {}

    @classmethod
    def write_in_turn(cls, pending: Any, first: Tensor, second: Tensor) -> Any:
        """Write the two outputs of a parallel block. Override it to round as `x + first + second` does."""
        return cls.write(pending, first + second)

    @classmethod
    def settle(cls, state: Any) -> Tensor:
        """Turn what `write` returned into one tensor. Within a layer, a state may take any form that `read` knows."""
        return state

    @staticmethod
    def add(state: Tensor, change: Tensor) -> Tensor:
        """Return the state after the backbone has added `change`, `[B, S, C]`, between two layers."""
        return state + change.unsqueeze(-2)

    def forward(self, state: Any) -> tuple[Tensor, Any]:
        return self.read(state)


class ChannelGain(ConnectionModule):
    """A gain for each channel of what a sublayer reads or writes."""

    roles: ClassVar = {"log_gain": Role("gain", 3e-3, rate_alone=1e-2)}
    log_gain: Tensor

    def start(self) -> dict[str, Tensor]:
        return {"log_gain": constant(0, self.site.width)}

    def forward(self, values: Tensor) -> Tensor:
        return (_Scale.apply if torch.is_grad_enabled() and not is_transformed() else _scaled)(values, self.log_gain)


def _scaled(values: Tensor, log_gain: Tensor) -> Tensor:
    # The gain is taken as its excess over 1, since bf16 would round a gain of 1.003 to 1.
    excess = log_gain.expm1()
    return torch.addcmul(values, values, excess if excess.dtype is values.dtype else excess.to(values.dtype))


class _Scale(torch.autograd.Function):
    """Scales the channels, and saves only its result, which the next operation saves anyway, and not its input too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, log_gain: Tensor) -> Tensor:
        result = _scaled(values, log_gain)
        ctx.save_for_backward(result, log_gain)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        result, log_gain = ctx.saved_tensors
        return _scaled(grad, log_gain), (grad * result).reshape(-1, len(log_gain)).sum(0, dtype=log_gain.dtype)


def is_connection_key(key: str) -> bool:
    """Tell whether a stored tensor belongs to a connection."""
    return f"{SUFFIX}." in key


def connection_modules(model: nn.Module) -> Iterator[tuple[str, ConnectionModule]]:
    """Yield every module that mHC has added to `model`, with its name."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, ConnectionModule))


def constant(value: float, *shape: int) -> Tensor:
    """Return a tensor full of `value`. It is expanded, and so takes no memory."""
    return torch.tensor(value, dtype=torch.float32).expand(shape)
