"""Other libraries' arrays are read with their semantics or raise, and never out of bounds."""

import decimal
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import astropy.table
import astropy.units
import dask
import dask.array as da
import dask.dataframe as dd
import netCDF4
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from astropy.utils.masked import Masked
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef
import errfold.sklearn
from errfold.errors import BadValueError, InputError
from errfold.sources.arrays import open_column


def test_no_address_is_pickled():
    column = pa.chunked_array([np.arange(10_000.0), np.arange(10_000.0, 20_000)])
    address = column.chunk(0).buffers()[1].address
    stored = pickle.dumps(open_column("p", column))
    assert address.to_bytes(8, "little") not in stored
    del column
    assert pickle.loads(stored)[(slice(9_999, 10_001),)].tolist() == [9_999, 10_000]


def test_chunked_columns_reach_other_processes():
    halves = [np.ones(10_000), np.full(10_000, 3.0)]
    labels = pl.Series(["a", "b"] * 10_000, dtype=pl.Enum(["b", "a"]))
    with dask.config.set(scheduler="processes", num_workers=1):
        assert ef.mae(da.zeros(20_000, chunks=12_000), pa.chunked_array(halves)) == 2
        column = pl.concat(map(pl.Series, halves), rechunk=False)
        result = ef.evaluate(da.zeros(20_000), column, "mae", by=labels)
    assert (result.groups.tolist(), result["mae"].tolist()) == (["b", "a"], [2, 2])


@pytest.mark.parametrize("size", [10, 2000])
@pytest.mark.parametrize("chunks", [1000, 300])
@pytest.mark.parametrize("argument", ["by", "y_pred", "sample_weight"])
def test_a_block_of_another_length_than_declared(argument, chunks, size):
    misdeclared = da.from_delayed(dask.delayed(np.ones)(size), (1000,), float)
    with pytest.raises(InputError, match=rf"{argument}.*\({size},\)"):
        ef.mae(da.ones(1000, chunks=chunks), **{"y_pred": 0, argument: misdeclared})


def test_a_store_that_shrinks(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "y.h5", "w") as file:
        stored = file.create_dataset("y", data=np.ones(1000), maxshape=(None,))
        source = open_column("y_true", stored)
        stored.resize((10,))
        with pytest.raises(InputError, match="changed"):
            ef.mae(source, 0, by=np.arange(1000))


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_netcdf_is_read_by_one_thread_at_a_time(tmp_path, rng, form):
    values = rng.random((16, 500, 500), np.float32)
    with netCDF4.Dataset(tmp_path / "grid.nc", "w", format=form) as file:
        for name, length in zip("tyx", values.shape, strict=True):
            file.createDimension(name, length)
        for name in "ab":
            file.createVariable(name, "f4", tuple("tyx"))[:] = values
    with (
        netCDF4.Dataset(file_name := tmp_path / "grid.nc") as file,
        xr.open_dataset(file_name) as grid,
    ):
        pairs = [(file["a"], file["b"]), (file["a"], grid["b"])] * 2
        with ThreadPoolExecutor(4) as pool:
            assert [*pool.map(lambda pair: ef.mae(*pair, threads=4), pairs)] == [0] * 4


