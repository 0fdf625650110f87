"""Draw a report's pictures. A panel whose values the kind of connection fixes is left out."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Each panel of curves has a title, and the figures that it shows.
_CURVES = {
    "Gain of the composite H_res": ("forward_gain", "backward_gain"),
    "Movement, and distance from the identity": ("movement", "identity_distance"),
    "Cosine between the streams": ("similarity",),
    "Stream norms": ("stream_norms",),
    "Entropy (nats), and share of exact zeros": ("entropy", "zero_share"),
    "Worst error of a sum": ("row_error", "column_error"),
}
_ALONG_TEXT = {
    "pre": "pre: how much is read, summed over the streams",
    "post": "post: how much is written, in the mean over the streams",
    "h_res": "H_res: how much a stream keeps of itself, in the mean",
}
_ROUNDING = 1e-5
_WIDTH = 10  # Sizes of pictures are in inches.
_MOST_LABELLED_ROWS = 25
_LONGEST_TOKEN = 14

# Each figure of the report, as an array with the sublayers on its first axis.
_Series = dict[str, np.ndarray]


class _HeatMap(NamedTuple):
    """The coefficients of one mapping, with a row for each coefficient and a column for each sublayer."""

    title: str
    row_labels: list[str]
    learned: np.ndarray
    initial: np.ndarray | None


def over_sublayers(sublayers: list[dict[str, Any]]) -> dict[str, Figure]:
    """Draw the mean coefficients beside their initial values, and the other figures as curves over depth."""
    series = _series(sublayers)
    figures = {"Coefficients": _coefficients(series), "Over depth": _curves(series)}
    return {title: figure for title, figure in figures.items() if figure is not None}


def along_text(sublayers: list[str], tokens: list[str] | None, gates: dict[str, list[list[float]]]) -> Figure | None:
    """Draw each sublayer's gates for each token. Return None if no gate depends on the token."""
    arrays = {name: _finite(values) for name, values in gates.items()}
    varying = {name: values for name, values in arrays.items() if _varies(values.T)}
    if not varying:
        return None
    figure = Figure(figsize=(_WIDTH, 1.3 + len(varying) * _panel_height(len(sublayers))), layout="constrained")
    panels = figure.subplots(len(varying), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, varying.items(), strict=True):
        image = axes.imshow(values, aspect="auto", interpolation="nearest")
        _label_rows(axes, sublayers)
        _add_colour_bar(axes, image)
        axes.set_title(_ALONG_TEXT[name], loc="left", fontsize="medium")
    if tokens is None:
        panels[-1].set_xlabel("token")
        panels[-1].locator_params("x", integer=True)
    else:
        # Without `parse_math` and `usetex`, a token with dollar signs is drawn as it is, and not read as a formula.
        labels = [_legible(token) for token in tokens]
        panels[-1].set_xticks(range(len(labels)), labels, rotation=90, fontsize=7, parse_math=False, usetex=False)
    return figure


def as_data_url(figure: Figure) -> str:
    """Return the figure as a PNG in a `data:` URL, so that a page needs no other file."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def _series(sublayers: list[dict[str, Any]]) -> _Series:
    """Stack the figures that every sublayer has in the same shape."""
    shared = [name for name in sublayers[0] if name != "name" and all(name in each for each in sublayers)]
    uniform = [name for name in shared if len({np.shape(each[name]) for each in sublayers}) == 1]
    return {name: _finite([each[name] for each in sublayers]) for name in uniform}


def _heat_maps(series: _Series) -> list[_HeatMap]:
    """Return the mappings that differ anywhere from a plain residual's: gates of 1, and the identity."""
    if not {"pre", "post", "h_res"} <= series.keys():
        return []
    _, rows, columns = series["h_res"].shape
    streams = [str(index) for index in range(rows)]
    if rows == columns:
        mixing = "H_res: new stream ← old stream", [f"{new} ← {old}" for new in streams for old in streams]
    else:
        mixing = "Weight of each state", ["latest", *(f"{age} back" for age in range(1, columns))]
    candidates = [
        ("pre", np.ones(1), "pre: how much of each stream is read", streams),
        ("post", np.ones(1), "post: how much is written to each stream", streams),
        ("h_res", np.eye(rows, columns), *mixing),
    ]
    found = []
    for name, plain, title, labels in candidates:
        learned, initial = series[name], series.get(f"initial_{name}")
        if not all(each is None or np.allclose(each, plain, atol=_ROUNDING) for each in (learned, initial)):
            found.append(
                _HeatMap(title, labels, _by_sublayer(learned), None if initial is None else _by_sublayer(initial))
            )
    return found


