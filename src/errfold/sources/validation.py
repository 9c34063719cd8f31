"""Finding the invalid value that made a kernel's sums non-finite."""

import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import BadValueError
from errfold.messages import Message
from errfold.metrics.custom_terms import CustomTerm
from errfold.metrics.plan import Plan
from errfold.runtime.regions import Region, get_region_shape
from errfold.sources.batch import Batch, Operand
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.sources.missing_values import unmask_prediction
from errfold.sources.numbers import convert_to_loadable, mark_inexact_integers

# Templates of the messages. Each follows the operand's name.
_MISSING_TRUTH = (
    "is missing ({marker}) at {where}: pass {nan_policy='omit'} or {nan_policy='omit_true'} to "
    "drop such pairs, or {nan_policy='propagate'} to let NaN through"
)
_MISSING_PREDICTION = (
    "is missing ({marker}) at {where}: pass {nan_policy='omit'} to drop such pairs, or "
    "{nan_policy='propagate'} to let NaN through"
)
_SKIPPED_PREDICTION = (
    "is missing ({marker}) at {where}, where the truth is known: supply a prediction, or pass "
    "{nan_policy='omit'} to drop such pairs too"
)
_MISSING_CLIMATOLOGY = (
    "is missing ({marker}) at {where}, where the truth is known: fill it in, or pass "
    "{nan_policy='omit'} to drop such pairs"
)
_INFINITE_HISTORY = "is {value} at {where}: remove it"  # `nan_policy` does not apply to a history
_INFINITE = _INFINITE_HISTORY + ", or pass {nan_policy='propagate'} to let it through"
_ROUNDED = (
    "holds the integer {value} at {where}, which float64 would round: subtract a common offset, "
    "or convert it to float yourself"
)
_INVALID_WEIGHT = "is {value} at {where}: weights must be finite, and not negative, NaN or null"
_NEARLY_ZERO_WEIGHT = (
    _INVALID_WEIGHT + "; if this is a rounded 0, such as the cosine at a pole, use .clip(0)"
)
_OUTSIDE_DOMAIN = (
    "is {value} at {where}, but {metric} needs values that are {bound}: clip them, or pass "
    "{nan_policy='propagate'} to get NaN"
)
_FAILED_TERM = (
    "is {value} at {where}, beside a true value of {truth}, and there a term of the metric "
    "'{metric}' {failure}"
)


class _Check(NamedTuple):
    operand: Operand
    is_invalid: NDArray[np.bool_]
    template: str
    template_values: Mapping[str, object] = types.MappingProxyType({})


def find_invalid_value(
    plan: Plan, batch: Batch, regions: Iterable[Region], first: BadValueError | None = None
) -> BadValueError | None:
    """Return the error for the first invalid value in `regions`, or `first` if that is earlier."""
    batch = batch.unstack()
    for region in regions:
        if first is not None and batch.get_first_index(region) > first.position:
            continue
        c_order = tuple(range(len(region)))
        raw = {operand.name: operand.read(region) for operand in batch.numbers}
        masks = {operand.name: np.ma.getmask(raw[operand.name]) for operand in batch.predictions}
        raw |= {name: unmask_prediction(name, raw[name]) for name in masks}
        unmasked = np.ones(get_region_shape(region), bool)
        for values in raw.values():
            unmasked &= ~np.ma.getmask(values)
        raw = {name: np.asarray(values) for name, values in raw.items()}
        points = batch.predictions
        if batch.forecasts:  # point terms are checked on the operands that the kernels received
            loaded = LoadedChunk(plan, batch, region, c_order)
            points = []
            for column, forecast in enumerate(batch.forecasts, 1):
                name = f"the point prediction of {forecast.name}"
                points.append(Operand(name, None, ()))
                raw[name] = loaded.copy_floats(column).reshape(loaded.shape)
        for check in _iter_checks(plan, batch, points, raw, unmasked):
            is_invalid = check.is_invalid & unmasked
            if not is_invalid.any():
                continue
            index = is_invalid.argmax()
            position = int(batch.to_input_indices(region, c_order, np.array([index]))[0])
            if first is not None and position >= first.position:
                continue
            name = check.operand.name
            is_masked = np.broadcast_to(masks.get(name, False), unmasked.shape).flat[index]
            message = Message(
                "{name:argument} " + check.template,
                name=name,
                value=np.broadcast_to(raw[name], unmasked.shape).flat[index],
                where=_format_position(batch, position),
                marker="masked" if is_masked else "NaN or null",
                **check.template_values,
            )
            first = BadValueError(message, position)
    return first


