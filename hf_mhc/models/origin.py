"""Track which checkpoint a model's weights came from, so that an adapter can name the base that it was trained on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file, extract_commit_hash

from hf_mhc.core.mhc_connection import connection_modules, is_connection_key
from hf_mhc.models.loading import NameOrPath

# The arguments of `from_pretrained` that, together with a checkpoint's name, select its weights.
ARGUMENTS = ("revision", "subfolder", "variant", "gguf_file")

# A fingerprint of a model: a few values of each weight, by the weight's key.
Sample = dict[str, list[float]]

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class LoadedFrom(NamedTuple):
    """The checkpoint that a model was loaded from, apart from its name, and a sample of the weights as loaded."""

    # The values of `ARGUMENTS`. None if the model was loaded before `retrofit` got it, so that they are unknown.
    arguments: dict[str, str] | None
    sample: Sample


def origin_of_loaded(model: PreTrainedModel, source: NameOrPath, kwargs: dict[str, Any]) -> LoadedFrom | None:
    """Return the origin of a model that `from_pretrained` has just loaded from `source` with the arguments `kwargs`."""
    if source is None:
        return None
    arguments = {name: str(kwargs[name]) for name in ARGUMENTS if kwargs.get(name)}
    # A branch on the Hub may get new commits, so the commit's hash is stored in place of the branch's name.
    if commit := extract_commit_hash(_cached_config(source, kwargs), None):
        arguments["revision"] = commit
    return LoadedFrom(arguments, sample_weights(model))


def origin_of_retrofitted(model: PreTrainedModel) -> LoadedFrom | None:
    """Return the origin of a model that was passed to `retrofit`, or None if it was not loaded from a checkpoint."""
    return LoadedFrom(None, sample_weights(model)) if model.name_or_path else None


def note(model: PreTrainedModel, origin: LoadedFrom | None) -> None:
    """Record the model's origin and its connections' checksums, from which an adapter later tells what has changed."""
    model.origin = origin
    for _, module in connection_modules(model):
        module.checksum_as_loaded = module.checksum()


def confirmed(model: PreTrainedModel, origin: LoadedFrom | None) -> LoadedFrom | None:
    """Return `origin` if the model still has that checkpoint's weights, or None if a merge or training changed them.

    If the loading arguments are unknown, the sample is also compared with the checkpoint's local files, if there are
    any.
    """
    if origin is None or differs(sample_weights(model), origin.sample):
        return None
    if origin.arguments is not None:
        return origin
    config = _cached_config(model.name_or_path, {})
    if config and differs(_stored_sample(Path(config).parent), origin.sample):
        return None
    commit = extract_commit_hash(config, None)
    return origin._replace(arguments={"revision": commit} if commit else {})


@torch.no_grad()
def sample_weights(model: PreTrainedModel) -> Sample:
    """Return a few values of each backbone weight, except connections and quantised, sharded or offloaded weights."""
    backbone = set(model.base_model.parameters())
    # Embeddings are left out, because resizing the vocabulary changes which row is the middle one.
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        key: weight[_sample_index(weight.shape)].tolist()
        for key, weight in model.named_parameters()
        if weight in backbone and weight not in embeddings and not is_connection_key(key) and _is_readable(weight)
    }


def differs(first: Sample, second: Sample) -> bool:
    """Tell whether a weight that both samples have differs by more than casting one to the other's dtype explains."""
    return not all(_is_cast_of(one, other) or _is_cast_of(other, one) for one, other in _shared_weights(first, second))


def differs_clearly(first: Sample, second: Sample) -> bool:
    """Tell whether a weight that both samples have differs by more than rounding each of them to 16 bits explains."""
    return not all(torch.allclose(one, other, rtol=2**-7, atol=1e-7) for one, other in _shared_weights(first, second))


def _shared_weights(first: Sample, second: Sample) -> list[tuple[Tensor, Tensor]]:
    """Return both samples' values for each weight that they have in common."""
    shared = [key for key in first.keys() & second.keys() if len(first[key]) == len(second[key])]
    return [(torch.tensor(first[key]), torch.tensor(second[key])) for key in shared]


def _is_cast_of(result: Tensor, source: Tensor) -> bool:
    return any(torch.equal(result, source.to(dtype).float()) for dtype in _PLAIN_DTYPES)


def _is_readable(weight: Tensor) -> bool:
    """Tell whether a weight is an ordinary floating-point parameter with all of its values in this process."""
    is_whole = type(weight) is nn.Parameter and not weight.is_meta and weight.ndim > 0 and weight.numel() > 0
    return is_whole and weight.dtype in _PLAIN_DTYPES


def _sample_index(shape: Any) -> tuple[int | slice, ...]:
    """Return the index of the values to sample from a weight of this shape: the first eight of its middle row."""
    return (*(size // 2 for size in shape[:-1]), slice(0, min(8, shape[-1])))


def _stored_sample(folder: Path) -> Sample:
    """Return the sample of the safetensors checkpoint in `folder`, without reading whole tensors."""
    found: Sample = {}
    for path in (*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")):
        with safe_open(path, "pt") as stored:
            parts = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
            readable = (key for key, part in parts.items() if part.get_dtype() in ("F32", "BF16", "F16"))
            found |= {
                key: parts[key][_sample_index(shape)].tolist() for key in readable if (shape := parts[key].get_shape())
            }
    return found


def _cached_config(source: NameOrPath, kwargs: dict[str, Any]) -> str | None:
    """Return the path of the checkpoint's config.json if it is in a local folder or the Hub's cache, or else None."""
    where = {name: kwargs[name] for name in ("cache_dir", "revision", "subfolder") if name in kwargs}
    try:
        return cached_file(source, CONFIG_NAME, local_files_only=True, **where)
    except OSError:
        return None
