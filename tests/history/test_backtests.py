"""Cutoffs, scales that never see the future, weights across series, actuals and long tables."""

import datetime as dt
import json
import tracemalloc
import warnings

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import utilsforecast.losses
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import errfold as ef
from errfold.cli import main
from errfold.errors import InputError, UnscoredActualsWarning

HISTORY = pl.DataFrame({"id": "a", "ds": range(6), "y": [0, 1, 2, 3, 10, 20]})
ONE_ORIGIN = HISTORY[4:].with_columns(p=3)
TWO_CUTOFFS = HISTORY[4:].with_columns(p=pl.Series([3, 10]), cutoff=pl.Series([3, 4]))


def list_days(count, start=dt.date(2024, 1, 1)):
    return [start + dt.timedelta(offset) for offset in range(count)]


def write_frame(frame, path, write):
    write(frame, path)
    return path


SOURCES = {
    "polars": lambda frame, _: frame,
    "lazy": lambda frame, _: frame.lazy(),
    "pandas": lambda frame, _: frame.to_pandas(),
    "dask": lambda frame, _: dd.from_pandas(frame.to_pandas(), 2),
    "stream": lambda frame, _: frame.to_arrow().to_reader(2),
    "parquet": lambda frame, path: write_frame(
        frame, path, lambda f, to: f.write_parquet(to, row_group_size=2)
    ),
    "csv": lambda frame, path: write_frame(frame, path, pl.DataFrame.write_csv),
}


@pytest.fixture(params=SOURCES)
def score(request, tmp_path):
    """Score Polars frames after turning each into one kind of source."""
    convert = SOURCES[request.param]

    def run(frame, metrics="mase", y_pred="p", **options):
        for name in {"train", "actuals"} & options.keys():
            options[name] = convert(options[name], tmp_path / name)
        source = convert(frame, tmp_path / "source")
        return pl.DataFrame(ef.evaluate_table(source, "y", y_pred, metrics, **options))

    return run


def compute_mase(frame, train, **options):
    return ef.evaluate_table(frame, "y", "p", "mase", train=train, **options)["mase"][0]


@pytest.mark.parametrize("options", [{"series": "id"}, {"by": "id"}, {}, {"time": "ds"}], ids=str)
def test_the_scale_never_sees_the_scored_rows(score, options):
    assert score(ONE_ORIGIN, train=HISTORY, **options)["mase"].to_list() == [12]
    assert score(TWO_CUTOFFS, train=HISTORY[::-1], **options)["mase"].to_list() == [5.5]


def test_the_first_scored_time_is_the_series_whatever_by_is(score):
    scores = score(ONE_ORIGIN, train=HISTORY, series="id", by="ds", time="ds")
    assert scores["mase"].to_list() == [7, 17]


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "ds"])
@pytest.mark.parametrize(
    ("missing_column", "policy"), [("q", "omit"), ("y", "omit"), ("y", "omit_true")], ids=str
)
def test_a_forecast_that_is_omitted_stays_out_of_the_scale(missing_column, policy, by, either_path):
    table = ONE_ORIGIN.with_columns(q=3).with_columns(
        pl.when(pl.col("ds") > 4).then(missing_column)
    )
    options = {"train": HISTORY, "series": "id", "time": "ds", "by": by, "nan_policy": policy}
    with warnings.catch_warnings(action="ignore", category=ef.UndefinedMetricWarning):
        scores = ef.evaluate_table(table, "y", ["p", "q"], "mase", **options)
    assert scores.filter(pl.col("count") > 0)["mase"].to_list() == [17, 17]


def test_rows_that_no_model_predicts_are_not_scored_times(score):
    table = HISTORY.with_columns(p=pl.when(pl.col("ds") > 3).then(3))
    assert score(table, train=table, series="id", nan_policy="omit")["mase"][0] == 12


