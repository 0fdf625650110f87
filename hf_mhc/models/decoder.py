"""The module that runs the layers. It keeps them in step with the config, and shows their states as hidden states."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mhc import options
from hf_mhc._upstream.transformers import FamilyDecoder
from hf_mhc.config import MHCConfig
from hf_mhc.connections import registry
from hf_mhc.connections.base import connection_modules
from hf_mhc.models import token_ids, wiring
from hf_mhc.models.layer import Shown, Wiring, showing_states
from hf_mhc.models.layout import Layer


class MHCDecoder(FamilyDecoder):
    """Goes in front of the class of a family's module that holds the layers."""

    config: PreTrainedConfig
    mhc_config: MHCConfig
    mhc_layers_name: str
    mhc_followed: dict[str, Any]
    # In a pipeline, other processes hold the other layers.
    mhc_is_stage, mhc_ends_streams = False, True

    def own_forward(self, *args: Any, output_streams: bool = False, **kwargs: Any) -> Any:
        if self.mhc_followed != self.mhc_config.option_values:
            self.follow_config()
        last, return_dict = self._follow_layers(), kwargs.pop("return_dict", None)
        if output_streams:
            if "expansion_rate" not in last.kind.Options.model_fields:
                raise ValueError("This kind of connection has a single stream. Use output_hidden_states=True.")
            kwargs["output_hidden_states"] = True
        shown: Shown = {}
        is_traced = torch.is_grad_enabled() and not output_streams and not torch.compiler.is_compiling()
        forward = super().forward
        if is_traced and (kwargs.get("output_hidden_states") or self.config.output_hidden_states):
            forward = showing_states(shown)(forward)
        if last.needs_token_ids:
            forward = partial(token_ids.offering, self.mhc_layers[0], forward)
        outputs = forward(*args, return_dict=True, **kwargs)

        def show(state: Tensor | None) -> Tensor | None:
            if state is None or state.ndim < 4:
                return state
            return shown[id(state)][1] if shown and id(state) in shown else last.kind.exit(state)

        if outputs.hidden_states is not None and not output_streams:
            outputs.hidden_states = tuple(map(show, outputs.hidden_states))
        return outputs if (self.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()

    def add_between_layers(self, state: Tensor, change: Tensor) -> Tensor:
        return state + change if state.ndim == 3 else self.mhc_layers[0].mhc_wiring.kind.add(state, change)

    @property
    def mhc_layers(self) -> list[Layer]:
        return [layer for layer in getattr(self, self.mhc_layers_name) if hasattr(layer, "mhc_wiring")]

    @torch.compiler.disable
    def follow_config(self) -> None:
        """Pass on the options that may change on a live model."""
        self.mhc_followed = values = self.mhc_config.option_values
        for _, module in connection_modules(self):
            if module.follows_config:
                own = module.site.options
                changes = {name: values[name] for name in options.ADJUSTABLE & type(own).model_fields.keys()}
                module.move_to(module.site._replace(options=own.model_copy(update=changes)))
        if problem := self._contradiction():
            warnings.warn(problem, stacklevel=1)

    def make_storable(self, with_layers: bool) -> None:
        """Make the config, and any layers that are saved, describe what the model computes. Or refuse."""
        if self.mhc_is_stage:
            raise ValueError(
                "This is one stage of a pipeline, and holds only some layers. Gather the stages' state_dict() into a "
                "whole model, and save that."
            )
        if problem := self._contradiction():
            raise ValueError(problem)
        self.follow_config()
        if not with_layers:
            return
        self._follow_layers()
        layers, everything = self.mhc_layers, list(getattr(self, self.mhc_layers_name))
        self.mhc_config.first_layer = everything.index(layers[0])
        own = layers[0].mhc_wiring.options.model_copy(update={"first_layer": self.mhc_config.first_layer})
        for layer in layers:
            layer.mhc_wiring.options = own
        wiring.refit(layers, own, self.mhc_config)

    def _contradiction(self) -> str | None:
        built, values = (
            registry.in_effect(self.mhc_layers[0].mhc_wiring.options.model_dump()),
            self.mhc_config.mhc_options,
        )
        for name, value in built.items():
            if name not in options.ADJUSTABLE | options.RUN_TIME and values.get(name) != value:
                return (
                    f"The config now says {name}={values.get(name)!r}, but the connections were built with "
                    f"{name}={value!r}, and cannot follow. Set it back, or retrofit the plain model with it."
                )
        return None

    def _follow_layers(self) -> Wiring:
        """Mark the last layer that will run. Pruning removes layers, and early exit lowers their number."""
        last, after_plain = None, False
        for layer in list(getattr(self, self.mhc_layers_name))[: self.config.num_hidden_layers][::-1]:
            own = getattr(layer, "mhc_wiring", None)
            if own is None:
                after_plain = last is not None and (after_plain or any(True for _ in layer.children()))
                continue
            if after_plain:
                raise ValueError("A plain layer lies among layers with connections. Retrofit after arranging them.")
            if own is last:
                raise ValueError("The last layer also runs earlier, where the streams must go on. Use a copy of it.")
            if own.is_last != (last is None and self.mhc_ends_streams):
                own.is_last = not own.is_last
            last = last or own
        return last or self.mhc_layers[0].mhc_wiring


def decoder_of(model: nn.Module) -> MHCDecoder:
    """Of an mHC model, however it is wrapped."""
    return next(module for module in model.modules() if isinstance(module, MHCDecoder))


def set_temperature(model: PreTrainedModel, temperature: float) -> None:
    model.config.mixing_temperature = temperature
    decoder_of(model).follow_config()
