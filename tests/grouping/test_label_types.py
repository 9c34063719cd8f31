"""Results preserve the type, value and sort order of labels."""

import csv
import datetime as dt
import io
import json
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import errfold as ef
from errfold.cli import main
from errfold.errors import InputError

ERRORS = [1.0, 7.0, 15.0]
INDIA = dt.timezone(dt.timedelta(hours=5, minutes=30))
ZONED = pd.to_datetime(["2024-03-30 12:00", "2024-03-31 12:00", "2024-04-01 12:00"]).tz_localize(
    "Europe/Paris"
)

# Each holds three labels in ascending order, which often differs from their string order.
PANDAS = {
    "bins": pd.cut(ERRORS, [0, 5, 10, 20]),
    "ordered": pd.Categorical(["low", "mid", "high"], ["none", "low", "mid", "high"], ordered=True),
    "ordered numbers": pd.Categorical([3, 1, 2], [3, 1, 2], ordered=True),
    "unordered": pd.Categorical(["a", "b", "c"], ["c", "a", "b"]),
    "intervals": pd.arrays.IntervalArray.from_breaks([0, 5, 10, 20]),
    "intervals of time": pd.arrays.IntervalArray.from_breaks(
        ZONED.append(ZONED[:1] + pd.Timedelta("9D"))
    ),
    "periods": pd.period_range("2024-11", periods=3, freq="M").array,
    "zoned": ZONED.array,
    "offset": ZONED.tz_convert(INDIA).array,
    "zoned nanoseconds": (ZONED[0].as_unit("ns") + pd.to_timedelta([1, 2, 3])).array,
    "zoned in Arrow": pd.array(ZONED, pd.ArrowDtype(pa.timestamp("us", "Europe/Paris"))),
    "zoned categories": pd.Categorical(ZONED),
    "large": pd.array([2**63 + 1, 2**63 + 2, None], "UInt64"),
    "int8": np.int8([-5, 2, 10]),
    "float32": np.float32([0.1, 0.2, 10]),
    "booleans": pd.array([False, True, None]),
    "durations": pd.to_timedelta([1, 2, 10], "D").array,
    "dates": np.array([dt.date(2024, 1, day) for day in (1, 2, 10)]),
    "times of day": np.array([dt.time(9), dt.time(10, 30), None]),
    "decimals": np.array([Decimal("2.50"), Decimal("10.25"), Decimal(10**30 + 1)]),
    "huge": np.array([2, 10, 2**70 + 1]),
    "uuids": np.array([uuid.UUID(int=number) for number in (2, 10, 2**127)]),
    "bytes": np.array([b"a", b"a\0", b"\xff"], object),
}
ARROW = {
    "uuid": pa.array([uuid.UUID(int=number).bytes for number in (2, 10, 2**127)], pa.uuid()),
    "binary": pa.array([b"", b"\xfe", b"\xff"]),
    "fixed binary": pa.array([b"ab", b"cd", None], pa.binary(2)),
    "decimal": pa.array([2, 10, 10**37 + 1], pa.decimal128(38, 0)),
    "time": pa.array([dt.time(9), dt.time(10, 30), None], pa.time32("ms")),
    "offset": pa.array(ZONED.tz_convert(INDIA)),
    "periods": pa.array(PANDAS["periods"]),
    "intervals": pa.array(PANDAS["intervals"]),
    "ordered": pa.array(PANDAS["ordered"]),
    "the empty category": pa.array(["", "a", None]).dictionary_encode(),
    "uint64": pa.array([2**63 + 1, 2**63 + 2, None], pa.uint64()),
}
POLARS = {
    "enum": pl.Series(["low", "mid", "high"], dtype=pl.Enum(["none", "low", "mid", "high"])),
    "categorical": pl.Series(["", "a", None], dtype=pl.Categorical),
    "int128": pl.Series([2, 10, 2**100], dtype=pl.Int128),
    "decimal": pl.Series([Decimal("2.5"), Decimal(10), None], dtype=pl.Decimal(10, 2)),
    "time": pl.Series([dt.time(9), dt.time(10, 30), None]),
    "binary": pl.Series([b"a", b"\xff", None]),
    "zoned": pl.Series(ZONED),
    "uint8": pl.Series([2, 10, None], dtype=pl.UInt8),
}
SHUFFLE = [2, 0, 1, 0]


