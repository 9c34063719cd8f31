"""Pivoting a long table, which has a row for each model and level or member, to columns."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.index import rank_labels
from errfold.grouping.text_order import rank_untyped_text
from errfold.metrics.plan import NanPolicy, Plan, build_plan
from errfold.tables.derived_table import DerivedTable
from errfold.tables.keys import KeyIndex, LoadedColumns, index_rows_by_slot, load_columns
from errfold.tables.level_sets import ColumnSets, find_column_sets, validate_level_counts
from errfold.tables.members import index_members
from errfold.tables.model_columns import LevelSet, ModelColumns, build_quantile_model
from errfold.tables.table import Alias, ColumnRequest, Table

_MAX_VALUES_PER_ROW = 16  # in the wide table, for each row of the long table


class LongColumns(NamedTuple):
    """The columns of a long table that hold each row's prediction, model, and level or member."""

    prediction: Hashable
    model: Hashable
    quantile: Hashable
    member: Hashable
    by: Sequence[Hashable] = ()  # the levels, or the number of members, may differ between groups

    @property
    def pivot_names(self) -> list[Hashable]:
        return [name for name in (self.model, self.quantile, self.member) if name is not None]


def select_join_keys(on: list[Hashable], actuals: Table, time: Hashable) -> list[Hashable]:
    """Return the columns of `on` that match a long table's forecasts to their actuals.

    The others, such as a submission round, only distinguish forecasts. The time is never optional.
    """
    shared = [name for name in on if name == time or actuals.has_column(name)]
    return shared or on


