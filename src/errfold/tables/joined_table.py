"""Joining streamed forecasts to a table of actuals, which is held in memory."""

import functools
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError, UnscoredActualsWarning, warn_caller
from errfold.grouping.index import EncodedLabels, LabelIndex
from errfold.grouping.matching import Lookup, Matcher, infer_label_type
from errfold.metrics.plan import Plan, build_plan
from errfold.sources.label_columns import read_labels
from errfold.tables.keys import KeyIndex, format_key, index_rows_by_slot, load_columns
from errfold.tables.table import Alias, Chunk, ColumnRequest, Table, TablePartition

type _Column = NDArray[np.float64] | EncodedLabels


class JoinedTable(Table):
    """Each row of the forecasts, with the `actual_columns` of the actual that has its key."""

    def __init__(
        self,
        forecasts: Table,
        actuals: Table,
        actual_columns: ColumnRequest,
        on: list[Hashable],
        time: Hashable,
        plan: Plan,
        threads: int,
    ) -> None:
        self._forecasts = forecasts
        self._actuals = actuals
        self._on = on
        self.library = forecasts.library
        self.rows = forecasts.rows
        self.is_rereadable = forecasts.is_rereadable
        self.max_columns = forecasts.max_columns
        self._requires_match = plan.nan_policy == "raise"
        truth_name, *weight_names = number_names = list(actual_columns.numbers)
        self.truth = Alias(truth_name)  # the forecasts may have a column of the same name
        # Infinity raises later, and only if a forecast matches its row.
        lenient_plan = build_plan("mae", nan_policy="propagate")
        label_names = list(dict.fromkeys([*on, *actual_columns.labels]))
        try:
            self._loaded = load_columns(actuals, number_names, label_names, lenient_plan, threads)
        except ValueError as error:
            raise InputError("{actuals}: {error}", error=error) from None
        numbers, labels = self._loaded
        self._truth_values = numbers[truth_name]
        self._columns: dict[Hashable, _Column] = {
            name: labels[name] for name in actual_columns.labels
        }
        self._columns |= {name: numbers[name] for name in weight_names}
        self._columns[self.truth] = self._truth_values

        keys = [_parse_text_labels(labels[name]) for name in on]
        row_count = len(keys[0].codes)
        self._lookups = [Lookup([key.index.get_labels()]) for key in keys]
        self._keys = KeyIndex(keys, row_count)
        self._row_by_key, duplicates = index_rows_by_slot(self._keys.slots, self._keys.size)
        if duplicates:
            first, second = duplicates
            raise InputError(
                "{actuals}: data rows {first_row} and {second_row} both have {key}: {on=} must "
                "name the columns of a unique key",
                first_row=first + 1,
                second_row=second + 1,
                key=self._loaded.format_row_key(on, first),
            )
        del self._keys.slots
        self._time = time if time in on else _find_time_key(on, keys)
        self._times = None if self._time is None else keys[on.index(self._time)]
        # Each mask has one more item, which the index -1 of an unmatched forecast sets.
        self._is_row_matched = np.zeros(row_count + 1, bool)
        time_count = 0 if self._times is None else len(self._times.index)
        self._is_time_forecast = np.zeros(time_count + 1, bool)

    def get_type(self, name: Hashable) -> object:
        if name not in self._columns:
            return self._forecasts.get_type(name)
        return self._actuals.get_type(name) if self._actuals.library == self.library else None

    def is_text(self, name: Hashable) -> bool:
        return (self._actuals if name in self._columns else self._forecasts).is_text(name)

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        numbers = [name for name in request.numbers if name not in self._columns]
        labels = [name for name in request.labels if name not in self._columns]
        forecast_request = ColumnRequest(numbers, list(dict.fromkeys([*self._on, *labels])))
        return [
            partition._replace(iter_chunks=functools.partial(self._iter_chunks, partition))
            for partition in self._forecasts.split_partitions(forecast_request)
        ]

    def warn_unscored_actuals(self) -> None:
        """Warn of actuals that match no forecast, although others with the same time do."""
        is_unscored = ~self._is_row_matched[:-1]
        if self._times is not None and is_unscored.any():
            is_unscored &= self._is_time_forecast[self._times.codes]
        if is_unscored.any():
            is_unscored &= ~np.isnan(self._truth_values)
        if count := np.count_nonzero(is_unscored):
            when = "" if self._times is None else " at times that were forecast"
            first = self._loaded.format_row_key(self._on, is_unscored.argmax())
            warn_caller(
                UnscoredActualsWarning(
                    f"no forecast covers {count:,} of the actuals{when}, which are not scored; "
                    f"the first has {first}"
                )
            )

    def _iter_chunks(self, partition: TablePartition) -> Iterator[Chunk]:
        matchers = [Matcher(lookup) for lookup in self._lookups]
        first_row = partition.first_row
        for chunk in partition.iter_chunks():
            keys = {}
            actual_codes = []
            for name, matcher in zip(self._on, matchers, strict=True):
                keys[name] = matcher.encode_labels(read_labels(f"column {name!r}", chunk[name]))
                actual_codes.append(matcher.find_rows(keys[name].codes))
            rows = self._row_by_key.take(self._keys.find(actual_codes))
            is_unmatched = rows < 0
            if self._requires_match and is_unmatched.any():
                index = int(is_unmatched.argmax())
                labels = [key.take([index]).decode() for key in keys.values()]
                raise InputError(
                    "{actuals} has no row for the forecast of {key} (data row {row}), and its "
                    "first row has {first_key}: use one format for the keys (for dates, see "
                    "{time_format=}), or pass {nan_policy='omit_true'} to drop such forecasts",
                    key=format_key(self._on, labels, 0),
                    row=first_row + index + 1,
                    first_key=self._loaded.format_row_key(self._on, 0),
                )
            self._is_row_matched[rows] = True
            if self._times is not None:
                self._is_time_forecast[actual_codes[self._on.index(self._time)]] = True
            joined = {**chunk, **keys}
            for name, column in self._columns.items():
                joined[name] = _take_rows(column, rows, is_unmatched)
            yield joined
            first_row += rows.size


def _find_time_key(on: list[Hashable], keys: list[EncodedLabels]) -> Hashable:
    """Return the one join key that holds dates, or else `ds`, or None."""
    dates = []
    for name, key in zip(on, keys, strict=True):
        if key.index.get_labels().values.dtype.kind == "M":
            dates.append(name)
    if len(dates) == 1:
        return dates[0]
    return "ds" if "ds" in on else None


def _parse_text_labels(key: EncodedLabels) -> EncodedLabels:
    """Convert text to the type that it represents, so that two formats of a date are one key."""
    labels = key.index.get_labels()
    typed_labels = infer_label_type(labels)
    if typed_labels is labels:
        return key
    index = LabelIndex()
    return EncodedLabels(index.factorize(typed_labels).take(key.codes), index)


def _take_rows(
    column: _Column, rows: NDArray[np.integer], is_unmatched: NDArray[np.bool_]
) -> _Column:
    """Return `column` at `rows`, with null or NaN where `is_unmatched`."""
    if isinstance(column, EncodedLabels):
        return column._replace(codes=np.where(is_unmatched, np.int32(0), column.codes.take(rows)))
    values = column.take(rows)
    values[is_unmatched] = np.nan
    return values
