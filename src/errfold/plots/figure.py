"""`plot`, and the layout of a figure's panels and legends."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from errfold.errors import InputError, create_unknown_name_error
from errfold.grouping.index import decode_labels
from errfold.grouping.values import Labels, to_object_array
from errfold.output import frames
from errfold.output.coordinates import Coordinates
from errfold.output.histograms import RANK
from errfold.output.result import Result
from errfold.output.variables import VARIABLE
from errfold.plots import charts
from errfold.plots.charts import Trace
from errfold.plots.columns import reorder_columns
from errfold.plots.keys import PLAIN_TEXT, Key, shorten_label
from errfold.plots.rank_histograms import draw_rank_histograms
from errfold.plots.selection import MAX_FACETS, Chart, build_traces, select_chart
from errfold.plots.values import Values
from errfold.runtime.libraries import get_library_name, import_optional
from errfold.sources.label_columns import read_labels
from errfold.sources.named_arrays import has_dimension_names

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.collections import Collection
    from matplotlib.figure import Figure

    type Frame = pd.DataFrame | pl.DataFrame | pa.Table

_MAX_RELIABILITY_CURVES = 12
_MAX_LEGEND_ROWS = 16
_PANEL_WIDTH = 5.2  # in inches


def plot(
    scores: Result | Frame | np.ndarray | xr.DataArray,
    metrics: str | Sequence[str] | None = None,
    *,
    unit: str | None = None,
) -> Figure:
    """Draw a result, or a frame from `evaluate_table`, and return the Matplotlib figure.

    Each metric gets a panel: sorted bars for models and named groups, lines over numbers or
    dates, a ranked curve for many named groups, and lines or a map for two keys. The levels of
    `calibration` share a reliability diagram. Each label of the key `variable` has its own panels.

    Args:
        scores: A `Result`, a frame from `evaluate_table`, or an array from `rank_histogram`.
        metrics: The names of the columns to draw. By default, every metric is drawn.
        unit: The data's unit, such as "MW", for the labels. xarray objects supply their own.

    >>> import errfold as ef
    >>> figure = ef.plot(ef.evaluate([1, 2], {"old": [0, 0], "new": [1, 1]}, "mae"))
    >>> [panel.get_title() for panel in figure.axes]
    ['mae']
    """
    if isinstance(scores, np.ndarray) or (has_dimension_names(scores) and RANK in scores.dims):  # type: ignore[union-attr]
        return draw_rank_histograms(scores)  # type: ignore[arg-type]
    if isinstance(scores, Result):
        coordinates = scores.coordinates()
        return draw(scores.columns(), tuple(coordinates.sizes.values()), metrics, coordinates, unit)
    return draw(reorder_columns(_read_columns(scores)), (), metrics, None, unit)


def _read_columns(frame: Any) -> frames.Columns:
    library = get_library_name(frame)
    if library not in frames.CONVERTERS or not hasattr(frame, "columns"):
        raise TypeError(f"expected a result, or a frame from evaluate_table, not {frame!r:.60}")
    if library == "pandas":
        index_names = [name for name in frame.index.names if name not in (None, *frame.columns)]
        if index_names:
            frame = frame.reset_index(index_names)
    names = frame.column_names if library == "pyarrow" else frame.columns
    return {name: decode_labels(read_labels(name, frame[name])).unpack_strings() for name in names}


class _PanelGrid(NamedTuple):
    row_count: int
    column_count: int
    stride: int  # the number of subplot indices from one metric's first panel to the next's


@dataclasses.dataclass
class _Section:
    """What is drawn of one variable. It shares no axis or colour scale with other variables."""

    variable: str  # empty unless there are several
    selected: list[Values]
    calibrations: list[Values]
    chart: Chart
    facets: list[Trace]
    models: Key
    keys: list[Key]
    constant_keys: list[Key]


def draw(
    columns: frames.Columns,
    shape: tuple[int, ...],
    metrics: str | Sequence[str] | None = None,
    known: Coordinates | None = None,
    unit: str | None = None,
) -> Figure:
    """Draw tidy columns. `shape` and `known` are the shape and coordinates of the kept axes."""
    pyplot = import_optional("matplotlib.pyplot", "plot")
    if "count" not in columns or "omitted" not in columns:
        raise InputError("plot takes a result of evaluate, or a frame from evaluate_table")
    if not len(columns["count"].values):
        raise InputError("there is nothing to draw: the frame has no rows")
    sections = _plan_sections(columns, shape, _select_columns(columns, metrics), known, unit)
    drawn_names = [values.name for section in sections for values in section.selected]
    metric_indices = {name: index for index, name in enumerate(dict.fromkeys(drawn_names))}
    has_reliability = any(section.calibrations for section in sections)
    facet_count = max(1, *(len(section.facets) for section in sections))
    grid = _plan_grid(len(metric_indices), len(sections), facet_count, has_reliability)
    sizes = [_compute_figure_size(section.chart, grid, has_reliability) for section in sections]
    figure: Figure = pyplot.figure(figsize=np.max(sizes, axis=0), layout="constrained")

    def add_panel(metric_index: int, offset: int) -> Axes:
        index = metric_index * grid.stride + offset
        return figure.add_subplot(grid.row_count, grid.column_count, index + 1)

    # A trace's colour depends on the other traces, so one legend serves only equal sets.
    trace_names = {tuple(trace.name for trace in section.chart.traces) for section in sections}
    for section_index, section in enumerate(sections):
        chart = section.chart
        offsets = section_index * facet_count + np.arange(max(len(section.facets), 1))
        handles: charts.Handles = []
        panels_by_name = {}
        for values in section.selected:
            panels = [add_panel(metric_indices[values.name], int(offset)) for offset in offsets]
            handles = _draw_metric(panels, section, values)
            panels_by_name[values.name] = panels
            if len(trace_names) > 1:
                _add_legend(panels[0], handles, chart.traces, chart.legend_title)
        if not chart.has_colour_bar:
            for name, rmse_name in _pair_spreads(section.selected):
                _share_score_axis([*panels_by_name[name], *panels_by_name[rmse_name]], chart)
        if len(trace_names) == 1 and not figure.legends:
            _add_legend(figure, handles, chart.traces, chart.legend_title)
        if section.calibrations:
            axes = add_panel(len(metric_indices), section_index)
            has_other_legends = figure.legends or len(sections) > 1
            _draw_calibrations(axes, section, axes if has_other_legends else figure)
    if title := _format_constant_keys(sections):
        figure.suptitle(title, size="medium", **PLAIN_TEXT)
    return figure


def _plan_sections(
    columns: frames.Columns,
    shape: tuple[int, ...],
    names: list[str],
    known: Coordinates | None,
    unit: str | None,
) -> list[_Section]:
    """Return a section for each label of the key `variable`, or one for all the rows."""
    unit = unit or (known.unit if known else None)
    variables = None
    if VARIABLE in frames.get_key_names(columns):
        variables = Key.from_column(VARIABLE, columns[VARIABLE], {})
    if variables is None or len(variables) == 1:
        return [_plan_section("", columns, shape, names, known, unit)]
    if len(variables) > MAX_FACETS:
        raise InputError(
            "each label of the key 'variable' needs a panel, and {count:,} exceed the limit of "
            "{limit}: select some",
            count=len(variables),
            limit=MAX_FACETS,
        )
    if known and VARIABLE in known.sizes:
        sizes = {dim: size for dim, size in known.sizes.items() if dim != VARIABLE}
        coords = {name: item for name, item in known.variables.items() if VARIABLE not in item.dims}
        known = dataclasses.replace(known, sizes=sizes, variables=coords)
        shape = tuple(sizes.values())
    sections = []
    for code, variable in enumerate(variables.format_labels()):
        rows = np.flatnonzero(variables.codes == code)
        subset = {name: column.take(rows) for name, column in columns.items() if name != VARIABLE}
        variable_unit = unit or (known.attrs.get(variable, {}).get("units") if known else None)
        sections.append(_plan_section(variable, subset, shape, names, known, variable_unit))
    return sections


def _plan_section(
    variable: str,
    columns: frames.Columns,
    shape: tuple[int, ...],
    names: list[str],
    known: Coordinates | None,
    unit: str | None,
) -> _Section:
    selected = [Values(columns, name, unit) for name in names]
    models, keys, constant_keys = _build_keys(columns, known)

    # The calibration columns share a reliability diagram, and each other column has its panels.
    calibrations = [values for values in selected if values.level is not None]
    if len(models.codes) > _MAX_RELIABILITY_CURVES or (keys and len(calibrations) < 2):
        calibrations = []
    selected = [values for values in selected if values not in calibrations]
    values_by_name = {values.name: values for values in selected}
    for name, rmse_name in _pair_spreads(selected):
        values_by_name[name].share_colour_scale(values_by_name[rmse_name])
    has_intervals = any(values.bounds is not None for values in selected)
    chart = select_chart(models, keys, known, has_intervals)
    if len(keys) > 2 and len(shape) > 2 and chart.facets is None:
        raise InputError("a result of shape {shape} cannot be drawn: pool more axes", shape=shape)
    facets = build_traces(chart.facets) if chart.facets and selected else []
    if len(facets) > MAX_FACETS:
        raise InputError(
            "with two keys each model needs a panel, and {count:,} exceed the limit of {limit}",
            count=len(facets),
            limit=MAX_FACETS,
        )
    return _Section(variable, selected, calibrations, chart, facets, models, keys, constant_keys)


def _format_constant_keys(sections: list[_Section]) -> str:
    """Return the figure's title. It names the variables if their constant labels differ."""
    titles = {}
    for section in sections:
        parts = [f"{key.title}: {key.format_tick_labels([0])[0]}" for key in section.constant_keys]
        titles[section.variable] = ", ".join(parts)
    if len(set(titles.values())) == 1:
        return titles[sections[0].variable]
    return "; ".join(f"{variable} ({title})" for variable, title in titles.items() if title)


