"""CSV dialects, number formats and summary rows."""

import gzip
import os
import threading

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import InputError, SimilarLabelsWarning
from errfold.tables.csv import blocks, reader

CLEAN = "store,actual,my_model\n007,1500.5,1400\n7,2.25,3\nNA,10,12.5\n7,4,4.75\n"
EXPECTED = [("007", 100.5), ("7", -0.75), ("NA", -2.5)]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
QUOTED = "".join(
    ",".join(f'"{field}"' for field in line.split(",")) + "\n" for line in CLEAN.splitlines()
)

VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1500", "1.500").replace("1400", "1.400,0"),
    "quoted thousands": CLEAN.replace("1500.5", '"1,500.5"'),
    "spaced thousands": EUROPEAN.replace("1500", "1\u00a0500").replace("1400", "1 400"),
    "minus signs": CLEAN.replace("10,12.5", "\u221212.5,\u221210"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs with decimal commas": EUROPEAN.replace(";", "\t"),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n"),
    "empty cells": CLEAN + ",,\n,,\n",
    "title": "Backtest of actual sales, 2024\n\n" + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "header spelling": CLEAN.replace("store,actual,my_model", "Store , ACTUAL,My Model"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": QUOTED,
    "unused column": CLEAN.replace("\n", ',"a,\nb"\n').replace('"a,\nb"', "note", 1),
    "stray quote": CLEAN.replace("\n", ',5" disk\n'),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
}


@pytest.fixture(params=[1 << 20, 50], ids=["one block", "small blocks"])
def score_by_store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)

    def run(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        table = ef.evaluate_table(
            tmp_path / name, "actual", "my_model", "bias", by="store", **options
        )
        return table.select("store", "bias").rows()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_dialect_gives_the_same_result(score_by_store, variant):
    assert score_by_store(VARIANTS[variant]) == EXPECTED


@pytest.mark.parametrize("missing_text", ["", "NA", "n/a", "NaN", "null", "#N/A", "None", "-"])
def test_missing_values(score_by_store, missing_text):
    content = CLEAN + f"7,{missing_text},3\n"
    assert score_by_store(content, nan_policy="omit") == EXPECTED
    with pytest.raises(ValueError, match=r"'actual' is missing .*data row 5"):
        score_by_store(content)


def test_encodings_and_gzip(score_by_store):
    accented = CLEAN.replace("NA", "Zürich")
    for encoding in ("cp1252", "utf-16"):
        assert score_by_store(accented.encode(encoding), encoding=encoding)[2] == ("Zürich", -2.5)
        with pytest.raises(InputError, match="utf-8") as caught:
            score_by_store(accented.encode(encoding))
        assert caught.value.parameters == ("encoding",)
    compressed = gzip.compress(CLEAN.encode())
    assert score_by_store(compressed, "table.csv.gz") == EXPECTED
    with pytest.raises(InputError, match="truncated or corrupt"):
        score_by_store(compressed[:-12], "table.csv.gz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("store,actual,my_model\n", "no rows"),
        (CLEAN + "7,1", "line 6 .* 2 fields"),
        (CLEAN + "7,1,5,2\n", "line 6 .* 4 fields"),
        ("note,store,actual,my_model,more\na,7,1,5,2,b\na,7,1,2\n", "line 2 .* 6 fields"),
        (CLEAN + '"7,1,2\n', "line 6 .* malformed"),
        (CLEAN + "\n7,12 kg,2\n", "line 7: '12 kg' in column 'actual' is not a number"),
        (CLEAN + CLEAN, "line 6: 'actual'"),
        (CLEAN + "7,9007199254740993,2\n", "line 6: .* float64 would round"),
        ("store;actual;my_model\n1;1.234;5\n", "line 2: '1.234' .* ambiguous.*decimal="),
        ('store,actual,my_model\n1,"1,234",5\n', "line 2: '1,234' .* ambiguous"),
        (EUROPEAN + "7;1.5;2\n", "line 6: '1.5' .* decimal mark ','"),
        ("store,actual,actual,my_model\n1,2,3,4\n", "more than one column named 'actual'"),
        (
            "A title\nstore,actuals,my_model\n1,2,3\n",
            "unknown column 'actual'; the nearest is 'actuals'",
        ),
    ],
)
def test_the_cause_and_the_line_are_named(score_by_store, content, cause):
    with pytest.raises(ValueError, match=cause):
        score_by_store(content)


