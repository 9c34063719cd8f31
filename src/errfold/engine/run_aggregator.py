"""Aggregating rows whose keys lie in runs, and finalizing each group while it is in cache."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from errfold.engine.aggregator import (
    Aggregator,
    Floats,
    IndexBuffer,
    Outputs,
    allocate_index_buffer,
    merge_partial_sums,
    scatter_rows,
)
from errfold.engine.collectors import Collectors
from errfold.engine.job import Job
from errfold.engine.key_pass import Indices, KeyRuns
from errfold.engine.run_outputs import GroupSums, RunOutput
from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_kernels import factorize_within_runs, repeat_over_runs
from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels
from errfold.kernels.runs import get_run_sums_kernel
from errfold.kernels.spec import ROW_COUNT, WEIGHT
from errfold.kernels.transpose import RowLayout
from errfold.runtime.buffers import ensure_capacity, get_scratch_buffer
from errfold.runtime.regions import Region
from errfold.sources.batch import Batch
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.state.aggregation import AggregationState, get_state_rows


@dataclasses.dataclass(frozen=True)
class _ChunkGroups:
    """The groups of a chunk: its runs, each split further by any `by` labels."""

    count: int
    starts: Codes  # of the pieces of consecutive rows that share a group
    piece_groups: Codes | None = None  # None if piece i is group i
    runs: Codes | None = None  # the run of each group; None if group i is run i
    by_codes: Codes | None = None


class RunAggregator(Aggregator):
    """Sends the groups that one chunk owns to `output`. Its state holds only the shared groups.

    That state's label columns are the batch's `by` labels, and then the index of the key's group.
    """

    def __init__(
        self,
        job: Job,
        collectors: Collectors,
        state: AggregationState,
        key_runs: KeyRuns,
        row_indices: Indices | None,
        output: RunOutput,
    ) -> None:
        super().__init__(job, collectors, state)
        self._key_runs, self._row_indices, self._output = key_runs, row_indices, output
        self._by_groups = GroupIndex(len(state.layout.grouping.by))
        self._latest_groups = np.zeros(1, np.int32)  # for each `by` group, within the current run

    def add_chunk(self, batch: Batch, region: Region) -> None:
        chunk, run_starts = self._load_chunk(batch, region), self._key_runs.starts
        first_row = batch.get_first_index(region)
        end_row = first_row + chunk.size
        after_first, end_run = run_starts.searchsorted([first_row + 1, end_row]).tolist()
        runs = slice(after_first - 1, end_run)
        starts = np.subtract(run_starts[runs], first_row, dtype=np.int32, casting="unsafe")
        starts[0] = 0
        groups = self._split_runs(chunk, starts)
        sums = self._sum_groups(chunk, groups)
        group_sums = GroupSums(sums, runs, groups.runs, self._by_groups, groups.by_codes)

        is_repeated = self._key_runs.is_repeated
        is_shared = np.zeros(starts.size, bool) if is_repeated is None else is_repeated[runs].copy()
        is_shared[0] |= run_starts[runs.start] < first_row
        is_shared[-1] |= run_starts[end_run] > end_row
        if is_shared.any():
            shared = np.flatnonzero(is_shared if groups.runs is None else is_shared[groups.runs])
            self._move_to_state(group_sums, shared)
        self._output.add_groups(first_row, group_sums)

    def _split_runs(self, chunk: LoadedChunk, starts: Codes) -> _ChunkGroups:
        if not self._by_groups.indexes:
            return _ChunkGroups(starts.size, starts)
        codes = chunk.encode_groups(self._by_groups)
        self._latest_groups = ensure_capacity(self._latest_groups, len(self._by_groups))
        pieces, piece_groups, runs, by_codes = get_scratch_buffer(
            "run pieces", (4, codes.size), np.int32
        )
        piece_count, count = factorize_within_runs(
            codes, starts, self._latest_groups, pieces, piece_groups, runs, by_codes
        )
        return _ChunkGroups(
            count,
            pieces[:piece_count],
            piece_groups[:piece_count] if count < piece_count else None,
            runs[:count],
            by_codes[:count],
        )

    def _sum_groups(self, chunk: LoadedChunk, groups: _ChunkGroups) -> Floats:
        """Return the sums as [slot, row], with a row for each group and model."""
        layout = self._state.layout
        width, model_count = layout.slots.width, layout.model_count
        if groups.piece_groups is None:
            sums = get_scratch_buffer("run sums", (width, groups.count * model_count), np.float64)

            def sum_pieces(model: int, errors: Floats | None, outputs: Outputs) -> bool:
                spec, operands = chunk.build_operands(model, errors)
                kernel = get_run_sums_kernel(spec)
                return bool(kernel(*operands, groups.starts, sums[:, model::model_count], outputs))

            self._run_kernels(chunk, sum_pieces)
            return sums

        codes = groups.piece_groups
        if codes.size < chunk.size:
            codes = get_scratch_buffer("run groups", (chunk.size,), np.int32)
            repeat_over_runs(groups.starts, groups.piece_groups, codes)
        sums = get_scratch_buffer("run sums", (2 * width, groups.count * model_count), np.float64)
        sums[ROW_COUNT] = sums[WEIGHT] = 0.0  # the first merge writes the other slots
        state = AggregationState(self._job.plan.build_state_layout(model_count))
        state.sums = sums.T

        def scatter_pieces(model: int, errors: Floats | None, outputs: Outputs) -> bool:
            partial_sums: dict[tuple[int, RowLayout], Floats] = {}
            is_finite = scatter_rows(chunk, model, codes, state, partial_sums, errors, outputs)
            if (
                is_finite or layout.allows_non_finite
            ):  # otherwise the caller reports the invalid value
                merge_partial_sums(state, partial_sums)
            return is_finite

        self._run_kernels(chunk, scatter_pieces)
        return sums[:width]

    def _move_to_state(self, group_sums: GroupSums, shared: Indices) -> None:
        """Merge the sums of some groups into the state, and leave those groups empty."""
        state, model_count = self._state, self._state.layout.model_count
        assert state.groups is not None
        labels = [
            *group_sums.get_by_labels(shared),
            Labels(group_sums.get_key_groups(self._key_runs, shared)),
        ]
        targets = get_state_rows(state.groups.encode(labels), model_count)
        state.ensure_group_capacity()
        rows = get_state_rows(shared.astype(np.int32), model_count)
        state.merge_rows(targets, group_sums.sums.T, rows)
        group_sums.sums[:, rows] = 0.0

    def _allocate_indices(self, chunk: LoadedChunk) -> IndexBuffer:
        if self._row_indices is None:
            return super()._allocate_indices(chunk)
        # In key order, any row of the chunk may be among the first of the input.
        return allocate_index_buffer(self._collectors.needs_indices_from(0), chunk.size)

    def _get_input_order(self, chunk: LoadedChunk) -> tuple[int, bool]:
        return super()._get_input_order(chunk) if self._row_indices is None else (0, False)

    def _get_input_indices(self, chunk: LoadedChunk, items: NDArray[np.int64]) -> NDArray[np.int64]:
        indices = super()._get_input_indices(chunk, items)
        return indices if self._row_indices is None else self._row_indices[indices]
