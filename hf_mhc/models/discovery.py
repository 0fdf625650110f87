"""Decide which layers of a model get connections: by its type if that is known, and otherwise by a trial pass."""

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
    """Return the stacks of a module that is no Transformers model, for connections with the options `chosen`."""
    if _needs_token_ids(chosen):
        raise _no_token_ids(chosen, type(model).__name__)
    run = _caller(model, example_inputs)
    return _from_layer(trial.find_stacks(model, run, _scopes(model, layers), chosen.first_layer), chosen.first_layer)


def stored_stacks(
    model: PreTrainedModel, config: ValidatedConfig, layers: Names = None, example_inputs: Inputs | None = None
) -> list[dict[str, Any]] | None:
    """Return the `stacks` of a Transformers model's config. None stands for the usual layers of a language model."""
    backbone, chosen = backbone_of(model), registry.typed(config.mhc_options)
    usual = decoder_stack(backbone, chosen.first_layer) if families.is_known(model.config) else None
    if usual is not None and layers is None and not _has_users_layers(backbone.get_submodule(usual.layers)):
        _refuse_layer_drop(backbone, [usual])
        return None

    if layers is not None:
        scopes = _within_backbone(model, _scopes(model, layers))
    elif type(model.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not model.config.is_encoder_decoder:
        scopes = [_language_model(backbone)]
    else:
        scopes = [""]
    # On fake tensors, unlike on the meta device, Transformers skips its checks of values.
    with tracing.without_memory() if execution_device(backbone).type == "meta" else contextlib.nullcontext():
        if example_inputs is not None:
            run = _caller(model, example_inputs)
        else:
            run = _usual_caller(backbone, scopes, is_text_alone=layers is None and scopes != [""])
        specs = _from_layer(trial.find_stacks(backbone, run, scopes, chosen.first_layer), chosen.first_layer)
    _refuse_layer_drop(backbone, specs)
    if usual is not None and [_outline(spec) for spec in specs] == [_outline(usual)]:
        return None
    if _needs_token_ids(chosen) and (len(specs) > 1 or backbone.main_input_name != "input_ids"):
        raise _no_token_ids(chosen, type(model).__name__)
    return [spec.to_dict() for spec in specs]


def _caller(model: nn.Module, inputs: Any) -> trial.Run:
    """Return a function that calls `model`, on copies of the inputs, which it may change in place."""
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


def _usual_caller(backbone: PreTrainedModel, scopes: list[str], is_text_alone: bool) -> trial.Run:
    """Return a function that calls the backbone on made-up inputs, and also each tower that `scopes` lead into."""
    calls = [_caller(backbone, example_inputs_for(backbone, is_text_alone))]
    # An image only fits a text that has its placeholders, so such a backbone has run without one.
    for name, tower in backbone.named_children():
        is_tower = isinstance(tower, PreTrainedModel) and tower.main_input_name != "input_ids"
        if is_tower and any(scope.partition(".")[0] == name for scope in scopes):
            calls.append(_caller(tower, example_inputs_for(tower, is_text_alone=False)))
    return lambda: [call() for call in calls]


def _scopes(model: nn.Module, layers: Names) -> list[str]:
    """Return the names of the modules in which to look for stacks."""
    if layers is None:
        return [""]
    names, known = [layers] if isinstance(layers, str) else list(layers), dict(model.named_modules())
    if not names:
        raise ValueError("layers= is empty. Name a list of blocks, or leave it out for all of them.")
    for name in names:
        if name not in known:
            lists = [each for each, module in known.items() if isinstance(module, trial.CONTAINERS)]
            raise options.unknown("module in layers=", name, lists[:12] or known)
    return names


def _within_backbone(model: PreTrainedModel, names: list[str]) -> list[str]:
    """Return the names as the backbone has them, so that they hold under any head."""
    backbone = backbone_of(model)
    inner = {module: name for name, module in backbone.named_modules()} | {model: ""}
    for name in names:
        if model.get_submodule(name) not in inner:
            raise ValueError(f"{name!r} belongs to the model's head. Name layers of its {type(backbone).__name__}.")
    return [inner[model.get_submodule(name)] for name in names]


def _language_model(backbone: PreTrainedModel) -> str:
    decoder = backbone.get_decoder()
    return next((name for name, module in backbone.named_modules() if module is decoder), "")


def _has_users_layers(layers: nn.Module) -> bool:
    """Tell whether a layer has a `forward` of the user's, and weights with which a trial pass can run it."""
    if any(parameter.is_meta for parameter in layers.parameters()):
        return False
    homes = (inspect.unwrap(type(layer).forward).__module__ for layer in layers.children())
    return not all(home.startswith("transformers.models.") for home in homes)


def _outline(spec: StackSpec) -> tuple[Any, ...]:
    return spec.layers, spec.start, [list(map(len, layer)) for layer in spec.sublayers]


def _from_layer(specs: list[StackSpec], first_layer: int) -> list[StackSpec]:
    """Leave out the layers that come before `first_layer` in their list."""
    kept = []
    for spec in specs:
        skipped = max(0, first_layer - spec.start)
        if skipped < len(spec.sublayers):
            kept.append(spec._replace(start=spec.start + skipped, sublayers=spec.sublayers[skipped:]))
    if not kept:
        most = max(spec.start + len(spec.sublayers) for spec in specs)
        raise ValueError(
            f"first_layer={first_layer} leaves no layer with connections. "
            f"This model has {most}, so use 0 to {most - 1}."
        )
    return kept


def _refuse_layer_drop(backbone: nn.Module, specs: list[StackSpec]) -> None:
    for spec in specs:
        holder = backbone.get_submodule(spec.layers.rpartition(".")[0])
        rate = getattr(holder, "layerdrop", None) or getattr(getattr(holder, "config", None), "layerdrop", None)
        if rate:
            raise ValueError(
                f"In training, this model skips layers of {spec.layers!r} at random (LayerDrop, at {rate}), and the "
                "streams must end at the last one. Load it with layerdrop=0, or with encoder_layerdrop=0 and "
                "decoder_layerdrop=0."
            )


def _needs_token_ids(chosen: Any) -> bool:
    return registry.CONNECTIONS[chosen.connection].boundaries(chosen).get("enter", ConnectionModule).needs_token_ids


def _no_token_ids(chosen: Any, name: str) -> ValueError:
    cause = "boundary='tables'" if getattr(chosen, "boundary", None) == "tables" else repr(chosen.connection)
    return ValueError(
        f"{cause} looks up each token's id, so it is for a Transformers language model with one stack of layers, and "
        f"not for a {name}. Use boundary='mean' or 'learned'."
    )
