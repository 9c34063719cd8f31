"""The scale of MASE and RMSSE, from a history in arrays."""

from collections.abc import Iterator

import numpy as np

from errfold.engine.chunking import split_regions
from errfold.errors import InputError
from errfold.grouping.groups import UNGROUPED, GroupIndex
from errfold.grouping.key_table import Codes
from errfold.history.chunks import HistoryChunk, RunFinder, read_chunk
from errfold.history.seasons import Season, Seasons
from errfold.history.state import HistoryState
from errfold.messages import Hint
from errfold.metrics.scale import Scale
from errfold.sources.alignment import validate_alignment
from errfold.sources.arrays import is_on_device
from errfold.sources.batch import Batch, assemble_batch, name_columns
from errfold.sources.chunk_labels import ChunkLabels
from errfold.sources.dask_columns import compute_in_one_graph
from errfold.sources.grid import build_grid

_HISTORY_NAME = Hint(python="y", command="--train")


def naive_scale(y: object, *, season: Season = 1, series: object = None) -> Scale:
    """Return the `Scale` that MASE and RMSSE divide by: the seasonal-naive forecast's error.

        scale.mae = mean(abs(y[t] - y[t - season]))
        scale.rmse = sqrt(mean((y[t] - y[t - season])^2))

    A difference with a NaN in it is left out. An infinity, or an integer that float64 would round,
    raises an error.

    Args:
        y: The history, with each series' values in time order. It is a vector, in which series may
            be interleaved, or a grid with a series to a row, padded with NaN.
        season: The number of values in a season, or a mapping from each series' label to that.
        series: The label of each value's series, or for a grid, a column with one for each row.

    >>> import errfold as ef
    >>> ef.naive_scale([1, 2, 5]).mae
    2.0
    >>> ef.naive_scale([[1, 2, 5], [float("nan"), 3, 4]], series=[["a"], ["b"]]).mae
    array([2., 1.])
    """
    key_columns, key_names = name_columns("series", series)
    batch = _open_history(y, key_columns)
    key_count = len(key_columns)
    seasons = Seasons(season, key_count)
    groups = GroupIndex(key_count)
    state = HistoryState.create_empty()

    def add_new_series(chunk_groups: Codes) -> Codes:
        new = groups.get_new_groups(chunk_groups)
        state.add_series(new, seasons.get_lengths(groups.get_packed_labels(new), new.size))
        return chunk_groups

    state.accumulate(_read_chunks(batch, RunFinder(groups, add_new_series)))
    mae, rmse, _ = state.finalize()
    if not key_count:
        return Scale(mae.item(0), rmse.item(0))
    seen_series = np.flatnonzero(state.mark_seen_series()).astype(np.int32)
    ordered, _ = groups.sort(seen_series, range(key_count))
    return Scale(mae[ordered], rmse[ordered], groups.get_labels(ordered), key_names)


def _open_history(y: object, key_columns: dict[str, object]) -> Batch:
    keys = compute_in_one_graph({"y": y, **key_columns})
    y = keys.pop("y")
    aligned_keys = validate_alignment(y, {}, keys)
    batch = assemble_batch(("y", y), {}, {}, aligned_keys, UNGROUPED, grid=build_grid({"y": y}))
    if len(batch.shape) > 2 or not batch.size:
        raise InputError(
            "{y} must be a vector or a grid, and not empty, but has the shape {shape}",
            y=_HISTORY_NAME,
            shape=batch.shape,
        )
    if batch.shape[1:] > (1,) and not keys:
        raise InputError(
            "{y} has the shape {shape}, so it needs {advice}",
            y=_HISTORY_NAME,
            shape=batch.shape,
            advice=Hint(
                python="series: for a series to a row, pass series=np.arange(len(y))[:, None]",
                command="--train-series",
            ),
        )
    if any(is_on_device(operand.data) for operand in batch):
        raise InputError("naive_scale reads host arrays: move y and {series} off the device first")
    return batch


def _read_chunks(batch: Batch, run_finder: RunFinder) -> Iterator[HistoryChunk]:
    axes = tuple(range(len(batch.shape)))
    for region in split_regions(batch):
        chunk = ChunkLabels(batch, region, axes)
        yield read_chunk(chunk, run_finder.find_runs(chunk))