def test_cutoffs_as_labels_and_in_the_history(score):
    for options in ({"by": "cutoff", "series": "id"}, {"by": ["id", "cutoff"]}):
        assert score(TWO_CUTOFFS, train=HISTORY, **options)["mase"].to_list() == [7, 4]
    assert score(TWO_CUTOFFS, train=HISTORY, series=["id", "cutoff"])["mase"][0] == 5.5
    copies = pl.concat(HISTORY[: end + 1].with_columns(cutoff=end) for end in (3, 4))
    for train in (copies, copies.drop("ds")):
        assert score(TWO_CUTOFFS, train=train, series="id")["mase"][0] == 5.5
    renamed = TWO_CUTOFFS.rename({"cutoff": "origin"})
    assert score(renamed, train=HISTORY, cutoff="origin")["mase"][0] == 5.5
    with pytest.raises(ValueError, match="'cutoff'"):
        score(TWO_CUTOFFS, train=HISTORY.drop("ds"))


def test_other_metrics_ignore_the_cutoff(score):
    names = ["rmse", "medae", "p90ae_approx", "pooled_wape", "r2"]
    table = pl.concat([TWO_CUTOFFS, TWO_CUTOFFS.with_columns(id=pl.lit("b"), p=pl.col("p") * 4)])
    train = pl.concat([HISTORY, HISTORY.with_columns(id=pl.lit("b"))])
    with_scale = score(table, ["mase", *names], train=train, series="id")
    assert_frame_equal(with_scale.drop("mase"), score(table, names, series="id"), rel_tol=1e-12)


@pytest.mark.parametrize(
    "as_time",
    [
        lambda steps: pd.Timestamp("2024-01-01") + pd.to_timedelta(steps, "D"),
        lambda steps: (pd.Timestamp("2024-01-01") + pd.to_timedelta(steps, "h")).dt.tz_localize(
            "Asia/Tokyo"
        ),
        lambda steps: pd.Series([pd.Period("2024-01", "M") + step for step in steps]),
        lambda steps: pd.Series([list_days(9)[step] for step in steps]),
        lambda steps: pd.Series([str(list_days(9)[step]) for step in steps]),
        lambda steps: pd.Series([list_days(9)[step] for step in steps], dtype="category"),
    ],
    ids=["timestamps", "zoned", "periods", "dates", "text", "categories"],
)
def test_the_one_column_of_dates_is_the_time(as_time):
    def convert_times(frame):
        frame = frame.to_pandas().rename(columns={"ds": "day"})
        return frame.assign(**{name: as_time(frame[name]) for name in {"day", "cutoff"} & {*frame}})

    assert compute_mase(convert_times(ONE_ORIGIN), convert_times(HISTORY[::-1])) == 12
    assert (
        compute_mase(
            convert_times(TWO_CUTOFFS), convert_times(HISTORY[::-1]).set_index("day"), season=1
        )
        == 5.5
    )


def test_times_that_are_unclear():
    dated = HISTORY.drop("ds").with_columns(day=pl.Series(list_days(6)))
    test = dated[4:].with_columns(p=3)
    with pytest.raises(ValueError, match=r"'day', 'loaded'.*time="):
        compute_mase(test, dated.with_columns(loaded="day"))
    assert compute_mase(test, dated.with_columns(loaded="day"), time="day") == 12
    with pytest.raises(ValueError, match=r"'dya'.*'day'"):
        compute_mase(test, dated, time="dya")
    with pytest.raises(ValueError, match=r"numbers.*dates"):
        compute_mase(test.with_columns(cutoff=3), dated)
    with pytest.raises(InputError, match="'cutoff'"):
        compute_mase(test.with_columns(cutoff=pl.Series([list_days(6)[3], None])), dated)


def test_a_cutoff_at_the_last_nanosecond_of_a_day():
    history = HISTORY.to_pandas().assign(ds=pd.date_range("2024-01-01", periods=6))
    test = history[4:].assign(p=3, cutoff=history.ds[4].as_unit("ns") - pd.Timedelta(1))
    assert compute_mase(test, history) == 12


def test_a_series_with_no_history_left_is_undefined():
    train = pl.concat([HISTORY, HISTORY[4:].with_columns(id=pl.lit("new"))])
    test = pl.concat([ONE_ORIGIN, ONE_ORIGIN.with_columns(id=pl.lit("new"))])
    with pytest.warns(ef.UndefinedMetricWarning, match=r"1 series .* first scored time"):
        assert compute_mase(test, train, series="id") == 12
    with pytest.raises(ValueError, match=r"train.*'new'"):
        compute_mase(test, HISTORY, series="id")