def build_shuffled_frame(labels):
    return pd.DataFrame({"g": pd.Series(labels), "y": ERRORS, "p": 0}).iloc[SHUFFLE]


@pytest.mark.parametrize("kind", PANDAS)
def test_pandas_labels(kind, either_path, tmp_path):
    frame, expected = build_shuffled_frame(PANDAS[kind]), pd.Series(PANDAS[kind], name="g")
    table = ef.evaluate_table(frame, "y", "p", "mae", by="g")
    pd.testing.assert_series_equal(table["g"], expected)
    assert table["mae"].tolist() == ERRORS
    accumulator = ef.Accumulator("mae").update(frame.y[:2], 0, by=frame.g[:2])
    accumulator.save(tmp_path / "state")
    result = ef.Accumulator.load(tmp_path / "state").update(frame.y[2:], 0, by=frame.g[2:]).result()
    assert result["mae"].tolist() == ERRORS
    expected_groups = expected.dropna().tolist()
    assert result.groups[: len(expected_groups)].tolist() == expected_groups
    assert kind == "dates" or result.to_pandas()["group"].dropna().tolist() == expected_groups
    assert result.to_polars()["group"].n_unique() == 3
    assert result == ef.evaluate(da.from_array(frame.y.to_numpy(), 3), 0, "mae", by=frame.g)


@pytest.mark.parametrize("kind", ARROW)
def test_arrow_and_parquet_labels(kind, tmp_path, capsys):
    table = pa.table({"g": ARROW[kind], "y": ERRORS, "p": [0] * 3}).take(SHUFFLE)
    scores = ef.evaluate_table(pa.concat_tables([table[:1], table[1:]]), "y", "p", "mae", by="g")
    assert (scores["g"].type, scores["g"].to_pylist()) == (
        ARROW[kind].type,
        ARROW[kind].to_pylist(),
    )
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=2)
    from_file = ef.evaluate_table(path, "y", "p", "mae", by="g")
    assert from_file["mae"].to_list() == scores["mae"].to_pylist() == ERRORS
    assert from_file["g"].n_unique() == 3


@pytest.mark.parametrize("kind", POLARS)
def test_polars_labels(kind, either_path):
    frame = pl.DataFrame({"g": POLARS[kind], "y": ERRORS, "p": 0})[SHUFFLE]
    for source in (frame, frame.lazy()):
        scores = ef.evaluate_table(source, "y", "p", "mae", by="g")
        assert scores["g"].equals(POLARS[kind], check_dtypes=True)
        assert scores["mae"].to_list() == ERRORS


