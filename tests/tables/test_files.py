"""Finding a table's files, reading streams, and files as other libraries write them."""

import datetime as dt
import os
import re
import threading
from decimal import Decimal

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.engine.aggregator import Aggregator
from errfold.tables.csv import blocks

FRAME = pl.DataFrame({"store": [10, 2, 2, None], "y": [1.0, 2, 4, 8], "p": 0.0})


def compute_mae_by_store(source, **options):
    scores = pl.DataFrame(ef.evaluate_table(source, "y", "p", "mae", by="store", **options))
    return scores.select("store", "count", "mae").rows()


EXPECTED = [(2, 2, 3), (10, 1, 1), (None, 1, 8)]


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_parts_come_in_natural_order(tmp_path, file_format):
    history = dd.from_pandas(pd.DataFrame({"y": np.arange(24.0)}), 12)
    history.to_parquet(tmp_path) if file_format == "parquet" else history.to_csv(
        tmp_path / "part.*.csv"
    )
    test = pl.DataFrame({"y": [1], "p": [0]})
    for train in (tmp_path, tmp_path / "part.*"):
        assert ef.evaluate_table(test, "y", "p", "mase", train=train)["mase"][0] == 1


def test_each_data_file_is_read_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("r_a.parquet", "_temporary/0/r_a.parquet", ".r_b.parquet", "_meant/r.parquet"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        FRAME.write_parquet(name)
    os.symlink("r_a.parquet", "r_latest.parquet")
    for source in (
        ["r_*.parquet", "r_a.parquet", tmp_path / "r_a.parquet"],
        "**/*.parquet",
        ".",
        "_meant/*",
    ):
        assert compute_mae_by_store(source) == EXPECTED


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_a_directory_with_partitions(tmp_path, file_format):
    pyarrow.dataset.write_dataset(
        FRAME.to_arrow(),
        tmp_path,
        format=file_format,
        partitioning=["store"],
        partitioning_flavor="hive",
    )
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "store=2" / ".part-0.crc").write_bytes(b"\0\1")
    getattr(FRAME.drop("store")[:0], f"write_{file_format}")(
        tmp_path / "store=2" / f"part-9.{file_format}"
    )
    for source in (tmp_path, tmp_path / "store=*", tmp_path / "*" / f"part-0.{file_format}"):
        assert compute_mae_by_store(source) == EXPECTED


def test_directories_that_cannot_be_scored(tmp_path):
    with pytest.raises(FileNotFoundError, match="no data files"):
        compute_mae_by_store(tmp_path)
    FRAME.write_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake table"):
        compute_mae_by_store(tmp_path)


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
@pytest.mark.parametrize("change", ["truncated", "replaced"])
def test_a_file_that_changes_during_the_run(tmp_path, monkeypatch, file_format, change):
    path, other = tmp_path / f"t.{file_format}", tmp_path / "other"
    for name, error in ((path, 1.0), (other, 9.0)):
        getattr(pl.DataFrame({"y": np.full(600_000, error), "p": 0.0}), f"write_{file_format}")(
            name
        )
    add = Aggregator.add_chunk

    def add_and_change(*arguments):
        add(*arguments)
        if other.exists():
            os.replace(other, path) if change == "replaced" else os.truncate(path, 1000)

    monkeypatch.setattr(Aggregator, "add_chunk", add_and_change)
    with pytest.raises(ValueError, match="truncated or changed while it was being read"):
        ef.evaluate_table(path, "y", "p", threads=1)


STREAMS = {
    "reader": lambda table: table.to_reader(1),
    "dataset": pyarrow.dataset.dataset,
    "scanner": lambda table: pyarrow.dataset.dataset(table).scanner(),
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_streams(kind, set_options):
    set_options(max_buffered_errors=1)
    table = FRAME.to_arrow()
    assert compute_mae_by_store(STREAMS[kind](table)) == EXPECTED
    assert ef.evaluate_table(STREAMS[kind](table), "y", "p", "medae")["medae"].to_pylist() == [3]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_an_exact_median_of_a_pipe(tmp_path, set_options):
    set_options(max_buffered_errors=1)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[FRAME.write_csv()], daemon=True).start()
    assert ef.evaluate_table(pipe, "y", "p", "medae")["medae"][0] == 3


def test_a_history_ends_where_any_model_of_a_wide_file_begins(tmp_path):
    history = pl.DataFrame({"ds": range(5), "y": [1.0, 2, 3, 100, 104]})
    models = {f"m{number}": [None, None, 102.0] for number in range(70)}
    frame = history[2:].with_columns(pl.DataFrame(models | {"m69": [None, 90.0, 102.0]}))
    frame.write_parquet(path := tmp_path / "wide.parquet", row_group_size=2)
    options = {"train": history, "time": "ds", "nan_policy": "omit"}
    for source in (frame, path):
        scores = ef.evaluate_table(source, "y", [*models], "mase", **options)
        assert scores["mase"].to_list() == [2.0] * 70


