"""Features of Trainer, TRL, PEFT and `generate`, written once for a plain model and its mHC twin.

Each takes a `Subject`, uses a model from it, and returns that model and the numbers that came out.
"""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import datasets
import peft
import torch
import transformers
import trl
from peft.utils.hotswap import hotswap_adapter

from tests.support import models, training
from tests.support.models import IDS


class Subject(NamedTuple):
    load: Callable  # takes a family, a head and the arguments of `from_pretrained`
    prepare: Callable  # takes a trainer
    folder: Path


def outputs(model):
    loss = model.eval()(input_ids=IDS, labels=IDS).loss
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad and "_hc." not in name}
    found = {"logits": models.logits(model)}
    if weights and loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        found["gradients"] = torch.cat([each.flatten() for each in gradients])
    return found


def trained(subject, trainer):
    subject.prepare(trainer).train()
    losses = [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False, keep_torch_compile=False)
    # A policy's loss can be 0, which gives an error no scale.
    return model.eval(), {"exp of losses": torch.tensor(losses).exp(), "logits": models.logits(model.eval())}


# Trainer


def with_arguments(subject, family="llama", **arguments):
    settings = {"max_steps": 3, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.05} | arguments
    return trained(subject, training.trainer(subject.load(family), subject.folder, **settings))


def model_init(subject):
    trainer = training.trainer(subject.load(), subject.folder, max_steps=2, logging_steps=1)
    trainer.model_init = lambda: peft.get_peft_model(subject.load(), lora())
    return trained(subject, trainer)


def prediction(subject):
    trainer = training.trainer(subject.load(), subject.folder, label_smoothing_factor=0.1)
    result = subject.prepare(trainer).predict(training.rows(4))
    return trainer.model, {
        "logits": torch.tensor(result.predictions),
        "loss": torch.tensor(result.metrics["test_loss"]),
    }


_BEST = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
_EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
ARGUMENTS = {
    "label smoothing": {"label_smoothing_factor": 0.1},
    "label smoothing in GPT-2": {"label_smoothing_factor": 0.1, "family": "gpt2"},
    "NEFTune": {"neftune_noise_alpha": 5.0},
    "accumulation": {"gradient_accumulation_steps": 2},
    "checkpointing": {"gradient_checkpointing": True},
    "reentrant checkpointing": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    },
    "clipping and decay": {"max_grad_norm": 0.1, "weight_decay": 0.5},
    "the cache": {"use_cache": True},
    "counting tokens": {"include_num_input_tokens_seen": "non_padding"},
    "torch_compile": {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1},
    "the best model": _BEST | _EVERY_STEP,
    "a mixture's auxiliary loss": {"family": "mixtral", "gradient_accumulation_steps": 2},
}
# The package that each optimizer needs. Those that the tests do not install are tried where they are present.
_OPTIMIZERS = {
    "torch": "adamw_torch adamw_torch_fused adafactor adagrad rmsprop",
    "bitsandbytes": "adamw_8bit ademamix ademamix_8bit lion_32bit lion_8bit rmsprop_bnb rmsprop_bnb_8bit",
    "galore_torch": "galore_adamw galore_adafactor galore_adamw_layerwise",
    "apollo_torch": "apollo_adamw_layerwise",  # Its other form seeds a random projection by a parameter's index.
    "grokadamw": "grokadamw",
    "lomo_optim": "lomo",
    "schedulefree": "schedule_free_adamw schedule_free_radam schedule_free_sgd",
    "torchao": "adamw_torch_4bit adamw_torch_8bit",
}
_LOW_RANK = {"optim_target_modules": ["mlp"], "optim_args": "rank=4"}
ARGUMENTS |= {
    f"optim {name}": {"optim": name, "learning_rate": 1e-3}
    | (_LOW_RANK if name.startswith(("galore", "apollo")) else {})
    for package, names in _OPTIMIZERS.items()
    if importlib.util.find_spec(package)
    for name in names.split()
}

# TRL

