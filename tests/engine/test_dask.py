"""Dask collections, on a real cluster of worker processes."""

import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import errfold as ef
from errfold.errors import BadValueError

RNG = np.random.default_rng(0)
Y, P = RNG.integers(0, 9, (2, 60, 14)) / 7
PERCENTILES = ["medae", "p90ae", "p90ae_approx"]

pytestmark = pytest.mark.filterwarnings("ignore::errfold.UndefinedMetricWarning")


@pytest.fixture(scope="module", autouse=True)
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


def assert_same_result(result, expected):
    for name in expected:
        np.testing.assert_allclose(
            result[name], expected[name], rtol=1e-12, atol=1e-14, strict=True
        )
    np.testing.assert_equal((result.count, result.groups), (expected.count, expected.groups))
    np.testing.assert_equal(dict(result.undefined), dict(expected.undefined))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_indices": 5},
        {"axis": 0},
        {"axis": 1},
        {"by": RNG.integers(0, 5, (60, 1)), "series": RNG.choice(["a", "b"], (1, 14))},
    ],
    ids=lambda options: ",".join(options),
)
def test_unaligned_chunks_give_the_local_result(options):
    names = oracle.SUMMED + PERCENTILES
    lazy = {
        name: da.from_array(value, 9) if name == "by" else value for name, value in options.items()
    }
    result = ef.evaluate(da.from_array(Y, (25, 5)), da.from_array(P, (16, 8)), names, **lazy)
    assert_same_result(result, ef.evaluate(Y, P, names, **options))


def test_lag_weights_and_local_operands():
    y, p, points = Y.ravel(), P.ravel(), RNG.random(Y.size)
    result = ef.evaluate(
        da.from_array(y[:, None], 23), p, oracle.LAGGED, lag_points=da.from_array(points, 400)
    )
    oracle.assert_accurate(result, oracle.lagged(y, p, points))
    labels = pd.Series(RNG.choice(["a", "b", None], y.size), dtype="string")
    assert_same_result(
        ef.evaluate(da.from_array(y, 300), 0.5, by=labels), ef.evaluate(y, 0.5, by=labels)
    )


def test_xarray_masks_and_an_accumulator():
    y = xr.DataArray(Y, dims=("time", "station")).chunk(time=20)
    weights = xr.DataArray(P[0], dims="station")
    assert_same_result(
        ef.evaluate(y, P, sample_weight=weights), ef.evaluate(Y, P, sample_weight=P[:1])
    )
    masked = np.ma.masked_less(Y, 0.3)
    accumulator = ef.Accumulator(axis=0).update(da.from_array(masked[:30], 10), P[:30])
    assert_same_result(
        accumulator.update(masked[30:], P[30:]).result(), ef.evaluate(masked, P, axis=0)
    )


def test_the_client_is_warned_once():
    with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
        ef.smape(da.zeros(100, chunks=10), 0)
    assert [(record.message.count, record.filename) for record in caught] == [(100, __file__)]


def test_the_error_has_the_first_invalid_position():
    y = Y.copy()
    y[9, 0] = y[0, 13] = y[50, 3] = np.nan
    with pytest.raises(BadValueError) as caught:
        ef.mae(da.from_array(y, (10, 5)), P)
    assert caught.value.position == 13


def test_frames():
    frame = pd.DataFrame({"y": Y.ravel(), "p": P.ravel(), "id": RNG.choice(["a", "b"], Y.size)})
    lazy = dd.from_pandas(frame, npartitions=10)
    for by in (None, "id"):
        result, expected = (
            ef.evaluate_table(table[table.y > 0.5], "y", "p", ["mae", *PERCENTILES], by=by)
            for table in (lazy, frame)
        )
        pd.testing.assert_frame_equal(result, expected, rtol=1e-12, check_dtype=False)
    assert ef.mae(lazy.y, lazy.p) == pytest.approx(ef.mae(Y, P))


@pytest.mark.slow
def test_a_worker_is_lost_mid_run(tmp_path):
    marker = tmp_path / "exited"

    def exit_once(block, block_id=None):
        if block_id == (7, 0) and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    y = da.from_array(Y, (5, 14)).map_blocks(exit_once, meta=Y[:0])
    assert_same_result(ef.evaluate(y, P), ef.evaluate(Y, P))
    assert marker.exists()


@pytest.mark.slow
def test_workers_start_no_errfold_threads(client):
    def list_errfold_threads():
        import threading

        return [
            thread.name for thread in threading.enumerate() if thread.name.startswith("errfold")
        ]

    assert ef.medae(da.ones(6_000_000, chunks=3_000_000), 0) == 1
    assert not any(client.run(list_errfold_threads).values())