def test_a_wide_parquet_file_is_read_a_few_models_at_a_time(tmp_path, rng, monkeypatch):
    models = [f"m{number}" for number in range(70)]
    frame = pl.DataFrame(rng.integers(0, 4, (71, 50)) * 1.0, ["y", *models], orient="col")
    frame = frame.with_columns(store=np.arange(50) % 3)
    frame[7, "m69"], frame[20, "m0"] = None, np.nan
    frame.write_parquet(path := tmp_path / "wide.parquet", row_group_size=20)
    widths, read = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *a, **k: widths.append(len(a[3])) or read(*a, **k)
    )

    def score(source):
        with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
            table = ef.evaluate_table(
                source, "y", models, ["smape", "medae"], by="store", nan_policy="omit"
            )
        rows = table.with_columns(pl.col("smape").round(9)).rows()
        return rows, caught[0].message.indices.tolist()

    assert score(path) == score(frame)
    assert max(widths) < 40
    frame[7, "m40"] = np.inf
    frame.write_parquet(path)
    with pytest.raises(ValueError, match="'m40' is inf at position 7"):
        ef.evaluate_table(path, "y", models, nan_policy="omit")


TEXT = st.text("ab,;\"\n\r\\'é 7", min_size=1, max_size=8).map(lambda text: f"<{text}>")
LABELS = {
    pa.string(): TEXT,
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(2**63, 2**63 + 3),
    pa.float64(): st.floats(allow_nan=False, allow_infinity=False).map(lambda value: value + 0.0),
    pa.bool_(): st.booleans(),
    pa.date32(): st.dates(dt.date(1700, 1, 1), dt.date(2200, 1, 1)),
    pa.timestamp("us"): st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)),
    pa.timestamp("us", "Asia/Tokyo"): st.datetimes(
        dt.datetime(2000, 1, 1), dt.datetime(2030, 1, 1)
    ),
    pa.time64("us"): st.times(),
    pa.decimal128(20, 2): st.integers(-(10**19), 10**19).map(
        lambda units: Decimal(units).scaleb(-2)
    ),
    pa.dictionary(pa.int32(), pa.string()): TEXT,
    pa.binary(): st.uuids().map(lambda value: str(value).encode()),
}


def build_duckdb_writer(file_format):
    return lambda table, path: getattr(duckdb.connect().from_arrow(table), f"write_{file_format}")(
        str(path)
    )


def convert_to_pandas(table):
    return table.to_pandas(
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
    )


def convert_to_polars(table):
    return pl.from_arrow(table).with_columns(pl.col(pl.Binary).cast(pl.String))


WRITERS = {
    "pandas.csv": lambda table, path: convert_to_pandas(table).to_csv(
        path, index=False, lineterminator="\r\n"
    ),
    "pandas.parquet": lambda table, path: convert_to_pandas(table).to_parquet(path),
    "polars.csv": lambda table, path: convert_to_polars(table).write_csv(path),
    "polars.parquet": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "arrow.csv": pyarrow.csv.write_csv,
    "arrow.parquet": lambda table, path: pq.write_table(table, path, 5),
    "duckdb.csv": build_duckdb_writer("csv"),
    "duckdb.parquet": build_duckdb_writer("parquet"),
}


@st.composite
def tables(draw, kind):
    size = draw(st.integers(1, 12))

    def column(items, kind):
        return pa.array(draw(st.lists(st.none() | items, min_size=size, max_size=size)), kind)

    labels = st.sampled_from(draw(st.lists(LABELS[kind], min_size=1, max_size=4)))
    numbers = st.floats(-1e9, 1e9).map(lambda value: round(value, 12))
    # In a CSV file, the mark in a number such as 1.125 is ambiguous.
    numbers = numbers.filter(lambda value: not re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(value)))
    columns = {
        "g": column(labels, kind),
        "note": pa.array(draw(st.lists(TEXT, min_size=size, max_size=size))),
    }
    columns |= {"y": column(numbers, pa.float64()), "p": column(st.integers(-9, 9), pa.int32())}
    return pa.table(columns).select(draw(st.permutations(list(columns))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", LABELS, ids=str)
@given(data=st.data())
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_written_frame_gives_the_same_scores(kind, tmp_path, monkeypatch, data):
    table = data.draw(tables(kind))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", data.draw(st.sampled_from([16, 100, 1 << 20])))

    def scores(source):
        frame = ef.evaluate_table(
            source, "y", "p", ["bias", "max_error"], by="g", nan_policy="omit"
        )
        return pl.DataFrame(frame).fill_nan(None)

    expected = scores(table)
    for name, write in WRITERS.items():
        write(table, tmp_path / name)
        actual = scores(tmp_path / name)
        rows = [frame.drop("g", "model").fill_null(-1).rows() for frame in (actual, expected)]
        if name.endswith("csv") and kind not in (pa.string(), pa.int64(), pa.uint64()):
            rows = [sorted(frame_rows) for frame_rows in rows]  # the labels are now text
        elif kind != pa.timestamp("us", "Asia/Tokyo") or "duckdb" not in name:  # it drops the zone
            assert actual["g"].to_list() == expected["g"].to_list(), name
        for actual_row, expected_row in zip(*rows, strict=True):
            assert actual_row == pytest.approx(expected_row, rel=1e-12, abs=1e-6), name
