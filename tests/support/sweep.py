"""Retrofit every base model type of the installed Transformers, at a tiny size.

`python -m tests.support.sweep` writes the table from which the manual's list is made.
"""

import contextlib
import copy
import csv
import re
import sys
import tempfile
import warnings

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import hf_mhc
from hf_mhc.models.example_inputs import example_inputs_for
from hf_mhc.models.families import FAMILIES
from tests.support import families, models, processes, wrappers

TABLE = processes.ROOT / "docs/figures/model-types.csv"
TYPES = sorted(MODEL_MAPPING_NAMES)
VERSION = "5.27.1"  # The version of Transformers with which the table was made.
MOST_PARAMETERS = 130_000_000

DEPTHS = dict.fromkeys(
    [
        "num_hidden_layers",
        "num_layers",
        "num_decoder_layers",
        "encoder_layers",
        "decoder_layers",
        "depth",
        "n_layer",
        "n_layers",
    ],
    2,
)
NO_SKIPPING = dict.fromkeys(("layerdrop", "encoder_layerdrop", "decoder_layerdrop"), 0.0)
WIDTHS = families.SIZES | {
    "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "embed_dim": 32, "mlp_dim": 48, "projection_dim": 32,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "decoder_start_token_id": 1, "sep_token_id": 1, "cls_token_id": 1, "mask_token_id": 2, "max_source_positions": 16,
}  # fmt: skip
IMAGES = {"image_size": 32, "crop_size": 32, "patch_size": 8, "frames_per_clip": 4}
# Maps a phrase in the error message of a refusal to the outcome that the table shows.
REASONS = {
    "native hyper-connections": "has hyper-connections of its own",
    "does not run on the usual inputs": "needs example_inputs",
    "loses its residual": "post-norm, or changes its residual otherwise",
    "older residual": "adds to an older residual",
    "channels first": "channels first",
    "never adds to its input": "no block computes x + f(x)",
    "runs no list of residual blocks": "no block computes x + f(x)",
    "does not run on the example, as others": "skips some layers",
    "at several places": "repeats one layer",
    "between its layers": "uses the state between its layers",
    "Between blocks": "uses the state between its layers",
}


def shrunk(kind, sizes, defaults=None):
    """Return a config of the class `kind`, with `sizes` in place of those defaults that are a number or None."""
    defaults = defaults or kind()
    fields = families.fitting(kind, sizes)
    fields = {
        name: value for name, value in fields.items() if isinstance(getattr(defaults, name, None), int | float | None)
    }
    for name in kind.sub_configs:
        if isinstance(part := getattr(defaults, name, None), PreTrainedConfig):
            fields[name] = shrunk(type(part), sizes, part)
    return kind(**fields)


def configs(model_type):
    """Yield functions that make ever larger configs. The first that gives a working model is used."""
    kind = CONFIG_MAPPING[model_type]
    if model_type in FAMILIES:
        yield lambda: families.config(model_type)
    if "text_config" in kind.sub_configs and "vision_config" in kind.sub_configs:
        yield lambda: wrappers.config(model_type)
    # A config's list of layer types often fits only its default depth, so some attempts keep that depth.
    narrow = {name: value for name, value in WIDTHS.items() if name not in DEPTHS}
    for sizes in (WIDTHS | IMAGES, WIDTHS | DEPTHS, narrow, {"vocab_size": 258, "pad_token_id": 0} | DEPTHS, {}):
        yield lambda sizes=sizes: shrunk(kind, sizes | NO_SKIPPING)


def tiny(model_type, auto=AutoModel):
    """Return a tiny plain model and inputs for it. Either is None if none could be made."""
    built = None
    for make in configs(model_type):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                if auto.from_config(make()).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            built = model = perturbed(auto.from_config(make())).eval()
            is_generative = type(model.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            return model, example_inputs_for(model, is_generative and not model.config.is_encoder_decoder)
    return built, None


@torch.no_grad()
def perturbed(model):
    """Add noise to every weight. Many models initialise their branches near zero, which would hide a fault."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            scale = 0.5 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 and parameter.numel() else 0.1
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=scale)
    return model


def outputs(model, inputs, **more):
    """Run the model, and return every floating-point tensor in its output, by name."""

    def named(name, value):
        if isinstance(value, dict | tuple | list):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                yield from named(f"{name}.{key}", each)
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            yield name, value.nan_to_num(0, 0, 0)

    torch.manual_seed(0)
    return dict(named("", model(**copy.deepcopy(inputs), **more)))


def reason_of(refusal):
    reason = next((reason for words, reason in REASONS.items() if words in str(refusal)), None)
    assert reason is not None, refusal
    return reason


def outcome_without_weights(model_type, plain):
    """Return the outcome for a type of which no tiny model runs, by retrofitting its default size without weights."""
    try:
        with torch.device("meta"):
            # On the meta device, the grouped matrix product of a mixture of experts takes only bf16.
            model = AutoModel.from_config(shrunk(CONFIG_MAPPING[model_type], NO_SKIPPING), dtype=torch.bfloat16)
    except Exception:
        if plain is None:
            return "not built"
        model = plain
    try:
        hf_mhc.retrofit(model)
    except ValueError as refusal:
        return reason_of(refusal)
    return "taken, but not run"


def outcome(model_type):
    """Return "supported", or why the type is not. A wrong result raises an AssertionError."""
    plain, inputs = tiny(model_type)
    if inputs is None:
        return outcome_without_weights(model_type, plain)
    try:
        model = hf_mhc.retrofit(copy.deepcopy(plain))
    except ValueError as refusal:
        return reason_of(refusal)
    with torch.no_grad():
        try:
            more, expected = {"output_hidden_states": True}, outputs(plain, inputs, output_hidden_states=True)
        except Exception:
            more, expected = {}, outputs(plain, inputs)
        models.assert_near(outputs(model, inputs, **more), expected, 1e-3)

    found = outputs(models.move_connections(model), inputs)
    sum(each.sin().mean() for each in found.values()).backward()
    gates = [each.grad for name, each in models.connections(model).items() if name.endswith(".bias")]
    assert any(each is not None and each.abs().max() > 0 for each in gates), "No connection gets a gradient."
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        loaded = AutoModel.from_pretrained(folder)
        models.assert_same(models.connections(loaded), models.connections(model))
        # Some types load a little differently than they are built, with or without connections.
        loaded.load_state_dict(model.state_dict())
        models.assert_near(outputs(loaded, inputs), outputs(model, inputs), 1e-3)
    return "supported"


def stored():
    """Return the outcomes in the committed table, by model type."""
    with TABLE.open(encoding="utf-8") as file:
        return {row["model_type"]: row["outcome"] for row in csv.DictReader(file)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = stored() if sys.argv[1:] else {}
    for name in sys.argv[1:] or TYPES:
        try:
            results[name] = outcome(name)
        except Exception as error:
            results[name] = "FAILED " + re.sub(r"\s+", " ", repr(error))[:300]
        print(name, results[name], flush=True)
    with TABLE.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("model_type", "outcome"), *sorted(results.items())])
