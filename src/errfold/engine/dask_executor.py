"""Aggregating Dask collections: each block where it lives, and then an ordered tree of merges."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from errfold.engine.axes import get_kept_axes
from errfold.engine.collectors import Collectors
from errfold.engine.dask_blocks import open_block, remove_data, split_blocks
from errfold.engine.executor import BlockConsumer
from errfold.engine.job import Job
from errfold.engine.source import ArraySource, Source
from errfold.errors import BadValueError, InputError
from errfold.runtime.libraries import import_optional
from errfold.runtime.regions import Region
from errfold.sources.batch import Batch
from errfold.state.aggregation import AggregationState

if TYPE_CHECKING:
    from dask.delayed import Delayed

Aggregate = Callable[[Source], AggregationState]

_FAN_IN = 8


class DaskExecutor:
    """Each task runs the pipeline on its own block, through `aggregate_source`."""

    def __init__(
        self,
        job: Job,
        source: Source,
        collectors: Collectors,
        aggregate_source: Callable[[Job, Source], AggregationState],
    ) -> None:
        self._job, self._source, self._collectors = job, source, collectors
        # Dask already runs a task on each core.
        self._aggregate = functools.partial(aggregate_source, job._replace(threads=1, advance=None))
        self._dask = import_optional("dask", "dask")

    def run(self, consume: BlockConsumer) -> None:
        batch = self._source.batch
        for region, state in (
            self._compute_frame() if batch is None else self._compute_arrays(batch.unstack())
        ):
            self._collectors.add_state(state)
            if self._job.advance:
                self._job.advance(state.size)
            consume(region, state)

    def _compute_frame(self) -> list[tuple[Region, AggregationState]]:
        task = self._dask.delayed(functools.partial(_aggregate_partition, self._aggregate))
        leaves = [
            task(index, opener) for index, opener in enumerate(self._source.list_dask_sources())
        ]
        return [((), self._merge_tree(leaves, shifts_indices=True).compute())]

    def _compute_arrays(self, batch: Batch) -> list[tuple[Region, AggregationState]]:
        kept_axes, blocks = get_kept_axes(self._job.plan, len(batch.shape)), split_blocks(batch)
        task = functools.partial(_aggregate_block, self._aggregate, remove_data(batch))
        regions: dict[tuple[int, ...], Region] = {}  # by the origin of their output block
        leaves: dict[tuple[int, ...], list[Delayed]] = {}
        for region, parts in blocks:
            origin = tuple(region[axis].start for axis in kept_axes)
            regions.setdefault(origin, region)
            leaves.setdefault(origin, []).append(self._dask.delayed(task)(region, *parts))
        try:
            states = self._dask.compute(*map(self._merge_tree, leaves.values()))
        except BadValueError as error:
            # Blocks fail in any order, so those that could hold an earlier position run again.
            retries = [
                self._dask.delayed(_catch_bad_value)(task, region, *parts)
                for region, parts in blocks
                if batch.get_first_index(region) <= error.position
            ]
            errors = [error, *filter(None, self._dask.compute(*retries))]
            raise min(errors, key=lambda candidate: candidate.position) from None
        return list(zip(regions.values(), states, strict=True))

    def _merge_tree(self, states: "list[Delayed]", shifts_indices: bool = False) -> "Delayed":
        """Merge in order. With `shifts_indices`, each state counts its undefined indices from 0."""
        merge = self._dask.delayed(functools.partial(_merge_states, shifts_indices))
        while len(states) > 1:
            states = [
                merge(*states[start : start + _FAN_IN]) for start in range(0, len(states), _FAN_IN)
            ]
        return states[0]


def _aggregate_block(
    aggregate: Aggregate, template: Batch, region: Region, *blocks: object
) -> AggregationState:
    return aggregate(ArraySource(open_block(template, region, blocks)))


def _aggregate_partition(
    aggregate: Aggregate, index: int, open_source: Callable[[], Source]
) -> AggregationState:
    try:
        return aggregate(open_source())
    except BadValueError as error:
        raise InputError("in partition {index}, {error}", index=index, error=error) from None


def _merge_states(shifts_indices: bool, *states: AggregationState) -> AggregationState:
    merged = copy.deepcopy(states[0])  # Dask may run a task again on the same inputs
    for later in states[1:]:
        merged.merge(later, index_offset=merged.size if shifts_indices else 0)
    return merged


def _catch_bad_value(
    task: Callable[..., AggregationState], *arguments: object
) -> BadValueError | None:
    try:
        task(*arguments)
    except BadValueError as error:
        return error
    return None
