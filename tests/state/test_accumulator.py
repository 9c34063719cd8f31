import copy
import functools
import itertools
import pickle
import time

import numpy as np
import pytest

import errfold as ef
from errfold.state.undefined_indices import UndefinedIndices


def test_batches_are_pooled_and_not_averaged():
    assert ef.evaluate_chunks([([1], [0]), ([], []), ([7], [0])], "rmse")["rmse"] == 5


def test_chunks_can_be_dicts():
    chunks = [{"y_true": [1, 3], "y_pred": 0, "sample_weight": [3, 1], "by": ["a", "a"]}]
    assert ef.evaluate_chunks(iter(chunks), "mae", progress=True)["mae"].tolist() == [1.5]
    with pytest.raises(ValueError, match="chunk 0"):
        ef.evaluate_chunks([np.ones(2)])


def test_result_reset_merge_and_copies():
    first, later = ef.Accumulator("mae"), ef.Accumulator("mae").update([5], [0])
    with pytest.raises(ValueError, match="empty"):
        first.result()
    assert first.merge(later) is first
    first.update([1], [0])
    assert (first.result()["mae"], later.result()["mae"]) == (3, 5)
    for duplicate in (pickle.loads(pickle.dumps(first)), copy.copy(first), copy.deepcopy(first)):
        assert duplicate.update([9], [0]).result()["mae"] == 5
    assert first.merge(first).result().count == 4
    first.reset()
    assert first.update([2], [0], by=["a"]).result()["mae"].tolist() == [2]


def test_a_result_does_not_change_with_later_updates():
    accumulator = ef.Accumulator(["mae", "max_error"], axis=0).update([[1, 2]], 0)
    result = accumulator.result()
    accumulator.update([[np.pi, 9]], 0)
    assert [array.tolist() for array in (*result.values(), result.count)] == [
        [1, 2],
        [1, 2],
        [1, 1],
    ]


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"metrics": "rmse"}, "metrics"),
        ({"nan_policy": "omit"}, "nan_policy"),
        ({"max_indices": 5}, "max_indices"),
        ({"axis": 0}, "axis"),
        ({"scale": ef.Scale(1.0, 1.0)}, "scales"),
    ],
)
def test_accumulators_with_different_options_do_not_merge(options, parameter):
    with pytest.raises(ValueError, match=rf"\b{parameter}\b"):
        ef.Accumulator("mae").merge(ef.Accumulator(**{"metrics": "mae", **options}))


def test_chunks_must_have_the_same_grouping_and_shape():
    with pytest.raises(ValueError, match=r"\bby\b.*neither"):
        ef.Accumulator().update([1], [2], by=[1]).update([1], [2])
    with pytest.raises(ValueError, match=r"\bby\b.*\bseries$"):
        ef.Accumulator().update([1], [2], by=[1]).merge(
            ef.Accumulator().update([1], [2], series=[1])
        )
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        ef.Accumulator(axis=0).update([[1, 2]], 1).update([[1, 2, 3]], 1)
    with pytest.raises(ValueError, match=r"axis.*\b0\b"):
        ef.Accumulator(axis=1)
    with pytest.raises(ValueError, match=r"axis.*\b0\b"):
        ef.Accumulator(axis=-1).update([[1, 2]], 1)


def test_an_error_gives_the_position_in_the_stream():
    with pytest.raises(ValueError, match=r"position 4 \(1\b") as caught:
        ef.Accumulator().update([1, 2, 3], 1).update([1, np.nan], 1)
    assert caught.value.position == 4


def test_an_overflow_in_the_merge_changes_nothing():
    accumulator = ef.Accumulator(["mse", "medae_approx"]).update([1e154, 1], 0, by=["a", "b"])
    before = accumulator.result()
    with pytest.raises(ValueError, match="overflow"):
        accumulator.update([3, 3, 1e154], 0, by=["b", "c", "a"])
    assert accumulator.result() == before


def test_an_interrupt_at_the_end_of_the_merge_changes_nothing(monkeypatch):
    accumulator = ef.Accumulator(["smape", "medae_approx"]).update([1, 2], 4, by=[1, 2])
    before = accumulator.result()

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(UndefinedIndices, "merge", raise_interrupt)
        accumulator.update([0, 50, 50], 0, by=[2.5, 2, 2])
    assert accumulator.result() == before
    assert accumulator.update([4], 4, by=[3]).result().groups.tolist() == [1, 2, 3]
    assert accumulator.result().groups.dtype == np.int64