class TestGaps:
    WEEKS = pl.DataFrame(
        {
            "id": "a",
            "day": list_days(28),
            "y": np.tile([5, 9, 2, 7, 30, 40, 1], 4) + np.arange(28) // 7,
        }
    )
    TEST = pl.DataFrame({"id": ["a"], "y": [1], "p": [0]})

    def test_an_absent_date_is_an_error(self, score):
        absent = self.WEEKS.filter(pl.col("day") != dt.date(2024, 1, 15))
        cause = "'a'.*2024-01-14 and 2024-01-16.*NaN.*gaps='ignore'"
        with pytest.raises(ValueError, match=cause):
            score(self.TEST, train=absent, series="id", season=7, time=False)
        assert score(self.TEST, train=absent, season=7, time=False, gaps="ignore")["mase"][0] < 0.2
        unknown = self.WEEKS.with_columns(y=pl.when(pl.int_range(28) != 14).then("y"))
        assert score(self.TEST, train=unknown, season=7, time=False)["mase"][0] == 1

    def test_a_shuffled_history(self, score):
        assert (
            score(
                self.TEST, train=self.WEEKS.sample(28, shuffle=True, seed=1), season=7, time=False
            )["mase"][0]
            == 1
        )

    def test_a_gap_after_the_cutoff_does_not_matter(self):
        test = self.TEST.with_columns(cutoff=dt.date(2024, 1, 20))
        assert compute_mase(test, self.WEEKS.filter(pl.int_range(28) != 24), season=7) == 1

    HOURS = pd.date_range("2024-03-25", "2024-04-06", freq="h", tz="Europe/Paris")
    EVEN = {
        "month starts": (pd.date_range("2020", periods=40, freq="MS"), 12),
        "business month ends": (pd.date_range("2020", periods=40, freq="BME"), 12),
        "quarters": (pd.date_range("2020", periods=14, freq="QE"), 4),
        "years": (pd.date_range("2000", periods=14, freq="YS"), 2),
        "periods": (pd.period_range("2020", periods=14, freq="Q"), 4),
        "days across a clock change": (HOURS[HOURS.hour == 0], 3),
        "those days in UTC": (HOURS[HOURS.hour == 0].tz_convert(None), 3),
        "hours across a clock change": (HOURS, 24),
        "weekdays": (pd.bdate_range("2024-01-03", periods=30), 5),
        "opening hours": (HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17)], 8),
        "opening hours as text": (HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17)].astype(str), 8),
        "numbers": (pd.Index(np.arange(0, 200, 10)), 4),
    }

    @pytest.mark.parametrize("kind", EVEN)
    def test_even_spacing_and_any_one_absent_row(self, kind):
        times, season = self.EVEN[kind]
        history = pd.DataFrame({"ds": times, "y": np.arange(len(times)) / season})
        assert compute_mase(self.TEST, history, season=season, time=False) == pytest.approx(1)
        for row in {1, 2, season, len(times) // 2, len(times) - 2}:
            with pytest.raises(InputError, match="gaps="):
                compute_mase(self.TEST, history.drop(row), season=season, time=False)

    def test_the_gap_that_is_named_is_no_weekend(self):
        history = pd.DataFrame({"ds": pd.bdate_range("2024-01-01", periods=30), "y": range(30)})
        with pytest.raises(InputError, match="2024-01-16 and 2024-01-18"):
            compute_mase(self.TEST, history.drop(12), season=5, time=False)
        with pytest.raises(InputError, match="gaps="):
            compute_mase(self.TEST, history, season=7, time=False)
        assert compute_mase(self.TEST, history[:8], season=5, time=False) == 0.2

    def test_a_gap_in_a_history_of_under_two_seasons(self):
        with pytest.raises(ValueError, match="2024-01-05 and 2024-01-07"):
            compute_mase(
                self.TEST, self.WEEKS[:11].filter(pl.int_range(11) != 5), season=7, time=False
            )


def create_panel(seed, season):
    """Return a ragged, shuffled history, and forecasts at several cutoffs of each series."""
    rng, history, forecasts = np.random.default_rng(seed), [], []
    for number in range(rng.integers(1, 6)):
        start, size = rng.integers(0, 9), rng.integers(season + 12, 40)
        series_rows = pd.DataFrame(
            {
                "unique_id": f"FOODS_{number:05}_CA_4",
                "ds": start + np.arange(size),
                "y": rng.normal(size=size) * 10**number,
            }
        )
        history.append(series_rows)
        for end in rng.choice(np.arange(season + 1, size - 3), rng.integers(1, 4), replace=False):
            rows = series_rows[end + 1 : end + 1 + rng.integers(1, 4)]
            forecasts.append(rows.assign(cutoff=start + end, a=rng.normal(size=len(rows)), b=1.0))
    return (
        pd.concat(frames).sample(frac=1, random_state=seed).reset_index(drop=True)
        for frames in (history, forecasts)
    )


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 7]), st.booleans())
@settings(max_examples=25)
def test_the_scores_equal_utilsforecasts(seed, season, in_order):
    history, forecasts = create_panel(seed, season)
    train = history.sort_values("ds") if in_order else history
    actual = ef.evaluate_table(
        forecasts,
        "y",
        ["a", "b"],
        ["mase", "rmsse"],
        series="unique_id",
        train=train,
        season=season,
    )
    for name in ("mase", "rmsse"):
        expected = getattr(utilsforecast.losses, name)(
            forecasts, ["a", "b"], season, history.sort_values(["unique_id", "ds"])
        )
        by_series = expected.groupby("unique_id")[["a", "b"]].mean()
        np.testing.assert_allclose(actual[name], by_series.mean(), rtol=1e-12)


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 7]),
    st.integers(8, 40),
    st.sampled_from([np.nan, 0, 1e300]),
)
@settings(max_examples=40)
def test_no_value_after_a_cutoff_changes_its_scale(seed, season, moment, value):
    history, forecasts = create_panel(seed, season)
    changed = history.assign(
        y=history.y.where(history.ds <= moment, value if value != 1e300 else history.y * 1e30)
    )
    with warnings.catch_warnings(action="ignore"):  # later cutoffs may lose their scale
        before, after = (
            ef.evaluate_table(
                forecasts,
                "y",
                "a",
                ["mase", "rmsse"],
                by=["unique_id", "cutoff"],
                train=train,
                season=season,
            ).query(f"cutoff <= {moment}")
            for train in (history, changed)
        )
    pd.testing.assert_frame_equal(before, after, check_exact=True)


