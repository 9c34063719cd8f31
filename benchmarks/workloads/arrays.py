"""Arrays and lists in memory, reduced entirely or along an axis."""

import functools
import math

import numpy as np
import polars as pl
from agreement import attach_converter
from data import DEFAULT_METRICS, generate_pairs, generate_sales, scale_size
from peers.chunked_numpy import compute_in_chunks
from peers.formulas import SINGLE_METRIC_FORMULAS, compute_default_sums, compute_metrics
from peers.numba_loop import compile_loop
from peers.queries import build_polars_query, build_sql_query, prepare_duckdb_query
from peers.read_floor import prepare_read_floor

import errfold as ef
from workloads.base import Workload

SKLEARN_FUNCTIONS = {
    "mae": "mean_absolute_error",
    "medae": "median_absolute_error",
    "r2": "r2_score",
    "rmse": "root_mean_squared_error",
}


class Arrays(Workload):
    """A call of `evaluate`. With `omit_nan`, a tenth of the truth is NaN."""

    def __init__(self, metrics, *shape, axis=None, dtype="float64", omit_nan=False):
        row_count = scale_size(shape[0], minimum=max(2000 // math.prod(shape[1:]), 16))
        shape = (row_count, *shape[1:])
        self.metrics, self.dtype = metrics, dtype
        self.y, self.p = (
            array.reshape(shape).astype(dtype, copy=False)
            for array in generate_pairs(math.prod(shape))
        )
        self.peer_options = {"axis": axis, "omit_nan": omit_nan}
        self.errfold_options = {} if axis is None else {"axis": axis}
        if omit_nan:
            self.y = np.where(np.random.default_rng(1).random(shape) < 0.1, np.nan, self.y)
            self.errfold_options["nan_policy"] = "omit"

    def prepare_errfold(self, **options):
        options |= self.errfold_options
        return functools.partial(ef.evaluate, self.y, self.p, self.metrics, **options)

    def prepare_read_floor(self):
        return prepare_read_floor(self.y, self.p)

    def prepare_numba_loop(self):
        loop = compile_loop(self.metrics, parallel=len(self.y) > 10_000)
        return functools.partial(loop, self.y, self.p)

    def prepare_numpy(self):
        formula = functools.partial(compute_metrics, np, self.metrics, **self.peer_options)
        if len(self.metrics) == 1 and not self.errfold_options:
            formula = SINGLE_METRIC_FORMULAS.get(self.metrics[0], formula)
        return functools.partial(formula, self.y, self.p)

    def prepare_chunked_numpy(self, thread_count=1):
        options = {**self.peer_options, "thread_count": thread_count}
        return functools.partial(compute_in_chunks, self.metrics, self.y, self.p, **options)

    def prepare_jax(self):
        from peers.jitted_jax import prepare_jitted

        def compute(xp, y, p):
            return compute_metrics(xp, self.metrics, y, p, **self.peer_options)

        return prepare_jitted(compute, self.y, self.p)

    def prepare_fused_jax(self):
        from peers.jitted_jax import prepare_fused

        return prepare_fused(self.metrics, self.y, self.p, **self.peer_options)

    def prepare_polars(self, engine="auto"):
        frame = pl.DataFrame({"y": self.y, "p": self.p})
        query = build_polars_query(frame, self.metrics, omit_nan=self.peer_options["omit_nan"])
        return functools.partial(query.collect, engine=engine)

    def prepare_duckdb(self):
        frame = pl.DataFrame({"y": self.y, "p": self.p})
        return prepare_duckdb_query(build_sql_query("pairs", self.metrics), frame)

    def prepare_sklearn(self):
        import sklearn.metrics

        function = getattr(sklearn.metrics, SKLEARN_FUNCTIONS[self.metrics[0]])
        return functools.partial(function, self.y, self.p)


class MetricFunction(Arrays):
    """A call of one metric's function, such as `ef.rmse`."""

    def __init__(self, metric, *shape, **options):
        super().__init__((metric,), *shape, **options)

    def prepare_errfold(self, **options):
        options |= self.errfold_options
        return functools.partial(getattr(ef, self.metrics[0]), self.y, self.p, **options)


class SklearnFunction(MetricFunction):
    def prepare_errfold(self, **options):
        import errfold.sklearn

        function = getattr(errfold.sklearn, SKLEARN_FUNCTIONS[self.metrics[0]])
        return functools.partial(function, self.y, self.p)


class CustomMetric(Arrays):
    def __init__(self, size):
        super().__init__(("log_ratio",), size)

    def prepare_errfold(self, **options):
        metric = ef.Metric("log_ratio", lambda y, p: abs(math.log(p / y)))
        return functools.partial(ef.evaluate, self.y, self.p, [metric], **options)


class AccumulatorUpdate(Arrays):
    def __init__(self, size):
        super().__init__(DEFAULT_METRICS, size)

    def prepare_errfold(self, **options):
        return functools.partial(ef.Accumulator(self.metrics, **options).update, self.y, self.p)

    def prepare_numpy(self):
        def finalize_sums(sums):
            bias, mae, mse, ratio = np.divide(sums, len(self.y))
            return bias, mae, mse**0.5, 100 * ratio

        call = functools.partial(compute_default_sums, self.y, self.p)
        return attach_converter(call, finalize_sums)


class Lists(Workload):
    def __init__(self, size):
        self.y, self.p = (array.tolist() for array in generate_pairs(scale_size(size)))

    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate, self.y, self.p, DEFAULT_METRICS, **options)

    def prepare_numpy(self):
        return lambda: compute_metrics(np, DEFAULT_METRICS, np.asarray(self.y), np.asarray(self.p))


class SeveralModels(Workload):
    METRICS = ("bias", "mae", "rmse", "wape")

    def __init__(self, size, model_count):
        self.y, p = generate_sales(np.random.default_rng(1), scale_size(size))
        self.predictions = {f"model_{index}": p + index for index in range(model_count)}

    def prepare_errfold(self, **options):
        return functools.partial(ef.evaluate, self.y, self.predictions, self.METRICS, **options)

    def prepare_numpy(self):
        def score_models():
            scores = []
            for p in self.predictions.values():
                scores += compute_metrics(np, self.METRICS, self.y, p)
            return scores

        return score_models
