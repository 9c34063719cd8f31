"""Runs the CPU benchmarks, then rewrites results.json, docs/benchmarks.md and docs/speed.png.

It ends by printing the cases that miss their goals.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import cpuinfo
from cases import CASES, CHARTED_CASE
from chart import draw_chart
from data import SCALE_VARIABLE
from page import render_page
from peers.threads import THREAD_COUNT
from timing import format_duration

import errfold

DIRECTORY = Path(__file__).resolve().parent
RESULTS_PATH = DIRECTORY / "results.json"
DOCS_DIRECTORY = DIRECTORY.parent / "docs"
TEST_FILES = ("test_speed.py", "test_accuracy.py", "test_memory.py")
LIBRARIES = "numpy numba polars duckdb jax pandas pyarrow scikit-learn dask zarr h5py".split()
LIBRARIES += "utilsforecast scoringrules properscoring scores xskillscore".split()


def describe_environment():
    processor = cpuinfo.get_cpu_info()
    name = processor["brand_raw"]
    if "avx512f" in processor.get("flags", ()):
        name += " with AVX-512"
    elif "avx2" in processor.get("flags", ()):
        name += " with AVX2"
    versions = [f"errfold {errfold.__version__}", f"Python {platform.python_version()}"]
    versions += [f"{library} {version(library)}" for library in LIBRARIES]
    return {
        "machine": f"{THREAD_COUNT} cores ({name}, {platform.system()})",
        "versions": ", ".join(versions),
    }


def run_benchmarks(pattern, results):
    """Add the figures of the cases that match `pattern` to `results`. Return pytest's status."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "output.json")
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--benchmark-quiet"]
        command += [DIRECTORY / name for name in TEST_FILES]
        command += [f"--cases={pattern}", f"--benchmark-json={output_path}"]
        status = subprocess.run(command).returncode
        if not output_path.exists() or not output_path.stat().st_size:
            sys.exit(f"pytest exited with status {status} and recorded no figures")
        for row in json.loads(output_path.read_text())["benchmarks"]:
            if figures := row["extra_info"]:
                section = results[figures["section"]]
                section.setdefault(figures["title"], {}).update(figures["values"])
    return status


def describe_missed_goal(case, seconds):
    """Return a line of text if the case has a goal that errfold misses, or None."""
    if case.goal is None or seconds is None:
        return None
    max_seconds = case.goal.compute_max_seconds(seconds)
    if seconds["errfold"] <= max_seconds:
        return None
    duration = format_duration(seconds["errfold"])
    return f"{case.title}: {duration}, where the goal is {format_duration(max_seconds)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--cases", default="", metavar="REGEX", help="replace only these figures")
    mode.add_argument("--page-only", action="store_true", help="use the stored figures")
    arguments = parser.parse_args()
    results, status = json.loads(RESULTS_PATH.read_text()), 0
    if not arguments.page_only:
        if SCALE_VARIABLE in os.environ:
            parser.error(f"published figures need the full sizes: unset {SCALE_VARIABLE}")
        environment = describe_environment()
        if not arguments.cases:
            results = {"environment": environment, "seconds": {}, "errors": {}, "memory": {}}
        elif results["environment"] != environment:
            parser.error("results.json is from another machine or other versions: omit --cases")
        status = run_benchmarks(arguments.cases, results)
        RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")

    (DOCS_DIRECTORY / "benchmarks.md").write_text(render_page(results), encoding="utf-8")
    if CHARTED_CASE.title in results["seconds"]:
        errors = results["errors"].get(CHARTED_CASE.title, {})
        draw_chart(results["seconds"][CHARTED_CASE.title], errors, DOCS_DIRECTORY / "speed.png")
    for case in CASES:
        if line := describe_missed_goal(case, results["seconds"].get(case.title)):
            print(line)
    sys.exit(status)


if __name__ == "__main__":
    main()
