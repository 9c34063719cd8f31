"""A stored array means the same as an open object, as a path and on the command line."""

import contextlib
import gc
import json
import os
import shutil
import tempfile

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import ShardingCodec, ZstdCodec

import errfold as ef
import errfold.sklearn
from errfold.cli import main

h5py = pytest.importorskip("h5py")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Combining a")


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("truth.npy", np.full(8, 10.0))


@pytest.fixture(params=["object", "path", "command"])
def compute_mae(request, capsys):
    """Score the array "p" of a file against truth.npy, through one of the interfaces."""

    def run_command(path, trust_fill, nan_policy):
        arguments = ["score", "truth.npy", path, "--pred", "p", "--metrics", "mae"]
        arguments += ["--format", "json", "--nan-policy", nan_policy]
        status = main([*arguments, "--trust-fill"] if trust_fill else arguments)
        output, errors = capsys.readouterr()
        if status:
            raise ValueError(errors.replace("--trust-fill", "trust_fill"))
        return json.loads(output)[0]["mae"]

    def compute(path, trust_fill=False, nan_policy="raise"):
        if request.param == "command":
            return run_command(path, trust_fill, nan_policy)
        with contextlib.ExitStack() as stack:
            if request.param == "path":
                array = ef.open_array(path, "p", trust_fill=trust_fill)
            else:
                if path.endswith(".zarr"):
                    array = zarr.open_group(path)["p"]
                else:
                    open_file = h5py.File if path.endswith(".h5") else netCDF4.Dataset
                    array = stack.enter_context(open_file(path))["p"]
                if trust_fill:
                    array = ef.open_array(array, trust_fill=True)
            return ef.mae("truth.npy", array, nan_policy=nan_policy)

    return compute


def write_hdf5(values, attributes=(), has_scale=False, dtype="f4", **options):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("p", (8,), dtype, **options)
        dataset[: len(values)] = values
        dataset.attrs.update(attributes)
        if has_scale:
            file["x"] = np.arange(8)
            dataset.dims[0].attach_scale(file["x"])
    return "a.h5"


def write_netcdf(values, attributes=(), dtype="f4", file_format="NETCDF4", **options):
    with netCDF4.Dataset("a.nc", "w", format=file_format) as file:
        file.createDimension("x", 8)
        variable = file.createVariable("p", dtype, "x", **options)
        variable[: len(values)] = values
        variable.setncatts(dict(attributes))
    return "a.nc"


def write_zarr(values, attributes=(), dtype="f4", zarr_format=3, **options):
    as_json = {name: np.asarray(value).tolist() for name, value in dict(attributes).items()}
    group = zarr.open_group("a.zarr", mode="w", zarr_format=zarr_format)
    array = group.create_array("p", shape=(8,), dtype=dtype, attributes=as_json, **options)
    array[: len(values)] = values
    return "a.zarr"


