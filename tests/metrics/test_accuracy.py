"""The accuracy bounds, against exact arithmetic."""

import functools

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef

pytestmark = pytest.mark.filterwarnings("ignore::errfold.UndefinedMetricWarning")

magnitudes = st.one_of(st.just(0.0), st.floats(1e-30, 1e30), st.integers(1, 5).map(float))
values = st.builds(lambda magnitude, sign: magnitude * sign, magnitudes, st.sampled_from([1, -1]))
rows = st.lists(st.tuples(values, values, magnitudes), min_size=1, max_size=40).map(
    lambda row_list: np.array(row_list).T.copy()
)


@pytest.mark.slow
@given(rows, st.booleans())
def test_any_values(columns, weighted):
    y, p, w = columns
    w = w if weighted else None
    oracle.assert_accurate(
        ef.evaluate(y, p, oracle.SUMMED, sample_weight=w), oracle.metrics(y, p, w)
    )


@given(rows)
def test_any_values_in_a_group_or_a_column(columns):
    y, p, w = columns
    expected = oracle.metrics(y, p, w)
    grouped = ef.evaluate(y, p, oracle.SUMMED, sample_weight=w, by=np.zeros(y.size, int))
    oracle.assert_accurate(grouped, expected, 1e-12, 0)
    y, p, w = (np.column_stack([array, array]) for array in columns)
    oracle.assert_accurate(
        ef.evaluate(y, p, oracle.SUMMED, sample_weight=w, axis=0), expected, 1e-12, 1
    )


@given(rows, st.randoms(use_true_random=False), st.booleans())
def test_any_chunking_and_merge_tree(columns, random, lagged):
    y, p, w = columns
    names, role = (oracle.LAGGED, "lag_points") if lagged else (oracle.SUMMED, "sample_weight")
    boundaries = sorted(random.choices(range(y.size + 1), k=5))
    parts = [
        ef.Accumulator(names).update(a, b, **{role: c})
        for a, b, c in zip(*(np.split(array, boundaries) for array in columns), strict=True)
    ]
    while len(parts) > 1:
        index = random.randrange(len(parts) - 1)
        parts[index].merge(parts.pop(index + 1))
    oracle.assert_accurate(
        parts[0].result(), (oracle.lagged if lagged else oracle.metrics)(y, p, w)
    )


