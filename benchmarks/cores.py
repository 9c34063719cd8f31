"""Times errfold, the read floor and Polars on 1, 2, 4, ... cores of a Linux machine."""

import argparse
import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import Timer, run_interleaved

PAIR_COUNT, SERIES_COUNT = 500_000_000, 400_000
DISTINCT_PAIR_COUNT = 5_000_000  # These are repeated to fill the arrays.
POLARS_ENGINES = ("streaming", "in-memory")

arrays = []  # The forked processes inherit them.


def run_on_cores(cores, function, *arguments):
    """Call `function` in a process that is pinned to `cores`.

    Libraries count the cores when they are imported, so `function` must import them itself.
    """
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, os.sched_setaffinity, (0, cores)) as executor:
        return executor.submit(function, *arguments).result()


def write_panel(path, series_count):
    from workloads.panels import generate_panel

    generate_panel(series_count).write_parquet(path)
    os.sync()


def measure_cases(path):
    """Return, for each case, the best time of each contender in seconds."""
    import polars as pl
    from agreement import TOLERANCES, assert_agreement, extract_scores
    from data import DEFAULT_METRICS, FIVE_METRICS
    from peers.queries import build_polars_query
    from peers.read_floor import prepare_read_floor

    import errfold as ef

    y, p = arrays
    flat_query = build_polars_query(pl.DataFrame({"y": y, "p": p}), FIVE_METRICS)
    flat_calls = {
        "errfold": functools.partial(ef.evaluate, y, p, FIVE_METRICS),
        "read_floor": prepare_read_floor(y, p),
        # The in-memory engine materializes each term of 500M pairs, and is several times slower.
        "streaming": functools.partial(flat_query.collect, engine="streaming"),
    }
    cases, panel = [flat_calls], pl.read_parquet(path)
    for table, frame in ((panel, panel), (path, pl.scan_parquet(path))):
        calls = {"errfold": functools.partial(ef.evaluate_table, table, "y", "p", by="id")}
        query = build_polars_query(frame, DEFAULT_METRICS, by=["id"])
        for engine in POLARS_ENGINES:
            calls[engine] = functools.partial(query.collect, engine=engine)
        cases.append(calls)

    times = []
    for calls in cases:
        timers = {name: Timer(call) for name, call in calls.items()}
        results = {name: timer.run_first_turn() for name, timer in timers.items()}
        actual = extract_scores(calls["streaming"], results["streaming"])
        expected = extract_scores(calls["errfold"], results["errfold"])
        # Ten times the usual tolerance, because Polars sums up to 500M terms without compensation.
        assert_agreement("Polars", actual, expected, 10 * TOLERANCES["float64"])
        run_interleaved(timers.values())
        times.append({name: min(timer.samples) for name, timer in timers.items()})
    return times


def format_cell(seconds):
    errfold_seconds = seconds["errfold"]
    polars_seconds = min(seconds[engine] for engine in POLARS_ENGINES if engine in seconds)
    parts = [f"{errfold_seconds * 1000:.0f} ms"]
    if "read_floor" in seconds:
        parts.append(f"{errfold_seconds / seconds['read_floor']:.2f}x the floor")
    parts.append(f"{polars_seconds / errfold_seconds:.1f}x Polars' speed")
    return ", ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, help="by default, each power of two")
    parser.add_argument("--scale", type=float, default=1, help="multiply the input sizes by this")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    core_counts = arguments.counts or [2**exponent for exponent in range(len(cores).bit_length())]

    rng = np.random.default_rng(0)
    y = rng.uniform(10, 100, DISTINCT_PAIR_COUNT)
    p = y + rng.normal(size=y.size)
    repeat_count = max(round(PAIR_COUNT * arguments.scale / y.size), 1)
    arrays.extend([np.tile(y, repeat_count), np.tile(p, repeat_count)])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "panel.parquet")
        run_on_cores(cores, write_panel, path, round(SERIES_COUNT * arguments.scale))
        print("| cores | five metrics | panel in memory | panel from Parquet |")
        print("| --- | --- | --- | --- |")
        for core_count in core_counts:
            cells = map(format_cell, run_on_cores(cores[:core_count], measure_cases, path))
            print(f"| {core_count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