COMPRESSED_SHARDS = {"serializer": ShardingCodec(chunk_shape=(2,)), "compressors": ZstdCodec()}
LAYOUTS = {
    "hdf5": (write_hdf5, {"chunks": (4,)}),
    "hdf5 with a scale": (write_hdf5, {"chunks": (4,), "has_scale": True}),
    "hdf5 unfilled": (write_hdf5, {"chunks": (4,), "fill_time": "never", "fillvalue": np.nan}),
    "hdf5 unfilled contiguous": (write_hdf5, {"fill_time": "never"}),
    "netcdf": (write_netcdf, {}),
    "netcdf 3": (write_netcdf, {"file_format": "NETCDF3_CLASSIC"}),
    "netcdf bytes": (write_netcdf, {"dtype": "i1", "chunksizes": (4,)}),
    "netcdf unfilled": (write_netcdf, {"fill_value": False, "chunksizes": (4,)}),
    "netcdf unfilled contiguous": (write_netcdf, {"fill_value": False}),
    "zarr": (write_zarr, {"chunks": (4,)}),
    "zarr 2": (write_zarr, {"chunks": (4,), "zarr_format": 2, "fill_value": None}),
    "zarr shards": (write_zarr, {"chunks": (2,), "shards": (8,)}),
    "zarr compressed shards": (write_zarr, {"chunks": (8,), **COMPRESSED_SHARDS}),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_written_arrays_raise(compute_mae, layout):
    write, options = LAYOUTS[layout]
    with pytest.raises(ValueError, match=r"finish writing|missing"):
        compute_mae(write([10] * 4, **options))
    gc.collect()
    assert compute_mae(write([0] + [10] * 7, **options)) == 1.25


@pytest.mark.parametrize("layout", ["hdf5 with a scale", "netcdf unfilled contiguous", "zarr"])
def test_trust_fill_scores_the_fill_value(compute_mae, layout):
    write, options = LAYOUTS[layout]
    path = write([10] * 4, **options)
    with pytest.raises(ValueError, match="trust_fill"):
        compute_mae(path)
    assert compute_mae(path, trust_fill=True) == 5


def test_trust_fill_never_scores_uninitialized_memory(compute_mae):
    with pytest.raises(ValueError, match="undefined"):
        compute_mae(write_netcdf([10] * 4, fill_value=False, chunksizes=(4,)), trust_fill=True)


@pytest.mark.parametrize("dtype", ["u1", "f2", "?"])
def test_no_value_of_a_complete_zarr_array_raises(dtype):
    values = np.arange(256).astype(dtype)
    assert ef.max_error(zarr.array(values, chunks=(16,)), values) == 0


@pytest.mark.parametrize("defect", ["file", "dataset", "chunk", "mapping"])
def test_virtual_datasets_need_all_their_sources(compute_mae, defect):
    def write(defect):
        os.makedirs("run", exist_ok=True)
        layout = h5py.VirtualLayout((8,), "f4")
        for index, name in enumerate(["first.h5", "second.h5"]):
            with h5py.File(f"run/{name}", "w") as file:
                source = file.create_dataset("q" if defect == "dataset" else "p", 4, "f4", chunks=2)
                source[: 2 if defect == "chunk" else 4] = 9
            if index == 0 or defect != "mapping":
                layout[4 * index : 4 * index + 4] = h5py.VirtualSource(name, "p", (4,))
        with h5py.File("run/a.h5", "w") as file:
            file.create_virtual_dataset("p", layout)
        if defect == "file":
            os.remove("run/second.h5")
        return "run/a.h5"

    assert compute_mae(write(None)) == 1
    with pytest.raises(ValueError, match="trust_fill"):
        compute_mae(write(defect))


def test_truncated_external_storage_raises(compute_mae):
    path = write_hdf5([9] * 8, external=[("first.bin", 4, 8), ("rest.bin", 0, h5py.h5f.UNLIMITED)])
    assert compute_mae(path) == 1
    os.truncate("rest.bin", 20)
    with pytest.raises(ValueError, match=r"rest\.bin"):
        compute_mae(path)


def test_truncated_classic_netcdf_raises(compute_mae):
    path = write_netcdf([9] * 8, file_format="NETCDF3_CLASSIC")
    os.truncate(path, os.path.getsize(path) - 8)
    with pytest.raises(ValueError, match="truncated"):
        compute_mae(path)


def test_npz_checksums_are_verified(capsys):
    np.savez("a.npz", p=np.full(8, 9.0))
    assert ef.mae("truth.npy", "a.npz") == 1
    with open("a.npz", "r+b") as file:
        file.seek(file.read().index(np.float64(9).tobytes()))
        file.write(b"\x01")
    with pytest.raises(ValueError, match="CRC"):
        ef.mae("truth.npy", "a.npz")
    assert main(["score", "truth.npy", "a.npz"]) == 2
    assert "CRC" in capsys.readouterr().err


@pytest.mark.parametrize("write", [write_hdf5, write_netcdf, write_zarr])
@pytest.mark.parametrize(
    ("dtype", "stored", "attributes", "expected"),
    [
        ("i2", [4, -9], {"scale_factor": 0.5, "add_offset": 10.0, "missing_value": -9}, 2),
        ("i1", [-56, -56], {"_Unsigned": "True"}, 190),
        ("i2", [1000, 1001], {"scale_factor": np.float32(0.1), "valid_range": [0.0, 100]}, 90),
        ("i2", [-10, -11], {"scale_factor": -2.0, "valid_max": 20.0}, 10),
    ],
)
def test_cf_attributes_are_applied(compute_mae, write, dtype, stored, attributes, expected):
    path = write(stored * 4, attributes, dtype=dtype)
    assert compute_mae(path, nan_policy="omit") == pytest.approx(expected)


def test_the_default_fill_value_of_zarr_2_is_data(compute_mae):
    np.save("truth.npy", np.full(8, 4.0))
    path = write_zarr([0, 0, 4, 4] * 2, {"_ARRAY_DIMENSIONS": ["x"]}, zarr_format=2, chunks=(8,))
    assert compute_mae(path) == 2


def test_a_zarr_2_coordinate_of_zero_is_kept():
    path = write_zarr([9] * 8, {"_ARRAY_DIMENSIONS": ["x"]}, zarr_format=2)
    attributes = {"_ARRAY_DIMENSIONS": ["x"]}
    zarr.open_group(path).create_array("x", data=np.arange(8), attributes=attributes)
    assert ef.mae(xr.DataArray(np.full(8, 10), {"x": np.arange(8)}), path) == 1


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding", [{"_FillValue": -9.0}, {"_FillValue": 0, "dtype": "u2", "scale_factor": 0.5}]
)
def test_fill_values_written_by_xarray_are_missing(compute_mae, zarr_format, encoding):
    dataset = xr.Dataset({"p": ("x", [9, np.nan] * 4)})
    dataset.to_zarr("a.zarr", zarr_format=zarr_format, encoding={"p": encoding})
    assert compute_mae("a.zarr", nan_policy="omit") == 1