@pytest.mark.parametrize("order", ["series", "time"])
def test_a_history_in_order_streams_through(order):
    series, times = (
        np.divmod(np.arange(12_000_000), 6000)
        if order == "series"
        else np.divmod(np.arange(12_000_000), 2000)[::-1]
    )
    history = pl.DataFrame({"id": series, "ds": times, "y": times * 0.5})
    test = pl.DataFrame({"id": np.arange(2000), "cutoff": 5000, "y": 7, "p": 0})
    compute_mase(test[:1], history[:20_000], series="id", season=7)
    ef.mae(times, 0, by=series % 2, threads=16)  # the workers that this starts must stay idle
    tracemalloc.start()
    assert compute_mase(test, history, series="id", season=7, threads=2) == 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6


class TestWeights:
    def test_they_count_across_series(self):
        options = {"series": ["a", "b", "b"], "sample_weight": [99, 1, 1]}
        assert ef.mae([1, 10, 10], 0, **options) == pytest.approx(1.09)
        accumulator = ef.Accumulator(["mae", "pooled_mae"]).update([1, 10, 10], 0, **options)
        assert dict(accumulator.result()) == pytest.approx({"mae": 1.09, "pooled_mae": 119 / 101})
        assert ef.mae([1, 10, 10], 0, series=[*"abb"], sample_weight=[0.1] * 3) == pytest.approx(
            5.5
        )

    def test_revenue_picks_the_winner(self, score):
        table = pl.DataFrame({"id": [1, 2], "y": 0, "A": [1, 10], "B": [2, 1], "revenue": [99, 1]})
        scores = score(table, "mae", ["A", "B"], series="id", sample_weight="revenue")
        assert scores["mae"].to_list() == pytest.approx([1.09, 1.99])

    def test_only_kept_pairs_and_defined_series_count(self):
        options = {"series": [*"aabc"], "nan_policy": "omit"}
        assert ef.mae([1, np.nan, 5, 9], 0, sample_weight=[3, 100, 1, 0], **options) == 2
        with pytest.warns(ef.UndefinedMetricWarning, match="wape is undefined for 1 series"):
            assert ef.wape([0, 0, 5, 10], 5, sample_weight=[9, 9, 1, 3], **options) == 37.5

    def test_pooled_metrics_ignore_series(self, rng):
        y, p, w = rng.random((3, 100))
        options = {"by": np.arange(100) % 2, "sample_weight": w}
        result = ef.evaluate(
            y, p, ["pooled_wape", "mae", "pooled_r2"], series=np.arange(100) % 7, **options
        )
        for name in ("wape", "r2"):
            np.testing.assert_allclose(
                result[f"pooled_{name}"], ef.evaluate(y, p, name, **options)[name], 1e-12
            )
        assert (result.count.tolist(), ef.evaluate(y, p, "pooled_mae")["pooled_mae"]) == (
            [50, 50],
            ef.mae(y, p),
        )
        for name, cause in [
            ("pooled_medae", "only summed"),
            ("pooled_mase", "its own scale"),
            ("pooled_wpe", "'pooled_wape'"),
        ]:
            with pytest.raises(ValueError, match=cause):
                ef.evaluate(y, p, name, series=np.arange(100) % 7, scale=ef.naive_scale(y))


