"""The arguments of each command."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hf_mhc import options
from hf_mhc.app import commands
from hf_mhc.app.check_kernels import check_kernels

_BENCHMARK_MODEL = "HuggingFaceTB/SmolLM2-135M"
_BENCHMARKS = ("train", "prefill", "decode", "memory", "sublayer", "scaling")
_SOURCE = "a file, a folder, a glob or a Hub data set"
_SAMPLE_TEXT = "The ferry leaves at nine and takes 45 minutes. If it is 10 minutes late, when does it reach the island?"

_DTYPES = ("float32", "bfloat16", "float16")

AddArgument = Callable[..., argparse.Action]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def early_parser() -> argparse.ArgumentParser:
    """Return a parser of the flags that all commands share, which are read first because plugins add further flags."""
    parser = argparse.ArgumentParser(prog="hf-mhc", add_help=False, allow_abbrev=False)
    parser.add_argument("--traceback", action="store_true", help="show the Python traceback of an error")
    summary = "a module or a .py file that registers a kind of connection or a manifold"
    parser.add_argument("--plugin", action="append", default=[], metavar="MODULE", help=summary)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first flag, so those after it are among the unknown arguments.
    if rest and ("overrides" not in args or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    return args


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-mhc", description="Hyper-connections for pretrained language models.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    shared: dict[str, dict[str, Any]] = {
        "model": {"help": "a Hub name or a folder, of a plain model, an mHC model or an adapter"},
        "recipe": {"type": Path, "help": "a YAML file"},
        "overrides": {"nargs": "*", "default": [], "metavar": "key=value", "help": "such as training.max_steps=100"},
        "--dtype": {"default": "auto", "choices": ["auto", *_DTYPES], "help": "default: auto, the checkpoint's own"},
        "--json": {"action": "store_true", "help": "print the figures as JSON"},
        "--overwrite": {"action": "store_true", "help": "replace an earlier result"},
    }

    def command(function: Callable[[argparse.Namespace], object], summary: str, *arguments: str) -> AddArgument:
        """Add a command named after `function`, with some of the `shared` arguments, and return its `add_argument`."""
        name = function.__name__.replace("_", "-")
        sub = subparsers.add_parser(name, help=summary, description=summary, parents=[early_parser()])
        sub.set_defaults(command=function)
        for argument in arguments:
            sub.add_argument(argument, **shared[argument])
        return sub.add_argument

    command(commands.recipes, "Write the example recipes and their data into ./recipes.", "--overwrite")

    summary = "Add mHC to a pretrained model, and save it."
    add = command(commands.retrofit, summary, "--dtype", "--overwrite")
    add("base", help="a Hub name or a folder")
    add("out", type=Path, help="the folder for the result")
    _add_options(add)

    command(commands.train, "Train from a recipe.", "recipe", "overrides", "--json", "--overwrite")
    summary = "Show a recipe's data as the model gets it, and the size of its run. No weights are loaded."
    add = command(commands.preview, summary, "recipe", "overrides", "--json")
    add("--rows", type=_positive, default=3, help="how many sequences to show; default: 3")
    summary = (
        "Train a recipe with and without mHC, over several seeds, and give a verdict. "
        "For a fair one, add compare.tune_rates=true compare.equal_time=true."
    )
    command(commands.compare, summary, "recipe", "overrides", "--json")

    add = command(commands.evaluate, "Measure the loss per token on some text.", "model", "--dtype", "--json")
    add("--data", required=True, action="append", help=f"{_SOURCE}; it may be given again")
    _add_data_arguments(add, max_rows=None)
    add("--pack", action="store_true", help="join the texts into sequences of --max-length")
    add("--isolate-documents", action="store_true", help="with --pack, keep attention inside each text")
    add("--batch-size", type=_positive, default=1, help="default: 1")

    add = command(commands.generate, "Continue a prompt.", "model", "--dtype")
    add("prompt", help="the text to continue")
    add("--chat", action="store_true", help="take the prompt as a user's turn, and print the reply")
    add("--system", help="with --chat, the system prompt")
    add("--max-new-tokens", type=_positive, default=64, help="default: 64")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--seed", type=int, default=0, help="the seed for sampling; default: 0")

    summary = "Show what a model's connections have learned."
    add = command(commands.inspect, summary, "model", "--dtype", "--json", "--overwrite")
    add("--prompt", default=_SAMPLE_TEXT, help="the text to run; default: a short sample")
    add("--data", action="append", help=f"in place of the prompt: {_SOURCE}")
    _add_data_arguments(add, max_rows=32)
    add("--html", type=Path, metavar="FILE", help="also write a page of heat maps and curves")

    summary = "Write a model for ONNX Runtime or for MLX, and check it against PyTorch."
    add = command(commands.export, summary, "model", "--overwrite")
    add("out", type=Path, help="the folder for the model and the tokenizer")
    add("--format", default="onnx", choices=["onnx", "mlx"], help="default: onnx")

    add = command(commands.push, "Upload a saved mHC model to the Hub, with a model card.")
    add("dir", type=Path, help="the folder of the saved model")
    add("repo", help="such as your-name/your-model")
    add("--private", action="store_true", help="make a new repository private, and refuse a public one")
    add("--revision", metavar="BRANCH", help="the branch to push to, which is made if it is new; default: main")

    add = command(commands.bench, "Measure what mHC costs on this machine, against the plain model.", "--json")
    add("model", nargs="?", default=_BENCHMARK_MODEL, help="a plain model, or a config's JSON file for random weights")
    add("--only", nargs="+", choices=_BENCHMARKS, help="the benchmarks to run; default: all that apply")
    add("--dtype", default="float32", choices=_DTYPES)
    add("--threads", type=_positive, help="the number of CPU threads; default: PyTorch's")
    add("--tokens", type=_positive, default=512, help="the sequence length for timing; default: 512")
    add("--batch-size", type=_positive, default=1, help="default: 1")
    add("--memory-tokens", type=_positive, default=2048, help="the sequence length for measuring memory; default: 2048")
    add("--rounds", type=_positive, default=15, help="how often each timing is repeated; default: 15")
    add("--lora", action="store_true", help="give both models LoRA of rank 8, and freeze the base")
    add("--reference", action="store_true", help="also run the reference backend; compiling it needs a C++ compiler")
    _add_options(add)

    summary = "Check the kernels against plain PyTorch on this machine's device. Exits with 1 if they differ."
    add = command(check_kernels, summary)
    add("--device", help="such as cuda:1; default: the first accelerator, or else the CPU")
    add("--dtype", nargs="+", default=["bfloat16", "float32"], choices=_DTYPES, help="default: bfloat16 float32")
    add("--width", type=_positive, help="the model's hidden size; default: 2048 on a GPU, and 96 on a CPU")
    add("--connection", default="streams", choices=("streams", "grouped"), help="default: streams")
    add("--expansion-rate", type=_positive, help="the number of streams; default: 4, and 2 for grouped")
    return parser


def _add_data_arguments(add: AddArgument, max_rows: int | None) -> None:
    add("--template", default="{text}", help="how a row's columns make a text; default: {text}")
    documents = ["lines", "paragraphs", "files"]
    add("--documents", default="lines", choices=documents, help="what counts as one row of a .txt; default: lines")
    add("--loss-on", default="all", choices=["all", "replies"], help="which tokens are scored; default: all")
    add("--split", default="test", help="the split of a Hub data set or a folder; default: test")
    add("--subset", help="the subset (config name) of a Hub data set")
    add("--max-length", type=_positive, default=512, help="in tokens; default: 512")
    add("--max-rows", type=_positive, default=max_rows, help=f"use only the first rows; default: {max_rows or 'all'}")


def _add_options(add: AddArgument) -> None:
    """Add a flag for each mHC option, including those of plugins."""
    fields = {name: field for kind in options.KINDS for name, field in options.fields(kind).items()} | options.BUILT_IN
    for name, field in fields.items():
        parser = {"integer": int, "number": float}.get(options.schema(field).get("type", ""), str)
        is_switch = isinstance(field.default, bool)
        kind = {"action": argparse.BooleanOptionalAction} if is_switch else {"type": parser, "metavar": "VALUE"}
        summary = f"{field.description or options.allowed(field)}; default: {field.default}".replace("%", "%%")
        add(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=summary, **kind)
