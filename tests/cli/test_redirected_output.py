"""The command as a process, whose standard output is a file, a full device or a closed pipe."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /dev/stdout")

ARRAYS = ["score", "true.npy", "pred.npy"]


def run_process(stdout, *arguments):
    command = [sys.executable, "-m", "errfold", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=240)


@pytest.mark.parametrize(("mode", "path"), [("w", "/dev/stdout"), ("a", "out.txt")])
def test_indices_and_scores_share_standard_output(run_cli, mode, path):
    Path("out.txt").write_text("earlier\n")
    with open("out.txt", mode) as stdout:
        assert run_process(stdout, *ARRAYS, "--undefined", path).returncode == 0
    earlier = "earlier\n" if mode == "a" else ""
    assert (
        Path("out.txt").read_text() == f"{earlier}metric,position\nsmape,0\n{run_cli(*ARRAYS)[1]}"
    )


def test_a_total_is_unchanged_if_the_scores_cannot_be_written(get_rows):
    get_rows(*ARRAYS, "--save", "total")
    get_rows("score", "pred.npy", "true.npy", "--save", "day")
    before, merge = Path("total").read_bytes(), ["merge", "total", "day", "--save", "total"]
    with open("/dev/full", "w") as stdout:
        process = run_process(stdout, *merge)
    assert (process.returncode, Path("total").read_bytes()) == (2, before)
    assert "standard output" in process.stderr
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stdout:  # as with `| head`
        assert run_process(stdout, *merge).returncode == 141
    assert get_rows("merge", "total", only="count") == [(8,)]


def test_a_full_device_is_named(get_error):
    assert "/dev/full" in get_error(*ARRAYS, "--undefined", "/dev/full")


def test_a_failed_spill_of_indices_names_the_output(run_cli, python):
    script = """
        import contextlib, resource, sys
        import numpy as np
        from errfold.cli import main

        np.save("zeros.npy", np.zeros(600_000))
        np.save("ones.npy", np.ones(600_000))
        command = "score zeros.npy ones.npy --metrics mape --undefined found.csv".split()
        main(command)  # fills the kernel cache
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with contextlib.redirect_stderr(sys.stdout):
            assert main(command) == 2
        """
    assert python(script).endswith("found.csv")
