"""`errfold demo`."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from errfold.api import evaluate
from errfold.runtime.arguments import validate_integer
from errfold.runtime.atomic_files import validate_replaceable

_WRITE_CHUNK_SIZE = 1 << 20
_NUMPY_CHUNK_SIZE = 1 << 15  # fits in cache, where NumPy is fastest
_ZERO_PAIR_INTERVAL = 4_000_000
_REPEAT_COUNT = 3
_OUTLIER_FRACTIONS = (0.17, 0.52, 0.86)  # of the pair count, where the prediction is too large
_OUTLIER_FACTOR = 1000
_SEGMENT_COUNT = 47  # the segment of a pair is its index modulo this
_BAD_SEGMENT = 37
_BAD_SEGMENT_FACTOR = 1.25
_WORST_COUNT = 5


def run(options: argparse.Namespace) -> int:
    pair_count = validate_integer("pairs", options.pairs, minimum=1)
    if options.report is not None:
        _validate_report(options.report, options.overwrite)
    with tempfile.TemporaryDirectory(prefix="errfold-demo-") as directory:
        megabytes = pair_count * 16 / 1e6
        print(
            f"Writing {pair_count:,} pairs ({megabytes:,.0f} MB) to temporary files...\n",
            flush=True,
        )
        paths = _write_pairs(Path(directory), pair_count)
        truth, prediction = (np.load(path, mmap_mode="r") for path in paths)
        _print_scores(truth, prediction)
        _compare_with_numpy(truth, prediction)
        if options.report is not None:
            _write_report(truth, prediction, options.report)
        del truth, prediction  # Windows cannot delete a mapped file
    return 0


def _write_pairs(directory: Path, pair_count: int) -> list[Path]:
    paths = [directory / "true.npy", directory / "pred.npy"]
    rng = np.random.default_rng(0)
    with open(paths[0], "wb") as truth_file, open(paths[1], "wb") as prediction_file:
        for file in (truth_file, prediction_file):
            header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": (pair_count,)}
            npy_format.write_array_header_1_0(file, header)
        for start in range(0, pair_count, _WRITE_CHUNK_SIZE):
            truth = rng.uniform(10, 100, min(_WRITE_CHUNK_SIZE, pair_count - start))
            truth[-start % _ZERO_PAIR_INTERVAL :: _ZERO_PAIR_INTERVAL] = 0
            truth_file.write(truth.data)
            prediction = truth * rng.uniform(0.85, 1.1, truth.size)
            first_bad_index = (_BAD_SEGMENT - start) % _SEGMENT_COUNT
            prediction[first_bad_index::_SEGMENT_COUNT] *= _BAD_SEGMENT_FACTOR
            for fraction in _OUTLIER_FRACTIONS:
                if 0 <= (index := int(fraction * pair_count) - start) < truth.size:
                    prediction[index] *= _OUTLIER_FACTOR
            prediction_file.write(prediction.data)
    return paths


def _print_scores(truth: NDArray[np.float64], prediction: NDArray[np.float64]) -> None:
    print(evaluate(truth, prediction), end="\n\n", flush=True)
    weighted = evaluate(truth, prediction, "rmse", sample_weight=truth, worst=_WORST_COUNT)
    worst = weighted.worst
    share = np.nansum(worst.error_share)  # a single pair has no error
    print(f"With the true values as weights, the weighted RMSE is {weighted['rmse']:.6g}.")
    print(
        f"The worst {len(worst)} of {truth.size:,} pairs hold {share:.0%} of the "
        "weighted squared error:\n"
    )
    print(worst, end="\n\n", flush=True)


def _validate_report(path: str, overwrites: bool) -> None:
    from errfold.cli.output_paths import validate_output_formats
    from errfold.report.report import validate_report_path

    validate_report_path(path)
    if not overwrites:
        validate_output_formats({"--report": path})
    validate_replaceable(path)


def _write_report(truth: NDArray[np.float64], prediction: NDArray[np.float64], path: str) -> None:
    from errfold.report.array_reports import build_report

    segments = np.resize(np.arange(_SEGMENT_COUNT, dtype=np.int8), truth.size)
    with warnings.catch_warnings(action="ignore"):  # `_print_scores` has shown them
        build_report(truth, prediction, sample_weight=truth, by={"segment": segments}).save(path)
    print(f"\nWrote the report to {path}.")


def _compare_with_numpy(truth: NDArray[np.float64], prediction: NDArray[np.float64]) -> None:
    with warnings.catch_warnings(action="ignore"):
        errfold_seconds = _measure_min_seconds(lambda: evaluate(truth, prediction))
    numpy_seconds = _measure_min_seconds(
        lambda: _score_with_numpy(np.asarray(truth), np.asarray(prediction))
    )
    for name, seconds in (("errfold", errfold_seconds), ("NumPy", numpy_seconds)):
        print(f"{name:8}{seconds * 1e3:8.1f} ms {truth.size / seconds / 1e6:8,.0f} million pairs/s")
    speedup = numpy_seconds / errfold_seconds
    print(
        f"\nerrfold ran at {speedup:.1f} times NumPy's rate "
        f"(mapped files, best of {_REPEAT_COUNT})."
    )


def _measure_min_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEAT_COUNT):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def _score_with_numpy(
    truths: NDArray[np.float64], predictions: NDArray[np.float64]
) -> NDArray[np.float64]:
    sums = np.zeros(4)
    for start in range(0, truths.size, _NUMPY_CHUNK_SIZE):
        truth = truths[start : start + _NUMPY_CHUNK_SIZE]
        prediction = predictions[start : start + _NUMPY_CHUNK_SIZE]
        error = truth - prediction
        absolute_error = np.abs(error)
        scale = np.abs(truth) + np.abs(prediction)
        ratio = np.divide(absolute_error, scale, out=scale, where=scale > 0)
        sums += error.sum(), absolute_error.sum(), (error * error).sum(), ratio.sum()
    return sums / truths.size
