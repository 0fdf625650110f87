"""Benchmarks of a whole model with mHC against the plain model."""

import copy
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import peft
import torch
from torch import Tensor
from transformers import AutoConfig, DynamicCache, DynamicLayer, PreTrainedModel

from hf_mhc._upstream import transformers as upstream
from hf_mhc.app import pretrained
from hf_mhc.app.bench.measure import Figure, Work, memory_figures, peak_bytes, time_interleaved
from hf_mhc.app.bench.settings import Settings, on_reference, perturb
from hf_mhc.connections import ConnectionModule
from hf_mhc.core.mhc_model import enable_checkpointing
from hf_mhc.integrations.peft.wrapping import get_peft_model
from hf_mhc.native import fuse
from hf_mhc.retrofitting import retrofit

PROMPT_TOKENS = 32

# The contenders by their names. The first is the one that the others are compared with.
Models = Mapping[str, PreTrainedModel]
# It sets a model up for one kind of step, and returns the function that takes that step.
Prepare = Callable[[Settings, PreTrainedModel], Work]


def training_step(settings: Settings) -> list[Figure]:
    """Time the forward pass, the backward pass and AdamW's update."""
    return time_models("training step", settings, training_work)


def prefill(settings: Settings) -> list[Figure]:
    """Time filling the cache from a prompt and scoring the next token."""
    return time_models("prefill", settings, prefill_work)


def decoding(settings: Settings) -> list[Figure]:
    """Time decoding after a short prompt, where attention is cheapest and the connections show most."""
    measure = "decoding" if settings.new_tokens == 1 else f"decoding {settings.new_tokens} tokens"
    return time_models(measure, settings, decoding_work)


def memory(settings: Settings) -> list[Figure]:
    """Measure the peak memory of training, without activation checkpointing and with it."""
    models = build_models(settings)
    figures = training_memory("training memory", settings, models)
    for model in models.values():
        enable_checkpointing(model)
    return figures + training_memory("checkpointed memory", settings, models)


def training_work(settings: Settings, model: PreTrainedModel, tokens: int | None = None) -> Work:
    """Return a function that takes one training step, by default with `settings.tokens` in each row."""
    ids = random_ids(settings, model, tokens or settings.tokens)
    # At a learning rate of 0 the work is the same, and every round sees the same weights.
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], lr=0.0, fused=True)

    def step() -> None:
        with torch.autocast(settings.device.type, torch.bfloat16, enabled=settings.autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def checkpointed_work(settings: Settings, model: PreTrainedModel) -> Work:
    """Turn on the model's activation checkpointing, and return a function that takes one training step."""
    enable_checkpointing(model)
    return training_work(settings, model)


def prefill_work(settings: Settings, model: PreTrainedModel) -> Work:
    """Return a function that runs the model on a prompt of `settings.tokens` tokens."""
    ids = random_ids(settings, model, settings.tokens)
    return torch.no_grad()(functools.partial(model.eval(), input_ids=ids, use_cache=True, logits_to_keep=1))


@torch.no_grad()
def decoding_work(settings: Settings, model: PreTrainedModel) -> Work:
    """Return a function that decodes `settings.new_tokens` tokens, always after the same cached prompt."""
    ids = random_ids(settings, model, PROMPT_TOKENS + settings.new_tokens)
    cache = DynamicCache(config=model.config)
    name = upstream.cache_argument(model.get_decoder())
    model.eval()(input_ids=ids[:, :PROMPT_TOKENS], use_cache=True, **{name: cache})
    # A recurrent or compressed cache cannot be cropped back to the prompt, so each run gets a copy of it.
    can_crop = all(type(layer) is DynamicLayer for layer in cache.layers)

    @torch.no_grad()
    def decode() -> None:
        arguments = {"use_cache": True, name: cache if can_crop else copy.deepcopy(cache)}
        for token in ids[:, PROMPT_TOKENS:].split(1, dim=1):
            model(input_ids=token, **arguments)
        if can_crop:
            cache.crop(-settings.new_tokens)

    return decode


def time_models(measure: str, settings: Settings, prepare: Prepare, models: Models | None = None) -> list[Figure]:
    """Time one kind of step for each of `models`, which by default are those that the settings describe."""
    contenders = {name: prepare(settings, model) for name, model in (models or build_models(settings)).items()}
    if settings.with_reference:
        ours = "fused" if settings.is_native else "mHC"
        contenders[f"{ours}, reference"] = on_reference(contenders[ours])
    return time_interleaved(measure, contenders, settings.rounds, settings.device, settings.repeats)


def training_memory(measure: str, settings: Settings, models: Models) -> list[Figure]:
    """Return each model's bytes of weights plus the peak of all other tensors over two training steps."""

    def two_steps(model: PreTrainedModel) -> None:
        # The optimizer's state exists only from the end of the first step on.
        step = training_work(settings, model, settings.memory_tokens)
        step()
        step()

    peaks = {}
    for name, model in models.items():
        weights = sum(parameter.nbytes for parameter in model.parameters())
        peaks[name] = weights + peak_bytes(functools.partial(two_steps, model), settings.device)
    return memory_figures(measure, peaks)


def build_models(settings: Settings) -> dict[str, PreTrainedModel]:
    """Return the plain model and each mHC variant, or the eager and the fused form of a model with native mHC."""
    torch.manual_seed(0)
    if Path(settings.model).is_file():
        config = AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
        kind = pretrained.auto_class(settings.model)
        with settings.device:
            plain = kind.from_config(config, dtype=settings.dtype, trust_remote_code=False)
    else:
        plain = pretrained.load_plain(settings.model, dtype=settings.dtype).to(settings.device)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    if settings.is_native:
        pair = {"eager": plain, "fused": fuse(copy_sharing_weights(plain))}
        return {name: peft.get_peft_model(model, lora) if settings.lora else model for name, model in pair.items()}
    variants = {}
    for variant, options in settings.variants.items():
        mhc = retrofit(copy_sharing_weights(plain), **settings.options | options)
        for module in mhc.modules():
            if isinstance(module, ConnectionModule):
                perturb(module)
        variants[variant] = get_peft_model(mhc, lora) if settings.lora else mhc
    return {"plain": peft.get_peft_model(plain, lora) if settings.lora else plain, **variants}


def copy_sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy with the very same parameters, so that no contender gains from where its weights lie in memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def random_ids(settings: Settings, model: PreTrainedModel, tokens: int) -> Tensor:
    """Return a batch of random token ids, which is the same at every call."""
    vocab_size = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (settings.batch_size, tokens), generator=generator).to(settings.device)
