"""Bar and line charts. Each function draws one panel, and returns the handles for a legend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from errfold.plots.gaps import find_gaps
from errfold.plots.keys import PLAIN_TEXT, Floats, Indices, Key, shorten_label
from errfold.plots.values import Values

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.container import BarContainer
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

    type Handles = Sequence[Artist | BarContainer]

_MAX_MARKERS = 40
_WORST_LABEL_COUNT = 5
_COLOUR_COUNT = 10  # in Matplotlib's cycle; further traces differ in line style or hatch
_LINE_STYLES = ("-", "--", ":", "-.")
_HATCHES = ("", "///", "...", "xxx")
_REFERENCE_STYLE: dict[str, Any] = {
    "color": "0.25",
    "linewidth": 1,
    "linestyle": "--",
    "gid": "reference",
}


class Trace(NamedTuple):
    """The rows that share a colour and a legend entry."""

    name: str
    rows: Indices
    style_index: int
    custom_colour: ColorType | None = None

    @property
    def colour(self) -> ColorType:
        return self.custom_colour or f"C{self.style_index % _COLOUR_COUNT}"

    @property
    def line_style(self) -> str:
        return _LINE_STYLES[self.style_index // _COLOUR_COUNT % len(_LINE_STYLES)]

    @property
    def hatch(self) -> str:
        return _HATCHES[self.style_index // _COLOUR_COUNT % len(_HATCHES)]


def draw_leaderboard(axes: Axes, values: Values, models: Key) -> Handles:
    """Draw a bar for each model, with the best at the top."""
    order = values.rank_labels(models.codes, len(models))
    rows = np.argsort(models.codes)[order]
    colours = [f"C{model}" if len(models) <= _COLOUR_COUNT else "C0" for model in order]
    centres = np.arange(len(rows), dtype=np.float64)
    _draw_bar_set(axes, values, rows, centres, 0.8, colours, is_labelled=True)
    _label_bar_axes(axes, values, models, order)
    return []


def draw_bars(axes: Axes, values: Values, key: Key, traces: Sequence[Trace]) -> Handles:
    """Draw each group's bars, with the best at the top unless the groups are ordered."""
    if key.positions is None:
        order = values.rank_labels(key.codes, len(key))
    else:
        order = np.arange(len(key))
    ranks = np.argsort(order)
    thickness = 0.8 / len(traces)
    handles = []
    for index, trace in enumerate(traces):
        centres = ranks[key.codes[trace.rows]] - 0.4 + thickness * (index + 0.5)
        bars = _draw_bar_set(
            axes,
            values,
            trace.rows,
            centres,
            thickness,
            trace.colour,
            is_labelled=len(traces) == 1,
            hatch=trace.hatch,
        )
        handles.append(bars)
    axes.set_ylabel(key.title, **PLAIN_TEXT)
    _label_bar_axes(axes, values, key, order)
    return handles


def draw_lines(axes: Axes, values: Values, key: Key, traces: Sequence[Trace]) -> Handles:
    """Draw a line for each trace, over `key.positions`."""
    assert key.positions is not None
    handles = []
    for trace in traces:
        rows = trace.rows[np.argsort(key.positions[key.codes[trace.rows]])]
        positions = key.positions[key.codes[rows]]
        gaps = find_gaps(positions, key.is_regular)
        handles.append(_draw_rows_as_line(axes, values, rows, positions, trace, gaps))
    key.label_axis(axes.xaxis)
    _style_axes(axes, values, "y")
    return handles


def draw_ranked_curves(axes: Axes, values: Values, key: Key, traces: Sequence[Trace]) -> Handles:
    """Draw each trace's scores from the worst to the best, and list the worst groups."""
    is_ascending = values.best == 1 and not values.is_signed and "rank_" not in values.name
    sort_keys = values.raw if is_ascending else -values.raw
    handles = []
    for trace in traces:
        rows = trace.rows[~np.isnan(values.clipped[trace.rows])]
        rows = rows[np.argsort(sort_keys[rows], kind="stable")]
        ranks = np.arange(1, rows.size + 1, dtype=np.float64)
        handles.append(_draw_rows_as_line(axes, values, rows, ranks, trace, np.zeros(0, np.intp)))
    axes.text(
        0.98,
        0.03 if is_ascending else 0.97,
        _describe_worst_groups(values, key, traces),
        ha="right",
        va="bottom" if is_ascending else "top",
        size="small",
        transform=axes.transAxes,
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8},
        **PLAIN_TEXT,
    )
    first = "lowest" if is_ascending else "highest"
    axes.set_xlabel(f"rank of {shorten_label(key.name)}, from the {first} score", **PLAIN_TEXT)
    _style_axes(axes, values, "y")
    return handles


def _describe_worst_groups(values: Values, key: Key, traces: Sequence[Trace]) -> str:
    losses = values.compute_losses()
    sorted_rows = np.argsort(-losses, kind="stable")
    _, first_indices = np.unique(key.codes[sorted_rows], return_index=True)
    worst_rows = sorted_rows[np.sort(first_indices)][:_WORST_LABEL_COUNT]
    lines = [f"{values.worst_label}:"]
    for row in worst_rows[~np.isnan(losses[worst_rows])]:
        (label,) = key.format_tick_labels([key.codes[row]])
        if len(traces) > 1:
            trace = next(trace for trace in traces if row in trace.rows)
            label += f" ({shorten_label(trace.name, 20)})"
        lines.append(f"{label}  {values.format_score(row)}")
    if non_finite_count := np.isnan(values.clipped).sum():
        lines.append(f"{non_finite_count:,} not finite, and not drawn")
    return "\n".join(lines)