class PivotedTable(DerivedTable):
    """A row for each forecast, in order of first appearance.

    `shared_columns`, such as the truth, must have one value in all the rows of a forecast.
    """

    def __init__(
        self,
        table: Table,
        long_columns: LongColumns,
        keys: list[Hashable],
        shared_columns: ColumnRequest,
        plan: Plan,
        threads: int,
        has_truth: bool,
    ) -> None:
        super().__init__(table, {}, 0)
        self._keys = keys
        pivot_names = long_columns.pivot_names
        label_names = list(dict.fromkeys([*pivot_names, *keys, *shared_columns.labels]))
        number_names = [long_columns.prediction, *shared_columns.numbers]
        nan_policy: NanPolicy = "propagate" if plan.nan_policy == "propagate" else "omit"
        lenient_plan = build_plan("mae", nan_policy=nan_policy)
        self._loaded = loaded = load_columns(
            table, number_names, label_names, lenient_plan, threads
        )
        rows = self._build_row_matrix(loaded, long_columns)
        self.rows = rows.shape[1]
        is_missing = rows < 0
        if is_missing.any():
            long_row_count = len(loaded.numbers[long_columns.prediction])
            first_rows = np.where(is_missing, long_row_count, rows).min(axis=0)
        else:
            first_rows = rows.min(axis=0)
        if (first_rows[1:] < first_rows[:-1]).any():
            order = np.argsort(first_rows)
            rows = rows[:, order]
            first_rows = first_rows[order]

        kept_labels = label_names[len(pivot_names) :]
        self._labels = {name: loaded.labels[name].take(first_rows) for name in kept_labels}
        self._columns.update(self._labels)
        non_key_labels = [name for name in kept_labels if name not in keys]
        for name in [*shared_columns.numbers, *non_key_labels]:
            values = loaded.numbers[name] if name in loaded.numbers else loaded.labels[name].codes
            self._columns.setdefault(name, values.take(first_rows))
            self._validate_shared_column(name, values, rows, first_rows)
        is_required: NDArray[np.bool_] | bool = plan.nan_policy == "raise"
        if plan.nan_policy == "omit_true" and has_truth:
            is_required = ~np.isnan(loaded.numbers[shared_columns.numbers[0]].take(first_rows))
        self._first_rows = first_rows
        self._group_keys = [name for name in long_columns.by if name in keys]
        self._add_predictions(long_columns, plan, rows, is_required)
        self.names = list(self._columns)
        del self._loaded, self._first_rows

    def _add_predictions(
        self,
        long_columns: LongColumns,
        plan: Plan,
        rows: NDArray[np.intp],
        is_required: NDArray[np.bool_] | bool,
    ) -> None:
        """Add each model's columns. `rows` is indexed as [column, forecast], and -1 if missing."""
        predictions = self._loaded.numbers[long_columns.prediction]
        quantile_plan = plan.with_quantiles(True) if long_columns.quantile is not None else plan
        needs_point = any("p" in quantile_plan.get_sources(metric) for metric in plan.metrics)
        group_indices = None
        start = 0
        for model_index, model in enumerate(self.models):
            columns = model.columns
            model_rows = rows[start : start + len(columns)]
            start += len(columns)
            is_missing = model_rows < 0
            ignores_point = (
                bool(model.distribution_columns) and model.point is not None and not needs_point
            )
            column_sets = None
            if ignores_point or (model.distribution_columns and is_missing.any()):
                if group_indices is None:
                    group_indices = self._factorize_groups()
                column_sets = find_column_sets(is_missing, group_indices, ignores_point)
                if plan.nan_policy == "omit":
                    validate_level_counts(columns, is_missing, column_sets)
                if long_columns.member is not None:
                    self._validate_member_counts(model, is_missing, column_sets, is_required)
                self.models[model_index] = self._attach_level_sets(model, column_sets)
            for index, column in enumerate(columns):
                self._columns[column] = values = predictions.take(model_rows[index])
                if column_sets is not None:
                    is_expected = column_sets.get_expected(index)
                    values[~is_expected] = 0.0  # never scored, but NaN would count as missing
                    is_missing[index] &= is_expected
                values[is_missing[index]] = np.nan
                is_quantile = index < len(model.levels or ())
                role = f"the quantile {column!r}" if is_quantile else f"the model {model.name!r}"
                self._validate_complete(role, is_missing[index] & is_required)

    def _factorize_groups(self) -> NDArray[np.intp]:
        """Return the index of each forecast's `by` group."""
        keys = KeyIndex([self._labels[name] for name in self._group_keys], self.rows)
        return np.unique(keys.slots, return_inverse=True)[1]

    def _attach_level_sets(self, model: ModelColumns, column_sets: ColumnSets) -> ModelColumns:
        level_count = len(model.distribution_columns)
        if not column_sets.masks[:, level_count:].any():
            model = model._replace(point=None)
        if len(column_sets.masks) == 1:
            return model
        first_forecasts = np.unique(column_sets.set_indices, return_index=True)[1]
        level_sets = []
        for mask, forecast in zip(column_sets.masks, first_forecasts, strict=True):
            group = self._loaded.format_row_key(self._group_keys, self._first_rows[forecast])
            indices = tuple(np.flatnonzero(mask[:level_count]).tolist())
            level_sets.append(LevelSet(group, indices, has_point=bool(mask[level_count:].any())))
        column = Alias(f"the level set of {model.name}")
        self._columns[column] = column_sets.set_indices.astype(np.float64)
        return model._replace(level_sets=tuple(level_sets), level_set_column=column)

    def _validate_member_counts(
        self,
        model: ModelColumns,
        is_missing: NDArray[np.bool_],
        column_sets: ColumnSets,
        is_required: NDArray[np.bool_] | bool,
    ) -> None:
        """Raise for a forecast that has some members, but fewer than others in its group."""
        counts = len(is_missing) - is_missing.sum(axis=0)
        expected_counts = column_sets.masks.sum(axis=1).take(column_sets.set_indices)
        is_partial = (counts > 0) & (counts < expected_counts) & is_required
        if is_partial.any():
            index = is_partial.argmax()
            raise InputError(
                "the ensemble {name!r} has {count:,} of {expected_count:,} members in the forecast "
                "of {key}: supply the others, score such forecasts as a separate group with "
                "{by=}, or pass {nan_policy='omit'} to drop them for every model",
                name=model.name,
                count=counts[index],
                expected_count=expected_counts[index],
                key=self._loaded.format_row_key(self._keys, self._first_rows[index]),
            )

    def _validate_complete(self, description: str, is_missing: NDArray[np.bool_]) -> None:
        if is_missing.any():
            key = self._loaded.format_row_key(self._keys, self._first_rows[is_missing.argmax()])
            raise InputError(
                "{description} lacks {missing_count:,} of the {rows:,} forecasts, starting with "
                "{key}: supply them, score them as a separate group with {by=}, or pass "
                "{nan_policy='omit'} to drop them for every model",
                description=description,
                missing_count=np.count_nonzero(is_missing),
                rows=self.rows,
                key=key,
            )

    def _build_models(
        self, loaded: LoadedColumns, long_columns: LongColumns, keys: KeyIndex
    ) -> tuple[NDArray[np.integer], NDArray[np.int64]]:
        """Set `models`. Return each row's (model, level) code, and each code's column index.

        The levels of an ensemble are its members, numbered from 1.
        """
        codes: NDArray[np.integer] = np.zeros(
            len(loaded.numbers[long_columns.prediction]), np.int32
        )
        names = [long_columns.prediction]
        ranks = np.zeros(1, np.int64)
        if long_columns.model is not None:
            codes, index = loaded.labels[long_columns.model]
            if not codes.all():
                raise InputError(
                    "the model column {model!r} is empty in data row {row}",
                    model=long_columns.model,
                    row=codes.argmin() + 1,
                )
            labels = index.get_labels()
            compute_ranks = (
                rank_untyped_text if self._source.is_text(long_columns.model) else rank_labels
            )
            ranks = compute_ranks(labels)
            names = labels.take(np.argsort(ranks)[:-1]).to_text().values.tolist()
        level_codes: NDArray[np.integer]
        levels: list[float | None]
        if long_columns.quantile is not None:
            level_codes, index = loaded.labels[long_columns.quantile]
            level_labels = index.get_labels().to_plain()
            levels = [_parse_level(label, long_columns.quantile) for label in level_labels]
        elif long_columns.member is not None:
            ensembles = keys.slots * len(names) + ranks.take(codes)
            members = loaded.labels[long_columns.member]
            level_codes = index_members(members, ensembles, long_columns.member)
            levels = [*range(1, level_codes.max() + 2)]
        else:
            self.models = [ModelColumns(name, Alias(name)) for name in names]
            return codes, ranks
        codes = ranks.take(codes) * len(levels) + level_codes
        used_codes = np.flatnonzero(np.bincount(codes)).tolist()
        column_indices = np.zeros(used_codes[-1] + 1, np.int64)
        column_count = 0
        self.models = []
        for model_index, model_codes in itertools.groupby(
            used_codes, lambda code: code // len(levels)
        ):
            codes_by_level: dict[float | None, list[int]] = {}  # 0.5 and 0.50 are one level
            for code in model_codes:
                codes_by_level.setdefault(levels[code % len(levels)], []).append(code)
            name = names[model_index]
            point = Alias(name) if None in codes_by_level else None
            model = ModelColumns(name, point)
            model_levels = sorted(level for level in codes_by_level if level is not None)
            if long_columns.member is not None:
                columns = [Alias(f"{name} with {count} members") for count in model_levels]
                model = ModelColumns(name, None, tuple(columns))
            elif model_levels:
                pairs = [(level, Alias(f"{name} at level {level}")) for level in model_levels]
                model = build_quantile_model(name, point, pairs)
            self.models.append(model)
            column_levels: list[float | None] = [*model_levels]
            if point is not None:
                column_levels.append(None)
            for level in column_levels:
                column_indices[codes_by_level[level]] = column_count
                column_count += 1
        return codes, column_indices

    def _build_row_matrix(
        self, loaded: LoadedColumns, long_columns: LongColumns
    ) -> NDArray[np.intp]:
        """Return the long table's row index, or -1 if it is missing, as [column, forecast]."""
        pivot_names = long_columns.pivot_names
        long_row_count = len(loaded.numbers[long_columns.prediction])
        keys = KeyIndex([loaded.labels[name] for name in self._keys], long_row_count)
        codes, column_indices = self._build_models(loaded, long_columns, keys)
        column_count = sum(len(model.columns) for model in self.models)
        is_used = np.zeros(keys.size, bool)
        is_used[keys.slots] = True
        forecast_count = int(np.count_nonzero(is_used))
        if forecast_count * column_count > _MAX_VALUES_PER_ROW * codes.size + (1 << 20):
            raise InputError(
                "the {column_count:,} models, levels or members in column {name!r} have few "
                "forecasts in common: to score each on its own rows, name that column in {by=} "
                "instead",
                column_count=column_count,
                name=pivot_names[0],
            )
        flat_indices = (is_used.cumsum() - 1).take(keys.slots) + (
            column_indices * forecast_count
        ).take(codes)
        rows, duplicates = index_rows_by_slot(flat_indices, forecast_count * column_count)
        if duplicates:
            first, second = duplicates
            raise InputError(
                "data rows {first_row} and {second_row} both have {key}: {on=} must name the "
                "columns that uniquely identify one model's forecasts",
                first_row=first + 1,
                second_row=second + 1,
                key=loaded.format_row_key([*pivot_names, *self._keys], first),
            )
        return rows[:-1].reshape(column_count, forecast_count)

    def _validate_shared_column(
        self,
        name: Hashable,
        values: NDArray[np.generic],
        rows: NDArray[np.intp],
        first_rows: NDArray[np.intp],
    ) -> None:
        """Raise unless a truth, weight or label column has one value for each forecast."""
        expected = values.take(first_rows)
        for column_rows in rows:
            actual = values.take(column_rows)
            differs = (actual != expected) & (column_rows >= 0)
            if differs.any():
                differs &= (actual == actual) | (expected == expected)  # two NaNs are equal
            if differs.any():
                index = differs.argmax()
                raise InputError(
                    "data rows {first_row} and {second_row} are forecasts of {key}, but differ in "
                    "column {name!r}",
                    first_row=first_rows[index] + 1,
                    second_row=column_rows[index] + 1,
                    key=self._loaded.format_row_key(self._keys, column_rows[index]),
                    name=name,
                )


def _parse_level(label: object, column: Hashable) -> float | None:
    """Return the level that a label such as 0.9, 0,9 or 90% gives, or None if it is missing."""
    if label is None or label in ("", "NA"):  # R writes NA
        return None
    text = str(label).replace(",", ".")
    try:
        level = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise InputError(
            "{label!r:.60} in the quantile column {column!r} is not a level, such as 0.9 or 90%: "
            "correct it, or drop the rows that are not quantiles",
            label=label,
            column=column,
        ) from None
    return None if math.isnan(level) else round(level, 12)
