"""The content of plots: positions, order and labels."""

import itertools

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import errfold as ef
from errfold.errors import InputError

FRAME = pd.DataFrame(
    {
        "h": [1, 2, 10],
        "shop": ["$x^$", "<b>", None],
        "y": [1, 2, 3],
        "_a": [4, 4, 4],
        "$b_$": [1, 2, 4],
    }
)
WEEKS = pd.date_range("2024-01-01", periods=10, freq="7D")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    for number in plt.get_fignums()[-1:]:
        figure = plt.figure(number)
        figure.set_layout_engine("none")  # which takes most of the time
        figure.draw_without_rendering()  # markup in a label would fail here
    plt.close("all")


def build_frame(keys, **metrics):
    """Return a frame like evaluate_table's, with a row for each combination of the keys."""
    frame = pd.MultiIndex.from_product(keys.values(), names=[*keys]).to_frame(index=False)
    return frame.assign(count=1, omitted=0, **metrics)


def get_texts(labels):
    return [label.get_text() for label in labels]


def get_bar_lengths(axes):
    """Return the lengths from the top bar to the bottom one."""
    assert axes.yaxis_inverted()
    return [bar.get_width() for bar in sorted(axes.patches, key=lambda bar: bar.get_y())]


def get_reference_lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines if line.get_gid() == "reference"]


def get_mesh_value(axes, x, y):
    """Return the value of the mesh cell that covers a point."""
    mesh = axes.collections[0]
    corners = mesh.get_coordinates()
    row, column = np.searchsorted(corners[:, 0, 1], y), np.searchsorted(corners[0, :, 0], x)
    return mesh.get_array()[row - 1, column - 1]


def get_line_segments(line):
    """Return the positions in each contiguous segment of a line."""
    runs = itertools.groupby(line.get_xydata().tolist(), lambda point: np.isnan(point[1]))
    return [[x for x, _ in points] for is_blank, points in runs if not is_blank]


def get_clipped_points(axes):
    return [item.get_offsets().tolist() for item in axes.collections if item.get_gid() == "clipped"]


def test_models_side_by_side():
    figure = ef.plot(ef.evaluate_table(FRAME, "y", ["_a", "$b_$"]), unit="$_$")
    assert [axes.get_title() for axes in figure.axes] == ["bias", "mae", "rmse", "smape"]
    assert [axes.get_xlabel() for axes in figure.axes[2:]] == ["rmse ($_$)", "smape (%)"]
    assert get_bar_lengths(figure.axes[1]) == [1 / 3, 2]
    assert get_texts(figure.axes[1].get_yticklabels()) == ["$b_$", "_a"]


def test_leaderboards_put_the_best_first():
    metrics = {
        "mase": [1.5, np.nan, 0.5],
        "nse": [0.5, -2, 0.9],
        "bias": [-3, 1, 2],
        "coverage_80": [1, 0.5, 0.75],
    }
    panels = ef.plot(build_frame({"model": [*"abc"]}, **metrics)).axes
    assert ["".join(get_texts(axes.get_yticklabels())) for axes in panels] == [
        "cab",
        "cab",
        "bca",
        "cab",
    ]
    assert get_texts(panels[0].texts) == ["0.5", "1.5", "NaN"]
    assert [get_reference_lines(axes)[0][0][0] for axes in panels] == [1, 0, 0, 0.8]


def test_intervals_are_sorted_with_their_bars():
    frame = build_frame({"model": [*"ab"]}, mae=[5, 2], mae_low=[4, 0], mae_high=[8, 3])
    (axes,) = ef.plot(frame).axes
    assert np.array(axes.collections[0].get_segments()).tolist() == [
        [[0, 0], [3, 0]],
        [[4, 1], [8, 1]],
    ]
    (axes,) = ef.plot(frame.rename(columns={"model": "h"}).assign(h=[9, 1])).axes
    corners = {*map(tuple, axes.collections[0].get_paths()[0].vertices.tolist())}
    assert corners == {(1, 0), (1, 3), (9, 4), (9, 8)}


def test_lines_over_horizons():
    figure = ef.plot(ef.evaluate_table(FRAME, "y", ["_a", "$b_$"], by="h"), "mae")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 3], [2, 2], [10, 1]]
    assert get_texts(figure.legends[0].get_texts()) == ["_a", "$b_$"]


