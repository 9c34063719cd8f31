"""The options of a call, and the job that one pass over its input is to do."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from errfold.grouping.groups import Grouping
from errfold.metrics.plan import Plan
from errfold.metrics.uncertainty import Comparison, build_comparison
from errfold.runtime.progress import Advance, open_progress_bar
from errfold.state.collector import Collector
from errfold.state.worst_pairs import create_collectors

if TYPE_CHECKING:
    from errfold.state.spilled_indices import SpilledIndices


class Job(NamedTuple):
    plan: Plan
    threads: int = 1
    advance: Advance | None = None  # called with the number of pairs in each finished chunk
    comparison: Comparison | None = None
    keeps_state: bool = False  # the caller needs every group's sums, so none is finalized early
    spilled: SpilledIndices | None = None  # receives every undefined index, not only the first
    collectors: tuple[Collector, ...] = ()  # empty ones, of which each pass fills copies
    buffers_errors: bool = False

    @property
    def needs_errors(self) -> bool:
        if self.buffers_errors or self.plan.approximate:
            return True
        return any(collector.needs_errors for collector in self.collectors)


class CallOptions(NamedTuple):
    """The options that arrays and tables share."""

    threads: int
    progress: bool = False
    confidence: float | None = None
    baseline: Hashable = None
    horizon: int | None = None
    spilled: SpilledIndices | None = None  # for the command line, as is the next
    keeps_state: bool = False
    collectors: tuple[Collector, ...] = ()  # empty ones, which the call fills

    def build_comparison(
        self, plan: Plan, models: Sequence[Hashable] | None, grouping: Grouping
    ) -> Comparison | None:
        return build_comparison(
            plan, self.confidence, self.baseline, self.horizon, models, grouping
        )

    @contextlib.contextmanager
    def start_job(
        self, plan: Plan, comparison: Comparison | None, row_count: int | None
    ) -> Iterator[Job]:
        with open_progress_bar(self.progress, row_count) as advance:
            collectors = (*self.collectors, *create_collectors(plan.worst))
            yield Job(
                plan, self.threads, advance, comparison, self.keeps_state, self.spilled, collectors
            )

    def fill_collectors(self, filled_copies: Sequence[Collector]) -> None:
        """Merge the job's copies into the caller's collectors, which come first among them."""
        for index, collector in enumerate(self.collectors):
            collector.merge(filled_copies[index])