def test_weights_named_by_cell_measures_are_decoded(capsys):
    write_netcdf([9] * 8, {"cell_measures": "area: area"})
    with netCDF4.Dataset("a.nc", "a") as file:
        file.createVariable("area", "f4", "x")[:4] = 1
    assert main(["score", "a.nc", "truth.npy", "--sample-weight", "area"]) == 2
    assert "--sample-weight" in capsys.readouterr().err


def test_stale_consolidated_metadata_is_ignored(compute_mae):
    xr.Dataset({"p": ("x", np.full(4, 10.0))}).to_zarr("a.zarr", consolidated=True)
    zarr.open_array("a.zarr/p").append(np.full(4, 12.0))
    assert compute_mae("a.zarr") == 1
    with pytest.raises(ValueError, match="consolidated"):
        ef.mae(xr.open_zarr("a.zarr").p, 10)


def test_a_shrunk_sharded_array(compute_mae):
    group = zarr.open_group("a.zarr", mode="w")
    group.create_array("p", data=np.full(12, 9.0), chunks=(2,), shards=(12,)).resize((8,))
    assert compute_mae("a.zarr") == 1


@pytest.mark.parametrize("dimension_names", [None, ["x"]])
def test_rectilinear_chunks(compute_mae, dimension_names):
    options = {"chunks": [[1, 3, 4]], "dimension_names": dimension_names}
    with zarr.config.set({"array.rectilinear_chunks": True}):
        with pytest.raises(ValueError, match="trust_fill"):
            compute_mae(write_zarr([9] * 4, **options))
        assert compute_mae(write_zarr([9] * 8, **options)) == 1
    assert ef.mae("truth.npy", "a.zarr") == 1


def test_netcdf_variables_follow_nan_policy_and_keep_their_settings():
    with netCDF4.Dataset(write_netcdf([9] * 4)) as file:
        with pytest.raises(ValueError, match="nan_policy"):
            ef.mae(file["p"], 10)
        assert ef.mae(file["p"], 10, nan_policy="omit_true") == 1
        assert np.ma.count_masked(file["p"][:]) == 4
    with h5py.File("a.nc") as file:
        assert ef.mae(file["p"], 10, nan_policy="omit_true") == 1


