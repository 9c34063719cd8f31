import csv
import io
import math

import numpy as np
import pytest

import errfold as ef
from errfold.kernels.spec import OMISSIONS
from errfold.metrics.plan import DEFAULT_MAX_INDICES
from errfold.metrics.registry import DEFAULT_METRICS, list_metrics, list_summed_names


def test_version(run_cli):
    assert run_cli("--version") == (0, f"errfold {ef.__version__}\n", "")


@pytest.mark.parametrize("arguments", ["--version", "--help", "score --help", "merge --help"])
def test_help_imports_neither_numpy_nor_numba(python, arguments):
    script = """
        import contextlib, sys
        from errfold.cli import main

        with contextlib.suppress(SystemExit):
            main(sys.argv[1:])
        print({"numpy", "numba"} & set(sys.modules))
        """
    assert python(script, *arguments.split()).endswith("\nset()")


def test_help_is_short_and_shows_the_actual_defaults(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = run_cli("score", "--help")[1]
    assert len(text.splitlines()) < 120
    assert max(map(len, text.splitlines())) <= 80
    for default in (",".join(DEFAULT_METRICS), f"({DEFAULT_MAX_INDICES})", *OMISSIONS):
        assert default in text


def test_metrics_lists_the_registry(run_cli, get_rows):
    listed = {row.pop("metric"): row for row in get_rows("metrics")}
    assert {*list_summed_names(), "medae", "p90ae"} <= listed.keys()
    sign = "positive if predictions are too low"
    assert listed["bias"] == {"range": "-inf to inf", "sign": sign, "formula": "mean(e)"}
    assert "e = y - p" in run_cli("metrics")[1]
    assert len([*csv.DictReader(io.StringIO(run_cli("metrics", "--format", "csv")[1]))]) == len(
        listed
    )


@pytest.mark.slow
def test_the_listed_formulas_and_ranges_are_those_computed(rng):
    y, p = rng.uniform(1, 9, (2, 50))
    namespace = {"y": y, "p": p, "e": y - p, "N": 50, "i": np.arange(1, 51), "ln": np.log}
    namespace |= {
        name: getattr(np, name) for name in "mean sqrt sum var std median quantile".split()
    }
    namespace |= {"hypot": math.hypot, "cov": lambda a, b: np.cov(a, b, bias=True)[0, 1]}
    namespace["max"] = lambda a, b=None: a.max() if b is None else np.maximum(a, b)
    checked = []
    for name, metadata in list_metrics().items():
        try:
            formula = metadata.formula.replace("^", "**").removesuffix(", where y is not 0")
            namespace[name] = eval(formula, namespace)
        except (NameError, SyntaxError):  # the formula is prose, or needs a distribution
            continue
        if not name.startswith(("calibration", "coverage")):
            assert ef.evaluate(y, p, name)[name] == pytest.approx(namespace[name], rel=1e-12), name
            assert metadata.minimum <= namespace[name] <= metadata.maximum
            checked.append(name)
    assert len(checked) >= 26
