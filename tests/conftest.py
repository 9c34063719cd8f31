import contextlib
import logging
import os
import re
import subprocess
import sys
import textwrap

import matplotlib
import numpy as np
import pytest
from hypothesis import settings

os.environ.setdefault("ERRFOLD_CHECK_KERNELS", "1")

from errfold.runtime.options import override_options

matplotlib.use("Agg")
settings.register_profile(
    "errfold", derandomize=True, deadline=None, database=None, max_examples=60
)
settings.load_profile("errfold")


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def set_options():
    """Return a function that changes the engine's options until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(override_options(**changes))


@pytest.fixture
def pop_strategies(caplog):
    """Return a function that lists the strategies logged since its last call."""
    caplog.set_level(logging.DEBUG, "errfold")

    def pop():
        strategies = re.findall(r"^strategy: (\w+)", "\n".join(caplog.messages), re.MULTILINE)
        caplog.clear()
        return strategies

    return pop


@pytest.fixture
def tiny_chunks(set_options):
    """Send small inputs through the pipeline, in many chunks, blocks and partitions."""
    set_options(
        max_fast_path_copy=0,
        max_fast_path_vector=0,
        chunk_rows=37,
        max_chunk_rows=90,
        min_block_read=4,
        max_unblocked_groups=5,
        min_segmented_rows=1,
        search_chunk_rows=8,
        rows_per_partition_group=4,
    )


@pytest.fixture(params=["default chunks", "tiny chunks"])
def either_path(request):
    if request.param == "tiny chunks":
        request.getfixturevalue("tiny_chunks")


@pytest.fixture
def python(tmp_path):
    """Run a script in a new process, and return what it printed."""

    def run(source, *arguments, **options):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [sys.executable, script, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
