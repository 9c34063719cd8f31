"""Scoring a stream, one chunk at a time."""

import copy
import os
import secrets
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Self

from errfold.engine import checkpoint, merge_validation
from errfold.engine.axes import get_stream_shape, resolve_axis_names
from errfold.engine.collectors import create_undefined_indices
from errfold.engine.fast_path import get_fast_path
from errfold.engine.job import Job
from errfold.engine.merge_validation import ModelNames
from errfold.engine.pipeline import aggregate_source
from errfold.engine.snapshots import get_levels, get_row_shape, validate_resumable
from errfold.engine.source import ArraySource
from errfold.engine.variables import aggregate_datasets
from errfold.engine.worst_results import finalize_worst
from errfold.errors import BadValueError, InputError
from errfold.metrics.finalize import finalize
from errfold.metrics.plan import DEFAULT_MAX_INDICES, Axis, Metrics, NanPolicy, Plan, build_plan
from errfold.metrics.scale import Scale, get_group_scales, validate_scale
from errfold.metrics.scale_merging import merge_scales
from errfold.metrics.scores import Scores
from errfold.metrics.uncertainty import add_comparison_columns, build_comparison
from errfold.output import reporting
from errfold.output.coordinates import Coordinates, merge_coordinates
from errfold.output.result import Result, Undefined
from errfold.runtime.atomic_files import replace_atomically
from errfold.runtime.progress import open_progress_bar
from errfold.runtime.threads import resolve_thread_count
from errfold.sources.batch import open_arrays
from errfold.sources.datasets import Arguments
from errfold.sources.distributions import has_quantiles
from errfold.sources.named_arrays import is_dataset
from errfold.state.aggregation import AggregationState
from errfold.state.versions import StateVersion, UndoLog, create_versions, roll_back
from errfold.state.worst_pairs import create_collectors, find_worst_collector


