"""Results as HTML and frames."""

import numpy as np
import polars as pl

import errfold as ef
from errfold.cli import main


def test_html_keeps_labels_as_text():
    html = ef.evaluate([1, 2], 0, "mae", by=["<script>", "a&b"])._repr_html_()
    assert "<td>&lt;script&gt;</td><td>1</td>" in html
    assert "<script>" not in html


def test_csv_keeps_labels_as_text(tmp_path, capsys):
    path = tmp_path / "table.parquet"
    pl.DataFrame({"key": ["a\r=1", "@b"], "y": [1, 2], "p": 0}).write_parquet(path)
    flags = "--true y --pred p --by key --metrics bias --format csv"
    assert main(["score", str(path), *flags.split()]) == 0
    assert capsys.readouterr().out.split("\n")[1:-1] == ["'@b,p,1,0,2.0", '"a\r=1",p,1,0,1.0']


def test_a_long_result_is_truncated():
    result = ef.evaluate(np.ones((2, 5000)), 0, "mae", axis=0)
    assert len(repr(result).splitlines()) == result._repr_html_().count("<tr>") == 22


def test_conversion_to_frames():
    result = ef.evaluate([1, 2, 4], 0, "mae", by=[5, None, 5])
    assert result.to_polars().rows() == [(5, 2, 0, 2.5), (None, 1, 0, 2)]
    assert result.to_pandas().to_dict("list")["group"] == [5, None]
    grid = ef.evaluate(np.arange(8).reshape(2, 2, 2), 0, "mae", axis=1).to_polars()
    assert grid.select("index_0", "index_1", "mae").rows() == [
        (0, 0, 1),
        (0, 1, 2),
        (1, 0, 5),
        (1, 1, 6),
    ]
    assert ef.evaluate([1], [3], "mae").to_pandas().to_dict("records") == [
        {"count": 1, "omitted": 0, "mae": 2}
    ]