def _coefficients(series: _Series) -> Figure | None:
    maps = _heat_maps(series)
    if not maps:
        return None
    has_initial = all(each.initial is not None for each in maps)
    heights = [_panel_height(len(each.row_labels)) for each in maps]
    figure = Figure(figsize=(_WIDTH, 0.5 + sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(maps), 2 if has_initial else 1, sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for panels, (title, labels, learned, initial) in zip(grid, maps, strict=True):
        shown = {"initial": initial, "learned": learned} if has_initial else {"learned": learned}
        # Both sides share one scale of colours, so that they can be compared.
        values = np.ma.masked_invalid(np.array(list(shown.values())))
        for axes, side, side_values in zip(panels, shown, values, strict=True):
            image = axes.imshow(
                side_values, aspect="auto", interpolation="nearest", vmin=values.min(), vmax=values.max()
            )
            axes.set_title(side, loc="right", fontsize="medium", color="dimgrey")
        panels[0].set_title(title, loc="left", fontsize="medium")
        _label_rows(panels[0], labels)
        _add_colour_bar(panels[-1], image)
    for axes in grid[-1]:
        axes.set_xlabel("sublayer")
        axes.locator_params("x", integer=True)
    return figure


def _curves(series: _Series) -> Figure | None:
    """Draw the panels in which some figure changes over depth."""
    present = {title: [name for name in names if name in series] for title, names in _CURVES.items()}
    varying = {title: names for title, names in present.items() if any(_varies(series[name]) for name in names)}
    if not varying:
        return None
    rows = (len(varying) + 1) // 2
    figure = Figure(figsize=(_WIDTH, 0.4 + 2.2 * rows), layout="constrained")
    for place, (title, names) in enumerate(varying.items(), start=1):
        axes = figure.add_subplot(rows, 2, place)
        for name in names:
            axes.plot(series[name], label=name.replace("_", " "))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.locator_params("x", integer=True)
        axes.ticklabel_format(useOffset=False)
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend(fontsize="small")
        if (series[names[0]] > 10).any():
            axes.set_yscale("log")
        elif "forward_gain" in names:
            axes.set_ylim(0, max(2, axes.get_ylim()[1]))
    figure.supxlabel("sublayer", fontsize="medium")
    return figure


def _finite(values: Any) -> np.ndarray:
    """Return the values as an array with NaN in place of infinities, which Matplotlib then leaves blank."""
    array = np.array(values)
    return np.where(np.isfinite(array), array, np.nan)


def _varies(values: np.ndarray) -> bool:
    """Tell whether the values change along their first axis by more than rounding."""
    return not np.allclose(values, values[0], atol=_ROUNDING, equal_nan=True)


def _by_sublayer(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).T


def _panel_height(rows: int) -> float:
    return 0.7 + 0.16 * min(rows, _MOST_LABELLED_ROWS)


def _label_rows(axes: Axes, labels: list[str]) -> None:
    stride = 1 + (len(labels) - 1) // _MOST_LABELLED_ROWS
    axes.set_yticks(range(0, len(labels), stride), labels[::stride], fontsize="small", parse_math=False)


def _add_colour_bar(axes: Axes, image: Any) -> None:
    bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.02, 1)))
    bar.ax.ticklabel_format(useOffset=False)
    bar.ax.tick_params(labelsize="small")


def _legible(token: str) -> str:
    """Return a token's label, in which a character that the font cannot show is written as an escape sequence."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    shown = "".join(
        character if character.isprintable() and font.get_char_index(ord(character)) else ascii(character)[1:-1]
        for character in token
    )
    return shown if len(shown) <= _LONGEST_TOKEN else f"{shown[: _LONGEST_TOKEN - 1]}…"