class TestActuals:
    def test_they_are_also_the_history(self, score):
        for forecasts, expected in ((ONE_ORIGIN, 12), (TWO_CUTOFFS, 5.5)):
            scores = score(forecasts.drop("y"), actuals=HISTORY[::-1], series="id")
            assert scores["mase"].to_list() == [expected]

    def test_both_may_use_one_name(self, score):
        submission = pl.DataFrame({"row": [2, 1], "y": [7, 1]})
        solution = pl.DataFrame(
            {"row": [1, 2], "y": [2, 4], "w": [3, 1], "part": ["public", "private"]}
        )
        scores = score(submission, "bias", "y", actuals=solution, on="row", sample_weight="w")
        assert scores.select("model", "bias").rows() == [("y", 0)]
        scores = score(submission, "bias", "y", actuals=solution, on="row", by="part")
        assert scores.select("part", "bias").rows() == [("private", -3), ("public", 1)]
        with pytest.raises(ValueError, match="actuals="):
            score(submission, "mae", "y")

    @pytest.mark.parametrize("first", SOURCES)
    @pytest.mark.parametrize("second", ["pandas", "csv"])
    def test_keys_match_by_value(self, first, second, tmp_path):
        actuals = pl.DataFrame(
            {"id": [7, 7, 10], "day": list_days(2) + list_days(1), "y": [1, 2, 4]}
        )
        forecasts = actuals[::-1].select(
            pl.col("id").cast(pl.Float32), pl.col("day").cast(pl.Datetime), p=pl.col("y") + 1
        )
        for one, other in ((first, second), (second, first)):
            sources = (
                SOURCES[one](forecasts, tmp_path / "a"),
                SOURCES[other](actuals, tmp_path / "b"),
            )
            scores = ef.evaluate_table(
                sources[0], "y", "p", "rmse", actuals=sources[1], series="id"
            )
            assert pl.DataFrame(scores)["rmse"].to_list() == [1]

    def test_keys_that_are_wrong(self, score):
        forecasts = pl.DataFrame({"id": "a", "ds": [5, 6], "p": 0})
        with pytest.raises(ValueError, match=r"id 'a', ds '?6.*row 2.*omit"):
            score(forecasts, "mae", actuals=HISTORY, series="id")
        assert score(forecasts, "mae", actuals=HISTORY, series="id", nan_policy="omit_true").row(0)[
            1:
        ] == (1, 1, 20)
        with pytest.raises(ValueError, match=r"actuals: .*3 and 7 .*id 'a', ds '?2"):
            score(forecasts, "mae", actuals=pl.concat([HISTORY, HISTORY[2]]), series="id")
        with pytest.raises(ValueError, match="on="):
            score(forecasts, "mae", actuals=HISTORY.drop("ds"))

    def test_actuals_that_nobody_forecast(self, score):
        actuals = pl.concat([HISTORY, HISTORY.with_columns(id=pl.lit("hard"))])
        with pytest.warns(
            UnscoredActualsWarning, match=r"covers 2 of the actuals at times .*id 'hard', ds '?4"
        ) as caught:
            assert score(ONE_ORIGIN.drop("y"), "mae", actuals=actuals, series="id")["mae"][0] == 12
        assert [warning.category for warning in caught].count(UnscoredActualsWarning) == 1
        with pytest.warns(UnscoredActualsWarning, match="covers 4 of the actuals, which"):
            score(
                ONE_ORIGIN.rename({"ds": "row"}),
                "mae",
                actuals=HISTORY.rename({"ds": "row"}),
                on="row",
            )

    @pytest.mark.parametrize("spread", [20, 10**6])
    def test_against_a_join_by_polars(self, rng, spread, tiny_chunks):
        keys = pl.DataFrame(rng.integers(0, spread, (3000, 3)), list("abc"), orient="row").unique(
            maintain_order=True
        )
        actuals, forecasts = (keys.sample(fraction=0.8, shuffle=True, seed=seed) for seed in (1, 2))
        actuals, forecasts = (
            actuals.with_columns(y=rng.random(len(actuals))),
            forecasts.with_columns(p=rng.random(len(actuals))),
        )
        with pytest.warns(
            UnscoredActualsWarning,
            match=f"covers {len(actuals.join(forecasts, list('abc'), 'anti'))} of",
        ):
            actual = ef.evaluate_table(
                forecasts, "y", "p", actuals=actuals, on=list("abc"), nan_policy="omit"
            )
        expected = ef.evaluate_table(
            forecasts.join(actuals, list("abc"), "left"), "y", "p", nan_policy="omit"
        )
        assert_frame_equal(actual, expected, rel_tol=1e-12)


