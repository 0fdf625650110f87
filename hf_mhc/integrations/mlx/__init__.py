"""A causal model as a folder that mlx-lm runs. `model.py` goes into that folder as it is."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.utils
import torch
from mlx_lm.models.cache import make_prompt_cache
from safetensors.torch import save_file
from transformers import PreTrainedModel

from hf_mhc.config import ValidatedConfig
from hf_mhc.connections import is_connection_key
from hf_mhc.core.mhc_config import PLAIN_LOAD_GUARD
from hf_mhc.integrations.logprob_error import TOLERANCE, max_logprob_error
from hf_mhc.integrations.mlx.model import FAMILIES, MANIFOLDS, SLIDING

MODEL_FILE = "mlx_mhc.py"

_KINDS = ("streams", "grouped")
_PROMPT_TOKENS, _NEW_TOKENS = 11, 8
# With these types, mlx-lm's positions differ from those of Transformers only in texts longer than the check's.
_ROPE_BY_LENGTH = {"dynamic", "longrope"}
_ADVICE = "Serve this model with Transformers or vLLM."


def refuse_family(model_type: str) -> None:
    """Raise a ValueError unless the export supports this model type."""
    if model_type not in FAMILIES:
        raise ValueError(f"The MLX export takes {', '.join(FAMILIES)}, and not the type {model_type!r}. {_ADVICE}")


def _refuse_unsupported(config: ValidatedConfig) -> None:
    base = config.base_config
    refuse_family(base.model_type)
    if config.stacks is not None:
        raise ValueError(f"The MLX export takes only the usual layers of a {base.model_type!r} model. {_ADVICE}")
    if config.connection not in _KINDS or config.manifold not in MANIFOLDS:
        raise ValueError(
            f"The MLX export takes the connections {' and '.join(_KINDS)} with a built-in manifold, and not "
            f"connection={config.connection!r} with manifold={config.manifold!r}. {_ADVICE}"
        )
    if getattr(base, "quantization_config", None):
        raise ValueError(
            "The MLX export takes no quantized weights. Export the full ones, and then use mlx_lm.convert."
        )
    ropes = [each for each in (base.rope_parameters, *base.rope_parameters.values()) if isinstance(each, dict)]
    if changing := {each.get("rope_type") for each in ropes} & _ROPE_BY_LENGTH:
        raise ValueError(
            f"This model's rotary positions, of the rope_type {changing.pop()!r}, change with the length of the text, "
            f"which the MLX export cannot check. {_ADVICE}"
        )


@torch.no_grad()
def export(model: PreTrainedModel, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write a model that is in fp32, with the base's weights in `dtype`."""
    _refuse_unsupported(model.config)
    tensors = {key: each if is_connection_key(key) else each.to(dtype) for key, each in model.named_parameters()}
    for key in [key for key in tensors if key.endswith("attn_hc.bias")]:
        _join_connections(tensors, key.removesuffix("attn_hc.bias"), model.config.mixing_temperature)
    save_file(
        {key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "mlx"}
    )
    settings = _settings(model.config) | {"tie_word_embeddings": "lm_head.weight" not in tensors}
    settings["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    (folder / MODEL_FILE).write_bytes(resources.files(__name__).joinpath("model.py").read_bytes())


def _join_connections(tensors: dict[str, torch.Tensor], layer: str, temperature: float) -> None:
    """Fold each connection of a layer into one `phi` and one `bias`, which saves operations in decoding."""
    if f"{layer}attn_hc.phi_later" in tensors:
        tensors[f"{layer}ffn_hc.phi"] = tensors.pop(f"{layer}attn_hc.phi_later")
    for prefix in (f"{layer}attn_hc.", f"{layer}ffn_hc."):
        parts: dict[str, list[torch.Tensor]] = {"bias": [], "phi": []}
        for suffix, divisor in (("", 1.0), ("_res", temperature)):
            bias, phi, alpha = (tensors.pop(prefix + name + suffix, None) for name in ("bias", "phi", "rmsnorm_alpha"))
            if bias is not None:
                parts["bias"].append(bias / divisor)
            if phi is not None and alpha is not None:
                parts["phi"].append(alpha.repeat_interleave(len(phi) // len(alpha))[:, None] * phi / divisor)
        tensors |= {prefix + name: torch.cat(each) for name, each in parts.items() if each}


def _settings(config: ValidatedConfig) -> dict[str, Any]:
    """Return the contents of the exported `config.json`."""
    base = config.base_config
    # Mistral's config has no `layer_types`, because its sliding window applies to every layer.
    layer_type = SLIDING if base.model_type == "mistral" and base.sliding_window else "full_attention"
    kept = {name: value for name, value in base.to_dict().items() if name not in ("_name_or_path", "auto_map")}
    return kept | PLAIN_LOAD_GUARD | {
        "model_file": MODEL_FILE,
        "mhc": config.mhc_options,
        "head_dim": getattr(base, "head_dim", None) or base.hidden_size // base.num_attention_heads,
        "layer_types": getattr(base, "layer_types", None) or [layer_type] * base.num_hidden_layers,
    }  # fmt: skip


def load(folder: Path) -> Any:
    """Return the exported model as mlx-lm loads it."""
    return mlx_lm.utils.load_model(folder, trust_remote_code=True)[0]


@torch.no_grad()
def check(model: PreTrainedModel, folder: Path) -> float:
    """Generate greedily in fp32, and return the largest error of a log-probability against PyTorch.

    Raises:
        ValueError: If that error exceeds the tolerance.
    """
    exported = load(folder)
    generator = torch.Generator().manual_seed(0)
    exported.set_dtype(mx.float32)
    ids = new = torch.randint(model.config.vocab_size, (2, _PROMPT_TOKENS), generator=generator)
    cache = make_prompt_cache(exported)
    scores = []
    for _ in range(_NEW_TOKENS):
        # On an M5 or with CUDA, MLX multiplies fp32 in TF32, which would fail a correct model.
        with mx.stream(mx.cpu):
            logits = torch.tensor(exported(mx.array(new.tolist()), cache)[:, -1].tolist())
        new = logits.argmax(-1, keepdim=True)
        ids = torch.cat([ids, new], 1)
        scores.append(logits.log_softmax(-1))
    # Only eager attention applies Gemma 2's cap on the attention scores.
    model.set_attn_implementation("eager")
    expected = model(input_ids=ids[:, :-1], use_cache=False).logits[:, -_NEW_TOKENS:]
    error = max_logprob_error(torch.stack(scores, 1), expected.log_softmax(-1))
    if not error <= TOLERANCE:
        raise ValueError(
            f"In MLX, the log-probabilities are up to {error:.2g} from PyTorch's, so nothing was saved. {_ADVICE}"
        )
    return error
