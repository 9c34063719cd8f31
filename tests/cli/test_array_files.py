import os
import sys
import tempfile

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def open_hdf5(*arguments, **options):
    return pytest.importorskip("h5py").File(*arguments, **options)


def write_hdf5(path, **arrays):
    with open_hdf5(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=(2, 3), compression="gzip")


def write_contiguous(path, **arrays):
    with open_hdf5(path, "w", userblock_size=512) as file:
        file.update(arrays)


def write_zarr(path, **arrays):
    group = zarr.open_group(path, mode="w")
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(2, 3))


def build_dataset(arrays):
    return xr.Dataset({name: (("time", "x"), array) for name, array in arrays.items()})


WRITERS = {
    "plain.npz": np.savez,
    "compressed.npz": np.savez_compressed,
    "chunked.h5": write_hdf5,
    "contiguous.hdf5": write_contiguous,
    "four.nc": lambda path, **arrays: build_dataset(arrays).to_netcdf(path),
    "three.nc": lambda path, **arrays: build_dataset(arrays).to_netcdf(
        path, format="NETCDF3_64BIT"
    ),
    "plain.zarr": write_zarr,
    "named.zarr": lambda path, **arrays: build_dataset(arrays).to_zarr(path),
    "old": lambda path, **arrays: build_dataset(arrays).to_zarr(path, zarr_format=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", WRITERS)
def test_named_arrays_of_every_format(get_rows, get_error, rng, either_path, path):
    y, a, b, w, shop = rng.integers(1, 4, (5, 12, 9), np.int32)
    WRITERS[path](path, y=np.asfortranarray(y), m_a=a.astype(">f4"), m_b=b, m_w=w, shop=shop)
    WRITERS[path](f"other_{path}", y=b)
    command = ["score", path, "--true", "y", "--pred", "m_*", "--sample-weight", "m_w"]
    assert sorted(get_rows(*command, "--by", "shop", only="shop model mae")) == [
        (value, name, (w * abs(y - p))[shop == value].sum() / w[shop == value].sum())
        for value in (1, 2, 3)
        for name, p in (("m_a", a), ("m_b", b))
    ]
    rows = get_rows("score", path, f"other_{path}", "--true", "y", "--axis", "0", only="model bias")
    assert rows == [(f"other_{path}".split(".")[0], value) for value in (y - b).sum(0) / 12]
    assert "holds 5 arrays: name one with --true" in get_error("score", path, f"other_{path}")
    assert "nearest is 'shop'" in get_error("score", path, "--true", "y", "--pred", "shops")
    assert "--pred names the true values" in get_error("score", path, "--true", "y", "--pred", "y")


@pytest.mark.parametrize(
    "path", ["plain.npz", "compressed.npz", "chunked.h5", "four.nc", "three.nc"]
)
def test_a_truncated_file_raises(run_cli, get_error, rng, path):
    WRITERS[path](path, y=rng.random((40, 30)), p=rng.random((40, 30)))
    os.truncate(path, os.path.getsize(path) - 400)
    assert path in get_error("score", path, "--true", "y", "--pred", "p")


def test_decompressed_arrays_are_removed(run_cli, get_error, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    np.savez_compressed("a.npz", y=[1.0], p=[np.nan], objects=np.array([{}]))
    assert "'p' in a.npz is missing" in get_error("score", "a.npz", "--true", "y", "--pred", "p")
    assert "pickled" in get_error("score", "a.npz", "--true", "y", "--pred", "objects")
    assert not os.listdir(tempfile.tempdir)


def test_two_files_with_both_truth_and_prediction_raise(run_cli, get_error):
    for month in ("jan", "feb"):
        np.savez(month, y=[1], p=[2])
    assert "errfold merge" in get_error("score", "jan.npz", "feb.npz", "--true", "y", "--pred", "p")


@pytest.mark.parametrize(
    ("path", "module", "extra"),
    [("chunked.h5", "h5py", "hdf5"), ("four.nc", "netCDF4", "netcdf"), ("old", "zarr", "zarr")],
)
def test_a_missing_library_names_its_extra(run_cli, get_error, monkeypatch, path, module, extra):
    WRITERS[path](path, y=np.ones((2, 3)))
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "errfold[{extra}]"' in get_error("score", path, path)


class TestSeveralFiles:
    def test_each_is_a_model(self, get_rows):
        np.save("naive.npy", np.zeros((2, 2)))
        command = ["score", "true.npy", "pred.npy", "naive.npy", "--metrics", "mae"]
        rows = get_rows(*command, "--baseline", "naive", only="model mae mae_skill")
        assert rows == [("pred", 5, pytest.approx(-1 / 9)), ("naive", 4.5, 0)]
        assert get_rows(*command, "--names", "x,y", only="model") == [("x",), ("y",)]

    def test_equal_file_names_are_disambiguated(self, get_rows):
        for name in ("ets", "lgbm"):
            os.mkdir(name)
            np.savez(f"{name}/out.npz", a=np.ones((2, 2)), b=np.ones((2, 2)))
        command = ["score", "true.npy", "ets/out.npz", "lgbm/out.npz", "--pred"]
        assert get_rows(*command, "a", only="model") == [("ets",), ("lgbm",)]
        assert get_rows(*command, "*", only="model")[1:3] == [("ets:b",), ("lgbm:a",)]

    def test_invalid_arguments(self, get_error):
        assert "given twice" in get_error("score", "true.npy", "pred.npy", "./pred.npy")
        assert "both the truth and a prediction" in get_error("score", "true.npy", "./true.npy")
        assert "1 different names" in get_error("score", "true.npy", "pred.npy", "--names", "a,b")
        assert "beside a table" in get_error("score", "true.npy", "table.parquet")
        assert "is one array" in get_error("score", "true.npy", "pred.npy", "--pred", "a")


class TestRaw:
    RAW = ("score", "y.bin", "p.dat", "--dtype")

    @pytest.fixture(autouse=True)
    def input_files(self, run_cli):
        np.arange(6, dtype=">i2").tofile("y.bin")
        np.ones(6, ">i2").tofile("p.dat")

    def test_types_and_shapes(self, get_rows, either_path):
        assert get_rows(*self.RAW, ">i2", only="model count bias") == [("p", 6, 1.5)]
        for shape in ("2,3", "2,-1"):
            assert get_rows(*self.RAW, ">i2", "--shape", shape, "--axis", "1", only="bias") == [
                (0,),
                (3,),
            ]
        np.full(6, 0.5, "f4").tofile("p.dat")
        assert get_rows(*self.RAW, ">i2,float32", "--sample-weight", "y.bin", only="bias") == [
            (47.5 / 15,)
        ]

    def test_a_raw_prediction_takes_the_shape_of_the_truth(self, get_rows):
        np.array([1.0, 9, 4, 4]).tofile("p.dat")
        assert get_rows("score", "true.npy", "p.dat", "--dtype", "f8", only="mae") == [(0.5,)]
        np.repeat([1.0, 3], 4).tofile("p.dat")
        members = ["--ensemble", "--pred-axis", "0"]
        assert get_rows("score", "true.npy", "p.dat", "--dtype", "f8", *members, only="bias") == [
            (2.5,)
        ]

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            (["f8"], "y.bin has 12 bytes, but float64 takes a positive multiple of 8"),
            (["i2", "--shape", "2,2"], "int16 of the shape (2, 2) takes 8"),
            (["i2", "--shape", "4,-1"], "a positive multiple of 8"),
            ([">i2,i1"], "p.dat has 12 bytes, but int8 of the shape (6,) takes 6"),
            (["complex64"], "not a type of real numbers"),
            (["flaot32"], "not a type of real numbers"),
            (["i2", "--shape", "2x3"], "not a shape"),
        ],
    )
    def test_invalid_arguments(self, get_error, options, cause):
        assert cause in get_error(*self.RAW, *options)

    def test_the_shape_is_that_of_the_truth(self, get_rows, get_error):
        np.ones(12, ">i2").tofile("p.dat")
        assert get_rows(*self.RAW, ">i2", "--shape", "2,-1", "--ensemble", only="bias") == [(1.5,)]
        message = get_error("score", "true.npy", "p.dat", "--dtype", "i2", "--shape", "4,-1")
        assert "but true.npy has the shape (2, 2)" in message

    @pytest.mark.slow
    @pytest.mark.parametrize("kind", ["f4", "f8", "i2", "i4"])
    @pytest.mark.parametrize("is_round", [True, False])
    def test_the_wrong_byte_order_is_detected(self, get_rows, get_error, rng, kind, is_round):
        values = rng.normal(280, 9, 500).round(0 if is_round else 9).astype(kind)
        values[::2] = 1e30 if kind[0] == "f" else -9999
        values.tofile("y.bin")
        values.tofile("p.dat")
        assert get_rows(*self.RAW, kind, only="mae") == [(0,)]
        values.byteswap().tofile("p.dat")
        other = values.dtype.newbyteorder().str
        assert f"pass --dtype '{other}'" in get_error(*self.RAW, kind)
        assert get_rows(*self.RAW, f"{kind},{other}", only="mae") == [(0,)]
        np.full(500, 1, other).tofile("p.dat")
        assert get_rows(*self.RAW, values.dtype.str, "--metrics", "mae", only="count") == [(500,)]

    def test_a_header_is_skipped(self, get_rows, get_error):
        with open("y.bin", "wb") as file:
            file.write(b"odd" + np.arange(6, dtype=">i2").tobytes())
        assert get_rows(*self.RAW, ">i2", "--offset", "3,0", only="count bias") == [(6, 1.5)]
        assert "p.dat has 9 bytes after --offset" in get_error(*self.RAW, ">i2", "--offset", "3")
        assert "has 0 bytes after --offset" in get_error(*self.RAW, ">i2", "--offset", "99")
        assert "needs --dtype" in get_error("score", "true.npy", "pred.npy", "--offset", "8")

    def test_nothing_is_read_as_raw_by_mistake(self, get_error):
        assert "need --dtype" in get_error(*self.RAW[:3])
        assert "--dtype is for" in get_error("score", "true.npy", "pred.npy", "--dtype", "f4")
        assert "beside a table" in get_error("score", "y.bin", "table.parquet", "--dtype", "u1")
        os.rename("true.npy", "y.bin")
        assert "not raw numbers, but .npy" in get_error(*self.RAW, "f8")


class TestCFDecoding:
    COMMAND = ("score", "a.nc", "--true", "y", "--pred", "p", "--nan-policy", "omit_true")

    @pytest.mark.parametrize(
        ("kind", "stored", "attributes", "decoded"),
        [
            (
                "i2",
                [2, -9, 4],
                {"_FillValue": -9, "scale_factor": 0.5, "add_offset": 10.0},
                [11, 12],
            ),
            ("f4", [1, 1e20, 3], {"missing_value": 1e20}, [1, 3]),
            ("f4", [1, 9.969209968386869e36, 3], {}, [1, 3]),
            ("i1", [-2, -1, 3], {"_FillValue": -1, "_Unsigned": "true"}, [254, 3]),
            ("u1", [255, 0, 3], {}, [255, 0, 3]),
            ("i2", [1, 250, 9], {"valid_range": np.int16([0, 9]), "scale_factor": 2.0}, [2, 18]),
            ("i2", [1, 250, 9], {"valid_max": 10.0, "scale_factor": 2.0}, [2]),
        ],
    )
    @pytest.mark.filterwarnings("ignore:WARNING")
    def test_netcdf(self, get_rows, kind, stored, attributes, decoded):
        if kind == "u1":  # no fill value marks its unwritten data, so the chunk index is checked
            pytest.importorskip("h5py")
        with netCDF4.Dataset("a.nc", "w") as file:
            file.createDimension("x", 3)
            file.createVariable("p", "f8", "x")[:] = 0
            y = file.createVariable("y", kind, "x", fill_value=attributes.get("_FillValue"))
            y[:] = stored
            y.setncatts({name: value for name, value in attributes.items() if name != "_FillValue"})
        assert get_rows(*self.COMMAND, only="count bias") == [(len(decoded), np.mean(decoded))]

    @pytest.mark.parametrize("path", ["a.h5", "2.zarr", "3.zarr"])
    def test_the_other_formats(self, get_rows, get_error, path):
        if path == "a.h5":
            write_contiguous(path, y=np.int16([2, -9, 4]), p=np.zeros(3))
            with open_hdf5(path, "a") as file:
                file["y"].attrs.update(_FillValue=-9, scale_factor=0.5)
        else:
            encoding = {"y": {"dtype": "i2", "_FillValue": -9, "scale_factor": 0.5}}
            data = xr.Dataset({"y": ("x", [1, np.nan, 2]), "p": ("x", np.zeros(3, int))})
            data.to_zarr(path, encoding=encoding, zarr_format=int(path[0]))
        command = ["score", path, "--trust-fill", *self.COMMAND[2:]]  # Zarr omits zero chunks
        assert get_rows(*command, only="count bias") == [(2, 1.5)]
        assert f"'y' in {path} is missing" in get_error(*command[:-2])


def test_units_are_checked_without_named_dimensions(get_rows, get_error):
    for name, units in {"a": "mm", "b": np.bytes_("m"), "c": "millimetres"}.items():
        with open_hdf5(f"{name}.h5", "w") as file:
            file.create_dataset("y", data=np.ones((2, 2))).attrs["units"] = units
        get_rows("score", f"{name}.h5", "pred.npy", "--save", name)
    assert "has the units 'mm' but 'y' in b.h5 has 'm'" in get_error("score", "a.h5", "b.h5")
    assert get_rows("merge", "a", "c", "--save", "total", only="count") == [(8,)]
    assert "total has the units 'mm' but b has 'm'" in get_error("merge", "total", "b")


class TestPartiallyWritten:
    def test_a_chosen_hdf5_fill_value_is_missing(self, get_rows, get_error):
        with open_hdf5("a.h5", "w") as file:
            file.create_dataset("y", (2, 2), "f4", chunks=(1, 2), fillvalue=-9999)[0] = 1
        command = ["score", "a.h5", "pred.npy", "--metrics", "mae"]
        assert "'y' in a.h5 is missing" in get_error(*command)
        assert get_rows(*command, "--nan-policy", "omit", only="count mae") == [(2, 15)]
        assert get_rows(*command, "--trust-fill", only="count") == [(4,)]

    @pytest.mark.parametrize(
        "options", [None, {}, {"zarr_format": 2}, {"shards": (3, 2)}, {"dimension_names": "ab"}]
    )
    def test_absent_chunks_are_scored_only_on_request(self, get_rows, get_error, options):
        path, layout = "a.h5" if options is None else "a.zarr", {"dtype": "f4", "chunks": (1, 2)}

        def write(count):
            if options is None:
                with open_hdf5(path, "w") as file:
                    file.create_dataset("y", (2, 2), **layout)[:count] = 1
                return
            array_options = {**options, **layout}
            group = zarr.open_group(path, mode="w", zarr_format=array_options.pop("zarr_format", 3))
            group.create_array("y", shape=(2, 2), **array_options)[:count] = 1

        write(1)
        assert "--trust-fill" in get_error("score", "true.npy", path)
        assert get_rows("score", "true.npy", path, "--trust-fill", only="bias") == [(4,)]
        write(2)
        assert get_rows("score", "true.npy", path, only="bias") == [(3.5,)]

    def test_a_zarr_fill_value_of_nan_is_missing(self, get_rows):
        array = zarr.create_array(
            "a.zarr", shape=(2, 2), chunks=(1, 2), dtype="f4", fill_value=np.nan
        )
        array[0] = 1
        assert get_rows("score", "a.zarr", "pred.npy", "--nan-policy", "omit", only="count") == [
            (2,)
        ]


class TestDimensions:
    COMMAND = ("score", "obs.nc", "model.zarr", "--true", "t")

    @pytest.fixture(autouse=True)
    def input_files(self, run_cli):
        times = np.array(["2024-01-31", "2024-02-01"], "M8[ns]")
        self.obs = xr.DataArray([[1.0, 2], [3, 4]], {"time": times, "lat": [10, 20]}, name="t")
        self.lead = xr.DataArray([1, 3], {"lead": [6, 24]})
        self.obs.to_netcdf("obs.nc")
        forecast = (self.obs * self.lead).assign_coords(valid_time=self.obs.time)
        forecast.T.rename("t").to_zarr("model.zarr")

    def test_dimensions_match_by_name(self, get_rows):
        assert get_rows(*self.COMMAND, "--by", "lead", only="lead mae") == [(6, 0), (24, 5)]
        assert get_rows(*self.COMMAND, "--by", "time.month", only="month mae") == [
            (1, 1.5),
            (2, 3.5),
        ]
        assert get_rows(*self.COMMAND, "--axis", "time,lead", only="lat mae") == [(10, 2), (20, 3)]
        assert get_rows(*self.COMMAND, "--sample-weight", "lat", only="mae") == [(8 / 3,)]
        members = ["--ensemble", "--pred-axis", "lead", "--metrics", "crps"]
        assert get_rows(*self.COMMAND, *members, only="crps") == [(1.25,)]

    def test_different_coordinates_raise(self, get_error):
        self.obs[:, ::-1].to_netcdf("obs.nc")
        assert "different labels" in (message := get_error(*self.COMMAND))
        assert "numpy" not in message

    def test_files_of_one_date_must_agree_on_it(self, get_rows, get_error):
        command, (first, second) = ["score", "a.nc", "b.nc"], self.obs
        second.to_netcdf("a.nc")
        for other in (self.obs, self.obs[:1], first):
            other.to_netcdf("b.nc")
            assert "'time' (2024-02-01 00:00:00 against 2024-01-31" in get_error(*command)
        assert get_rows(*command, "--any-date", only="mae") == [(2,)]
        first.assign_coords(valid_time=second.time.values).to_netcdf("b.nc")
        assert get_rows(*command, only="mae") == [(2,)]

    def test_groups_inherit_the_coordinates_of_their_parents(self, get_rows):
        pytest.importorskip("h5py")
        tree = {"/": self.obs.coords.to_dataset(), "/run": (self.obs + 1).to_dataset()}
        xr.DataTree.from_dict(tree).to_netcdf("tree.h5")
        command = ["score", "tree.h5", "obs.nc", "--true", "/run/t", "--axis", "time"]
        assert get_rows(*command, only="lat bias") == [(10, 1), (20, 1)]

    def test_labelled_hdf5(self, get_rows):
        write_contiguous("a.h5", t=self.obs.values.T)
        with open_hdf5("a.h5", "a") as file:
            file["t"].dims[0].label, file["t"].dims[1].label = "lat", "time"
        assert get_rows("score", "obs.nc", "a.h5", only="mae") == [(0,)]

    def test_saved_maps_must_have_the_same_coordinates(self, run_cli, get_rows, get_error):
        for name, obs in {"a": self.obs[:1], "b": self.obs[1:].T, "c": self.obs[:, ::-1]}.items():
            xr.Dataset({"t": obs, "p": obs * 0}).to_netcdf(f"{name}.nc")
            run_cli("score", f"{name}.nc", *"--true t --pred p --axis time --save".split(), name)
        assert get_rows("merge", "a", "b", only="lat model mae") == [(10, "p", 2), (20, "p", 3)]
        assert "differ in the coordinate 'lat'" in get_error("merge", "a", "c")

    def test_a_history(self, get_rows):
        xr.Dataset({"t": ("time", [0, 2, 4]), "u": 1}).to_netcdf("past.nc")
        assert get_rows(*self.COMMAND, "--train", "past.nc", "--metrics", "mase", only="mase") == [
            (1.25,)
        ]


@pytest.mark.parametrize("version", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize(("names", "records"), [("p", None), ("yp", None), ("yp", 4)])
def test_classic_netcdf_is_checked_to_its_last_value(
    run_cli, get_rows, get_error, version, names, records
):
    with netCDF4.Dataset("a.nc", "w", format=f"NETCDF3_{version}") as file:
        file.title = "odd"
        file.createDimension("time", records)
        file.createDimension("x", 3)
        for name in names:
            file.createVariable(name, "i2", ("time", "x"))[:4] = np.full((4, 3), 257)
            file[name].valid_range = np.int16([0, 300])
    np.save("pred.npy", np.ones((4, 3)))
    command = ["score", "a.nc", "pred.npy", "--true", "p"]
    with open("a.nc", "rb") as file:
        end = file.read().rindex(b"\x01\x01") + 2
    os.truncate("a.nc", end)
    assert get_rows(*command, only="count") == [(12,)]
    os.truncate("a.nc", end - 1)
    assert "a.nc is truncated" in get_error(*command)