def test_adding_changes_neither_operand():
    days = [ef.Accumulator("mae").update([error], [0], by=["a"]) for error in (1, 3, 8)]
    assert [sum(days[:end]).result()["mae"][0] for end in (1, 2, 3)] == [1, 2, 4]
    assert (days[0] + days[2]).result().count[0] == 2
    assert [day.result()["mae"][0] for day in days] == [1, 3, 8]
    with pytest.raises(TypeError):
        days[0] + 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", [3, None])
def test_long_chunks_are_partitioned_among_threads(rng, limit):
    y, p, w = rng.random((3, 900_001)) + 1
    zero_indices = [5, 440_000, 460_000, 900_000]
    y[zero_indices] = p[zero_indices] = 0
    names = ["smape", "mape", "r2"]
    with pytest.warns(ef.UndefinedMetricWarning):
        results = [
            ef.Accumulator(names, max_indices=limit, threads=threads)
            .update([1], [1], sample_weight=[0])
            .update(y, p, sample_weight=w)
            .result()
            for threads in (1, 2)
        ]
        expected = ef.evaluate(y[::-1], p[::-1], names, sample_weight=w[::-1])
    assert results[0] == results[1] == pytest.approx(dict(expected), rel=1e-13)
    for kind in ("smape", "mape"):
        assert results[1].undefined[kind].indices.tolist() == [
            index + 1 for index in zero_indices[:limit]
        ]
    assert ef.wrmse(y, p, "distant") == pytest.approx(
        np.mean((y - p) ** 2 * np.arange(1, y.size + 1) / y.size) ** 0.5, rel=1e-13
    )


def test_intermediate_sums_stay_independent():
    def build_day(error):
        return ef.Accumulator(["mae", "medae_approx"]).update([error, 1], 0, by=[error, 0])

    def get_counts(accumulator):
        result = accumulator.result()
        return dict(zip(result.groups.tolist(), result.count.tolist(), strict=True))

    for order in itertools.permutations(range(4)):
        first = build_day(1) + build_day(2)
        second = first + build_day(3)
        totals = [first, second, second + build_day(4), first + build_day(5)]
        expected = [[1, 2], [1, 2, 3], [1, 2, 3, 4], [1, 2, 5]]
        for index in order:
            counts = dict.fromkeys(expected[index], 1) | {0: len(expected[index])}
            assert get_counts(totals[index].update([9], 0, by=[9])) == counts | {9: 1}


def test_a_failed_addition_leaves_a_sum_unchanged():
    total = sum(ef.Accumulator("mse").update([y], 0, by=[y > 1]) for y in (1e154, 1))
    with pytest.raises(ValueError, match="overflow"):
        total + ef.Accumulator("mse").update([1, 1e154], 0, by=[False, True])
    assert total.result()["mse"].tolist() == [1, 1e154**2]
    assert total.result().count.tolist() == [1, 1]


def test_sum_takes_no_longer_than_merging():
    labels = np.arange(300_000).reshape(600, -1)
    days = [ef.Accumulator("mae").update(row, 0, by=row) for row in labels]
    start = time.process_time()
    merged = functools.reduce(ef.Accumulator.merge, days, ef.Accumulator("mae"))
    middle = time.process_time()
    total = sum(days)
    assert time.process_time() - middle < 5 * (middle - start)
    assert total.result() == merged.result()


def test_chunks_must_have_the_same_levels(tmp_path):
    def build_accumulator(levels):
        return ef.Accumulator("pinball").update([5], ef.Quantiles([[4, 8]], levels))

    first = build_accumulator([0.1, 0.9])
    first.save(tmp_path / "state")
    copies = [ef.Accumulator.load(tmp_path / "state"), pickle.loads(pickle.dumps(first))]
    for accumulator in (first, ef.Accumulator("pinball") + first, *copies):
        with pytest.raises(ValueError, match="levels"):
            accumulator.update([5], ef.Quantiles([[4, 6, 8]], [0.1, 0.5, 0.9]))
        with pytest.raises(ValueError, match="levels"):
            accumulator.merge(build_accumulator([0.25, 0.75]))
        accumulator.update([5], ef.Quantiles([[8, 4]], np.float32([0.9, 1 - 0.9])))
        assert accumulator.result().count == 2
    first.reset()
    assert first.merge(build_accumulator([0.25, 0.75])).result().count == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_levels_are_compared_for_each_model():
    wide, narrow = ef.Quantiles([[4, 8]], [0.1, 0.9]), ef.Quantiles([[4, 8]], [0.25, 0.75])
    accumulator = ef.Accumulator("pinball").update([5], {"a": wide, "b": narrow})
    assert accumulator.update([5], {"b": narrow, "a": wide}).result().count.tolist() == [2, 2]
    with pytest.raises(ValueError, match="levels"):
        accumulator.update([5], {"b": wide, "a": narrow})
