"""The default metrics on a Parquet or CSV file."""

import functools
import os

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from data import DEFAULT_METRICS, generate_pairs, scale_size
from peers.queries import build_polars_query, build_sql_query, prepare_duckdb_query

import errfold as ef
from workloads.base import Workload


class TableFile(Workload):
    """`file_format` is "csv", or a Parquet codec: "snappy" or "zstd". `id` has 1,000 values."""

    def __init__(self, row_count, file_format, by=()):
        y, p = generate_pairs(scale_size(row_count))
        ids = np.random.default_rng(1).integers(0, 1000, y.size)
        frame = pl.DataFrame({"id": ids, "y": y, "p": p})
        self.by = list(by)
        self.path = self.directory / ("table.csv" if file_format == "csv" else "table.parquet")
        if file_format == "csv":
            frame.write_csv(self.path, float_precision=4)
        elif file_format == "snappy":
            pq.write_table(frame.to_arrow(), self.path)
        else:
            frame.write_parquet(self.path)
        os.sync()

    def prepare_errfold(self, **options):
        return functools.partial(
            ef.evaluate_table, self.path, "y", "p", by=self.by or None, **options
        )

    def prepare_polars(self):
        scan = pl.scan_csv if self.path.suffix == ".csv" else pl.scan_parquet
        return lambda: build_polars_query(scan(self.path), DEFAULT_METRICS, by=self.by).collect()

    def prepare_duckdb(self):
        return prepare_duckdb_query(build_sql_query(f"'{self.path}'", DEFAULT_METRICS, by=self.by))
