import os
import sys

import numpy as np
import polars as pl
import pytest

ARRAYS = ["score", "true.npy", "pred.npy"]
UNDEFINED_FLAG = ["--undefined", "found.csv"]


def read_undefined_indices():
    frame = pl.read_csv("found.csv", schema_overrides={"position": pl.Int64})
    assert frame.columns == ["metric", "position"]
    return frame.rows()


def list_expected_indices(**masks):
    return [(kind, int(index)) for kind in sorted(masks) for index in np.flatnonzero(masks[kind])]


@pytest.fixture
def small_windows(monkeypatch, set_options):
    monkeypatch.setattr("errfold.state.spilled_indices._WINDOW_SIZE", 256)
    set_options(max_buffered_spilled_indices=300)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "options",
    [[], ["--axis", "0"], ["--by", "groups.npy"], ["--metrics", "p90ae"], ["--max-indices", "0"]],
)
def test_every_array_index_is_listed_once(run_cli, rng, either_path, small_windows, order, options):
    y, a, b, groups = (
        np.array(array, float, order=order) for array in rng.integers(0, 2, (4, 90, 70))
    )
    for name, array in {"true": y, "pred": a, "b": b, "groups": groups}.items():
        np.save(name, array)
    assert run_cli(*ARRAYS, "b.npy", "--metrics", "smape,mape", *UNDEFINED_FLAG, *options)[0] == 0
    assert read_undefined_indices() == list_expected_indices(
        mape=y == 0, smape=(y == 0) & ((a == 0) | (b == 0))
    )


@pytest.mark.parametrize("series", ["contiguous", "recurring"])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_row_indices_continue_across_files(run_cli, rng, kind, series):
    y, p = rng.integers(0, 3, (2, 80_000)).astype(float)
    p[::7], row_indices = np.nan, np.arange(y.size)
    frame = pl.DataFrame(
        {"y": y, "p": p, "contiguous": row_indices // 50, "recurring": row_indices // 50 % 1500}
    )
    for name, part in {"a": frame[:30_000], "b": frame[30_000:]}.items():
        getattr(part, f"write_{kind}")(f"{name}.{kind}")
    options = ["--true", "y", "--pred", "p", "--series", series, "--nan-policy", "omit"]
    assert run_cli("score", f"[ab].{kind}", *options, *UNDEFINED_FLAG)[0] == 0
    assert read_undefined_indices() == list_expected_indices(smape=(y == 0) & (p == 0))


def test_crossed_quantiles_and_nothing_to_list(run_cli):
    np.save("quantiles.npy", [[[1, 2], [3, 4]], [[5, 4], [1, 1]]])
    run_cli(
        "score",
        "true.npy",
        "quantiles.npy",
        "--levels",
        ".1,.9",
        "--metrics",
        "pinball",
        *UNDEFINED_FLAG,
    )
    assert read_undefined_indices() == [("crossed", 2)]
    run_cli(*ARRAYS, "--metrics", "mae", *UNDEFINED_FLAG)
    assert read_undefined_indices() == []


def test_indices_of_every_digit_count_are_formatted(tmp_path):
    from errfold.output.index_lists import write_indices

    numbers = sorted(
        {number for power in range(19) for number in (10**power - 1, 10**power, 7**power)}
    )
    with open(tmp_path / "list", "wb") as file:
        write_indices(file, [("mape", np.array(numbers))])
    assert (tmp_path / "list").read_text().split()[1:] == [f"mape,{number}" for number in numbers]


@pytest.mark.parametrize(
    "fault", [["--metrics", "gamma_deviance"], ["--require", "mae_p<1"], ["--plot", "out.xyz"]]
)
def test_a_failed_run_changes_no_file(get_error, tmp_path, fault):
    for name in ("found.csv", "run"):
        (tmp_path / name).write_text("old")
    before = sorted(os.listdir())
    get_error(*ARRAYS, *UNDEFINED_FLAG, "--save", "run", "--overwrite", *fault)
    assert sorted(os.listdir()) == before
    assert (tmp_path / "found.csv").read_text() == (tmp_path / "run").read_text() == "old"


def test_outputs_are_checked_first(get_error):
    table = ["score", "*.parquet", "--true", "y", "--pred", "a"]
    assert "would overwrite the input table.parquet" in get_error(*table, "--save", "table.parquet")
    assert "would overwrite the input pred.npy" in get_error(*ARRAYS, "--undefined", "./pred.npy")
    assert "both name" in get_error(*ARRAYS, *UNDEFINED_FLAG, "--save", "./found.csv")
    assert "nowhere/x" in get_error("score", "true.npy", "absent.npy", "--undefined", "nowhere/x")
    assert "directory" in get_error(*ARRAYS, "--undefined", ".")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_stays_a_pipe(run_cli):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert run_cli(*ARRAYS, "--undefined", "pipe")[0] == 0
    assert os.read(reader, 100) == b"metric,position\nsmape,0\n"
    os.close(reader)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux gives it")
def test_memory_does_not_grow_with_the_index_count(python, tmp_path):
    script = """
        import os, re, sys
        from errfold.cli import main

        def measure_peak_memory(pairs):
            for name in "yp":
                with open(name, "wb") as file:
                    file.truncate(pairs)
            main(f"score y p --dtype uint8 --threads 2 --undefined {os.devnull}".split())
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

        small = measure_peak_memory(5_000_000)
        print((measure_peak_memory(40_000_000) - small) // 1024)
        """
    assert int(python(script, cwd=tmp_path).split()[-1]) < 80  # MB; the indices would take 280
