"""A model that holds only some of its layers, as one stage of a pipeline. All of the streams cross each boundary."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_mhc.connections import Connection
from hf_mhc.models.decoder import MHCDecoder


def make_stage(decoder: MHCDecoder) -> None:
    """Once an engine has put an `nn.Identity` in the place of each layer that another stage runs.

    A stage after the first takes the streams, `[B, S, K, C]`, as `inputs_embeds`. One before the last returns them.
    """
    layers = list(getattr(decoder, decoder.mhc_layers_name))
    held = [index for index, layer in enumerate(layers) if not isinstance(layer, nn.Identity)]
    if not decoder.mhc_layers:
        raise ValueError(
            f"With first_layer={decoder.mhc_config.first_layer}, this stage of the pipeline has no layer with "
            "connections. Use fewer stages."
        )
    decoder.mhc_is_stage, decoder.mhc_ends_streams = True, held[-1] == len(layers) - 1
    if held[0]:
        arrival = _Arrival()
        decoder.register_forward_pre_hook(arrival.receive, with_kwargs=True)
        layers[held[0] - 1].register_forward_hook(arrival.hand_on)


class _Arrival:
    """Takes the streams past what the family does to embeddings, such as scaling them."""

    streams: Tensor | None = None

    def receive(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        received = kwargs["inputs_embeds"]
        self.streams = received if received.ndim == 4 else None
        return args, kwargs | {"inputs_embeds": received[:, :, 0] if received.ndim == 4 else received}

    def hand_on(self, *_: Any) -> Tensor | None:
        streams, self.streams = self.streams, None
        return streams


@torch.no_grad()
def arriving_streams(decoder: MHCDecoder) -> int:
    """K, for the state that this stage gets. A kind's state may grow, so the earlier connections run, on no data."""
    layer = decoder.mhc_layers[0]
    kind, meta = layer.mhc_wiring.kind, torch.device("meta")
    site = next(module.site for module in layer.modules() if isinstance(module, Connection))
    state = kind.enter(torch.empty(1, 1, site.width, device=meta), site.options)
    for position in range(site.position):
        earlier = site._replace(position=position, position_in_layer=position % site.total_in_layer)
        hidden, pending = kind(earlier, meta)(state)
        state = kind.write(pending, hidden)
        if earlier.position_in_layer == site.total_in_layer - 1:
            state = kind.settle(state)
    return (state if isinstance(state, Tensor) else kind.settle(state)).shape[-2]
