"""Long vectors, whose partitions are taken by threads that stay awake between calls."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import errfold as ef
from errfold.engine import parallel_vectors
from errfold.kernels import work_queue


@pytest.fixture(autouse=True)
def short_jobs(set_options):
    set_options(max_vector_job=300_000)


@pytest.mark.parametrize(
    ("value_count", "limit"), [(40, 500), (2, 7), (2, None), (400, 1000), (2, 0)]
)
def test_sums_and_positions_do_not_depend_on_threads(rng, value_count, limit):
    y, p = rng.integers(0, value_count, (2, 1_000_003)).astype(float)
    with warnings.catch_warnings(action="ignore"):
        results = [ef.evaluate(y, p, threads=n, max_indices=limit) for n in (1, 2, 3, 2)]
    assert results[0]["mae"] == abs(y - p).sum() / y.size
    for result in results:
        assert dict(result) == dict(results[0])
        assert np.array_equal(result.undefined["smape"].indices, np.flatnonzero(y + p == 0)[:limit])


@pytest.mark.slow
def test_loops_on_several_threads_at_once(rng):
    y, p = rng.integers(0, 1000, (2, 400_000)).astype(float)
    sums = np.append(0, abs(y - p).cumsum())

    def list_wrong_calls(seed):
        edges = np.random.default_rng(seed).integers([0, 200_000], [150_000, 400_000], (1500, 2))
        return [(a, b) for a, b in edges if ef.mae(y[a:b], p[a:b]) != (sums[b] - sums[a]) / (b - a)]

    assert list_wrong_calls(0) == []
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(list_wrong_calls, range(3))] == [[]] * 3


def test_a_failure_in_any_partition_is_explained_and_affects_no_later_call():
    prices = np.array([1.0, 2.0])
    priced = ef.Metric("priced", lambda y, p: prices[int(y)])
    for position in (0, 250_000, 280_000, 899_999):
        y = np.ones(900_000)
        assert priced(y, y) == 2
        y[position] = 5
        with pytest.raises(ValueError, match=f"position {position}.*IndexError"):
            priced(y, y)
        y[position] = np.nan
        with pytest.raises(ValueError, match=f"position {position}"):
            ef.mae(y, y)


@pytest.mark.slow
def test_no_input_is_kept_alive():
    y = np.ones(900_000)
    assert ef.bias(y, y) == 0
    reference = weakref.ref(y)
    del y
    gc.collect()
    assert reference() is None


def test_ctrl_c_while_a_partition_is_unfinished_affects_no_later_call(monkeypatch):
    def interrupted(self, job, role):
        if role == parallel_vectors.PUBLISH:
            job[-1][[work_queue.DONE, work_queue.UNCLAIMED]] = 0, -1  # an unusable queue
            raise KeyboardInterrupt

    y = np.ones(900_000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parallel_vectors.ParallelRunner, "_run_kernel", interrupted)
        ef.mse(y, 3 * y, threads=1)
    assert ef.mse(y, 3 * y, threads=1) == 4
