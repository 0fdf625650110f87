"""The interface of a kind of connection."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization

from hf_mhc import options
from hf_mhc._upstream.torch import KeepsItsDtype
from hf_mhc._upstream.transformers import mark_initialised

# Every module of ours is stored under a name with this ending.
SUFFIX = "_hc"

Figures = dict[str, Tensor]
# From `[B, S, ...]` to `[tokens, ...]`, without padding.
Select = Callable[[Tensor], Tensor]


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
        width: The model's hidden size, C.
        position: How many connections come before this one.
        eps: The epsilon of the base's norms.
        total: How many connections the model has.
        layer: The index of its layer among all of the model's.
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


class ConnectionModule(KeepsItsDtype):
    """A module whose parameters stay in fp32, and have rates of their own: a connection, or one of its `boundaries`.

    A boundary needs `start` and `forward`, which takes the state and returns the new one and None.

    Attributes:
        roles: For each parameter's name, how it trains. One that is left out trains at the base's rate.
        site: Where this instance sits.
        needs_token_ids: For an entry: whether `forward` takes the token ids, `[B, S]`, after the embeddings.
    """

    roles: ClassVar[Mapping[str, Role]] = {}
    needs_token_ids: ClassVar[bool] = False

    def __init__(self, site: Site, device: torch.device | None = None) -> None:
        super().__init__()
        self.checksum_as_loaded: int | None = None
        self.follows_config = True
        self.move_to(site)
        for name, value in self.initial_values().items():
            self.register_parameter(name, nn.Parameter(torch.empty(value.shape, dtype=torch.float32, device=device)))
        self.reset_parameters()
        if not any(parameter.is_meta for parameter in self.parameters()):
            mark_initialised(self)

    def move_to(self, site: Site) -> None:
        """Take a new site, as when an option or the model's layers have changed."""
        self.site = site

    def start(self) -> dict[str, Tensor]:
        """Each parameter's initial value, by its name. The module gets those parameters as attributes."""
        raise NotImplementedError

    def initial_values(self) -> dict[str, Tensor]:
        # A random start repeats, and leaves the base's random numbers alone.
        with torch.device("cpu"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.site.position)
            return {name: value.float() for name, value in self.start().items()}

    def role(self, parameter: str) -> Role:
        return self.roles.get(parameter) or Role(parameter)

    def resized(self, parameter: str, shape: torch.Size) -> Tensor:
        """The parameter in the shape that a new site calls for, with the same effect."""
        raise ValueError(
            f"{parameter} of {type(self).__name__} does not fit its layer's new place, or the new vocabulary. "
            "Undo that change, or give the class a method resized."
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, value in self.initial_values().items():
            parameter = getattr(self, name)
            if hasattr(parameter, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value.contiguous(), parameter.device_mesh, parameter.placements)
            initialization.copy_(parameter, value)

    def checksum(self) -> int | None:
        """Changes with the parameters. None where they are sharded or offloaded."""
        values = [parameter.detach() for parameter in self.parameters()]
        if any(type(each) is not Tensor or each.is_meta or not each.numel() for each in values):
            return None
        return sum(int(each.float().flatten().view(torch.int32).sum()) for each in values)


class Connection(ConnectionModule):
    """A kind of connection: what stands in for `x + f(x)` around each sublayer `f`.

    The model computes the following, with one instance for each sublayer. Between layers, the state is one tensor
    `[B, S, K, C]`, for any K.

        state = kind.enter(embeddings, options)
        x, pending = connection.read(state)      # for each sublayer
        state = kind.write(pending, f(x))
        state = kind.settle(state)               # at the end of each layer
        hidden = kind.exit(state)

    A subclass needs those four methods and `start`. Only `read` may use the parameters, because sharding, offloading
    and adapters put them in place for that call alone.

    Attributes:
        Options: A subclass of `hf_mhc.Options`, with the kind's own options as fields with defaults.
        roles: For each parameter's name, how it trains. One that is left out trains at the base's rate.
        site: A `Site`: this instance's options, width and place.
    """

    Options: ClassVar[type[options.Options]] = options.Options

    @staticmethod
    def enter(hidden: Tensor, options: Any) -> Tensor:
        """The first state, from `[B, S, C]`."""
        raise NotImplementedError

    def read(self, state: Any) -> tuple[Tensor, Any]:
        """The sublayer's input `[B, S, C]`, in the state's dtype, and whatever `write` needs."""
        raise NotImplementedError

    @staticmethod
    def write(pending: Any, update: Tensor) -> Any:
        """The state after the sublayer, whose output is `update`."""
        raise NotImplementedError

    @staticmethod
    def exit(state: Tensor) -> Tensor:
        """The state as one `[B, S, C]` tensor: for the model's head, and for `hidden_states`."""
        raise NotImplementedError

    @classmethod
    def starts_exactly(cls, options: Any) -> bool:
        """Whether the model starts out computing what the plain one does. `check_connection` tests the claim."""
        return False

    @classmethod
    def boundaries(cls, options: Any) -> dict[str, type[ConnectionModule]]:
        """Modules with parameters that stand in for `enter`, `exit` or both, by those names. They return as `read`."""
        return {}

    @classmethod
    def unused(cls, options: Any) -> set[str]:
        """The options that have no effect beside the others. Raises a ValueError if they contradict each other."""
        return set()

    @classmethod
    def write_in_turn(cls, pending: Any, first: Tensor, second: Tensor) -> Any:
        """Write the two outputs of a parallel block. Override it to round as `x + first + second` does."""
        return cls.write(pending, first + second)

    @staticmethod
    def settle(state: Any) -> Tensor:
        """What `write` returned, as one tensor. Within a layer, a state may take any form that `read` knows."""
        return state

    @staticmethod
    def add(state: Tensor, change: Tensor) -> Tensor:
        """The state after the backbone has added `change`, `[B, S, C]`, between two layers."""
        return state + change.unsqueeze(-2)

    def measure(self, hidden: Tensor, pending: Any, select: Select, carried: Any) -> tuple[Figures, Any]:
        """Figures for `inspect`, from what `read` returned. The second result is `carried` to the next sublayer."""
        moves = [(getattr(self, name).cpu() - value).abs().max() for name, value in self.initial_values().items()]
        norm = select(hidden).float().norm(dim=1).mean()
        return {"movement": torch.stack([torch.tensor(0.0), *moves]).max(), "stream_norms": norm[None]}, None

    def forward(self, state: Any) -> tuple[Tensor, Any]:
        return self.read(state)


def is_connection_key(key: str) -> bool:
    """Whether a stored tensor belongs to a connection."""
    return f"{SUFFIX}." in key


def connection_modules(model: nn.Module) -> Iterator[tuple[str, ConnectionModule]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, ConnectionModule))


def roles_of(model: nn.Module) -> dict[nn.Parameter, Role]:
    """Every parameter of the model's connections, in the model's order."""
    modules = (module for _, module in connection_modules(model))
    return {parameter: module.role(name) for module in modules for name, parameter in module.named_parameters()}


def constant(value: float, *shape: int) -> Tensor:
    """It is expanded, and takes no memory."""
    return torch.tensor(value, dtype=torch.float32).expand(shape)
