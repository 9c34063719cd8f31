"""A float label that arrives in two precisions never becomes two groups."""

import numpy as np
import polars as pl
import pytest
import xarray as xr

import errfold as ef
from errfold.errors import InputError

DTYPE_ORDERS = [("float32", "float64"), ("float64", "float32")]


def make_chunk(latitudes, dtype):
    coordinates = {"lat": np.array(latitudes, dtype)}
    return xr.DataArray(np.ones((3, len(latitudes))), dims=("time", "lat"), coords=coordinates)


@pytest.mark.parametrize(("first_dtype", "second_dtype"), DTYPE_ORDERS)
def test_a_chunk_with_rounded_labels_raises_and_is_not_added(first_dtype, second_dtype):
    accumulator = ef.Accumulator("mae")
    accumulator.update(make_chunk([0.1, 0.2], first_dtype), 0, by="lat")
    with pytest.raises(InputError, match="float32"):
        accumulator.update(make_chunk([0.1, 0.2], second_dtype), 0, by="lat")
    accumulator.update(make_chunk([0.1, 0.2], first_dtype), 0, by="lat")
    assert accumulator.result().count.tolist() == [6, 6]


@pytest.mark.parametrize("dtypes", DTYPE_ORDERS)
def test_a_checkpoint_keeps_the_precision_of_its_labels(tmp_path, dtypes):
    for dtype in dtypes:
        accumulator = ef.Accumulator("mae")
        accumulator.update([1.0, 2.0], 0, by=np.array([0.1, 0.2], dtype))
        accumulator.save(tmp_path / dtype)
    first, second = (ef.Accumulator.load(tmp_path / dtype) for dtype in dtypes)
    with pytest.raises(InputError, match="float32"):
        first.merge(second)


@pytest.mark.parametrize("dtypes", DTYPE_ORDERS)
def test_labels_that_are_exact_in_both_precisions_match(dtypes):
    accumulator = ef.Accumulator("mae")
    for dtype in dtypes:
        accumulator.update(make_chunk([0.25, 0.5], dtype), 0, by="lat")
    assert accumulator.result().count.tolist() == [6, 6]


def test_close_labels_of_one_precision_stay_distinct():
    accumulator = ef.Accumulator("mae")
    for latitude in (0.5, 0.5 + 1e-12):
        accumulator.update(make_chunk([latitude], "float64"), 0, by="lat")
    assert accumulator.result().count.tolist() == [3, 3]


@pytest.mark.parametrize("threads", [1, 2])
def test_files_with_rounded_labels_raise(tmp_path, threads):
    for dtype in ("float32", "float64"):
        columns = {"lat": np.array([0.1, 0.2], dtype), "y": 1.0, "p": 2.0}
        pl.DataFrame(columns).write_parquet(tmp_path / f"{dtype}.parquet")
    with pytest.raises(InputError, match="float32"):
        ef.evaluate_table(tmp_path, "y", "p", "mae", by="lat", threads=threads)
