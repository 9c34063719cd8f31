"""Maps each pair to its group when some axes are kept and the others are reduced."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from errfold.errors import InputError, InputTypeError
from errfold.grouping.key_table import Codes
from errfold.messages import Hint
from errfold.metrics.plan import Plan, build_plan
from errfold.output.coordinates import Coordinates
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import (
    Region,
    RegionGrid,
    Shape,
    get_even_step,
    get_full_region,
    get_region_shape,
)

if TYPE_CHECKING:
    from errfold.sources.batch import Batch

_MAX_GROUP_COUNT = 2**31 - 1


def resolve_axis_names(plan: Plan, batch: "Batch") -> tuple[Plan, Coordinates | None]:
    """Return the plan with indices in place of dimension names, and the result's coordinates."""
    grid, grouping = batch.grid, batch.grouping
    if grid is None:
        return plan, None
    axis = plan.axis
    if axis is None and grid.weight_dims and not grouping.column_count:
        axis = grid.dims[len(grid.weight_dims) :]
    if axis is not None:
        options: dict[str, Any] = plan.options | {"axis": grid.resolve_axes(axis)}
        plan = build_plan(**options)
    keys = zip(grouping.by, grouping.get_names(grouping.by), strict=True)
    kept_axes = get_kept_axes(plan, len(batch.shape))
    coordinates = grid.get_result_coordinates(
        kept_axes, {batch.labels[column].name: key for column, key in keys}
    )
    plan.validate_key_names([*coordinates.sizes, coordinates.group], batch.models is not None)
    return plan, coordinates


@functools.lru_cache(maxsize=64)
def get_kept_axes(plan: Plan, ndim: int) -> Shape:
    if plan.axis is None:
        return ()
    if plan.has_axis_names:
        reason = Hint(
            python="dimensions have names only if y_true or y_pred is an xarray DataArray",
            command="these files do not name their dimensions",
        )
        raise InputTypeError(
            "{axis} must be an integer, not {name!r}: {reason}",
            name=plan.axis[0],
            reason=reason,
        )
    try:
        reduced_axes = normalize_axis_tuple(plan.axis, ndim)
    except ValueError as error:
        raise InputError("{axis}: {error}", error=error) from None
    return tuple(axis for axis in range(ndim) if axis not in reduced_axes)


def get_kept_shape(plan: Plan, shape: Shape) -> Shape:
    kept_shape = tuple(shape[axis] for axis in get_kept_axes(plan, len(shape)))
    group_count = math.prod(kept_shape)
    if group_count > _MAX_GROUP_COUNT:
        raise InputError(
            "the result would have {count:,} elements, but the maximum is {maximum:,}: "
            "reduce more dimensions with {axis}",
            count=group_count,
            maximum=_MAX_GROUP_COUNT,
        )
    return kept_shape


def get_stream_shape(plan: Plan, row_shape: Shape, coordinates: Coordinates | None) -> Shape:
    """Return the result shape of a stream of chunks, from `coordinates` or else `row_shape`."""
    if coordinates:
        return tuple(coordinates.sizes.values())
    return get_kept_shape(plan, (1, *row_shape))


def split_output_blocks(
    shape: Shape, kept_axes: Shape, order: Shape, min_shape: Shape, target_size: int
) -> RegionGrid:
    """Split along `kept_axes` only, so that each output block has all the pairs of its groups."""
    group_count = math.prod(shape[axis] for axis in kept_axes)
    if order[0] not in kept_axes and group_count <= OPTIONS.max_unblocked_groups:
        # Several blocks would only make the reads of each row non-contiguous.
        return RegionGrid(get_full_region(shape), shape, order)
    steps = list(shape)
    for axis in kept_axes:
        steps[axis] = min(min_shape[axis], shape[axis])
    inner_size = 1
    for axis in reversed(order):
        if axis in kept_axes:
            target_factor = max(
                target_size // math.prod(steps),
                OPTIONS.min_block_read // (inner_size * steps[axis]),
            )
            max_factor = OPTIONS.max_block_groups // math.prod(steps[kept] for kept in kept_axes)
            steps[axis] = get_even_step(shape[axis], steps[axis], min(target_factor, max_factor))
        inner_size *= steps[axis]
    return RegionGrid(get_full_region(shape), steps, order)


