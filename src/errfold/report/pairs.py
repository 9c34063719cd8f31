"""Pairs as plain vectors, and reading them from any batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.matching import infer_integer_labels
from errfold.grouping.values import Labels
from errfold.metrics.plan import build_plan
from errfold.runtime.regions import Region
from errfold.runtime.threads import parallel_map
from errfold.sources.batch import Batch
from errfold.sources.loaded_chunk import LoadedChunk

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]

# "time" and "horizon" are keys that the report adds by itself.
# "series_column" is one column of a series key that has several.
type KeyRole = Literal["by", "series", "series_column", "time", "horizon"]

_MAX_ADDED_KEY_LABELS = 1 << 20  # beyond which such a key is dropped, to bound the memory


@dataclasses.dataclass
class Pairs:
    """Vectors of one length. A pair with a NaN in any of its numbers is omitted."""

    row_indices: Indices | range  # in the whole input, in C order
    truth: Floats  # this and the predictions may be views of the input
    predictions: list[Floats]
    weights: Floats | None
    groups: list[Codes]  # for each key

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def indices(self) -> Indices:
        indices = self.row_indices
        return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices

    def take(self, rows: NDArray[np.integer] | slice) -> Pairs:
        indices = self.row_indices
        if isinstance(indices, range) and not isinstance(rows, slice):
            indices = indices.start + rows.astype(np.int64)
        else:
            indices = indices[rows]  # type: ignore[index, assignment]
        return Pairs(
            indices,
            self.truth[rows],
            [prediction[rows] for prediction in self.predictions],
            None if self.weights is None else self.weights[rows],
            [groups[rows] for groups in self.groups],
        )

    def select(self, mask: NDArray[np.bool_]) -> Pairs:
        return self.take(np.flatnonzero(mask))

    def omit(self, rows: NDArray[np.integer | np.bool_]) -> Pairs:
        """Return the same pairs, with NaN as the truth of `rows`."""
        truth = self.truth.copy()
        truth[rows] = np.nan
        return dataclasses.replace(self, truth=truth)

    def drop_omitted(self) -> Pairs:
        is_omitted = np.isnan(self.truth)
        for values in (*self.predictions, self.weights):
            if values is not None:
                is_omitted |= np.isnan(values)
        return self.select(~is_omitted)

    def compute_losses(self, model: int) -> Floats:
        """Return each pair's weighted squared error."""
        squares = np.square(self.truth - self.predictions[model])
        return squares if self.weights is None else squares * self.weights


def concatenate_pairs(parts: Sequence[Pairs]) -> Pairs:
    weights = None
    if any(part.weights is not None for part in parts):
        weights = np.concatenate(
            [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
        )
    predictions = zip(*(part.predictions for part in parts), strict=True)
    groups = zip(*(part.groups for part in parts), strict=True)
    return Pairs(
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.truth for part in parts]),
        [np.concatenate(arrays) for arrays in predictions],
        weights,
        [np.concatenate(arrays) for arrays in groups],
    )


@dataclasses.dataclass
class KeyReader:
    """Factorizes one key, which has several label columns only if it is the series."""

    names: list[str]
    columns: Sequence[int]  # in the batch's labels
    role: KeyRole = "by"
    untyped_columns: Sequence[int] = ()  # text from a CSV file, which may hold integers

    def __post_init__(self) -> None:
        self.index = GroupIndex(len(self.columns))
        self.is_dropped = False

    @property
    def name(self) -> str:
        return ", ".join(self.names)

    def encode(self, chunk: LoadedChunk) -> Codes:
        if self.role not in ("time", "horizon"):
            return self._factorize(chunk)
        self.is_dropped |= len(self.index) > _MAX_ADDED_KEY_LABELS
        if not self.is_dropped:
            try:
                return self._factorize(chunk)
            except InputError:  # as for the horizon, if the cutoffs are names of folds
                self.is_dropped = True
        return np.zeros(chunk.size, np.int32)

    def _factorize(self, chunk: LoadedChunk) -> Codes:
        codes = []
        for column, index in zip(self.columns, self.index.indexes, strict=True):
            if chunk.batch.labels[column].shape == chunk.batch.shape:
                codes.append(index.factorize(chunk.read_labels(column)))
            else:  # the broadcast codes are in a scratch buffer
                codes.append(chunk.encode_column(column, index).copy())
        return self.index.combine(codes)

    def decode(self, groups: NDArray[np.integer]) -> dict[str, Labels]:
        """Return each column's labels for `groups`."""
        columns = {}
        all_codes = self.index.get_codes(groups)
        for position, (name, codes) in enumerate(zip(self.names, all_codes, strict=True)):
            labels = self.index.indexes[position].get_labels()
            if self.columns[position] in self.untyped_columns:
                labels = infer_integer_labels(labels.unpack_strings())
            columns[name] = labels.take(codes).unpack_strings()
        return columns


def build_series_keys(
    names: list[str],
    columns: Sequence[int],
    other_keys: Sequence[KeyReader],
    untyped_columns: Sequence[int] = (),
) -> list[KeyReader]:
    """Return the series key, after a key for each of its columns that `other_keys` lacks."""
    keys = []
    if len(set(names)) > 1:
        other_names = [key.name for key in other_keys]
        for name, column in zip(names, columns, strict=True):
            if name not in other_names:
                keys.append(KeyReader([name], [column], "series_column", untyped_columns))
    return [*keys, KeyReader(names, columns, "series", untyped_columns)]


def read_pairs(
    batch: Batch, region: Region, keys: Sequence[KeyReader], first_index: int, threads: int
) -> Pairs:
    """Read a region, with the point prediction of each model. `first_index` is the batch's."""
    has_quantiles = any(forecast.levels for forecast in batch.forecasts or ())
    plan = build_plan("mae", nan_policy="propagate", has_quantiles=has_quantiles)
    chunk = LoadedChunk(plan, batch, region, batch.order)
    if _has_float_vectors(batch):
        truth, *predictions = [
            operand.data[region] for operand in (batch.truth, *batch.predictions)
        ]
    else:
        truth, *predictions = map(chunk.copy_floats, range(1 + batch.model_count))
    for operand in batch.others:  # a missing climatology omits its pair
        is_missing = np.isnan(np.asarray(operand.read(region), float).transpose(batch.order))
        truth = np.where(chunk.broadcast_flat("missing", is_missing), np.nan, truth)
    weights = None if batch.weights is None else chunk.copy_weights()
    groups = parallel_map(lambda index, _: keys[index].encode(chunk), len(keys), threads)
    if len(region) == 1:
        start = first_index + batch.get_first_index(region)
        return Pairs(range(start, start + chunk.size), truth, predictions, weights, groups)
    indices = first_index + batch.to_input_indices(region, batch.order, np.arange(chunk.size))
    return Pairs(indices, truth, predictions, weights, groups)


def _has_float_vectors(batch: Batch) -> bool:
    """Return whether the truth and the predictions can be used without a copy."""
    if batch.forecasts or not batch.is_direct():
        return False
    for operand in (batch.truth, *batch.predictions):
        data = operand.data
        if type(data) is not np.ndarray or data.ndim != 1 or data.dtype != np.float64:
            return False
    return True