def test_a_netcdf_file_that_is_open_for_writing():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 8)
        variable = file.createVariable("p", "f4", "x", fill_value=False, chunksizes=(4,))
        variable[:4] = 9
        with pytest.raises(ValueError, match="chunks"):
            ef.mae(variable, 10)
        variable[4:] = 9
        assert ef.mae(variable, 10) == 1


def test_missing_labels_form_the_null_group(either_path):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 400)
        file.createVariable("region", "i4", "x")[:300] = np.arange(300) % 2
        result = ef.evaluate(np.ones(400), 0, "mae", by=file["region"])
    assert (result.groups[:2].tolist(), result.count.tolist()) == ([0, 1], [150, 150, 100])


def test_views_are_read_as_their_library_reads_them():
    with h5py.File(write_hdf5([9] * 8)) as file:
        assert ef.mae(file["p"].astype("f8"), 10) == 1
    with netCDF4.Dataset("a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        file.createVariable("p", "f4", "time")[:2] = np.ma.array([9, 0], mask=[0, 1])
    with netCDF4.MFDataset(["a.nc", shutil.copy("a.nc", "b.nc")]) as files:
        assert ef.mae(files["p"], 10, nan_policy="omit") == 1


def test_paths_are_paired_by_dimension_name():
    array = xr.DataArray([[1.0, 2], [3, 4]], {"lat": [0, 60], "lon": [0, 90]}, name="t")
    array.to_netcdf("a.nc")
    array.T.to_zarr("a.zarr")
    assert ef.mae("a.nc", "a.zarr") == 0
    assert errfold.sklearn.mean_absolute_error(ef.open_array("a.nc"), array) == 0
    assert ef.mae("a.nc", {"model": "a.zarr"}, sample_weight="a.zarr", by="lat").max() == 0


def test_opened_arrays_are_independent_and_remove_their_temporary_files(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=os.getcwd()))
    np.savez_compressed("a.npz", y=np.ones(10_000), p=np.zeros(10_000))
    arrays = [ef.open_array("a.npz", name) for name in "yp"]
    assert ef.mae(*arrays) == 1
    del arrays
    gc.collect()
    assert not os.listdir(tempfile.tempdir)
    with pytest.raises(ValueError, match="open_array"):
        ef.mae("a.npz", 0)


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_netcdf, {}),
        (write_netcdf, {"dtype": "i2", "attributes": {"scale_factor": np.float32(1)}}),
        LAYOUTS["netcdf unfilled"],
        (write_zarr, {"chunks": (4,), "dimension_names": ["x"]}),
    ],
)
def test_unloaded_xarray_variables_are_checked(write, options, chunks):
    path = write([9] * 4, **options)
    open_options = {"consolidated": False} if path.endswith(".zarr") else {}
    with xr.open_dataset(path, chunks=chunks, **open_options) as dataset:
        with pytest.raises(ValueError, match=r"open_array|finish writing"):
            ef.mae(dataset.p, 10)
        assert ef.mae(dataset.p[:4], 10) == 1


def test_a_non_numeric_attribute_raises_unless_xarray_decodes():
    path = write_netcdf([9] * 8, {"valid_range": "0 to 100"})
    with pytest.raises(ValueError, match="valid_range"):
        ef.mae(path, 10)
    with xr.open_dataset(path) as dataset:
        assert ef.mae(dataset.p, 10) == 1


@pytest.mark.slow
def test_netcdf4_beside_dask_does_not_crash(python):
    script = """
        import dask, netCDF4, numpy as np, xarray as xr
        import errfold as ef

        array = xr.DataArray(np.random.default_rng(0).random((64, 50, 50)), name="t")
        for path in ("y.nc", "p.nc"):
            array.to_netcdf(path, encoding={"t": {"zlib": True, "chunksizes": (1, 10, 10)}})
        prediction = xr.open_dataset("p.nc", chunks={"dim_0": 1}).t
        with netCDF4.Dataset("y.nc") as file, dask.config.set(num_workers=8):
            print(sum(ef.mae(file["t"], prediction) for _ in range(8)))
        """
    assert python(script) == "0.0"


