"""Training curves, as SVG that inherits its text color from the page."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

CURVES = {
    "loss_posi": "L_posi: learn the reply",
    "loss_nega": "L_nega: suppress the error",
    "loss_error": "L_error: learn the decoy",
    "error_p": "Mean probability of error tokens",
}
_MAX_POINTS = 300  # longer runs are averaged down to this many
_PLACEHOLDER_COLOR = "#010203"  # replaced by currentColor
_STYLE: Any = {
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _PLACEHOLDER_COLOR
    ),
    **{"axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none", "svg.hashsalt": "0"},
    "font.size": 10,
}


def plot_curves(log: list[dict[str, Any]]) -> dict[str, str]:
    """Return `{title: SVG}` for the lines of `log.jsonl`."""
    plots = {}
    for key, title in CURVES.items():
        train, valid = (
            np.array([(line["step"], line[name]) for line in log if line.get(name)]).reshape(-1, 2)
            for name in (key, f"valid_{key}")
        )
        if len(train) or len(valid):
            plots[title] = _render_plot(train, valid)
    return plots


def _render_plot(train: np.ndarray, valid: np.ndarray) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((3.7, 2.5), layout="constrained")
        axes = figure.subplots()
        if len(train):
            points = np.array([part.mean(0) for part in np.array_split(train, min(len(train), _MAX_POINTS))])
            axes.plot(
                *points.T,
                color="#3f87d9",
                linewidth=1.2,
                marker="." if len(train) < 3 else "",
                label="training",
            )
        if len(valid):
            axes.plot(*valid.T, color="#e0802b", linewidth=1.2, marker="o", markersize=4, label="validation")
        axes.set(xlabel="step", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.legend(frameon=False)
        figure.savefig(
            out := io.StringIO(),
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]),
        )
    svg = out.getvalue()
    return svg[svg.index("<svg") :].replace(_PLACEHOLDER_COLOR, "currentColor")
