"""The columns of each model: a point prediction, quantiles, or ensemble members."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeGuard

import numpy as np

from errfold.errors import InputError
from errfold.sources.distributions import Ensemble, Forecast, Quantiles, validate_levels


@dataclasses.dataclass(frozen=True)
class LevelSet:
    """The columns that a model has in some `by` groups of a long table."""

    group: str  # the first such group, for messages
    indices: tuple[int, ...]  # into the model's levels or members
    has_point: bool


class ModelColumns(NamedTuple):
    name: Hashable
    point: Hashable = None
    distribution_columns: tuple[
        Hashable, ...
    ] = ()  # the columns of its quantiles, or of its members
    levels: tuple[float, ...] | None = None
    level_sets: tuple[LevelSet, ...] = ()  # empty unless they differ between groups
    level_set_column: Hashable = None  # each row's index into `level_sets`

    @property
    def columns(self) -> list[Hashable]:
        others = [name for name in (self.point, self.level_set_column) if name is not None]
        return [*self.distribution_columns, *others]


def parse_models(y_pred: object) -> list[ModelColumns]:
    if isinstance(y_pred, Quantiles | Ensemble):
        raise TypeError(
            "in a table, y_pred names columns, as in {'ets': {0.1: 'low', 0.9: 'high'}}"
        )
    if y_pred is None:
        return []
    if not isinstance(y_pred, Mapping):
        names = dict.fromkeys(y_pred) if _is_column_list(y_pred) else [y_pred]
        return [ModelColumns(name, name) for name in names]
    models = []
    for name, columns in y_pred.items():
        if isinstance(columns, Mapping):
            models.append(build_quantile_model(name, None, columns.items()))
        elif not _is_column_list(columns):
            models.append(ModelColumns(name, columns))
        elif len(columns):
            models.append(ModelColumns(name, None, tuple(columns)))
        else:
            raise InputError("the ensemble {name!r} has no members: name their columns", name=name)
    return models


def _is_column_list(value: object) -> TypeGuard[Collection[Hashable]]:
    return np.ndim(value) > 0  # type: ignore[arg-type]


def build_quantile_model(
    name: Hashable, point: Hashable, columns: Iterable[tuple[object, Hashable]]
) -> ModelColumns:
    """Return a model with the (level, column) pairs in `columns`, sorted by level."""
    pairs = [*columns]
    try:
        levels = validate_levels([level for level, _ in pairs])
    except ValueError as error:
        raise InputError("the model {name!r}: {error}", name=name, error=error) from None
    order = np.argsort(levels).tolist()
    return ModelColumns(
        name, point, tuple(pairs[index][1] for index in order), tuple(sorted(levels))
    )


def build_forecasts(models: list[ModelColumns], is_needed: bool) -> list[Forecast] | None:
    """Describe models with consecutive columns. Return None for point models unless `is_needed`."""
    forecasts = []
    start = 0
    for model in models:
        end = start + len(model.distribution_columns)
        point = None if model.point is None else end
        forecast = Forecast(f"the model {model.name!r}", point, range(start, end), model.levels)
        start += len(model.columns)
        if model.level_sets:
            subsets = [_select_levels(forecast, level_set) for level_set in model.level_sets]
            forecast = forecast._replace(subsets=tuple(subsets), subset_column=start - 1)
        forecasts.append(forecast)
    if is_needed or any(forecast.columns for forecast in forecasts):
        return forecasts
    return None


def _select_levels(forecast: Forecast, level_set: LevelSet) -> Forecast:
    levels = forecast.levels and tuple(forecast.levels[index] for index in level_set.indices)
    return Forecast(
        f"{forecast.name} in the group with {level_set.group}",
        forecast.point if level_set.has_point else None,
        tuple(forecast.columns[index] for index in level_set.indices),
        levels or None,
    )