def test_uneven_leads_are_spaced_to_scale():
    leads = pd.to_timedelta([120, 6, 12, 24, 48], "h")
    errors = xr.DataArray([[5, 1, 2, 3, 4]], {"t": [0], "lead": leads}, attrs={"units": "K"})
    (axes,) = ef.plot(ef.evaluate(errors, 0, "mae", axis="t")).axes
    assert axes.lines[0].get_xydata().tolist() == [[6, 1], [12, 2], [24, 3], [48, 4], [120, 5]]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("lead (hours)", "mae (K)")


@pytest.mark.parametrize("days", [WEEKS, WEEKS.tz_localize("Asia/Tokyo"), WEEKS.astype(str)])
def test_dates(days):
    (axes,) = ef.plot(build_frame({"day": days[[0, 1, 9]]}, mase=[1, 2, 3])).axes
    first, second, last = matplotlib.dates.date2num(WEEKS[[0, 1, 9]])
    assert get_line_segments(axes.lines[0]) == [[first, second], [last]]
    assert get_reference_lines(axes) == [[[0, 1], [1, 1]]]


def test_named_groups():
    (axes,) = ef.plot(ef.evaluate_table(FRAME, "y", "_a", "mae", by="shop")).axes
    assert get_texts(axes.get_yticklabels()) == ["null", "<b>", "$x^$"]
    assert get_bar_lengths(axes) == [1, 2, 3]
    sizes = pd.Categorical(["S", "M", "L"], ["S", "M", "L"], ordered=True)
    (axes,) = ef.plot(build_frame({"size": sizes}, mae=[2, 3, 1])).axes
    assert (get_texts(axes.get_yticklabels()), get_bar_lengths(axes)) == ([*"SML"], [2, 3, 1])


@pytest.mark.parametrize("ids", [[f"${index}_$" for index in range(99)], range(99)])
def test_the_worst_series_are_named(ids):
    mae, nse = ef.plot(
        build_frame({"unique_id": ids}, mae=range(99), nse=[np.nan, *range(-97, 1)])
    ).axes
    assert mae.lines[0].get_ydata().tolist() == list(range(98, -1, -1))
    assert mae.texts[0].get_text().split("\n")[:3] == ["worst:", f"{ids[98]}  98", f"{ids[97]}  97"]
    notes = nse.texts[0].get_text().split("\n")
    assert (notes[1], notes[-1]) == (f"{ids[1]}  -97", "1 not finite, and not drawn")


def test_the_worst_series_are_named_for_each_model():
    scores = np.column_stack([np.arange(40) + 100, 40 - np.arange(40)]).ravel()
    (axes,) = ef.plot(build_frame({"id": range(40), "model": ["bad", "good"]}, mae=scores)).axes
    lines = axes.texts[0].get_text().split("\n")
    assert (len(lines), lines[1], lines[6]) == (11, "39 (bad)  139", "0 (good)  40")


def test_spread_shares_its_scale_with_rmse():
    rmse, spread, mae = ef.plot(build_frame({"h": [1, 2]}, rmse=[8, 9], spread=[1, 2], mae=5)).axes
    assert rmse.get_ylim() == spread.get_ylim() != mae.get_ylim()
    assert spread.get_ylim()[0] < 1 and spread.get_ylim()[1] > 9
    rmse, spread = ef.plot(build_frame({"model": [*"ab"]}, rmse=[8, 9], spread=[1, 2])).axes
    assert rmse.get_xlim() == spread.get_xlim()
    frame = build_frame({"lat": [0, 1], "lon": [0, 1]}, rmse=[6, 7, 8, 9], spread=[1, 2, 3, 4])
    assert [axes.collections[0].get_clim() for axes in ef.plot(frame).axes] == [(1, 9), (1, 9)]


def test_two_keys_as_lines():
    keys = {"cutoff": WEEKS[:2], "h": [1, 2, 7], "model": ["a", "b"]}
    figure = ef.plot(build_frame(keys, mae=range(12)))
    a, b = figure.axes
    assert (b.get_title(), b.get_xlabel(), b.get_ylim()) == ("mae: b", "h", a.get_ylim())
    assert b.lines[1].get_xydata().tolist() == [[1, 7], [2, 9], [7, 11]]
    assert get_texts(figure.legends[0].get_texts()) == ["2024-01-01", "2024-01-08"]


def test_two_keys_as_a_heat_map():
    frame = build_frame({"cutoff": WEEKS, "h": [*range(1, 10), 30]}, mae=range(100)).drop(index=3)
    axes = ef.plot(frame).axes[0]
    first, third = matplotlib.dates.date2num(WEEKS[[0, 2]])
    assert [get_mesh_value(axes, h, third) for h in (1, 19, 20)] == [20, 28, 29]
    assert get_mesh_value(axes, 4, first) is np.ma.masked
    axes = ef.plot(build_frame({"h": range(9), "id": range(40)}, mae=[*range(40)] * 9)).axes[0]
    assert axes.get_ylabel() == "id: the 30 worst of 40"
    assert (get_texts(axes.get_yticklabels())[:2], get_mesh_value(axes, 3, 1)) == (["39", "38"], 38)


