"""The `hf-mhc` command."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas
import torch
from accelerate import PartialState
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from hf_mhc import bench, diagnostics, options
from hf_mhc.integrations import hub
from hf_mhc.models import MHCForCausalLM, loading
from hf_mhc.training import data, evaluation, output, run
from hf_mhc.training.recipe import load_recipe

Result = str | dict[str, Any] | list[dict[str, Any]] | None

_BENCHMARK_MODEL = "HuggingFaceTB/SmolLM2-135M"
_SAMPLE_TEXT = "The ferry leaves at nine and takes 45 minutes. If it is 10 minutes late, when does it reach the island?"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first flag.
    if rest and ("overrides" not in args or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    try:
        # Standard output carries the result alone.
        with contextlib.redirect_stdout(sys.stderr):
            result = args.command(args)
    except KeyboardInterrupt:
        print("hf-mhc: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if args.traceback:
            raise
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        print(f"hf-mhc: error: {kind}{error}", file=sys.stderr)
        return 1
    if result is None:
        pass
    elif isinstance(result, str):
        print(result)
    elif args.json:
        print(json.dumps(result))
    elif isinstance(result, list):
        print(pandas.DataFrame(result).to_string(index=False, float_format="{:.3f}".format))
    else:
        for name, value in result.items():
            print(f"{name}: {value:.5g}" if isinstance(value, float) else f"{name}: {value}")
    return 0


def _retrofit(args: argparse.Namespace) -> Result:
    chosen = _options(args)
    output.refuse_occupied(args.out, args.overwrite)
    if loading.is_mhc_checkpoint(args.base):
        raise ValueError(f"{args.base!r} already has mHC. Use it as it is, or retrofit its plain base model.")
    model = MHCForCausalLM.from_pretrained(args.base, dtype=args.dtype, **chosen)
    tokenizer = AutoTokenizer.from_pretrained(args.base)
    with output.staged(args.out) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    return f"Saved the mHC model in {args.out}"


def _train(args: argparse.Namespace) -> Result:
    metrics = run.train(load_recipe(args.recipe, args.overrides), args.overwrite)
    state = PartialState()
    state.wait_for_everyone()
    state.destroy_process_group()
    return metrics if state.is_main_process else None


def _compare(args: argparse.Namespace) -> Result:
    from hf_mhc import comparison  # Matplotlib and SciPy are slow to import.

    table = comparison.compare(comparison.load_plan(args.recipe, args.overrides))
    if args.json:
        return str(table.to_json(orient="records"))
    return str(table.to_string(index=False, float_format="{:.4f}".format))


def _evaluate(args: argparse.Namespace) -> Result:
    texts = data.first_rows(data.load_texts(args.data, args.template, args.split, args.subset), args.max_rows)
    model, tokenizer = _load(args)
    loss = evaluation.mean_loss(model, data.tokenize(texts, tokenizer, args.max_length, args.pack), args.batch_size)
    return {"eval_loss": loss, "perplexity": math.exp(loss), "rows": len(texts)}


def _generate(args: argparse.Namespace) -> Result:
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text to continue.")
    model, tokenizer = _load(args)
    set_seed(args.seed)
    inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens, **sampling)
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def _inspect(args: argparse.Namespace) -> Result:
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
        args.html.parent.mkdir(parents=True, exist_ok=True)
        args.html.write_text(report.to_html(), encoding="utf-8")
    return report.to_dict() if args.json else str(report)


def _push(args: argparse.Namespace) -> Result:
    return f"Pushed to {hub.push_folder(args.dir, args.repo, args.private or None)}"


def _bench(args: argparse.Namespace) -> Result:
    if args.rounds < 2:
        raise ValueError("A spread needs 2 rounds or more. Raise --rounds.")
    torch.set_num_threads(args.threads)
    settings = bench.Settings(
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
    names = args.only or (whole_model if settings.options.get("connection") == "history" else bench.BENCHMARKS)
    return [figure._asdict() for name in names for figure in bench.BENCHMARKS[name](settings)]


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return options.validate({name: value for name, value in vars(args).items() if name in options.DEFAULTS})


def _load(args: argparse.Namespace) -> tuple[Any, Any]:
    loader = MHCForCausalLM if loading.is_mhc_checkpoint(args.model) else AutoModelForCausalLM
    chosen = {} if args.dtype == "auto" else {"dtype": args.dtype}
    model = loader.from_pretrained(args.model, trust_remote_code=False, **chosen)
    return model.to(PartialState().device), AutoTokenizer.from_pretrained(args.model)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-mhc", description="Hyper-connections for pretrained language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    shared: dict[str, dict[str, Any]] = {
        "model": {"help": "a Hub name or a folder; plain, mHC or an adapter"},
        "recipe": {"type": Path, "help": "a YAML file"},
        "overrides": {"nargs": "*", "default": [], "metavar": "key=value", "help": "such as training.max_steps=100"},
        "--dtype": {"default": "auto", "choices": ["auto", "float32", "bfloat16", "float16"]},
        "--json": {"action": "store_true", "help": "print the figures as JSON"},
        "--overwrite": {"action": "store_true", "help": "replace an earlier result"},
        "--traceback": {"action": "store_true", "help": "show where an error arose"},
    }

    def command(function: Any, summary: str, *arguments: str) -> Any:
        sub = commands.add_parser(function.__name__.lstrip("_"), help=summary, description=summary)
        sub.set_defaults(command=function)
        for name in (*arguments, "--traceback"):
            sub.add_argument(name, **shared[name])
        return sub.add_argument

    add = command(_retrofit, "Give a pretrained model mHC, and save it.", "--dtype", "--overwrite")
    add("base", help="a Hub name or a folder")
    add("out", type=Path, help="the folder for the result")
    _add_options(add)

    command(_train, "Train from a recipe.", "recipe", "overrides", "--json", "--overwrite")
    command(_compare, "Train a recipe with and without mHC, over several seeds.", "recipe", "overrides", "--json")

    add = command(_evaluate, "Measure the loss per token on some text.", "model", "--dtype", "--json")
    add("--data", required=True, help="a file, or a Hub data set")
    _add_data_arguments(add, max_rows=None)
    add("--pack", action="store_true", help="join the texts into blocks of --max-length")
    add("--batch-size", type=_positive, default=1)

    add = command(_generate, "Continue a prompt.", "model", "--dtype")
    add("prompt")
    add("--max-new-tokens", type=_positive, default=64)
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--seed", type=int, default=0)

    add = command(
        _inspect, "Show what a model's connections have learned.", "model", "--dtype", "--json", "--overwrite"
    )
    add("--prompt", default=_SAMPLE_TEXT, help="the text to run; default: a short sample")
    add("--data", help="a file or a Hub data set, in place of the prompt")
    _add_data_arguments(add, max_rows=32)
    add("--html", type=Path, metavar="FILE", help="also write a page of heat maps and curves")

    add = command(_push, "Upload a saved mHC model to the Hub, with a model card.")
    add("dir", type=Path)
    add("repo", help="such as your-name/your-model")
    add("--private", action="store_true")

    add = command(_bench, "Measure what mHC costs on this machine, against the plain model.", "--json")
    add("model", nargs="?", default=_BENCHMARK_MODEL, help="a plain model, or a config's JSON file for random weights")
    add("--only", nargs="+", choices=list(bench.BENCHMARKS), help="default: all that apply")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    add("--threads", type=_positive, default=torch.get_num_threads())
    for name in ("tokens", "batch_size", "memory_tokens", "rounds"):
        default = getattr(bench.Settings, name)
        add(f"--{name.replace('_', '-')}", type=_positive, default=default, help=f"default: {default}")
    add("--lora", action="store_true", help="give both models LoRA of rank 8, and freeze the base")
    add("--reference", action="store_true", help="also run the reference backend; compiling it needs a C++ compiler")
    _add_options(add)
    return parser


def _add_data_arguments(add: Any, max_rows: int | None) -> None:
    add("--template", default="{text}", help="how a row's columns make a text; default: {text}")
    add("--split", default="test", help="of a Hub data set; default: test")
    add("--subset", help="of a Hub data set")
    add("--max-length", type=_positive, default=512, help="in tokens; default: 512")
    add("--max-rows", type=_positive, default=max_rows, help=f"use only the first rows; default: {max_rows or 'all'}")


def _add_options(add: Any) -> None:
    for name, default in options.DEFAULTS.items():
        kind: Any = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else {"type": type(default)}
        add(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=f"default: {default}", **kind)
