"""`evaluate`, and the functions for one metric."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, Unpack

from errfold.engine.fast_path import get_fast_path
from errfold.errors import create_unknown_name_error
from errfold.messages import Parameter
from errfold.metrics.definition import Definition
from errfold.metrics.docstrings import add_docstring, build_docstring
from errfold.metrics.plan import DEFAULT_MAX_INDICES, Axis, Metrics, NanPolicy, build_plan
from errfold.metrics.registry import DEFINITIONS, get_metric
from errfold.output.result import Result
from errfold.runtime.threads import resolve_thread_count

if TYPE_CHECKING:
    from errfold.metrics.scale import Scale


def evaluate(
    y_true: object,
    y_pred: object,
    metrics: Metrics = None,
    *,
    sample_weight: object = None,
    lag_points: object = None,
    climatology: object = None,
    by: object = None,
    series: object = None,
    axis: Axis = None,
    scale: Scale | None = None,
    nan_policy: NanPolicy = "raise",
    max_indices: int | None = DEFAULT_MAX_INDICES,
    worst: int | None = None,
    threads: int | None = None,
    progress: bool = False,
    confidence: float | None = None,
    baseline: object = None,
    horizon: int | None = None,
) -> Result:
    """Score predictions with several metrics in one pass, and return a `Result`.

    A pair is one true value with its prediction. A position is a pair's flat index in the whole
    input, in C order, across chunks and merges. The input is never modified.

    Args:
        y_true: The true values.
        y_pred: The predictions: an array, a scalar, `Quantiles` or an `Ensemble`. A mapping from
            names to these scores several models along a new last axis. A pair that is omitted for
            one model is omitted for all.
        metrics: Names, or `Metric` objects. The default is bias, mae, rmse and smape.
        sample_weight: Finite, non-negative weights.
        lag_points: The number of point pairs in each lag of a variogram, for `wrmse_dense`.
        climatology: The values from which `acc` measures anomalies, shaped like weights. With
            xarray, its dimensions dayofyear, month and hour are matched to the valid time.
        by: Labels to group by, `Bins`, or a mapping of several. With xarray, also a coordinate's
            name, a part of a time such as "time.month", or a list of names.
        series: Labels of series, given as for `by`. Each series is scored separately, and the
            scores are averaged within each group.
        axis: The axes to reduce, as in NumPy, or with xarray their names. The default is all. It
            cannot be combined with `by` or `series`.
        scale: The result of `naive_scale`, for `mase`, `rmsse`, `spl` and `msis`.
        nan_policy: "raise", "omit", "omit_true" or "propagate", as described below.
        max_indices: How many positions of undefined pairs to keep, or None for all.
        worst: How many pairs with the largest weighted squared errors to keep for each model.
        threads: The maximum number of threads. The default is as many as the CPU affinity, the
            container's quota and `NUMBA_NUM_THREADS` allow.
        progress: Whether to show a progress bar on stderr.
        confidence: A level such as 0.95, for a confidence interval around each score.
        baseline: The name of one model. The others get a skill score and a paired test against it.
        horizon: The forecast horizon in steps. Intervals and tests then treat errors that lie this
            many rows apart as independent.

    Input:
        Values may be scalars, lists, NumPy arrays of any real dtype and layout, masked arrays,
        memory maps, paths of .npy, .npz, HDF5, NetCDF and Zarr files, columns or frames of pandas,
        Polars and Arrow, or arrays of xarray, PyTorch, JAX, Zarr, h5py, netCDF4 and Dask. Shapes
        must match, except that `(n, 1)` pairs with `(n,)`. xarray objects broadcast by dimension
        name instead, and two Datasets are scored variable by variable.

        Weights and labels have as many dimensions as the data, and axes of length 1 broadcast.
        Pass one weight per row of a matrix as `w[:, None]`, since a vector would be ambiguous.

        Labels may be numbers, strings, bytes, dates, times, UUIDs, pandas periods or intervals, or
        categoricals, and keep their type in the result. They sort by value, or in the order of an
        ordered categorical. Null labels form one last group. Aware times compare as instants.

        These raise an error: empty input; values that are text, complex numbers, dates or
        quantities with units; an integer that float64 would round; a sum that overflows; pandas
        or xarray objects whose indexes or coordinates differ, even in order; and frames that hold
        a column of the same name at different indices.

    Missing values:
        NaN, None and null are missing. A masked truth or weight is dropped under every policy, and
        any other masked prediction is missing. Dropped pairs count in `Result.omitted`.

        | `nan_policy` | missing truth | missing prediction of a known truth | infinity |
        | --- | --- | --- | --- |
        | "raise" | error | error | error |
        | "omit" | dropped | dropped | error |
        | "omit_true" | dropped | error, so that a model cannot skip hard cases | error |
        | "propagate" | NaN | NaN | propagates as in NumPy |

    Warnings and errors:
        An argument of the wrong type raises `TypeError`, and other invalid input `ValueError`,
        usually as an `InputError`. A call emits at most one warning of each class. Warnings about
        undefined pairs or crossed quantiles have the `count` and `indices` of an `Undefined`. With
        several models, `count` is their total, and `indices` their union.

    >>> import errfold as ef
    >>> ef.evaluate([1, 2, 3, 4, 5], [1, 2, 2, 5, 6], ["bias", "mae"])
    count       5
    omitted     0
    bias     -0.2
    mae       0.6
    """
    plan = build_plan(metrics, axis, nan_policy, max_indices, False, worst)
    if threads is not None:
        resolve_thread_count(threads)
    if (
        by is series is scale is confidence is baseline is horizon is climatology is None
        and not progress
    ):
        result = get_fast_path(plan, threads).compute_result(
            y_true, y_pred, sample_weight, lag_points
        )
        if result is not None:
            return result
    # Imported on first use, since a program that stays on the fast path does not need them.
    from errfold.engine.array_call import score_arrays
    from errfold.engine.job import CallOptions
    from errfold.sources.named_arrays import is_dataset

    options = CallOptions(resolve_thread_count(threads), progress, confidence, baseline, horizon)
    if is_dataset(y_true):
        from errfold.engine.variables import score_datasets

        data = {"y_true": y_true, "y_pred": y_pred, "climatology": climatology, "scale": scale}
        data.update(sample_weight=sample_weight, lag_points=lag_points, by=by, series=series)
        return score_datasets(plan, options, **data)
    result, _ = score_arrays(
        plan, options, y_true, y_pred, sample_weight, lag_points, by, series, scale, climatology
    )
    return result


class UngroupedOptions(TypedDict, total=False):
    nan_policy: NanPolicy
    max_indices: int | None
    threads: int | None
    progress: bool


class Options(UngroupedOptions, total=False):
    climatology: object
    by: object
    series: object
    axis: Axis
    scale: Scale | None


class MetricFunction(Protocol):
    """Returns a float, or an array with `axis`, `by` or several models."""

    def __call__(
        self,
        y_true: object,
        y_pred: object,
        *,
        sample_weight: object = None,
        **options: Unpack[Options],
    ) -> Any: ...


def build_metric_function(definition: Definition) -> MetricFunction:
    name = definition.name

    def compute_value(y_true: object, y_pred: object, weights: object, /) -> float | None:
        """Replace itself with the fast path. Building every plan on import would be slow."""
        nonlocal compute_value
        compute_value = get_fast_path(build_plan([definition])).compute_value
        return compute_value(y_true, y_pred, weights)

    def metric(
        y_true: object, y_pred: object, *, sample_weight: object = None, **options: Unpack[Options]
    ) -> Any:
        if not options:
            value = compute_value(y_true, y_pred, sample_weight)
            if value is not None:
                return value
        if options.keys() & {"confidence", "baseline", "worst"}:
            raise TypeError(f"{name} takes no confidence, baseline or worst: call evaluate instead")
        return evaluate(y_true, y_pred, [definition], sample_weight=sample_weight, **options)[name]

    metric.__name__ = metric.__qualname__ = name
    metric.definition = definition  # type: ignore[attr-defined]
    return metric


def _build_documented_function(definition: Definition) -> MetricFunction:
    function = build_metric_function(definition)
    function.__doc__ = build_docstring(definition)
    return function


# Each metric in the registry that has a summary is also a function, such as `errfold.mae`.
FUNCTIONS = {
    name: _build_documented_function(definition)
    for name, definition in DEFINITIONS.items()
    if definition.summary
}
FUNCTIONS["medae"] = _build_documented_function(get_metric("medae", {}))  # type: ignore[arg-type]
globals().update(FUNCTIONS)  # where pickle looks for them

_WRMSE_FAST_PATHS = {
    weighting: get_fast_path(build_plan(f"wrmse_{weighting}"))
    for weighting in ("closest", "distant", "dense")
}


@add_docstring(
    {
        "y_true": "The measured semivariances, from the shortest lag to the longest.",
        "y_pred": "The model's values at those lags.",
        "weighting": 'Which lags count most: "closest", "distant" or "dense".',
        "lag_points": 'The number of point pairs in each lag, which "dense" needs.',
        "options": "`nan_policy`, `max_indices`, `threads` and `progress`, as in `evaluate`.",
    },
    *(f"wrmse_{weighting}" for weighting in _WRMSE_FAST_PATHS),
)
def wrmse(
    y_true: object,
    y_pred: object,
    weighting: Literal["closest", "distant", "dense"],
    *,
    lag_points: object = None,
    **options: Unpack[UngroupedOptions],
) -> Any:
    """Return the RMSE of a variogram model, weighted by lag.

    For the conventional weighted RMSE, pass `sample_weight` to `rmse` instead.

    >>> import errfold as ef
    >>> round(ef.wrmse([1, 2, 3, 4, 5], [1, 2, 2, 5, 6], "closest"), 6)
    0.34641
    """
    if not isinstance(weighting, str):
        raise TypeError(
            f"weighting must be one of {list(_WRMSE_FAST_PATHS)}, got {type(weighting).__name__}: "
            "wrmse weights the lags of a variogram; for a weighted RMSE, call "
            "rmse(y_true, y_pred, sample_weight=weights)"
        )
    fast_path = _WRMSE_FAST_PATHS.get(weighting)
    if fast_path is None:
        raise create_unknown_name_error(Parameter("weighting"), weighting, _WRMSE_FAST_PATHS)
    if not options:
        value = fast_path.compute_value(y_true, y_pred, None, lag_points)
        if value is not None:
            return value
    name = f"wrmse_{weighting}"
    return evaluate(y_true, y_pred, name, lag_points=lag_points, **options)[name]