@settings(max_examples=6)
@given(st.permutations([60, 50, 30]), st.permutations([0, 10, 20, 350]), st.booleans())
def test_maps_have_north_at_the_top(lat, lon, is_transposed):
    lat, lon = xr.DataArray(lat, {"lat": lat}), xr.DataArray(lon, {"lon": lon})
    errors = lon + 1000 * lat if is_transposed else 1000 * lat + lon
    axes = ef.plot(ef.evaluate(errors.expand_dims("t"), 0, "bias", axis="t")).axes[0]
    assert (axes.get_xlabel(), axes.get_xlim(), axes.get_ylim()) == ("lon", (-15, 25), (25, 65))
    assert [get_mesh_value(axes, *point) for point in [(-10, 60), (20, 46), (0, 34)]] == [
        60350,
        50020,
        30000,
    ]
    assert axes.collections[0].get_clim() == (-60350, 60350)


@pytest.mark.parametrize(
    ("lat", "lon", "aspect"), [(0.4, 299, "auto"), (40, 1, "auto"), (20, 90, 1)]
)
def test_a_thin_strip_is_stretched(lat, lon, aspect):
    errors = xr.DataArray(np.ones((1, 2, 2)), {"t": [0], "lat": [-lat, lat], "lon": [0, lon]})
    assert ef.plot(ef.evaluate(errors, 0, "mae", axis="t")).axes[0].get_aspect() == aspect


def test_other_grids():
    level = xr.DataArray([850, 500], dims="level", attrs={"units": "hPa"})
    errors = xr.DataArray([[[1, 2], [3, 4]]], {"t": [0], "lat": [0, 30], "level": level})
    axes = ef.plot(ef.evaluate(errors, 0, "mae", axis="t")).axes[0]
    assert (axes.get_ylabel(), axes.yaxis_inverted()) == ("level (hPa)", True)
    assert get_mesh_value(axes, 30, 500) == 4

    y, x = np.mgrid[:9, :9].astype(float)
    coords = {"lat": (("y", "x"), 50 - y), "lon": (("y", "x"), x + y / 2)}
    errors = xr.DataArray(y[None], coords, ["t", "y", "x"])
    mesh = ef.plot(ef.evaluate(errors, 0, "mae", axis="t")).axes[0].collections[0]
    assert mesh.get_coordinates()[[0, -1], 0].tolist() == [[-0.75, 50.5], [3.75, 41.5]]
    assert mesh.get_array()[:, 0].tolist() == [*range(9)]

    stations = pd.DataFrame({"lat": range(30), "lon": range(60, 0, -2), "count": 1, "omitted": 0})
    points = ef.plot(stations.assign(mae=range(30))).axes[0].collections[0]
    assert (points.get_offsets()[3].tolist(), points.get_array()[3]) == ([54, 3], 3)


def test_a_plain_array_is_drawn_as_a_matrix():
    y = np.arange(24.0).reshape(2, 3, 4)
    axes = ef.plot(ef.evaluate(y, 0, "bias", axis=0)).axes[0]
    np.testing.assert_array_equal(axes.collections[0].get_array(), y.mean(0))
    assert axes.yaxis_inverted()
    with pytest.raises(InputError, match=r"\(2, 3, 4\)"):
        ef.plot(ef.evaluate(y, 0, "bias", axis=()))


def test_a_reliability_diagram():
    shares = {"calibration_0.9": [0.7, 1], "mae": [1, 2], "calibration_0.1": [0.3, 0]}
    figure = ef.plot(build_frame({"model": ["narrow", "wide"]}, **shares), "calibration")
    (axes,) = figure.axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[0.1, 0.3], [0.9, 0.7]],
        [[0.1, 0], [0.9, 1]],
        [[0, 0], [1, 1]],
    ]
    assert get_texts(figure.legends[0].get_texts()) == ["narrow", "wide"]
    figure = ef.plot(build_frame({"h": [1, 2], "model": ["a"]}, **shares))
    assert [axes.get_title() for axes in figure.axes] == ["mae", "calibration"]