def _plan_grid(
    metric_count: int, variable_count: int, facet_count: int, has_reliability: bool
) -> _PanelGrid:
    """Start a new row for each metric if it has several panels, and otherwise fill the rows."""
    if variable_count * facet_count > 1:
        column_count = min(facet_count if facet_count > 1 else variable_count, 4)
        rows_per_metric = math.ceil(variable_count * facet_count / column_count)
        reliability_rows = math.ceil(variable_count / column_count) if has_reliability else 0
        row_count = metric_count * rows_per_metric + reliability_rows
        return _PanelGrid(row_count, column_count, stride=rows_per_metric * column_count)
    panel_count = metric_count + int(has_reliability)
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    return _PanelGrid(math.ceil(panel_count / column_count), column_count, stride=1)


def _compute_figure_size(
    chart: Chart, grid: _PanelGrid, has_reliability: bool
) -> tuple[float, float]:
    width = _PANEL_WIDTH
    if chart.nominal_y_key:
        label_length = max(map(len, chart.nominal_y_key.format_tick_labels(slice(200))))
        width += 0.07 * max(label_length - 10, 0)
    if chart.has_colour_bar:
        width += 0.6
    height = max(chart.height, 4.2) if has_reliability else chart.height
    return width * grid.column_count, height * grid.row_count + 0.2


