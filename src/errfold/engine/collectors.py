"""What a pass collects besides the sums. Order does not matter to it, so all threads share it."""

import copy
import math
import threading

import numpy as np
from numpy.typing import NDArray

from errfold.engine.job import Job
from errfold.metrics.plan import Plan
from errfold.state.aggregation import AggregationState
from errfold.state.collector import AggregatedChunk
from errfold.state.undefined_indices import UndefinedIndices


def create_undefined_indices(plan: Plan) -> dict[str, UndefinedIndices]:
    return dict.fromkeys(plan.layout.undefined, UndefinedIndices.with_limit(plan.index_limit))


class Collectors:
    """The first undefined indices of each kind, and a copy of each of the job's collectors."""

    def __init__(self, job: Job) -> None:
        self.undefined = create_undefined_indices(job.plan)
        self.pair_collectors = [copy.deepcopy(collector) for collector in job.collectors]
        self.max_index_count = math.inf if job.spilled else job.plan.index_limit
        self._lock, self._spilled = threading.Lock(), job.spilled

    def needs_indices_from(self, index: int) -> list[bool]:
        """Say for each kind whether undefined indices at or after `index` may still be kept."""
        return [bool(self._spilled) or index < kept.bound for kept in self.undefined.values()]

    def add_indices(self, kind: str, indices: NDArray[np.int64]) -> None:
        if self._spilled:
            self._spilled.add(kind, indices)
        indices = indices[indices < self.undefined[kind].bound]
        with self._lock:
            self.undefined[kind] = self.undefined[kind].with_indices(indices)

    def add_chunk(self, chunk: AggregatedChunk) -> None:
        for collector in self.pair_collectors:
            if (part := collector.collect(chunk)) is not None:
                with self._lock:
                    collector.merge(part)

    def add_state(self, state: AggregationState) -> None:
        """Add what another process has collected and attached to `state`."""
        for kind, indices in state.undefined_indices.items():
            self.add_indices(kind, indices.to_array())
        for collector, other in zip(self.pair_collectors, state.collectors, strict=True):
            collector.merge(other)

    def attach_to(self, state: AggregationState) -> AggregationState:
        state.undefined_indices, state.collectors = self.undefined, self.pair_collectors
        return state