PROMPTS = [[{"role": "user", "content": f"What follows {number}?"}] for number in range(8)]
RIGHT, WRONG = (
    [[{"role": "assistant", "content": f"It is {number + step}."}] for number in range(8)] for step in (1, 5)
)
CHATS = {"messages": [prompt + answer for prompt, answer in zip(PROMPTS, RIGHT, strict=True)]}
PAIRS = {"prompt": PROMPTS, "chosen": RIGHT, "rejected": WRONG}
_SAMPLING = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
_MARKED = (
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
JOBS = {
    "SFT on chats": ("SFT", CHATS, {}),
    "SFT, packed": ("SFT", CHATS, {"packing": True, "packing_strategy": "wrapped", "max_length": 32}),
    "SFT on completions": ("SFT", {"prompt": PROMPTS, "completion": RIGHT}, {"completion_only_loss": True}),
    "SFT without padding": ("SFT", CHATS, {"padding_free": True, "max_length": None}),
    "SFT on the assistant's turns": ("SFT", CHATS, {"assistant_only_loss": True}),
    "SFT with the DFT loss": ("SFT", CHATS, {"loss_type": "dft"}),
    "DPO": ("DPO", PAIRS, {}),
    "DPO with a following reference": ("DPO", PAIRS, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "DPO with a precomputed reference": ("DPO", PAIRS, {"precompute_ref_log_probs": True}),
    "KTO": ("KTO", {"prompt": PROMPTS * 2, "completion": RIGHT + WRONG, "label": [True] * 8 + [False] * 8}, {}),
    "GRPO": ("GRPO", {"prompt": PROMPTS}, _SAMPLING),
    "RLOO": ("RLOO", {"prompt": PROMPTS}, _SAMPLING),
    "Distillation": ("Distillation", {"prompt": PROMPTS}, {"max_completion_length": 6}),
    "Reward": ("Reward", PAIRS, {}),
}


def letter_count(completions, **_):
    return [float(sum(map(str.isalpha, completion[0]["content"]))) for completion in completions]


def trl_trainer(job, model, folder, settings=None, **arguments):
    name, columns, own = JOBS[job]
    shared = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "use_cpu": True, "bf16": False}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    tokenizer = models.tokenizer()
    tokenizer.chat_template = _MARKED
    arguments |= {"reward_funcs": letter_count} if name in ("GRPO", "RLOO") else {}
    arguments |= {"teacher_model": models.plain("qwen2")} if name == "Distillation" else {}
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(str(folder), **shared | quiet | own | (settings or {})),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        **arguments,
    )


def with_trl(subject, job, **arguments):
    model = subject.load(head="SequenceClassification", num_labels=1) if job == "Reward" else subject.load()
    settings = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2}
    return trained(subject, trl_trainer(job, model, subject.folder, settings, **arguments))


# PEFT


def lora(**fields):
    return peft.LoraConfig(**{"r": 2, "task_type": "CAUSAL_LM", "init_lora_weights": False} | fields)


_PROMPT = {"num_virtual_tokens": 3}
# Where PEFT has no default for a Llama of this size.
_METHOD_FIELDS = {
    "ADALORA": {"total_step": 4},
    "ADAMSS": {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 2},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 8},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 4},
    "P_TUNING": _PROMPT | {"encoder_hidden_size": 8},
    "PREFIX_TUNING": _PROMPT,
    "PROMPT_TUNING": _PROMPT,
    "PSOFT": {"r": 2},
    "RANDLORA": {"r": 2, "randlora_alpha": 2},
    "ROAD": {"group_size": 4},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4], "target_modules": ["embed_tokens"]},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 8},
}
# These need inputs of their own, or adapters that were trained before.
_OTHER_METHODS = {"CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING", "POLY", "XLORA"}
METHODS = {
    f"PEFT {kind.value}": functools.partial(config, task_type="CAUSAL_LM", **_METHOD_FIELDS.get(kind.value, {}))
    for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if kind.value not in _OTHER_METHODS
} | {
    "DoRA": functools.partial(lora, use_dora=True),
    "LoRA on everything": functools.partial(lora, target_modules="all-linear", modules_to_save=["lm_head"]),
    "LoRA with biases": functools.partial(lora, bias="all"),
    "LoRA with repeated layers": functools.partial(lora, layer_replication=[[0, 2], [1, 3]]),
    "LoRA on some layers": functools.partial(lora, target_modules=["q_proj"], layers_to_transform=[1]),
}


def with_method(subject, config, family="llama", **loading):
    model = peft.get_peft_model(subject.load(family, **loading), config())
    generator = torch.Generator().manual_seed(4)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "_hc." not in name:
            parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return model, outputs(model)


def _weighted(model, _):
    model.add_weighted_adapter(["default", "other"], [0.5, 2.0], "mix", combination_type="cat")
    model.set_adapter("mix")
    return model.merge_and_unload()


def _deleted(model, _):
    model.delete_adapter("other")
    return model


def _swapped(model, folder):
    model.save_pretrained(folder)
    hotswap_adapter(model, str(folder / "other"), "default")
    return model


def _loaded_beside(model, folder):
    model.save_pretrained(folder)
    model.load_adapter(str(folder / "other"), "third")
    model.set_adapter("third")
    return model.merge_and_unload()


OPERATIONS = {
    "merging": lambda model, _: model.merge_and_unload(),
    "unloading": lambda model, _: model.unload(),
    "switching": lambda model, _: model.set_adapter("other") or model.merge_and_unload(),
    "weighting": _weighted,
    "deleting": _deleted,
    "hot swapping": _swapped,
    "loading a third": _loaded_beside,
}


def with_operation(subject, operation):
    model = peft.get_peft_model(subject.load(), lora())
    subject.prepare(training.trainer(model, subject.folder))
    model.add_adapter("other", lora())
    model = operation(model, subject.folder / "adapters")
    return model, {"logits": models.logits(model.eval())}


