"""`--worst`, for `score` and `merge`."""

import numpy as np
import polars as pl
import pytest

ARRAYS = ("score", "true.npy", "pred.npy", "--metrics", "rmse")
TABLE = ("score", "table.parquet", "--true", "y", "--pred", "a", "--pred", "b", "--metrics", "rmse")


def list_pairs(output):
    return [(row["model"], row["index"]) for row in output["worst"]]


def test_json_has_the_scores_and_the_pairs(get_rows):
    output = get_rows(*ARRAYS, "--worst", "1")
    assert output["scores"] == get_rows(*ARRAYS)
    assert output["worst"] == [
        {"model": "pred", "index": 1, "y_true": 10.0, "y_pred": 30.0, "error_share": 1.0}
    ]


@pytest.mark.parametrize(("name", "separator"), [("table", None), ("csv", ",")])
def test_a_second_table_follows_the_scores(run_cli, name, separator):
    _, out, _ = run_cli(*TABLE, "--worst", "1", "--format", name)
    scores, worst = out.split("\n\n")
    assert scores + "\n" == run_cli(*TABLE, "--format", name)[1]
    rows = [line.split(separator)[:2] for line in worst.splitlines()]
    assert rows == [["model", "index"], ["a", "0"], ["b", "2"]]


def test_an_undefined_share_is_null(get_rows):
    np.save("pred.npy", np.load("true.npy"))
    assert get_rows(*ARRAYS, "--worst", "1")["worst"][0]["error_share"] is None


def test_merged_runs_count_on(get_rows, get_error):
    get_rows(*ARRAYS, "--worst", "3", "--save", "first")
    np.save("true.npy", [40.0, 1.0])
    np.save("pred.npy", [0.0, 0.0])
    get_rows(*ARRAYS, "--worst", "2", "--save", "second")
    output = get_rows("merge", "first", "second", "--worst", "2")
    assert list_pairs(output) == [("pred", 4), ("pred", 1)]
    assert output["worst"][0]["error_share"] == pytest.approx(1600 / 2001)
    assert get_rows("merge", "first", "second") == output["scores"]
    assert "--worst" in get_error("merge", "first", "second", "--worst", "3")
    assert "--worst" in get_error("merge", "first", "second", "--save", "total")


def test_a_saved_total_keeps_every_pair(get_rows):
    expected = get_rows(*TABLE, "--worst", "2", "--confidence", "0.9", "--save", "run")["worst"]
    assert len(get_rows("merge", "run", "--worst", "1", "--save", "total")["worst"]) == 2
    assert get_rows("merge", "total", "--worst", "2")["worst"] == expected


def test_runs_with_text_labels_merge(get_rows):
    pl.read_parquet("table.parquet").write_csv("table.csv")
    arguments = ("score", "table.csv", *TABLE[2:], "--by", "shop", "--worst", "1")
    assert get_rows(*arguments, "--save", "run") == get_rows("merge", "run", "--worst", "1")


def test_invalid_counts_are_rejected(get_rows, get_error):
    get_rows(*ARRAYS, "--save", "run")
    assert "--worst" in get_error(*ARRAYS, "--worst", "0")
    assert "--worst" in get_error("merge", "run", "--worst", "0")
    assert "--worst" in get_error("merge", "run", "--worst", "1")
