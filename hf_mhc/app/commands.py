"""What each command does. Its result is printed. Each imports what it needs, once its arguments have been checked."""

import argparse
import dataclasses
import math
import shutil
from importlib import resources
from pathlib import Path
from typing import Any

from hf_mhc import options
from hf_mhc.app import output
from hf_mhc.app.recipe import load_recipe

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
    from hf_mhc.app import pretrained
    from hf_mhc.classes import MHCForCausalLM

    if pretrained.has_mhc(args.base):
        raise ValueError(f"{args.base!r} already has mHC. Use it as it is, or retrofit its plain base model.")
    model = MHCForCausalLM.from_pretrained(args.base, dtype=args.dtype, **chosen)
    tokenizer = pretrained.load_tokenizer(args.base)
    with output.staged(args.out) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    return f"Saved the mHC model in {args.out}"


def train(args: argparse.Namespace) -> Result:
    recipe = load_recipe(args.recipe, args.overrides)
    from accelerate import PartialState

    from hf_mhc.app.training import job

    metrics, state = job.train(recipe, args.overwrite), PartialState()
    state.wait_for_everyone()
    state.destroy_process_group()
    return metrics if state.is_main_process else None


def compare(args: argparse.Namespace) -> Result:
    from hf_mhc.app.comparison.plan import load_plan

    plan = load_plan(args.recipe, args.overrides)
    from hf_mhc.app.comparison import job

    table = job.compare(plan)
    if args.json:
        return str(table.to_json(orient="records"))
    return str(table.to_string(index=False, float_format="{:.4f}".format))


def evaluate(args: argparse.Namespace) -> Result:
    from hf_mhc.app.training import data, evaluation

    texts = data.first_rows(data.load_texts(args.data, args.template, args.split, args.subset), args.max_rows)
    model, tokenizer = _load(args)
    loss = evaluation.mean_loss(model, data.tokenize(texts, tokenizer, args.max_length, args.pack), args.batch_size)
    return {"eval_loss": loss, "perplexity": math.exp(loss), "rows": len(texts)}


def generate(args: argparse.Namespace) -> Result:
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text to continue.")
    from transformers import set_seed

    model, tokenizer = _load(args)
    set_seed(args.seed)
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens, **sampling)
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def inspect(args: argparse.Namespace) -> Result:
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text, or leave --prompt out.")
    if args.html is not None:
        output.refuse_existing_file(args.html, args.overwrite)
    import torch
    from tqdm.auto import tqdm

    from hf_mhc import diagnostics
    from hf_mhc.app import pretrained
    from hf_mhc.app.training import data

    if not pretrained.has_mhc(args.model):
        raise ValueError(f"{args.model!r} has no mHC to inspect. Give a model from hf-mhc train or hf-mhc retrofit.")
    if args.data is not None:
        texts = data.first_rows(data.load_texts(args.data, args.template, args.split, args.subset), args.max_rows)
    model, tokenizer = _load(args)
    batches: Any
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
    from hf_mhc.integrations import hub

    return f"Pushed to {hub.push_folder(args.dir, args.repo, args.private or None)}"


def bench(args: argparse.Namespace) -> Result:
    if args.rounds < 2:
        raise ValueError("A spread needs 2 rounds or more. Raise --rounds.")
    import torch
    from accelerate import PartialState

    from hf_mhc.app.bench import BENCHMARKS, Settings

    torch.set_num_threads(args.threads or torch.get_num_threads())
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
    names = args.only or (BENCHMARKS if settings.options.get("connection", "streams") == "streams" else whole_model)
    return [figure._asdict() for name in names for figure in BENCHMARKS[name](settings)]


def _options(args: argparse.Namespace) -> dict[str, Any]:
    known = {name for kind in options.KINDS for name in options.fields(kind)}
    return options.validate({name: value for name, value in vars(args).items() if name in known})


def _load(args: argparse.Namespace) -> tuple[Any, Any]:
    from accelerate import PartialState

    from hf_mhc.app import pretrained

    model = pretrained.load_any(args.model, **{} if args.dtype == "auto" else {"dtype": args.dtype})
    return model.to(PartialState().device), pretrained.load_tokenizer(args.model)