def test_h5py_does_not_import_xarray(python):
    write_hdf5([9] * 8)
    script = """
        import sys, h5py
        import errfold as ef

        print(ef.mae(h5py.File("a.h5")["p"], "a.h5"), "xarray" in sys.modules)
        """
    assert python(script) == "0.0 False"


FIELD = xr.DataArray(
    [[1.0, 2], [3, 5]],
    {"time": xr.date_range("2024-01-01", periods=2), "lat": [60.1, 0]},
    name="t",
    attrs={"units": "K"},
)
PACKING = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0, "_FillValue": -9}


@pytest.mark.parametrize("storage", ["file", "memory", "dask"])
@pytest.mark.parametrize("encoding", [PACKING, {"dtype": "f4", "_FillValue": 1e20}])
def test_attributes_that_xarray_has_not_applied(storage, encoding):
    FIELD.where(FIELD < 5).to_netcdf("a.nc", encoding={"t": encoding})
    chunks = {"time": 1} if storage == "dask" else None
    with xr.open_dataarray("a.nc", mask_and_scale=False, chunks=chunks) as raw:
        if storage == "memory":
            raw.load()
        assert ef.mae(raw, 0, nan_policy="omit_true") == 2
        assert "_FillValue" in raw.attrs


def test_floats_with_packing_attributes_are_ambiguous():
    with pytest.raises(ValueError, match="scale_factor"):
        ef.mae(FIELD.assign_attrs(scale_factor=0.5), 0)
    assert ef.mae(FIELD.assign_attrs(scale_factor=1.0, add_offset=0.0, _FillValue=-9), 0) == 2.75


@pytest.mark.parametrize("chunks", [None, {}])
def test_selections_of_a_half_written_zarr_array(chunks):
    values = np.tile([10.0, 12], (6, 1))  # 10 is stored as 0, which is the fill value
    dataset = xr.Dataset({"t": (("time", "lat"), values)}).chunk(time=2)
    dataset.to_zarr("a.zarr", compute=False, encoding={"t": PACKING})
    dataset.isel(time=slice(4)).to_zarr("a.zarr", region={"time": slice(0, 4)})
    stored = xr.open_zarr("a.zarr", chunks=chunks).t
    with pytest.raises(ValueError, match="finish writing"):
        ef.mae(stored[1:], 10)
    assert ef.mae(stored[1:4], 10) == 1


@pytest.mark.parametrize("chunks", [None, {}])
def test_selections_of_a_half_written_netcdf_variable(chunks):
    dataset = xr.open_dataset(write_netcdf([9] * 4), chunks=chunks)
    with dataset, pytest.raises(ValueError, match="open_array"):
        ef.mae(dataset.p[2:], 10)


def test_an_unwritten_time_coordinate_is_named():
    with netCDF4.Dataset(write_netcdf([9] * 8), "a") as file:
        time = file.createVariable("x", "f8", "x")
        time.units, time[:7] = "days since 2024-01-01", range(7)
    with pytest.raises(ValueError, match="unwritten"):
        ef.mae("a.nc", 10)


def test_paths_of_ensembles_and_quantiles_are_paired_by_name():
    members = FIELD + xr.DataArray([0, 4], dims="member")
    members.transpose("member", "lat", "time").to_netcdf("members.nc")
    members.rename(member="quantile").assign_coords(quantile=[0.25, 0.75]).to_zarr("q.zarr")
    for index in range(2):
        members.isel(member=index).T.to_netcdf(f"{index}.nc")
    for values in ("members.nc", ["0.nc", "1.nc"], [FIELD, FIELD.T + 4]):
        assert ef.crps(FIELD, ef.Ensemble(values)) == 1
    for values in ("q.zarr", {0.25: "0.nc", 0.75: "1.nc"}):
        assert ef.pinball(FIELD, ef.Quantiles(values)) == 0.5
    with pytest.raises(ValueError, match="lat"):
        ef.crps(FIELD.sortby("lat"), ef.Ensemble("members.nc"))


