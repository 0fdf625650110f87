"""Heat maps and curves over depth."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_CURVES = {
    "Gain of the composite H_res": ("forward_gain", "backward_gain"),
    "Movement, and distance from the identity": ("movement", "identity_distance"),
    "Cosine between the streams": ("similarity",),
    "Stream norms": ("stream_norms",),
    "Entropy (nats), and share of exact zeros": ("entropy", "zero_share"),
    "Worst error of a sum": ("row_error", "column_error"),
}


def draw(sublayers: list[dict[str, Any]]) -> dict[str, Figure]:
    shared = [name for name in sublayers[0] if name != "name" and all(name in each for each in sublayers)]
    names = [name for name in shared if len({np.shape(each[name]) for each in sublayers}) == 1]
    series = {name: np.array([each[name] for each in sublayers]) for name in names}
    series = {name: np.where(np.isfinite(values), values, np.nan) for name, values in series.items()}
    maps = {"Coefficients": _heat_maps(series)} if {"h_res", "pre", "post"} <= series.keys() else {}
    return maps | {"Over depth": _curves(series)}


def as_data_address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def _heat_maps(series: dict[str, np.ndarray]) -> Figure:
    depth, rows, columns = series["h_res"].shape
    mixing = series["h_res"].reshape(depth, -1)
    if rows == columns:
        streams = [str(index) for index in range(rows)]
        entries = [f"{to} ← {source}" for to in streams for source in streams]
        maps = [
            ("pre: how much of each stream is read", series["pre"], streams),
            ("post: how much is written to each stream", series["post"], streams),
            ("H_res: new stream ← old stream", mixing, entries),
        ]
    else:
        maps = [("Weight of each state", mixing, ["latest", *(f"{age} back" for age in range(1, columns))])]
    heights = [0.7 + 0.16 * min(len(labels), 25) for *_, labels in maps]
    figure = Figure(figsize=(10, 0.5 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(maps), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, values, labels) in zip(panels, maps, strict=True):
        image = axes.imshow(values.T, aspect="auto", interpolation="nearest")
        figure.colorbar(image, ax=axes, pad=0.01, aspect=5 * axes.get_position().height * figure.get_figheight())
        stride = 1 + (len(labels) - 1) // 25
        axes.set_yticks(range(0, len(labels), stride), labels[::stride], fontsize="small")
        axes.set_title(title, loc="left", fontsize="medium")
    panels[-1].set_xlabel("sublayer")
    panels[-1].locator_params("x", integer=True)
    return figure


def _curves(series: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(10, 7), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(3, 2, sharex=True).flat, _CURVES.items(), strict=True):
        present = [name for name in names if name in series]
        for name in present:
            axes.plot(series[name], label=name.replace("_", " "))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.locator_params("x", integer=True)
        axes.ticklabel_format(useOffset=False)
        axes.grid(alpha=0.3)
        if len(present) > 1:
            axes.legend(fontsize="small")
        if not present:
            axes.text(0.5, 0.5, "This model has no such figure.", ha="center", transform=axes.transAxes)
        elif (series[present[0]] > 0).any() and np.nanmax(series[present[0]]) > 10:
            axes.set_yscale("log")
        elif "forward_gain" in present:
            axes.set_ylim(0, max(2, axes.get_ylim()[1]))
    figure.supxlabel("sublayer", fontsize="medium")
    return figure
