"""A whole model with mHC, against the plain model."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path

import peft
import torch
from torch import Tensor
from transformers import AutoConfig, DynamicCache, DynamicLayer, PreTrainedModel

from hf_mhc._upstream import transformers as upstream
from hf_mhc.app import pretrained
from hf_mhc.app.bench.measure import Figure, Work, memory_figures, peak_bytes, race
from hf_mhc.app.bench.settings import Settings, move, on_reference
from hf_mhc.connections import ConnectionModule
from hf_mhc.core.mhc_model import enable_checkpointing
from hf_mhc.integrations.peft.wrapping import get_peft_model
from hf_mhc.native import fuse
from hf_mhc.retrofitting import retrofit

PROMPT_TOKENS = 32


def training_step(settings: Settings) -> list[Figure]:
    """Forward, backward and AdamW."""
    return race_models("training step", settings, functools.partial(training_work, settings))


def prefill(settings: Settings) -> list[Figure]:
    """Fill the cache from a prompt, and score the next token."""
    return race_models("prefill", settings, functools.partial(prefill_work, settings))


def training_work(settings: Settings, model: PreTrainedModel) -> Work:
    return _trainer(settings, model, settings.tokens)


def prefill_work(settings: Settings, model: PreTrainedModel) -> Work:
    ids = random_ids(settings, model, settings.tokens)
    return torch.no_grad()(functools.partial(model.eval(), input_ids=ids, use_cache=True, logits_to_keep=1))


def decoding(settings: Settings) -> list[Figure]:
    """One token at a time after a short prompt, where attention is cheapest and the connections show most."""

    @torch.no_grad()
    def prepare(model: PreTrainedModel) -> Work:
        ids = random_ids(settings, model, PROMPT_TOKENS + settings.new_tokens)
        cache = DynamicCache(config=model.config)
        name = upstream.cache_argument(model.get_decoder())
        model.eval()(input_ids=ids[:, :PROMPT_TOKENS], use_cache=True, **{name: cache})
        # A recurrent or compressed state cannot be wound back.
        can_crop = all(type(layer) is DynamicLayer for layer in cache.layers)

        @torch.no_grad()
        def decode() -> None:
            arguments = {"use_cache": True, name: cache if can_crop else copy.deepcopy(cache)}
            for token in ids[:, PROMPT_TOKENS:].split(1, dim=1):
                model(input_ids=token, **arguments)
            if can_crop:
                cache.crop(-settings.new_tokens)

        return decode

    measure = "decoding" if settings.new_tokens == 1 else f"decoding {settings.new_tokens} tokens"
    return race_models(measure, settings, prepare)


def memory(settings: Settings) -> list[Figure]:
    """The weights, and the peak of all other tensors over two training steps."""

    def peak(model: PreTrainedModel) -> int:
        def two_steps() -> None:
            step = _trainer(settings, model, settings.memory_tokens)
            step()
            step()

        return sum(p.nbytes for p in model.parameters()) + peak_bytes(two_steps, settings.device)

    models = build_models(settings)
    figures = memory_figures("training memory", {name: peak(model) for name, model in models.items()})
    for model in models.values():
        enable_checkpointing(model)
    return figures + memory_figures("checkpointed memory", {name: peak(model) for name, model in models.items()})


def race_models(measure: str, settings: Settings, prepare: Callable[[PreTrainedModel], Work]) -> list[Figure]:
    contenders = {name: prepare(model) for name, model in build_models(settings).items()}
    if settings.with_reference:
        ours = "fused" if settings.is_native else "mHC"
        contenders[f"{ours}, reference"] = on_reference(contenders[ours])
    return race(measure, contenders, settings.rounds, settings.device, settings.turns)


def build_models(settings: Settings) -> dict[str, PreTrainedModel]:
    torch.manual_seed(0)
    if Path(settings.model).is_file():
        config = AutoConfig.from_pretrained(settings.model, trust_remote_code=False)
        kind = pretrained.auto_class(settings.model)
        with settings.device:
            plain = kind.from_config(config, dtype=settings.dtype, trust_remote_code=False)
    else:
        plain = pretrained.load_plain(settings.model, dtype=settings.dtype).to(settings.device)
    lora, variants = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"), {}

    def twin() -> PreTrainedModel:
        # All use the same base weights, so none gains from where they lie in memory.
        return copy.deepcopy(plain, {id(p): p for p in plain.parameters()})

    if settings.is_native:
        pair = {"eager": plain, "fused": fuse(twin())}
        return {name: peft.get_peft_model(model, lora) if settings.lora else model for name, model in pair.items()}
    for variant, options in settings.variants.items():
        mhc = retrofit(twin(), **settings.options | options)
        for module in mhc.modules():
            if isinstance(module, ConnectionModule):
                move(module)
        variants[variant] = get_peft_model(mhc, lora) if settings.lora else mhc
    return {"plain": peft.get_peft_model(plain, lora) if settings.lora else plain, **variants}


def _trainer(settings: Settings, model: PreTrainedModel, tokens: int) -> Work:
    ids = random_ids(settings, model, tokens)
    # At a rate of 0 the work is the same, and every round sees the same weights.
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], lr=0.0, fused=True)

    def step() -> None:
        with torch.autocast(settings.device.type, torch.bfloat16, enabled=settings.autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def random_ids(settings: Settings, model: PreTrainedModel, tokens: int) -> Tensor:
    size, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(size, (settings.batch_size, tokens), generator=generator).to(settings.device)
