"""A chunk of a history, in the form that the kernel takes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.runs import NoRunsError, find_changes, find_runs
from errfold.grouping.times import convert_to_times
from errfold.grouping.values import Labels
from errfold.metrics.plan import build_plan
from errfold.sources.chunk_labels import ChunkLabels
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.sources.validation import load_validated_chunk

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
TimeValues = NDArray[np.int32] | Integers | Floats

_NO_TIMES = np.zeros(0, np.int64)
_VALIDATION_PLAN = build_plan(("mae", "rmse"), nan_policy="omit")
_WHOLE_TICK_UNITS = ("D", "h", "m", "s", "ms", "us")


class Runs(NamedTuple):
    """The first row of each run of one series, and its series. Series -1 is not scored."""

    starts: Codes
    series: Codes

    def expand_series(self, row_count: int) -> Codes:
        """Return the series of each row."""
        return np.repeat(self.series, np.diff(self.starts, append=row_count))


class ChunkTimes(NamedTuple):
    values: TimeValues
    tick_length: float
    kind: str | None  # as in `Times`


@dataclasses.dataclass(frozen=True)
class HistoryChunk:
    """Consecutive rows. Their times, if they have any, are `times * tick_length` in ticks."""

    values: Floats
    runs: Runs
    times: TimeValues
    clock: TimeValues  # on which spacing is measured: `times` itself, or the local times
    tick_length: float = 1.0
    # Raises for an infinity, a rounded integer or a null time, which the kernel only flags.
    validate: Callable[[], None] = lambda: None


class RunFinder:
    """Finds the runs of series in one chunk after another, on one thread."""

    def __init__(self, groups: GroupIndex, get_series: Callable[[Codes], Codes]) -> None:
        """`groups` factorizes the first label columns, and `get_series` maps groups to series."""
        self.groups = groups
        self._get_series = get_series
        self._has_runs = True

    def find_runs(self, chunk: ChunkLabels) -> Runs:
        key_count = len(self.groups.indexes)
        if not key_count:
            return Runs(np.zeros(1, np.int32), self._get_series(np.zeros(1, np.int32)))
        starts, groups = self._factorize_keys(chunk, key_count)
        series = self._get_series(groups)
        changes = find_changes(series)
        if changes.size < series.size:
            series = series.take(changes)
            starts = None if starts is None else starts.take(changes)
        return Runs(changes if starts is None else starts, series)

    def _factorize_keys(self, chunk: ChunkLabels, key_count: int) -> tuple[Codes | None, Codes]:
        """Return the starts and groups of the keys' runs, or None and the group of each row."""
        is_broadcast = any(key.shape != chunk.batch.shape for key in chunk.batch.labels)
        if self._has_runs and not is_broadcast:
            try:
                starts, heads = find_runs(map(chunk.read_labels, range(key_count)))
            except NoRunsError:
                self._has_runs = False
            else:
                return starts, self.groups.encode(heads)
        return None, chunk.encode_groups(self.groups)


def read_chunk(chunk: ChunkLabels, runs: Runs, times: ChunkTimes | None = None) -> HistoryChunk:
    """Read a chunk's values, without a copy if they are contiguous float64."""
    values = LoadedChunk(
        _VALIDATION_PLAN, chunk.batch, chunk.region, chunk.order
    ).get_truth_floats()
    validate = functools.partial(_validate_chunk, chunk, has_times=times is not None)
    if times is None:
        return HistoryChunk(values, runs, _NO_TIMES, _NO_TIMES, validate=validate)
    return HistoryChunk(values, runs, times.values, times.values, times.tick_length, validate)


def read_times(chunk: ChunkLabels) -> ChunkTimes:
    """Read the last label column, without a copy if it holds integers that count whole ticks."""
    labels = chunk.read_labels(-1)
    if isinstance(labels, Labels) and labels.nulls is None and labels.values.size == chunk.size:
        dtype = labels.values.dtype
        is_temporal = dtype.kind in "Mm" and np.datetime_data(dtype)[0] in _WHOLE_TICK_UNITS
        if dtype.isnative and (is_temporal or dtype in (np.int32, np.int64)):
            return view_times(labels.values.view(f"i{dtype.itemsize}"), dtype, labels.zone)
    ticks, kind = chunk.read_times(-1)
    return ChunkTimes(ticks, 1.0, kind)


def view_times(counts: TimeValues, dtype: np.dtype[np.generic], zone: str | None) -> ChunkTimes:
    """Return the times that `counts` give in the unit of `dtype`."""
    return ChunkTimes(np.require(counts, requirements=["C", "A"]), *_describe_unit(dtype, zone))


@functools.lru_cache
def _describe_unit(dtype: np.dtype[np.generic], zone: str | None) -> tuple[float, str | None]:
    ticks, kind = convert_to_times("", Labels(np.ones(1, dtype), zone=zone))
    return ticks.item(), kind


def _validate_chunk(chunk: ChunkLabels, has_times: bool) -> None:
    load_validated_chunk(_VALIDATION_PLAN, chunk.batch, chunk.region)
    if has_times:
        chunk.read_times(-1)