@functools.cache
def build_ill_conditioned_case(name):
    rng, n = np.random.default_rng(1), 6000
    noise, weights = rng.normal(size=n), rng.random(n)
    y = {
        "offset": 1e15 + rng.integers(0, 4, n),
        "trend": 1e9 + np.arange(n) * 1e-3,
        "outlier first": np.r_[1e12, 5 + noise[1:]],
        "steps": np.repeat([1e10, -1e10, 3.0], n // 3) + noise,
        "one ulp": np.where(rng.random(n) < 0.01, np.nextafter(0.1, 1), 0.1),
        "tiny": noise * 1e-70,
        "huge": noise * 1e79,
    }[name]
    if name == "outlier first":
        weights[0] = 1e-40
    if name in ("tiny", "huge"):
        weights *= np.abs(y).max()
    p = y + rng.normal(size=n) * (1 if name == "outlier first" else y.std())
    return y, p, weights, oracle.metrics(y, p, weights)


@pytest.mark.parametrize(
    "name", ["offset", "trend", "outlier first", "steps", "one ulp", "tiny", "huge"]
)
def test_ill_conditioned_data(name, either_path):
    y, p, w, expected = build_ill_conditioned_case(name)
    oracle.assert_accurate(ef.evaluate(y, p, oracle.SUMMED, sample_weight=w), expected)
    grouped = ef.evaluate(y, p, oracle.SUMMED, sample_weight=w, by=np.zeros(y.size, int))
    oracle.assert_accurate(grouped, expected, 1e-12, 0)
    y, p, w = (np.column_stack([array] * 3) for array in (y, p, w))
    oracle.assert_accurate(
        ef.evaluate(y, p, oracle.SUMMED, sample_weight=w, axis=0), expected, 1e-12, 2
    )


def test_closest_does_not_cancel_when_the_last_error_is_largest(rng, either_path):
    y, points = np.r_[rng.random(2999), 1e12], rng.random(3000)
    y[::7] = np.nan
    result = ef.evaluate(y, 0.0, oracle.LAGGED, lag_points=points, nan_policy="omit")
    oracle.assert_accurate(result, oracle.lagged(y, np.zeros(3000), points))


def test_ten_million_terms_in_one_group_do_not_drift():
    pattern, predictions = np.array([0.1, 1e9 + 0.7, 0.3, 1e9 / 3]), np.array([0.2, 1e9, 0.7, 0.1])
    expected = oracle.metrics(pattern, predictions)
    y, p = np.tile(pattern, 2_500_000), np.tile(predictions, 2_500_000)
    oracle.assert_accurate(ef.evaluate(y, p, oracle.SUMMED), expected)
    oracle.assert_accurate(
        ef.evaluate(y, p, oracle.SUMMED, by=np.ones(y.size, int)), expected, 1e-12, 0
    )
    plain = {name: expected[name] for name in ("bias", "mae", "rmse", "smape")}
    oracle.assert_accurate(ef.evaluate(y, p, by=np.ones(y.size, int)), plain, 1e-12, 0)
    y, p = (np.broadcast_to(array[:, None], (y.size, 2)) for array in (y, p))
    oracle.assert_accurate(ef.evaluate(y, p, oracle.SUMMED, axis=0), expected, 1e-12, 1)


def test_many_small_updates_do_not_drift():
    accumulator, y, p = ef.Accumulator(oracle.SUMMED), np.array([0.1, 0.7]), np.array([0.3, 0.2])
    for _ in range(50_000):
        accumulator.update(y, p)
    oracle.assert_accurate(accumulator.result(), oracle.metrics(y, p))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": 1}, {"by": "labels"}])
def test_every_thread_count_gives_the_same_bits(rng, options):
    y, p = rng.lognormal(size=(2, 150_001, 20))
    if "by" in options:
        options = {"by": rng.integers(0, 1000, y.shape)}
    first, *others = (ef.evaluate(y, p, oracle.SUMMED, threads=n, **options) for n in (1, 2, 3, 16))
    assert all(other == first for other in others)


TINY = np.exp(-744.0)


@pytest.mark.parametrize(
    ("name", "y", "p", "weights"),
    [
        ("rmse", [1e-170, 3e-170], [0, 0], None),
        ("rmse", [1e-170, 3e-170], [0, 0], [1e80, 1e80]),
        ("r2", [1e-161, 2e-161, 4e-161], [1.1e-161, 2e-161, 4e-161], None),
        ("r2", [1e-161, 2e-161, 4e-161], [1e-10, 0, 0], None),
        ("mae", [0.3, 0.3], [0, 0], [TINY, TINY]),
        ("mae", [1e-200, 1e-200], [0, 0], [1e-200, 1e-200]),
        ("smape", [1.0, 1.0], [0.7, 0.7], [TINY, TINY]),
    ],
)
def test_underflow_gives_nan_and_a_warning_for_that_group(name, y, p, weights, either_path):
    def expect_warning():
        return pytest.warns(ef.UndefinedMetricWarning, match=f"{name} .*underflow")

    with expect_warning():
        assert np.isnan(getattr(ef, name)(np.array(y), np.array(p), sample_weight=weights))
    with expect_warning():
        assert np.isnan(ef.Accumulator(name).update(y, p, sample_weight=weights).result()[name])
    ones = np.ones(len(y))
    grids = [y, ones.cumsum()], [p, ones]
    weights = weights and [weights, ones]
    for options in ({"axis": 1}, {"by": [[0], [1]]}):
        with expect_warning():
            values = ef.evaluate(*grids, name, sample_weight=weights, **options)[name]
        assert np.isnan(values).tolist() == [True, False]


def test_tiny_values_that_do_not_underflow_are_scored():
    assert dict(ef.evaluate([1e-170, 3e-170], 0, ["mae", "max_error"])) == {
        "mae": 2e-170,
        "max_error": 3e-170,
    }
    assert ef.mae([2e-323, 2e-323], 0) == 2e-323
    assert ef.rmse([1e-170, 2.0], 0, sample_weight=[1, 1e-250]) == pytest.approx(2e-125)
    assert ef.rmse([1e-170], [1e-170]) == 0