def draw_reliability(axes: Axes, columns: Sequence[Values], traces: Sequence[Trace]) -> Handles:
    """Draw each calibration column against its quantile level. Each trace has a single row."""
    columns = sorted(columns, key=lambda column: column.level or 0)
    levels = np.array([column.level for column in columns])
    handles = []
    for trace in traces:
        (row,) = trace.rows
        fractions = np.array([column.clipped[row] for column in columns])
        bounds = [column.bounds[:, row] for column in columns if column.bounds is not None]
        band = np.transpose(bounds) if len(bounds) == len(columns) else None
        handles.append(_draw_line(axes, levels, fractions, band, trace))
    axes.plot([0, 1], [0, 1], **_REFERENCE_STYLE)
    axes.set(xlabel="level of the quantile", ylabel="share of truths at or below it")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    _style_axes(axes, None, "y")
    return handles


def _draw_rows_as_line(
    axes: Axes,
    values: Values,
    rows: Indices,
    positions: Floats,
    trace: Trace,
    gaps: Indices,
) -> Line2D:
    """Draw `rows` as a line, with a break before each index in `gaps`."""
    x = np.insert(positions, gaps, positions[gaps])
    y = np.insert(values.clipped[rows], gaps, np.nan)
    bounds = None
    if values.bounds is not None:
        bounds = np.insert(values.bounds[:, rows], gaps, np.nan, axis=1)
    line = _draw_line(axes, x, y, bounds, trace)
    clipped_x = positions[values.is_clipped[rows]]
    _mark_clipped(axes, clipped_x, np.full(len(clipped_x), values.floor), "v", line.get_color())
    return line


def _mark_clipped(axes: Axes, x: Floats, y: Floats, marker: str, colour: ColorType) -> None:
    if len(x):
        axes.scatter(x, y, 60, marker=marker, color=colour, clip_on=False, zorder=3, gid="clipped")


def _draw_line(axes: Axes, x: Floats, y: Floats, bounds: Floats | None, trace: Trace) -> Line2D:
    is_present = np.pad(~np.isnan(y), 1)
    # A point without neighbours is on no line segment, so it needs a marker.
    is_isolated = is_present[1:-1] & ~is_present[:-2] & ~is_present[2:]
    (line,) = axes.plot(
        x,
        y,
        marker="o",
        markersize=3.5,
        markevery=None if len(y) <= _MAX_MARKERS else is_isolated,
        color=trace.colour,
        linestyle=trace.line_style,
    )
    if bounds is not None:
        low, high = bounds
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        if is_isolated.any():
            axes.vlines(x[is_isolated], low[is_isolated], high[is_isolated], color=line.get_color())
    return line


def _draw_bar_set(
    axes: Axes,
    values: Values,
    rows: Indices,
    centres: Floats,
    thickness: float,
    colour: ColorType | list[str],
    is_labelled: bool,
    hatch: str | None = None,
) -> BarContainer:
    lengths = values.clipped[rows]
    bars = axes.barh(
        centres,
        lengths,
        thickness,
        xerr=None if values.bounds is None else abs(values.bounds[:, rows] - lengths),
        capsize=3 if is_labelled else 0,
        color=colour,
        hatch=hatch,
    )
    is_clipped = values.is_clipped[rows]
    _mark_clipped(axes, lengths[is_clipped], centres[is_clipped], "<", "black")
    needs_label = is_labelled | is_clipped | np.isnan(lengths)
    for row, centre in zip(rows[needs_label], centres[needs_label], strict=True):
        high = np.nan if values.bounds is None else values.bounds[1, row]
        # The label goes to the right of 0, since the tick labels are on the left.
        axes.annotate(
            values.format_score(row),
            (np.nanmax([0, values.clipped[row], high]), centre),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            size="small",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
        )
    return bars


def _label_bar_axes(axes: Axes, values: Values, key: Key, order: Indices) -> None:
    axes.set_yticks(range(len(order)), key.format_tick_labels(order), **PLAIN_TEXT)
    axes.set_ylim(len(order) - 0.4, -0.6)
    _style_axes(axes, values, "x")
    left, right = axes.get_xlim()
    axes.set_xlim(left, max(right, 0) + 0.14 * (right - left))  # for the longest bar's label
    axes.locator_params("x", nbins=5)


def _style_axes(axes: Axes, values: Values | None, score_axis: Literal["x", "y"]) -> None:
    if values is not None:
        set_label = axes.set_xlabel if score_axis == "x" else axes.set_ylabel
        set_label(values.title, **PLAIN_TEXT)
        if values.reference is not None:
            draw_reference = axes.axvline if score_axis == "x" else axes.axhline
            draw_reference(values.reference, **_REFERENCE_STYLE)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x" if score_axis == "x" else "both", alpha=0.25)
