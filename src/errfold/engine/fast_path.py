"""The fast path: one kernel call for one model's pairs, without labels or kept axes.

It serves small inputs and vectors in memory, where the pipeline's set-up would dominate. Each
method returns None for other input. That includes invalid values, whose error the pipeline reports.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray, zeros
from numpy.typing import NDArray

from errfold.engine.parallel_vectors import get_parallel_runner
from errfold.kernels.pairs import get_row_count
from errfold.kernels.runs import get_runs_kernel
from errfold.kernels.spec import ROW_COUNT, Spec, build_spec
from errfold.metrics.ordinary import compute_ordinary_value, extract_counts, finalize_ordinary
from errfold.metrics.plan import Plan
from errfold.output.result import Result, Undefined
from errfold.runtime.libraries import get_library_name
from errfold.runtime.options import OPTIONS
from errfold.sources.arrays import is_on_device
from errfold.sources.contiguous import get_contiguous_operands
from errfold.sources.segmented_column import SegmentedColumn, build_kernel_operands

if TYPE_CHECKING:
    from errfold.state.aggregation import AggregationState

Floats = NDArray[np.float64]
IndexBuffer = NDArray[np.int64]
Kernel = Callable[..., object]

_SINGLE_RUN, _FLOAT64 = zeros(1, np.int32), np.dtype(np.float64)
_NUMPY_TYPES = (ndarray, np.memmap)
_DEVICE_LIBRARIES = ("torch", "cupy", "jax")


@functools.lru_cache(maxsize=512)
def get_fast_path(plan: Plan, threads: int | None = None) -> FastPath:
    return FastPath(plan, threads)


class FastPath:
    def __init__(self, plan: Plan, threads: int | None) -> None:
        self._plan, self._threads, layout = plan, threads, plan.layout
        self._is_supported = plan.axis is None and not (
            plan.scaled
            or plan.approximate
            or plan.needs_distributions
            or plan.over_series
            or plan.worst
            or plan.needs_climatology
        )
        self._needs_lag_points = "lag_points" in layout.others
        self._parameters, self._kinds = layout.parameters, list(enumerate(layout.counters))
        self._state_shape = (1, 2 * layout.slots.width)
        self._counter_slots = slice(layout.slots.first_counter, layout.slots.first_maximum)
        self._formula = None if plan.exact else next(iter(plan.formulas.values()), None)
        self._no_indices = zeros((len(self._kinds), 2), np.int64)  # without capacity, so read-only
        # Building a spec takes longer than a small call, so kernels are looked up by dtype.
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._float_kernel: Kernel | None = None  # for two short contiguous float64 vectors

    def compute_value(
        self,
        truth: object,
        prediction: object,
        weights: object,
        lag_points: object = None,
        only_if_defined: bool = False,
    ) -> float | None:
        """Return the plan's only metric. `only_if_defined` gives None in place of a NaN."""
        sums = zeros(self._state_shape)
        indices, errors = self._aggregate(sums, truth, prediction, weights, lag_points, True)
        if indices is None:
            return None
        row = sums.tolist()[0]
        if self._formula is not None and not (self._kinds and any(row[self._counter_slots])):
            value = compute_ordinary_value(self._formula, row)
            if value is not None:
                return value
            if only_if_defined:
                return None
        result = self._finalize(sums, indices, errors)
        return None if result is None else float(result[self._plan.names[0]])

    def compute_result(
        self, truth: object, prediction: object, weights: object, lag_points: object
    ) -> Result | None:
        sums = zeros(self._state_shape)
        indices, errors = self._aggregate(sums, truth, prediction, weights, lag_points, True)
        return None if indices is None else self._finalize(sums, indices, errors)

    def add_chunk(
        self,
        state: AggregationState,
        truth: object,
        prediction: object,
        weights: object,
        lag_points: object,
    ) -> bool:
        """Add a chunk to `state` atomically. Return False if it is left to the pipeline."""
        if state.groups is not None:
            return False
        kept, needs_indices = state.undefined_indices, False
        for _, kind in self._kinds:
            if kept[kind].bound > state.size:
                needs_indices = True
        sums = state.sums.copy()
        indices, _ = self._aggregate(sums, truth, prediction, weights, lag_points, needs_indices)
        if indices is None:
            return False
        for row, kind in self._kinds:
            if count := indices.item(row, 0):
                new_indices = indices[row, 1 : count + 1] + state.size
                kept = kept | {kind: kept[kind].with_indices(new_indices)}
        state.sums, state.size, state.undefined_indices = sums, int(sums.item(ROW_COUNT)), kept
        return True

    def finalize_state(self, state: AggregationState) -> Result | None:
        """Return an accumulator's result, if no score needs a warning."""
        if state.groups is not None or not self._is_supported:
            return None
        row = state.sums.tolist()[0]
        values, counts = finalize_ordinary(self._plan, row), extract_counts(self._plan, row, int)
        if values is None or not math.isfinite(sum(row)):
            return None
        undefined = {
            kind: Undefined(counts[kind], kept.to_array())
            for kind, kept in state.undefined_indices.items()
        }
        return Result(values, counts, undefined)

    def _finalize(self, sums: Floats, indices: IndexBuffer, errors: Floats | None) -> Result | None:
        plan, row = self._plan, sums.tolist()[0]
        values, counts = finalize_ordinary(plan, row), extract_counts(plan, row, int)
        percentiles = {}
        if errors is not None:
            if not counts["count"]:
                return None
            from errfold.engine.percentile_selection import compute_vector_percentiles

            percentiles = compute_vector_percentiles(plan.exact, errors, counts["omitted"])
        undefined = {}
        for index, kind in self._kinds:
            undefined[kind] = Undefined(
                counts[kind], indices[index, 1 : indices.item(index, 0) + 1]
            )
        if any(row[self._counter_slots]):
            from errfold.output import reporting

            reporting.warn_undefined_pairs(plan, undefined)
        if values is None or not counts["count"]:
            from errfold.metrics.finalize import finalize_sums
            from errfold.output import reporting

            known = {name: np.array([value]) for name, value in percentiles.items()}
            slot_sums = sums[:, : plan.layout.slots.width].T
            scores, _, _ = finalize_sums(
                plan, plan.metrics, slot_sums, percentiles=known, is_single_group=True
            )
            reporting.warn_undefined_scores(scores)
            return reporting.build_result(scores, undefined, (), None, [])
        if percentiles:
            values |= percentiles
            values = {name: values[name] for name in plan.names}
        return Result(values, counts, undefined)

    def _aggregate(
        self,
        sums: Floats,
        truth: object,
        prediction: object,
        weights: object,
        lag_points: object,
        needs_indices: bool,
    ) -> tuple[IndexBuffer | None, Floats | None]:
        """Add the pairs to `sums`. Return their undefined indices, and errors for percentiles."""
        kernel: Kernel | None
        operands: tuple[object, ...]
        if (
            type(truth) in _NUMPY_TYPES
            and type(prediction) in _NUMPY_TYPES
            and (kernel := self._float_kernel) is not None
            and weights is None is lag_points
            and truth.dtype is _FLOAT64 is prediction.dtype  # type: ignore[attr-defined]
            and truth.strides == prediction.strides == (8,)  # type: ignore[attr-defined]
            and 0 < (size := len(truth)) == len(prediction) <= OPTIONS.min_parallel_vector  # type: ignore[arg-type]
            and size <= OPTIONS.max_fast_path_copy
        ):
            errors, operands = None, (truth, prediction, None, None, None, (), self._parameters)
        elif not self._is_supported or (lag_points is None) == self._needs_lag_points:
            return None, None
        elif get_library_name(truth) in _DEVICE_LIBRARIES and is_on_device(truth):
            from errfold.engine.cuda_fast_path import aggregate_on_device

            arrays = (truth, prediction) if weights is None else (truth, prediction, weights)
            return aggregate_on_device(self._plan, sums, arrays, needs_indices), None
        elif prepared := self._prepare_kernel(truth, prediction, weights, lag_points):
            kernel, operands, size, errors = prepared
        else:
            return None, None
        indices = self._no_indices
        if needs_indices and self._kinds:
            capacity = min(self._plan.index_limit, size)
            if capacity > OPTIONS.max_fast_path_indices:
                return None, None
            indices = zeros((len(self._kinds), int(capacity) + 2), np.int64)
        try:
            if kernel(*operands, _SINGLE_RUN, sums, indices):
                return indices, errors
        except Exception:  # a custom term may raise anything; the pipeline finds the pair
            if not self._plan.custom:
                raise
        return None, None

    def _prepare_kernel(
        self, truth: object, prediction: object, weights: object, lag_points: object
    ) -> tuple[Kernel, tuple[object, ...], int, Floats | None] | None:
        """Return a kernel, its operands, their length, and the operand that receives the errors."""
        plan = self._plan
        if weights is not None and (plan.lagged or plan.exact):
            return None
        name, third = (
            ("sample_weight", weights) if lag_points is None else ("lag_points", lag_points)
        )
        arrays = get_contiguous_operands(truth, prediction, third, name, not plan.exact)
        if arrays is None:
            return None
        if type(arrays[0]) is SegmentedColumn:
            spec, segments = build_kernel_operands(plan, *arrays[:3])
            size = get_row_count(spec, segments)
            return self._get_kernel(spec, size), tuple(segments), size, None
        if arrays[0].ndim > 1:
            if plan.lagged and arrays[0].shape[1:] != (1,):
                return None
            arrays = [None if array is None else array.reshape(-1) for array in arrays]
        y_true, y_pred, extra, mask = arrays
        size = len(y_true)
        errors = np.empty(size) if plan.exact else None
        weights, others = (extra, ()) if lag_points is None else (None, (extra,))
        operands = (y_true, y_pred, weights, mask, errors, others, self._parameters)
        is_parallel = size > OPTIONS.min_parallel_vector
        layout = (y_true.dtype, y_pred.dtype, y_true.strides, y_pred.strides)
        key = (*layout, "" if extra is None else extra.dtype, mask is None, is_parallel)
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._get_kernel(
                build_spec(plan.layout.program, plan.omissions, [*operands]), size
            )
            if size > 1:  # one item may have any stride
                self._kernels[key] = kernel
            if key == (_FLOAT64, _FLOAT64, (8,), (8,), "", True, False) and not plan.exact:
                self._float_kernel = kernel
        return kernel, operands, size, errors

    def _get_kernel(self, spec: Spec, size: int) -> Kernel:
        if size > OPTIONS.min_parallel_vector:
            return get_parallel_runner(spec, self._threads)
        return get_runs_kernel(spec)
