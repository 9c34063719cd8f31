import os
import subprocess
import sys

import pytest

from errfold.cli import main

# The calls of the manual, on small and large input. A compilation would import Numba.
CALLS = """
    import sys
    import numpy as np
    import polars as pl
    import errfold as ef

    rng = np.random.default_rng(0)
    for series_count in (3, 4000):
        days = np.datetime64("2026-01-01") + np.arange(100)
        ids = pl.Series([f"store_{index % 7}_item_{index}" for index in range(series_count)])
        y = rng.random(series_count * 100) + 1
        p = y + rng.normal(size=y.size)
        labels = rng.integers(0, series_count, y.size)
        ef.evaluate(y, p)
        ef.evaluate(y, p, sample_weight=y)
        ef.evaluate(y, p, by=labels)
        ef.evaluate(y, p, series=np.sort(labels))
        for axis in (0, 1):
            ef.evaluate(y.reshape(-1, 100), p.reshape(-1, 100), axis=axis)
        quantiles = ef.Quantiles(p[:, None] + [-1, 0, 1], [0.1, 0.5, 0.9])
        for by in (None, labels):
            ef.evaluate(y, quantiles, ["medae", "wis_dispersion"], by=by)
        np.save("y.npy", y), np.save("p.npy", p)
        ef.evaluate("y.npy", "p.npy")
        accumulator = ef.Accumulator()
        for part in np.split(np.load("y.npy", mmap_mode="r"), 2):
            accumulator.update(part, part + 1)
        accumulator.result()

        frame = pl.DataFrame(
            {
                "unique_id": ids.gather(np.arange(y.size) // 100),
                "ds": np.tile(days, series_count),
                "y": y,
                "old": p,
                "new": p + 0.1,
            }
        )
        cv = frame.filter(pl.col("ds") > days[79]).with_columns(cutoff=pl.lit(days[79]))
        frame.write_parquet("history.parquet", row_group_size=100_000)
        cv.write_parquet("cv.parquet")
        cv.write_csv("cv.csv")
        for table, history in [(cv, frame), ("cv.parquet", "history.parquet"), ("cv.csv", frame)]:
            ef.evaluate_table(table, "y", "new")
            ef.evaluate_table(table, "y", ["old", "new"], by="unique_id")
            options = {"series": "unique_id", "train": history, "season": 7, "baseline": "old"}
            metrics = ["bias", "mase", "rmsse", "smape"]
            ef.evaluate_table(table, "y", ["old", "new"], metrics, **options)
    print(sorted({"numba", "pandas"} & set(sys.modules)))
    """


@pytest.mark.slow
def test_the_documented_calls_compile_nothing_afterwards(python, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    command = "-m errfold precompile --dtype float64"
    command += " --metrics bias,mae,rmse,smape --metrics medae,wis_dispersion"
    subprocess.run([sys.executable, *command.split()], check=True)
    assert capfd.readouterr() == (f"{tmp_path / 'cache' / 'errfold'}\n", "")
    assert python(CALLS, cwd=tmp_path) == "[]"


def test_an_unwritable_cache_is_an_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert main(["precompile"]) == 2
    assert str(tmp_path / "file") in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_full_disk_is_an_error(tmp_path):
    script = (
        "import resource, errfold.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)); "
        "exit(errfold.cli.main('precompile --metrics mae --processes 1'.split()))"
    )
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert process.returncode == 2
    assert str(tmp_path).encode() in process.stderr
