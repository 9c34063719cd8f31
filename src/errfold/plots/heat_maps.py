"""Scores over two keys as colours: maps on their coordinates, and heat maps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from errfold.output.coordinates import Coordinates
from errfold.plots.gaps import compute_steps_without_gaps, find_gaps
from errfold.plots.keys import (
    PLAIN_TEXT,
    Floats,
    Indices,
    Key,
    is_geographic,
    rotate_crowded_labels,
)
from errfold.plots.values import Values
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import XAxis, YAxis
    from matplotlib.collections import Collection

MAX_NOMINAL_LABELS = 30  # on one axis
_MIN_GRID_DENSITY = 0.05  # below this fraction of all label combinations, draw a scatter plot
_MAX_ASPECT_RATIO = 8  # a thinner map is stretched, or it would be drawn as a line
_NAN_COLOUR = "0.82"
_CLIPPED_COLOUR = "crimson"


def draw_heat_map(
    axes: Axes,
    values: Values,
    rows: Indices,
    y_key: Key,
    x_key: Key,
    coordinates: Coordinates | None,
) -> Collection:
    """Draw `rows` on a colour scale that spans all rows. Return the mappable for a colour bar."""
    colour_options = _build_colour_options(values)
    is_sparse = len(rows) < _MIN_GRID_DENSITY * len(y_key) * len(x_key)
    if is_sparse and y_key.is_numeric and x_key.is_numeric:
        assert x_key.positions is not None and y_key.positions is not None
        x = x_key.positions[x_key.codes[rows]]
        y = y_key.positions[y_key.codes[rows]]
        points = axes.scatter(x, y, 16, values.finite[rows], plotnonfinite=True, **colour_options)
        x_key.label_axis(axes.xaxis)
        y_key.label_axis(axes.yaxis)
        return points

    y_edges, y_bin_by_label = _lay_out_axis(y_key, axes.yaxis, values)
    x_edges, x_bin_by_label = _lay_out_axis(x_key, axes.xaxis, values)
    y_bins = y_bin_by_label[y_key.codes]
    x_bins = x_bin_by_label[x_key.codes]
    shown_rows = rows[(y_bins[rows] >= 0) & (x_bins[rows] >= 0)]
    grid = np.full((len(y_edges) - 1, len(x_edges) - 1), np.nan)
    grid[y_bins[shown_rows], x_bins[shown_rows]] = values.finite[shown_rows]

    is_lat_lon = y_key.is_latitude and x_key.is_longitude
    if not is_lat_lon and coordinates:
        centres = _find_curvilinear_grid(coordinates, {y_key.name, x_key.name}, y_bins, x_bins)
        if centres is not None:
            axes.clear()
            axes.set(xlabel="longitude", ylabel="latitude")
            return axes.pcolormesh(
                *centres, grid, shading="nearest", rasterized=True, **colour_options
            )
    mesh = axes.pcolormesh(x_edges, y_edges, grid, rasterized=True, **colour_options)
    axes.set(xlim=x_edges[[0, -1]], ylim=y_edges[[0, -1]])
    if y_key.positions is None or y_key.is_index or y_key.increases_downward:
        axes.invert_yaxis()
    if is_lat_lon:  # a degree of longitude shrinks away from the equator
        aspect = 1 / max(np.cos(np.deg2rad(y_edges[[0, -1]].mean())), 0.3)
        height = aspect * np.ptp(y_edges)
        width = np.ptp(x_edges)
        if max(height, width) <= _MAX_ASPECT_RATIO * min(height, width):
            axes.set_aspect(aspect)
    return mesh


def _build_colour_options(values: Values) -> dict[str, Any]:
    finite = values.colour_scale_scores[~np.isnan(values.colour_scale_scores)]
    minimum = float(finite.min()) if finite.size else 0
    maximum = float(finite.max()) if finite.size else 1
    if values.is_signed:
        centre = values.best or 0
        radius = max(maximum - centre, centre - minimum) or 1
        minimum = centre - radius
        maximum = centre + radius
    colormap = import_optional("matplotlib", "plot").colormaps[
        "RdBu_r" if values.is_signed else "viridis"
    ]
    under_colour = _CLIPPED_COLOUR if values.is_clipped.any() else None
    colormap = colormap.with_extremes(bad=_NAN_COLOUR, under=under_colour)
    return {"cmap": colormap, "vmin": minimum, "vmax": maximum}


def _lay_out_axis(key: Key, axis: XAxis | YAxis, values: Values) -> tuple[Floats, Indices]:
    """Label `axis`. Return its bin edges, and each label's bin, or -1 if it is not shown."""
    bins = np.full(len(key), -1)
    if key.positions is None:
        order = np.arange(len(key))
        title = key.title
        if len(key) > MAX_NOMINAL_LABELS:
            order = values.rank_labels(key.codes, len(key), worst_first=True)[:MAX_NOMINAL_LABELS]
            title += f": the {MAX_NOMINAL_LABELS} {values.worst_label} of {len(key):,}"
        axis.set_ticks(range(len(order)), key.format_tick_labels(order), **PLAIN_TEXT)
        axis.set_label_text(title, **PLAIN_TEXT)
        rotate_crowded_labels(axis)
        bins[order] = range(len(order))
        return np.arange(len(order) + 1, dtype=np.float64) - 0.5, bins

    key.label_axis(axis)
    order = np.argsort(key.positions, kind="stable")
    centres = key.positions[order]
    half_steps = np.array([0.5])
    if len(centres) > 1:
        half_steps = compute_steps_without_gaps(centres, key.is_regular) / 2
    gaps = find_gaps(centres, key.is_regular)
    ranks = np.arange(len(order))
    bins[order] = ranks + np.searchsorted(gaps, ranks, "right")  # each gap is an empty bin
    edges = np.r_[
        centres[0] - half_steps[0], centres[:-1] + half_steps, centres[-1] + half_steps[-1]
    ]
    edges = np.insert(edges, gaps + 1, centres[gaps] - half_steps[gaps - 1])
    if key.is_latitude and abs(centres).max() <= 90:
        edges = edges.clip(-90, 90)
    return edges, bins