class TestDaskFrames:
    @pytest.fixture
    def merged(self, rng):
        frame = pd.DataFrame({"k": np.arange(1000), "y": rng.random(1000)})
        other = frame.rename(columns={"y": "p"}).assign(big=frame.y > 0.5)
        return dd.from_pandas(frame, 7).merge(dd.from_pandas(other, 3), on="k")

    @pytest.mark.slow
    def test_columns_of_a_merge_are_computed_together(self, merged):
        assert ef.mae(merged.y, merged.p) == ef.medae(merged.y, merged.p) == 0
        assert ef.max_error(merged.y.cumsum(), merged.p.cumsum()) == 0
        assert errfold.sklearn.mean_absolute_error(merged.y, merged.p, sample_weight=merged.k) == 0
        assert ef.max_error(merged.y, 0, by=merged.big)[0] <= 0.5
        assert ef.Accumulator("mae").update(merged.y, merged.p).result()["mae"] == 0
        assert ef.naive_scale(merged.y > 0.5, series=merged.big).mae.tolist() == [0, 0]

    def test_arrays_are_computed_together(self):
        noise = da.zeros(100, chunks=10).map_blocks(
            lambda block: np.random.default_rng().random(10)
        )
        assert ef.mae(noise + 1, 1 + noise) == 0

    def test_indexes_must_agree(self):
        series = pd.Series(np.arange(10.0))
        lazy, backwards = dd.from_pandas(series, 3), dd.from_pandas(series[::-1], 2, sort=False)
        for other in (backwards, series[::-1]):
            with pytest.raises(InputError, match="labels"):
                ef.mae(lazy, other)
        assert ef.mae(lazy, dd.from_pandas(series + 1, 4)) == ef.mae(series + 1, lazy) == 1
        assert errfold.sklearn.mean_absolute_error(lazy, backwards) == 5

    def test_scalars_and_the_index(self):
        lazy = dd.from_pandas(pd.Series([1.0, 2, 6], [7, 7, 8]), 2)
        assert ef.mae(lazy, lazy.mean()) == ef.mae([1, 2, 6], da.full(4, 3.0).mean()) == 2
        assert ef.mae(lazy, 0, by=lazy.index).tolist() == [1.5, 6]


FRAMES = [pd.DataFrame, pl.DataFrame, pa.table, lambda c: dd.from_pandas(pd.DataFrame(c), 1)]


@pytest.mark.parametrize("first", FRAMES)
@pytest.mark.parametrize("second", FRAMES)
def test_columns_in_another_order_raise(first, second):
    columns = {"a": [1.0, 2], "b": [10.0, 20]}
    assert ef.mae(first(columns), second(columns)) == 0
    with pytest.raises(InputError, match="axis 1"):
        ef.mae(first(columns), second(dict(reversed(columns.items()))))


def test_equal_instants_in_two_zones():
    times = pd.date_range("2024-01-01", periods=3, tz="UTC")
    assert (
        ef.mae(pd.Series([1, 2, 3], times), pd.Series(2, times.tz_convert("Asia/Tokyo"))) == 2 / 3
    )
    with pytest.raises(InputError, match="labels"):
        ef.mae(pd.Series(1, times), pd.Series(2, times.tz_localize(None)))


KILOMETRES = {
    "astropy": lambda values: values * astropy.units.km,
    "pint": lambda values: pint.Quantity(values, "km"),
    "column": lambda values: astropy.table.Column(values, unit="km"),
    "rows": lambda values: [values * astropy.units.km],
    "items": lambda values: list(values * astropy.units.km),
    "pint items": lambda values: list(pint.Quantity(values, "km")),
    "xarray": lambda values: xr.DataArray(xr.Variable("x", pint.Quantity(values, "km"))),
}


@pytest.mark.parametrize("kind", KILOMETRES)
def test_quantities_with_units_raise(kind, either_path):
    quantity = KILOMETRES[kind](np.array([1.0, 2]))
    for call in (lambda: ef.mae(quantity, 0), lambda: ef.naive_scale(quantity)):
        with pytest.raises(ValueError, match=r"has the unit (km|kilometer).*to_value"):
            call()


def test_masks_of_any_library_and_at_any_depth(either_path):
    values, mask = np.array([1.0, 100, 3]), np.array([False, True, False])
    plain = np.ma.array(values, mask=mask)
    wrappers = Masked(values, mask), astropy.table.MaskedColumn(values, mask=mask)
    for masked in (*wrappers, [[plain], [plain]], [[[2, 2, 2]], [plain]], [Masked(values, mask)]):
        assert ef.mae(masked, 0) == 2
    assert ef.evaluate([[1, 1, 1]], 0, by=[plain]).groups[:2].tolist() == [1, 3]
    assert ef.mae(values * astropy.units.dimensionless_unscaled, values) == 0


