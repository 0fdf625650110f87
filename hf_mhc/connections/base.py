"""The interface of a kind of connection: what the core calls, and what the package asks beyond that."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_mhc import options
from hf_mhc.core.mhc_connection import BaseConnection, Role, connection_modules

Figures = dict[str, Tensor]
# From `[B, S, ...]` to `[tokens, ...]`, without padding.
Select = Callable[[Tensor], Tensor]


class Connection(BaseConnection):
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

    @classmethod
    def starts_exactly(cls, options: Any) -> bool:
        """Tell whether the model starts out computing what the plain one does. `check_connection` tests the claim."""
        return False

    @classmethod
    def unused(cls, options: Any) -> set[str]:
        """Return the options that have no effect beside the others. Raise a ValueError if some contradict."""
        return set()

    def measure(self, hidden: Tensor, pending: Any, select: Select, carried: Any) -> tuple[Figures, Any]:
        """Return figures for `inspect`, from what `read` returned, and what is `carried` to the next sublayer."""
        moves = [(getattr(self, name).cpu() - value).abs().max() for name, value in self.initial_values().items()]
        norm = select(hidden).float().norm(dim=1).mean()
        return {"movement": torch.stack([torch.tensor(0.0), *moves]).max(), "stream_norms": norm[None]}, None


def roles_of(model: nn.Module) -> dict[nn.Parameter, Role]:
    """Return the role of every parameter of the model's connections, in the model's order."""
    modules = (module for _, module in connection_modules(model))
    return {parameter: module.role(name) for module in modules for name, parameter in module.named_parameters()}
