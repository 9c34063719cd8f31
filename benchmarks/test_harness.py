"""Every case runs on tiny input, and the checks of the benchmarks detect wrong results."""

import contextlib
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from agreement import DisagreementError
from cases import CASES, Case, Goal
from compare import compare_case
from contenders import LABELS
from data import DEFAULT_METRICS, SCALE_VARIABLE
from page import describe_losses, render_page
from report import describe_missed_goal
from test_speed import check_contenders
from timing import Timer, run_interleaved
from worker import Worker
from workloads.arrays import Arrays
from workloads.groups import GroupedFrame
from workloads.stored_arrays import ChunkedStore

import errfold

pytestmark = pytest.mark.filterwarnings("ignore")

SOURCE_DIRECTORY = Path(errfold.__file__).parent.parent


@pytest.fixture(autouse=True)
def use_tiny_inputs(monkeypatch):
    monkeypatch.setenv(SCALE_VARIABLE, "0.0001")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_contenders_agree(case):
    timers = check_contenders(case.create_workload(), case.contenders)
    assert list(timers) == ["errfold", *case.contenders]


def test_cases_are_consistent():
    assert len({case.title for case in CASES}) == len(CASES)
    for case in CASES:
        assert set(case.contenders) <= LABELS.keys()
        assert case.goal is None or set(case.goal.contenders) <= set(case.contenders)


def assert_corruption_is_detected(workload, contender, corrupt):
    check_contenders(workload, [contender])
    call = getattr(workload, f"prepare_{contender}")()
    workload.prepare_corrupted = lambda: lambda: corrupt(call())
    with pytest.raises(DisagreementError, match="corrupted"):
        check_contenders(workload, ["corrupted"])


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda scores: [-scores[0], *scores[1:]], id="sign of the bias"),
        pytest.param(lambda scores: [scores[index] for index in (0, 2, 1, 3)], id="order"),
        pytest.param(lambda scores: [*scores[:3], scores[3] * (1 + 1e-9)], id="ninth digit"),
        pytest.param(lambda scores: [*scores[:3], np.nan], id="NaN"),
        pytest.param(lambda scores: scores[:3], id="missing metric"),
        pytest.param(lambda scores: None, id="no result"),
    ],
)
def test_wrong_metric_is_detected(corrupt):
    assert_corruption_is_detected(Arrays(DEFAULT_METRICS, 2000), "numpy", corrupt)


@pytest.mark.parametrize(
    "expression",
    [
        pytest.param(pl.col("id").reverse(), id="permuted keys"),
        pytest.param(pl.col("id") + 1, id="different keys"),
        pytest.param(pl.col("mae q") + 1e-8 * (pl.col("id") == 7), id="one group of one model"),
    ],
)
def test_wrong_group_is_detected(expression):
    workload = GroupedFrame(2000, 20, models=("p", "q", "r"))
    assert_corruption_is_detected(workload, "polars", lambda frame: frame.with_columns(expression))


def test_float32_tolerance_detects_the_fourth_digit():
    workload = Arrays(DEFAULT_METRICS, 2000, dtype="float32")
    assert_corruption_is_detected(workload, "numpy", lambda scores: [*np.multiply(scores, 1.0001)])


def test_errfold_is_checked_if_no_contender_computes_metrics():
    workload = ChunkedStore(2000, "zarr")
    workload.prepare_errfold = lambda: lambda: [1.0] * 4
    with pytest.raises(DisagreementError, match="expected"):
        check_contenders(workload, ["serial_read"])


def test_turns_are_interleaved():
    calls = []

    def create_timer(name):
        return Timer(lambda: (calls.append(name), time.sleep(0.005)))

    timers = [create_timer(name) for name in "abc"]
    for timer in timers:
        timer.run_first_turn()
    run_interleaved(timers, turn_count=3, budget_seconds=60)
    assert "".join(name for name, _ in itertools.groupby(calls)) == "abcbabc"


# A stand-in for another version: `rmse` is right, `medae` is wrong, `crps` does not exist, and
# `evaluate` terminates the process.
STUB_PACKAGE = """
import os
import numpy as np
Accumulator = Result = type("Unused", (), {})
def rmse(y, p): return np.sqrt(np.mean((y - p) ** 2))
def medae(y, p): return 0.0
def evaluate(*arguments): os._exit(3)
"""


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Return a worker for the stub package and one for errfold."""
    directory = tmp_path_factory.mktemp("stub")
    (directory / "errfold.py").write_text(STUB_PACKAGE)
    cache_directory = os.environ.get("NUMBA_CACHE_DIR", directory / "kernels")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(SCALE_VARIABLE, "0.0001")
        with (
            contextlib.closing(Worker(directory, directory / "stub_kernels")) as stub_worker,
            contextlib.closing(Worker(SOURCE_DIRECTORY, cache_directory)) as errfold_worker,
        ):
            yield stub_worker, errfold_worker


def test_comparison_fails_if_results_differ(workers):
    comparison = compare_case("Arrays: medae, 20M", *workers, {})
    assert comparison.has_failed
    assert comparison.ratio is None


@pytest.mark.parametrize(
    "title", ["Small calls: CRPS, 15 x 51 members", "Arrays: five metrics, 1M"]
)
def test_unsupported_case_fails_only_in_the_working_tree(workers, title):
    at_commit = compare_case(title, *workers, {})
    assert "unsupported" in at_commit.note
    assert not at_commit.has_failed
    assert at_commit.tree_seconds > 0
    assert compare_case(title, *reversed(workers), {}).has_failed


def test_case_that_neither_version_supports_does_not_fail(workers):
    stub_worker, _ = workers
    comparison = compare_case("Small calls: CRPS, 15 x 51 members", stub_worker, stub_worker, {})
    assert "unsupported" in comparison.note
    assert not comparison.has_failed


def test_comparison_gives_the_ratio_of_times(workers):
    comparison = compare_case("Small calls: rmse, 20", *workers, {})
    assert not comparison.has_failed
    assert comparison.ratio == comparison.tree_seconds / comparison.commit_seconds


@pytest.mark.parametrize("goal", [Goal(0.5, ("numpy",)), Goal(0.4, ("numpy", "jax")), Goal(0.1)])
def test_missed_goals_are_reported(goal):
    case = Case("title", Arrays, ("numpy", "jax"), goal)
    assert "title" in describe_missed_goal(case, {"errfold": 1, "numpy": 1.5, "jax": 3})
    assert describe_missed_goal(case, {"errfold": 0.01, "numpy": 1.5, "jax": 3}) is None


def test_losses_are_counted_and_the_worst_is_named():
    won = {"Arrays: won": {"errfold": 1, "numpy": 2, "read_floor": 0.5}}
    lost = {"Arrays: a": {"errfold": 1, "numpy": 0.5}, "Arrays: b": {"errfold": 1, "jax": 0.25}}
    assert describe_losses("Arrays", won) is None
    assert "2 of 3 cases. At worst (b), JAX is 4.0" in describe_losses("Arrays", won | lost)


def test_page_matches_the_stored_results():
    directory = Path(__file__).parent
    results = json.loads((directory / "results.json").read_text())
    page = (directory.parent / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert page == render_page(results)
