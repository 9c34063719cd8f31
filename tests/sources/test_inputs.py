"""Every kind of input gives the result of the same numbers in a plain array."""

import decimal
import itertools
import os
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr

import errfold as ef
from errfold.errors import BadValueError

Y, P = np.arange(1.0, 121), np.arange(1.0, 121)[::-1] % 17
MSE = np.mean((Y - P) ** 2)


def copy_unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)


VECTORS = {
    **{
        code: lambda a, code=code: a.astype(code)
        for code in "i1 u1 >i2 u2 i4 >u4 i8 u8 f2 >f2 f4 >f8 g O".split()
    },
    "list": np.ndarray.tolist,
    "tuple": lambda a: tuple(a.tolist()),
    "decimals": lambda a: [decimal.Decimal(value) for value in a],
    "strided": lambda a: np.repeat(a, 3)[::3],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": copy_unaligned,
    "masked": np.ma.array,
    "column": lambda a: a[:, None],
    "pandas": pd.Series,
    "pandas index": pd.Index,
    "pandas nullable": lambda a: pd.Series(a, dtype="Int64"),
    "pandas arrow": lambda a: pd.Series(a, dtype="float64[pyarrow]"),
    "pandas categorical": lambda a: pd.Series(a, dtype="category"),
    "pandas frame": pd.DataFrame,
    "polars": pl.Series,
    "polars chunked": lambda a: pl.concat([pl.Series(a[:50]), pl.Series(a[50:])], rechunk=False),
    "polars decimal": lambda a: pl.Series(a).cast(pl.Decimal(10, 2)),
    "polars int128": lambda a: pl.Series(a).cast(pl.Int128),
    "arrow": pa.array,
    "arrow chunked": lambda a: pa.chunked_array([a[:7], a[:0], a[7:]]),
    "arrow sliced": lambda a: pa.array(np.r_[0, a])[1:],
    "arrow decimal": lambda a: pa.array(a).cast(pa.decimal128(10, 2)),
    "arrow dictionary": lambda a: pa.array(a).dictionary_encode(),
    "xarray": xr.DataArray,
    "zarr": lambda a: zarr.array(a, chunks=(25,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", VECTORS)
def test_vectors(kind, either_path):
    assert ef.mse(VECTORS[kind](Y), VECTORS[kind](P)) == MSE
    assert ef.mse(Y, VECTORS[kind](P), sample_weight=np.ones(120)) == MSE


def build_mixed_columns(grid):
    return {
        str(index): column.astype(int if index % 2 else "f4") for index, column in enumerate(grid.T)
    }


GRIDS = {
    "fortran": np.asfortranarray,
    "sliced": lambda a: np.pad(a, 1)[1:-1, 1:-1],
    "lists": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "pandas mixed": lambda a: pd.DataFrame(build_mixed_columns(a)),
    "polars": lambda a: pl.DataFrame(build_mixed_columns(a)),
    "arrow": lambda a: pa.table(build_mixed_columns(a)),
    "zarr": lambda a: zarr.array(a, chunks=(7, 4)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_grids(kind, axis, either_path):
    y, p = Y.reshape(20, 6), P.reshape(20, 6)
    expected = ((y - p) ** 2).mean(axis)
    np.testing.assert_array_equal(ef.mse(GRIDS[kind](y), p, axis=axis), expected)
    np.testing.assert_array_equal(ef.mse(y, GRIDS[kind](p), axis=axis), expected)


@pytest.mark.parametrize("orders", ["CC", "FF", "CF", "FC"])
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_npy_paths_and_memmaps(tmp_path, orders, axis, either_path):
    y, p = Y.reshape(4, 5, 6), P.reshape(4, 5, 6).astype(">f4")
    paths = tmp_path / "y.npy", tmp_path / "p.npy"
    for path, array, order in zip(paths, (y, p), orders, strict=True):
        np.save(path, array.copy(order))
    expected = ((y - p) ** 2).mean(axis)
    np.testing.assert_array_equal(ef.mse(paths[0], str(paths[1]), axis=axis), expected)
    np.testing.assert_array_equal(
        ef.mse(*(np.load(path, "r") for path in paths), axis=axis), expected
    )


def test_edits_to_a_copy_on_write_map_survive(tmp_path):
    np.save(tmp_path / "y.npy", np.zeros(300_000))
    mapped = np.load(tmp_path / "y.npy", "c")
    mapped[:] = 2
    assert ef.mae(mapped, 0) == ef.mae(mapped, 0) == 2


def test_stores_are_read_once_along_their_chunks(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    y, regions = np.arange(600_000.0).reshape(600, 1000), []
    with h5py.File(tmp_path / "y.h5", "w") as file:
        stored = file.create_dataset("y", data=y, chunks=(250, 300), compression="gzip")
        read = h5py.Dataset.__getitem__
        monkeypatch.setattr(
            h5py.Dataset, "__getitem__", lambda *a: regions.append(a[1]) or read(*a)
        )
        for axis in (None, 0, 1):
            regions.clear()
            np.testing.assert_array_equal(ef.mae(stored, 0, axis=axis), y.mean(axis))
            assert all(rows.start % 250 == columns.start % 300 == 0 for rows, columns in regions)
            assert sum(y[region].size for region in regions) == y.size


def test_stores_with_crossed_chunks_stay_in_bounded_memory():
    y, p = (zarr.ones((4000, 4000), chunks=chunks) for chunks in ((4000, 100), (100, 4000)))
    y, p = ef.open_array(y, trust_fill=True), ef.open_array(p, trust_fill=True)
    tracemalloc.start()
    assert ef.mae(y, p, threads=1) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6


def test_every_half_precision_value():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    actual = ef.bias(halves, 0, axis=1, nan_policy="propagate")
    np.testing.assert_array_equal(actual, halves[:, 0].astype(float))


def test_scalars_and_booleans(either_path):
    assert ef.mae(3, 1) == ef.mae(np.float32(3), np.array(1)) == 2
    assert ef.mae([True, False, True, True], False) == 0.75
    assert ef.mae(pl.Series([True, None]), pa.array([False, True]), nan_policy="omit") == 1


def test_lists_of_torch_tensors(either_path):
    torch = pytest.importorskip("torch")
    y = torch.tensor([[1.0, 2], [3, 6]], requires_grad=True)
    for tensor in (y, y.detach(), y.bfloat16(), y.half(), y.long()):
        assert ef.mae([*tensor], 0) == ef.mae([[0, 0], [0, 0]], [*tensor]) == 3
        assert ef.mae([*tensor.ravel()], 0) == ef.mae([[*row] for row in tensor], 0) == 3
        assert ef.mae([1.0, *tensor.ravel()[1:]], 0) == ef.mae([*tensor.ravel()] * 300, 0) == 3
        assert ef.mae([1, 0], 0, sample_weight=[*tensor[0]]) == 1 / 3
    with pytest.raises(ValueError, match="rectangular"):
        ef.mae([y[0], y[1, :1]], 0)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    y = torch.tensor(Y, requires_grad=True)
    assert ef.mse(y, torch.tensor(P)) == ef.mse(y.bfloat16(), torch.tensor(P).half()) == MSE


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, pd.NA, 3], dtype="Int64"),
        pd.Series([1, pd.NA, 3], dtype=object),
        pl.Series([1, None, 3]),
        pa.array([1, None, 3]),
        [1, None, 3],
    ],
    ids=type,
)
def test_nulls(column):
    result = ef.evaluate(column, [2, 2, 4], "rmse", nan_policy="omit")
    assert (result["rmse"], result.count, result.omitted) == (1, 2, 1)
    with pytest.raises(BadValueError, match="missing") as raised:
        ef.rmse(column, [2, 2, 4])
    assert (raised.value.parameters[0], raised.value.position) == ("y_true", 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f8", "f2", "i8", "u1"])
def test_nulls_in_sliced_chunks(rng, dtype, either_path):
    values, nulls = rng.integers(0, 200, 20_000).astype(dtype), rng.random(20_000) < 0.3
    nulls[5000:9000] = False
    whole, boundaries = pa.array(values, mask=nulls), [0, 3, 3, 70, 5001, 8999, 20_000]
    column = pa.chunked_array([whole[start:stop] for start, stop in itertools.pairwise(boundaries)])
    expected = np.where(nulls, np.nan, values)
    actual = ef.evaluate(column, 0, "bias", by=np.arange(20_000), nan_policy="omit")
    np.testing.assert_array_equal(actual["bias"], expected)
    frame = pa.table({"a": column, "b": pa.chunked_array(column.chunks[::-1])})
    assert ef.mae(frame, 0, nan_policy="omit") == ef.mae(expected, 0, nan_policy="omit")
    if dtype != "f2":
        assert ef.mae(pl.from_arrow(column, rechunk=False), expected, nan_policy="omit") == 0


def test_masked_values_are_not_validated(either_path):
    y = np.ma.array([1, np.inf, 3, 9, 9], mask=[0, 1, 0, 1, 0])
    p = np.ma.array([2, 2, 4, np.nan, 0], mask=[0, 0, 0, 1, 0])
    weights = np.ma.array([1, 1, 1, 1, -1], mask=[0, 0, 0, 0, 1])
    result = ef.evaluate(y, p, ["mae", "medae"], sample_weight=weights)
    assert (*result.values(), result.count, result.omitted) == (1, 1, 2, 3)
    assert ef.mae([y[:3], y[:3]], 0) == 2


def test_xarray_weights_and_labels_align_by_name():
    y = xr.DataArray(Y[:9].reshape(3, 3), {"lat": [10, 20, 30]}, ("lat", "lon"))
    weights = xr.DataArray([1, 0, 0], {"lat": [10, 20, 30]}, "lat")
    assert ef.mae(y, 0, sample_weight=weights) == 2
    assert ef.mae(y.T, 0, sample_weight=weights) == 2
    assert ef.mae(y.T, 0, by=y.lat).tolist() == [2, 5, 8]
    with pytest.raises(ValueError, match="different labels"):
        ef.mae(y, 0, sample_weight=weights[::-1])
    assert ef.mae(y, y.T) == 0


def test_xarray_on_disk_is_not_loaded(tmp_path):
    xr.Dataset({"y": ("x", Y)}).to_zarr(tmp_path / "y.zarr", consolidated=False)
    y = xr.open_zarr(tmp_path / "y.zarr", chunks=None, consolidated=False).y
    assert ef.mse(y, P) == MSE
    assert not y.variable._in_memory


LARGE = {
    "strided": lambda a: (a[::2], a[1::2], {}),
    "fortran beside c": lambda a: (a.reshape(4000, -1), a.reshape(-1, 4000).T, {}),
    "masked": lambda a: (np.ma.array(a, mask=np.broadcast_to(False, a.shape)), 1.0, {}),
    "broadcast weights": lambda a: (
        a.reshape(-1, 100),
        1,
        {"sample_weight": np.ones((1, 100)), "axis": 0},
    ),
    "chunked arrow": lambda a: (pa.chunked_array(np.split(a, 1000)), a, {}),
    "labels": lambda a: (a, a, {"by": a}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LARGE)
def test_no_input_is_copied_in_full(kind):
    y, p, options = LARGE[kind](np.ones(24_000_000))
    ef.evaluate(y, p, **options)
    tracemalloc.start()
    ef.evaluate(y, p, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_progress_goes_to_stderr(capsys):
    ef.evaluate(np.ones(500_000), 2, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err


@pytest.mark.slow
@pytest.mark.parametrize("step", [-1, 2, 3, 9])
def test_strided_vectors(rng, step):
    y, p = rng.random((2, 400_000))[:, ::step]
    names, copies = ["rmse", "r2", "wrmse_closest"], (y.copy(), p.copy())
    expected = pytest.approx(dict(ef.evaluate(*copies, names)), rel=1e-13)
    assert ef.evaluate(y, p, names) == expected == ef.evaluate(y, p, names, progress=True)
    assert ef.evaluate(*copies, names) == expected  # and not with the strided kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"by": np.arange(700_000) % 3}, {"by": np.arange(700_000) // 50}]
)
def test_nulls_and_segments_match_nan(rng, options):
    y, p = rng.integers(1, 99, (2, 700_003)).astype(float)
    nulls = rng.random((2, y.size)) < 0.1
    y[nulls[0]] = np.inf  # the value under a null must be ignored
    columns = [
        pa.array(values, mask=mask)[3:]
        for values, mask in zip((y, p.astype("i4")), nulls, strict=True)
    ]
    columns[0] = pa.chunked_array([columns[0][:300_001], columns[0][300_001:]])
    plain = np.where(nulls, np.nan, [y, p])[:, 3:]
    options = {"metrics": ["mae", "r2"], "nan_policy": "omit", **options}
    result, expected = ef.evaluate(*columns, **options), ef.evaluate(*plain, **options)
    np.testing.assert_allclose([*result.values()], [*expected.values()], rtol=1e-11)
    np.testing.assert_array_equal(result.omitted, expected.omitted)
    with pytest.raises(BadValueError) as raised:
        ef.mae(*columns)
    assert raised.value.position == np.isnan(plain).any(axis=0).argmax()


@pytest.mark.parametrize("invalid_item", ["1.5", 2**53 + 1, 1j, np.complex128(1j), [1.0]])
def test_one_invalid_item_in_a_long_list_of_floats(invalid_item):
    assert ef.bias([0.5] * 5000 + [True, 2], 0.0) == 2503 / 5002
    with pytest.raises((ValueError, TypeError), match="y_true"):
        ef.bias([0.5] * 1000 + [invalid_item], 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["i8", "u8", ">i8"])
def test_64_bit_integers_are_read_exactly_or_raise(dtype):
    minimum, maximum = np.iinfo(dtype).min, np.iinfo(dtype).max
    candidates = {
        sign * ((high << shift) + low)
        for sign, high, low in itertools.product((1, -1), (1, 2**31 - 1, 2**53 - 1), (-1, 0, 1))
        for shift in (0, 1, 11, 31, 32, 53, 63, 64)
    }
    for value in (integer for integer in candidates if minimum <= integer <= maximum):
        y = np.full(16, value, dtype)
        if float(value) == value:
            assert ef.bias(y, np.zeros(16)) == pytest.approx(value, rel=1e-15)
            assert ef.mae(y, np.full(16, float(value))) == 0
        else:
            with pytest.raises(BadValueError, match="round"):
                ef.mae(y, np.zeros(16))


@pytest.mark.slow
@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}])
def test_every_float16_with_and_without_hardware_conversion(python, processor):
    script = """
        import numpy as np
        import errfold as ef

        y = np.arange(1 << 16, dtype="u2").view("f2")[:, None]
        read = ef.bias(y, 0.0, axis=1, nan_policy="propagate")
        print(np.array_equal(read, y[:, 0], equal_nan=True))
        """
    assert python(script, env=os.environ | processor) == "True"