def get_block_groups(block: Region, shape: Shape, kept_axes: Shape) -> Codes:
    """Return the flat index in the whole result of each group of an output block."""
    groups = np.zeros((), np.int32)
    for axis in kept_axes:
        indices = np.arange(block[axis].start, block[axis].stop, dtype=np.int32)
        groups = groups[..., None] * np.int32(shape[axis]) + indices
    return groups.ravel()


class GroupMap(NamedTuple):
    """The groups of a region, for the runs kernel (`columns` is None) or the columns kernel."""

    grid: Codes  # broadcasts to the region
    runs: Codes  # the first group of each run
    columns: Codes | None = None  # each column's offset from that group


SINGLE_GROUP = GroupMap(np.zeros(1, np.int32), np.zeros(1, np.int32))


def count_unlabelled_axes(batch: "Batch") -> int:
    """Count the innermost axes along which no label varies. Return 0 if their runs are short."""
    axis_count = 0
    run_length = 1
    for axis in reversed(batch.order):
        if any(operand.shape[axis] > 1 for operand in batch.labels):
            break
        axis_count += 1
        run_length *= batch.shape[axis]
    return (
        axis_count
        if run_length >= OPTIONS.min_axis_run_length and axis_count < len(batch.shape)
        else 0
    )


def build_runs_map(grid: Codes, shape: Shape, axis_count: int) -> GroupMap:
    """Return the map of a region whose groups, `grid`, are constant along the last axes."""
    return GroupMap(grid, _get_run_groups(grid, shape, len(shape) - axis_count))


def build_group_map(block: Region, region: Region, kept_axes: Shape, order: Shape) -> GroupMap:
    """Return the map of `region`, with group indices that are local to its output `block`."""
    if not kept_axes:
        return SINGLE_GROUP
    block_shape = get_region_shape(block)
    kept_shape = tuple(block_shape[axis] for axis in kept_axes)
    offsets = tuple(region[axis].start - block[axis].start for axis in kept_axes)
    return _build_cached_map(kept_shape, offsets, get_region_shape(region), kept_axes, order)


@functools.lru_cache(maxsize=16)
def _build_cached_map(
    kept_shape: Shape, offsets: Shape, region_shape: Shape, kept_axes: Shape, order: Shape
) -> GroupMap:
    local_region = tuple(
        slice(offset, offset + region_shape[axis])
        for offset, axis in zip(offsets, kept_axes, strict=True)
    )
    grid = np.arange(math.prod(kept_shape), dtype=np.int32).reshape(kept_shape)[local_region]
    grid_shape = [size if axis in kept_axes else 1 for axis, size in enumerate(region_shape)]
    grid = grid.reshape(grid_shape).transpose(order)
    shape = tuple(region_shape[axis] for axis in order)

    # From the innermost axis outwards: the kept axes of the columns, then a run's reduced axes.
    def skip_kept_axes(axis: int) -> int:
        while axis and grid.shape[axis - 1] == shape[axis - 1]:
            axis -= 1
        return axis

    def skip_reduced_axes(axis: int) -> int:
        while axis and grid.shape[axis - 1] == 1:
            axis -= 1
        return axis

    column_axis = skip_kept_axes(len(shape))
    run_axis = skip_reduced_axes(len(shape))
    if math.prod(shape[run_axis:]) < OPTIONS.min_axis_run_length and skip_kept_axes(run_axis):
        column_axis = skip_kept_axes(run_axis)  # short runs that repeat are faster as columns
    columns = np.broadcast_to(grid[(0,) * column_axis], shape[column_axis:]).ravel() - grid.flat[0]
    runs = _get_run_groups(grid, shape, skip_reduced_axes(column_axis))
    return GroupMap(grid, runs, columns if columns.size > 1 else None)


def _get_run_groups(grid: Codes, shape: Shape, run_axis: int) -> Codes:
    """Return the first group of each run. A run spans the axes from `run_axis` on."""
    first_elements: tuple[Any, ...] = (..., *[0] * (len(shape) - run_axis))
    return np.broadcast_to(grid[first_elements], shape[:run_axis]).flatten()
