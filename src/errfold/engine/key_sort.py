"""Reading the rows of an unordered panel series by series, through a counting sort of indices."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from errfold.engine.factorize import factorize_rows
from errfold.engine.key_pass import Indices, KeyRuns
from errfold.grouping.groups import Grouping
from errfold.grouping.index import AnyLabels, EncodedLabels
from errfold.grouping.key_kernels import counting_sort
from errfold.runtime.buffers import allocate_aligned
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.regions import Region, get_full_region
from errfold.sources.batch import Batch, Operand


def sort_by_series(batch: Batch, threads: int) -> tuple[Batch, KeyRuns, Indices]:
    """Return a batch in series order with only the `by` labels, its runs, and each row's origin."""
    batch, grouping = batch.unstack(), batch.grouping
    codes, series = factorize_rows(
        [batch.labels[column] for column in grouping.series], batch.shape, threads
    )
    rows, ends = allocate_aligned(batch.shape, np.int64, np.empty), np.zeros(len(series), np.int64)
    counting_sort(codes, ends, rows)
    used = np.flatnonzero(np.diff(ends, prepend=0)).astype(np.int32)
    key_runs = KeyRuns(np.append(0, ends[used]), series.get_packed_labels(used))

    def wrap_reader(
        operand: Operand, read: Callable[[Region], NDArray[np.generic] | AnyLabels]
    ) -> Operand:
        return operand._replace(data=LazyArray(batch.shape, read, thread_safe=True), binner=None)

    def permute_numbers(operand: Operand) -> Operand:
        if operand.shape != batch.shape:  # a scalar
            return operand
        values = _load_vector(operand)
        return wrap_reader(operand, lambda region: values.take(rows[region], mode="clip"))

    def permute_labels(operand: Operand) -> Operand:
        label_codes, groups = factorize_rows([operand], batch.shape, threads)

        def read(region: Region) -> AnyLabels:
            return EncodedLabels(
                label_codes.take(rows[region], mode="clip"), groups.indexes[0]
            ).to_keyed_labels()

        return wrap_reader(operand, read)

    labels = [permute_labels(batch.labels[column]) for column in grouping.by]
    permuted = batch.with_operands([*map(permute_numbers, batch.numbers), *labels])
    return (
        dataclasses.replace(permuted, grouping=Grouping(tuple(range(len(labels))))),
        key_runs,
        rows,
    )


def _load_vector(operand: Operand) -> NDArray[np.generic]:
    """Return a vector that NumPy can take from in place."""
    values: NDArray[np.generic] = operand.read(get_full_region(operand.shape))
    is_stable = type(operand.data) is np.ndarray  # other values may lie in a reused buffer
    return (
        values
        if is_stable and values.flags.c_contiguous and values.flags.aligned
        else values.copy()
    )
