"""From a table to the scores of each group and model."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from errfold.engine.chunking import split_regions
from errfold.engine.job import Job
from errfold.engine.pipeline import ScoredSource, score_source
from errfold.errors import InputError
from errfold.metrics.averaging import Masks
from errfold.metrics.finalize import ErrorSelector
from errfold.metrics.scores import Scores, combine_scores
from errfold.sources.arrow_kernels import MISSING
from errfold.sources.loaded_chunk import LoadedChunk
from errfold.state.aggregation import AggregationState
from errfold.state.worst_pairs import WorstCollector, join_model_passes
from errfold.tables.roles import Roles
from errfold.tables.table import Chunk, ColumnRequest, Table, TablePartition
from errfold.tables.table_source import open_table_source

# Also receives the series that the models of other passes exclude, and adds those of this pass.
Finalizer = Callable[[AggregationState, ErrorSelector | None, Masks], Scores]
RowMask = NDArray[np.bool_]


def score_models(job: Job, table: Table, roles: Roles, finalize: Finalizer) -> ScoredSource:
    """Score all the models in one pass, or a few in each if the table is too wide for that."""
    excluded: Masks = {}

    def finalize_state(state: AggregationState, select_errors: ErrorSelector | None) -> Scores:
        if not state.size:
            raise InputError("the input is empty: the table has no rows")
        return finalize(state, select_errors, excluded)

    def score_pass(job: Job, roles: Roles) -> ScoredSource:
        return score_source(job, open_table_source(job.plan, table, roles), finalize_state)

    passes = _split_models(job, table, roles)
    if len(passes) == 1:
        return score_pass(job, roles)
    job = job._replace(keeps_state=True)  # a series is averaged only once all models define it
    if job.plan.nan_policy == "omit":
        table = _MaskedTable(table, roles, *_find_incomplete_rows(job, table, passes))
    parts, excluded_counts = [], []
    for pass_roles in passes:
        parts.append(score_pass(job, pass_roles)._replace(state=None))
        excluded_counts.append(sum(map(np.count_nonzero, excluded.values())))
    # A series that a later pass found undefined must leave the averages of earlier passes too.
    for index in range(excluded_counts.index(excluded_counts[-1])):
        parts[index] = score_pass(job._replace(spilled=None), passes[index])._replace(state=None)

    def join_models(arrays: list[NDArray[np.float64]]) -> NDArray[np.float64]:
        pairs = zip(arrays, passes, strict=True)
        return np.hstack([array.reshape(-1, len(part.models)) for array, part in pairs]).ravel()

    indices = parts[0].undefined_indices
    for part in parts[1:]:
        indices = {
            kind: kept.merge(part.undefined_indices[kind], 0) for kind, kept in indices.items()
        }
    model_counts = [len(pass_roles.models) for pass_roles in passes]
    collectors = join_model_passes([part.collectors for part in parts], model_counts)
    scores = combine_scores([part.scores for part in parts], join_models)
    return ScoredSource(scores, indices, collectors)


def _split_models(job: Job, table: Table, roles: Roles) -> list[Roles]:
    # Tests and ranks compare the models, and a saved state holds them all.
    if job.comparison or job.plan.ranks or job.keeps_state or not table.max_columns:
        return [roles]
    if any(not isinstance(collector, WorstCollector) for collector in job.collectors):
        return [roles]  # only the worst pairs of several passes can be joined
    count = max(table.max_columns // max(len(model.columns) for model in roles.models), 1)
    starts = range(0, len(roles.models), count)
    return [roles._replace(models=roles.models[start : start + count]) for start in starts]


def _find_incomplete_rows(job: Job, table: Table, passes: list[Roles]) -> tuple[RowMask, RowMask]:
    """Return masks of the rows that lack any value, and of those that some model predicts."""
    assert table.rows is not None
    flags, is_predicted = np.zeros(table.rows, np.uint8), np.zeros(table.rows, bool)
    for roles in passes:
        names = [roles.truth, *dict.fromkeys(roles.predictions)]
        numbers = Roles.from_columns(names, [])
        for batch in numbers.iter_batches(*table.split_partitions(numbers.build_request(True))):
            for region in split_regions(batch):
                chunk = LoadedChunk(job.plan, batch, region, batch.order)
                first_row = batch.get_first_index(region)
                rows = slice(first_row, first_row + chunk.size)
                flags[rows] |= chunk.flag_invalid_rows(range(len(names)))
                for model in roles.models if roles.time is not None else ():
                    is_predicted[rows] |= (
                        chunk.flag_invalid_rows(map(names.index, model.columns)) != MISSING
                    )
    return flags == MISSING, is_predicted  # infinity is still to be rejected


class _MaskedTable(Table):
    """A table with its truth masked in the rows that lack a value.

    Where any model predicts such a row, the first has a placeholder: a history must end before it.
    """

    def __init__(
        self, table: Table, roles: Roles, is_incomplete: RowMask, is_predicted: RowMask
    ) -> None:
        self._table, self.rows = table, table.rows
        placeholders = dict.fromkeys(roles.models[0].columns, (is_incomplete & is_predicted, 0))
        self._replacements = placeholders | {roles.truth: (is_incomplete, np.ma.masked)}

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        partitions = self._table.split_partitions(request)
        return [
            partition._replace(iter_chunks=functools.partial(self._iter_chunks, partition))
            for partition in partitions
        ]

    def _iter_chunks(self, partition: TablePartition) -> Iterator[Chunk]:
        row = partition.first_row
        for original in partition.iter_chunks():
            chunk = dict(original)
            for name in self._replacements.keys() & chunk.keys():
                column = Roles(name, []).build_batch(original).truth
                mask, replacement = self._replacements[name]
                values = np.ma.array(column.read((slice(0, column.shape[0]),)), copy=True)
                values[mask[row : row + len(values)]] = replacement
                chunk[name] = values
            yield chunk
            row += len(values)
