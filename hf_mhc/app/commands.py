"""One function for each command, which returns what is to be printed.

Each imports its libraries only after checking its arguments, so that `--help` and mistakes get an answer at once.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import shutil
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_mhc import options
from hf_mhc.app import output
from hf_mhc.app.recipe import DataSource, load_recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from hf_mhc.app.data.corpus import Corpus
    from hf_mhc.app.data.sequences import Sequences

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

    if pretrained.has_mhc(args.base):
        raise ValueError(f"{args.base!r} already has mHC. Use it as it is, or retrofit its plain base model.")
    model_class = pretrained.mhc_class(args.base, keep_vision=True)
    model = model_class.from_pretrained(args.base, dtype=args.dtype, **chosen)
    tokenizer = pretrained.load_tokenizer(args.base)
    with output.locked(args.out), output.staged(args.out, replaces_result=True) as scratch:
        model.save_pretrained(scratch)
        pretrained.save_preprocessors(model, tokenizer, scratch)
    return f"Saved the mHC model in {args.out}"


def train(args: argparse.Namespace) -> Result:
    recipe = load_recipe(args.recipe, args.overrides)
    from accelerate import PartialState

    from hf_mhc.app.training import job

    metrics = job.train(recipe, args.overwrite)
    state = PartialState()
    state.wait_for_everyone()
    state.destroy_process_group()
    return metrics if state.is_main_process else None


def preview(args: argparse.Namespace) -> Result:
    recipe = load_recipe(args.recipe, args.overrides, may_compare=True)
    from hf_mhc.app.training import preview

    report = preview.preview(recipe, args.rows)
    return report if args.json else preview.as_text(report)


def compare(args: argparse.Namespace) -> Result:
    from hf_mhc.app.comparison.plan import load_plan

    plan = load_plan(args.recipe, args.overrides)
    from hf_mhc.app.comparison import job, report

    if (table := job.compare(plan)) is None:
        return None
    verdict = (plan.folder / job.VERDICT).read_text(encoding="utf-8").rstrip()
    if args.json:
        print(verdict, file=sys.stderr)
        return str(table.to_json(orient="records"))
    return f"{report.as_text(table)}\n\n{verdict}"


def evaluate(args: argparse.Namespace) -> Result:
    from hf_mhc.app.data.sequences import refuse_leaks
    from hf_mhc.app.training import evaluation

    if args.isolate_documents and not args.pack:
        raise ValueError("--isolate-documents is for packed data. Add --pack, or remove it.")
    corpora = _corpora(args)
    model, tokenizer = _load(args)
    if args.isolate_documents:
        refuse_leaks(model)
    tokens = _sequences(args, corpora, model, tokenizer, args.pack, args.isolate_documents)
    losses = evaluation.mean_losses(model, tokens, args.batch_size)
    return evaluation.figures(losses["eval_loss"], tokens, tokenizer) | losses | {"rows": len(tokens.order)}


def generate(args: argparse.Namespace) -> Result:
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text to continue.")
    if args.system is not None and not args.chat:
        raise ValueError("--system only applies to a chat. Add --chat.")
    from transformers import set_seed

    from hf_mhc.app import pretrained

    model, tokenizer = _load(args)
    set_seed(args.seed)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    if not args.chat:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    elif tokenizer.chat_template is None:
        raise ValueError(f"{args.model!r} has no chat template. Leave --chat out, or train with data.chat_template.")
    else:
        texts = {"system": args.system, "user": args.prompt}
        turns = [{"role": role, "content": text} for role, text in texts.items() if text]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    inputs = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask") if name in inputs}
    length = inputs["input_ids"].shape[1]
    max_positions = pretrained.learned_positions(model.config) or math.inf
    pretrained.check_positions(model.config, length, "Shorten the prompt")
    [tokens] = model.generate(**inputs, max_new_tokens=min(args.max_new_tokens, max_positions - length + 1), **sampling)
    if len(tokens) > max_positions:
        print(
            f"The text ends here, because the model has positions for only {max_positions:,} tokens.", file=sys.stderr
        )
    return str(tokenizer.decode(tokens[length:] if args.chat else tokens, skip_special_tokens=True))


def inspect(args: argparse.Namespace) -> Result:
    if not args.prompt:
        raise ValueError("The prompt is empty. Give some text, or leave --prompt out.")
    if args.html is not None:
        output.refuse_existing_file(args.html, args.overwrite)
    import torch
    from tqdm.auto import tqdm

    from hf_mhc import diagnostics, native
    from hf_mhc.app import pretrained

    if not pretrained.has_mhc(args.model) and not native.is_native(pretrained.model_type(args.model)):
        raise ValueError(f"{args.model!r} has no mHC to inspect. Give a model from hf-mhc train or hf-mhc retrofit.")
    corpora = _corpora(args)
    model, tokenizer = _load(args)
    batches: Iterable[torch.Tensor]
    if args.data is None:
        batches = [tokenizer(args.prompt, return_tensors="pt").input_ids]
        pretrained.check_positions(model.config, len(tokenizer.encode(args.prompt)), "Shorten the prompt")
    else:
        rows = _sequences(args, corpora, model, tokenizer)
        indices = tqdm(range(len(rows)), desc="Inspecting", leave=False)
        batches = (torch.tensor(rows[index]["input_ids"], dtype=torch.long)[None] for index in indices)
    text = ", ".join(args.data) if args.data else args.prompt
    report = dataclasses.replace(diagnostics.inspect(model, batches, tokenizer=tokenizer), model=args.model, text=text)
    if args.html is not None:
        output.write_file(args.html, report.to_html())
    return report.to_dict() if args.json else str(report)


def export(args: argparse.Namespace) -> Result:
    from hf_mhc.app import exporting

    return exporting.export(args.model, args.out, args.format, args.overwrite)


def push(args: argparse.Namespace) -> Result:
    from hf_mhc.integrations import hub

    commit = hub.push(args.dir, hub.Destination(args.repo, args.private or None, revision=args.revision))
    return f"Pushed to {commit.repo_url}"


def bench(args: argparse.Namespace) -> Result:
    if args.rounds < 2:
        raise ValueError("Measuring the spread of a timing needs 2 rounds or more. Raise --rounds.")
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
    names = ["train", "prefill", "decode", "memory"]
    if settings.is_native and settings.options:
        raise ValueError(f"{args.model!r} has hyper-connections of its own, which take no options. Leave them out.")
    if settings.options.get("connection", "streams") == "streams":
        names += ["sublayer"] if settings.is_native else ["sublayer", "scaling"]
    names = args.only or names
    return [figure._asdict() for name in names for figure in BENCHMARKS[name](settings)]


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the mHC options that were given as flags, validated."""
    known = {name for kind in options.KINDS for name in options.fields(kind)}
    return options.validate({name: value for name, value in vars(args).items() if name in known})


