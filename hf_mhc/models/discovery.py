"""Decide which layers of a model get connections: by its type if that is known, and otherwise by a trial pass.

A stack is a run of consecutive layers in one list, through which the streams pass from their entry to their exit.
"""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from hf_mhc import options
from hf_mhc._upstream import tracing
from hf_mhc.config import ValidatedConfig
from hf_mhc.connections import ConnectionModule, registry
from hf_mhc.core.mhc_families import backbone_of, decoder_stack
from hf_mhc.core.mhc_stack import StackSpec, execution_device
from hf_mhc.models import families, trial
from hf_mhc.models.example_inputs import example_inputs_for

Names = str | Sequence[str] | None
Inputs = tuple[Any, ...] | Mapping[str, Any]


def module_stacks(model: nn.Module, chosen: Any, layers: Names, example_inputs: Inputs) -> list[StackSpec]:
    """Return the stacks of a module that is not a Transformers model, for connections with the options `chosen`."""
    if _needs_token_ids(chosen):
        raise _no_token_ids_error(chosen, type(model).__name__)
    run = _bind_inputs(model, example_inputs)
    specs = trial.find_stacks(model, run, _scopes(model, layers), chosen.first_layer)
    return _skip_early_layers(specs, chosen.first_layer)


def stored_stacks(
    model: PreTrainedModel, config: ValidatedConfig, layers: Names = None, example_inputs: Inputs | None = None
) -> list[dict[str, Any]] | None:
    """Return the value of `stacks` for a Transformers model's config.

    It is None for the stack of a known language model, which the core derives from the model type.
    """
    backbone = backbone_of(model)
    chosen = registry.typed(config.mhc_options)
    known_stack = decoder_stack(backbone, chosen.first_layer) if families.is_known(model.config) else None
    if known_stack is not None and layers is None and not _has_users_layers(backbone.get_submodule(known_stack.layers)):
        _refuse_layer_drop(backbone, [known_stack])
        return None

    if layers is not None:
        scopes = _names_in_backbone(model, _scopes(model, layers))
    elif type(model.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not model.config.is_encoder_decoder:
        scopes = [_language_model_name(backbone)]
    else:
        scopes = [""]
    # A model without weights runs on fake tensors. On meta tensors, the checks in Transformers that read values would
    # fail.
    with tracing.without_memory() if execution_device(backbone).type == "meta" else contextlib.nullcontext():
        if example_inputs is not None:
            run = _bind_inputs(model, example_inputs)
        else:
            run = _bind_example_inputs(backbone, scopes, is_text_alone=layers is None and scopes != [""])
        specs = trial.find_stacks(backbone, run, scopes, chosen.first_layer)
    specs = _skip_early_layers(specs, chosen.first_layer)
    _refuse_layer_drop(backbone, specs)
    if known_stack is not None and [_outline(spec) for spec in specs] == [_outline(known_stack)]:
        return None
    if _needs_token_ids(chosen) and (len(specs) > 1 or backbone.main_input_name != "input_ids"):
        raise _no_token_ids_error(chosen, type(model).__name__)
    return [spec.to_dict() for spec in specs]


def _bind_inputs(model: nn.Module, inputs: Any) -> trial.Run:
    """Return a function that calls `model` on copies of the inputs, since a model may change its inputs in place."""
    if isinstance(inputs, Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | Mapping):
        raise ValueError(
            f"example_inputs takes a tuple of arguments or a dictionary of keywords, not a {type(inputs).__name__}. "
            "For one list as the only argument, pass (that_list,)."
        )
    args, kwargs = (inputs, {}) if isinstance(inputs, tuple) else ((), inputs)

    def copied(value: Any) -> Any:
        return value.detach().clone() if isinstance(value, Tensor) else value

    return lambda: model(*map(copied, args), **{name: copied(value) for name, value in kwargs.items()})


def _bind_example_inputs(backbone: PreTrainedModel, scopes: list[str], is_text_alone: bool) -> trial.Run:
    """Return a function that calls the backbone on made-up inputs, and then each vision or audio tower in `scopes`."""
    calls = [_bind_inputs(backbone, example_inputs_for(backbone, is_text_alone))]
    # An image needs placeholder tokens, which the made-up text lacks. So the backbone may run without its towers.
    for name, tower in backbone.named_children():
        is_tower = isinstance(tower, PreTrainedModel) and tower.main_input_name != "input_ids"
        if is_tower and any(scope.partition(".")[0] == name for scope in scopes):
            calls.append(_bind_inputs(tower, example_inputs_for(tower, is_text_alone=False)))
    return lambda: [call() for call in calls]


def _scopes(model: nn.Module, layers: Names) -> list[str]:
    """Return the names of the modules in which to look for stacks, from the user's `layers`. "" is the whole model."""
    if layers is None:
        return [""]
    names = [layers] if isinstance(layers, str) else list(layers)
    known = dict(model.named_modules())
    if not names:
        raise ValueError("layers= is empty. Name a list of blocks, or leave it out for all of them.")
    for name in names:
        if name not in known:
            lists = [each for each, module in known.items() if isinstance(module, trial.CONTAINERS)]
            raise options.unknown("module in layers=", name, lists[:12] or known)
    return names


def _names_in_backbone(model: PreTrainedModel, names: list[str]) -> list[str]:
    """Return the module names relative to the backbone, so that a config that stores them fits any head."""
    backbone = backbone_of(model)
    backbone_names = {module: name for name, module in backbone.named_modules()} | {model: ""}
    for name in names:
        if model.get_submodule(name) not in backbone_names:
            raise ValueError(f"{name!r} belongs to the model's head. Name layers of its {type(backbone).__name__}.")
    return [backbone_names[model.get_submodule(name)] for name in names]


def _language_model_name(backbone: PreTrainedModel) -> str:
    decoder = backbone.get_decoder()
    return next((name for name, module in backbone.named_modules() if module is decoder), "")


def _has_users_layers(layers: nn.Module) -> bool:
    """Tell whether any layer has a `forward` from outside Transformers. Layers without weights are not examined."""
    if any(parameter.is_meta for parameter in layers.parameters()):
        return False
    module_names = (inspect.unwrap(type(layer).forward).__module__ for layer in layers.children())
    return not all(name.startswith("transformers.models.") for name in module_names)


def _outline(spec: StackSpec) -> tuple[Any, ...]:
    """Return what two descriptions of the same stack must agree on, whatever they call its sublayers."""
    return spec.layers, spec.start, [list(map(len, layer)) for layer in spec.sublayers]


def _skip_early_layers(specs: list[StackSpec], first_layer: int) -> list[StackSpec]:
    """Return the stacks without the layers that come before `first_layer` in their list."""
    kept = []
    for spec in specs:
        skipped = max(0, first_layer - spec.start)
        if skipped < len(spec.sublayers):
            kept.append(spec._replace(start=spec.start + skipped, sublayers=spec.sublayers[skipped:]))
    if not kept:
        layer_count = max(spec.start + len(spec.sublayers) for spec in specs)
        raise ValueError(
            f"first_layer={first_layer} leaves no layer with connections. "
            f"This model has {layer_count} layers, so use 0 to {layer_count - 1}."
        )
    return kept


def _refuse_layer_drop(backbone: nn.Module, specs: list[StackSpec]) -> None:
    """Raise a ValueError if the model uses LayerDrop, which could skip the layer that collapses the streams."""
    for spec in specs:
        holder = backbone.get_submodule(spec.layers.rpartition(".")[0])
        rate = getattr(holder, "layerdrop", None) or getattr(getattr(holder, "config", None), "layerdrop", None)
        if rate:
            raise ValueError(
                f"In training, this model skips layers of {spec.layers!r} at random (LayerDrop, at {rate}), but the "
                "last layer must always run, since it collapses the streams. Load the model with layerdrop=0, or with "
                "encoder_layerdrop=0 and decoder_layerdrop=0."
            )


def _needs_token_ids(chosen: Any) -> bool:
    """Tell whether, with these options, the streams' entry looks up token ids, as `boundary="tables"` does."""
    return registry.CONNECTIONS[chosen.connection].boundaries(chosen).get("enter", ConnectionModule).needs_token_ids


def _no_token_ids_error(chosen: Any, name: str) -> ValueError:
    cause = "boundary='tables'" if getattr(chosen, "boundary", None) == "tables" else repr(chosen.connection)
    return ValueError(
        f"{cause} looks up each token's id, so it is for a Transformers language model with one stack of layers, and "
        f"not for a {name}. Use boundary='mean' or 'learned'."
    )
