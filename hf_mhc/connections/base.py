"""The interface of a kind of connection, with the methods that validation and the diagnostics add to the core's."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hf_mhc import options
from hf_mhc.core.mhc_connection import BaseConnection, Role, connection_modules

Figures = dict[str, Tensor]
# A function that turns `[B, S, ...]` into `[tokens, ...]`, and leaves the padding out.
Select = Callable[[Tensor], Tensor]


class Mappings(NamedTuple):
    """One connection's coefficients for each token. It turns the streams X into `H_res @ X + outer(post, F(pre @ X))`.

    Attributes:
        pre: The read gates, `[..., n]`: how much of each stream the sublayer F reads.
        post: The write gates, `[..., n]`: how much of the sublayer's output each stream gets.
        H_res: The mixing matrix, `[..., n, n]`. Entry `[i, j]` is the weight of old stream j in new stream i.
    """

    pre: Tensor
    post: Tensor
    H_res: Tensor


class Connection(BaseConnection):
    """A kind of connection: what stands in for `x + f(x)` around each sublayer `f`.

    The model computes the following, with one instance for each sublayer. Between layers, the state is one tensor
    `[B, S, K, C]`, for any K.

        state = kind.enter(embeddings, options)
        x, pending = connection.read(state)      # for each sublayer
        state = kind.write(pending, f(x))
        state = kind.settle(state)               # at the end of each layer
        hidden = kind.exit(state)

    A subclass needs `enter`, `read`, `write`, `exit` and `start`. Only `read` may use the parameters, because sharding,
    offloading and adapters put them in place for that call alone.

    Attributes:
        Options: A subclass of `hf_mhc.Options`, with the kind's own options as fields with defaults.
        roles: For each parameter's name, how it trains. One that is left out trains at the base's rate.
        site: A `Site`: this instance's options, width and place.
    """

    Options: ClassVar[type[options.Options]] = options.Options

    @classmethod
    def starts_exactly(cls, options: Any) -> bool:
        """Tell whether the model computes what the plain one does at initialisation. `check_connection` tests this."""
        return False

    @classmethod
    def unused(cls, options: Any) -> set[str]:
        """Return the options that have no effect beside the others. Raise a ValueError if some contradict."""
        return set()

    def mappings(self, hidden: Tensor, pending: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's `pre`, `post` and `H_res` for `record_mappings`, given the two results of `read`."""
        raise NotImplementedError

    def measure(self, hidden: Tensor, pending: Any, select: Select, carried: Any) -> tuple[Figures, Any]:
        """Return the figures that `inspect` shows for this sublayer, and a value for the next sublayer's call.

        Args:
            hidden: The first result of `read`.
            pending: The second result of `read`.
            select: Turns a tensor `[B, S, ...]` into `[tokens, ...]`, and leaves the padding out.
            carried: The value that the previous sublayer's call returned, or None in the first sublayer.
        """
        moves = [(getattr(self, name).cpu() - value).abs().max() for name, value in self.initial_values().items()]
        norm = select(hidden).float().norm(dim=1).mean()
        return {"movement": torch.stack([torch.tensor(0.0), *moves]).max(), "stream_norms": norm[None]}, None


def roles_of(model: nn.Module) -> dict[nn.Parameter, Role]:
    """Return the role of every parameter of the model's connections, in the model's order."""
    modules = (module for _, module in connection_modules(model))
    return {parameter: module.role(name) for module in modules for name, parameter in module.named_parameters()}
