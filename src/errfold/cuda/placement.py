"""Validating that a batch can be scored on a GPU, and creating views of its operands."""

import math

import numpy as np

from errfold.cuda import driver
from errfold.cuda.views import CONSTANT, MOVE_TO_HOST, View, create_view
from errfold.errors import InputError
from errfold.metrics.plan import Plan
from errfold.sources.arrays import is_on_device
from errfold.sources.batch import Batch, Operand
from errfold.sources.numbers import convert_to_loadable, mark_inexact_integers

MAX_SUMS = 95  # the states of 32 threads then fill a block's shared memory


def has_device_array(batch: Batch) -> bool:
    return any(is_on_device(operand.data) for operand in batch)


def select_gpu(plan: Plan, batch: Batch) -> driver.Gpu:
    """Return the GPU that holds the batch. Raise if its kernels do not support the call."""
    on_device = [operand for operand in batch if is_on_device(operand.data)]
    name = on_device[0].name
    device_indices = {driver.get_device_index(operand.name, operand.data) for operand in on_device}
    unsupported = [metric.name for metric in plan.percentiles]
    if batch.forecasts:
        unsupported.append("scoring quantiles or ensembles")
    if unsupported:
        raise InputError(
            "{name:argument} is on a GPU, where {feature} is not supported: {advice}",
            name=name,
            feature=unsupported[0],
            advice=MOVE_TO_HOST,
        )
    if plan.layout.slots.width > MAX_SUMS:
        raise InputError(
            "{metrics} needs {count} sums, but the maximum on a GPU is {maximum}: request fewer",
            count=plan.layout.slots.width,
            maximum=MAX_SUMS,
        )
    for operand in batch.numbers:
        is_scalar = type(operand.data) is np.ndarray and operand.data.size == 1
        if not is_scalar and not is_on_device(operand.data):
            raise InputError(
                "{name:argument} is on a GPU but {other:argument} is not: move them to one device",
                name=name,
                other=operand.name,
            )
    if len(device_indices) > 1:
        raise InputError(
            "the arrays are on different GPUs, {indices}: move them to one device",
            indices=sorted(device_indices),
        )
    return driver.get_gpu(*device_indices)


def create_views(batch: Batch) -> dict[str, View]:
    """Return views of the numeric operands, and of the labels that are on the GPU, by name."""
    labels = [operand for operand in batch.labels if is_on_device(operand.data)]
    return {operand.name: _create_operand_view(operand) for operand in (*batch.numbers, *labels)}


def _create_operand_view(operand: Operand) -> View:
    name, data, shape, _ = operand
    if type(data) is not np.ndarray:
        return create_view(name, data, shape)
    value = convert_to_loadable(name, data).astype(np.float64).item()
    return View(
        math.inf if mark_inexact_integers(data).any() else value, CONSTANT, (0,) * len(shape)
    )