def _select_columns(columns: frames.Columns, metrics: str | Sequence[str] | None) -> list[str]:
    """Return the names of the columns to draw. A family's name selects all its members."""
    metric_names = frames.get_metric_names(columns)
    score_names = frames.get_score_names(columns)
    if metrics is None:
        metrics = metric_names
    elif isinstance(metrics, str):
        metrics = [metrics]
    selected = []
    for name in metrics:
        members = [member for member in metric_names if member.rpartition("_")[0] == name]
        if name in score_names:
            selected.append(name)
        elif members:
            selected += members
        else:
            raise create_unknown_name_error("metric", name, score_names)
    if not selected:
        raise InputError("there is nothing to draw: name at least one metric in {metrics}")
    return selected


def _build_keys(
    columns: frames.Columns, coordinates: Coordinates | None
) -> tuple[Key, list[Key], list[Key]]:
    """Return the models in input order, the keys to draw over, and the other, constant keys."""
    row_count = len(columns["count"].values)
    attrs = coordinates.attrs if coordinates else {}
    keys = {}
    for name in frames.get_key_names(columns):
        key = Key.from_column(name, columns[name], attrs.get(name, {}))
        if coordinates and name in coordinates.sizes and key.is_identifier:
            name_coordinate = coordinates.find_name_coordinate(name)
            if name_coordinate:
                labels = coordinates.broadcast_to_rows(name_coordinate, row_count)
                key = Key.from_column(name, labels, {})
        keys[name] = key

    models = keys.pop("model", None)
    if models is None:
        models = Key("model", Labels(to_object_array([""])), np.zeros(row_count, np.intp))
    _, first_rows = np.unique(models.codes, return_index=True)
    order = np.argsort(first_rows)
    models = Key("model", models.labels.take(order), np.argsort(order)[models.codes])

    row_codes = models.codes
    for key in keys.values():
        _, row_codes = np.unique(row_codes * len(key) + key.codes, return_inverse=True)
    if row_codes.max() + 1 < row_count:
        raise InputError(
            "several rows have the same {names}, so they would overlap: give each a distinct label",
            names=", ".join([*map(str, keys), "model"]),
        )

    varying_keys = [key for key in keys.values() if len(key) > 1]
    constant_keys = [key for key in keys.values() if len(key) <= 1]
    if constant_keys and not varying_keys:
        varying_keys.append(constant_keys.pop())
    return models, varying_keys, constant_keys