def test_an_opened_array_keeps_its_name_in_by():
    (FIELD[0] > 1).astype(int).rename("region").to_netcdf("regions.nc")
    result = ef.evaluate(FIELD, 0, "mae", by=[ef.open_array("regions.nc"), "time"])
    assert ([*result.groups], result["mae"].tolist()) == (["region", "time"], [1, 3, 2, 5])


@pytest.mark.parametrize(
    ("prediction", "keyword"),
    [
        (FIELD.sortby("lat"), "lat"),
        (FIELD.T, "position"),
        (FIELD.assign_coords(time=FIELD.time + np.timedelta64(1, "D")), "time"),
        (FIELD.assign_attrs(units="degC"), "units"),
    ],
)
def test_open_arrays_must_not_contradict_their_positions(prediction, keyword):
    FIELD.to_netcdf("y.nc")
    prediction.to_netcdf("p.nc")
    prediction.to_zarr("p.zarr")
    with netCDF4.Dataset("y.nc") as truth, netCDF4.Dataset("p.nc") as forecast:
        for y_true in (truth["t"], FIELD, "y.nc"):
            for y_pred in (forecast["t"], zarr.open_group("p.zarr")["t"]):
                with pytest.raises(ValueError, match=keyword):
                    ef.mae(y_true, y_pred)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_open_zarr_arrays_compare_decoded_coordinates(zarr_format):
    store = zarr.storage.MemoryStore()
    (FIELD + 1).to_zarr(store, zarr_format=zarr_format)
    (FIELD + 1).to_zarr("p.zarr", zarr_format=zarr_format)
    assert ef.mae(FIELD, zarr.open_group(store)["t"]) == 1
    assert ef.mae(FIELD, zarr.open_array("p.zarr/t")) == 1


def test_open_netcdf_variables_compare_decoded_coordinates():
    field = FIELD.expand_dims(station=["a", "b"])
    field.to_netcdf("y.nc")
    encoding = {"time": {"units": "hours since 1900-01-01"}, "lat": {"dtype": "f4"}}
    (field + 1).to_netcdf("p.nc", encoding=encoding)
    with netCDF4.Dataset("y.nc") as truth, netCDF4.Dataset("p.nc") as forecast:
        for y_true in (truth["t"], field):
            assert ef.mae(y_true, forecast["t"], sample_weight=truth["t"]) == 1


def test_open_hdf5_and_zarr_arrays_must_agree_in_units():
    write_zarr([9] * 8, {"units": "K"})
    path = write_hdf5([9] * 8, {"units": np.bytes_(b"degC")})
    with h5py.File(path) as file, pytest.raises(ValueError, match="units"):
        ef.mae(zarr.open_array("a.zarr/p"), file["p"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_path_of_one_array_of_a_zarr_dataset(zarr_format, capsys):
    dataset = xr.Dataset({"t": FIELD, "u": FIELD + 1})
    dataset.to_zarr("a.zarr", group="run", zarr_format=zarr_format)
    assert ef.mae(FIELD.T, "a.zarr/run/u") == 1
    with pytest.raises(ValueError, match="lat"):
        ef.mae(FIELD.sortby("lat"), "a.zarr/run/u")
    assert main(["score", "a.zarr/run/t", "a.zarr/run/u", "--by", "lat", "--format", "json"]) == 0
    assert [row["mae"] for row in json.loads(capsys.readouterr().out)] == [1, 1]


def test_a_lone_zarr_array_with_dimension_names():
    zarr.create_array("a.zarr", data=FIELD.values.T, dimension_names=["lat", "time"])
    assert ef.mae(FIELD, "a.zarr") == 0
