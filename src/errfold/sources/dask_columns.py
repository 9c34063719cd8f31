"""Converts Dask collections to delayed blocks that share one task graph."""

import bisect
import dataclasses
import itertools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name, import_optional
from errfold.runtime.regions import Region, Shape

if TYPE_CHECKING:
    import pandas as pd
    from dask.delayed import Delayed


@dataclasses.dataclass(frozen=True)
class DaskColumn:
    """Consecutive partitions, each a delayed pandas object."""

    parts: list["Delayed"]
    chunks: tuple[Shape, ...]  # as for a Dask array
    by_position: bool = False  # whether to ignore the index and the column names

    @property
    def shape(self) -> Shape:
        return tuple(map(sum, self.chunks))

    def get_delayed_block(self, region: Region) -> "Delayed":
        """Return the delayed chunk of `region`, which must lie within one partition."""
        row_counts = self.chunks[0]
        offsets = [0, *itertools.accumulate(row_counts)]
        index = bisect.bisect_right(offsets, region[0].start) - 1
        rows = slice(region[0].start - offsets[index], region[0].stop - offsets[index])
        local_region = (rows, *region[1 : len(self.chunks)])
        slice_partition = import_optional("dask", "dask").delayed(_slice_partition)
        return slice_partition(self.parts[index], row_counts[index], local_region, self.by_position)


def _slice_partition(
    partition: "pd.DataFrame | pd.Series | pd.Index",
    expected_rows: int,
    region: Region,
    by_position: bool,
) -> "pd.DataFrame | pd.Series":
    if len(partition) != expected_rows:
        raise InputError(
            "a Dask partition had {expected:,} rows when it was counted and has {actual:,} now: "
            "persist the frame first",
            expected=expected_rows,
            actual=len(partition),
        )
    if not hasattr(partition, "iloc"):  # an index
        partition = partition.to_series()
    block = partition.iloc[region if partition.ndim > 1 else region[0]]
    if not by_position:
        return block
    block = block.reset_index(drop=True)
    return block.set_axis(range(block.shape[1]), axis=1) if block.ndim == 2 else block


def is_dask_collection(data: object) -> bool:
    return isinstance(data, DaskColumn) or is_dask_array(data)


def is_dask_array(data: object) -> bool:
    return not isinstance(data, np.ndarray | LazyArray) and get_library_name(data) == "dask"


def compute_in_one_graph(arguments: dict[str, Any]) -> dict[str, Any]:
    """Compute the Dask values in `arguments` in one graph, so that their rows stay aligned."""
    lazy = {name: value for name, value in arguments.items() if get_library_name(value) == "dask"}
    values = import_optional("dask", "dask").compute(*lazy.values()) if lazy else ()
    return arguments | dict(zip(lazy, values, strict=True))


def _is_dask_frame(value: object) -> bool:
    """Return True for a Dask Series, frame or index, but not an array, scalar or delayed value."""
    is_query = get_library_name(value) == "dask" and hasattr(type(value), "divisions")
    return is_query and hasattr(getattr(value, "_meta", None), "empty")


def open_dask_columns(arguments: dict[str, Any], by_position: bool = False) -> dict[str, Any]:
    """Replace Dask Series and frames, and any pandas ones passed with them, by `DaskColumn`.

    They are optimized as one query. Optimized separately, two columns of a merge or a shuffle
    could get different row orders.
    """
    lazy = {name: value for name, value in arguments.items() if _is_dask_frame(value)}
    if not lazy:
        return arguments
    dask = import_optional("dask", "dask")
    query = dask.base.collections_to_expr(list(lazy.values())).optimize()
    delayed_lists = _create_delayed(query.__dask_graph__(), query.__dask_keys__(), query)
    partitions = dict(zip(lazy, delayed_lists, strict=True))
    for name, value in arguments.items():
        if get_library_name(value) == "pandas" and hasattr(value, "iloc"):
            partitions[name] = [dask.delayed(value, traverse=False)]
    get_shape = dask.delayed(operator.attrgetter("shape"))
    delayed_shapes = {name: list(map(get_shape, parts)) for name, parts in partitions.items()}
    (shapes_by_name,) = dask.compute(delayed_shapes)
    columns = {}
    for name, shapes in shapes_by_name.items():
        row_counts = tuple(shape[0] for shape in shapes)
        column_counts = [(width,) for width in shapes[0][1:]]
        columns[name] = DaskColumn(partitions[name], (row_counts, *column_counts), by_position)
    return arguments | columns


def get_delayed_blocks(arrays: list[Any]) -> list[NDArray[np.object_]]:
    """Return the grid of each Dask array's blocks. Tasks that the arrays share run once."""
    if not arrays:
        return []
    dask = import_optional("dask", "dask")
    graph = dask.highlevelgraph.HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    key_lists = [list(dask.core.flatten(array.__dask_keys__())) for array in arrays]
    graph = arrays[0].__dask_optimize__(graph, key_lists)
    return [
        np.fromiter(blocks, object, len(blocks)).reshape(array.numblocks)
        for blocks, array in zip(_create_delayed(graph, key_lists, arrays), arrays, strict=True)
    ]


def _create_delayed(
    graph: object, key_lists: list[list[object]], token_source: object
) -> list[list["Delayed"]]:
    """Return a `Delayed` for each key. All of them refer to one layer that holds `graph`."""
    dask = import_optional("dask", "dask")
    delayed_class = import_optional("dask.delayed", "dask").Delayed
    layer = f"errfold-{dask.base.tokenize(token_source)}"
    graph = dask.highlevelgraph.HighLevelGraph.from_collections(layer, graph)
    return [[delayed_class(key, graph, layer=layer) for key in keys] for keys in key_lists]
