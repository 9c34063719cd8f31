"""Undefined pairs: their counts, indices and warnings."""

import pickle

import numpy as np
import pytest

import errfold as ef

pytestmark = pytest.mark.usefixtures("either_path")


@pytest.mark.parametrize(
    ("function", "p", "value", "category"),
    [
        (ef.smape, [0, 30], 25, ef.UndefinedSMAPEWarning),
        (ef.mape, [1, 12], 20, ef.UndefinedMAPEWarning),
    ],
)
def test_the_warning_points_at_the_caller_and_pickles(function, p, value, category):
    with pytest.warns(category, match="position 0") as caught:
        assert function([0, 10], p) == value
    (record,) = caught
    assert record.filename == __file__
    copy = pickle.loads(pickle.dumps(record.message))
    assert (copy.count, copy.indices.tolist(), str(copy)) == (1, [0], str(record.message))


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 3, 50, None])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": (1, 2)}, {"by": [[[0, 1] * 5]]}])
def test_the_first_indices_in_c_order(rng, limit, order, options):
    y, p = rng.integers(0, 4, (2, 20, 15, 10)).astype(float)
    y, p = (array.transpose(order).copy().transpose(np.argsort(order)) for array in (y, p))
    with pytest.warns(ef.UndefinedMetricWarning) as caught:
        result = ef.evaluate(y, p, ["smape", "smape200", "mape"], max_indices=limit, **options)
    assert [record.category for record in caught] == [
        ef.UndefinedSMAPEWarning,
        ef.UndefinedMAPEWarning,
    ]
    for kind, mask in {"smape": (y == 0) & (p == 0), "mape": y == 0}.items():
        assert result.undefined[kind].count == mask.sum()
        assert result.undefined[kind].indices.tolist() == np.flatnonzero(mask)[:limit].tolist()


def test_omitted_pairs_are_not_undefined_but_keep_their_indices():
    y = np.ma.array([0, np.nan, 0, 0, 1], mask=[1, 0, 0, 0, 0])
    with pytest.warns(ef.UndefinedSMAPEWarning):
        result = ef.evaluate(y, [0, 0, np.nan, 0, 1], "smape", nan_policy="omit")
    assert (result.undefined["smape"].indices.tolist(), result.count, result.omitted) == ([3], 2, 3)


def test_an_accumulator_warns_only_of_new_pairs():
    accumulator = ef.Accumulator("smape", max_indices=3).update([1, 0], [1, 0]).update([0], [0])
    with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
        accumulator.result()
    assert caught[0].message.count == 2
    assert accumulator.update([1], [1]).result().undefined["smape"].count == 2
    accumulator.merge(ef.Accumulator("smape", max_indices=3).update([5, 0, 0], [5, 0, 0]))
    with pytest.warns(ef.UndefinedSMAPEWarning) as caught:
        accumulator.result()
    assert (caught[0].message.count, caught[0].message.indices.tolist()) == (4, [1, 2, 5])


def test_everything_omitted():
    with pytest.warns(ef.UndefinedMetricWarning):
        result = ef.evaluate([np.nan], [1.0], ["mae", "medae", "medae_approx"], nan_policy="omit")
    assert np.isnan([*result.values()]).all()
    assert (result.count, result.omitted) == (0, 1)
