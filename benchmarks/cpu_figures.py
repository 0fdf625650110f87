"""Measure SmolLM2-135M on the CPU, and write `cpu.csv`, `cpu.png` and a `cpu-PART.csv` for each other part."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from benchmarks import floors
from benchmarks.peers import peers
from benchmarks.relay import relay
from benchmarks.tables import write_rows
from hf_mhc.app.bench import BENCHMARKS, Figure, Settings
from hf_mhc.app.bench.model import prefill_work, training_work
from hf_mhc.app.bench.sublayer import sublayer

GROUPED = {"grouped": {"connection": "grouped"}, "with tables": {"connection": "grouped", "boundary": "tables"}}
FP32 = Settings("HuggingFaceTB/SmolLM2-135M", torch.device("cpu"), new_tokens=1, rounds=5, turns=7)
SETUPS = {
    "fp32": dataclasses.replace(FP32, variants={"mHC": {}, "mHC with gains": {"channel_gains": True}}),
    "LoRA": dataclasses.replace(FP32, lora=True),
    "bf16": dataclasses.replace(FP32, dtype=torch.bfloat16),
}
NARROW = dataclasses.replace(
    FP32,
    model=str(Path(__file__).with_name("qwen3-narrow.json")),
    turns=31,
    variants={"mHC": {}, "two unmixed streams": {"manifold": "identity", "expansion_rate": 2}},
)
# The shorter a turn, the more of the machine's drift cancels.
IN_SHORT_TURNS: dict[str, Callable[[Settings], list[Figure]]] = {
    "decode": lambda settings: BENCHMARKS["decode"](dataclasses.replace(settings, turns=61)),
    "prefill": lambda settings: relay("prefill", prefill_work, dataclasses.replace(settings, turns=11)),
    "train": functools.partial(relay, "training step", training_work),
}
WHOLE = [
    ("width 128", NARROW, "train", BENCHMARKS["train"]),
    ("width 128, 8 rows", dataclasses.replace(NARROW, tokens=128, batch_size=8), "train", BENCHMARKS["train"]),
    *((setup, settings, name, run) for setup, settings in SETUPS.items() for name, run in IN_SHORT_TURNS.items()),
]


def rows(setup: str, figures: list[Figure]) -> list[dict[str, Any]]:
    return [{"setup": setup, "threads": torch.get_num_threads(), **figure._asdict()} for figure in figures]


def times(setups: set[str], with_peers: bool) -> Iterator[dict[str, Any]]:
    for threads in (1, 2):
        torch.set_num_threads(threads)
        ceilings = floors.ceilings()
        if with_peers:
            yield from rows("fp32", sublayer(dataclasses.replace(FP32, with_reference=True), peers()))
        for setup, settings, name, run in (each for each in WHOLE if each[0] in setups):
            plain, ours, *others = rows(setup, run(settings))
            least = floors.milliseconds(settings, name, ceilings)
            yield from (plain, ours | {kind: 1 + time / plain["value"] for kind, time in least.items()}, *others)


def memory() -> Iterator[dict[str, Any]]:
    torch.set_num_threads(2)
    yield from rows("fp32", BENCHMARKS["scaling"](FP32))
    yield from rows("fp32", BENCHMARKS["memory"](FP32))
    yield from rows("LoRA", BENCHMARKS["memory"](SETUPS["LoRA"]))


def grouped() -> Iterator[dict[str, Any]]:
    narrow, smollm2 = (dataclasses.replace(each, variants=GROUPED) for each in (NARROW, FP32))
    torch.set_num_threads(1)
    yield from rows("width 128", BENCHMARKS["train"](narrow))
    torch.set_num_threads(2)
    for run in (IN_SHORT_TURNS["train"], IN_SHORT_TURNS["prefill"], BENCHMARKS["memory"]):
        yield from rows("fp32", run(smollm2))


def plot(table: pandas.DataFrame, path: Path) -> None:
    figure = Plot(figsize=(10, 3.6), layout="constrained")
    whole, alone = figure.subplots(1, 2)
    table = table[(table.threads == 1) & (table.unit == "ms")]
    is_alone = table.measure == "one sublayer"
    ours = table[~is_alone & (table.contender == "mHC") & (table.setup != "width 128, 8 rows")]
    _bars(whole, ours.measure + ", " + ours.setup, ours, "Whole model: time against the plain model")
    whole.axvline(1, color="black", linewidth=1)
    _bars(alone, table[is_alone].contender, table[is_alone], "One sublayer: time against hf-mhc")
    figure.supxlabel("One CPU thread. Medians and quartiles; shorter is faster.", fontsize="small")
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, labels: pandas.Series, rows: pandas.DataFrame, title: str) -> None:
    bars = axes.barh(labels, rows.ratio, xerr=[rows.ratio - rows.ratio_low, rows.ratio_high - rows.ratio])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_title(title, fontsize="medium")
    axes.margins(x=0.15)
    axes.invert_yaxis()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=("time", "bf16", "memory", "grouped"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    # Without its instructions, a step in bf16 takes minutes, and says nothing.
    has_bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    parts = [args.only] if args.only else ["time", "memory", "grouped", *(["bf16"] if has_bf16 else [])]
    if "time" in parts:
        in_fp32 = times({setup for setup, *_ in WHOLE} - {"bf16"}, with_peers=True)
        plot(write_rows(in_fp32, args.folder / "cpu.csv", "%.3f"), args.folder / "cpu.png")
    if "memory" in parts:
        write_rows(memory(), args.folder / "cpu-memory.csv", "%.3f")
    if "grouped" in parts:
        write_rows(grouped(), args.folder / "cpu-grouped.csv", "%.3f")
    if "bf16" in parts:
        write_rows(times({"bf16"}, with_peers=False), args.folder / "cpu-bf16.csv", "%.3f")
