"""Every kind of connection on SmolLM2-135M: what it costs, and what it learns."""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import hf_mhc
from benchmarks.relay import relay
from benchmarks.tables import write_rows
from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.measure import race
from hf_mhc.app.bench.model import training_work
from hf_mhc.app.bench.settings import move
from hf_mhc.app.recipe import load_recipe
from hf_mhc.app.training import job
from hf_mhc.app.training.data import Data
from hf_mhc.app.training.run import arguments
from hf_mhc.connections import Connection
from hf_mhc.diagnostics import Recorder

MODEL, CPU = "HuggingFaceTB/SmolLM2-135M", torch.device("cpu")
RECIPE = Path(__file__).parents[1] / "recipes/smollm2-135m/gsm8k.yaml"
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"manifold": name} for name in ("sinkhorn", "permutations", "simplex", "identity", "unconstrained")},
    "grouped": {"connection": "grouped"},
    "learned boundary": {"boundary": "learned"},
    "static": {"dynamic": False},
    "history": {"connection": "history"},
    "history, softmax": {"connection": "history", "manifold": "softmax"},
}
_AT_ONCE = 3  # Each contender's process holds a few GiB.


def times() -> Iterator[dict[str, Any]]:
    torch.set_num_threads(2)
    for first in range(0, len(VARIANTS), _AT_ONCE):
        settings = Settings(MODEL, CPU, rounds=5, turns=3, variants=dict([*VARIANTS.items()][first : first + _AT_ONCE]))
        yield from (figure._asdict() for figure in relay("training step", training_work, settings))
    yield from (figure._asdict() for figure in (*_pruning(), *_diagnostics()))


def _pruning() -> list[Figure]:
    """History connections in inference, with none, two or all of the three earlier states at a weight of zero."""
    models = {}
    for zeros in (0, 2, 3):
        model = models[f"{zeros} of 3 pruned"] = hf_mhc.MHCForCausalLM.from_pretrained(
            MODEL, connection="history", dtype=torch.float32
        )
        for name, logits in model.named_parameters():
            if name.endswith("bias_res"):
                logits.data[1 : 4 - zeros] = 0.02
    states, ids = tuple(torch.randn(4, 1, 512, 576)), torch.arange(512)[None]
    alone = {name: functools.partial(_skip, model.model.layers[-1].ffn_hc, states) for name, model in models.items()}
    whole = {name: functools.partial(model, ids, logits_to_keep=1) for name, model in models.items()}
    with torch.no_grad():
        return race("one history connection", alone, 200, CPU) + race("history prefill", whole, 15, CPU)


def _skip(connection: Connection, states: tuple[torch.Tensor, ...]) -> None:
    hidden, pending = connection(states)
    connection.write(pending, hidden)


def _diagnostics() -> list[Figure]:
    """Forward and backward, as on a step that is logged and on one that is not."""
    model, ids = hf_mhc.MHCForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train(), torch.arange(512)[None]
    for module in model.modules():
        if isinstance(module, Connection):
            move(module)

    def step(is_recorded: bool) -> None:
        with Recorder(model, once=True) if is_recorded else contextlib.nullcontext():
            model(ids, labels=ids).loss.backward()
        model.zero_grad()

    return race("diagnostics", {"off": lambda: step(False), "recorded": lambda: step(True)}, 15, CPU)


def learning(overrides: list[str]) -> Iterator[dict[str, Any]]:
    for name, options in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            own = [f"training.output_dir={folder}", *(f"model.mhc.{key}={value}" for key, value in options.items())]
            own += ["model.mhc.channel_gains=false", "training.save_strategy=no"]
            recipe = load_recipe(RECIPE, [*overrides, *own])
            metrics = job.train(recipe)
            held_out = Data(recipe, arguments(recipe)).held_out
            rows = (torch.tensor(held_out[index]["input_ids"], dtype=torch.long) for index in range(8))
            report = hf_mhc.inspect(hf_mhc.MHCForCausalLM.from_pretrained(folder), rows)
        kept = {key: metrics[key] for key in ("trained_parameters", "eval_loss_before", "eval_loss")}
        yield {"variant": name, **kept, "verdict": report.verdict, **report.summary}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["time", "learning"])
    parser.add_argument("out", type=Path, help="a CSV file")
    parser.add_argument("overrides", nargs="*", help="for the GSM8K recipe, as key=value")
    args = parser.parse_args()
    write_rows(times() if args.measure == "time" else learning(args.overrides), args.out, "%.5g")
