"""Selecting the type of chart for a result's keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from errfold.output.coordinates import Coordinates
from errfold.plots import charts
from errfold.plots.charts import Trace
from errfold.plots.heat_maps import MAX_NOMINAL_LABELS, draw_heat_map
from errfold.plots.keys import Indices, Key
from errfold.plots.values import Values
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_FACETS = 24
_MAX_LINES = 8  # for the labels of a second key
_MIN_ROWS_PER_MAP = 4
_PANEL_HEIGHT = 3.6  # in inches


class Chart(NamedTuple):
    """How each metric is drawn."""

    # Takes the axes, the values and, if there are `facets`, the rows of one. It returns the
    # mappable if `has_colour_bar`, and otherwise the legend's handles.
    draw: Callable[..., Any]
    traces: Sequence[Trace] = ()
    legend_title: str = ""
    facets: Key | None = None  # each of its labels has a separate panel
    has_colour_bar: bool = False
    height: float = _PANEL_HEIGHT
    nominal_y_key: Key | None = None  # its tick labels need extra width


def select_chart(
    models: Key, keys: list[Key], coordinates: Coordinates | None, has_intervals: bool
) -> Chart:
    if not keys:
        draw = functools.partial(charts.draw_leaderboard, models=models)
        return Chart(draw, height=min(1.3 + 0.28 * len(models), 40), nominal_y_key=models)
    if len(keys) == 1:
        return _select_one_key_chart(keys[0], models)
    if len(keys) == 2:
        chart = _select_two_key_chart(keys[0], keys[1], coordinates, has_intervals, models)
    else:
        chart = _select_faceted_maps(models, keys, coordinates)
    return chart or _select_one_key_chart(Key.combine(keys), models)


def build_traces(key: Key) -> list[Trace]:
    """Return a trace for each label of `key`. Ordered labels get a sequential colormap."""
    colours = None
    if key.positions is not None and key.name != "model":
        colormap = import_optional("matplotlib", "plot").colormaps["viridis"]
        colours = colormap(np.linspace(0, 0.88, len(key)))
    traces = []
    for index, name in enumerate(key.format_labels()):
        colour = None if colours is None else tuple(colours[index])
        traces.append(Trace(name, np.flatnonzero(key.codes == index), index, colour))
    return traces


def _select_one_key_chart(key: Key, models: Key) -> Chart:
    traces = build_traces(models)
    has_many_labels = len(key) > MAX_NOMINAL_LABELS
    if key.positions is not None and (key.is_numeric or key.is_date or has_many_labels):
        return Chart(functools.partial(charts.draw_lines, key=key, traces=traces), traces)
    if has_many_labels:
        return Chart(functools.partial(charts.draw_ranked_curves, key=key, traces=traces), traces)
    height = min(max(2.6, 1.2 + len(key) * (0.12 + 0.1 * len(traces))), 16)
    draw = functools.partial(charts.draw_bars, key=key, traces=traces)
    return Chart(draw, traces, height=height, nominal_y_key=key)


def _select_faceted_maps(
    models: Key, keys: list[Key], coordinates: Coordinates | None
) -> Chart | None:
    """Return a map for each model and each combination of the other keys, if those are few."""
    y_key = next((key for key in keys if key.is_map_axis("Y")), None)
    x_key = next((key for key in keys if key.is_map_axis("X")), None)
    if y_key is None or x_key is None:
        return None
    facet_keys = [key.qualify_labels() for key in keys if key is not y_key and key is not x_key]
    if len(models) > 1:
        facet_keys.append(models)
    facets = Key.combine(facet_keys)
    if len(facets) > min(MAX_FACETS, len(facets.codes) / _MIN_ROWS_PER_MAP):
        return None
    return _select_two_key_chart(y_key, x_key, coordinates, has_intervals=False, facets=facets)


def _select_two_key_chart(
    y_key: Key, x_key: Key, coordinates: Coordinates | None, has_intervals: bool, facets: Key
) -> Chart | None:
    """Return lines or a heat map, or None if the two keys are better drawn as a combined one."""
    is_oriented = y_key.is_map_axis("Y") or y_key.increases_downward or x_key.is_map_axis("X")
    is_transposed = x_key.is_map_axis("Y") or y_key.is_map_axis("X")
    if x_key.increases_downward or (is_transposed and not is_oriented):
        y_key, x_key = x_key, y_key
    has_map_axes = y_key.is_map_axis("Y") and x_key.is_map_axis("X")
    is_map = has_map_axes or y_key.is_index or y_key.increases_downward
    if not is_map:
        for trace_key, axis_key in ((y_key, x_key), (x_key, y_key)):
            if axis_key.positions is not None and len(trace_key) <= _MAX_LINES:
                traces = build_traces(trace_key)
                draw = functools.partial(_draw_facet_lines, key=axis_key, traces=traces)
                return Chart(draw, traces, trace_key.title, facets)

    group_count = len(y_key.codes) // len(facets)
    are_both_nominal = y_key.positions is None and x_key.positions is None
    if are_both_nominal and 2 * group_count <= len(y_key) * len(x_key):
        return None  # one key is nested in the other, so a heat map would be mostly empty
    if has_intervals and group_count <= MAX_NOMINAL_LABELS and not is_map:
        return None  # colours cannot show an interval
    if x_key.positions is None and (not are_both_nominal or len(x_key) > len(y_key)):
        y_key, x_key = x_key, y_key  # nominal labels are more legible on the y axis
    return Chart(
        functools.partial(draw_heat_map, y_key=y_key, x_key=x_key, coordinates=coordinates),
        facets=facets,
        has_colour_bar=True,
        height=_compute_heat_map_height(y_key, x_key),
        nominal_y_key=y_key if y_key.positions is None else None,
    )


def _draw_facet_lines(
    axes: Axes, values: Values, rows: Indices, key: Key, traces: Sequence[Trace]
) -> charts.Handles:
    facet_traces = [trace._replace(rows=np.intersect1d(trace.rows, rows)) for trace in traces]
    return charts.draw_lines(axes, values, key, facet_traces)


def _compute_heat_map_height(y_key: Key, x_key: Key) -> float:
    height = _PANEL_HEIGHT
    if y_key.positions is None:
        height = max(height, 1.5 + 0.17 * min(len(y_key), MAX_NOMINAL_LABELS))
    if x_key.positions is None:  # its tick labels may be rotated
        return height + 0.05 * max(map(len, x_key.format_tick_labels(slice(MAX_NOMINAL_LABELS))))
    if y_key.positions is not None and y_key.is_latitude and x_key.is_longitude:
        return float(np.clip(1.2 + 4.6 * np.ptp(y_key.positions) / np.ptp(x_key.positions), 2.2, 5))
    return height
