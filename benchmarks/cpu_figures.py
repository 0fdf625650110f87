"""Measure SmolLM2-135M on the CPU, and write `cpu.csv` and `cpu.png` to the folder that is named."""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from benchmarks.peers import peers
from hf_mhc.app.bench import BENCHMARKS, Figure, Settings
from hf_mhc.app.bench.sublayer import sublayer

FP32 = Settings("HuggingFaceTB/SmolLM2-135M", torch.device("cpu"), rounds=11)
SETUPS = {
    "fp32": FP32,
    "LoRA": dataclasses.replace(FP32, lora=True),
    "bf16": dataclasses.replace(FP32, dtype=torch.bfloat16),
}


def measure() -> Iterator[tuple[str, int, list[Figure]]]:
    for threads in (1, 2):
        torch.set_num_threads(threads)
        yield "fp32", threads, sublayer(dataclasses.replace(FP32, with_reference=True), peers(FP32.device))
        for setup, settings in SETUPS.items():
            for name in ("train", "prefill", "decode"):
                yield setup, threads, BENCHMARKS[name](settings)
    yield "fp32", 2, BENCHMARKS["scaling"](FP32)
    for setup in ("fp32", "LoRA"):
        yield setup, 2, BENCHMARKS["memory"](SETUPS[setup])


def plot(table: pandas.DataFrame, path: Path) -> None:
    figure = Plot(figsize=(10, 3.6), layout="constrained")
    whole, alone = figure.subplots(1, 2)
    table = table[(table.threads == 1) & (table.unit == "ms")]
    is_alone = table.measure == "one sublayer"
    rows = table[~is_alone & (table.contender == "mHC")]
    _bars(whole, rows.measure + ", " + rows.setup, rows, "Whole model: time against the plain model")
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
    folder, rows = Path(sys.argv[1]), []
    folder.mkdir(parents=True, exist_ok=True)
    for setup, threads, figures in measure():
        rows += [{"setup": setup, "threads": threads, **figure._asdict()} for figure in figures]
        pandas.DataFrame(rows).to_csv(folder / "cpu.csv", index=False, float_format="%.3f")
    plot(pandas.DataFrame(rows), folder / "cpu.png")