def test_a_row_of_totals_is_not_scored(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(CLEAN + "Total,1516.75,1420.25\n,,\n")
    with pytest.raises(InputError, match=r"line 6 .*totals"):
        ef.evaluate_table(path, "actual", "my_model")
    path.write_text(CLEAN + "Total,1,2\nTotal,3,4\n")
    assert ef.evaluate_table(path, "actual", "my_model")["count"][0] == 6


def test_the_decimal_option_resolves_an_ambiguous_value(score_by_store):
    content = "store;actual;my_model\na;1.250;0\n"
    assert score_by_store(content, decimal=".") == [("a", 1.25)]
    assert score_by_store(content, decimal=",") == [("a", 1250)]


def test_plain_integer_labels_sort_as_numbers(score_by_store):
    assert score_by_store("store,actual,my_model\n10,1,0\n,3,0\n2,2,0\n") == [
        (2, 2),
        (10, 1),
        (None, 3),
    ]


def test_integers_may_turn_to_decimals_late(tmp_path):
    (tmp_path / "late.csv").write_text("y,p\n" + "1000,1000\n" * 1_000_000 + "0.5,0\n")
    assert ef.evaluate_table(tmp_path / "late.csv", "y", "p", "max_error")["max_error"][0] == 0.5


def build_rows_with_notes(notes):
    return "y,p,note\n" + "".join(f"{row},{row + 1},{notes.get(row, 'x')}\n" for row in range(1000))


@pytest.fixture(params=[1 << 20, 300], ids=["one block", "small blocks"])
def score_ungrouped(request, tmp_path, monkeypatch):
    """Return a function that gives the count, omitted count and bias of a file."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)

    def run(content, y="y", p="p", name="t.csv", metrics="bias", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ef.evaluate_table(tmp_path / name, y, p, metrics, **options).row(0)[1:]

    return run


@pytest.mark.parametrize("note", [r'"TV 55\" black"', '"5" nail"', '5" nail', '"a\nb,\n""c"""'])
def test_irregular_quotes_lose_no_rows(score_ungrouped, note):
    assert score_ungrouped(build_rows_with_notes({10: note, 900: note})) == (1000, 0, -1)


@pytest.mark.parametrize(
    "notes",
    [
        {10: '"', 900: '"'},
        {10: '"', 11: '"'},
        {10: '"big', 900: '5"'},
        {10: r'"55\""', 900: r'"55\""'},
        {10: '"open'},
    ],
    ids=str,
)
def test_stray_quotes_that_span_rows_raise_with_their_line(score_ungrouped, notes):
    with pytest.raises(InputError, match="line 12 "):
        score_ungrouped(build_rows_with_notes(notes))


@pytest.mark.parametrize(
    "content",
    [
        "Datum;y;p;Umsatz, netto\n1.1.2024;1,5;2,5;3\n2.1.2024;2;3;4\n",
        'id,"a note\non two lines",y,p\n1,x,1,2\n2,x,2,3\n',
        '"id","y\n","p"\n1,1,2\n2,2,3\n',
        '"y" "p"\n"1" 1 2\n"2" 2 3\n',
        '"y","p"\n"Lyon",1,2\n"Nice",2,3\n',
        "y\tp\n1\t1\t2\n2\t2\t3\n",
        'The "best run\ny,p\n1,2\n2,3\n',
        'y,p\n"1,200.5","1,201.5"\n1209,"1,210"\n',
        'y,p\n"1,200.5",1201.5\n1209,"1,210"\n',
        "id,y,p\nx^a,1,2\nx^b,2,3\n",
        f"y,p,note\n1,2,{'x' * 140_000}\n\n2,3,\n",
        "id,y,p\nmedian,1,2\nmean,2,3\n",
    ],
    ids=lambda content: content[:20],
)
def test_irregular_headers_and_fields(score_ungrouped, content):
    assert score_ungrouped(content) == (2, 0, -1)


def test_rows_with_one_field_too_many_are_not_taken_for_row_names(score_ungrouped):
    for content in ("y,p\n1,2,\n2,3,\n", "y,p\n7,5,2\n9,5,3\n"):
        with pytest.raises(InputError, match=r"line 2 .* 3 fields"):
            score_ungrouped(content)


@pytest.mark.parametrize(("suffix", "codec"), [("bz2", "bz2"), ("zst", "zstd"), ("GZ", "gzip")])
def test_compression(score_ungrouped, tmp_path, suffix, codec):
    with pa.CompressedOutputStream(str(tmp_path / "packed"), codec) as stream:
        stream.write(build_rows_with_notes({}).encode())
    compressed = (tmp_path / "packed").read_bytes()
    assert score_ungrouped(compressed, name=f"t.csv.{suffix}") == (1000, 0, -1)
    with pytest.raises(InputError, match="truncated or corrupt"):
        score_ungrouped(compressed[:-5], name=f"t.csv.{suffix}")


@pytest.mark.parametrize(
    "last",
    ["Total,30,35", "All,15,17.5", "Mean,15,17.5", ",30,35", "Total 2024,30,35"],
)
def test_rows_of_totals(score_ungrouped, last):
    with pytest.raises(InputError, match=r"line 4 .*totals"):
        score_ungrouped(f"Store,Total Sales,Fc\nA,10,12\nB,20,23\n{last}\n", "Total Sales", "Fc")


@pytest.mark.parametrize("columns", [["y"], ["y", "w"]])
def test_a_row_of_nulls_is_not_a_blank_line(tmp_path, columns):
    history = pl.DataFrame(dict.fromkeys(columns, pl.Series([1, None, 5, 6])))
    history.write_csv(tmp_path / "history.csv")
    test = pl.DataFrame({"y": [1], "p": [0]})
    for train in (history, tmp_path / "history.csv"):
        assert ef.evaluate_table(test, "y", "p", "mase", train=train)["mase"][0] == 1


def test_labels_are_normalized_except_for_case(score_by_store):
    assert score_by_store("store,actual,my_model\nN\u00e9,1,0\nNe\u0301,3,0\n") == [("N\u00e9", 2)]
    assert score_by_store("store,actual,my_model\nLe Mans,1,0\nLe\u00a0Mans,3,0\n") == [
        ("Le Mans", 2)
    ]
    with pytest.warns(SimilarLabelsWarning, match="'Lyon' and 'LYON' in column 'store'"):
        assert score_by_store("store,actual,my_model\nLyon,1,0\nLYON,3,0\n") == [
            ("LYON", 3),
            ("Lyon", 1),
        ]


def test_a_decomposed_name_in_a_frame_matches_a_csv(tmp_path):
    history = pl.DataFrame({"id": "Ne\u0301", "y": [1, 3]})
    history.with_columns(p=0).write_csv(tmp_path / "t.csv")
    scores = ef.evaluate_table(tmp_path / "t.csv", "y", "p", "mase", series="id", train=history)
    assert scores["mase"][0] == 1


def test_limits_and_other_formats(tmp_path):
    for name, content, cause in [
        ("long.csv", b"y,p," * 5_000_000, "line 1 is longer than 8 MB"),
        ("late.csv", b"y,p\n1,2\n" + b"7" * 20_000_000, "line 3 is longer than 8 MB"),
        ("wide.csv", b"y,p" + b",x" * 3_000_000 + b"\n1,2\n", "limit is 100,000"),
        ("both.npz", b"PK\3\4\xff", r"\.npz file"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ef.evaluate_table(tmp_path / name, "y", "p")


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_an_unclosed_quote_on_the_last_line_raises(score_ungrouped, line_break):
    with pytest.raises(InputError, match=r"line 1001 .*quote"):
        score_ungrouped(build_rows_with_notes({999: '"open'}).replace("\n", line_break))


def test_stray_quotes_are_detected_with_mixed_line_breaks(score_ungrouped):
    content = build_rows_with_notes({10: '"', 11: '"'}).replace("x\n", "x\r", 1)
    with pytest.raises(InputError, match=r"line 12 .*quote"):
        score_ungrouped(content)


def test_ambiguous_first_rows_take_the_mark_of_a_later_row(tmp_path):
    (path := tmp_path / "t.csv").write_text("y;p\n" + "1,250;1,000\n" * 10_000 + "0,5;0,25\n")
    assert ef.evaluate_table(path, "y", "p", "bias")["bias"][0] == 0.25


@pytest.mark.parametrize("delimiter", "\t,|;")
@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("y;p\n1.250;980\n", 2),
        ("y;p\n1.253;2.001\n980;1.107\n", 2),
        ("y;p\n" + "980;980\n" * 200 + "1.250;980\n", 202),
        ("y;p\n" + "1.250;1.100\n" * 200 + "1.250;980\n", 2),
        ("y;p;time;price\n1.250;980;10:00:00.000;0.5\n", 2),
    ],
    ids=["one row", "no padding", "late mark", "late integer", "unscored points"],
)
def test_an_ambiguous_value_needs_the_decimal_option(score_ungrouped, delimiter, content, line):
    content = content.replace(";", delimiter)
    with pytest.raises(InputError, match=f"line {line}:") as caught:
        score_ungrouped(content)
    assert caught.value.parameters == ("decimal",)
    assert score_ungrouped(content, decimal=",")[2] > -1000


def test_the_error_gives_both_interpretations(score_ungrouped):
    with pytest.raises(InputError, match=r"decimal=','.* 1\.234.*decimal='\.'.* 1234"):
        score_ungrouped('y,p\n"1,234","1,200"\n')
    assert score_ungrouped('y,p\n"1,234","1,200"\n', decimal=".") == (1, 0, 34)


def test_three_decimals_throughout_are_fractions_between_commas(score_ungrouped):
    assert score_ungrouped("y,p\n" + "1.250,2.000\n" * 200) == (200, 0, -0.75)
    with pytest.raises(InputError, match="decimal="):
        score_ungrouped("y\tp\n1.250\t2.000\n")


@pytest.mark.parametrize(("last", "bias"), [("270,5;0,5", 270), ("-978.25;0.5", -978.75)])
def test_the_last_row_proves_the_mark_of_the_first(score_ungrouped, last, bias):
    assert score_ungrouped("y;p\n" + "1.250;980\n" * 200 + last) == (201, 0, bias)


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_without_proof_takes_the_mark_of_the_others(tmp_path, order):
    contents = {"commas": "1.250,5", "ambiguous": "1.250", "points": "0.5"}
    for name, value in contents.items():
        (tmp_path / f"{name}.csv").write_text(f"y\tp\n{value}\t0\n")

    def compute_mae(*names):
        paths = [tmp_path / f"{name}.csv" for name in names[::order]]
        return ef.evaluate_table(paths, "y", "p", "mae")["mae"][0]

    assert compute_mae("commas", "ambiguous") == 1250.25
    assert compute_mae("points", "ambiguous") == 0.875
    assert compute_mae("commas", "points") == 625.5
    with pytest.raises(InputError, match=r"ambiguous\.csv.*decimal="):
        compute_mae("commas", "ambiguous", "points")


def test_the_actuals_and_the_forecasts_share_their_evidence(tmp_path):
    def compute_bias(actual, forecast):
        (tmp_path / "y.csv").write_text(f"id,y\n1,{actual}\n")
        (tmp_path / "p.csv").write_text(f"id,p\n1,{forecast}\n")
        options = {"actuals": tmp_path / "y.csv", "on": "id"}
        return ef.evaluate_table(tmp_path / "p.csv", "y", "p", "bias", **options)["bias"][0]

    assert compute_bias("1.250", "0.5") == 0.75
    for values in (("1.250", "980"), ("980", "1.250")):
        with pytest.raises(InputError, match="decimal="):
            compute_bias(*values)


def test_a_pipe_that_contradicts_the_assumed_mark_is_an_error(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = "y;p\n" + "1.250;980\n" * 500_000 + "0,5;1\n"
    threading.Thread(target=pipe.write_text, args=[content], daemon=True).start()
    with pytest.raises(InputError, match=r"line 2: .*decimal="):
        ef.evaluate_table(pipe, "y", "p")


SHOPS = "a,10,12\nb,25,21\nc,40,48\n"


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (SHOPS + "Total,75,81\nAverage,25,27\n", 5),
        (SHOPS + "Total,75,81\nMax,40,48\n", 5),
        ("Total,75,81\n" + SHOPS, 2),
        (SHOPS + "合計,75,81\n", 5),
        (SHOPS + ",75,81\n", 5),
        (SHOPS + "Moyenne,25,27\n", 5),
        (SHOPS + "North,75,81\nd,5,6\ne,9,8\nSouth,14,14\nAll,89,95\n", 9),
        ("a,100.4,120.4\nb,250.4,210.4\nc,400.4,480.4\nSuma,751,811\n", 5),
        (SHOPS * 100 + "Yhteensä,7500,8100\n\n", 302),
    ],
    ids=range(9),
)
def test_summary_rows_are_detected_by_arithmetic(score_ungrouped, rows, line):
    with pytest.raises(InputError, match=f"line {line} .*totals"):
        score_ungrouped("shop,y,p\n" + rows)


