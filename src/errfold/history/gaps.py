"""Finding absent rows, which would shift a series' season."""

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.times import DAY
from errfold.history.chunks import Floats
from errfold.history.state import HistoryState

# An absent row lengthens a step by a whole step. The lengths of months and clock changes make
# steps differ by less than this fraction of one.
_STEP_TOLERANCE = 1 / 3


def mark_series_with_gaps(state: HistoryState, is_calendar: bool) -> NDArray[np.bool_]:
    """Mark the series whose steps are neither even nor a pattern that repeats each season."""
    series = state.series
    seasons = series["season"]
    min_step = np.maximum(series["min_step"], 0)  # a local clock may go back
    tolerance = _STEP_TOLERANCE * min_step
    is_even = series["max_step"] - min_step < tolerance
    is_suspect: NDArray[np.bool_] = (seasons > 1) & (series["row_count"] > seasons) & ~is_even
    if not is_suspect.any():
        return is_suspect

    lag = np.maximum(series["min_lag"], 0)
    has_constant_lag = series["max_lag"] - lag < tolerance
    repeats = has_constant_lag & (series["row_count"] > 2 * seasons)
    # A pattern that has not occurred twice must be another series', or last whole days or weeks.
    is_known_pattern = np.isin(lag, lag[repeats])
    if is_calendar:
        period = np.where(tolerance < DAY / 4, DAY, 7 * DAY)
        with np.errstate(invalid="ignore"):
            is_known_pattern |= abs(lag - period * np.round(lag / period)) < tolerance
    has_gaps: NDArray[np.bool_] = is_suspect & ~(has_constant_lag & is_known_pattern)
    return has_gaps


def find_irregular_step(steps: Floats, season: int) -> int | None:
    """Return the index of a long step, unless those recur with a period, as weekends do.

    A `season` above 1 must be such a period.
    """
    is_long = steps >= (1 + _STEP_TOLERANCE) * steps.min(initial=np.inf)
    long_steps = np.flatnonzero(is_long)
    if long_steps.size < 2:
        return int(long_steps[0]) if long_steps.size else None
    period = season if season > 1 else long_steps[1] - long_steps[0]
    differing_steps = np.flatnonzero(is_long[period:] != is_long[:-period])
    if not differing_steps.size:
        return None
    first = differing_steps[0]
    return int(first if is_long[first] else first + period)


def find_first_gap(ticks: Floats, season: int) -> int:
    """Return the row after which the first gap lies, in the ascending times of one series."""
    steps = np.diff(ticks)
    lags = ticks[season:] - ticks[:-season]
    tolerance = _STEP_TOLERANCE * steps.min()
    is_long = steps >= steps.min() + tolerance
    # A long step is a part of the pattern if it lies within a season of the usual length.
    usual_lag_counts = np.concatenate([[0], np.cumsum(lags < lags.min() + tolerance)])
    next_rows = np.arange(1, steps.size + 1)
    is_in_pattern = (
        usual_lag_counts[np.minimum(next_rows, lags.size)]
        > usual_lag_counts[np.maximum(next_rows - season, 0)]
    )
    is_gap = is_long & ~is_in_pattern
    return int((is_gap if is_gap.any() else is_long).argmax())
