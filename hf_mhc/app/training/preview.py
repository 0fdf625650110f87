"""What a recipe would train on, without loading any weights."""

import itertools
from typing import Any

import peft
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_mhc.app import pretrained
from hf_mhc.app.cluster import corpus_size, estimate, layout
from hf_mhc.app.data.encoding import IGNORED_LABEL
from hf_mhc.app.data.sequences import Row, Sequences, warn_of_losses
from hf_mhc.app.recipe import Recipe
from hf_mhc.app.training import model
from hf_mhc.app.training.data import Data
from hf_mhc.app.training.defaults import with_defaults
from hf_mhc.app.training.run import arguments
from hf_mhc.connections.base import roles_of

_OPEN, _CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_MOST_PASSES = 4


def preview(recipe: Recipe, count: int) -> dict[str, Any]:
    """`count` sequences, and the sizes of the data, the model and the run."""
    args, recipe = arguments(recipe, layout.planned_arguments(recipe)), with_defaults(recipe)
    model.prepare(recipe)
    data = Data(recipe, args)
    skeleton, train = model.skeleton(recipe, data.tokenizer), data.train
    pretrained.check_positions(skeleton.config, data.longest)
    if isinstance(train, Sequences):
        rows, sizes = [train[index] for index in range(min(count, len(train)))], _sizes(train)
    else:
        rows, sizes = list(itertools.islice(train, count)), dict.fromkeys(_sizes(data.held_out))
        warn_of_losses(train.losses)
    found = [corpus.found for corpus in (*data.corpora, *data.eval_corpora)]
    steps = data.steps(args, recipe.training.get("max_tokens"))
    tokens = round(steps * data.tokens_a_step(args))
    passes = tokens / train.tokens if isinstance(train, Sequences) else corpus_size.passes(train, tokens)

    def build(variant: Recipe, changes: dict[str, int]) -> PreTrainedModel:
        lora = peft.LoraConfig(**variant.lora) if variant.tune == "lora" else None
        return model.set_to_train(model.skeleton(variant, data.tokenizer, changes), variant, lora)

    length = data.tokens_a_step(args) / layout.sequences_a_step(args)
    return {
        "examples": [_runs(row, data.tokenizer) for row in rows],
        "read": [part for each in found for part in each.parts if isinstance(part, str)],
        "passed_over": {name: reason for each in found for name, reason in each.passed_over.items()},
        "files": sum(isinstance(part, str) for corpus in data.corpora for part in corpus.found.parts),
        **sizes,
        "dropped_rows": train.losses["dropped"] if isinstance(train, Sequences) else None,
        **{f"held_out_{name}": size for name, size in _sizes(data.held_out).items()},
        "parameters": sum(parameter.numel() for parameter in skeleton.parameters()),
        "connection_parameters": sum(parameter.numel() for parameter in roles_of(skeleton)),
        "steps": steps,
        "tokens_a_step": round(data.tokens_a_step(args)),
        "tokens_in_the_run": tokens,
        "passes_over_the_data": passes and round(passes, 2),
        **estimate.needs(recipe, args, build, tokens, length, data.longest),
    }


def as_text(found: dict[str, Any]) -> str:
    lines = [f"Sequences as the model gets them. The loss is on the tokens within {_OPEN} and {_CLOSE}.", ""]
    for number, runs in enumerate(found["examples"], 1):
        marked = "".join(f"{_OPEN}{run['text']}{_CLOSE}" if run["scored"] else run["text"] for run in runs)
        # A control character in the data would act on the terminal.
        lines += [f"{number}. " + "".join(each if each.isprintable() else repr(each)[1:-1] for each in marked), ""]
    for name, value in found.items():
        if not isinstance(value, list | dict):
            lines.append(f"{name.replace('_', ' ')}: {'not counted' if value is None else f'{value:,}'}")
    if (found["passes_over_the_data"] or 0) > _MOST_PASSES:
        lines += ["", f"The run repeats its data {found['passes_over_the_data']:,.0f} times. Is that meant?"]
    return "\n".join(lines)


def _sizes(sequences: Sequences) -> dict[str, Any]:
    return {
        "rows": sequences.losses["rows"],
        "sequences": len(sequences),
        "tokens": sequences.tokens,
        "cut_rows": sequences.losses["cut"],
        "cut_tokens": sequences.losses["cut_tokens"],
        "rows_without_a_reply": sequences.losses["without_reply"],
    }


def _runs(row: Row, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """Stretches of tokens that are all scored, or all not. Nothing predicts the first."""
    ids, labels = row["input_ids"].tolist(), [IGNORED_LABEL, *row["labels"][1:].tolist()]
    runs, start, shown = [], 0, ""
    for is_scored, group in itertools.groupby(labels, lambda label: label != IGNORED_LABEL):
        stop = start + len(list(group))
        # Decoded by itself, a stretch could lose its first space.
        text = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        text = text.rstrip("\N{REPLACEMENT CHARACTER}") if stop < len(ids) else text
        runs.append({"text": text[len(shown) :], "input_ids": ids[start:stop], "scored": is_scored})
        start, shown = stop, text
    return runs