def _find_curvilinear_grid(
    coordinates: Coordinates, dims: set[str], y_bins: Indices, x_bins: Indices
) -> tuple[Floats, Floats] | None:
    """Return the 2-D longitudes and latitudes over `dims`, if they exist and can be drawn."""
    grids = []
    for standard_name in ("longitude", "latitude"):
        name = _find_geographic_coordinate(coordinates, dims, standard_name)
        if name is None:
            return None
        grid = np.full((y_bins.max() + 1, x_bins.max() + 1), np.nan)
        grid[y_bins, x_bins] = coordinates.broadcast_to_rows(name, len(y_bins)).values
        grids.append(grid)
    if not np.isfinite(grids).all():
        return None
    longitudes, latitudes = grids
    for axis in (0, 1):
        east_steps = np.diff(longitudes, axis=axis)
        north_steps = np.diff(latitudes, axis=axis)
        distances = np.r_[0, np.hypot(east_steps, north_steps).mean(1 - axis).cumsum()]
        # A gap, or a jump across the date line or a pole, would stretch mesh cells over the map.
        if abs(east_steps).max(initial=0) > 90 or find_gaps(distances, is_regular=True).size:
            return None
    return longitudes, latitudes


def _find_geographic_coordinate(
    coordinates: Coordinates, dims: set[str], standard_name: str
) -> str | None:
    for name, coordinate in coordinates.variables.items():
        if set(coordinate.dims) != dims or coordinate.labels.values.dtype.kind not in "iuf":
            continue
        if is_geographic(standard_name, name, coordinates.attrs.get(name, {})):
            return name
    return None
