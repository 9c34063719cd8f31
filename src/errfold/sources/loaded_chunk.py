"""One region of a batch, as the operands of kernels."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.index import AnyLabels
from errfold.grouping.values import Labels
from errfold.kernels.spec import Spec, build_spec
from errfold.metrics.plan import Plan
from errfold.metrics.terms import Summary
from errfold.runtime.regions import Region, Shape
from errfold.sources.arrow_kernels import MISSING
from errfold.sources.batch import Batch, Operand
from errfold.sources.broadcast_cache import BroadcastCache
from errfold.sources.chunk_labels import ChunkLabels
from errfold.sources.climatology import CLIMATOLOGY
from errfold.sources.distributions import Forecast, Stack
from errfold.sources.gather import MemoryReader
from errfold.sources.missing_values import unmask_prediction
from errfold.sources.numbers import convert_to_loadable, has_huge_values
from errfold.sources.segmented_column import (
    SegmentedColumn,
    build_kernel_operands,
    mark_invalid_rows,
)
from errfold.sources.shapes import is_read_in_place
from errfold.sources.summaries import summarise_forecast

RANK_LABELS = "the rank of y_true"  # the name of a label operand that each chunk computes


class LoadedChunk(ChunkLabels):
    """The numbers in a region, with axes in `order`. Valid until the thread reads another."""

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        region: Region,
        order: Shape,
        cache: BroadcastCache | None = None,
    ) -> None:
        super().__init__(batch, region, order)
        self._plan = plan
        self._broadcast_cache = cache
        self._mask: NDArray[Any] | None = None
        self._load()
        if batch.model_count > 1 and plan.nan_policy == "omit":
            # An infinity beside a missing value is not masked, since it must raise.
            self._add_to_mask(self.flag_invalid_rows(range(1 + batch.model_count)) == MISSING)

    def _load(self) -> None:
        plan, batch = self._plan, self.batch
        self._truth_segments = self._find_truth_segments()
        if self._truth_segments is None:
            self._truth = self._read(batch.truth)
        self._predictions = [
            self._read(operand, is_prediction=True) for operand in batch.predictions
        ]
        self._weights = batch.weights and self._read(batch.weights)
        others = [self._read(operand) for operand in batch.others]
        self._others = [others] * batch.model_count
        if batch.forecasts:
            self._truth = truth = self._make_contiguous("truth", self._truth, None)
            summaries = [
                summarise_forecast(
                    plan, self._slice_stack(forecast), self._predictions, truth, model
                )
                for model, forecast in enumerate(batch.forecasts)
            ]
            self._predictions, self._others = map(list, zip(*summaries, strict=True))
        if plan.needs_climatology:
            for model_operands in self._others:
                model_operands[plan.layout.others.index(CLIMATOLOGY)] = others[0]
            if plan.nan_policy == "omit":
                self._add_to_mask(np.broadcast_to(np.isnan(others[0]), self.shape))

    def read_labels(self, column: int) -> AnyLabels:
        if self.batch.labels[column].name != RANK_LABELS:
            return super().read_labels(column)
        ranks = self._others[0][self._plan.layout.others.index(Summary.RANK)]
        return Labels(ranks.astype(np.int64).ravel())

    @functools.cached_property
    def _truth(self) -> NDArray[Any]:
        """Where the kernels read segments of the truth, it is copied only for other uses."""
        return self._read(self.batch.truth)

    def _find_truth_segments(self) -> SegmentedColumn | None:
        """Locate a truth that is looked up by valid time, so that kernels read it in place."""
        batch = self.batch
        if not batch.truth_is_gathered or batch.forecasts or batch.others or len(self.shape) < 2:
            return None
        reader = getattr(batch.truth.data, "read", None)
        is_whole = batch.truth.shape == batch.shape and self.order == tuple(sorted(self.order))
        return (
            reader.find_segments(self.region) if is_whole and type(reader) is MemoryReader else None
        )

    def _slice_stack(self, forecast: Forecast) -> Forecast:
        if not (stack := forecast.stack):
            return forecast
        values = stack.values[self.region].transpose(*self.order, len(self.order))
        return forecast._replace(stack=Stack(values, stack.indices))

    def build_operands(
        self, model: int, errors: NDArray[np.float64] | None, width: int | None = None
    ) -> tuple[Spec, list[Any]]:
        """Return a kernel's spec and its operands, as vectors or as rows of length `width`."""
        layout = self._plan.layout
        shape = (-1,) if width is None else (-1, width)
        if self._weights is not None:
            self._weights = self._make_contiguous("weights", self._weights, width)
        if self._mask is not None:
            self._mask = self._make_contiguous("mask", self._mask, width)
        if self._truth_segments is not None and width is None:
            predicted = SegmentedColumn.from_array(
                self._make_contiguous("prediction", self._predictions[model], None)
            )
            weights = None if self._weights is None else SegmentedColumn.from_array(self._weights)
            mask = None if self._mask is None else self._mask.ravel()
            return build_kernel_operands(
                self._plan, self._truth_segments, predicted, weights, mask, errors
            )
        self._truth = self._prepare_operand("truth", self._truth, width)
        prediction = self._prepare_operand("prediction", self._predictions[model], width)
        arrays = self._truth, prediction, self._weights, self._mask, errors
        others = (
            self._make_contiguous(("other", index), array, width)
            for index, array in enumerate(self._others[model])
        )
        data = [None if array is None else array.reshape(shape) for array in arrays]
        data += [tuple([array.reshape(shape) for array in others]), layout.parameters]  # type: ignore[list-item]
        return build_spec(layout.program, self._plan.omissions, data), data

    def copy_weights(self) -> NDArray[np.float64]:
        """Return a copy of the sample weights, which is empty if there are none."""
        if self._weights is None:
            return np.empty(0)
        return np.broadcast_to(self._weights, self.shape).astype(np.float64, order="C").ravel()

    def copy_floats(self, column: int = 0) -> NDArray[np.float64]:
        """Return a copy of the truth, or of a later column, with NaN where anything is masked."""
        values = np.broadcast_to([self._truth, *self._predictions][column], self.shape)
        values = values.astype(np.float64, order="C")
        if self._mask is not None:
            np.copyto(values, np.nan, where=self._mask)
        return values.ravel()

    def get_truth_floats(self) -> NDArray[np.float64]:
        """Like `floats`, but without a copy if the truth is contiguous float64."""
        truth = self.batch.truth
        if (
            type(truth.data) is np.ndarray
            and truth.shape == self.batch.shape
            and self._mask is None
        ):
            return np.require(self._truth, np.float64, ["C", "A"]).ravel()
        return self.copy_floats()

    def has_huge_values(self) -> bool:
        """Return whether any value may be infinite, or an integer that float64 would round."""
        return any(map(has_huge_values, (self._truth, *self._predictions)))

    def mark_unpredicted_rows(self) -> NDArray[np.bool_] | None:
        """Mark the rows that no model predicts, or return None if there may be none."""
        if self._plan.nan_policy != "omit":
            return None
        columns = range(1, 1 + self.batch.model_count)
        return functools.reduce(
            np.logical_and, (self.flag_invalid_rows([column]) == MISSING for column in columns)
        )

    def flag_invalid_rows(self, columns: Iterable[int]) -> NDArray[np.uint8]:
        """Flag the rows that are MISSING or INFINITE in `columns`. The truth is column 0."""
        return mark_invalid_rows(map(self._get_segments, columns), self.size)

    def _get_segments(self, column: int) -> SegmentedColumn:
        values = self._predictions[column - 1] if column else self._truth
        return SegmentedColumn.from_array(self._make_contiguous("marked", values, None))

    def _add_to_mask(self, pairs: NDArray[np.bool_]) -> None:
        if pairs.any():
            pairs = pairs.reshape(self.shape)
            self._mask = pairs if self._mask is None else self._mask | pairs

    def _prepare_operand(
        self, purpose: str, array: NDArray[Any], width: int | None
    ) -> NDArray[Any]:
        """Return `array` if a strided kernel reads it, and otherwise make it contiguous."""
        is_vector = array.shape == self.shape and width is None and array.ndim == 1
        if is_vector and is_read_in_place(array):
            return array
        return self._make_contiguous(purpose, array, width)

    def _read(self, operand: Operand, is_prediction: bool = False) -> NDArray[Any]:
        cache = self._broadcast_cache if operand.shape != self.batch.shape else None
        if cache and (cached := cache.get_expanded(operand, self.region, self.shape)) is not None:
            return cached
        values = operand.read(self.region).transpose(self.order)
        if type(values) is not np.ndarray:
            mask = np.ma.getmask(values)
            if mask is not np.ma.nomask:
                cache = None
                if is_prediction:
                    values = unmask_prediction(operand.name, values, self._mask)
                else:
                    self._mask = mask if self._mask is None else self._mask | mask
            values = np.asarray(values)
        values = convert_to_loadable(operand.name, values)
        if cache and values.shape != self.shape:
            return cache.expand(operand, self.region, self.shape, values)
        return values
