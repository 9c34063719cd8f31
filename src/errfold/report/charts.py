"""The report's pictures, as SVG. Each has one panel, so that the page can rearrange them."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from errfold.plots.keys import Key, shorten_label
from errfold.report.analysis import Calibration
from errfold.report.pairs import Floats
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A value for each group or pair, by the colour of its model.
type Traces = Mapping[str, Floats]

COLOURS = ("#2a6fb5", "#d9731a", "#2f9469", "#9055b5")

_FIGURE_SIZE = (5.2, 2.9)  # in inches
_GREY = "#525c6b"
_MAX_MARKERS = 40
_HISTOGRAM_BINS = 60
_DENSITY_BINS = 80
_TAIL_FRACTION = 0.001  # of the values, which lie beyond each end of a distribution's axis
_STYLE = {
    "svg.fonttype": "none",  # keeps text as text
    "svg.hashsalt": "errfold",  # makes the element IDs reproducible
    "text.parse_math": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2be",
    "axes.labelcolor": _GREY,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 6),
    "axes.formatter.useoffset": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "grid.color": "#e9ecf0",
}
# These would be duplicates, or would apply to the whole page, once the SVG is inline.
_DOCUMENT_LEVEL_MARKUP = re.compile(
    r'(?<=<g) id="[^"]*"|<style .*?</style>| xmlns(:\w+)?="[^"]*"', re.DOTALL
)


def render_svg(draw: Callable[[Axes], None]) -> str:
    """Draw one panel without pyplot, and regardless of the caller's Matplotlib style."""
    matplotlib = import_optional("matplotlib", "plot")
    style = import_optional("matplotlib.style", "plot")
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser has the fonts
        figure = import_optional("matplotlib.figure", "plot").Figure(_FIGURE_SIZE)
        # Fixed margins take half the time of a layout engine.
        axes = figure.add_axes((0.155, 0.185, 0.8, 0.75))
        axes.yaxis.set_major_locator(matplotlib.ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
        draw(axes)
        file = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=no_metadata)
    text = file.getvalue()
    # A label's text has no "<", so only the tags are changed.
    return re.sub(
        r"<style .*?</style>|<(?:g|svg) [^>]*>",
        lambda tag: _DOCUMENT_LEVEL_MARKUP.sub("", tag[0]),
        text[text.index("<svg") :],
        flags=re.DOTALL,
    )


def draw_along_key(axes: Axes, key: Key, positions: Floats, traces: Traces) -> None:
    order = np.argsort(positions, kind="stable")
    _draw_lines(
        axes, positions[order], {colour: values[order] for colour, values in traces.items()}
    )
    key.label_axis(axes.xaxis)
    if key.name == "row":
        axes.locator_params("x", nbins=4)
    for label in axes.get_xticklabels():
        if label.get_rotation():
            axes.set_position((0.155, 0.4, 0.8, 0.535))
            break


def draw_along_bins(axes: Axes, labels: Sequence[str], traces: Traces) -> None:
    _draw_lines(axes, np.arange(len(labels), dtype=float), traces)
    texts = [shorten_label(label, 20) for label in labels]
    axes.set_xticks(range(len(labels)), texts, rotation=35, ha="right", rotation_mode="anchor")
    axes.tick_params("x", labelsize=10)
    bottom = min(0.12 + 0.014 * max(map(len, texts)), 0.4)
    axes.set_position((0.155, bottom, 0.8, 0.935 - bottom))


def _draw_lines(axes: Axes, positions: Floats, traces: Traces) -> None:
    marker = "o" if len(positions) <= _MAX_MARKERS else None
    for colour, values in traces.items():
        axes.plot(positions, values, color=colour, linewidth=1.5, marker=marker, markersize=3.5)
    axes.axhline(0, color=_GREY, linewidth=0.8, zorder=1.8)


def draw_histograms(axes: Axes, errors: Traces, weights: Floats | None, title: str) -> None:
    edges = np.linspace(*_find_limits(list(errors.values())), _HISTOGRAM_BINS + 1)
    for colour, values in errors.items():
        counts, _ = np.histogram(values, _HISTOGRAM_BINS, (edges[0], edges[-1]), weights=weights)
        total = len(values) if weights is None else weights.sum()
        percentages = 100 * counts / (total or 1)
        axes.stairs(percentages, edges, color=colour, fill=True, alpha=0.15, linewidth=0)
        axes.stairs(percentages, edges, color=colour, linewidth=1.5)
    axes.axvline(0, color=_GREY, linewidth=0.8)
    axes.set(xlabel=title, ylabel="% of the pairs")


def draw_density(
    axes: Axes, truth: Floats, predictions: Floats, weights: Floats | None, colour: str, unit: str
) -> None:
    colors = import_optional("matplotlib.colors", "plot")
    limits = _find_limits([truth, predictions])
    counts, _, _ = np.histogram2d(predictions, truth, _DENSITY_BINS, [limits] * 2, weights=weights)
    if counts.any():
        light = 0.8 + 0.2 * np.array(colors.to_rgb(colour))
        axes.imshow(
            np.ma.masked_equal(counts, 0),
            cmap=colors.LinearSegmentedColormap.from_list("density", [light, colour, "#10161f"]),
            norm=colors.PowerNorm(0.5),
            extent=(*limits, *limits),
            origin="lower",
            aspect="auto",
            interpolation="none",
        )
    axes.plot(limits, limits, color=_GREY, linewidth=0.8, linestyle="--")
    axes.set(xlabel=f"true value{unit}", ylabel="prediction", xlim=limits, ylim=limits)
    axes.grid(False)


def draw_reliability(axes: Axes, calibrations: Mapping[str, Calibration]) -> None:
    axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.8, linestyle="--")
    for colour, calibration in calibrations.items():
        axes.plot(calibration.levels, calibration.fractions, "o-", color=colour, markersize=3.5)
    axes.set(xlabel="level of the quantile", ylabel="share at or below it")


def _find_limits(arrays: Sequence[Floats]) -> tuple[float, float]:
    """Return a range that is not empty, and that holds all but the tails of each array."""
    bounds = [np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION]) for values in arrays]
    low, high = float(np.min(bounds)), float(np.max(bounds))
    margin = max(0.03 * (high - low), 1e-9 * abs(high)) if high > low else abs(high) / 2 or 1
    return low - margin, high + margin