def mixed_batch(subject):
    model = peft.get_peft_model(subject.load(), lora()).eval()
    subject.prepare(training.trainer(model, subject.folder))
    return model, {"logits": model(input_ids=IDS, adapter_names=["default", "__base__"]).logits}


def native_adapter(subject, through_disk):
    model = subject.load()
    model.add_adapter(lora())
    model, found = trained(subject, training.trainer(model, subject.folder, logging_steps=1, optim="sgd"))
    if through_disk:
        model.save_pretrained(subject.folder / "adapter")
        model = subject.load()
        model.load_adapter(str(subject.folder / "adapter"))
    return model, found | {"logits": models.logits(model.eval())}


# Generation

DECODING = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "no cache": {"use_cache": False},
    "a static cache": {"cache_implementation": "static"},
    "prompt lookup": {"prompt_lookup_num_tokens": 2},
    "an assistant": {"assistant_model": True},
    "early exit": {"assistant_early_exit": 1},
    "guidance": {"guidance_scale": 2.0},
    "a prompt in chunks": {"prefill_chunk_size": 5},
    "hidden states": {"output_hidden_states": True},
}


def with_decoding(subject, **settings):
    model = subject.load()
    settings |= {"assistant_model": subject.load("qwen2")} if "assistant_model" in settings else {}
    settings |= {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(IDS[:1], attention_mask=torch.ones_like(IDS[:1]), **settings)
    found = {"tokens": result.sequences, "logits": torch.stack(result.logits)}
    return model, found | ({"states": torch.stack(result.hidden_states[-1])} if result.hidden_states else {})


def with_pipeline(subject, task):
    model = subject.load(head="CausalLM" if task == "text-generation" else "")
    run = transformers.pipeline(task, model, tokenizer=models.tokenizer(), device="cpu")
    if task != "text-generation":
        return None, {"features": torch.tensor(run("Tide"))}
    [result] = run("Tide", max_new_tokens=5, return_tensors=True)
    return model, {"tokens": torch.tensor(result["generated_token_ids"])}


# Autograd and surgery


def with_torch_func(subject):
    model = subject.load(attn_implementation="eager")
    embeddings = model.get_input_embeddings()(IDS).detach()

    def score(row):
        return model(inputs_embeds=row[None], use_cache=False).logits.sin().mean()

    slope = torch.func.jvp(score, (embeddings[0],), (embeddings[1],))[1]
    return model, {"gradients": torch.func.vmap(torch.func.grad(score))(embeddings), "slope": slope}


def hidden_state_gradients(subject, is_checkpointed):
    model = subject.load().train()
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    result = model(IDS, labels=IDS, output_hidden_states=True)
    return model.eval(), {"gradients": torch.stack(torch.autograd.grad(result.loss, result.hidden_states))}


def with_layers(subject, order):
    model = subject.load()
    model.model.layers = torch.nn.ModuleList(model.model.layers[index] for index in order)
    model.config.num_hidden_layers = len(order)
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index
    return model, outputs(model)


def _bound(function, table, keyword=None):
    return {name: functools.partial(function, **({keyword: each} if keyword else each)) for name, each in table.items()}


SURGERY = {f"the layers {order}": functools.partial(with_layers, order=order) for order in ([1, 2], [0, 1], [2, 0, 1])}
FEATURES = {
    **_bound(with_arguments, ARGUMENTS),
    "model_init": model_init,
    "prediction": prediction,
    **_bound(with_trl, {job: job for job in JOBS}, "job"),
    **{f"{job} with LoRA": functools.partial(with_trl, job=job, peft_config=lora()) for job in ("DPO", "GRPO")},
    **_bound(with_method, METHODS, "config"),
    **{
        f"LoRA's defaults in {name}": functools.partial(with_method, config=lora, family=name)
        for name in ("gpt2", "gpt_neox")
    },
    "LoRA on experts": functools.partial(with_method, config=METHODS["LoRA on everything"], family="mixtral"),
    "prefix tuning in gemma2": functools.partial(with_method, config=METHODS["PEFT PREFIX_TUNING"], family="gemma2"),
    **_bound(with_operation, OPERATIONS, "operation"),
    "a mixed batch": mixed_batch,
    "add_adapter": functools.partial(native_adapter, through_disk=False),
    "load_adapter": functools.partial(native_adapter, through_disk=True),
    **_bound(with_decoding, DECODING),
    **{
        f"pipeline for {task}": functools.partial(with_pipeline, task=task)
        for task in ("text-generation", "feature-extraction")
    },
    "torch.func": with_torch_func,
    "gradients of hidden states": functools.partial(hidden_state_gradients, is_checkpointed=False),
    "gradients of checkpointed hidden states": functools.partial(hidden_state_gradients, is_checkpointed=True),
    **SURGERY,
}
