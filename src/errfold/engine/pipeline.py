"""From a source to its state or its scores. Every call but the fast path goes through here."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from errfold.cuda.placement import select_gpu
from errfold.engine.aggregator import Aggregator
from errfold.engine.axes import get_block_groups, get_kept_axes, get_kept_shape
from errfold.engine.collectors import Collectors
from errfold.engine.executor import BlockConsumer, Executor, ThreadExecutor
from errfold.engine.job import Job
from errfold.engine.percentile_passes import aggregate_with_percentiles
from errfold.engine.percentile_selection import select_buffered_errors
from errfold.engine.score_buffer import ScoreBuffer
from errfold.engine.source import Source
from errfold.engine.strategy import OutputBlock, Partitioning, plan_partitions
from errfold.errors import BadValueError
from errfold.grouping.groups import Grouping
from errfold.metrics.finalize import ErrorSelector
from errfold.metrics.scores import Scores
from errfold.metrics.uncertainty import add_comparison_columns
from errfold.output import reporting
from errfold.output.result import Undefined
from errfold.runtime.options import OPTIONS, Strategy
from errfold.runtime.regions import Region, RegionGrid, Shape, get_full_region, get_region_shape
from errfold.sources.validation import find_invalid_value
from errfold.state.aggregation import AggregationState
from errfold.state.collector import Collector
from errfold.state.undefined_indices import UndefinedIndices

if TYPE_CHECKING:
    from errfold.engine.run_outputs import RunOutput


Finalizer = Callable[[AggregationState, ErrorSelector | None], Scores]


class ScoredSource(NamedTuple):
    scores: Scores
    undefined_indices: dict[str, UndefinedIndices]
    collectors: Sequence[Collector] = ()  # the job's, filled
    state: AggregationState | None = None  # unless groups were finalized as they were completed


def aggregate_source(job: Job, source: Source) -> AggregationState:
    """Return the sums of every group."""
    job = job._replace(keeps_state=True)
    return _aggregate(job, source, plan_partitions(job, source))


def score_source(job: Job, source: Source, finalize: Finalizer) -> ScoredSource:
    """Return the scores of every group. `finalize` serves the whole state, or each output block."""
    partitioning = plan_partitions(job, source)
    if partitioning.key_runs is not None:
        return _score_key_runs(job, source, partitioning)
    if _get_kept_axes(job, source) and not job.keeps_state:
        return _score_axis_blocks(job, source, partitioning, finalize)
    aggregate = functools.partial(_aggregate, source=source, partitioning=partitioning)
    state, select_errors = aggregate_with_percentiles(job, source, aggregate)
    scores = finalize(state, select_errors)
    return ScoredSource(scores, state.undefined_indices, state.collectors, state)


def report_scores(
    job: Job, scored: ScoredSource, model_count: int
) -> tuple[Scores, dict[str, Undefined]]:
    """Add the columns of intervals and tests, and warn about whatever is undefined."""
    scores = add_comparison_columns(job.plan, job.comparison, scored.scores, model_count)
    undefined = reporting.collect_undefined(scores, scored.undefined_indices)
    reporting.warn_undefined_pairs(job.plan, undefined)
    reporting.warn_undefined_scores(scores)
    return scores, undefined


def _aggregate(job: Job, source: Source, partitioning: Partitioning) -> AggregationState:
    blocks: list[tuple[Region, AggregationState]] = []
    collectors = _execute(job, source, partitioning, lambda *block: blocks.append(block))
    kept_axes = _get_kept_axes(job, source)
    if not kept_axes:
        return collectors.attach_to(blocks[0][1])
    assert source.batch is not None
    shape, layout = source.batch.shape, blocks[0][1].layout
    state = AggregationState(layout, math.prod(get_kept_shape(job.plan, shape)))
    for region, block_state in blocks:
        state.merge(block_state, group_map=get_block_groups(region, shape, kept_axes))
    return collectors.attach_to(state)


def _score_axis_blocks(
    job: Job, source: Source, partitioning: Partitioning, finalize: Finalizer
) -> ScoredSource:
    """Finalize each block while its sums are in cache, so that only the scores take memory."""
    assert source.batch is not None
    kept_axes, kept_shape = (
        _get_kept_axes(job, source),
        get_kept_shape(job.plan, source.batch.shape),
    )
    model_count = source.model_count
    buffer = ScoreBuffer(
        job.plan, (*kept_shape, model_count), source.batch.size // math.prod(kept_shape)
    )
    selection_threads = 1 if len(partitioning.blocks) >= job.threads else job.threads
    select_errors = functools.partial(select_buffered_errors, selection_threads)

    def finalize_block(region: Region, state: AggregationState) -> None:
        index = (*[region[axis] for axis in kept_axes], slice(0, model_count))
        buffer.write(index, get_region_shape(index), finalize(state, select_errors))

    job = job._replace(buffers_errors=True) if job.plan.exact else job
    collectors = _execute(job, source, partitioning, finalize_block)
    return ScoredSource(buffer.build_scores(), collectors.undefined, collectors.pair_collectors)


def _score_key_runs(job: Job, source: Source, partitioning: Partitioning) -> ScoredSource:
    assert partitioning.key_runs is not None
    from errfold.engine.run_outputs import GroupRows, SeriesAverages

    output_class = SeriesAverages if source.grouping.series else GroupRows
    output = output_class(job, partitioning.key_runs, source.model_count)
    shared: list[AggregationState] = []
    collectors = _execute(job, source, partitioning, lambda _, state: shared.append(state), output)
    return ScoredSource(
        output.finalize(shared[0]), collectors.undefined, collectors.pair_collectors
    )


def _execute(
    job: Job,
    source: Source,
    partitioning: Partitioning,
    consume: BlockConsumer,
    run_output: RunOutput | None = None,
) -> Collectors:
    """Make one pass over the values. If several are invalid, the error is that of the first."""
    collectors, batch, strategy = Collectors(job), source.batch, partitioning.strategy
    try:
        _create_executor(job, source, partitioning, collectors, run_output).run(consume)
    except BadValueError as error:
        if batch is None or strategy in (Strategy.DASK_BLOCKS, Strategy.CUDA):
            raise
        min_shape = batch.get_min_region_shape()
        is_in_order = batch.in_c_order and max(min_shape[:-1], default=1) == 1
        if is_in_order and strategy in (Strategy.ROW_RANGES, Strategy.KEY_RUNS):
            raise
        regions = RegionGrid.from_size(
            get_full_region(batch.shape), OPTIONS.chunk_rows, batch.order, min_shape
        )
        raise find_invalid_value(job.plan, batch, regions) or error from None
    return collectors


def _create_executor(
    job: Job,
    source: Source,
    partitioning: Partitioning,
    collectors: Collectors,
    run_output: RunOutput | None,
) -> Executor:
    if partitioning.strategy is Strategy.DASK_BLOCKS:
        from errfold.engine.dask_executor import DaskExecutor

        return DaskExecutor(job, source, collectors, aggregate_source)
    if partitioning.strategy is Strategy.CUDA:
        assert source.batch is not None
        gpu = select_gpu(job.plan, source.batch)
        from errfold.engine.cuda_executor import (
            CudaExecutor,  # only now is the extra known to exist
        )

        return CudaExecutor(job, source.batch, collectors, gpu)
    grouping, kept_axes = source.grouping, _get_kept_axes(job, source)
    if run_output is not None:
        by_count = len(grouping.by) if grouping.series else 0
        grouping = Grouping(by=tuple(range(by_count)), series=(by_count,))
    layout = job.plan.build_state_layout(source.model_count, grouping)

    def create_aggregator(block: OutputBlock) -> Aggregator:
        state = AggregationState(layout, block.group_count)
        if run_output is None or partitioning.key_runs is None:
            return Aggregator(job, collectors, state, block.region, kept_axes)
        from errfold.engine.run_aggregator import RunAggregator

        return RunAggregator(
            job, collectors, state, partitioning.key_runs, partitioning.row_indices, run_output
        )

    return ThreadExecutor(job, partitioning.blocks, create_aggregator)


def _get_kept_axes(job: Job, source: Source) -> Shape:
    return () if source.batch is None else get_kept_axes(job.plan, len(source.batch.shape))