@pytest.mark.parametrize(
    ("labels", "first"),
    [
        (ARROW["uint64"], "9223372036854775809"),
        (ARROW["offset"], "2024-03-30T16:30:00+05:30"),
        (ARROW["periods"], "2024-11"),
        (ARROW["intervals"], "(0, 5]"),
        (ARROW["uuid"], "00000000-0000-0000-0000-000000000002"),
        (ARROW["time"], "09:00:00"),
        (pa.array([47.123451, 47.123452, np.inf]), "47.123451"),
        (pa.array(PANDAS["float32"]), "0.1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_are_printed_in_full(labels, first, tmp_path, capsys):
    pq.write_table(
        pa.table({"g": labels, "y": ERRORS, "p": [0] * 3}), path := tmp_path / "t.parquet"
    )

    def get_output(output_format):
        assert not main(
            [
                "score",
                str(path),
                "--true",
                "y",
                "--pred",
                "p",
                "--by",
                "g",
                "--format",
                output_format,
            ]
        )
        return capsys.readouterr().out

    assert get_output("table").splitlines()[1].strip().startswith(first + " ")
    assert next(csv.DictReader(io.StringIO(get_output("csv"))))["g"] == first
    json_labels = [row["g"] for row in json.loads(get_output("json"))]
    assert (str(json_labels[0]), len(set(json_labels))) == (first, 3)


def test_pandas_types_in_parquet_before_pandas_is_imported(tmp_path, python):
    build_shuffled_frame(PANDAS["periods"]).to_parquet(tmp_path / "t.parquet")
    script = """
        import sys, errfold
        print(*errfold.evaluate_table(sys.argv[1], "y", "p", by="g")["g"])
        """
    assert python(script, tmp_path / "t.parquet") == "2024-11 2024-12 2025-01"


@pytest.mark.parametrize(
    "times",
    [np.array(["1500-01-01", "9999-12-31"], "M8[us]"), np.array([1, 2], "M8[ns]")],
    ids=["wide range", "nanoseconds"],
)
def test_int96_times_are_read_as_written(tmp_path, times):
    table = pa.table({"g": times, "y": [1, 2], "p": [0, 0]})
    pq.write_table(
        table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    groups = ef.evaluate_table(tmp_path / "t.parquet", "y", "p", by="g")["g"]
    np.testing.assert_array_equal(groups.to_numpy(), times)


def test_chunked_dictionaries():
    def build_segment(values):
        return pa.DictionaryArray.from_arrays(np.arange(len(values), dtype=np.int8), values)

    names = [f"{number:03}" for number in range(200)]
    column = pa.chunked_array(
        [build_segment([*names[:100], None]), build_segment([None, *names[100:]])]
    )
    assert ef.evaluate(np.ones(202), 0, by=column).groups.tolist() == [*names, None]
    table = pa.table({"g": column, "y": np.ones(202), "p": np.ones(202)})
    assert ef.evaluate_table(table, "y", "p", by="g")["g"].to_pylist() == [*names, None]
    assert ef.evaluate([1], 0, by=pa.array([""]).dictionary_encode()).groups.tolist() == [""]


def test_category_orders_from_several_chunks_are_merged():
    accumulator = ef.Accumulator("mae")
    for categories in (["low", "high"], ["least", "low", "mid", "high"]):
        labels = pd.Categorical(categories, categories, ordered=True)
        accumulator.update(np.ones(len(labels)), 0, by=labels)
    assert accumulator.result().groups.tolist() == ["least", "low", "mid", "high"]


def test_an_index_level_is_a_column():
    frame = pd.DataFrame({"store": ["b", "a"], "week": [1, 1], "y": [1, 2], "p": 0})
    for indexed in (frame.set_index("store"), frame.set_index(["store", "week"])):
        assert ef.evaluate_table(indexed, "y", "p", "mae", by="store")["mae"].tolist() == [2, 1]


def test_ambiguous_local_times_are_distinct_labels():
    times = [
        dt.datetime(2024, 10, 27, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Paris"))
        for fold in (0, 1)
    ]
    assert ef.mae([1, 3], 0, by=times).tolist() == [1, 3]


def test_label_equality_across_types():
    accumulator = ef.Accumulator("mae").update([1], 0, by=[2]).update([3], 0, by=[Decimal("2.0")])
    assert accumulator.update([5], 0, by=[2.0]).result()["mae"].tolist() == [3]
    day = dt.date(2024, 1, 31)
    for typed, text in [
        (7, "7"),
        (7.0, "7"),
        (day, "2024-01-31"),
        (day, "2024-01-31 00:00:00"),
        (uuid.UUID(int=1), str(uuid.UUID(int=1))),
        (True, "true"),
    ]:
        for first, second in ((typed, text), (text, typed)):
            scale = ef.naive_scale([0, 9, 4], series=[first] * 3, season={second: 2})
            assert ef.mase([8], 0, series=[second], scale=scale) == 2
    with pytest.raises(ValueError, match=r"history.* 7\b"):
        ef.mase([8], 0, series=[7], scale=ef.naive_scale([0, 4], series=["007"] * 2))
    with pytest.raises(InputError, match="01:00:00"):
        ef.Accumulator().update([1], 1, by=[dt.time(1)]).update([1], 1, by=[uuid.UUID(int=1)])


def test_periods_match_their_strings_in_an_older_checkpoint():
    accumulator = ef.Accumulator("mae").update([1], 0, by=["2024-11"])
    result = accumulator.update(ERRORS, 0, by=PANDAS["periods"]).result()
    assert (result.groups[0], result.count.tolist()) == ("2024-11", [2, 1, 1])


def test_int96_times_beside_repeated_text_in_short_row_groups(tmp_path):
    days = np.datetime64("2024-01-01", "ns") + np.arange(3000) % 3 * np.timedelta64(1, "D")
    table = pa.table({"y": np.arange(3000.0) % 3, "p": np.zeros(3000), "id": ["a"] * 3000})
    options = {"use_deprecated_int96_timestamps": True, "row_group_size": 1000}
    pq.write_table(table.append_column("day", [days]), tmp_path / "t.parquet", **options)
    scores = ef.evaluate_table(tmp_path / "t.parquet", "y", "p", "mae", by=["id", "day"])
    assert scores["mae"].to_list() == [0, 1, 2]
