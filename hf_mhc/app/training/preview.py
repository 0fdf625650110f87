"""`hf-mhc preview`: show what a recipe would train on, without loading any weights."""

import itertools
from typing import Any

import peft
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_mhc.app import pretrained
from hf_mhc.app.cluster import corpus_size, estimate, layout
from hf_mhc.app.data.encoding import IGNORED_LABEL
from hf_mhc.app.data.sequences import Row, Sequences, warn_of_omissions
from hf_mhc.app.output import printable
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import model
from hf_mhc.app.training.data import RecipeData
from hf_mhc.app.training.defaults import with_defaults
from hf_mhc.app.training.run import arguments
from hf_mhc.connections.base import roles_of

_OPEN, _CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_MOST_PASSES = 4


def preview(recipe: Recipe, count: int) -> dict[str, Any]:
    """Return the first `count` sequences, and the sizes of the data, the model and the run."""
    args = arguments(recipe, layout.planned_arguments(recipe))
    recipe = with_defaults(recipe)
    model.prepare(recipe)
    data = RecipeData(recipe, args)
    train = data.train
    skeleton = model.skeleton(recipe, data.tokenizer)
    pretrained.check_positions(skeleton.config, data.longest)
    if isinstance(train, Sequences):
        rows = [train[index] for index in range(min(count, len(train)))]
        sizes = _sizes(train)
    else:
        rows = list(itertools.islice(train, count))
        sizes = dict.fromkeys(_sizes(data.held_out))  # A streaming dataset reports the same keys, as not counted.
        warn_of_omissions(train.counts)
    files = [corpus.files for corpus in (*data.corpora, *data.eval_corpora)]
    steps = data.steps(args, recipe.training.get("max_tokens"))
    tokens = round(steps * data.tokens_per_step(args))
    passes = tokens / train.tokens if isinstance(train, Sequences) else corpus_size.passes(train, tokens)

    def build(variant: Recipe, changes: dict[str, int]) -> PreTrainedModel:
        lora = peft.LoraConfig(**variant.lora) if variant.tune == "lora" else None
        return model.set_to_train(model.skeleton(variant, data.tokenizer, changes), variant, lora)

    length = data.tokens_per_step(args) / layout.global_batch_size(args)
    return {
        "examples": [_spans(row, data.tokenizer) for row in rows],
        "read": [part for each in files for part in each.parts if isinstance(part, str)],
        "passed_over": {name: reason for each in files for name, reason in each.skipped.items()},
        "files": sum(isinstance(part, str) for corpus in data.corpora for part in corpus.files.parts),
        **sizes,
        "dropped_rows": train.counts["dropped"] if isinstance(train, Sequences) else None,
        **{f"held_out_{name}": size for name, size in _sizes(data.held_out).items()},
        "parameters": sum(parameter.numel() for parameter in skeleton.parameters()),
        "connection_parameters": sum(parameter.numel() for parameter in roles_of(skeleton)),
        "steps": steps,
        "tokens_a_step": round(data.tokens_per_step(args)),
        "tokens_in_the_run": tokens,
        "passes_over_the_data": passes and round(passes, 2),
        **estimate.flops_and_memory(recipe, args, build, tokens, length, data.longest),
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [f"Sequences as the model gets them. The loss is on the tokens within {_OPEN} and {_CLOSE}.", ""]
    for number, spans in enumerate(report["examples"], 1):
        marked = "".join(f"{_OPEN}{span['text']}{_CLOSE}" if span["scored"] else span["text"] for span in spans)
        lines += [f"{number}. {printable(marked)}", ""]
    for name, value in report.items():
        if not isinstance(value, list | dict):
            shown = "not counted" if value is None else f"{value:,}"
            lines.append(f"{name.replace('_', ' ')}: {shown}")
    if (passes := report["passes_over_the_data"] or 0) > _MOST_PASSES:
        lines += ["", f"The run repeats its data {passes:,.0f} times. To avoid that, shorten it or give more data."]
    return "\n".join(lines)


def _sizes(sequences: Sequences) -> dict[str, Any]:
    return {
        "rows": sequences.counts["rows"],
        "sequences": len(sequences),
        "tokens": sequences.tokens,
        "cut_rows": sequences.counts["cut"],
        "cut_tokens": sequences.counts["cut_tokens"],
        "rows_without_a_reply": sequences.counts["without_reply"],
    }


def _spans(row: Row, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """Divide a sequence into spans of tokens that are all scored or all not. The first token is never scored."""
    ids = row["input_ids"].tolist()
    labels = [IGNORED_LABEL, *row["labels"][1:].tolist()]
    spans = []
    start, shown = 0, ""
    for is_scored, group in itertools.groupby(labels, lambda label: label != IGNORED_LABEL):
        stop = start + len(list(group))
        # The whole prefix is decoded, because a span that is decoded by itself could lose its first space.
        text = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        text = text.rstrip("\N{REPLACEMENT CHARACTER}") if stop < len(ids) else text
        spans.append({"text": text[len(shown) :], "input_ids": ids[start:stop], "scored": is_scored})
        start, shown = stop, text
    return spans
