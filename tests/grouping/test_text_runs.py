"""Run detection in segment of Arrow's string layouts."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import errfold as ef
from errfold.grouping import packed_strings
from errfold.grouping.values import Labels
from errfold.output import frames
from errfold.sources.arrow_labels import read_arrow_labels

# Few letters and lengths, so that adjacent strings are often equal, or differ in one byte.
TEXTS = st.builds(
    lambda length, index, letter: ("a" * index + letter + "a" * length)[:length],
    st.sampled_from([0, 1, 7, 12, 13, 17, 64, 65, 100]),
    st.integers(0, 99),
    st.sampled_from("ab"),
)


@given(st.lists(st.tuples(TEXTS, st.integers(4, 150)), min_size=1, max_size=20), st.integers(0, 3))
def test_runs_start_where_the_text_changes(runs, offset):
    strings, lengths = zip(*runs, strict=True)
    shared = pl.Series(strings).gather(np.repeat(np.arange(len(runs)), lengths))
    plain, string_list = shared.to_arrow(), shared.to_list()[offset:]
    expected = [
        row for row, text in enumerate(string_list) if not row or text != string_list[row - 1]
    ]
    views = shared.to_arrow(compat_level=pl.CompatLevel.newest())
    for column in (plain, plain.cast("string"), plain.cast(pa.string_view()), views):
        assert read_arrow_labels("id", column[offset:]).starts.tolist() == expected


@pytest.mark.parametrize("prefix", ["store_", "søster_", "\ud800"])
def test_runs_that_span_the_segments_of_a_polars_column(prefix):
    names = [f"{prefix}{number:05}" for number in range(5000)]
    ids, errors = np.repeat(np.array(names, object), 11), np.repeat(np.arange(5000.0), 11)
    if prefix.isprintable():
        ids = pl.concat(
            [pl.Series(segment.tolist()) for segment in np.array_split(ids, 3)], rechunk=False
        )
        assert ids.n_chunks() == 3
    result = ef.evaluate(errors, 0.0, "mae", by=ids)
    assert result["mae"].tolist() == [*range(5000)]
    if prefix.isprintable():
        assert result.to_polars()[:, 0].to_list() == names
    else:  # a lone surrogate is invalid UTF-8, so it must never be passed to Arrow
        assert (
            frames._convert_packed_strings(
                Labels(packed_strings.pack_bytes(packed_strings.encode_utf8(names)))
            )
            is None
        )


@pytest.mark.parametrize("repeats", [1, 20_000])
@pytest.mark.parametrize("invalid_view", [(2, 0xFFFF, 0, 0), (14, 0, 0, 1), (99, 0, 7, 2**31)])
def test_the_view_of_a_null_is_ignored(invalid_view, repeats):
    original = pa.array(np.repeat(["é" * 9, None, "b"], repeats), pa.string_view())
    validity, views, *text = original.buffers()
    views = np.frombuffer(views, np.uint32).reshape(-1, 4).copy()
    views[repeats : 2 * repeats] = invalid_view
    ids = pa.Array.from_buffers(
        original.type, len(original), [validity, pa.py_buffer(views), *text]
    )
    result = ef.evaluate(np.repeat([1.0, 2.0, 3.0], repeats), 0.0, "mae", by=ids)
    assert dict(zip(result.groups, result["mae"], strict=True)) == {"b": 3, "é" * 9: 1, None: 2}