def test_totals_are_reported_before_their_empty_time(score_ungrouped):
    history = pl.DataFrame({"ds": [1, 2], "y": [0, 1]})
    with pytest.raises(InputError, match=r"line 4 .*totals"):
        score_ungrouped("ds,y,p\n3,10,12\n4,25,21\n,35,33\n", train=history, metrics="mase")


def test_sums_without_a_label_column(score_ungrouped):
    with pytest.raises(InputError, match=r"line 5 .*totals"):
        score_ungrouped("y,p\n10,12\n25,21\n40,48\n75,81\n")


@pytest.mark.parametrize(
    "rows",
    [
        "a,1,1\nb,2,2\nc,3,3\n",
        "a,10,11\nb,20,22\nc,30,33\n",
        "a,1,2\nb,3,4\nc,2,3\n",
        "a,1,2\na,2,3\na,3,5\n",
        "a,5,4\nb,5,4\nc,5,4\nd,5,4\n",
        "a,0,0\nb,7,9\nc,0,0\nd,7,9\n",
        "".join(f"s{number},{number},{2 * number}\n" for number in range(1, 8)),
        SHOPS + "Total,7,9\n",
        "a,-1,-1\nb,-1,-1\nc,3,3\nd,1,1\n",
        "a,1,2\nb,3,1\nc,4,3\n",
        "a,1,5\nb,3,1\nc,2,3\n",
        "a,3,6\nb,2,0\nc,3,3\nd,8,9\ne,2,0\nf,1,9\n",
        "s1,1,0\ns2,1,1\ns3,1,1\ns4,3,2\n",
        "".join(f"s{n},{n % 11},{n * 3 % 13}\n" for n in range(1000)) + "last,5,6\n",
    ],
    ids=range(14),
)
def test_coincidences_are_scored(score_ungrouped, rows):
    assert score_ungrouped("shop,y,p\n" + rows)[0] == rows.count("\n")


