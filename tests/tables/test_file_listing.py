"""Directories and globs give the same files."""

import gzip
import os
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import errfold as ef
from errfold.errors import InputError

FRAME = pl.DataFrame({"y": [1, 2, 3], "p": 0})
SOURCES = ["t", "t/*", "t/**", "t/**/*"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*paths, is_parquet=False):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_parquet or ".parquet" in path.name:
            FRAME.write_parquet(path)
        else:
            FRAME.write_csv(path)


def count_rows(source):
    return ef.evaluate_table(source, "y", "p", "mae")["count"].item()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "g=1/a.csv"])
def test_unrelated_files_are_skipped(source, name):
    write_files(f"t/{name}", f"t/{name}.bak", f"t/{name}~", "t/~$a.xlsx")
    Path("t/README.md").write_text("# Forecasts\n")
    Path("t/notes.txt").write_text("Scored daily.\n")
    assert count_rows(source) == count_rows(f"t/{name}.bak") == 3


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("is_parquet", [False, True])
def test_a_table_without_known_extensions(source, is_parquet):
    write_files("t/000000_0", "t/000000_0~", "t/b.dat", "t/b.dat.bak", is_parquet=is_parquet)
    assert count_rows(source) == 6


@pytest.mark.parametrize("source", ["t", "t/*"])
@pytest.mark.parametrize("name", ["b.txt", "a.bak", "b.csv.xz", "a.csv.gz"])
def test_a_file_that_may_be_either_a_part_or_a_copy(source, name):
    write_files("t/a.csv")
    text = FRAME.write_csv().encode()
    Path("t", name).write_bytes(gzip.compress(text) if name.endswith("z") else text)
    with pytest.raises(InputError, match=name):
        count_rows(source)


@pytest.mark.parametrize("source", [*SOURCES, "t/*/*.parquet", "t/**/*.parquet"])
@pytest.mark.parametrize("link", ["t/g=1/b.parquet", "t/g=2"])
def test_a_dangling_link(source, link):
    write_files("t/g=1/a.parquet")
    os.symlink("absent", link)
    with pytest.raises(FileNotFoundError, match=link):
        count_rows(source)


def test_linked_directories_are_read_once():
    write_files("t/a.csv", "elsewhere/b.csv")
    os.symlink("../elsewhere", "t/linked")
    os.symlink(".", "t/cycle")
    assert count_rows("t") == 6


def test_a_glob_matches_spark_directories_beside_files():
    write_files("t/a.parquet", "t/b.parquet/part-0.parquet", "t/archive/a.parquet")
    assert count_rows("t/*") == count_rows("t/*.parquet") == 6


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("extension", [".parquet", ""])
def test_an_empty_parquet_part(source, extension):
    write_files(f"t/a{extension}", is_parquet=True)
    Path(f"t/b{extension}").touch()
    with pytest.raises(InputError, match="empty"):
        count_rows(source)


@pytest.mark.parametrize("source", SOURCES)
def test_an_empty_csv_part_has_no_rows(source):
    write_files("t/b.csv")
    Path("t/a.csv").touch()
    assert count_rows(source) == 3


@pytest.mark.parametrize(
    ("log", "table_format"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_tables_that_keep_deleted_rows(log, table_format):
    write_files("t/data/g=1/a.parquet")
    os.symlink("t/data", "link")
    Path("t", log).parent.mkdir()
    Path("t", log).write_text("{}")
    for source in (".", "t", "t/data", "t/data/g=1", "t/*/*/*.parquet", "link/g=1/a.parquet"):
        with pytest.raises(InputError, match=table_format):
            count_rows(source)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_the_innermost_partition_counts(extension):
    write_files(*(f"g=run1/out/g={value}/a.{extension}" for value in ("a", "b%2Fc", "d")))
    for source in ("g=run1/out", "g=run1/out/*/*", "g=run1/out/g=a/.."):
        scores = ef.evaluate_table(source, "y", "p", "mae", by="g")
        assert scores["g"].to_list() == ["a", "b/c", "d"]


def test_time_is_linear_in_the_models_of_a_parquet_file():
    seconds = []
    for model_count in (40, 500, 4000):  # the first loads the kernels
        models = [f"m{index}" for index in range(model_count)]
        values = np.tile(np.arange(model_count + 1.0), (3, 1))
        pl.DataFrame(values, ["y", *models], orient="row").write_parquet("wide.parquet")
        start = time.process_time()
        scores = ef.evaluate_table("wide.parquet", "y", models, "mae")
        seconds.append(time.process_time() - start)
        assert scores["mae"].to_list() == list(range(1, model_count + 1))
    assert seconds[2] < 24 * seconds[1]


@pytest.mark.parametrize("source", SOURCES[:1] + SOURCES[2:])
@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("stem", ["jan - Copy", "jan (1)", "Copy of jan", "jan_old", "old/jan"])
def test_a_copy_under_a_longer_name(source, extension, stem):
    write_files(f"t/jan.{extension}", f"t/{stem}.{extension}")
    with pytest.raises(InputError, match="copy"):
        count_rows(source)


def test_files_that_only_resemble_copies():
    write_files("t/part1.csv", "t/part10.csv")
    Path("t/part1 (1).csv").write_text(FRAME.reverse().write_csv())
    for name in ("none.csv", "none (1).csv"):
        Path("t", name).write_text("y,p\n")
    assert count_rows("t") == 9


def test_a_workbook_beside_its_export():
    write_files("t/a.csv")
    FRAME.write_excel("t/a.xlsx")
    with pytest.raises(InputError, match="copy"):
        count_rows("t")


def test_every_kind_of_workbook_is_a_part():
    write_files("t/a.csv")
    FRAME.write_excel("t/b.xlsm")
    assert count_rows("t") == 6