class TestLongTables:
    LONG = pl.DataFrame({"ds": [1, 2, 1], "name": [*"AAB"], "y": [1, 100, 1], "p": [1, 90, 2]})

    def test_a_model_may_not_skip_the_hard_row(self, score):
        for policy in ("raise", "omit_true"):
            with pytest.raises(ValueError, match=r"'B' .*1 of the 2 .*ds '?2"):
                score(self.LONG, "mae", model="name", nan_policy=policy)
        scores = score(self.LONG, "mae", model="name", nan_policy="omit")
        assert scores.rows() == [("A", 1, 1, 0), ("B", 1, 1, 1)]

    def test_by_scores_each_on_its_own_rows(self, score):
        scores = score(self.LONG.rename({"name": "model"}), "mae", by="model")
        assert scores.rows() == [("A", 2, 0, 5), ("B", 1, 0, 1)]

    def test_it_equals_the_wide_table(self, score):
        history, wide = (pl.from_pandas(frame) for frame in create_panel(5, 2))
        long = wide.unpivot(
            ["a", "b"], index=["unique_id", "ds", "cutoff", "y"], value_name="p"
        ).sample(fraction=1, shuffle=True, seed=0)
        options = {"metrics": ["mase", "wape"], "series": "unique_id", "season": 2}
        expected = ef.evaluate_table(wide, "y", ["a", "b"], train=history, **options)
        with_truth = score(long, model="variable", train=history, **options)
        with warnings.catch_warnings(action="ignore", category=UnscoredActualsWarning):
            joined = score(long.drop("y"), model="variable", actuals=history, **options)
        for scores in (with_truth, joined):
            assert_frame_equal(scores, expected, rel_tol=1e-12)

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"name": pl.lit("A")}, "1 and 3 .*name 'A', ds 1"),
            (
                {"y": pl.Series([1, 100, 5])},
                "1 and 3 .*ds 1.*'y'",
            ),
            ({"name": pl.Series(["A", None, "B"])}, "row 2"),
            (
                {"p": pl.Series([1, 2, np.inf], strict=False)},
                r"'p' is inf at position 2 \(data row 3",
            ),
        ],
    )
    def test_what_is_wrong_is_named(self, change, cause):
        with pytest.raises(ValueError, match=cause):
            ef.evaluate_table(
                self.LONG.with_columns(**change), "y", "p", model="name", nan_policy="omit"
            )


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    HISTORY.write_parquet("sales.parquet")
    TWO_CUTOFFS.drop("y").with_columns(name=pl.lit("ets")).write_csv("cv.csv")
    command = "score cv.csv --true y --pred p --model name --actuals sales.parquet --series id"
    assert main([*command.split(), "--metrics", "mase,pooled_wape", "--format", "json"]) == 0
    row = {"model": "ets", "count": 2, "omitted": 0, "mase": 5.5, "pooled_wape": 100 * (17 / 30)}
    assert json.loads(capsys.readouterr().out) == [row]
    for name, prices in (("solution", "1\n2"), ("submission", "5\n9")):
        (tmp_path / f"{name}.csv").write_text(f"price\n{prices}\n")
    for column in ("price", "Price"):
        assert main(f"score solution.csv submission.csv --true price --pred {column}".split()) == 2
        assert "--actuals" in capsys.readouterr().err


