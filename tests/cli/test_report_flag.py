"""`--report`."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

TABLE = ("--true", "y", "--pred", "a", "--pred", "b", "--metrics", "mae")


def test_arrays(run_cli):
    np.save("shop.npy", [["left", "right"]])
    arguments = ("score", "true.npy", "pred.npy", "--by", "shop.npy")
    assert run_cli(*arguments, "--report", "report.html") == run_cli(*arguments)
    page = Path("report.html").read_text("utf-8")
    assert "<svg" in page and "right" in page and "SMAPE is undefined" in page


@pytest.mark.parametrize("flags", [(), ("--by", "shop"), ("--series", "shop", "--baseline", "a")])
def test_tables(run_cli, flags):
    arguments = ("score", "table.parquet", *TABLE, *flags)
    assert run_cli(*arguments, "--report", "report.md") == run_cli(*arguments)
    assert "a has the best mae" in Path("report.md").read_text("utf-8")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("flags", [(), ("--by", "shop")])
def test_a_pipe_is_read_once(run_cli, flags):
    text = "shop,y,a,b\nnorth,1,2,1\nsouth,2,2,3\nsouth,4,4,9\n"
    Path("table.csv").write_text(text)
    os.mkfifo("pipe.csv")
    threading.Thread(target=Path("pipe.csv").write_text, args=[text], daemon=True).start()
    output = run_cli("score", "pipe.csv", *TABLE, *flags, "--report", "report.md")
    assert output == run_cli("score", "table.csv", *TABLE, *flags)
    page = Path("report.md").read_text("utf-8")
    assert "a has the best mae: 0.3333" in page and ("south" in page) == bool(flags)


def test_the_path_is_validated_first(run_cli, get_error):
    arguments = ("score", "table.parquet", *TABLE, "--report")
    assert ".html" in get_error(*arguments, "report.pdf")
    Path("link.md").symlink_to("table.parquet")
    assert "input" in get_error(*arguments, "link.md", "--overwrite")
    Path("README.md").write_text("# A project")
    assert "--overwrite" in get_error(*arguments, "README.md")
    assert "--overwrite" in get_error("demo", "--report", "README.md")
    assert run_cli(*arguments, "README.md", "--overwrite")[0] == 0
    assert run_cli(*arguments, "README.md")[0] == 0  # it is now a report


def test_the_demo(run_cli):
    assert run_cli("demo", "--pairs", "5000", "--report", "demo.md")[0] == 0
    page = Path("demo.md").read_text("utf-8")
    assert "3 of 5,000 pairs" in page and "weighted" in page and "is bad: 37." in page


@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_several_keys_print_no_cross_product(run_cli, kind):
    if kind == "table":
        Path("keys.csv").write_text("shop,day,y,a,b\nleft,1,1,2,1\nright,1,2,2,3\nright,2,4,4,9\n")
        arguments, keys = ("score", "keys.csv", *TABLE), ("--by", "shop", "--by", "day")
    else:
        np.save("shop.npy", [["left", "right"]])
        np.save("day.npy", [[1, 2]])
        arguments = ("score", "true.npy", "pred.npy", "--metrics", "mae")
        keys = ("--by", "shop.npy", "--by", "day.npy")
    assert run_cli(*arguments, *keys, "--report", "report.md") == run_cli(*arguments)
    assert "right" in Path("report.md").read_text("utf-8")
    for flags in (("--sort", "mae"), ("--require", "mae<1"), ("--save", "run")):
        expected = run_cli(*arguments, *keys, *flags)
        assert run_cli(*arguments, *keys, *flags, "--report", "report.md") == expected


def test_several_variables(run_cli):
    np.savez("truth.npz", t=[1.0, 2.0], q=[3.0, 5.0])
    np.savez("forecast.npz", t=[1.0, 3.0], q=[3.0, 9.0])
    arguments = ("score", "truth.npz", "forecast.npz", "--true", "t", "--true", "q")
    assert run_cli(*arguments, "--report", "report.md") == run_cli(*arguments)
    page = Path("report.md").read_text("utf-8")
    assert "## t: Worst pairs" in page and "## q: Worst pairs" in page
