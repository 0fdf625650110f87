"""The plots of a comparison."""

from collections.abc import Sequence
from pathlib import Path

import pandas
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from hf_mhc.app.comparison.results import CONFIDENCE, LOSSES, over_seeds

_CURVES = {"loss": "Training loss", "grad_norm": "Gradient norm", "gain": "Composite gain"}
_COSTS = {"tokens": "training tokens", "seconds": "training time in seconds"}


def differences(table: pandas.DataFrame, baseline: str, path: Path, loss_name: str) -> None:
    """Plot each method's difference from the baseline, with its confidence interval."""
    losses = [name for name in LOSSES if name in table]
    figure = Figure(figsize=(2 + 4 * len(losses), 1.6 + 0.35 * len(table)), layout="constrained")
    panels = figure.subplots(1, len(losses), sharey=True, squeeze=False)[0]
    for axes, loss in zip(panels, losses, strict=True):
        mean, high = (table[f"{loss.removesuffix('_loss')}_{part}"] for part in ("difference", "high"))
        axes.errorbar(mean, table.index, xerr=high - mean, fmt="o", capsize=3)
        axes.axvline(0, color="black", linewidth=1)
        axes.locator_params("x", nbins=5)
        axes.set_title(
            f"{loss_name if loss == 'eval_loss' else LOSSES[loss]}, in {table.unit.iloc[0]}", fontsize="medium"
        )
    panels[0].set_yticks(table.index, table.method, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    caption = f"Difference from {baseline}, with its {CONFIDENCE:.0%} confidence interval. Left is better."
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    figure.savefig(path, dpi=110)


def curves(points: pandas.DataFrame, path: Path) -> None:
    """Plot the training curves of each method."""
    names = [name for name in _CURVES if name in points]
    figure = Figure(figsize=(2 + 3.5 * len(names), 3.6), layout="constrained")
    methods = list(points.method.unique())
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for index, method in enumerate(methods):
            seeds = points[points.method == method].pivot(index="step", columns="seed", values=name).astype(float)
            axes.plot(seeds.mean(axis=1, skipna=False), color=f"C{index}", linestyle="-" if index < 10 else "--")
            axes.fill_between(seeds.index, seeds.min(axis=1), seeds.max(axis=1), color=f"C{index}", alpha=0.2, lw=0)
        axes.set(title=_CURVES[name], xlabel="step", yscale="linear" if name == "loss" else "log")
    _legend(figure, figure.axes[0].lines, methods)
    figure.supxlabel("The mean over the seeds, and their range.", fontsize="small")
    figure.savefig(path, dpi=110)


def held_out(points: pandas.DataFrame, unit: str, path: Path, loss_name: str) -> None:
    """Plot the held-out loss against tokens and time. Final losses stand out, since only they can be compared."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    methods = list(points.method.unique())
    for axes, (cost, label) in zip(panels, _COSTS.items(), strict=True):
        marks = []
        for index, method in enumerate(methods):
            rows = points[points.method == method]
            color = f"C{index}"
            ends = rows[rows.step == rows.steps]
            axes.plot(ends[cost], ends.eval_loss, ".", color=color, alpha=0.4)
            means = over_seeds(ends, "steps")
            marks += axes.plot(means[cost], means.eval_loss, "o-" if index < 10 else "s-", color=color)
            during = over_seeds(rows[rows.steps.isin(rows.steps[rows.step < rows.steps])], "step")
            axes.plot(during[cost], during.eval_loss, ":", color=color)
        axes.set_xlabel(label)
    panels[0].set_ylabel(f"{loss_name}, in {unit}")
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend(figure, marks, methods)
    caption = "Large dots are the ends of complete runs, averaged over the seeds. Small dots are single seeds."
    if any(points.step < points.steps):
        caption += " Dotted lines are runs under way."
    figure.supxlabel(caption, fontsize="small")
    figure.savefig(path, dpi=110)


def ladder(improvements: pandas.DataFrame, baseline: str, path: Path) -> None:
    """Plot each method's improvement over the baseline against compute."""
    budgets = list(improvements.equal.unique())
    methods = list(improvements.method.unique())
    sizes = improvements.drop_duplicates("size")
    names = [f"{name}: {flops:.1e}" for name, flops in zip(sizes["size"], sizes.flops, strict=True)]
    figure = Figure(figsize=(2.5 + 4 * len(budgets), 4.8), layout="constrained")
    panels = figure.subplots(1, len(budgets), sharey=True, squeeze=False)[0]
    for axes, budget in zip(panels, budgets, strict=True):
        marks = []
        for index, method in enumerate(methods):
            rows = improvements[(improvements.method == method) & (improvements.equal == budget)]
            bars = axes.errorbar(
                rows.flops, rows.gain, rows.gain_high - rows.gain, fmt="o-", color=f"C{index}", capsize=3
            )
            marks.append(bars.lines[0])
        axes.axhline(0, color="black", linewidth=1)
        axes.set(title=f"At equal {budget}", xscale="log", xlabel="the size, and the baseline's compute in FLOPs")
        axes.minorticks_off()
        axes.set_xticks(sizes.flops, names, rotation=40, ha="right", fontsize="small", parse_math=False)
    panels[0].set_ylabel(f"Reduction in held-out loss, in {improvements.unit.iloc[0]}")
    _legend(figure, marks, methods)
    caption = f"Against {baseline}, with its {CONFIDENCE:.0%} confidence interval. Higher is better."
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    figure.savefig(path, dpi=110)


def _legend(figure: Figure, lines: Sequence[Line2D], methods: list[str]) -> None:
    for text in figure.legend(lines, methods, loc="outside right center").get_texts():
        text.set_parse_math(False)
