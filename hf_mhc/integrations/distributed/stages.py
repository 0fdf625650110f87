"""A model that holds only some of its layers, as one stage of a pipeline. All of the streams cross each boundary."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc.connections import Connection
from hf_mhc.core.mhc_stack import StackOwner


def make_stage(decoder: StackOwner) -> None:
    """Make a stage of a decoder in which an `nn.Identity` has taken the place of each layer that another stage runs.

    A stage after the first takes the streams, `[B, S, K, C]`, as `inputs_embeds`. One before the last returns them.
    """
    [stack] = decoder.mhc_stacks
    layers: Any = decoder.get_submodule(stack.path)
    held = [index for index, layer in enumerate(layers) if not isinstance(layer, nn.Identity)]
    if not decoder.layers_of(stack):
        raise ValueError(
            f"With first_layer={stack.site.options.first_layer}, this stage of the pipeline has no layer with "
            "connections. Use fewer stages."
        )
    stack.has_entry = held[0] <= stack.site.options.first_layer
    stack.has_exit = held[-1] == len(layers) - 1
    stack.arranged = ()
    decoder.arrange(stack)
    if held[0] > 0:
        arrival = _Arrival()
        decoder.register_forward_pre_hook(arrival.receive, with_kwargs=True)
        layers[held[0] - 1].register_forward_hook(arrival.hand_on)


class _Arrival:
    """Hooks that carry the received streams past what the family does to its embeddings, such as scaling them."""

    streams: Tensor | None = None

    def receive(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Keep the streams, and give the decoder the first one as embeddings of the shape that it expects."""
        received = kwargs["inputs_embeds"]
        self.streams = received if received.ndim == 4 else None
        return args, kwargs | {"inputs_embeds": received[:, :, 0] if received.ndim == 4 else received}

    def hand_on(self, *_: Any) -> Tensor | None:
        """Return the kept streams as the output of the placeholder before this stage's first layer."""
        streams, self.streams = self.streams, None
        return streams


@torch.no_grad()
def arriving_streams(decoder: StackOwner) -> int:
    """Return the number of streams, K, that this stage receives.

    The state may grow with each connection, so those of the previous stages are run on the meta device.
    """
    [stack] = decoder.mhc_stacks
    kind = stack.kind
    meta = torch.device("meta")
    layer = next(iter(decoder.layers_of(stack).values()))
    site = next(module.site for module in layer.modules() if isinstance(module, Connection))
    state = kind.enter(torch.empty(1, 1, site.width, device=meta), site.options)
    for position in range(site.position):
        previous_site = site._replace(position=position, position_in_layer=position % site.total_in_layer)
        hidden, pending = kind(previous_site, meta)(state)
        state = kind.write(pending, hidden)
        if previous_site.position_in_layer == site.total_in_layer - 1:
            state = kind.settle(state)
    return (state if isinstance(state, Tensor) else kind.settle(state)).shape[-2]