@pytest.mark.parametrize(
    "labels", [["1.0", "2.0", "10.0"], ["-3", "0.5", "1e3"], ["9 Jan 2024", "1 Feb 2024"]]
)
def test_labels_sort_by_value_and_keep_their_text(score_by_store, labels):
    rows = "".join(f"{label},1,0\n" for label in reversed(labels))
    assert [row[0] for row in score_by_store("store,actual,my_model\n" + rows)] == labels


def test_thousands_of_models(tmp_path):
    models = [f"m{number}" for number in range(8000)]
    (path := tmp_path / "t.csv").write_text(f"y,{','.join(models)}\n0.5{',1.5' * 8000}\n")
    assert ef.evaluate_table(path, "y", models, "mae")["mae"].to_list() == [1] * 8000


def test_a_forked_child_scores_a_csv(python, tmp_path):
    rows = "".join(f"{row},{row % 700},{row},1,N\u00e9 \n" for row in range(1000))
    (tmp_path / "t.csv").write_text(f"id,week,y,p,name\n\n{rows}", encoding="utf-8")
    script = f"""
        import os, signal
        import polars as pl, pyarrow as pa, pyarrow.parquet, errfold as ef

        os.chdir({str(tmp_path)!r})
        times = pa.array(range(300), pa.timestamp("s", "Europe/Paris"))
        pa.parquet.write_table(pa.table(dict(t=times, y=[1.0] * 300, p=[0.0] * 300)), "t.parquet")

        def count_rows():
            options = dict(by=["id", "name"], actuals="t.csv", on=["id", "week"])
            joined = ef.evaluate_table("t.csv", "y", "p", "mae", **options)
            return len(joined) + len(ef.evaluate_table("t.parquet", "y", "p", "mae", by="t"))

        count_rows()
        pl.DataFrame(dict(a=range(9))).select(pl.all().sum())  # starts Polars' threads
        if not os.fork():
            signal.alarm(20)
            os._exit(count_rows() != 1300)
        print(os.wait()[1])
        """
    assert python(script) == "0"


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
def test_parsing_does_not_replace_the_sigint_handler(python, tmp_path):
    (tmp_path / "t.csv").write_text("y,p\n" + "1.5,2\n" * 2_000_000)
    script = f"""
        import ctypes, signal, threading, time
        import polars, errfold as ef  # importing Polars chains a handler of its own

        def get_handler():
            action = (ctypes.c_void_p * 32)()
            ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
            return action[0]

        def watch_handler():
            while True:
                handlers.add(get_handler())
                time.sleep(0.001)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        handlers = {{get_handler()}}
        threading.Thread(target=watch_handler, daemon=True).start()
        ef.evaluate_table({str(tmp_path / "t.csv")!r}, "y", "p", "mae", threads=1)
        print(len(handlers))
        """
    assert python(script) == "1"