class TestTimesThatAreEasyToMiss:
    DAYS = pd.date_range("2024-01-01", periods=6)
    HISTORY = pd.DataFrame({"id": "a", "ds": DAYS, "y": [0, 1, 2, 3, 10, 20]})
    SCORED = HISTORY[4:].assign(p=[8, 15])

    @staticmethod
    def compute_mase(scored, train, **options):
        scores = ef.evaluate_table(scored, "y", "p", "mase", series="id", train=train, **options)
        return np.asarray(scores["mase"])[0]

    @pytest.mark.parametrize(("name", "form"), [("Week", "%d"), ("d", "d_%d")])
    @pytest.mark.parametrize("changed", [(True, True), (True, False), (False, True)])
    def test_an_unrecognised_time_is_an_error(self, name, form, changed):
        tables = (
            table.assign(**{name: table.ds.dt.strftime(form)}).drop(columns="ds")
            if change
            else table
            for table, change in zip((self.SCORED, self.HISTORY), changed, strict=True)
        )
        with pytest.raises(ValueError, match=f"'{name if all(changed) else 'ds'}'.*time="):
            self.compute_mase(*tables)

    def test_an_index_of_times_needs_a_name(self):
        with pytest.raises(ValueError, match=r"index holds times.*time="):
            self.compute_mase(self.SCORED, self.HISTORY.set_index("ds").rename_axis(None))

    def test_a_shared_ds_comes_before_another_date(self):
        history = self.HISTORY.assign(ds=range(6), loaded=self.DAYS[::-1])
        assert self.compute_mase(self.SCORED.assign(ds=[4, 5]), history) == 3.5

    def test_cutoffs(self):
        assert self.compute_mase(self.SCORED.assign(Cutoff=self.DAYS[3:5]), self.HISTORY) == 2
        with pytest.raises(InputError, match="cutoff '2024-01-05'"):
            self.compute_mase(self.SCORED.assign(cutoff=self.DAYS[4]), self.HISTORY)

    def test_two_relations_of_one_connection(self):
        connection = duckdb.connect()
        assert self.compute_mase(*map(connection.from_df, (self.SCORED, self.HISTORY))) == 3.5

    @pytest.mark.parametrize(("forecast_id", "history_id"), [("7.0", "7"), ("7", "7.0")])
    def test_ids_in_the_formats_of_a_csv_file(self, tmp_path, forecast_id, history_id):
        self.HISTORY.assign(id=history_id).to_csv(tmp_path / "history.csv")
        assert (
            self.compute_mase(self.SCORED.assign(id=forecast_id), tmp_path / "history.csv") == 3.5
        )


def test_times_under_two_names_do_not_let_the_scale_see_the_future():
    history = pl.DataFrame({"week": range(6), "y": [0, 1, 2, 3, 10, 20]})
    forecasts = pl.DataFrame({"ds": [4, 5], "y": [10, 20], "p": [3, 3]})
    with pytest.raises(ValueError, match=r"'ds'.*time=False"):
        ef.evaluate_table(forecasts, "y", "p", "mase", train=history)
