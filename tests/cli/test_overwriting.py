import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

ARRAYS = ["score", "true.npy", "pred.npy"]
COLUMNS = ["--true", "y", "--pred", "a"]


@pytest.mark.parametrize("flag", ["--undefined", "--save", "--plot"])
def test_an_output_flag_without_its_path_overwrites_no_input(get_error, flag):
    before = Path(shutil.copy("true.npy", "first.npy")).read_bytes()
    assert f"{flag} would replace first.npy" in get_error("score", flag, "first.npy", *ARRAYS[1:])
    assert Path("first.npy").read_bytes() == before


@pytest.mark.parametrize(
    "output", ["--undefined a.csv", "--save a", "--plot a.png", "--plot a.svg"]
)
def test_a_file_of_another_kind_needs_overwrite(run_cli, get_error, output):
    flag, path = output.split()
    command = [*ARRAYS, "--metrics", "mae", flag, path]
    Path(path).write_text("shop,y\n")
    assert "--overwrite" in get_error(*command)
    assert run_cli(*command, "--overwrite")[0] == run_cli(*command)[0] == 0


def test_an_input_is_never_replaced(get_error):
    assert "the input" in get_error(*ARRAYS, "--save", "pred.npy", "--overwrite")


def test_nothing_is_written_inside_a_store_or_an_input_directory(run_cli, get_error):
    zarr.save_array("store", np.ones((2, 2)))
    os.symlink("store/c", "link")
    for path in ("store/zarr.json", "store/new", "link/0/0"):
        assert "Zarr store" in get_error(
            "score", "true.npy", "store", "--save", path, "--overwrite"
        )
    os.mkdir("shop")
    shutil.copy("table.parquet", "shop")
    for source in ("shop", "sh*"):
        assert "input directory" in get_error(
            "score", source, *COLUMNS, "--undefined", "shop/u.csv"
        )
    assert (
        run_cli("score", "shop/*.parquet", *COLUMNS, "--by", "shop", "--save", "shop/run")[0] == 0
    )
