"""Factorizes whole label columns on several threads."""

from collections.abc import Callable, Sequence

import numpy as np

from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_kernels import remap_codes
from errfold.grouping.key_table import Codes
from errfold.runtime.buffers import allocate_aligned, get_scratch_buffer
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, RegionGrid, Shape, get_full_region
from errfold.runtime.threads import parallel_map
from errfold.sources.batch import Operand
from errfold.sources.chunk_labels import convert_vector_to_labels


def factorize_rows(
    labels: Sequence[Operand], shape: Shape, threads: int
) -> tuple[Codes, GroupIndex]:
    """Return the group code of each of `shape[0]` rows. `labels` must vary along axis 0 only."""
    regions = RegionGrid.from_size(
        get_full_region(shape), OPTIONS.chunk_rows, range(len(shape)), (1,) * len(shape)
    )
    codes = allocate_aligned(shape[:1], np.int32, np.empty)
    partition_count = min(len(regions), threads)

    def encode_region(region: Region, groups: GroupIndex) -> None:
        region_codes = codes[region[0]]
        row_count = region_codes.size
        other_codes = get_scratch_buffer("further codes", (len(labels) - 1, row_count), np.int32)
        columns = [region_codes, *other_codes]
        for operand, label_index, column in zip(labels, groups.indexes, columns, strict=True):
            values = operand.read(region)
            if isinstance(values, np.ndarray):
                values = np.resize(values, row_count) if values.size == 1 else values.ravel()
                values = convert_vector_to_labels(operand, values)
            label_index.encode(values, column)
        groups.combine(columns)

    def encode_partition(
        index: int, should_continue: Callable[[], bool]
    ) -> tuple[Codes, GroupIndex]:
        groups = GroupIndex(len(labels))
        start = len(regions) * index // partition_count
        stop = len(regions) * (index + 1) // partition_count
        if should_continue():
            for region_index in range(start, stop):
                encode_region(regions[region_index], groups)
        return codes[regions[start][0].start : regions[stop - 1][0].stop], groups

    (_, merged_groups), *later_partitions = parallel_map(encode_partition, partition_count, threads)
    first_code = 1 if len(labels) > 1 else 0  # with several columns, code 0 is never used
    tasks = []
    for partition_codes, groups in later_partitions:
        local_codes = np.arange(len(groups), dtype=np.int32)
        merged_codes = merged_groups.map_groups(groups, local_codes[first_code:])
        tasks.append((partition_codes, np.append(local_codes[:first_code], merged_codes)))
    parallel_map(lambda index, _: remap_codes(*tasks[index]), len(tasks), threads)
    return codes, merged_groups