def load_validated_chunk(plan: Plan, batch: Batch, region: Region) -> LoadedChunk:
    """Load `region` in C order, for uses other than aggregation. `plan` must omit NaN."""
    loaded = LoadedChunk(plan, batch, region, tuple(range(len(region))))
    if loaded.has_huge_values() and (error := find_invalid_value(plan, batch, [region])):
        raise error
    return loaded


def _iter_checks(
    plan: Plan,
    batch: Batch,
    points: list[Operand],
    raw: dict[str, NDArray[Any]],
    unmasked: NDArray[np.bool_],
) -> Iterator[_Check]:
    policy = plan.nan_policy
    kept = unmasked
    numbers = {}
    for operand in (batch.truth, *batch.predictions):
        yield _Check(operand, mark_inexact_integers(raw[operand.name]), _ROUNDED)
        values = numbers[operand.name] = convert_to_loadable(operand.name, raw[operand.name])
        if policy == "propagate":
            continue
        yield _Check(operand, np.isinf(values), _INFINITE if points else _INFINITE_HISTORY)
        is_missing = np.isnan(values)
        if plan.omissions[operand is not batch.truth]:
            kept = kept & ~is_missing
        if operand is batch.truth:
            has_truth = ~is_missing
            if policy == "raise":
                yield _Check(operand, is_missing, _MISSING_TRUTH)
        elif policy != "omit":
            template = _MISSING_PREDICTION if policy == "raise" else _SKIPPED_PREDICTION
            yield _Check(operand, is_missing & has_truth, template)
    weights = [batch.weights, *batch.others]
    if plan.needs_climatology and (climatology := weights.pop()):
        values = convert_to_loadable(climatology.name, raw[climatology.name])
        yield _Check(climatology, mark_inexact_integers(raw[climatology.name]) & kept, _ROUNDED)
        if policy == "omit":
            kept = kept & ~np.isnan(values)
        if policy != "propagate":
            yield _Check(climatology, np.isinf(values) & kept, _INFINITE)
            yield _Check(climatology, np.isnan(values) & kept, _MISSING_CLIMATOLOGY)
    for operand in filter(None, weights):
        values = convert_to_loadable(operand.name, raw[operand.name])
        yield _Check(operand, mark_inexact_integers(raw[operand.name]) & kept, _ROUNDED)
        yield _Check(operand, (values < 0) & (values > -1e-6) & kept, _NEARLY_ZERO_WEIGHT)
        yield _Check(operand, ~(np.isfinite(values) & (values >= 0)) & kept, _INVALID_WEIGHT)
    if policy != "propagate":
        yield from _iter_term_checks(plan, batch, points, raw | numbers, kept)


def _iter_term_checks(
    plan: Plan,
    batch: Batch,
    points: list[Operand],
    numbers: dict[str, NDArray[Any]],
    kept: NDArray[np.bool_],
) -> Iterator[_Check]:
    operands = {"y": [batch.truth], "p": points}
    for metric in plan.summed:
        for term in metric.terms:
            for bound in term.domain:
                details: dict[str, object] = {"metric": metric.name, "bound": bound}
                for operand in operands.get(bound.argument, ()):
                    is_outside = numbers[operand.name] < np.float64(bound.min_float)
                    yield _Check(operand, is_outside & kept, _OUTSIDE_DOMAIN, details)
            if not isinstance(term, CustomTerm):
                continue
            for operand in points:
                y, p, _ = np.broadcast_arrays(
                    numbers[batch.truth.name], numbers[operand.name], kept
                )
                if result := term.find_first_failure(y[kept], p[kept]):
                    index, failure = result
                    is_invalid = np.zeros(kept.shape, bool)
                    is_invalid.flat[np.flatnonzero(kept)[index]] = True
                    details = {"truth": y[is_invalid][0], "metric": metric.name, "failure": failure}
                    yield _Check(operand, is_invalid, _FAILED_TERM, details)


def _format_position(batch: Batch, position: int) -> str:
    if batch.reports_row_numbers:
        return f"position {position} (data row {position + 1})"
    notes = [f"{position} in this chunk"] if batch.preceding_count else []
    if len(batch.shape) > 1:
        index = tuple(map(int, np.unravel_index(position, batch.full_shape)))
        notes.append(f"index {index}" + (f" along {batch.dims}" if batch.dims else ""))
    return f"position {batch.preceding_count + position}" + (
        f" ({', '.join(notes)})" if notes else ""
    )