def test_invalid_input():
    frame = build_frame({"h": [1, 2]}, mae=[1, 2])
    for arguments, keyword in [
        ((pd.concat([frame, frame]),), "h, model"),
        ((frame[:0],), "no rows"),
        ((frame, "mea"), "'mae'"),
    ]:
        with pytest.raises(InputError, match=keyword):
            ef.plot(*arguments)


def test_units():
    names = "pooled_rmse_low width_80 p99.9ae mse wape mase mae_skill mae_p coverage_80"
    units = ["m/s", "m/s", "m/s", "(m/s)^2", "%", None, None, None, None]
    columns = dict.fromkeys(names.split(), 1.0)
    frame = build_frame({"model": ["a"]}, **columns)
    labels = [axes.get_xlabel() for axes in ef.plot(frame, list(columns), unit="m/s").axes]
    assert labels == [
        f"{name} ({unit})" if unit else name for name, unit in zip(columns, units, strict=True)
    ]


@pytest.mark.parametrize(
    ("positions", "is_regular", "expected"),
    [
        ([6, 12, 24, 48, 120], False, []),
        ([6, 12, 24, 72, 120, 240], False, []),
        ([1, 2, 3, 4, 24, 48, 72], False, []),
        ([50, 200, 250, 300, 500, 700, 850, 925, 1000], False, []),
        ([0, 31, 59, 90, 120], True, []),
        ([6, 12, 18, 30, 36], False, [3]),
        ([1, 2, 12], True, [2]),
        ([1, 2, 3, 10, 20, 21], True, [3, 4]),
        ([1, 2, 50, 53, 56], False, [2]),
        ([1, 9], True, []),
        ([1], True, []),
    ],
)
def test_gaps_are_distinguished_from_uneven_steps(positions, is_regular, expected):
    key = "dayofyear" if is_regular else "lead"
    (axes,) = ef.plot(build_frame({key: positions}, mae=1.0)).axes
    segments = [segment.tolist() for segment in np.split(positions, expected)]
    assert get_line_segments(axes.lines[0]) == segments


def test_gaps_stay_blank():
    (axes,) = ef.plot(build_frame({"month": [1, 2, 11, 12]}, mae=1, mae_low=0, mae_high=2)).axes
    assert get_line_segments(axes.lines[0]) == [[1, 2], [11, 12]]
    assert len(axes.collections[0].get_paths()) == 2
    axes = ef.plot(build_frame({"lat": [-70, -60, 60, 70], "lon": [0, 10]}, mae=range(8))).axes[0]
    column = [get_mesh_value(axes, 0, lat) for lat in (-56, -54, 54, 56, 74)]
    assert [None if value is np.ma.masked else value for value in column] == [2, None, None, 4, 6]


def test_outliers_of_unbounded_metrics_are_clipped():
    frame = build_frame({"gauge": [*"abc"]}, nse=[0.5, -403, 0.9], mae=[1, 403, 2])
    nse, mae = ef.plot(frame).axes
    assert (get_bar_lengths(nse), get_bar_lengths(mae)) == ([0.9, 0.5, -1], [1, 2, 403])
    assert (get_texts(nse.texts), get_clipped_points(nse)) == (["0.5", "-403", "0.9"], [[[-1, 2]]])
    (axes,) = ef.plot(build_frame({"h": [1, 2, 3]}, kge=[0.5, -403, 0.9])).axes
    assert (get_clipped_points(axes), axes.get_ylabel()) == ([[[2, -1]]], "kge\ncut off at -1")
    axes = ef.plot(build_frame({"lat": [0, 1], "lon": [0, 1]}, r2=[0.5, -403, 0.9, 0])).axes[0]
    mesh = axes.collections[0]
    assert (mesh.get_clim(), mesh.colorbar.extend, get_mesh_value(axes, 1, 0)) == (
        (-1, 0.9),
        "min",
        -403,
    )
    (axes,) = ef.plot(build_frame({"model": [*"abc"]}, nse=[-3, -4, -5])).axes
    assert get_bar_lengths(axes) == [-3, -4, -5]


def test_stations_are_named_bars():
    errors = xr.DataArray([[3, 1, 2]], dims=["t", "station"])
    numbers, names = {"station": [6335020, 2181900, 1147010]}, {"name": ("station", [*"abc"])}
    for coords, expected in [
        (numbers, ["2181900", "1147010", "6335020"]),
        (names, [*"bca"]),
        (numbers | names, [*"bca"]),
    ]:
        result = ef.evaluate(errors.assign_coords(coords), {"p": 0, "q": 0}, "mae", axis="t")
        assert get_texts(ef.plot(result).axes[0].get_yticklabels()) == expected
    result = ef.evaluate(errors.assign_coords(names), 0, "mae", axis="t")
    assert result.to_pandas().station.tolist() == [*"abc"]


