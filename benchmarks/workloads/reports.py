"""The whole report on mapped files, against NumPy computing only its tables."""

import os

import numpy as np
from agreement import attach_converter
from data import generate_pairs, scale_size
from peers.chunked_numpy import CHUNK_SIZE

import errfold as ef
from workloads.base import Workload

WORST_COUNT = 10
GROUP_COUNTS = {"segment": 2000, "day": 365}
SIZE_EDGES = np.arange(19, 100, 9.0)  # the deciles of the truth
ROW_BLOCK_COUNT = 200


class MappedReport(Workload):
    """Two keys: segments in no order, and days in the order of the rows."""

    def __init__(self, size):
        y, p = generate_pairs(scale_size(size, minimum=50_000))
        segments = np.random.default_rng(1).integers(0, GROUP_COUNTS["segment"], y.size, np.int32)
        days = (np.arange(y.size) * GROUP_COUNTS["day"] // y.size).astype(np.int32)
        self.paths = [self.directory / f"{name}.npy" for name in ("y", "p", *GROUP_COUNTS)]
        for path, array in zip(self.paths, (y, p, segments, days), strict=True):
            np.save(path, array)
        os.sync()
        self.report_path = self.directory / "report.html"

    def map_files(self):
        return [np.load(path, "r") for path in self.paths]

    def prepare_errfold(self, **options):
        def save_report():
            y, p, *keys = self.map_files()
            report = ef.build_report(y, p, by=dict(zip(GROUP_COUNTS, keys, strict=True)), **options)
            report.save(self.report_path)
            return report.tables

        def convert_tables(tables):
            arrays = [tables["leaderboard"][name] for name in ("bias", "mae", "rmse", "smape")]
            arrays += [tables["worst"]["index"], tables["worst"]["error_share"]]
            for key in GROUP_COUNTS:
                table = tables[f"by_{key}"].sort_values(key)
                arrays += [table["bias"], table["mae"], table["error_share"]]
            return arrays

        return attach_converter(save_report, convert_tables)

    def prepare_chunked_numpy(self):
        """It gets the edges of the bins for free, and makes no intervals, sample or pictures."""

        def convert_tables(tables):
            scores, worst, sums = tables
            arrays = [*scores, *worst]
            for counts, errors, absolute_errors, squares in sums[: len(GROUP_COUNTS)]:
                arrays += [errors / counts, absolute_errors / counts, squares / squares.sum()]
            return arrays

        return attach_converter(
            lambda: compute_tables(*map(np.asarray, self.map_files())), convert_tables
        )


def compute_tables(y, p, *keys):
    """Return the scores, the worst pairs, and the sums by each key, by size and by row block."""
    group_counts = [*GROUP_COUNTS.values(), len(SIZE_EDGES) + 1]
    sums = [np.zeros((4, count)) for count in (*group_counts, ROW_BLOCK_COUNT)]
    ratio_total = 0.0
    worst_indices, worst_squares = np.zeros(0, np.intp), np.zeros(0)
    for start in range(0, y.size, CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        errors = y[rows] - p[rows]
        terms = [errors, abs(errors), errors * errors]
        ratio_total += (terms[1] / (abs(y[rows]) + abs(p[rows]))).sum()
        sums[-1][:, start * ROW_BLOCK_COUNT // y.size] += [errors.size, *map(np.sum, terms)]
        labels = [key[rows].astype(np.intp) for key in keys]
        labels.append(np.searchsorted(SIZE_EDGES, y[rows], "right"))
        for groups, count, totals in zip(labels, group_counts, sums, strict=False):
            totals += [np.bincount(groups, weights, count) for weights in (None, *terms)]
        threshold = worst_squares[-1] if worst_squares.size == WORST_COUNT else -1
        candidates = np.flatnonzero(terms[2] > threshold)
        worst_indices = np.append(worst_indices, start + candidates)
        worst_squares = np.append(worst_squares, terms[2][candidates])
        order = np.argsort(-worst_squares, kind="stable")[:WORST_COUNT]
        worst_indices, worst_squares = worst_indices[order], worst_squares[order]
    _, error, absolute_error, square = sums[-1].sum(axis=1) / y.size
    scores = [error, absolute_error, np.sqrt(square), 100 * ratio_total / y.size]
    return scores, (worst_indices, worst_squares / (square * y.size)), sums
