"""What each command does. Its result is printed."""

import argparse
import dataclasses
import math
import shutil
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm
from transformers import set_seed

from hf_mhc import diagnostics, options
from hf_mhc.bench import BENCHMARKS, Settings
from hf_mhc.integrations import hub
from hf_mhc.models import MHCForCausalLM, loading
from hf_mhc.training import data, evaluation, job, output
from hf_mhc.training.recipe import load_recipe

Result = str | dict[str, Any] | list[dict[str, Any]] | None


def recipes(args: argparse.Namespace) -> Result:
    folder = Path("recipes")
    output.refuse_occupied(folder, args.overwrite)
    with resources.as_file(resources.files("hf_mhc.recipes")) as shipped, output.staged(folder) as scratch:
        shutil.copytree(shipped, scratch, ignore=shutil.ignore_patterns("__*"), dirs_exist_ok=True)
    return "Wrote the folder recipes. To start: hf-mhc train recipes/smollm2-135m/connections.yaml"


def retrofit(args: argparse.Namespace) -> Result:
    chosen = _options(args)
    output.refuse_occupied(args.out, args.overwrite)
    if loading.is_mhc_checkpoint(args.base):
        raise ValueError(f"{args.base!r} already has mHC. Use it as it is, or retrofit its plain base model.")
    model = MHCForCausalLM.from_pretrained(args.base, dtype=args.dtype, **chosen)
    tokenizer = loading.load_tokenizer(args.base)
    with output.staged(args.out) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    return f"Saved the mHC model in {args.out}"


def train(args: argparse.Namespace) -> Result:
    metrics = job.train(load_recipe(args.recipe, args.overrides), args.overwrite)
    state = PartialState()
    state.wait_for_everyone()
    state.destroy_process_group()
    return metrics if state.is_main_process else None


def compare(args: argparse.Namespace) -> Result:
    from hf_mhc import comparison  # Matplotlib and SciPy are slow to import.

    table = comparison.compare(comparison.load_plan(args.recipe, args.overrides))
    if args.json:
        return str(table.to_json(orient="records"))
    return str(table.to_string(index=False, float_format="{:.4f}".format))


def evaluate(args: argparse.Namespace) -> Result:
    texts = data.first_rows(data.load_texts(args.data, args.template, args.split, args.subset), args.max_rows)
    model, tokenizer = _load(args)
    loss = evaluation.mean_loss(model, data.tokenize(texts, tokenizer, args.max_length, args.pack), args.batch_size)
    return {"eval_loss": loss, "perplexity": math.exp(loss), "rows": len(texts)}


def generate(args: argparse.Namespace) -> Result:
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text to continue.")
    model, tokenizer = _load(args)
    set_seed(args.seed)
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens, **sampling)
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def inspect(args: argparse.Namespace) -> Result:
    if not loading.is_mhc_checkpoint(args.model):
        raise ValueError(f"{args.model!r} has no mHC to inspect. Give a model from hf-mhc train or hf-mhc retrofit.")
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text, or leave --prompt out.")
    if args.html is not None:
        output.refuse_existing_file(args.html, args.overwrite)
    if args.data is not None:
        texts = data.first_rows(data.load_texts(args.data, args.template, args.split, args.subset), args.max_rows)
    model, tokenizer = _load(args)
    batches: Iterable[torch.Tensor]
    if args.data is None:
        batches = [tokenizer(args.prompt, return_tensors="pt").input_ids]
    else:
        rows = data.tokenize(texts, tokenizer, args.max_length)
        batches = (torch.tensor([row["input_ids"]]) for row in tqdm(rows, desc="Inspecting", leave=False))
    report = dataclasses.replace(diagnostics.inspect(model, batches), model=args.model, text=args.data or args.prompt)
    if args.html is not None:
        output.write_file(args.html, report.to_html())
    return report.to_dict() if args.json else str(report)


def push(args: argparse.Namespace) -> Result:
    return f"Pushed to {hub.push_folder(args.dir, args.repo, args.private or None)}"


def bench(args: argparse.Namespace) -> Result:
    if args.rounds < 2:
        raise ValueError("A spread needs 2 rounds or more. Raise --rounds.")
    torch.set_num_threads(args.threads)
    settings = Settings(
        args.model,
        PartialState().device,
        getattr(torch, args.dtype),
        tokens=args.tokens,
        batch_size=args.batch_size,
        memory_tokens=args.memory_tokens,
        rounds=args.rounds,
        lora=args.lora,
        with_reference=args.reference,
        options=_options(args),
    )
    whole_model = ["train", "prefill", "decode", "memory"]
    names = args.only or (whole_model if settings.options.get("connection") == "history" else BENCHMARKS)
    return [figure._asdict() for name in names for figure in BENCHMARKS[name](settings)]


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return options.validate({name: value for name, value in vars(args).items() if name in options.DEFAULTS})


def _load(args: argparse.Namespace) -> tuple[Any, Any]:
    load: Any = MHCForCausalLM.from_pretrained if loading.is_mhc_checkpoint(args.model) else loading.load_plain
    chosen = {} if args.dtype == "auto" else {"dtype": args.dtype}
    return load(args.model, **chosen).to(PartialState().device), loading.load_tokenizer(args.model)
