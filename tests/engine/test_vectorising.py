"""A kernel that is not vectorised is correct but three times as slow, which no other test finds."""

import os

import pytest

SCRIPT = """
    import re
    import numpy as np
    import errfold as ef
    from errfold.kernels import optimizer

    def optimize_and_inspect(module, optimize_module=optimizer.optimize_module):
        optimize_module(module)
        if any(function.name.startswith("aggregate") for function in module.functions):
            print(bool(re.search(r"fdiv <\\d+ x double>", str(module))))

    optimizer.optimize_module = optimize_and_inspect
    y = np.arange(1.0, 4001).reshape(100, 40)
    masked = np.ma.masked_less(y, 9)
    cost = ef.Metric("cost", lambda y, p: 3 * (y - p) if y > p else p - y)
    ef.evaluate(masked, y)
    ef.evaluate(y, y, sample_weight=y, nan_policy="omit")
    ef.evaluate(masked, y, ["mape", cost], sample_weight=y)
    ef.mape(masked, y, axis=0)
    """


@pytest.mark.slow
def test_kernels_that_drop_pairs_use_vector_division(python, tmp_path):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert python(SCRIPT, env=environment).split() == ["True"] * 4
