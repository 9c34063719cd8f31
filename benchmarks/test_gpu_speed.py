"""The default metrics on float32 pairs on a GPU, beside the card's bandwidth and the peers."""

import functools
import os

import numpy as np
import pytest

import errfold as ef

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

BATCH_SIZE, BATCH_COUNT = 4096, 100


@functools.lru_cache(1)
def generate_pairs(*shape):
    y = torch.rand(shape, device="cuda") * 90 + 10
    return y, y + torch.randn(shape, device="cuda")


def compute_terms(xp, y, p):
    error = y - p
    absolute, scale = abs(error), abs(y) + abs(p)
    return error, absolute, error * error, xp.where(scale > 0, absolute / scale, 0)


def finalize_metrics(xp, bias, mae, mse, ratio):
    return xp.stack([bias, mae, mse**0.5, 100 * ratio])


def prepare_errfold(y, p, **options):
    return lambda: [*ef.evaluate(y, p, **options).values()]


def prepare_copy(y, p, **_):
    """Transfer as many bytes as a pass over `y` and `p` reads."""
    target = torch.empty_like(y)
    return lambda: (target.copy_(y), torch.cuda.synchronize())[1]


def prepare_torchmetrics(y, p):
    metrics = pytest.importorskip("torchmetrics.functional")
    return lambda: [
        (y - p).mean().item(),  # it has no bias
        metrics.mean_absolute_error(p, y).item(),
        metrics.mean_squared_error(p, y, squared=False).item(),
        50 * metrics.symmetric_mean_absolute_percentage_error(p, y).item(),
    ]


def prepare_torch_compile(y, p, axis=None):
    def compute_scores(y, p):
        return finalize_metrics(
            torch, *(term.mean(axis) for term in compute_terms(torch, y.double(), p.double()))
        )

    torch.compiler.reset()
    compiled = torch.compile(compute_scores, dynamic=False)
    return lambda: compiled(y, p).cpu().numpy()


def prepare_torch_bincount(y, p, by):
    def call():
        counts = by.bincount()
        means = (
            by.bincount(term) / counts for term in compute_terms(torch, y.double(), p.double())
        )
        return finalize_metrics(torch, *means).cpu().numpy()

    return call


def prepare_jax(y, p, axis=None, by=None):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    xp, group_count = jax.numpy, None if by is None else int(by.max()) + 1

    @jax.jit
    def compute_scores(y, p, by=None):
        terms = compute_terms(xp, y.astype("f8"), p.astype("f8"))
        if by is None:
            return finalize_metrics(xp, *(term.mean(axis) for term in terms))
        *sums, counts = jax.ops.segment_sum(
            xp.stack([*terms, xp.ones(y.size)], 1), by, group_count
        ).T
        return finalize_metrics(xp, *(total / counts for total in sums))

    arrays = [xp.from_dlpack(tensor) for tensor in (y, p, by) if tensor is not None]
    return lambda: np.asarray(compute_scores(*arrays))


def check_and_time(benchmark, contender, y, p, **options):
    call = contender(y, p, **options)
    if (result := call()) is not None:
        rtol = 1e-4 if contender is prepare_torchmetrics else 1e-10  # it sums in float32
        np.testing.assert_allclose(result, prepare_errfold(y, p, **options)(), rtol, rtol / 100)
    benchmark.extra_info.update(gpu=torch.cuda.get_device_name())
    benchmark.pedantic(call, rounds=20, warmup_rounds=2)


@pytest.mark.parametrize(
    "contender",
    [prepare_errfold, prepare_copy, prepare_torchmetrics, prepare_torch_compile, prepare_jax],
)
def test_a_billion_pairs(benchmark, contender):
    check_and_time(benchmark, contender, *generate_pairs(1_000_000_000))


@pytest.mark.parametrize(
    "contender", [prepare_errfold, prepare_copy, prepare_torch_compile, prepare_jax]
)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10_000_000, 24), 0), ((500_000, 96, 7), (0, 2)), ((1_000_000, 24), 1)],
    ids=["columns", "middle", "short rows"],
)
def test_axes(benchmark, contender, shape, axis):
    check_and_time(benchmark, contender, *generate_pairs(*shape), axis=axis)


@pytest.mark.parametrize("contender", [prepare_errfold, prepare_torch_bincount, prepare_jax])
@pytest.mark.parametrize("group_count", [24, 1000, 100_000])
def test_shuffled_labels(benchmark, contender, group_count):
    y, p = generate_pairs(100_000_000)
    check_and_time(
        benchmark, contender, y, p, by=torch.randint(group_count, y.shape, device="cuda")
    )


def run_accumulator(batches, output_count):
    scores = ef.Accumulator(["mae", "rmse", "smape"], axis=0 if output_count else None)
    for y, p in batches:
        scores.update(y, p)
    return [*scores.result().values()][:2]


@functools.cache
def create_collection(output_count):
    library = pytest.importorskip("torchmetrics")
    options = {"num_outputs": output_count or 1}
    metrics = [library.MeanAbsoluteError(**options), library.MeanSquaredError(False, **options)]
    metrics.append(library.SymmetricMeanAbsolutePercentageError())  # It has no `num_outputs`.
    return library.MetricCollection(metrics).cuda()


def run_metric_collection(batches, output_count):
    scores = create_collection(output_count)
    scores.reset()
    for y, p in batches:
        scores.update(p, y)
    return [value.tolist() for value in scores.compute().values()][:2]


@pytest.mark.parametrize("contender", [run_accumulator, run_metric_collection])
@pytest.mark.parametrize("output_count", [None, 16])
def test_a_validation_loop(benchmark, contender, output_count):
    shape = (BATCH_SIZE // output_count, output_count) if output_count else (BATCH_SIZE,)
    batches = [*zip(*generate_pairs(BATCH_COUNT, *shape), strict=True)]
    np.testing.assert_allclose(
        contender(batches, output_count), run_accumulator(batches, output_count), 1e-4
    )
    benchmark.pedantic(contender, (batches, output_count), rounds=20, warmup_rounds=2)
