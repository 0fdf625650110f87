"""Make up an input for a Transformers model, from its config and the signature of its `forward`."""

import inspect
import itertools
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mhc.core.mhc_stack import execution_device
from hf_mhc.models.trial import evaluating

_TEXT_ARGUMENTS = ("input_ids", "decoder_input_ids", "qformer_input_ids")
# The sizes of the inputs, where the config does not prescribe them.
_TOKENS = 7
_FRAMES = 96  # of a spectrogram
_SAMPLES = 4000  # of a waveform
_IMAGE_SIZE = 224
_PATCHES = 5


def example_inputs_for(model: PreTrainedModel, is_text_alone: bool) -> dict[str, Any]:
    """Return random keyword arguments on which `model` runs, by trying the usual shapes of text, images and sound.

    With `is_text_alone`, text without other inputs is tried first. Otherwise, it is tried last.
    """
    parameters = inspect.signature(model.forward).parameters
    device = execution_device(model)
    failures: list[Exception] = []
    for shapes in _candidate_shapes(model.config, set(parameters), is_text_alone):
        generator = torch.Generator().manual_seed(0)
        inputs: dict[str, Any] = {}
        for name, shape in shapes.items():
            if name.endswith("input_ids"):
                inputs[name] = torch.randint(3, 8, shape, generator=generator, device="cpu").to(device)
            else:
                inputs[name] = torch.randn(shape, generator=generator, device="cpu").to(device, model.dtype)
        if "input_ids" in inputs and "attention_mask" in parameters:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if "pixel_values" in inputs and {"spatial_shapes", "pixel_attention_mask"} <= parameters.keys():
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
        f"To find the layers of this {model.config.model_type!r} model, hf-mhc must run it, but it does not run on the "
        f"usual inputs ({type(failure).__name__}: {failure}). Load the plain model, and call "
        "hf_mhc.retrofit(model, example_inputs=...) with the arguments of one call."
    ) from failure


def _candidate_shapes(config: PreTrainedConfig, parameters: set[str], is_text_alone: bool) -> list[dict[str, Any]]:
    """Return the inputs to try, in order. Each maps the names of some of the model's `parameters` to shapes."""
    text: dict[str, Any] = {name: (1, _TOKENS) for name in _TEXT_ARGUMENTS if name in parameters}
    media = {name: shapes for name, shapes in _media_shapes(config).items() if name in parameters}
    text_alone = [text] if "input_ids" in text else []
    with_media = [text | dict(zip(media, each, strict=True)) for each in itertools.product(*media.values()) if each]
    return text_alone + with_media if is_text_alone else with_media + text_alone


def _media_shapes(config: PreTrainedConfig) -> dict[str, list[tuple[int, ...]]]:
    """Return, for each argument that takes images, video or sound, the shapes that models commonly expect."""
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config", "encoder")]

    def setting(*names: str, default: Any = None) -> Any:
        """Return the first of these settings that a sub-config or the config itself has."""
        found = (getattr(part, name, None) for part in (*parts, config) if part is not None for name in names)
        return next((value for value in found if value), default)

    size = setting("image_size", "crop_size", default=_IMAGE_SIZE)
    channels = setting("num_channels", default=3)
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
