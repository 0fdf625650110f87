"""Which checkpoint a model's weights came from, so that an adapter can name the base that it was trained on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file, extract_commit_hash

from hf_mhc.core.mhc_connection import connection_modules, is_connection_key
from hf_mhc.models.loading import NameOrPath

# Besides its name, what chooses a checkpoint's weights.
ARGUMENTS = ("revision", "subfolder", "variant", "gguf_file")

# A few values of each weight, by its key.
Sample = dict[str, list[float]]

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class LoadedFrom(NamedTuple):
    # Those of `from_pretrained`. None where somebody else loaded the model, with arguments that we have not seen.
    arguments: dict[str, str] | None
    sample: Sample


def origin_of_loaded(model: PreTrainedModel, source: NameOrPath, kwargs: dict[str, Any]) -> LoadedFrom | None:
    if source is None:
        return None
    arguments = {name: str(kwargs[name]) for name in ARGUMENTS if kwargs.get(name)}
    # A branch may get new commits, so the commit is stored.
    if commit := extract_commit_hash(_cached_config(source, kwargs), None):
        arguments["revision"] = commit
    return LoadedFrom(arguments, sample(model))


def origin_of_retrofitted(model: PreTrainedModel) -> LoadedFrom | None:
    return LoadedFrom(None, sample(model)) if model.name_or_path else None


def note(model: PreTrainedModel, origin: LoadedFrom | None) -> None:
    """Record where the model's weights came from, and what its connections are now, for the adapters that it gets."""
    model.origin = origin
    for _, module in connection_modules(model):
        module.checksum_as_loaded = module.checksum()


def confirmed(model: PreTrainedModel, origin: LoadedFrom | None) -> LoadedFrom | None:
    """`origin`, if the model still has that checkpoint's weights. A merge or training changes them."""
    if origin is None or differs(sample(model), origin.sample):
        return None
    if origin.arguments is not None:
        return origin
    config = _cached_config(model.name_or_path, {})
    if config and differs(_stored_sample(Path(config).parent), origin.sample):
        return None
    commit = extract_commit_hash(config, None)
    return origin._replace(arguments={"revision": commit} if commit else {})


@torch.no_grad()
def sample(model: PreTrainedModel) -> Sample:
    """Of the backbone's own weights, where they can be read: not quantised, sharded or offloaded."""
    backbone = set(model.base_model.parameters())
    # Embeddings are left out, because resizing the vocabulary changes which row is the middle one.
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        key: weight[_middle(weight.shape)].tolist()
        for key, weight in model.named_parameters()
        if weight in backbone and weight not in tables and not is_connection_key(key) and _is_readable(weight)
    }


def differs(first: Sample, second: Sample) -> bool:
    """Whether a weight that both have differs by more than a cast of one of them explains."""
    return not all(_is_cast_of(one, other) or _is_cast_of(other, one) for one, other in _pairs(first, second))


def differs_clearly(first: Sample, second: Sample) -> bool:
    """Where each may have been rounded to another dtype."""
    return not all(torch.allclose(one, other, rtol=2**-7, atol=1e-7) for one, other in _pairs(first, second))


def _pairs(first: Sample, second: Sample) -> list[tuple[Tensor, Tensor]]:
    shared = [key for key in first.keys() & second.keys() if len(first[key]) == len(second[key])]
    return [(torch.tensor(first[key]), torch.tensor(second[key])) for key in shared]


def _is_cast_of(result: Tensor, source: Tensor) -> bool:
    return any(torch.equal(result, source.to(dtype).float()) for dtype in _PLAIN_DTYPES)


def _is_readable(weight: Tensor) -> bool:
    is_whole = type(weight) is nn.Parameter and not weight.is_meta and weight.ndim > 0 and weight.numel() > 0
    return is_whole and weight.dtype in _PLAIN_DTYPES


def _middle(shape: Any) -> tuple[int | slice, ...]:
    return (*(size // 2 for size in shape[:-1]), slice(0, min(8, shape[-1])))


def _stored_sample(folder: Path) -> Sample:
    found: Sample = {}
    for path in (*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")):
        with safe_open(path, "pt") as stored:
            parts = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
            readable = (key for key, part in parts.items() if part.get_dtype() in ("F32", "BF16", "F16"))
            found |= {key: parts[key][_middle(shape)].tolist() for key in readable if (shape := parts[key].get_shape())}
    return found


def _cached_config(source: NameOrPath, kwargs: dict[str, Any]) -> str | None:
    where = {name: kwargs[name] for name in ("cache_dir", "revision", "subfolder") if name in kwargs}
    try:
        return cached_file(source, CONFIG_NAME, local_files_only=True, **where)
    except OSError:
        return None
