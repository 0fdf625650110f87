"""Make up an input for a Transformers model, from its config and the signature of its `forward`."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mhc.core.mhc_stack import execution_device
from hf_mhc.models.trial import evaluating

_TEXTS = ("input_ids", "decoder_input_ids", "qformer_input_ids")
_TOKENS, _FRAMES, _SAMPLES, _SIDE, _PATCHES = 7, 96, 4000, 224, 5


def example_inputs_for(model: PreTrainedModel, is_text_alone: bool) -> dict[str, Any]:
    """Return the first of the usual inputs on which `model` runs. With `is_text_alone`, text comes first."""
    takes, device = inspect.signature(model.forward).parameters, execution_device(model)
    failures: list[Exception] = []
    for shapes in _usual_shapes(model.config, set(takes), is_text_alone):
        generator, inputs = torch.Generator().manual_seed(0), dict[str, Any]()
        for name, shape in shapes.items():
            if name.endswith("input_ids"):
                inputs[name] = torch.randint(3, 8, shape, generator=generator, device="cpu").to(device)
            else:
                inputs[name] = torch.randn(shape, generator=generator, device="cpu").to(device, model.dtype)
        if "input_ids" in inputs and "attention_mask" in takes:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if "pixel_values" in inputs and {"spatial_shapes", "pixel_attention_mask"} <= takes.keys():
            inputs["spatial_shapes"] = torch.tensor([[1, _PATCHES]], device=device)
            inputs["pixel_attention_mask"] = torch.ones(1, _PATCHES, dtype=torch.long, device=device)
        try:
            with evaluating(model):
                model(**inputs)
        except Exception as error:
            failures.append(error)
        else:
            return inputs
    failure = failures[0] if failures else TypeError("its forward takes no token ids, pixels or sound")
    raise ValueError(
        f"A trial pass must find the layers of this {model.config.model_type!r} model, and it does not run on the "
        f"usual inputs ({type(failure).__name__}: {failure}). Load the plain model, and call "
        "hf_mhc.retrofit(model, example_inputs=...) with the arguments of one call."
    ) from failure


def _usual_shapes(config: PreTrainedConfig, takes: set[str], is_text_alone: bool) -> Iterator[dict[str, Any]]:
    """Yield shapes by the name of their argument: for all that the model takes, and for text alone."""
    text: dict[str, Any] = {name: (1, _TOKENS) for name in _TEXTS if name in takes}
    others = {name: shapes for name, shapes in _other_shapes(config).items() if name in takes}
    alone = [text] if "input_ids" in text else []
    together = [text | dict(zip(others, each, strict=True)) for each in itertools.product(*others.values()) if each]
    yield from alone + together if is_text_alone else together + alone


def _other_shapes(config: PreTrainedConfig) -> dict[str, list[tuple[int, ...]]]:
    """Return the shapes that images, videos and sound usually have."""
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config", "encoder")]

    def setting(*names: str, default: Any = None) -> Any:
        found = (getattr(part, name, None) for part in (*parts, config) if part is not None for name in names)
        return next((value for value in found if value), default)

    size, channels = setting("image_size", "crop_size", default=_SIDE), setting("num_channels", default=3)
    image = (channels, size, size) if isinstance(size, int) else (channels, *size[-2:])
    video = (setting("num_frames", "frames_per_clip", default=2), *image)
    bins = setting("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    # SigLIP 2 takes an image that is already cut into patches.
    patch = setting("patch_size")
    patches = [(1, _PATCHES, channels * patch**2)] if isinstance(patch, int) else []
    return {
        "pixel_values": [(1, *image), (1, *video), *patches],
        "pixel_values_videos": [(1, *video)],
        # Whisper takes a fixed number of frames, which its convolutions halve.
        "input_features": [(1, bins, 2 * setting("max_source_positions", default=_FRAMES)), (1, _FRAMES, bins)],
        "input_values": [(1, _SAMPLES), (1, setting("max_length", default=_FRAMES), bins), (1, 1, _SAMPLES)],
    }
