"""Each charted contender's relative error on ill-conditioned input, where the errors cancel."""

import math

import numpy as np
import pytest
from agreement import extract_scores
from cases import CHARTED_CASE
from contenders import UNCHECKED


def compute_exact_metrics(y, p):
    """Return the five metrics from correctly rounded sums."""
    error, count = y - p, len(y)
    terms = error, abs(error), error**2, abs(error) / (y + p), error**2 * np.arange(count)[::-1]
    bias, mae, mse, ratio, lagged_mse = (math.fsum(term.data) / count for term in terms)
    return np.array([bias, mae, mse**0.5, 100 * ratio, (lagged_mse / count) ** 0.5])


def measure_errors(case):
    """Return each contender's largest relative error over the five metrics."""
    workload = case.create_workload()
    workload.y = workload.y + 1e6
    workload.p = workload.p + np.linspace(0.9e6, 1.1e6, workload.p.size)
    exact, errors = compute_exact_metrics(workload.y, workload.p), {}
    for name in ("errfold", *case.contenders):
        if name not in UNCHECKED:
            call = getattr(workload, f"prepare_{name}")()
            actual = np.concatenate(extract_scores(call, call()).metrics)
            errors[name] = float(abs(actual / exact - 1).max())
    return errors


@pytest.mark.parametrize("case", [CHARTED_CASE], ids=["Accuracy"])
def test_accuracy(benchmark, case):
    errors = benchmark.pedantic(measure_errors, (case,))
    benchmark.extra_info.update(section="errors", title=case.title, values=errors)
    assert errors["errfold"] < 1e-8
