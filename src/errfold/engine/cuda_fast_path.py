"""The fast path for GPU arrays of one type and shape: one launch, as a validation loop needs."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from errfold.cuda import driver
from errfold.cuda.placement import MAX_SUMS
from errfold.cuda.views import create_view
from errfold.kernels.rows import get_merge_kernel
from errfold.kernels.spec import ROW_COUNT
from errfold.metrics.plan import Plan
from errfold.runtime.options import OPTIONS
from errfold.sources.arrays import is_on_device, open_column

if TYPE_CHECKING:
    from errfold.cuda.launcher import ModelLauncher

_NAMES = ("y_true", "y_pred", "sample_weight")


def aggregate_on_device(
    plan: Plan, sums: NDArray[np.float64], values: tuple[Any, ...], needs_indices: bool
) -> NDArray[np.int64] | None:
    """Add a truth, a prediction and any weights to `sums`, as the runs kernel would.

    Return the buffer of undefined indices, or None to leave the input to the pipeline.
    """
    layout, array_type, shape = plan.layout, type(values[0]), tuple(values[0].shape)
    if plan.exact or plan.lagged or layout.slots.width > MAX_SUMS:
        return None
    arrays, devices = {}, set()
    for name, value in zip(_NAMES, values, strict=False):
        if type(value) is not array_type or value.shape != shape or not is_on_device(value):
            return None
        arrays[name] = open_column(name, value)
        devices.add(driver.get_device_index(name, arrays[name]))
    if len(devices) > 1 or not shape or 0 in shape:
        return None
    with driver.get_gpu(*devices) as gpu:
        views = [create_view(name, array, shape) for name, array in arrays.items()]
        launcher = _import_launcher()(gpu, plan, shape, views, len(views) > 2, 0)
        before = sums.tolist()[0]
        rows, groups = launcher.aggregate()
        merge = get_merge_kernel(layout.slots)
        is_finite = merge(sums, groups, rows, np.arange(len(rows), dtype=np.int32))
        after = sums.tolist()[0]
        if not is_finite or after[ROW_COUNT] - before[ROW_COUNT] != math.prod(shape):
            return None
        slots = list(layout.counters.values())
        counts = [int(after[slot] - before[slot]) for slot in slots]
        capacity = int(min(plan.index_limit, max(counts, default=0))) if needs_indices else 0
        if capacity > OPTIONS.max_fast_path_indices:
            return None
        indices = np.zeros((len(counts), capacity + 2), np.int64)
        for row, slot, count in zip(indices, slots, counts, strict=True):
            if count and capacity:
                matches = launcher.find_indices(slot, count, capacity)
                row[0] = matches.size
                row[1 : matches.size + 1] = matches
    return indices


@functools.cache
def _import_launcher() -> "type[ModelLauncher]":
    from errfold.cuda.launcher import ModelLauncher  # only now is the extra known to exist

    return ModelLauncher
