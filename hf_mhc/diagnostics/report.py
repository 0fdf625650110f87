"""The recorded figures, their verdict, and the forms in which they are shown."""

import json
from dataclasses import asdict, dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from hf_mhc.connections import registry
from hf_mhc.core.mhc_manifolds import create_manifold
from hf_mhc.options import StreamOptions

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

VERDICTS = {
    "gain_growing": (
        "The gain is growing.",
        "The mixing amplifies signals over depth. Lower the connections' rates, or use a doubly stochastic manifold.",
    ),
    "not_moved": (
        "The connections have not moved.",
        "The model still mixes as at its start. Leave the connections unfrozen, train with Trainer or "
        "hf_mhc.param_groups, and raise connection_lr if they still stand.",
    ),
    "collapsed": (
        "The streams have collapsed into one.",
        "They carry the same state in every sublayer. Lower the rate of the biases, or use manifold='identity'.",
    ),
    "well": ("All is well.", "The connections have moved, the gain is bounded, and nothing has collapsed."),
}
_MOST_GAIN, _LEAST_MOVEMENT, _MOST_SIMILARITY = 2.0, 0.01, 0.9999
_ROUNDING = 1e-6
# How each figure of a sublayer is taken over depth.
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


@dataclass(frozen=True, repr=False)
class Report:
    """What `hf_mhc.inspect` found. `print` shows a table, and a notebook shows the page."""

    model: str
    options: dict[str, Any]
    tokens: int
    sublayers: list[dict[str, Any]]
    text: str | None = None

    @property
    def summary(self) -> dict[str, float]:
        """Take each figure over all sublayers."""
        return {
            name: float(reduce(np.hstack([each[name] for each in self.sublayers])))
            for name, reduce in self._shown().items()
        }

    @property
    def verdict(self) -> str:
        """Judge the figures as "gain_growing", "not_moved", "collapsed" or "well"."""
        summary = self.summary
        if not np.max([summary.get("forward_gain", 1), summary.get("backward_gain", 1)]) <= _MOST_GAIN:
            return "gain_growing"
        if not np.isfinite(summary.get("stream_norms", 0)):
            return "gain_growing"
        if summary.get("movement", 1) < _LEAST_MOVEMENT:
            return "not_moved"
        are_alike = summary.get("similarity", 0) > _MOST_SIMILARITY
        return "collapsed" if are_alike and not self._may_still_part() else "well"

    def to_dict(self) -> dict[str, Any]:
        """Return the report ready for JSON, with None for a figure that is not finite."""
        values = {"verdict": self.verdict, "summary": self.summary, **asdict(self)}
        return dict(json.loads(json.dumps(values), parse_constant=lambda _: None))

    def figures(self) -> dict[str, "Figure"]:
        """Draw heat maps and curves, as Matplotlib figures, by title."""
        from hf_mhc.diagnostics import plots  # Matplotlib is slow to import.

        return plots.draw(self.sublayers)

    def to_html(self) -> str:
        """Render one page that needs no other file."""
        from hf_mhc.diagnostics import plots

        source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        images = {title: plots.as_data_address(figure) for title, figure in self.figures().items()}
        page = jinja2.Environment(autoescape=True).from_string(source)
        return page.render(report=self, verdict=VERDICTS[self.verdict], images=images, table=self._table())

    def __str__(self) -> str:
        summary = ", ".join(f"{name} {value:.4g}" for name, value in self.summary.items())
        table = self._table().to_string(index=False)
        return f"{' '.join(VERDICTS[self.verdict])}\n\n{table}\n\nOver depth, from {self.tokens} tokens: {summary}"

    def __repr__(self) -> str:
        return f"Report(model={self.model!r}, verdict={self.verdict!r}, sublayers={len(self.sublayers)})"

    def _repr_html_(self) -> str:
        frame = '<iframe srcdoc="{{ page }}" style="width: 100%; height: 50em; border: 0"></iframe>'
        return jinja2.Environment(autoescape=True).from_string(frame).render(page=self.to_html())

    def _may_still_part(self) -> bool:
        """Tell whether the streams started equal, and the mixing has not since learned to erase their differences."""
        if self.options.get("stream_start") == "blocks" or "h_res" not in self.sublayers[0]:
            return False
        kept = np.mean([_kept_difference(np.array(each["h_res"])) for each in self.sublayers])
        at_start = _kept_difference(_first_mixing(self.options, len(self.sublayers[0]["h_res"])))
        return bool(kept >= at_start / 2 - _ROUNDING)

    def _shown(self) -> dict[str, Any]:
        """Return the figures that fit a table, and how each is taken over depth. A kind's own are averaged."""
        first = {name: value for name, value in self.sublayers[0].items() if all(name in s for s in self.sublayers)}
        own = {name: np.mean for name, value in first.items() if isinstance(value, float) and name not in _OVER_DEPTH}
        return {name: reduce for name, reduce in _OVER_DEPTH.items() if name in first} | own

    def _table(self) -> "pandas.DataFrame":
        import pandas  # Slow to import.

        def row(sublayer: dict[str, Any]) -> dict[str, str]:
            cells = {name: _cell(name, sublayer[name]) for name in self._shown()}
            if "h_res" in sublayer:
                h_res = np.array(sublayer["h_res"])
                name, values = (
                    ("H_res diagonal", h_res.diagonal()) if len(h_res) == len(h_res.T) else ("weights", h_res[0])
                )
                cells[name] = _cell(name, values.tolist())
            return {"sublayer": sublayer["name"].removeprefix("layers."), **cells}

        return pandas.DataFrame(map(row, self.sublayers)).rename(columns=_HEADINGS)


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


def _kept_difference(h_res: np.ndarray) -> float:
    """Return the share of the streams' differences that a mixing matrix keeps: 1 for the identity, 0 for the mean."""
    n = len(h_res)
    return float(np.linalg.norm(h_res - h_res.mean(0)) / np.sqrt(n - 1))


def _first_mixing(options: dict[str, Any], n: int) -> np.ndarray:
    """Return the mixing matrix that these options start with, or the identity if they do not tell."""
    typed = registry.typed(options) if options.get("connection") in registry.CONNECTIONS else None
    if not isinstance(typed, StreamOptions):
        return np.eye(n)
    manifold = create_manifold(typed)
    logits = manifold.start(n).float().cpu() / max(1.0, typed.mixing_temperature)
    return manifold(logits, n).numpy() if len(logits) else np.eye(n)


def _cell(name: str, value: Any) -> str:
    if name == "stream_norms":
        return f"{np.max(value):.3g}"
    if isinstance(value, list):
        return " ".join(f"{each:.2f}" for each in value)
    return format(value, ".0e" if name.endswith("error") else ".4f" if name == "similarity" else ".3f")