LINE_BREAKS = st.sampled_from(["\n", "\r", "\r\n"])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(LINE_BREAKS, st.none() | LINE_BREAKS), min_size=1, max_size=30),
    st.sampled_from([16, 70, 1 << 20]),
    st.sampled_from(["", '1,2,"cut', "x,2,a"]),
)
def test_any_line_breaks_in_and_between_rows(tmp_path_factory, rows, block, last):
    notes = ((f'"a{inner}b"' if inner else "a", end) for end, inner in rows)
    content = ("y,p,note\n" + "".join(f"1,2,{note}{end}" for note, end in notes) + last).encode()
    (path := tmp_path_factory.mktemp("breaks") / "t.csv").write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", block)
        patch.setattr(reader, "_HEADER_SEARCH_BYTES", 1)
        if last:
            with pytest.raises(InputError, match=rf"line {len(content.splitlines())}\b"):
                ef.evaluate_table(path, "y", "p", "bias")
        else:
            assert ef.evaluate_table(path, "y", "p", "bias").row(0)[1:] == (len(rows), 0, -1)


def test_the_error_names_the_stray_quote_and_not_the_next_quoted_field(score_ungrouped):
    with pytest.raises(InputError, match=r"line 12 .*quote"):
        score_ungrouped(build_rows_with_notes({10: '"a', 900: '"x\ny"'}))


