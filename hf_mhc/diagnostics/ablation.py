"""`ablate`: check what the user wants to turn off, and in which layers."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from hf_mhc import options
from hf_mhc.diagnostics.layers import Layer, find_layers, instrumentable
from hf_mhc.diagnostics.overrides import Ablation, Overrides


@contextlib.contextmanager
def ablate(
    model: nn.Module,
    *,
    mixing: bool = True,
    dynamic: bool = True,
    stream: int | None = None,
    connections: bool = True,
    layers: int | str | Iterable[int | str] | None = None,
) -> Iterator[None]:
    """Turn parts of a model's connections off until the block ends.

        with hf_mhc.ablate(model, mixing=False, layers=range(4)):
            loss = model(input_ids, labels=input_ids).loss

    No parameter changes, so a save inside the block stores the whole trained model. A parameter that is turned off gets
    no gradient. Nested blocks add up. A part that the model lacks, such as the mixing of unmixed streams, is off
    already. Inside the block, compiled code runs eagerly.

    Args:
        model: Any module with mHC, a model with hyper-connections of its own, or a PeftModel of either.
        mixing: False makes `H_res` the identity.
        dynamic: False computes the coefficients from the biases alone, so that they are the same for every token.
        stream: The index of a stream that no sublayer reads. The exit gets the mean of the other streams in its place.
        connections: False gives the plain model, without tables, learned boundaries or channel gains. With `layers`,
            each of those layers reads the mean of the streams, and adds its output to all of them.
        layers: The layers to change, or all by default. A number is a place in a list of layers, in every list that the
            model has. A name is that of a layer, or of a module that contains layers, in `model.named_modules()`.
            The entry of the streams counts as a part of the first layer, and their exit as a part of the last.
    """
    for name, value in {"mixing": mixing, "dynamic": dynamic, "connections": connections}.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r:.60}.")
    if stream is not None and not _is_whole_number(stream):
        raise ValueError(f"stream must be the index of one stream, not {stream!r:.60}. For several, nest the blocks.")
    ablation = Ablation(mixing, dynamic, connections, frozenset() if stream is None else frozenset([int(stream)]))
    if ablation == Ablation():
        raise ValueError("Nothing is turned off. Pass mixing=False, dynamic=False, stream=k or connections=False.")

    with instrumentable(model), contextlib.ExitStack() as undo:
        all_layers = find_layers(model)
        chosen = all_layers if layers is None else _choose(all_layers, layers)
        Overrides(model, all_layers, undo).apply(ablation, chosen)
        yield


def _choose(all_layers: list[Layer], wanted: Any) -> list[Layer]:
    """Return the layers that the argument `layers` selects, in the model's order."""
    is_several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    chosen = set()
    for item in wanted if is_several else [wanted]:
        chosen.update(_matching(all_layers, item))
    if not chosen:
        raise ValueError("layers is empty, so nothing would be turned off. Leave it out to choose every layer.")
    return [layer for layer in all_layers if layer in chosen]


def _matching(all_layers: list[Layer], item: Any) -> list[Layer]:
    if isinstance(item, str):
        matches = [layer for layer in all_layers if f"{layer.name}.".startswith(f"{item}.")]
        if not matches:
            raise options.unknown("layer with connections", item, [layer.name for layer in all_layers])
        return matches
    if not _is_whole_number(item):
        raise ValueError(f"layers takes the numbers or the names of layers, not {item!r:.60}.")
    matches = [layer for layer in all_layers if layer.index == item]
    if not matches:
        indices = sorted({layer.index for layer in all_layers if layer.index is not None})
        raise ValueError(f"No layer {item} has connections. Choose among the layers {indices}, or give names.")
    return matches


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
