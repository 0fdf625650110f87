"""Find the layers of a model that have connections, whatever wraps the model, its layers or their connections."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_mhc import native
from hf_mhc._upstream.torch import children
from hf_mhc.connections import Connection
from hf_mhc.core.mhc_connection import SUFFIX, connection_modules
from hf_mhc.core.mhc_layer import ENTRY, EXIT, MHCLayer, Stack
from hf_mhc.core.mhc_stack import stack_owners

# The names under which a layer holds its connections end in one of these.
ENDINGS = (SUFFIX, "_hyper_connection")


@dataclass(eq=False)
class Layer:
    """A module that holds connections: a layer of a stack, a fused native layer, or an `hf_mhc.nn.HyperConnection`.

    Attributes:
        name: Its name in the model's `named_modules()`.
        module: The module itself.
        connections: Its sublayers' connections, by their names in the model. Each comes as a list, because PEFT keeps a
            copy for each adapter beside the original. One of them runs in each pass.
    """

    name: str
    module: Any
    connections: dict[str, list[Any]]

    @property
    def stack(self) -> Stack | None:
        """Return the stack that the layer belongs to. A building block or a native layer has none."""
        return self.module.mhc_wiring.stack if isinstance(self.module, MHCLayer) else None

    @property
    def index(self) -> int | None:
        """Return the layer's place in its list, which is the last number in its name."""
        numbers = [int(part) for part in self.name.split(".") if part.isdecimal()]
        return numbers[-1] if numbers else None

    @property
    def all_connections(self) -> list[Any]:
        """Return every copy of every sublayer's connection."""
        return [connection for copies in self.connections.values() for connection in copies]


def find_layers(model: Any) -> list[Layer]:
    """Return the model's layers with connections, in the order of `named_modules()`. Raise a ValueError for none."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"Expected a loaded model, not {model!r:.60}. Load it with MHCForCausalLM.from_pretrained.")
    layers = []
    for layer_name, module in model.named_modules():
        connections = {}
        for attribute, child in module.named_children():
            if attribute.endswith(ENDINGS) and attribute not in (ENTRY, EXIT):
                copies = [each for each in child.modules() if isinstance(each, Connection | native.NativeConnection)]
                if copies:
                    connections[f"{layer_name}.{attribute}".lstrip(".")] = copies
        if connections:
            layers.append(Layer(layer_name, module, connections))
    if not layers:
        raise ValueError("This model has no mHC. Load it with MHCForCausalLM.from_pretrained, or retrofit it.")
    return layers


def find_owners(model: nn.Module) -> list[Any]:
    """Return the modules that run the layers. Their calls bring the attention mask, the token ids and the cache."""
    return stack_owners(model) or [module for module in model.modules() if _runs_native_layers(module)]


def has_mappings(connection: Any) -> bool:
    """Tell whether a connection gives its `pre`, `post` and `H_res`, which a user's own kind need not."""
    return type(connection).mappings is not Connection.mappings


@contextlib.contextmanager
def instrumentable(model: Any) -> Iterator[None]:
    """Make sure that hooks and overrides which are put on the model's connections take effect, until the block ends.

    A native model is fused, so that its connections have the interface of ours. Compiled code runs eagerly, because it
    would ignore what has changed since its compilation.
    """
    with contextlib.ExitStack() as undo:
        if _is_native(model):
            undo.enter_context(native.temporarily_fused(model))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _is_native(model: Any) -> bool:
    if not isinstance(model, nn.Module) or any(connection_modules(model)):
        return False
    configs = (vars(module).get("config") for module in model.modules())
    return any(native.is_native(getattr(config, "model_type", "")) for config in configs)


def _runs_native_layers(module: nn.Module) -> bool:
    return any(isinstance(layer, native.FusedLayer) for layer in children(module).get("layers") or ())
