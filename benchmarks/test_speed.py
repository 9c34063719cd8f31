"""Times the contenders of each case in turns, after checking that they agree with errfold."""

import copy
import gc

import pytest
from agreement import TOLERANCES, assert_agreement, extract_scores
from cases import CASES
from contenders import UNCHECKED
from timing import Timer, run_interleaved

pytestmark = pytest.mark.filterwarnings("ignore")


def check_contenders(workload, contenders, warm_up=False):
    """Return a timer for errfold and for each of `contenders`, after checking their results."""
    names = ["errfold", *contenders]
    if UNCHECKED.issuperset(contenders):
        names.append("expected")
    timers, scores = {}, {}
    for name in names:
        call = getattr(workload, f"prepare_{name}")()
        timers[name] = Timer(call)
        if warm_up:
            gc.freeze()  # Otherwise each collection would traverse every imported library.
        result = timers[name].run_first_turn() if warm_up else call()
        if name not in UNCHECKED:
            scores[name] = extract_scores(call, result)
            assert_agreement(name, scores[name], scores["errfold"], TOLERANCES[workload.dtype])
    timers.pop("expected", None)
    return timers


def record_samples(benchmark, title, contender, samples):
    """Add a row for `contender`. pytest-benchmark has no public API for interleaved samples."""
    row = copy.copy(benchmark)
    row.name, row.fullname = contender, f"{benchmark.fullname}: {contender}"
    row.group, row.params = title, None
    row.extra_info = {"section": "seconds", "title": title, "values": {contender: min(samples)}}
    statistics = row._make_stats(1)
    for sample in samples:
        statistics.update(sample)
    benchmark._mode = "interleaved"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.title)
def test_speed(benchmark, case):
    gc.unfreeze()  # Releases the previous case's input.
    gc.collect()
    workload = case.create_workload()
    timers = check_contenders(workload, case.contenders, warm_up=not benchmark.disabled)
    if benchmark.disabled:
        return
    run_interleaved(timers.values())
    for contender, timer in timers.items():
        record_samples(benchmark, case.title, contender, timer.samples)
