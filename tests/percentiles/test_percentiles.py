import functools
import tracemalloc

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import InputError

FRACTIONS = {"p0ae": 0, "p10ae": 0.1, "p50ae": 0.5, "p90ae": 0.9, "p99.9ae": 0.999, "p100ae": 1}
EXACT = ["medae", *FRACTIONS]
N = 300_001
DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(size=N),
    "heavy tail": lambda rng: rng.standard_cauchy(N - 1),
    "wide": lambda rng: 10 ** rng.uniform(-80, 80, N),
    "mostly zeros": lambda rng: rng.normal(size=N) * (rng.random(N) > 0.6),
    "all equal": lambda rng: np.full(N, 0.1),
    "two values": lambda rng: np.repeat([1.0, 3.0], N // 2),
    "adjacent floats": lambda rng: 1 + rng.integers(0, 5, N) * 2.0**-52,
    "sorted": lambda rng: np.sort(rng.random(N)),
    "periodic": lambda rng: np.arange(N) % 1024.0,
}


def compute_expected(errors, axis=None):
    errors = np.abs(errors)
    quantiles = {name: np.quantile(errors, level, axis) for name, level in FRACTIONS.items()}
    return {"medae": np.median(errors, axis), **quantiles}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("scenario", [None, "low capacity", "no margin", "path"])
def test_exact_percentiles_equal_numpys(
    rng, distribution, scenario, monkeypatch, set_options, tmp_path
):
    y = errors = DISTRIBUTIONS[distribution](rng)
    if scenario:
        set_options(max_buffered_errors=50)
    if scenario == "no margin":
        monkeypatch.setattr("errfold.percentiles.windows._MARGIN_DEVIATIONS", 0)
    if scenario == "path":
        np.save(y := tmp_path / "y.npy", errors)
    result = ef.evaluate(y, 0.0, [*EXACT, "max_error"])
    assert dict(result) == {**compute_expected(errors), "max_error": abs(errors).max()}


@given(st.lists(st.floats(-1e9, 1e9) | st.integers(0, 3).map(float), min_size=1, max_size=50))
def test_small_inputs_equal_numpy(errors):
    assert dict(ef.evaluate(errors, 0.0, EXACT)) == compute_expected(errors)
    assert dict(ef.evaluate(errors, 0.0, EXACT, series=0)) == compute_expected(errors)


def test_omitted_pairs_are_not_ranked(rng):
    for size in (50, N):
        y = np.ma.array(rng.normal(size=size), mask=rng.random(size) < 0.3)
        y.data[::3] = np.nan
        unmasked = y.compressed()
        assert dict(ef.evaluate(y, 0.0, EXACT, nan_policy="omit")) == compute_expected(
            unmasked[~np.isnan(unmasked)]
        )


@pytest.mark.parametrize("axis", [0, 1, (0, 2)])
@pytest.mark.parametrize("order", "CF")
def test_percentiles_along_axes(rng, axis, order, either_path):
    y = rng.integers(0, 50, (11, 40, 6)).astype(float, order=order)
    assert ef.evaluate(y, 0.0, EXACT, axis=axis) == compute_expected(y, axis)


def test_percentiles_by_group_and_series(rng):
    y, labels = rng.normal(size=N), rng.integers(0, 7, N) ** 3 // 50
    result = ef.evaluate(y, 0.0, EXACT, by=labels)
    for index, label in enumerate(result.groups):
        assert {name: result[name][index] for name in EXACT} == compute_expected(y[labels == label])
    assert ef.medae(y, 0.0, series=labels) == pytest.approx(result["medae"].mean(), rel=1e-15)


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from([0, 0.1, 0.2, 0.3, 1, 1e-80, 1e80])),
        max_size=30,
    )
)
def test_the_weighted_median_is_exact(pairs):
    errors, weights = np.array([*pairs, (4, 0.1)]).T
    assert ef.medae(errors, 0, sample_weight=weights) == oracle.weighted_median(errors, weights)


def test_weighted_medians_of_groups(rng, either_path):
    y, weights = rng.random((200, 3)), rng.integers(0, 3, (200, 1)) / 10
    expected = [oracle.weighted_median(column, weights) for column in y.T]
    assert ef.medae(y, 0, sample_weight=weights, axis=0).tolist() == expected
    assert ef.medae(y, 0, sample_weight=weights, by=[[0, 1, 2]]).tolist() == expected


def test_memory_is_bounded(rng):
    y = np.broadcast_to(rng.normal(size=1_000_003), (200, 1_000_003))
    tracemalloc.start()
    result = ef.evaluate(y, 0.0, ["medae", "p90ae"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["medae"] == np.median(abs(y[0]))
    assert peak < 128e6


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_sketch_is_within_half_a_percent_and_merges_exactly(rng, distribution):
    errors, names = DISTRIBUTIONS[distribution](rng), [f"{name}_approx" for name in EXACT]
    result = ef.evaluate(errors, 0.0, names)
    assert [*result.values()] == pytest.approx(
        [*compute_expected(errors).values()], rel=0.005, abs=0
    )
    parts = [ef.Accumulator(names).update(part, 0.0) for part in np.split(errors, [1, 10, 200_000])]
    assert functools.reduce(ef.Accumulator.merge, reversed(parts)).result() == result


def test_the_sketch_for_each_group(rng, either_path):
    y = rng.lognormal(0, 5, (300, 9))
    chunks = ({"y_true": row, "y_pred": 0, "by": np.arange(9)} for row in y)
    for result in (
        ef.evaluate(y, 0, "p90ae_approx", axis=0),
        ef.evaluate_chunks(chunks, "p90ae_approx"),
    ):
        np.testing.assert_allclose(result["p90ae_approx"], np.quantile(y, 0.9, 0), rtol=0.005)


def test_the_sketch_has_a_maximum_group_count():
    ones = np.ones(10_001)
    accumulator = ef.Accumulator("medae_approx").update(ones[:9999], 0, by=np.arange(9999))
    with pytest.raises(InputError, match="10,000"):
        accumulator.update([1, 1], 0, by=[-1, -2])
    assert accumulator.update([1], 0, by=[-3]).result().groups.size == 10_000
    with pytest.raises(InputError, match="10,000"):
        ef.evaluate(ones[None], 0, "medae_approx", axis=0)


def test_a_stream_is_rejected_before_it_is_consumed():
    stream = iter([([1], [2])])
    with pytest.raises(ValueError, match="p90ae_approx"):
        ef.evaluate_chunks(stream, ["mae", "p90ae"])
    assert next(stream) == ([1], [2])


@pytest.mark.parametrize("kind", ["random", "ties", "omitted", "biased sample"])
def test_a_fast_path_percentile_is_exact_for_any_sample(rng, kind):
    size = 100_001
    y = rng.integers(0, 3, size) * 1.0 if kind == "ties" else rng.normal(size=size)
    if kind == "omitted":
        y[rng.random(size) < 0.2] = np.nan
    if kind == "biased sample":
        y[:: size // 2048 | 1] = 1e6
    result = ef.evaluate(y, np.zeros(size), ["medae", "p90ae"], nan_policy="omit")
    assert [*result.values()] == [np.nanmedian(abs(y)), np.nanquantile(abs(y), 0.9)]
