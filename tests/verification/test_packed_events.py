"""Packed values that lie on a threshold."""

import netCDF4
import numpy as np
import pytest

import errfold as ef

VALUES = np.array([0, 0.1, 0.2, 0.3, 1, 10])


def write_packed(path, values, scale, offset):
    with netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("x", len(values))
        variable = dataset.createVariable("tp", "i2", "x")
        variable[:] = np.rint((values - float(offset)) / float(scale))
        variable.setncatts({"scale_factor": scale, "add_offset": offset})
    return path


@pytest.mark.parametrize("convert", [np.float32, float, lambda value: float(np.float32(value))])
@pytest.mark.parametrize(("scale", "offset"), [(0.01, 0), (0.01, 300), (0.1, -100), (0.05, 273.15)])
def test_decimal_attributes_unpack_exactly(tmp_path, convert, scale, offset):
    path = write_packed(tmp_path / "tp.nc", VALUES, convert(scale), convert(offset))
    assert ef.mae(VALUES, path) == 0
    result = ef.evaluate(VALUES, path, ["pod_0.1", "pod_0.2", "pod_1", "pod_10"])
    assert list(result.values()) == [1] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("denominator", [49, 255, 4096])
def test_reciprocal_scales_unpack_exactly(tmp_path, dtype, denominator):
    values = np.array([0.0, 1, 7])
    path = write_packed(tmp_path / "tp.nc", values, dtype(1 / denominator), dtype(0))
    assert ef.mae(values, path) == 0