def _draw_metric(panels: list[Axes], section: _Section, values: Values) -> charts.Handles:
    """Draw one metric on its panels, which share a scale. Return the handles for a legend."""
    chart, facets = section.chart, section.facets
    for index, axes in enumerate(panels):
        if facets:
            artists = chart.draw(axes, values, facets[index].rows)
        else:
            artists = chart.draw(axes, values)
        title = _format_title(values.name, section)
        if len(facets) > 1:
            title += f": {shorten_label(facets[index].name)}"
        axes.set_title(title, **PLAIN_TEXT)
    if chart.has_colour_bar:
        _add_colour_bar(panels[-1], artists, values)
        return []
    if len(panels) > 1:
        _share_score_axis(panels, chart)
    return artists


def _format_title(name: str, section: _Section) -> str:
    return f"{name} of {shorten_label(section.variable)}" if section.variable else name


def _pair_spreads(selected: list[Values]) -> list[tuple[str, str]]:
    """Pair each `spread` with the `rmse` of the same prefix, against which it is judged."""
    names = [values.name for values in selected]
    pairs = []
    for name in names:
        rmse_name = name.removesuffix("spread") + "rmse"
        if name.endswith("spread") and rmse_name in names:
            pairs.append((name, rmse_name))
    return pairs


def _share_score_axis(panels: list[Axes], chart: Chart) -> None:
    """Give the panels the union of their limits. Bars are horizontal, and lines are not."""
    has_bars = chart.nominal_y_key is not None
    limits = [axes.get_xlim() if has_bars else axes.get_ylim() for axes in panels]
    for axes in panels:
        set_limits = axes.set_xlim if has_bars else axes.set_ylim
        set_limits(np.min(limits), np.max(limits))


def _add_colour_bar(axes: Axes, mappable: Collection, values: Values) -> None:
    # As an inset, the bar is as tall as a map of any aspect ratio.
    inset = axes.inset_axes((1.03, 0, 0.035, 1))
    extend = "min" if values.is_clipped.any() else "neither"
    bar = axes.figure.colorbar(mappable, cax=inset, extend=extend)
    bar.set_label(values.title, **PLAIN_TEXT)
    minimum, maximum = mappable.get_clim()
    if values.reference is not None and minimum < values.reference < maximum:
        bar.ax.axhline(values.reference, color="black", linewidth=1, gid="reference")


def _draw_calibrations(axes: Axes, section: _Section, legend_parent: Axes | Figure) -> None:
    """Draw the reliability diagram, with a curve for each row."""
    models, keys = section.models, section.keys
    trace_keys = [models, *keys] if len(models) > 1 or not keys else keys
    key = Key.combine(trace_keys) if len(trace_keys) > 1 else trace_keys[0]
    traces = build_traces(key)
    handles = charts.draw_reliability(axes, section.calibrations, traces)
    axes.set_title(_format_title("calibration", section), **PLAIN_TEXT)
    _add_legend(legend_parent, handles, traces, key.title if keys else "")


def _add_legend(
    parent: Axes | Figure, handles: charts.Handles, traces: Sequence[Trace], title: str
) -> None:
    """Add a legend beside a figure or inside a panel, if there are several traces."""
    if len(handles) < 2:
        return
    names = [shorten_label(trace.name) for trace in traces]
    options: dict[str, Any] = {"loc": "upper left", "fontsize": "small"}
    if isinstance(parent, import_optional("matplotlib.figure", "plot").Figure):
        column_count = math.ceil(len(traces) / _MAX_LEGEND_ROWS)
        options = {"loc": "outside right upper", "ncols": column_count}
        width, height = parent.get_size_inches()
        width += column_count * (0.7 + 0.08 * max(map(len, [title, *names])))
        parent.set_size_inches(width, max(height, 0.5 + 0.22 * min(len(names), _MAX_LEGEND_ROWS)))
    # Matplotlib would drop a name that starts with an underscore, and typeset one with dollars.
    placeholders = ["name"] * len(names)
    legend = parent.legend(handles, placeholders, frameon=False, **options)  # type: ignore[arg-type]
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN_TEXT)
    legend.set_title(title)
    legend.get_title().set(**PLAIN_TEXT)
