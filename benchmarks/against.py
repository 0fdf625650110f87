"""Time this checkout and another in turns on the CPU, each against the plain model. It prints a table as CSV."""

import argparse
import dataclasses
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas
import torch

import hf_mhc
from benchmarks import relay  # The other checkout's processes import this file too, with their own `relay`.
from hf_mhc.app.bench import Figure, Settings
from hf_mhc.app.bench.measure import order_in_turn
from hf_mhc.app.bench.model import decoding, prefill_work, training_work

HERE = Path(__file__).resolve().parents[1]
NARROW = str(HERE / "benchmarks/qwen3-narrow.json")


def compare(checkouts: dict[str, Path], model: str, rounds: int) -> Iterator[tuple[str, int, Figure]]:
    """Each figure with its model and threads."""
    settings = Settings(
        model, torch.device("cpu"), new_tokens=1, rounds=rounds, variants={name: {} for name in checkouts}
    )
    yield from in_decoding(checkouts, dataclasses.replace(settings, variants={"mHC": {}}, rounds=15, turns=3), rounds)
    torch.set_num_threads(1)
    for measure, prepare, name, turns in (
        ("prefill", prefill_work, model, 4),
        ("training step", training_work, model, 2),
        ("training step", training_work, NARROW, 15),
    ):
        figures = relay.relay(measure, prepare, dataclasses.replace(settings, model=name, turns=turns), checkouts)
        yield from ((name, 1, figure) for figure in figures[1:])


def in_decoding(checkouts: dict[str, Path], settings: Settings, rounds: int) -> Iterator[tuple[str, int, Figure]]:
    """Decoding depends on where the weights lie, so each checkout shares them with a plain model in its own process."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as other, ProcessPoolExecutor(1, spawn) as own:
        workers = dict(zip(checkouts, (other, own), strict=True))
        for name, folder in checkouts.items():
            with relay.from_checkout(folder):
                if (found := workers[name].submit(_checkout).result()) != folder:
                    raise SystemExit(
                        f"A process for {folder} has imported hf_mhc from {found}. Give a checkout's root."
                    )
        for threads in (1, 2):
            figures: dict[str, list[Figure]] = {name: [] for name in checkouts}
            for index in range(rounds):
                for name in order_in_turn(list(checkouts), index):
                    figures[name].append(workers[name].submit(_decode, settings, threads).result())
            for name, each in figures.items():
                low, median, high = statistics.quantiles([figure.ratio for figure in each], n=4, method="inclusive")
                value = statistics.median(figure.value for figure in each)
                yield settings.model, threads, Figure("decoding", name, value, "ms", median, low, high)


def _checkout() -> Path:
    return Path(hf_mhc.__file__).resolve().parents[1]


def _decode(settings: Settings, threads: int) -> Figure:
    torch.set_num_threads(threads)
    return decoding(settings)[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the other checkout's root")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a checkpoint, or a config's JSON file")
    parser.add_argument("--rounds", type=int, default=3, help="2 or more")
    args = parser.parse_args()
    results = compare({"other": args.checkout.resolve(), "this": HERE}, args.model, args.rounds)
    rows = [{"model": Path(model).name, "threads": threads, **figure._asdict()} for model, threads, figure in results]
    pandas.DataFrame(rows).to_csv(sys.stdout, index=False, float_format="%.3f")
