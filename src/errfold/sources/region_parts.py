"""Reading a large region of array files once, and aggregating it in parts that fit the cache."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, RegionGrid, get_region_shape
from errfold.sources.batch import Batch, Operand


def iter_region_parts(batch: Batch, region: Region) -> Iterator[tuple[Batch, Region]]:
    """Yield the parts of `region`, each with a batch from which it can be read cheaply.

    A region covers whole chunks of the files. If those are large, so would be the buffers into
    which broadcast weights and a truth that is looked up by valid time are expanded.
    """
    max_size = 2 * OPTIONS.chunk_rows
    needs_split = (
        batch.dims
        and math.prod(get_region_shape(region)) > 2 * max_size
        and any(type(operand.data) is LazyArray for operand in batch.numbers)
        and all(isinstance(operand.data, np.ndarray) for operand in batch.labels)
        and (batch.truth_is_gathered or any(item.shape != batch.shape for item in batch.numbers))
    )
    if not needs_split:
        for part in batch.split_at_clusters(region):
            yield batch, part
        return
    loaded = batch.with_operands(_load_operand(operand, region) for operand in batch)
    for part in RegionGrid.from_size(region, max_size, batch.order, (1,) * len(region)):
        yield loaded, part


def _load_operand(operand: Operand, region: Region) -> Operand:
    """Return an operand that holds `region` in memory, and is indexed as before."""
    if type(operand.data) is not LazyArray:
        return operand
    read = functools.partial(_read_part, operand.read(region), operand.clip_region(region))
    data = dataclasses.replace(operand.data, shape=operand.shape, read=read, thread_safe=True)
    return operand._replace(data=data)


def _read_part(values: NDArray[np.generic], region: Region, part: Region) -> NDArray[np.generic]:
    key = []
    for outer, inner in zip(region, part, strict=True):
        key.append(slice(inner.start - outer.start, inner.stop - outer.start))
    return values[tuple(key)]
