"""Converting finalized scores to a result and its warnings."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import UndefinedMetricWarning, warn_caller
from errfold.grouping.groups import GroupIndex
from errfold.grouping.values import Labels, to_object_array
from errfold.metrics.plan import Plan
from errfold.metrics.scores import NO_WEIGHT, SERIES_WITH_CUTOFFS, Scores
from errfold.output.coordinates import Coordinates
from errfold.output.result import Result, Undefined
from errfold.state.undefined_indices import UndefinedIndices

if TYPE_CHECKING:
    from errfold.output.worst_pairs import Worst

_MAX_SERIES_SHOWN = 3


def collect_undefined(
    scores: Scores, indices_by_kind: Mapping[str, UndefinedIndices]
) -> dict[str, Undefined]:
    return {
        kind: Undefined(int(scores.counts[kind].sum()), indices.to_array())
        for kind, indices in indices_by_kind.items()
    }


def build_result(
    scores: Scores,
    undefined: dict[str, Undefined],
    shape: tuple[int, ...],
    models: tuple[Any, ...] | None,
    names: list[Any],
    coordinates: Coordinates | None = None,
    worst: "Worst | None" = None,
) -> Result:
    """Build a result. `shape` is that of the kept axes, and `names` are those of `by`."""
    if scores.groups:
        shape = scores.groups[0].values.shape
    if models is not None:
        shape += (len(models),)

    def reshape_array(array: NDArray[Any]) -> NDArray[Any] | float:
        return array.reshape(shape) if shape else array.item()

    counts = {
        name: reshape_array(np.asarray(array, np.int64)) for name, array in scores.counts.items()
    }
    values = {name: reshape_array(array) for name, array in scores.values.items()}
    labels = dict(zip(names, scores.groups, strict=True)) if scores.groups else None
    return Result(values, counts, undefined, labels, models, coordinates, worst)


def warn_undefined_pairs(plan: Plan, undefined: Mapping[str, Undefined]) -> None:
    for kind, (count, indices) in undefined.items():
        if count:
            warn_caller(plan.layout.undefined[kind].warning_class(indices, count))


def warn_undefined_scores(scores: Scores) -> None:
    """Emit one warning for all NaN scores, and for the series that averages exclude."""
    score_count = scores.counts["count"].size
    problems = []
    causes: dict[str, list[str]] = {name: [] for name in scores.excluded}
    for (name, cause), count in scores.undefined.items():
        if name in scores.averaged and cause != NO_WEIGHT:
            causes.setdefault(name, []).append(cause)
        else:
            where = f" for {count:,} of {score_count:,} scores" if score_count > 1 else ""
            problems.append(f"{name} is undefined{where} and is NaN ({cause})")
    for name, batches in scores.excluded.items():
        outcome = "left out of every model's average"
        if scores.averaged[name] == SERIES_WITH_CUTOFFS:
            outcome = f"those cutoffs are {outcome}"
        if nan_count := np.count_nonzero(np.isnan(scores.values[name])):
            outcome += ", which is NaN"
            if score_count > 1:
                outcome += f" for {nan_count:,} of {score_count:,} scores"
        series = _describe_series(_sort_distinct_labels(batches), scores.averaged[name])
        problems.append(
            f"{name} is undefined for {series} and {outcome} ({'; or '.join(causes[name])})"
        )
    if not problems:
        return
    warning = UndefinedMetricWarning(". ".join(problems))
    if scores.excluded:
        columns = _sort_distinct_labels(list(itertools.chain(*scores.excluded.values())))
        arrays = [column.to_array() for column in columns]
        if len(arrays) == 1:
            warning.labels = arrays[0]
        else:
            warning.labels = to_object_array(list(zip(*arrays, strict=True)))
    warn_caller(warning)


def _sort_distinct_labels(batches: list[list[Labels]]) -> list[Labels]:
    column_count = len(batches[0])
    group_index = GroupIndex(column_count)
    codes = np.unique(np.concatenate([group_index.encode(columns) for columns in batches]))
    sorted_codes, _ = group_index.sort(codes, range(column_count))
    return group_index.get_labels(sorted_codes)


def _describe_series(columns: list[Labels], noun: str) -> str:
    count = len(columns[0].values)
    from errfold.grouping.matching import format_label

    names = [format_label(columns, row) for row in range(min(count, _MAX_SERIES_SHOWN))]
    if count > len(names):
        names.append("...")
    return f"{count:,} {noun} ({'; '.join(names)})"