def _corpora(args: argparse.Namespace) -> list[Corpus]:
    from hf_mhc.app.data.corpus import Corpus

    shared = {name: getattr(args, name) for name in ("subset", "split", "template", "documents")}
    return [Corpus(DataSource(source=name, **shared), args.loss_on == "replies") for name in args.data or ()]


def _sequences(
    args: argparse.Namespace,
    corpora: list[Corpus],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    pack: bool = False,
    isolate_documents: bool = False,
) -> Sequences:
    """Tokenize the corpora into sequences, as the data flags say, and check that they fit the model."""
    from hf_mhc.app import pretrained
    from hf_mhc.app.data import corpus, encoding, sequences

    documents = corpus.tokenized(corpora, encoding.Encoder(tokenizer, args.loss_on == "replies"), args.max_rows)
    tokens = sequences.Sequences(documents, sequences.SequenceFormat(args.max_length, pack, isolate_documents))
    longest = int(max(stop - start for start, stop in tokens.ranges))
    pretrained.check_positions(model.config, longest, "Lower --max-length")
    tokens.warn()
    return tokens


def _load(args: argparse.Namespace) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model, on the default device, and its tokenizer."""
    from accelerate import PartialState

    from hf_mhc.app import pretrained

    settings = {} if args.dtype == "auto" else {"dtype": args.dtype}
    model = pretrained.load_any(args.model, **settings)
    return model.to(PartialState().device), pretrained.load_tokenizer(args.model)
