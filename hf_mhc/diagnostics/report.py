"""The recorded figures, their verdict, and the forms in which they are shown."""

import json
from dataclasses import asdict, dataclass, field
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from hf_mhc.diagnostics import verdicts

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

# Each function reduces a figure of the sublayers to one number for the summary.
_OVER_DEPTH: dict[str, Any] = {
    "movement": np.max,
    "identity_distance": np.mean,
    "row_error": np.max,
    "column_error": np.max,
    "similarity": np.min,
    "entropy": np.mean,
    "zero_share": np.mean,
    "forward_gain": np.max,
    "backward_gain": np.max,
    "pre": np.mean,
    "post": np.mean,
    "stream_norms": np.max,
}

_HEADINGS = {
    "movement": "moved",
    "identity_distance": "from I",
    "row_error": "row err",
    "column_error": "col err",
    "similarity": "cosine",
    "zero_share": "zeros",
    "forward_gain": "fwd gain",
    "backward_gain": "bwd gain",
    "stream_norms": "norm",
}


@dataclass(frozen=True)
class GatesAlongText:
    """The gates of one stack's sublayers, for the first tokens of the first row.

    Attributes:
        sublayers: The sublayers' names.
        tokens: Each token's text, or None if there was no tokenizer or the stack reads no text.
        gates: The sum of `pre`, the mean of `post`, and the mean diagonal of `h_res`, each as `[sublayer][token]`.
    """

    sublayers: list[str]
    tokens: list[str] | None
    gates: dict[str, list[list[float]]]


@dataclass(frozen=True, repr=False)
class Report:
    """What `hf_mhc.inspect` found. `print` shows a table, and a notebook shows the page.

    Attributes:
        model: The model's name.
        options: The mHC options that are in effect.
        tokens: The number of tokens, without padding, over which the figures are taken.
        sublayers: For each sublayer, a dictionary with its `name` and its figures.
        text: A description of the input, which the page shows.
        along_text: For each stack of layers, the values in the picture of the gates along one text.
    """

    model: str
    options: dict[str, Any]
    tokens: int
    sublayers: list[dict[str, Any]]
    text: str | None = None
    along_text: list[GatesAlongText] = field(default_factory=list)

    @property
    def summary(self) -> dict[str, float]:
        """Return each figure as one number over all sublayers, and the mean write gate of attention alone."""
        summary = {
            name: float(reduce(np.hstack([each[name] for each in self.sublayers])))
            for name, reduce in self._reductions().items()
        }
        attention = [each for each in self.sublayers if _is_attention(each["name"])]
        if attention and "post" in summary:
            summary["attention_post"] = float(np.hstack([each["post"] for each in attention]).mean())
        return summary

    @property
    def verdict(self) -> str:
        """Return the first that applies of "gain_growing", "not_moved", "writes_collapsed", "collapsed" and "well"."""
        return self._gravest_verdict().name

    def to_dict(self) -> dict[str, Any]:
        """Return the report for JSON, without the gates along the text. A figure that is not finite becomes None."""
        values = {"verdict": self.verdict, "summary": self.summary, **asdict(self)}
        del values["along_text"]
        return dict(json.loads(json.dumps(values), parse_constant=lambda _: None))

    def figures(self) -> dict[str, "Figure"]:
        """Draw the heat maps and the curves, and return them as Matplotlib figures by their titles."""
        from hf_mhc.diagnostics import plots  # Matplotlib is slow to import, so only drawing imports it.

        figures = plots.over_sublayers(self.sublayers)
        for each in self.along_text:
            stack = f", from {each.sublayers[0]} on" if len(self.along_text) > 1 else ""
            if figure := plots.along_text(each.sublayers, each.tokens, each.gates):
                figures[f"Gates along one text{stack}"] = figure
        return figures

    def to_html(self) -> str:
        """Render one page that needs no other file."""
        from hf_mhc.diagnostics import plots

        source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        images = {title: plots.as_data_url(figure) for title, figure in self.figures().items()}
        page = jinja2.Environment(autoescape=True).from_string(source)
        return page.render(report=self, verdict=self._gravest_verdict(), images=images, table=self._table())

    def __str__(self) -> str:
        summary = ", ".join(f"{name} {value:.4g}" for name, value in self.summary.items())
        table = self._table().to_string(index=False)
        return f"{self._gravest_verdict()}\n\n{table}\n\nOver depth, from {self.tokens} tokens: {summary}"

    def __repr__(self) -> str:
        return f"Report(model={self.model!r}, verdict={self.verdict!r}, sublayers={len(self.sublayers)})"

    def _repr_html_(self) -> str:
        frame = '<iframe srcdoc="{{ page }}" style="width: 100%; height: 50em; border: 0"></iframe>'
        return jinja2.Environment(autoescape=True).from_string(frame).render(page=self.to_html())

    def _gravest_verdict(self) -> verdicts.Verdict:
        return verdicts.judge(self.summary, self.sublayers, self.options)[0]

    def _reductions(self) -> dict[str, Any]:
        """Return the figures that fit a table, each with the function that reduces it over the sublayers."""
        shared = [name for name in self.sublayers[0] if all(name in each for each in self.sublayers)]
        reductions = {name: reduce for name, reduce in _OVER_DEPTH.items() if name in shared}
        # A user's kind may measure further numbers, which are averaged.
        further = [name for name in shared if name not in reductions and isinstance(self.sublayers[0][name], float)]
        return reductions | dict.fromkeys(further, np.mean)

    def _table(self) -> "pandas.DataFrame":
        import pandas  # It is slow to import, so only a table imports it.

        names = list(self._reductions())
        return pandas.DataFrame([_row(each, names) for each in self.sublayers]).rename(columns=_HEADINGS)


def _is_attention(sublayer_name: str) -> bool:
    last_part = sublayer_name.rpartition(".")[2]
    return "attn" in last_part or "attention" in last_part


def _row(sublayer: dict[str, Any], names: list[str]) -> dict[str, str]:
    """Return the cells of one sublayer's row in the table, by their columns."""
    cells = {"sublayer": sublayer["name"].removeprefix("layers.")}
    cells |= {name: _cell(name, sublayer[name]) for name in names}
    if "h_res" in sublayer:
        h_res = np.array(sublayer["h_res"])
        rows, columns = h_res.shape
        if rows == columns:
            cells["H_res diagonal"] = _cell("h_res", h_res.diagonal().tolist())
        else:
            # A history connection has a single row, with a weight for each state.
            cells["weights"] = _cell("h_res", h_res[0].tolist())
    return cells


def _cell(name: str, value: Any) -> str:
    if name == "stream_norms":
        return f"{np.max(value):.3g}"
    if isinstance(value, list):
        return " ".join(f"{each:.2f}" for each in value)
    if name.endswith("error"):
        return f"{value:.0e}"
    return f"{value:.4f}" if name == "similarity" else f"{value:.3f}"
