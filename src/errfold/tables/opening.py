"""Opening a table: a frame, a query, a stream, or files."""

import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, cast

from errfold.errors import InputError
from errfold.runtime.libraries import get_library_name
from errfold.tables.file_copies import reject_copies
from errfold.tables.files import find_files
from errfold.tables.frame_tables import ArrowStream, DaskFrame, InMemoryFrame, PolarsQuery
from errfold.tables.parquet import ParquetFiles, is_parquet
from errfold.tables.table import ReadOptions, Table

if TYPE_CHECKING:
    from polars import LazyFrame


def open_table(
    source: object,
    required_columns: Sequence[Hashable],
    options: ReadOptions,
    optional_columns: Sequence[Hashable] = (),
) -> Table:
    """Open a table that has `required_columns`. Both lists help to locate a CSV file's header."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, Table):
        table = source
    elif isinstance(source, list | tuple):
        table = _open_files(source, required_columns, options, optional_columns)
    else:
        table = _open_frame(source)
    table.validate_columns(required_columns)
    return table


def _open_files(
    patterns: Sequence[str | os.PathLike[str]],
    required_columns: Sequence[Hashable],
    options: ReadOptions,
    optional_columns: Sequence[Hashable],
) -> Table:
    files = find_files(patterns)
    examples = {is_parquet(file.path): file.path for file in files}
    if len(examples) != 1:
        raise InputError(
            "cannot mix Parquet files with CSV files or workbooks, got {paths}",
            paths=list(examples.values()),
        )
    reject_copies(files)
    if True in examples:
        return ParquetFiles(files)
    from errfold.tables.csv.reader import CsvTable

    return CsvTable(files, required_columns, options, optional_columns)


def _open_frame(source: object) -> Table:
    library = get_library_name(source)
    source_type = type(source)
    if library == "polars" and hasattr(source_type, "collect_batches"):
        return PolarsQuery(cast("LazyFrame", source))
    if library == "dask" and hasattr(source_type, "columns") and getattr(source, "ndim", None) == 2:
        return DaskFrame(source)
    if library in ("pandas", "polars", "pyarrow") and hasattr(source_type, "columns"):
        return InMemoryFrame(source)
    is_stream = hasattr(source_type, "__arrow_c_stream__") and not hasattr(source_type, "dtype")
    if is_stream or (library == "pyarrow" and hasattr(source_type, "to_batches")):
        return ArrowStream(source)
    raise TypeError(
        "a table must be a pandas, Polars, Arrow or Dask frame, an Arrow stream, or the path of "
        f"Parquet, CSV or Excel files, not a {source_type.__name__}"
    )
