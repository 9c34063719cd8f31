"""Drawing the result of `rank_histogram`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.index import decode_labels
from errfold.grouping.values import Labels
from errfold.output.frames import Columns
from errfold.output.histograms import RANK, get_key_columns
from errfold.plots.keys import PLAIN_TEXT, shorten_label
from errfold.plots.selection import MAX_FACETS
from errfold.runtime.libraries import import_optional
from errfold.sources.label_columns import read_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import DataArray

_MAX_COLUMNS = 6
_WRAPPED_COLUMNS = 4
_MAX_TITLE_LENGTH = 36


def draw_rank_histograms(histograms: NDArray[np.float64] | DataArray) -> Figure:
    """Draw a panel of bars for each histogram, with a line at the level of a flat one."""
    if not isinstance(histograms, np.ndarray):
        histograms = histograms.transpose(..., RANK)
    values = np.asarray(histograms)
    has_ranks = values.dtype.kind == "f" and values.ndim and values.shape[-1] > 1
    if not has_ranks or (abs(values.sum(axis=-1) - 1) > 1e-6).any() or not values.size:
        raise TypeError(
            "expected a result, a frame from evaluate_table, or an array from rank_histogram, "
            "whose last axis sums to 1"
        )
    rank_count = values.shape[-1]
    rows = values.reshape(-1, rank_count)
    if len(rows) > MAX_FACETS:
        raise InputError(
            "each rank histogram needs a panel, and {count:,} exceed the limit of {limit}: pool "
            "more of the data, or select some by indexing or with to_xarray().sel",
            count=len(rows),
            limit=MAX_FACETS,
        )
    is_numpy = isinstance(histograms, np.ndarray)
    keys = get_key_columns(histograms) if is_numpy else _read_coordinates(histograms)  # type: ignore[arg-type]
    if not keys and len(rows) > 1:
        keys = {"index": Labels(np.arange(len(rows)))}
    labels = {name: list(map(str, column.to_plain())) for name, column in keys.items()}

    column_count = _count_columns(list(labels.values()), len(rows))
    row_count = math.ceil(len(rows) / column_count)
    size = (1.6 + 3.4 * column_count, 0.8 + 2.6 * row_count)
    pyplot = import_optional("matplotlib.pyplot", "plot")
    figure: Figure = pyplot.figure(figsize=size, layout="constrained")
    for index, fractions in enumerate(rows):
        first_panel = figure.axes[0] if index else None
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=first_panel)
        axes.bar(np.arange(rank_count), fractions, width=0.9)
        axes.axhline(1 / rank_count, color="black", linewidth=1, linestyle="--", gid="reference")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xlabel="members below the truth", ylabel="fraction of pairs")
        parts = [f"{name}: {shorten_label(labels[name][index])}" for name in labels]
        title = ", ".join(parts)
        if len(title) > _MAX_TITLE_LENGTH:
            title = "\n".join(parts)
        axes.set_title(title or "rank histogram", **PLAIN_TEXT)
    return figure


def _read_coordinates(histograms: DataArray) -> Columns:
    """Return the scalar coordinates and those of the dimensions, with a row for each histogram."""
    template = histograms.isel({RANK: 0}, drop=True)
    scalar_names = [name for name, values in template.coords.items() if not values.dims]
    keys = {}
    for name in [*scalar_names, *template.dims]:
        values = template[name].variable.set_dims(template.sizes).values.ravel()
        keys[str(name)] = decode_labels(read_labels(str(name), values)).unpack_strings()
    return keys


def _count_columns(labels_by_key: list[list[str]], panel_count: int) -> int:
    """Give each label of the last varying key a column, if its labels repeat in every row."""
    for labels in reversed(labels_by_key):
        count = len(set(labels))
        if count > 1:
            if count <= _MAX_COLUMNS and labels == labels[:count] * (panel_count // count):
                return count
            break
    return min(panel_count, _WRAPPED_COLUMNS)