def test_the_error_names_the_value_that_conflicts_with_the_first_mark(score_ungrouped):
    with pytest.raises(InputError, match=r"line 3: '1\.5'"):
        score_ungrouped("y;p\n1,5;2\n1.5;2\n")


def build_subtotal_rows(group_count, row_count, is_total_first):
    lines = []
    for group in range(group_count):
        pairs = [(100 + group + week % 7, 90 + week % 11) for week in range(row_count)]
        rows = [f"s{group},{week},{y},{p}\n" for week, (y, p) in enumerate(pairs)]
        total = [f"s{group} Total,,{sum(y for y, _ in pairs)},{sum(p for _, p in pairs)}\n"]
        lines += total + rows if is_total_first else rows + total
    return lines


@pytest.mark.parametrize("is_total_first", [False, True])
@pytest.mark.parametrize(("group_count", "row_count"), [(2, 3), (5, 104), (3000, 52)])
def test_subtotals_without_a_grand_total(tmp_path, group_count, row_count, is_total_first):
    lines = build_subtotal_rows(group_count, row_count, is_total_first)
    (path := tmp_path / "t.csv").write_text("shop,week,y,p\n" + "".join(lines))
    with pytest.raises(InputError, match=f"line {2 if is_total_first else len(lines) + 1} .*total"):
        ef.evaluate_table(path, "y", "p")


