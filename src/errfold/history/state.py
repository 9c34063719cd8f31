"""The aggregation state of a history: the errors of the seasonal-naive forecast, by series."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import create_overflow_error
from errfold.grouping.key_table import Codes
from errfold.history.chunks import Floats, HistoryChunk, Integers
from errfold.history.history_kernels import SERIES_STATE, SPAN_TOTALS, UNORDERED, get_scan_kernel
from errfold.runtime.buffers import ensure_capacity

_INITIAL_RING_FLOATS = 1 << 15


class UnorderedTimesError(Exception):
    """The times of a series do not rise from row to row."""


class SpanScales(NamedTuple):
    mae: Floats
    rmse: Floats
    has_rows: NDArray[np.bool_]


class HistoryState:
    """Holds the totals of each span, which is a series' history up to an inclusive time limit.

    Series `s` has the ascending limits `limits[span_offsets[s]:span_offsets[s + 1]]`.
    """

    def __init__(
        self, seasons: Integers, span_offsets: Integers, limits: Floats, measures_spacing: bool
    ) -> None:
        self.series = np.zeros(seasons.size, SERIES_STATE)
        self.series["last_time"] = -np.inf
        self.series["last_clock"] = np.nan
        self.series["min_step"] = np.inf
        self.series["min_lag"] = np.inf
        self.series["season"] = seasons
        self.series["span"] = span_offsets[:-1]
        self.series["span_stop"] = span_offsets[1:]
        self._limits = limits
        self._span_totals = np.zeros(limits.size, SPAN_TOTALS)
        self._measures_spacing = measures_spacing

    @classmethod
    def create_empty(cls) -> "HistoryState":
        """Return a state for `add_series`, whose chunks have no times."""
        return cls(np.zeros(0, np.int64), np.zeros(1, np.int64), np.zeros(0), False)

    def add_series(self, series: Codes, seasons: Integers) -> None:
        """Add series to a state without times. Each has one span, whose index is its own."""
        series_count = int(series.max(initial=0)) + 1
        self.series = ensure_capacity(self.series, series_count)
        self._limits = ensure_capacity(self._limits, series_count)
        self._span_totals = ensure_capacity(self._span_totals, series_count)
        self.series["season"][series] = seasons
        self.series["span"][series] = series
        self.series["span_stop"][series] = series + 1

    def accumulate(self, chunks: Iterable[HistoryChunk]) -> None:
        """Add all the rows of some series, or raise `UnorderedTimesError`.

        Threads may call this at once for different series. The ring buffers last for one call.
        """
        rings = np.empty(_INITIAL_RING_FLOATS)
        rings_used = 0
        for chunk in chunks:
            scan_runs = get_scan_kernel(chunk.times.dtype)
            run = 0
            while True:
                run, rings_used, is_suspect = scan_runs(
                    chunk.values,
                    chunk.times,
                    chunk.clock if self._measures_spacing else chunk.clock[:0],
                    chunk.tick_length,
                    chunk.runs.starts,
                    chunk.runs.series,
                    run,
                    self.series,
                    self._limits,
                    self._span_totals,
                    rings,
                    rings_used,
                )
                if is_suspect:
                    chunk.validate()
                if run == UNORDERED:
                    raise UnorderedTimesError
                if run == chunk.runs.starts.size:
                    break
                rings = ensure_capacity(rings, rings.size + 1)

    def mark_seen_series(self) -> NDArray[np.bool_]:
        is_seen: NDArray[np.bool_] = self.series["is_seen"] != 0
        return is_seen

    def finalize(self) -> SpanScales:
        """Return the scales of the spans. They are NaN where a span has no differences."""
        # The spans whose limit no row has passed hold all the rows of their series.
        open_counts = self.series["span_stop"] - self.series["span"]
        open_series = np.repeat(np.arange(self.series.size), open_counts)
        offsets = self.series["span_stop"] - np.cumsum(open_counts)
        open_spans = np.arange(open_series.size) + offsets[open_series]
        totals = self._span_totals
        for name in SPAN_TOTALS.names or ():
            totals[name][open_spans] = self.series[name][open_series]
        with np.errstate(all="ignore"):
            totals["absolute_sum"][open_spans] += self.series["absolute_residual"][open_series]
            totals["square_sum"][open_spans] += self.series["square_residual"][open_series]
            if not np.isfinite(totals["square_sum"]).all():
                raise create_overflow_error()
            mae = totals["absolute_sum"] / totals["difference_count"]
            mean_square = totals["square_sum"] / totals["difference_count"]
        # Each square may lose half of the least float, so their sum holds if their mean is normal.
        mean_square[(mean_square < sys.float_info.min) & (totals["absolute_sum"] > 0)] = np.nan
        return SpanScales(mae, np.sqrt(mean_square), totals["row_count"] > 0)
