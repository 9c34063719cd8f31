"""The engine's thresholds. They are internal: only tests and benchmarks change them."""

import contextlib
import enum
from collections.abc import Iterator


class Strategy(enum.Enum):
    """How the rows of a call are partitioned. `engine.strategy.plan_partitions` chooses one."""

    ROW_RANGES = "row_ranges"  # partitions share their groups, and their states are merged
    AXIS_BLOCKS = "axis_blocks"  # each block of the kept axes owns its groups
    KEY_RUNS = "key_runs"  # each run of one key is owned, unless the key occurs again
    SORTED_KEYS = "sorted_keys"  # the same, after a counting sort of the row indices
    DASK_BLOCKS = "dask_blocks"
    CUDA = "cuda"


class EngineOptions:
    """No threshold depends on the host or on `threads`, so neither changes a bit of a result."""

    strategy: Strategy | None = None  # preferred wherever it can serve the input

    # A converted chunk stays in cache on its way to the kernel. A chunk that is read in place may
    # be larger, which costs less Python, and still ends well before Ctrl-C is overdue.
    chunk_rows: int = 1 << 18
    max_chunk_rows: int = 1 << 20
    min_chunk_rows: int = 1 << 6
    max_full_size_columns: int = 8  # with more columns, chunks shrink so that memory does not grow
    search_chunk_rows: int = 1 << 13  # when undefined indices are collected again in C order

    max_partitions: int = 64
    max_shared_partitions: int = 16  # whose states may each hold every group
    min_parallel_chunks: int = 16  # chunks shrink towards `chunk_rows` until there are this many
    max_table_partitions: int = 16  # each opens its files and builds its own lookups
    # A partition's state costs about as much as this many rows for each group that it holds.
    rows_per_partition_group: int = 64
    sample_windows: int = 8  # of consecutive keys, from which the number of groups is estimated
    sample_window_rows: int = 1 << 10

    max_block_groups: int = 1 << 16  # of an output block, whose state should stay in cache
    max_unblocked_groups: int = 1 << 11
    min_block_read: int = 1 << 12  # consecutive items that a block reads, where the shape allows

    min_rows_for_runs: int = 1 << 15  # below this, a key pass costs more than it saves
    min_run_chunk_rows: int = 1 << 12
    max_run_chunk_sums: int = 7 << 17
    long_run_rows: int = 1 << 10  # runs this long are so few that all their keys may repeat
    runs_per_repeated_key: int = 8
    max_sorted_group_rows: int = 16  # sorting the rows pays only if groups are this small
    max_sorted_values: int = 1 << 27  # more might not stay in memory, and are read out of order

    max_fast_path_copy: int = 1 << 19  # pairs that the fast path may convert or copy
    max_fast_path_vector: int = 1 << 28  # pairs that it may read in place
    max_fast_path_indices: int = 1 << 19  # undefined indices for which it may allocate at once
    min_parallel_vector: int = 3 << 14
    min_vector_partition: int = 1 << 14
    max_vector_job: int = 1 << 24  # pairs between two chances for Ctrl-C
    min_pairs_to_wake_workers: int = 3 << 17

    history_sample_rows: int = 1 << 12  # at its start, whose keys and times are sampled
    min_history_run_rows: int = 16  # with shorter runs on average, a key pass would keep too many
    history_block_multiple: int = 16  # so that 2, 4, 8 or 16 threads get equally many blocks
    # In multiples of `chunk_rows`. Larger ones hold the GIL less, and take more memory.
    max_history_block_chunks: int = 8  # of a block in memory, whose keys are read at once
    max_history_read_chunks: int = 4  # that one kernel call takes from a partition

    min_segmented_rows: int = 1 << 13  # shorter Arrow columns are quicker to copy than to describe
    max_buffered_errors: int = 4 << 20  # in one pass of an exact percentile

    # Pairs and labels on their way to a kernel.
    # This many pairs are faster to copy to new memory than to a buffer.
    max_unbuffered_pairs: int = 1 << 13
    max_short_list_items: int = 50
    # If operands have different memory orders, regions have at least this length along the fastest
    # axis of each, so that each is read in runs of at least as many items.
    min_transposed_length: int = 256
    max_joint_region_size: int = 1 << 22
    min_packed_list_items: int = 300
    packed_list_batch_items: int = 4096
    min_strided_length: int = 1 << 14
    min_label_segment_rows: int = 1 << 13  # on average; shorter segments are faster to concatenate
    min_axis_run_length: int = 64

    # Looking up a truth by valid time.
    min_gather_read_items: int = 1 << 16  # reading fewer from a file takes about as long
    max_gather_chunk_items: int = 1 << 22
    # Shorter segments are faster to copy than to sum one by one.
    min_gather_segment_items: int = 1 << 10

    # Factorizing keys.
    # In one call, to amortise the allocation of a direct-index table.
    min_direct_table_rows: int = 1 << 15
    max_direct_entries_per_key: int = 8  # of a direct-index table, per input row and stored key
    min_pair_matrix_rows: int = 1 << 14
    max_matrix_entries_per_pair: int = 4  # per input row and stored pair
    max_key_caches: int = 8
    # Python objects are first factorized by address, unless those of a sample are mostly distinct.
    object_sample_rows: int = 8192
    max_distinct_object_share: float = 0.95
    max_sampled_repeats: int = 32
    max_join_slots_per_row: int = 4

    # Percentiles, collectors and formulas.
    max_percentile_pass_sample: int = 1 << 18
    errors_per_selection_task: int = 1 << 18
    min_errors_to_sample: int = 1 << 16
    selection_sample_errors: int = 1 << 11
    max_sort_partitions: int = 4
    min_dense_sketch_errors: int = 1 << 16
    max_buffered_spilled_indices: int = 1 << 19
    max_concatenated_indices: int = 1 << 14
    max_worst_pair_parts: int = 16  # with more, the small parts are concatenated
    max_unvectorized_groups: int = 64

    # Table files and frames.
    dask_partitions_per_compute: int = 8
    max_csv_threads: int = 16
    # The reader holds a few megabytes of pages for each column, or its whole chunk if smaller.
    min_parquet_pass_columns: int = 32
    max_parquet_pass_values: int = 8 << 20
    target_parquet_passes: int = 8

    # Scratch buffers.
    min_cached_buffer_bytes: int = 8 << 10  # a smaller array is faster to allocate than to look up
    max_cached_buffer_bytes: int = 8 << 20
    max_buffer_bytes_per_thread: int = 32 << 20
    min_aligned_bytes: int = 512

    max_cuda_threads: int = 8  # that finalize output blocks, each with its own pinned buffer
    # The host groups the sums of each label if the labels are few, or each is broadcast to many
    # pairs. Otherwise the GPU sorts the pairs by label.
    min_cuda_sorted_labels: int = 1 << 12
    max_cuda_host_labels: int = 1 << 17
    cuda_pairs_per_host_label: int = 512
    max_cuda_codes: int = 1 << 22  # the range of integer labels that need no factorizing
    max_cuda_codes_per_pair: int = 8
    max_cuda_sorted_pairs: int = 1 << 26  # in one region
    max_cuda_factorized_pairs: int = 1 << 22  # in one region, if the host factorizes its labels
    min_cuda_search_pairs: int = 1 << 20  # in the first search for undefined indices
    max_cuda_search_indices: int = 1 << 21  # that one search may return


OPTIONS = EngineOptions()


@contextlib.contextmanager
def override_options(**changes: int | Strategy | None) -> Iterator[None]:
    """Change some options for the whole process, until the block ends."""
    previous = {name: getattr(OPTIONS, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(OPTIONS, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(OPTIONS, name, value)