@given(
    st.lists(st.integers(-(10**15), 10**15), min_size=1, max_size=20),
    st.sampled_from([0, 2, 9, 18]),
)
def test_decimals_become_the_nearest_floats(units, scale):
    for factor in (1, 10**9 + 7) if scale == 18 else (1,):
        prices = [decimal.Decimal(each * factor).scaleb(-scale) for each in units]
        columns = (
            pa.array(prices, pa.decimal128(38, scale)),
            pl.Series(prices, dtype=pl.Decimal(38, scale)),
        )
        for column in columns:
            assert ef.max_error(column, [*map(float, prices)]) == 0


@pytest.mark.parametrize(
    "convert", [list, pa.array, pl.Series, pd.Series, lambda items: [*map(Fraction, items)]]
)
def test_a_decimal_integer_that_would_round_raises(convert):
    with pytest.raises(BadValueError, match=f"{2**53 + 1}.*position 1"):
        ef.mae(convert([decimal.Decimal(1), decimal.Decimal(2**53 + 1)]), 0)


def test_half_precision_with_denormals_flushed(python):
    script = """
        import ctypes, ctypes.util, platform, sys
        import numpy as np
        import errfold as ef

        halves, tiny = np.full(100, 1e-5, np.float16), sys.float_info.min
        expected = float(halves[0])
        ef.mae(halves, 0)
        if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
            libm, state = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
            libm.fegetenv(state)
            state[7] |= 0x8040  # as a library built with -ffast-math does
            libm.fesetenv(state)
            assert tiny / 2 == 0
        print(ef.mae(halves, 0) == expected)
        """
    assert python(script) == "True"


def test_a_sharded_jax_array(python):
    script = """
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, numpy as np
        import errfold as ef

        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",))
        where = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
        print(ef.mae(jax.device_put(np.arange(4.0), where), 0))
        """
    assert python(script) == "1.5"


def test_errors_name_the_type_of_a_non_array(tmp_path):
    np.savez(tmp_path / "both.npz", y=np.ones(2))
    grid = xr.DataArray(np.ones(2), {"lead": [1, 2]})
    for arguments, options, cause in [
        ((scipy.sparse.eye(2).tocsr(), np.eye(2)), {}, "y_true is a sparse csr_matrix"),
        (([1, 1], np.load(tmp_path / "both.npz")), {}, "y_pred is a NpzFile.*pass one"),
        ((iter([1, 2]), 0), {}, "list_iterator, which is not an array"),
        ((grid, 0), {"by": "laed"}, "by names an unknown coordinate 'laed'.*'lead'"),
        (([1, 2], 0), {"sample_weight": pl.Series(["a", "b"])}, "sample_weight must hold real"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ef.mae(*arguments, **options)


def test_buffers_do_not_accumulate_with_column_names():
    column = pa.array(np.ones(260_000), mask=np.arange(260_000) == 5)
    tracemalloc.start()
    for number in range(100):
        table = pa.table({"y": np.zeros(260_000), f"model {number}": column})
        ef.evaluate_table(table, "y", f"model {number}", "mae", nan_policy="omit")
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 50e6


@pytest.mark.slow
def test_memory_is_independent_of_the_column_count():
    column = pa.array(np.ones(260_000), mask=np.arange(260_000) == 5)
    table = pa.table(dict.fromkeys(map(str, range(300)), column))
    ef.evaluate_table(table[:10], "0", ["1", "2"], "mae", nan_policy="omit")
    tracemalloc.start()
    scores = ef.evaluate_table(table, "0", table.column_names[1:], "mae", nan_policy="omit")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 80e6, set(scores["omitted"].to_pylist())) == (True, {1})


@pytest.mark.slow
def test_one_long_text_in_a_list():
    labels = ["a"] * 1_000_000 + ["b" * 2000]
    tracemalloc.start()
    assert ef.evaluate(np.ones(len(labels)), 0, by=labels).count.tolist() == [1_000_000, 1]
    with pytest.raises(ValueError, match="holds text"):
        ef.mae([1.0] * 1_000_000 + labels[-1:], 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