def test_bias_states_its_sign_and_spread_is_not_ranked():
    bias, spread = ef.plot(build_frame({"model": [*"abc"]}, bias=1, spread=[2, 0, 1])).axes
    assert bias.get_xlabel() == "bias\ntruth minus prediction"
    assert get_bar_lengths(spread) == [2, 0, 1]


def test_x_is_horizontal_in_any_dimension_order():
    x, y = np.mgrid[-1.5:2, -1:2]
    polar = {"lat": 90 - np.hypot(x, y), "lon": np.rad2deg(np.arctan2(y, x))}
    errors = xr.DataArray(
        x[None], {name: (("x", "y"), values) for name, values in polar.items()}, ["t", "x", "y"]
    )
    axes = ef.plot(ef.evaluate(errors, 0, "bias", axis="t")).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), get_mesh_value(axes, 3, 0)) == ("x", "y", 1.5)


def test_ticks_of_other_calendars_do_not_overlap():
    days = xr.date_range("2000-01-01", periods=730, calendar="360_day", use_cftime=True)
    errors = xr.DataArray(np.ones(70), {"time": days[[*range(60), *range(720, 730)]]})
    (axes,) = ef.plot(ef.evaluate(errors, 0, "mae", by="time")).axes
    assert get_texts(axes.get_xticklabels()) == ["2000-01-01", "2002-01-01"]


def test_a_map_for_each_label_of_a_third_key():
    coords = {"time": pd.to_datetime(["2024-01-01", "2024-07-01"]), "lat": [0, 9], "lon": [0, 9]}
    errors = xr.DataArray(np.arange(8).reshape(2, 2, 2), coords)
    winter, summer = ef.plot(ef.evaluate(errors, 0, "mae", by=["time.season", "lat", "lon"])).axes
    assert (winter.get_title(), summer.get_title()) == ("mae: DJF", "mae: JJA")
    assert (get_mesh_value(winter, 0, 9), get_mesh_value(summer, 0, 9)) == (2, 6)
    errors = errors.rename(time="lead").assign_coords(lead=pd.to_timedelta([6, 12], "h"))
    panels = ef.plot(ef.evaluate(errors.expand_dims("t"), 0, "mae", axis="t")).axes
    assert panels[1].get_title() == "mae: lead 12 hours"


def test_seasons_are_ordered_and_floats_rounded():
    keys = {"season": ["JJA", "SON", "MAM", "DJF"], "lead": [1, 2]}
    figure = ef.plot(build_frame(keys, mae=range(8)))
    assert get_texts(figure.legends[0].get_texts()) == ["DJF", "MAM", "JJA", "SON"]
    assert [line.get_ydata()[0] for line in figure.axes[0].lines] == [6, 4, 0, 2]
    figure = ef.plot(build_frame({"lat": [71.19999999999999], "lead": [1, 2]}, mae=1))
    assert figure.get_suptitle() == "lat: 71.2"


@pytest.mark.parametrize(("best", "order"), [(1, [0.9, 0.5, 0.2]), (None, [0.5, 0.9, 0.2])])
def test_a_custom_metric_is_sorted_by_its_best(best, order):
    ef.Metric("hit_rate", lambda y, p: y == p, best=best)
    figure = ef.plot(build_frame({"model": ["a", "b", "c"]}, hit_rate=[0.5, 0.9, 0.2]))
    assert get_bar_lengths(figure.axes[0]) == order


@pytest.mark.slow
@pytest.mark.parametrize("key", [["a", "b", "c"], [1, 2, 10], [0.5, 1.5, 2.5]])
def test_the_order_of_a_frames_columns_does_not_matter(key):
    def describe_figure(frame):
        return [
            (axes.get_title(), axes.get_xlabel(), axes.dataLim.bounds, len(axes.patches))
            for axes in ef.plot(frame).axes
        ]

    table = FRAME.assign(key=key, other=[2, 2, 2])
    frame = ef.evaluate_table(table, "y", ["_a", "other"], "mae", by="key")
    expected = describe_figure(frame)
    assert describe_figure(frame[["model", "key", "count", "omitted", "mae"]]) == expected
    assert describe_figure(frame[["model", "count", "omitted", "mae", "key"]]) == expected
    assert describe_figure(frame[["mae", "omitted", "key", "count", "model"]]) == expected
    assert describe_figure(frame.set_index(["key", "model"])) == expected
    assert describe_figure(frame.assign(note="draft")) == expected