class Accumulator:
    """Scores a stream of chunks as one input, in memory that does not grow with its length.

    It can be pickled, saved and merged. Chunks from several threads count in order of completion.

    Args:
        metrics: Names, or `Metric` objects. The default is bias, mae, rmse and smape. Exact
            percentiles raise an error: use the approximate ones, such as `medae_approx`.
        axis: The axes to reduce. Chunks concatenate along axis 0, so integer axes must include 0.
        scale, nan_policy, max_indices, worst, threads, progress: As in `evaluate`.

    >>> import errfold as ef
    >>> accumulator = ef.Accumulator(["rmse"])
    >>> accumulator.update([1], [0]).update([7], [0]).result()["rmse"]
    5.0
    """

    _plan: Plan
    _scale: Scale | None
    _state: AggregationState | StateVersion | None  # a version, from `+` until the next use
    _row_shape: tuple[int, ...]  # of a chunk, after axis 0
    _models: ModelNames
    _warned_counts: dict[str, int]  # the number of undefined pairs at the last `result`
    _coordinates: Coordinates | None  # if the chunks are xarray objects
    _untyped_columns: tuple[Hashable, ...]  # CSV label columns of a run that the command saved
    _levels: checkpoint.ModelLevels  # in the order of `_models`
    _runs: list[checkpoint.Run]  # the runs that were loaded from checkpoints
    _identities: set[str]  # the union of `_runs`
    _has_updates: bool
    _update_identity: str | None  # of the pairs from `update`; every `save` writes the same one
    _lock: threading.RLock

    def __init__(
        self,
        metrics: Metrics = None,
        *,
        axis: Axis = None,
        scale: Scale | None = None,
        nan_policy: NanPolicy = "raise",
        max_indices: int | None = DEFAULT_MAX_INDICES,
        worst: int | None = None,
        threads: int | None = None,
        progress: bool = False,
    ) -> None:
        plan = build_plan(metrics, axis, nan_policy, max_indices, worst=worst)
        validate_resumable(plan)
        validate_scale(plan, scale)
        if threads is not None:
            resolve_thread_count(threads)
        snapshot = checkpoint.Snapshot(
            plan=plan, scale=scale, state=None, row_shape=(), models=None, warned_counts={}
        )
        self.__setstate__((snapshot, threads, progress))

    def update(
        self,
        y_true: object,
        y_pred: object,
        *,
        sample_weight: object = None,
        lag_points: object = None,
        climatology: object = None,
        by: object = None,
        series: object = None,
    ) -> Self:
        """Add a chunk, and return this accumulator. A failed or interrupted call adds nothing.

        Args:
            y_true, y_pred, sample_weight, lag_points, climatology, by, series: As in `evaluate`.

        >>> import errfold as ef
        >>> ef.Accumulator("mae").update([1, 2], [1, 4]).update([3], [4])
        <Accumulator of mae: 3 pairs>
        """
        if by is series is climatology is self._coordinates is None and not self._progress:
            with self._lock:
                state = self._state
                if type(state) is not AggregationState:
                    state = self._resolve_state() or _create_empty_state(self._plan)
                if self._models is None and self._fast_path.add_chunk(
                    state, y_true, y_pred, sample_weight, lag_points
                ):
                    self._state = state
                    self._has_updates = True
                    return self
        arguments = {"y_true": y_true, "y_pred": y_pred, "by": by, "series": series}
        arguments.update(
            sample_weight=sample_weight, lag_points=lag_points, climatology=climatology
        )
        if is_dataset(y_true):
            snapshot = aggregate_datasets(self._plan, arguments, self._aggregate_chunk)
        else:
            snapshot = self._aggregate_chunk(self._plan, arguments)
        if snapshot is not None:
            self._commit_state(snapshot, [])
        return self

    def merge(self, later: "Accumulator") -> Self:
        """Append another accumulator's pairs in place. `+` and `sum` return a new one instead.

        A failed or interrupted call changes nothing.

        Args:
            later: An accumulator with the same metrics and options, which is not changed. Its scale
                may cover other series, but must agree on those that the two share. If both were
                loaded from checkpoints, no run's file may be in both.

        >>> import errfold as ef
        >>> first = ef.Accumulator("mae").update([1, 2], [1, 4])
        >>> first.merge(ef.Accumulator("mae").update([3], [4])).result()["mae"]
        1.0
        """
        if not isinstance(later, Accumulator):
            raise TypeError(f"only an Accumulator can be merged, not a {type(later).__name__}")
        self._merge(later._take_snapshot(), [])
        return self

    def __add__(self, later: "Accumulator") -> Self:
        """Return a new accumulator with the pairs of both, and change neither."""
        if not isinstance(later, Accumulator):
            return NotImplemented
        later_snapshot = later._take_snapshot()
        with self._lock:
            # An unused result of `+` is likely a temporary of `sum`, so it is merged into in place.
            first = self if isinstance(self._state, StateVersion) else copy.copy(self)
            snapshot = first._take_snapshot(copies_state=False)
            total = self._from_snapshot(snapshot, self._threads, self._progress)
            undo_log: UndoLog = []
            if snapshot.state is None:
                total._merge(later_snapshot, undo_log)
                return total
            first._state, merged_version = create_versions(snapshot.state, undo_log)
            total._merge(later_snapshot, undo_log)
            if total._state is snapshot.state:
                total._state = merged_version
        return total

    def __radd__(self, start: object) -> Self:
        """Let `sum` add accumulators: it starts from 0."""
        return copy.copy(self) if isinstance(start, int) and start == 0 else NotImplemented

    def result(self, *, confidence: float | None = None, baseline: object = None) -> Result:
        """Return the `Result` so far, and warn of new undefined pairs. More chunks may follow.

        Args:
            confidence, baseline: As in `evaluate`. Without `series`, they give only skill.

        >>> import errfold as ef
        >>> dict(ef.Accumulator("mae").update([1, 2], [1, 4]).result())
        {'mae': 1.0}
        """
        with self._lock:
            state = self._resolve_state()
            if state is None:
                raise InputError("the accumulator is empty: call update before result")
            plan = self._plan
            scores = None
            is_plain = self._models is self._coordinates is confidence is baseline is None
            result: Result | None = self._fast_path.finalize_state(state) if is_plain else None
            if result is None:
                grouping = state.layout.grouping
                scores = finalize_saved_state(
                    plan, self._scale, state, self._models, confidence, baseline
                )
                result = reporting.build_result(
                    scores,
                    reporting.collect_undefined(scores, state.undefined_indices),
                    get_stream_shape(plan, self._row_shape, self._coordinates),
                    self._models,
                    grouping.get_names(grouping.by),
                    self._coordinates,
                    finalize_worst(state.collectors, self._models),
                )
            new_undefined: dict[str, Undefined] = {}
            counts = {}
            for kind, undefined in result.undefined.items():
                counts[kind] = undefined.count
                if undefined.count > self._warned_counts.get(kind, 0):
                    new_undefined[kind] = undefined
            self._warned_counts = counts
        reporting.warn_undefined_pairs(self._plan, new_undefined)
        if scores is not None:
            reporting.warn_undefined_scores(scores)
        return result

    def reset(self) -> None:
        """Discard every pair, and keep the options.

        >>> import errfold as ef
        >>> accumulator = ef.Accumulator("mae").update([1, 2], [1, 4])
        >>> accumulator.reset()
        >>> accumulator
        <Accumulator of mae: 0 pairs>
        """
        with self._lock:
            self._plan = self._plan.with_quantiles(False)
            self._state = None
            self._row_shape = ()
            self._models = None
            self._warned_counts = {}
            self._coordinates = None
            self._levels = ()
            self._runs = []
            self._identities = set()
            self._has_updates = False
            self._update_identity = None
            self._fast_path = get_fast_path(self._plan, self._threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, from which `load` resumes. A crash leaves the previous file intact.

        Args:
            path: The file to write or replace. No extension is added.

        >>> import os, tempfile
        >>> import errfold as ef
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ef.Accumulator("mae").update([1], [0]).save(f"{directory}/run.checkpoint")
        ...     os.listdir(directory)
        ['run.checkpoint']
        """
        with self._lock:
            snapshot = self._take_snapshot()
            if self._has_updates:
                self._update_identity = self._update_identity or secrets.token_hex(16)
                run = frozenset([self._update_identity])
                snapshot = snapshot._replace(runs=(*snapshot.runs, run))
        with replace_atomically(path) as file:
            checkpoint.write(file, snapshot)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        metrics: Metrics = (),
        threads: int | None = None,
        progress: bool = False,
    ) -> Self:
        """Return the accumulator that a checkpoint holds.

        Args:
            path: A file that `save` wrote.
            metrics: Each custom `Metric` that it uses, since a checkpoint holds no code.
            threads, progress: As in `evaluate`. A checkpoint does not hold them.

        >>> import tempfile
        >>> import errfold as ef
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ef.Accumulator("mae").update([1], [0]).save(f"{directory}/run.checkpoint")
        ...     ef.Accumulator.load(f"{directory}/run.checkpoint").update([7], [0]).result()["mae"]
        4.0
        """
        return cls._from_snapshot(checkpoint.read(path, metrics), threads, progress)

    @classmethod
    def _from_snapshot(
        cls, snapshot: checkpoint.Snapshot, threads: int | None = None, progress: bool = False
    ) -> Self:
        accumulator = cls.__new__(cls)
        accumulator.__setstate__((snapshot, threads, progress))
        return accumulator

    def __repr__(self) -> str:
        return f"<Accumulator of {', '.join(self._plan.names)}: {get_pair_count(self):,} pairs>"

    def __getstate__(self) -> tuple[checkpoint.Snapshot, int | None, bool]:
        return self._take_snapshot(), self._threads, self._progress

    def __setstate__(self, state: tuple[checkpoint.Snapshot, int | None, bool]) -> None:
        snapshot, self._threads, self._progress = state
        self._plan = snapshot.plan
        self._scale = snapshot.scale
        self._state = snapshot.state
        self._row_shape = snapshot.row_shape
        self._models = snapshot.models
        self._warned_counts = snapshot.warned_counts
        self._coordinates = snapshot.coordinates
        self._untyped_columns = snapshot.untyped_columns
        self._levels = snapshot.levels
        self._runs = list(snapshot.runs)
        self._identities = set[str]().union(*snapshot.runs)
        self._has_updates = snapshot.has_updates
        self._update_identity = None
        self._lock = threading.RLock()
        self._fast_path = get_fast_path(self._plan, self._threads)

    def _resolve_state(self) -> AggregationState | None:
        with self._lock:
            if isinstance(self._state, StateVersion):
                self._state = self._state.resolve()
            return self._state

    def _take_snapshot(self, copies_state: bool = True) -> checkpoint.Snapshot:
        with self._lock:
            state = self._resolve_state()
            return checkpoint.Snapshot(
                plan=self._plan,
                scale=self._scale,
                state=copy.deepcopy(state) if copies_state else state,
                row_shape=self._row_shape,
                models=self._models,
                warned_counts=self._warned_counts,
                coordinates=self._coordinates,
                untyped_columns=self._untyped_columns,
                levels=self._levels,
                runs=tuple(self._runs),
                has_updates=self._has_updates,
            )

    def _merge(self, later: checkpoint.Snapshot, undo_log: UndoLog) -> None:
        merge_validation.validate_same_options(self._plan, later.plan)
        with self._lock:
            scale = merge_scales(self._scale, later.scale)
            self._commit_state(later, undo_log)
            self._scale = scale
            self._untyped_columns = tuple(
                dict.fromkeys(self._untyped_columns + later.untyped_columns)
            )
            self._runs += later.runs
            self._identities.update(*later.runs)

    def _aggregate_chunk(self, plan: Plan, arguments: Arguments) -> checkpoint.Snapshot | None:
        earlier_state = self._resolve_state()
        if earlier_state is not None:
            grouping = earlier_state.layout.grouping
            for role, columns in (("by", grouping.by), ("series", grouping.series)):
                arguments[role] = _reorder_labels(arguments[role], grouping.get_names(columns))
        plan = plan.with_quantiles(plan.has_quantiles or has_quantiles(arguments["y_pred"]))
        dimensions = (
            list(self._coordinates.sizes) if self._coordinates and plan.has_axis_names else []
        )
        batch = open_arrays(plan, order=dimensions, **arguments)
        if not batch.size:
            return None
        validate_scale(plan, self._scale, batch.grouping)
        row_shape = get_row_shape(plan, batch.shape)
        plan, coordinates = resolve_axis_names(plan, batch)
        batch.preceding_count = get_pair_count(self)
        with open_progress_bar(self._progress, batch.size) as advance:
            threads = resolve_thread_count(self._threads)
            job = Job(plan, threads, advance, collectors=create_collectors(plan.worst))
            try:
                state = aggregate_source(job, ArraySource(batch))
            except BadValueError as error:  # its message already counts the earlier chunks
                raise BadValueError(error, batch.preceding_count + error.position) from None
        if self._scale is not None and plan.scaled:  # raises if a series has no scale
            get_group_scales(self._scale, state.groups, batch.grouping, state.get_used_groups())
        return checkpoint.Snapshot(
            plan=plan,
            scale=None,
            state=state,
            row_shape=row_shape,
            models=batch.models,
            warned_counts={},
            coordinates=coordinates,
            levels=get_levels(batch.forecasts),
            has_updates=True,
        )

    def _commit_state(self, later: checkpoint.Snapshot, undo_log: UndoLog) -> None:
        """Merge `later.state` atomically. Nothing else may refer to that state."""
        later_state = later.state
        if later_state is None:
            return
        with self._lock:
            state = self._resolve_state()
            if state is None:
                self._set_first_state(later)
                return
            merge_validation.validate_same_prediction_kind(self._plan, later.plan)
            merge_validation.validate_same_models(self._models, later.models)
            cutoff = state.layout.grouping.cutoff
            if not later.plan.scaled and later_state.layout.grouping.cutoff != cutoff:
                later_state = later_state.without_cutoffs()
                if cutoff:
                    state = state.without_cutoffs()
                    undo_log = []  # `state` is now a copy, which the caller need not roll back
            merge_validation.validate_same_layout(state, later_state)
            merge_validation.validate_same_row_shape(self._row_shape, later.row_shape)
            coordinates = merge_coordinates(self._coordinates, later.coordinates)
            if state.groups is None and state.row_count != later_state.row_count:
                raise InputError("only some chunks have {sample_weight} with a kept dimension")
            levels = merge_validation.merge_levels(self._models, self._levels, later)
            merge_validation.validate_disjoint_runs(self._identities, later.runs)

            model_indices = {name: index for index, name in enumerate(self._models or ())}
            model_order = [model_indices[name] for name in later.models or ()]
            _merge_atomically(state, later_state, model_order, undo_log)
            self._state = state
            self._coordinates = coordinates
            self._levels = levels
            self._has_updates |= later.has_updates

    def _set_first_state(self, snapshot: checkpoint.Snapshot) -> None:
        if snapshot.plan.has_quantiles != self._plan.has_quantiles:
            self._plan = self._plan.with_quantiles(snapshot.plan.has_quantiles)
            self._fast_path = get_fast_path(self._plan, self._threads)
        self._state = snapshot.state
        self._row_shape = snapshot.row_shape
        self._models = snapshot.models
        self._coordinates = snapshot.coordinates
        self._levels = snapshot.levels
        self._has_updates = snapshot.has_updates


def get_pair_count(accumulator: Accumulator) -> int:
    state = accumulator._resolve_state()
    return 0 if state is None else state.size


def finalize_saved_state(
    plan: Plan,
    scale: Scale | None,
    state: AggregationState,
    models: ModelNames,
    confidence: float | None,
    baseline: object,
) -> Scores:
    """Finalize a state whose input rows cannot be read again."""
    grouping = state.layout.grouping
    comparison = build_comparison(
        plan, confidence, baseline, None, models, grouping, has_rows=False
    )
    scores = finalize(plan, state, scale, comparison=comparison)
    return add_comparison_columns(plan, comparison, scores, state.layout.model_count)


class SnapshotMerger:
    """Merges the snapshots of checkpoints, which it consumes."""

    def __init__(self, first: checkpoint.Snapshot) -> None:
        self._total = Accumulator._from_snapshot(first)

    def add_snapshot(self, snapshot: checkpoint.Snapshot) -> None:
        self._total._merge(snapshot, [])

    def get_total(self) -> checkpoint.Snapshot:
        return self._total._take_snapshot(copies_state=False)


def _create_empty_state(plan: Plan) -> AggregationState:
    state = AggregationState(plan.build_state_layout())
    state.undefined_indices = create_undefined_indices(plan)
    return state


def _merge_atomically(
    state: AggregationState, later: AggregationState, model_order: list[int], undo_log: UndoLog
) -> None:
    """Merge `later` into `state`, and roll back after an error or an interrupt."""
    if model_order and (worst := find_worst_collector(later.collectors)):
        later.collectors = [worst.map_models(model_order)]
    size = state.size
    undefined_indices = state.undefined_indices
    undo_log.append(lambda: vars(state).update(size=size, undefined_indices=undefined_indices))
    try:
        state.merge(later, models=model_order, index_offset=size, undo_log=undo_log)
    except BaseException:
        roll_back(undo_log)
        raise


def _reorder_labels(labels: object, names: Sequence[Hashable]) -> object:
    """Order a mapping of label columns as `names`, if those include all its keys."""
    if isinstance(labels, Mapping) and set(labels) <= set(names):
        return {name: labels[name] for name in names if name in labels}
    return labels
