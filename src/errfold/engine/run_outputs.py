"""Where the groups of key runs go once their sums are complete: a result row, or an average."""

import abc
import dataclasses
import functools

import numpy as np

from errfold.engine.aggregator import Floats
from errfold.engine.job import Job
from errfold.engine.key_pass import Indices, KeyRuns
from errfold.engine.score_buffer import ScoreBuffer
from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels
from errfold.metrics import averaging
from errfold.metrics.finalize import finalize_sums, gather_sums
from errfold.metrics.jackknife import estimate_series_variances
from errfold.metrics.scores import Scores, combine_scores, create_zero_counts, is_all_zero
from errfold.runtime.threads import parallel_map
from errfold.state.aggregation import AggregationState


@dataclasses.dataclass(frozen=True)
class GroupSums:
    """The sums of some groups, as [slot, row] with a row for each group and model."""

    sums: Floats
    keys: slice | Indices  # a range of runs, or the key group of each group
    runs: Codes | None  # within that range, the run of each group; None if each has its own
    by_groups: GroupIndex
    by_codes: Codes | None

    def get_key_groups(self, key_runs: KeyRuns, groups: Indices) -> Indices:
        if not isinstance(self.keys, slice):
            return self.keys[groups]
        runs = groups if self.runs is None else self.runs[groups].astype(np.int64)
        return key_runs.get_groups(runs + self.keys.start)

    def get_by_labels(self, groups: Indices) -> list[Labels]:
        return (
            [] if self.by_codes is None else self.by_groups.get_packed_labels(self.by_codes[groups])
        )


class RunOutput(abc.ABC):
    def __init__(self, job: Job, key_runs: KeyRuns, model_count: int) -> None:
        self._job, self._key_runs, self._model_count = job, key_runs, model_count

    @abc.abstractmethod
    def add_groups(self, first_row: int, group_sums: GroupSums) -> None:
        """Finalize some groups, on any thread. `first_row` orders the calls."""

    @abc.abstractmethod
    def _build_scores(self) -> Scores: ...

    def finalize(self, shared: AggregationState) -> Scores:
        """Add the groups that chunks shared, and return the scores of all."""
        assert shared.groups is not None
        if (groups := shared.get_used_groups()).size:
            *by_labels, keys = shared.groups.get_packed_labels(groups)
            by_groups = GroupIndex(len(by_labels))
            by_codes = by_groups.encode(by_labels) if by_labels else None
            group_sums = GroupSums(
                gather_sums(shared, groups), keys.values, None, by_groups, by_codes
            )
            self.add_groups(int(self._key_runs.starts[-1]), group_sums)
        return self._build_scores()


class GroupRows(RunOutput):
    """For `by` alone: each key is a row of the result."""

    def __init__(self, job: Job, key_runs: KeyRuns, model_count: int) -> None:
        super().__init__(job, key_runs, model_count)
        self._model_shape = (model_count,) if model_count > 1 else ()  # a vector is faster to index
        self._buffer = ScoreBuffer(job.plan, (len(key_runs.labels[0].values), *self._model_shape))

    def add_groups(self, first_row: int, group_sums: GroupSums) -> None:
        scores, _, _ = finalize_sums(self._job.plan, self._job.plan.metrics, group_sums.sums)
        keys, ranks = group_sums.keys, self._key_runs.groups
        if isinstance(keys, slice) and ranks is not None:
            keys = ranks[keys]
        index = (keys,) if isinstance(keys, slice) else keys
        self._buffer.write(index, (-1, *self._model_shape), scores)

    def _build_scores(self) -> Scores:
        return dataclasses.replace(self._buffer.build_scores(), groups=self._key_runs.labels)


@dataclasses.dataclass(frozen=True)
class _PartialAverage:
    scores: Scores  # for each `by` group
    by_labels: list[Labels]
    series: Scores | None  # the scores of each series, if the jackknife needs them


class SeriesAverages(RunOutput):
    """For `series`: each chunk's series are averaged at once, and then those averages."""

    def __init__(self, job: Job, key_runs: KeyRuns, model_count: int) -> None:
        super().__init__(job, key_runs, model_count)
        self._parts: dict[int, _PartialAverage] = {}
        self._keeps_series = job.comparison is not None and job.comparison.needs_clusters

    def add_groups(self, first_row: int, group_sums: GroupSums) -> None:
        plan, key_runs = self._job.plan, self._key_runs
        series, undefined, weights = finalize_sums(plan, plan.metrics, group_sums.sums)
        for name, counts in series.counts.items():
            if is_all_zero(counts):
                series.counts[name] = create_zero_counts(counts.size)

        def get_labels(groups: Indices) -> list[Labels]:
            return key_runs.take_labels(group_sums.get_key_groups(key_runs, groups))

        averaging.weight_series(series, undefined, weights, self._model_count, get_labels)
        codes, by_labels, by_count = group_sums.by_codes, [], 1
        if codes is not None:
            used = np.flatnonzero(np.bincount(codes)).astype(np.int32)
            renumbered = np.zeros(used[-1] + 1, np.int32)
            renumbered[used] = np.arange(used.size)
            codes, by_count = renumbered.take(codes), used.size
            by_labels = group_sums.by_groups.get_packed_labels(used)
        scores = averaging.average_scores(series, codes, by_count, self._model_count)
        kept = dataclasses.replace(series, counts={}) if self._keeps_series else None
        self._parts[first_row] = _PartialAverage(scores, by_labels, kept)

    def _build_scores(self) -> Scores:
        parts = [self._parts[first_row] for first_row in sorted(self._parts)]
        scores = combine_scores([part.scores for part in parts], np.concatenate)
        ranks, by_labels = None, []
        if column_count := len(parts[0].by_labels):
            by_groups = GroupIndex(column_count)
            codes = np.concatenate([by_groups.encode(part.by_labels) for part in parts])
            ordered, _ = by_groups.sort(np.unique(codes), range(column_count))
            ranks = np.zeros(len(by_groups), np.int32)
            ranks[ordered] = np.arange(ordered.size)
            ranks, by_labels = ranks[codes], by_groups.get_packed_labels(ordered)
        by_count = len(by_labels[0].values) if by_labels else 1
        scores = averaging.average_scores(scores, ranks, by_count, self._model_count)
        scores = averaging.finalize_averages(
            dataclasses.replace(scores, groups=by_labels), "series"
        )
        if self._keeps_series:
            self._add_variances([part.series for part in parts if part.series], scores)
        return scores

    def _add_variances(self, parts: list[Scores], averages: Scores) -> None:
        """Join one metric's scores at a time, so that those of all are never held twice."""
        plan, comparison = self._job.plan, self._job.comparison
        assert comparison is not None
        without_values = functools.partial(dataclasses.replace, values={})
        weights = combine_scores([*map(without_values, parts)], np.concatenate).weights

        def estimate_metric(index: int, _: object) -> None:
            name = plan.names[index]
            values = np.concatenate([part.values[name] for part in parts])
            series = Scores({name: values}, {}, weights=weights)
            averages.variances.update(
                estimate_series_variances(
                    plan, comparison, series, None, averages, self._model_count
                )
            )

        parallel_map(estimate_metric, len(plan.names), self._job.threads)
