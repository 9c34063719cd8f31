"""`rank_histogram` and its plot."""

import pickle

import dask.array as da
import numpy as np
import oracle
import pytest
import xarray as xr
from weather_data import AREA, FORECAST, LEADS, PAIRED_TRUTH, POOLED, REGIONS, TRUTH, generate_field

import errfold as ef

_rng = np.random.default_rng(0)
Y = _rng.integers(0, 5, 120).astype(float)
MEMBERS = _rng.integers(0, 5, (120, 9)).astype(float)
W = _rng.random(120)


def assert_histogram(actual, rows=np.s_[:]):
    expected = oracle.rank_histogram(Y[rows], MEMBERS[rows], W[rows])
    np.testing.assert_allclose(actual, expected, rtol=1e-14)


@pytest.mark.parametrize(
    "ensemble",
    [MEMBERS, ef.Ensemble(list(MEMBERS.T), axis=0), ef.Ensemble(da.from_array(MEMBERS, 50))],
)
def test_ties_are_shared_evenly(ensemble, either_path):
    assert_histogram(ef.rank_histogram(Y, ensemble, sample_weight=W))


def test_groups_and_kept_axes_precede_the_ranks(either_path):
    odd, even = ef.rank_histogram(Y, MEMBERS, sample_weight=W, by=["b", "a"] * 60)
    assert_histogram(even, np.s_[::2])
    assert_histogram(odd, np.s_[1::2])
    low, _ = ef.rank_histogram(Y, MEMBERS, sample_weight=W, by=ef.Bins(Y, [2]))
    assert_histogram(low, Y < 2)
    arrays = Y.reshape(2, 20, 3), MEMBERS.reshape(2, 20, 3, 9)
    histograms = ef.rank_histogram(*arrays, sample_weight=W.reshape(2, 20, 3), axis=1)
    assert histograms.shape == (2, 3, 10)
    assert_histogram(histograms[1, 2], np.s_[62::3])


def test_missing_values_follow_the_policy():
    members = MEMBERS.copy()
    members[0, 4] = np.nan
    options = {"sample_weight": W, "by": np.arange(120) > 0}
    with pytest.raises(ef.BadValueError, match="member 4"):
        ef.rank_histogram(Y, members, **options)
    for policy in ("omit", "propagate"):
        first, others = ef.rank_histogram(Y, members, nan_policy=policy, **options)
        assert np.isnan(first).all()
        assert_histogram(others, np.s_[1:])
    assert_histogram(ef.rank_histogram(Y, members, sample_weight=W, nan_policy="omit"), np.s_[1:])
    with pytest.warns(ef.UndefinedMetricWarning):
        assert np.isnan(ef.rank_histogram(Y, MEMBERS, sample_weight=0 * W)).all()


def test_grids_datasets_and_their_plot():
    forecast = generate_field({"init_time": FORECAST.init_time, "lead": LEADS, "member": [1, 2]}, 1)
    below = (forecast < PAIRED_TRUTH).sum("member")
    expected = np.transpose([(below == rank).weighted(AREA).mean(POOLED) for rank in range(3)])
    by_lead = ef.rank_histogram(TRUTH, ef.Ensemble(forecast), sample_weight=AREA, axis=POOLED)
    np.testing.assert_allclose(by_lead, expected, rtol=1e-13)
    panels = ef.plot(by_lead).axes
    assert panels[1].get_title() == "lead: 1 day"
    np.testing.assert_array_equal([bar.get_height() for bar in panels[1].patches], by_lead[1])
    assert len(ef.plot(by_lead.mean(axis=0)).axes) == 1

    datasets = [xr.Dataset({"a": array, "b": -array}) for array in (TRUTH, forecast)]
    histograms = ef.rank_histogram(*datasets, sample_weight=AREA, by="lead")
    np.testing.assert_allclose(histograms, [*expected, *expected[:, ::-1]], rtol=1e-13)


@pytest.mark.parametrize("options", [{"by": "lead"}, {"axis": POOLED}])
def test_labels_follow_the_selected_histograms(options):
    forecast = generate_field({"init_time": FORECAST.init_time, "lead": LEADS, "member": [1, 2]}, 1)
    histograms = ef.rank_histogram(TRUTH, forecast, sample_weight=REGIONS, **options)
    labelled = pickle.loads(pickle.dumps(histograms)).to_xarray()
    assert labelled["rank"].values.tolist() == [0, 1, 2]
    expected = ef.rank_histogram(TRUTH, forecast, sample_weight=REGIONS[0], by="lead")
    np.testing.assert_allclose(labelled.sel(region="tropics"), expected, rtol=1e-13)
    assert ef.plot(histograms).axes[0].get_gridspec().get_geometry() == (3, 3)

    if "by" in options:
        selection = histograms[histograms.groups["region"] == "tropics"]
        np.testing.assert_array_equal(selection.groups["lead"], LEADS)
        assert histograms[2].groups["region"] == "tropics"
    else:
        selection = histograms[0]
        assert selection.groups is None
    np.testing.assert_allclose(selection.to_xarray().squeeze("region"), expected, rtol=1e-13)
    for selected in (selection, labelled.sel(region="tropics")):
        panel = ef.plot(selected).axes[1]
        assert {*panel.get_title().split(", ")} == {"lead: 1 day", "region: tropics"}
        np.testing.assert_allclose([bar.get_height() for bar in panel.patches], expected[1])


def test_only_whole_histograms_have_labels():
    histograms = ef.rank_histogram(Y, MEMBERS, by=np.arange(120) % 10)
    assert histograms[::-3].groups.tolist() == [9, 6, 3, 0]
    for derived in (histograms[:, 0], histograms[:, ::-1], histograms[range(10), range(10)]):
        assert type(derived) is np.ndarray
    with pytest.raises(ef.InputError, match="labels"):
        histograms.T.to_xarray()
    assert ef.rank_histogram(Y, MEMBERS).to_xarray().dims == ("rank",)


def test_other_arrays_are_not_drawn():
    with pytest.raises(TypeError, match="rank_histogram"):
        ef.plot(np.array([1.5, 2.5]))
