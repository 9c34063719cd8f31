"""How the v2-*.checkpoint files were written. Run it in this directory with errfold 0.2.0 only."""

import tempfile
from pathlib import Path

import xarray as xr

import errfold as ef
from errfold.cli import main


def write_checkpoints():
    assert ef.__version__ == "0.2.0"
    predictions = {"ets": [0, 4, 3, 4], "lgbm": [1, 2, 6, 7]}
    accumulator = ef.Accumulator(["mae", "smape", "max_error"])
    accumulator.update([0, 2, 6, 8], predictions, by={"shop": ["a", "a", "b", "b"]})
    accumulator.save("v2-models.checkpoint")

    quantiles = ef.Quantiles([[4, 6, 8], [4, 6, 8]], levels=[0.1, 0.5, 0.9])
    accumulator = ef.Accumulator(["pinball_0.9", "wis", "mae"]).update([10, 3], quantiles)
    accumulator.save("v2-quantiles.checkpoint")

    truth = xr.DataArray([[1, 2], [3, 6]], {"lat": [10, 20]}, ["time", "lat"], attrs={"units": "K"})
    accumulator = ef.Accumulator(["bias", "mse"], axis="time").update(truth, xr.ones_like(truth))
    accumulator.save("v2-grid.checkpoint")

    cost = ef.Metric("cost", lambda y, p: 3 * max(y - p, 0.0) + max(p - y, 0.0))
    ef.Accumulator([cost, "mae"]).update([5, 1], [3, 5]).save("v2-custom.checkpoint")

    with tempfile.TemporaryDirectory() as directory:
        table, history = Path(directory, "monday.csv"), Path(directory, "history.csv")
        table.write_text("shop,y,p\n2,10,8\n10,20,24\n")
        history.write_text("shop,y\n2,0\n2,1\n10,0\n10,4\n")
        options = "--true y --pred p --by shop --metrics mae,mase --save v2-command.checkpoint"
        assert main(["score", str(table), "--train", str(history), *options.split()]) == 0


if __name__ == "__main__":
    write_checkpoints()
