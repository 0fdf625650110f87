"""The pictures of a comparison."""

from pathlib import Path

import pandas
from matplotlib.figure import Figure

from hf_mhc.app.comparison.results import CONFIDENCE, LOSSES

_CURVES = {"loss": "Training loss", "grad_norm": "Gradient norm", "gain": "Composite gain"}


def differences(table: pandas.DataFrame, baseline: str, path: Path) -> None:
    losses = [name for name in LOSSES if name in table]
    figure = Figure(figsize=(2 + 4 * len(losses), 1.6 + 0.35 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(losses), sharey=True, squeeze=False)[0]
    for axes, loss in zip(panels, losses, strict=True):
        mean, high = (table[f"{loss.removesuffix('_loss')}_{part}"] for part in ("difference", "high"))
        axes.errorbar(mean, table.index, xerr=high - mean, fmt="o", capsize=3)
        axes.axvline(0, color="black", linewidth=1)
        axes.locator_params("x", nbins=5)
        axes.set_title(LOSSES[loss], fontsize="medium")
    panels[0].set_yticks(table.index, table.method, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    caption = f"Difference from {baseline}, with its {CONFIDENCE:.0%} interval over the seeds. Left is better."
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    figure.savefig(path, dpi=110)


def curves(points: pandas.DataFrame, path: Path) -> None:
    names = [name for name in _CURVES if name in points]
    figure = Figure(figsize=(2 + 3.5 * len(names), 3.6), layout="constrained")
    methods = list(points.method.unique())
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for index, method in enumerate(methods):
            seeds = points[points.method == method].pivot(index="step", columns="seed", values=name).astype(float)
            axes.plot(seeds.mean(axis=1, skipna=False), color=f"C{index}", linestyle="-" if index < 10 else "--")
            axes.fill_between(seeds.index, seeds.min(axis=1), seeds.max(axis=1), color=f"C{index}", alpha=0.2, lw=0)
        axes.set(title=_CURVES[name], xlabel="step", yscale="linear" if name == "loss" else "log")
    for text in figure.legend(figure.axes[0].lines, methods, loc="outside right center").get_texts():
        text.set_parse_math(False)
    figure.supxlabel("The mean over the seeds, and their range.", fontsize="small")
    figure.savefig(path, dpi=110)