@pytest.mark.slow
def test_random_tables_of_small_counts_are_scored_unless_they_have_totals(tmp_path, rng):
    def write_counts(names, counts):
        lines = [f"{name},{y},{p}\n" for name, (y, p) in zip(names, counts, strict=False)]
        (tmp_path / "t.csv").write_text("shop,y,p\n" + "".join(lines))
        return tmp_path / "t.csv"

    for _ in range(600):
        counts = rng.integers(0, 10, (rng.integers(4, 13), 2))
        scores = ef.evaluate_table(write_counts("abcdefghijkl", counts), "y", "p", "mae")
        assert scores["count"][0] == len(counts)
    for _ in range(50):
        counts = rng.integers(1, 5, (6, 2))
        path = write_counts([*"abcdef", "Total"], [*counts, counts.sum(axis=0)])
        with pytest.raises(InputError, match=r"line 8 .*totals"):
            ef.evaluate_table(path, "y", "p", "mae")


def test_counts_that_resemble_subtotals_are_scored(score_ungrouped):
    assert score_ungrouped("shop,y,p\n" + "a,1,0\na,0,2\na,1,2\n" * 5)[0] == 15


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1'023.25", 1023.25),
        ("1\u2019023.25", 1023.25),
        ("1.023,25 €", 1023.25),
        ("$1,023.25", 1023.25),
        ("-£5", -5),
        ("$ -5.5", -5.5),
    ],
)
def test_currency_signs_and_apostrophes(tmp_path, text, expected):
    (path := tmp_path / "t.csv").write_text(f"y;p\n{text};0\n", encoding="utf-8")
    assert ef.evaluate_table(path, "y", "p", "bias")["bias"].item() == expected


@pytest.mark.parametrize("text", ["$1.250", "$ -", "5$5", "5'11"])
def test_currency_signs_and_apostrophes_resolve_no_ambiguity(tmp_path, text):
    (path := tmp_path / "t.csv").write_text(f"y;p\n{text};0\n1;2\n")
    with pytest.raises(InputError, match="line 2"):
        ef.evaluate_table(path, "y", "p", nan_policy="omit")


def test_series_labels_in_the_layout_of_a_pivot_table(tmp_path):
    (path := tmp_path / "t.csv").write_text("sku,y,p\na,1,0\n,1,0\n,1,0\nb,5,0\n,5,0\n,5,0\n")
    with pytest.raises(InputError, match="pivot"):
        ef.evaluate_table(path, "y", "p", "mae", series="sku")
    path.write_text("sku,y,p\na,1,0\na,1,0\n" + ",5,0\n" * 4)
    assert ef.evaluate_table(path, "y", "p", "mae", series="sku")["mae"].item() == 3
