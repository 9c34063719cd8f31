"""Arrays on a GPU: on a real GPU if there is one, and always under Numba's CUDA simulator."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import every_metric
import numpy as np
import oracle
import pytest
import simulated_gpu
from simulated_gpu import FakeDeviceArray

import errfold as ef
from errfold.errors import BadValueError, InputError

# By default, JAX reserves three quarters of the GPU's memory in each test process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
ROW_COUNT = 700 if SIMULATED else 21_000  # several blocks, the last of them partial

pytestmark = pytest.mark.filterwarnings(
    "ignore::errfold.UndefinedMetricWarning", "ignore::RuntimeWarning"
)


if SIMULATED:
    simulated_gpu.install()


class CudaInterfaceArray:
    def __init__(self, array):
        self.array = array
        self.shape = array.shape
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def import_gpu_library(name):
    if SIMULATED or not pytest.importorskip("numba.cuda").is_available():
        pytest.skip("needs an NVIDIA GPU")
    return pytest.importorskip(name)


@pytest.fixture(params=["simulator"] if SIMULATED else ["torch", "cupy", "jax", "interface"])
def to_gpu(request):
    if SIMULATED:
        return lambda array: FakeDeviceArray(array.copy("K"))
    library = import_gpu_library("cupy" if request.param == "interface" else request.param)

    def copy_to_gpu(array):
        if request.param == "jax":
            library.config.update("jax_enable_x64", True)
            return library.numpy.asarray(array)
        if array.dtype.name == "bfloat16":
            if request.param != "torch":
                pytest.skip("bfloat16 is tested with PyTorch and JAX")
            return library.asarray(array.astype("f4")).bfloat16().cuda()
        if request.param == "torch":
            return library.asarray(array).cuda().requires_grad_(array.dtype.kind == "f")
        return (
            library.asarray(array)
            if request.param == "cupy"
            else CudaInterfaceArray(library.asarray(array))
        )

    return copy_to_gpu


@pytest.mark.slow
@pytest.mark.skipif(
    SIMULATED or not importlib.util.find_spec("numba_cuda"), reason="needs the cuda extra"
)
def test_under_the_simulator():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-n0",
        "-m",
        "",
        "-k",
        "simulator",
    ]
    process = subprocess.run(
        command, env={**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout
    assert " passed" in process.stdout


def test_worst_pairs_are_rejected(to_gpu):
    with pytest.raises(InputError, match="worst"):
        ef.evaluate(to_gpu(np.ones(4)), to_gpu(np.zeros(4)), "rmse", worst=2)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int64"])
def test_every_summed_metric(to_gpu, rng, dtype):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    y, p, w = (rng.normal(size=(3, ROW_COUNT)) * 50).astype(dtype)
    result = ef.evaluate(to_gpu(y), to_gpu(p), oracle.SUMMED, sample_weight=to_gpu(abs(w)))
    expected = oracle.metrics(y.astype(float), p.astype(float), abs(w).astype(float))
    oracle.assert_accurate(result, expected)


def test_all_metrics_for_two_models(to_gpu, rng):
    y, p, w = every_metric.generate_pairs(rng, ROW_COUNT // 2)
    other = p + 1
    other[::17] = np.nan
    models = {"a": to_gpu(p), "b": to_gpu(other)}
    options = {"sample_weight": to_gpu(w), **every_metric.OPTIONS}
    result = ef.evaluate(to_gpu(y), models, every_metric.ALL, **options)
    y[::17] = np.nan
    every_metric.assert_exact_scores(result, (0,), y, p, w)
    every_metric.assert_exact_scores(result, (1,), y, other, w)


def test_anomaly_correlation(to_gpu, rng):
    y, p, climatology = rng.random((3, 300))
    climatology[7] = np.nan
    expected = ef.acc(y, p, climatology=climatology, nan_policy="omit")
    y, p, climatology = map(to_gpu, (y, p, climatology))
    assert ef.acc(y, p, climatology=climatology, nan_policy="omit") == pytest.approx(expected)
    with pytest.raises(BadValueError, match="climatology"):
        ef.acc(y, p, climatology=climatology)


def test_invalid_term_value_raises_with_its_position(to_gpu):
    y, p = np.ones((2, ROW_COUNT))
    p[ROW_COUNT - 3] = -1
    with pytest.raises(BadValueError, match=r"y_pred.*-1\.0.*msle") as error:
        ef.msle(to_gpu(y), to_gpu(p))
    assert error.value.position == ROW_COUNT - 3
    with pytest.raises(BadValueError, match=r"'odds'.*nan") as error:
        ef.Metric("odds", lambda y, p: np.log(p / y))(to_gpu(y), to_gpu(p))
    assert error.value.position == ROW_COUNT - 3


@pytest.mark.slow
@pytest.mark.skipif(
    SIMULATED or not importlib.util.find_spec("numba_cuda"), reason="needs the cuda extra"
)
def test_kernels_compile_and_are_cached_on_disk(python):
    script = """
        import sys, types
        sys.path.append(sys.argv[1])
        import every_metric
        import numpy as np
        from numba import cuda
        from numba.cuda import dispatcher
        from errfold.cuda import aggregation_kernels, cubins, load_kernels, sort_kernels
        from errfold.metrics.plan import build_plan

        # Compiling needs a compute capability, and no device.
        dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
        if sys.argv[2] == "cached":
            cuda.compile = None
        all_metrics, lagged = (
            build_plan(metrics, nan_policy="omit").layout
            for metrics in (every_metric.ALL, every_metric.LAGGED)
        )
        kinds = "float16", "bfloat16", "constant", "int64"
        first = load_kernels.Variant(all_metrics.program, (True, True), kinds, True, 1, (2, 2))
        second = load_kernels.Variant(lagged.program, (False,) * 2, kinds[1:], False, 0, (1, 1))
        sources = [
            aggregation_kernels.get_aggregate_kernel(first, True),
            aggregation_kernels.get_aggregate_kernel(second, False),
            aggregation_kernels.get_partition_merge_kernel(lagged.slots),
            load_kernels.get_search_kernel(first),
            load_kernels.get_copy_kernel(2, 2),
            sort_kernels.get_min_max_kernel("uint32", 1),
            sort_kernels.PREFIX_SUM_KERNEL,
            *sort_kernels.get_sort_kernels(("int64", "bool"), 2),
        ]
        compiled = [cubins.get_cubin(source, (9, 0)) for source in sources]
        print(sum(symbol in cubin and cubin[1:4] == b"ELF" for symbol, cubin in compiled))
        print("row_stack" in vars(np))
        """
    directory = os.path.dirname(every_metric.__file__)
    for mode in ("compile", "cached"):
        assert python(script, directory, mode).split() == ["9", "False"]


def assert_matches_host(to_gpu, y, p, metrics=("bias", "rmse", "smape", "r2"), **options):
    def copy_numbers_to_gpu(value):
        if isinstance(value, dict):
            return {name: copy_numbers_to_gpu(item) for name, item in value.items()}
        is_number = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return to_gpu(value) if is_number else value

    expected = ef.evaluate(y, p, metrics, **options)
    result = ef.evaluate(
        copy_numbers_to_gpu(y), copy_numbers_to_gpu(p), metrics, **copy_numbers_to_gpu(options)
    )
    assert result.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, 1e-12, 1e-13, err_msg=name)
    for name in ("count", "omitted", "groups"):
        np.testing.assert_equal(getattr(result, name), getattr(expected, name))
    assert repr(result.groups) == repr(expected.groups)  # compares the labels' types
    np.testing.assert_equal(dict(result.undefined), dict(expected.undefined))


def generate_sales(rng, shape):
    y, p = rng.poisson(2, (2, *shape)).astype("f4")
    return y, p * rng.random(shape, "f4")


SHAPES = [(35, 3, 2), (2, 3, 35), (3, 17, 1)]
if not SIMULATED:
    SHAPES += [(700, 24, 7), (3, 5, 9001), (301, 2, 257), (70_001, 3, 1)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("order", "CF")
def test_axes(to_gpu, rng, shape, order):
    y, p = (array.copy(order) for array in generate_sales(rng, shape))
    for axis in [0, 2, (0, 1), (0, 2), (1, 2)][:: 2 if SIMULATED else 1]:
        assert_matches_host(to_gpu, y, p, axis=axis)
    assert_matches_host(to_gpu, y, p, axis=(0, -1), sample_weight=rng.random((1, shape[1], 1)))


def test_several_models_by_horizon_in_a_loop(to_gpu, rng):
    y, p = generate_sales(rng, (ROW_COUNT // 10, 5))
    y[3, 1] = p[::7, 2] = np.nan
    host_accumulator, accumulator = (ef.Accumulator(axis=0, nan_policy="omit") for _ in range(2))
    for rows in np.array_split(np.arange(len(y)), 3):
        models = {"a": p[rows], "b": p[rows - 1]}
        host_accumulator.update(y[rows], models)
        accumulator.update(to_gpu(y[rows]), {name: to_gpu(array) for name, array in models.items()})
    result = accumulator.result()
    expected = host_accumulator.result()
    np.testing.assert_allclose([*result.values()], [*expected.values()], 1e-12)
    np.testing.assert_equal(dict(result.undefined), dict(expected.undefined))


LABELS = {
    "shuffled": lambda rng, n: rng.integers(-3, 4, n),
    "in runs": lambda rng, n: np.arange(n, dtype="i4") // 37 * 2 + 10**9,
    "skewed": lambda rng, n: np.minimum(rng.zipf(1.8, n), 255).astype("u1"),
    "bool": lambda rng, n: rng.random(n) < 0.1,
    "sparse": lambda rng, n: rng.choice([-(2**63), 0, 2**53 + 1, 2**63 - 1], n),
    "floats": lambda rng, n: rng.choice([0.5, -0.0, 0.0, np.nan], n),
    "text on the host": lambda rng, n: rng.choice(["tea", "coffee"], n),
    "two columns": lambda rng, n: {
        "a": rng.integers(0, 3, n),
        "b": rng.integers(5, 8, n).astype("i2"),
    },
    "mixed": lambda rng, n: {"a": rng.integers(0, 3, n), "b": rng.choice(["x", "y"], n)},
}


@pytest.fixture(params=["host", "sorted"])
def grouped_row_count(request, set_options):
    """Force the host to read the labels, or the GPU to sort them in several regions.

    Return a row count that suits that path.
    """
    is_sorted = request.param == "sorted"
    set_options(min_cuda_sorted_labels=0 if is_sorted else ROW_COUNT)
    if is_sorted:
        set_options(max_cuda_sorted_pairs=ROW_COUNT // 3, max_cuda_factorized_pairs=ROW_COUNT // 3)
    return ROW_COUNT // 10 if SIMULATED and not is_sorted else ROW_COUNT // 2


@pytest.mark.parametrize("kind", LABELS)
def test_groups(to_gpu, grouped_row_count, rng, kind):
    y, p = generate_sales(rng, (grouped_row_count,))
    assert_matches_host(to_gpu, y, p, by=LABELS[kind](rng, len(y)))


def test_bins_and_unweighted_metrics(to_gpu, grouped_row_count, rng):
    y, p = generate_sales(rng, (grouped_row_count,))
    values = rng.integers(0, 9, y.size)
    metrics = ["mae", "unweighted_mae"]
    expected = ef.evaluate(y, p, metrics, sample_weight=y + 1, by=np.digitize(values, [2, 5]))
    bins = ef.Bins(to_gpu(values), [2, 5])
    options = {"sample_weight": to_gpu(y + 1), "by": bins, "confidence": 0.9}
    actual = ef.evaluate(to_gpu(y), to_gpu(p), metrics, **options)
    for name in metrics:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-12)


def test_unweighted_centred_metrics(to_gpu, rng):
    y, p = 1e12 + rng.normal(size=(2, ROW_COUNT))
    weights = rng.random(ROW_COUNT) * (np.arange(ROW_COUNT) % 3 > 0)
    y[weights == 0] += 1e4
    y[::17] = np.nan
    options = {"sample_weight": weights, "nan_policy": "omit"}
    assert_matches_host(to_gpu, y, p, ["r2", "unweighted_pearson"], **options)


def test_series_within_groups_on_a_grid(to_gpu, grouped_row_count, rng):
    y, p = (array.copy("F") for array in generate_sales(rng, (grouped_row_count // 6, 6)))
    y[2, 3] = np.nan
    labels = {"by": np.arange(6)[None] // 2, "series": rng.integers(0, 4, (len(y), 1))}
    assert_matches_host(to_gpu, y, {"a": p, "b": p + 1}, nan_policy="omit", **labels)


def test_intervals(to_gpu, rng):
    y, p = generate_sales(rng, (200,))
    assert_matches_host(to_gpu, y, p, "mae", confidence=0.9, by=rng.integers(0, 2, 200))


def test_invalid_value_is_reported_as_on_the_host(to_gpu, grouped_row_count, rng):
    y, p = (array.copy("F") for array in generate_sales(rng, (grouped_row_count // 5, 5)))
    other, labels = p.copy(), rng.integers(0, 3, y.shape)
    p[9, 0], other[7, 4] = np.nan, np.inf
    models = {"a": to_gpu(p), "b": to_gpu(other)}
    for options in ({"axis": 0}, {"by": to_gpu(labels)}):
        with pytest.raises(BadValueError, match=r"y_pred\['b'\].*inf.*\(7, 4\)") as error:
            ef.evaluate(to_gpu(y), models, **options)
        assert error.value.position == 39


def test_every_float16(to_gpu):
    values = np.arange(0, 1 << 16, 1024 if SIMULATED else 1, dtype="u2").view("f2")[:, None]
    assert_matches_host(to_gpu, values, 0.0, "bias", axis=1, nan_policy="propagate")


def test_a_validation_loop(to_gpu, rng):
    y, p = generate_sales(rng, (3, ROW_COUNT // 7, 2))
    w = rng.random(y.shape, "f4")
    accumulator = ef.Accumulator(max_indices=ROW_COUNT // 50)
    for batch in zip(y, p, w, strict=True):
        truth, prediction, weights = map(to_gpu, batch)
        accumulator.update(truth, prediction, sample_weight=weights)
    result = accumulator.result()
    expected = ef.evaluate(y, p, sample_weight=w, max_indices=ROW_COUNT // 50)
    assert dict(result) == pytest.approx(dict(expected), rel=1e-14)
    np.testing.assert_equal(dict(result.undefined), dict(expected.undefined))


def test_undefined_indices_concentrated_at_the_end(to_gpu, set_options):
    set_options(min_cuda_search_pairs=16, max_cuda_search_indices=16)
    y = (np.arange(300) < 200) * 1.0
    for limit in (None, 40):
        assert_matches_host(to_gpu, y, y, "smape", max_indices=limit)


def test_r2_at_an_offset_with_a_leading_low_weight_outlier(to_gpu, rng):
    y, p, w = rng.random((3, ROW_COUNT))
    y, p = y + 1e12, p + 1e12
    y[0], w[0] = 1e20, 1e-40
    result = ef.evaluate(to_gpu(y), to_gpu(p), oracle.SUMMED, sample_weight=to_gpu(w))
    oracle.assert_accurate(result, oracle.metrics(y, p, w))
    assert np.isnan(ef.r2(to_gpu(np.full(ROW_COUNT, 0.1)), to_gpu(p), sample_weight=to_gpu(w)))


def test_cpu_and_gpu_accumulators_merge(to_gpu, rng):
    y, p, points = rng.random((3, ROW_COUNT))
    y[::9] = np.nan
    first, later = (ef.Accumulator(oracle.LAGGED, nan_policy="omit") for _ in range(2))
    first.update(y[:100], p[:100], lag_points=points[:100])
    later.update(to_gpu(y[100:]), to_gpu(p[100:]), lag_points=to_gpu(points[100:]))
    oracle.assert_accurate(first.merge(later).result(), oracle.lagged(y, p, points))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("limit", [5, None])
def test_undefined_indices_on_a_grid(to_gpu, rng, order, limit):
    y = rng.integers(0, 3, (ROW_COUNT // 7, 7)).astype("f4", order=order)
    weights = rng.random((1, 7))
    names, options = ["smape", "mape"], {"max_indices": limit}
    result = ef.evaluate(to_gpu(y), 0.0, names, sample_weight=to_gpu(weights), **options)
    expected = ef.evaluate(y, 0.0, names, sample_weight=weights, **options)
    assert dict(result) == pytest.approx(dict(expected), rel=1e-14)
    np.testing.assert_equal(dict(result.undefined), dict(expected.undefined))


def test_invalid_batches_raise_and_leave_the_accumulator_unchanged(to_gpu):
    ones = np.ones(ROW_COUNT)
    invalid = ones.copy()
    invalid[[ROW_COUNT // 2, ROW_COUNT - 1]] = np.nan
    accumulator = ef.Accumulator("mae").update(to_gpu(ones), 3.0)
    for arguments, options, pattern in [
        ((ones, invalid), {}, rf"y_pred.*missing.*\b{ROW_COUNT + ROW_COUNT // 2}\b"),
        ((ones, ones), {"sample_weight": to_gpu(-ones)}, r"sample_weight.*-1\.0"),
        ((ones * 1e308, -ones * 1e308), {}, "overflow"),
        ((np.full(ROW_COUNT, 2**53 + 1), ones), {}, str(2**53 + 1)),
        ((ones.astype(complex), ones), {}, "complex128"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            accumulator.update(*map(to_gpu, arguments), **options)
    assert (accumulator.result()["mae"], accumulator.result().count) == (2, ROW_COUNT)
    with pytest.raises(ValueError, match=f"y_pred.*{2**53 + 1}"):
        ef.mae(to_gpu(ones), 2**53 + 1, nan_policy="propagate")
    assert np.isnan(ef.max_error(to_gpu(ones), to_gpu(invalid), nan_policy="propagate"))
    assert ef.evaluate(to_gpu(invalid), to_gpu(invalid), nan_policy="omit_true").omitted == 2


@pytest.mark.parametrize(
    ("y_pred", "options", "parameters", "pattern"),
    [
        (FakeDeviceArray(np.ones(3)), {"metrics": "medae"}, ("y_true",), r"medae.*\.cpu\(\)"),
        (FakeDeviceArray(np.ones(3), device_type=8), {}, ("y_pred",), "NVIDIA"),
        (np.ones(3), {}, ("y_true", "y_pred"), "GPU"),
    ],
)
def test_unsupported_calls(y_pred, options, parameters, pattern):
    with pytest.raises(InputError, match=pattern) as error:
        ef.evaluate(FakeDeviceArray(np.ones(3)), y_pred, **options)
    assert error.value.parameters == parameters


def test_missing_cuda_extra_raises_import_error(python):
    script = """
        import sys
        sys.path.append(sys.argv[1])
        import numpy as np
        from simulated_gpu import FakeDeviceArray
        import errfold as ef

        sys.modules["numba_cuda"] = None
        try:
            ef.mae(FakeDeviceArray(np.ones(3)), 0)
        except ImportError as error:
            print(error)
        """
    message = python(script, os.path.dirname(simulated_gpu.__file__))
    assert "errfold[cuda]" in message
    assert ".cpu()" in message


def test_strided_views():
    cupy = import_gpu_library("cupy")
    y = np.random.default_rng(0).random((40, 50, 60))
    for region in (np.s_[::-1, ::2, 1:], np.s_[3, :, 5], np.s_[1, 2, 3, ...]):
        assert ef.rmse(cupy.asarray(y)[region], 0.5) == pytest.approx(
            ef.rmse(y[region], 0.5), rel=1e-14
        )


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_kernels_wait_for_the_producer_stream(name):
    library = import_gpu_library(name)
    y = library.zeros(200_000_000, device="cuda") if name == "torch" else library.zeros(200_000_000)
    assert ef.mae(y, y) == 0
    stream = library.cuda.Stream() if name == "torch" else library.cuda.Stream(non_blocking=True)
    other = y + 0
    assert ef.mae(y, other) == 0
    with library.cuda.stream(stream) if name == "torch" else stream:
        for _ in range(300):
            y += 1
        assert ef.mae(y, other) == 300


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"by": np.arange(100_000)[:, None] % 7}])
def test_a_term_that_raises_is_not_skipped(options):
    """This needs a real GPU, which only ends the thread. The simulator propagates the exception."""
    cupy = import_gpu_library("cupy")
    rates = [1.0, 2.0, 3.0]

    def validate_truth(y, p):
        if y > 2:
            raise ValueError("too large")
        return y

    y = np.ones((100_000, 24))
    for term, pattern in [
        (validate_truth, "too large"),
        (lambda y, p: rates[int(y)], "IndexError"),
    ]:
        metric = ef.Metric("cost", term)
        invalid = cupy.asarray(y)
        assert np.all(ef.evaluate(invalid, invalid, metric, **options)["cost"] == term(1, 1))
        invalid[500, 7] = 3
        with pytest.raises(BadValueError, match=pattern) as error:
            ef.evaluate(invalid, invalid, metric, **options)
        assert error.value.position == 12007
        with pytest.raises(InputError, match="cost"):
            ef.evaluate(invalid, invalid, metric, nan_policy="propagate", **options)


@pytest.mark.parametrize("group_count", [24, 100_000])
def test_results_are_bitwise_reproducible_across_calls_and_threads(group_count):
    cupy = import_gpu_library("cupy")
    rng = np.random.default_rng(0)
    y, p = generate_sales(rng, (5_000_000,))
    labels = rng.integers(0, group_count, y.size)
    assert_matches_host(cupy.asarray, y, p, by=labels)
    y, p, labels = map(cupy.asarray, (y, p, labels))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: ef.rmse(y, p, by=labels).tobytes(), range(8))
    assert others == [first] * 7


def test_more_than_2_to_the_32_pairs():
    torch = import_gpu_library("torch")
    y = (
        torch.tensor([[0.1], [0.1], [0.1], [0.0]], dtype=torch.float64)
        .cuda()
        .expand(4, 1_500_000_000)
    )
    result = ef.evaluate(y, 0.0, ["mae", "smape"], max_indices=2)
    assert (result["mae"], result.count) == (pytest.approx(0.075, rel=1e-14), 6_000_000_000)
    assert result.undefined["smape"].indices.tolist() == [4_500_000_000, 4_500_000_001]
