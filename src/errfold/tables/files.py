"""Listing the files of a table, and detecting when one changes."""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from errfold.errors import InputError
from errfold.formats.binary import get_file_version
from errfold.messages import Hint
from errfold.runtime.libraries import import_optional
from errfold.sources.arrow_buffers import build_arrow_array, build_arrow_strings

if TYPE_CHECKING:
    import pyarrow as pa

PARQUET_EXTENSIONS = (".parquet", ".parq", ".pq")
PARQUET_MAGIC = b"PAR1"

_TABLE_EXTENSION = r"\.(csv|tsv|parquet|parq|pq|xlsx|xlsm|xlsb|xls|ods)"
_TABLE_NAME = re.compile(rf"{_TABLE_EXTENSION}(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
_HIDDEN_PREFIXES = (".", "_", "~$")  # the last marks Excel's lock files
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# These formats keep the files of deleted rows beside the live ones. Each is recognised by a glob
# in the table's root directory.
_TRANSACTION_LOGS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json*",
}


class DataFile(NamedTuple):
    path: str
    version: tuple[int, int, int] | None  # None for a pipe
    partition: dict[str, str | None]  # from directories named as in store=7

    @contextlib.contextmanager
    def detect_changes(self) -> Iterator[None]:
        """Raise if the file changes, instead of any error that the change may have caused."""
        try:
            yield
        except (ValueError, OSError):
            self.check_version()
            raise
        self.check_version()

    def check_version(self) -> None:
        if self.version and not (
            os.path.exists(self.path) and self.version == get_file_version(self.path)
        ):
            raise InputError(
                "{path} was truncated or changed while it was being read", path=self.path
            )

    def build_partition_columns(
        self, names: Iterable[Hashable], row_count: int
    ) -> dict[Hashable, "pa.Array"]:
        """Return a constant column for each of the partition keys in `names`."""
        arrow = import_optional("pyarrow", "tables")
        return {
            name: arrow.DictionaryArray.from_arrays(
                build_arrow_array(np.zeros(row_count, np.int8)),
                build_arrow_strings([self.partition[str(name)]]),
            )
            for name in names
        }


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[DataFile]:
    """Return each data file once: in the order given, and in natural order within a pattern."""
    files: dict[object, DataFile] = {}
    for pattern in patterns:
        for path in _list_data_files(os.path.expanduser(os.fspath(pattern))):
            version = get_file_version(path) if os.path.isfile(path) else None
            file = DataFile(path, version, _parse_partition(path))
            files.setdefault((os.path.realpath(path), *file.partition.items()), file)
    if not files:
        raise InputError("the list of files is empty")
    _reject_transactional_tables(file.path for file in files.values())
    return list(files.values())


def match_paths(pattern: str) -> list[str]:
    """Return the files, and the directories to read whole, that a path or a glob names."""
    if os.path.lexists(pattern):
        return [pattern]
    matches = [path for path in glob.glob(pattern, recursive=True) if _is_visible(path, pattern)]
    if not any(_TABLE_NAME.search(path) and os.path.isfile(path) for path in matches):
        return matches
    # Beside table files, a directory counts only if it is named like one, as Spark's output is.
    return [path for path in matches if _TABLE_NAME.search(path) or not os.path.isdir(path)]


def _list_data_files(pattern: str) -> list[str]:
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        return [pattern]  # a file that is named explicitly is data, whatever its extension
    _validate_glob_directories(pattern)
    matches = match_paths(pattern)
    paths: set[str] = set()
    for match in matches:
        paths.update(_walk_directory(match) if os.path.isdir(match) else [match])
    for path in paths:
        _validate_link_target(path)
    data_paths = _drop_empty_files(_select_data_files(sorted(paths, key=_get_natural_key)))
    if not data_paths:
        cause = "no data files in the directory" if matches else "no such file"
        raise FileNotFoundError(errno.ENOENT, cause, pattern)
    return data_paths


def _is_visible(path: str, pattern: str) -> bool:
    """Return whether `pattern` explicitly asks for each hidden component of `path`."""
    requested = [part for part in Path(pattern).parts if part.startswith(_HIDDEN_PREFIXES)]
    for part in Path(path).parts:
        if part.startswith(_HIDDEN_PREFIXES) and not any(
            part == component or Path(part).match(component) for component in requested
        ):
            return False
    return True


def _walk_directory(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files that are not hidden. Follow symbolic links that form no cycle."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for name in os.listdir(directory):
        if name.startswith(_HIDDEN_PREFIXES):
            continue
        path = os.path.join(directory, name)
        if os.path.isdir(path):
            yield from _walk_directory(path, (*ancestors, real_path))
        else:
            yield path


def _validate_glob_directories(pattern: str) -> None:
    """Raise for a dangling or unreadable directory in `pattern`, which `glob` would skip."""
    if os.path.lexists(pattern):
        return
    for parent in map(str, Path(pattern).parents):
        if glob.escape(parent) == parent:
            break
        for path in glob.glob(parent, recursive=True):
            if not _is_visible(path, pattern):
                continue
            if os.path.isdir(path):
                os.scandir(path).close()
            elif "=" in Path(path).name or not Path(path).suffix:
                _validate_link_target(path)


def _validate_link_target(path: str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "the target of a symbolic link is missing", path)


def _select_data_files(paths: list[str]) -> list[str]:
    """Keep the files with a table's extension, or if there are none, all but the backups."""
    all_paths = set(paths)
    table_paths = []
    other_paths = []
    for path in paths:
        original = _find_original(path, all_paths)
        if not _TABLE_NAME.search(path):
            if original is None and not path.endswith("~"):
                other_paths.append(path)
        elif original is not None and _TABLE_NAME.search(original):
            raise InputError(
                "{path} may be a copy of {original}: list the files to score",
                path=path,
                original=original,
            )
        else:
            table_paths.append(path)
    if not table_paths:
        return other_paths
    _reject_converted_copies(table_paths)
    signature = _read_signature(table_paths[0]) if other_paths else None
    for path in other_paths:
        has_inner_extension = re.search(rf"{_TABLE_EXTENSION}\.", Path(path).name, re.IGNORECASE)
        if has_inner_extension or (signature and _read_signature(path) == signature):
            raise InputError(
                "{path} resembles {table_path} but lacks a table's extension, so it may be either "
                "data or a copy: rename it, or list the files to score",
                path=path,
                table_path=table_paths[0],
            )
    return table_paths


def _reject_converted_copies(paths: list[str]) -> None:
    """Raise if two paths differ only in their extension, as a workbook and its CSV export do."""
    paths_by_stem: dict[str, str] = {}
    for path in paths:
        original = paths_by_stem.setdefault(_TABLE_NAME.sub("", path), path)
        if original != path:
            raise InputError(
                "{path} may be a copy of {original}: list the files to score",
                path=path,
                original=original,
            )


def _find_original(path: str, all_paths: set[str]) -> str | None:
    """Return the listed file whose whole name `path` extends, as a.csv.bak does a.csv."""
    for extension in re.finditer(r"\.[A-Za-z]\w*(?=\.[^/\\]*$)", path):
        if path[: extension.end()] in all_paths:
            return path[: extension.end()]
    return None


def _read_signature(path: str) -> bytes:
    """Return what the files of one table start with: Parquet's magic number, or a header line."""
    if not os.path.isfile(path):  # reading a pipe would consume it
        return b""
    with open(path, "rb") as file:
        line = file.readline(4096).strip()
    return PARQUET_MAGIC if line.startswith(PARQUET_MAGIC) else line


def _drop_empty_files(paths: list[str]) -> list[str]:
    """Some writers leave 0 bytes for a text file without rows. Other formats are never empty."""
    empty = {path for path in paths if os.path.isfile(path) and not os.path.getsize(path)}
    kept = [path for path in paths if path not in empty]
    for path in sorted(empty):
        if _TABLE_NAME.search(path):
            is_text = path.lower().endswith((".csv", ".tsv"))
        else:
            is_text = not kept or _read_signature(kept[0]) != PARQUET_MAGIC
        if not is_text:
            raise InputError(
                "{path} is empty (0 bytes), so it was not completely written", path=path
            )
    return kept


def _reject_transactional_tables(paths: Iterable[str]) -> None:
    """Raise if a Parquet file lies at any depth in a Delta Lake, Hudi or Iceberg table."""
    directories = set[Path]()
    for path in paths:
        if path.lower().endswith(PARQUET_EXTENSIONS):
            directories.update(Path(os.path.realpath(path)).parents)
    for directory in sorted(directories):
        for table_format, log_pattern in _TRANSACTION_LOGS.items():
            if glob.glob(log_pattern, root_dir=directory):
                raise InputError(
                    "the {table_format} table {directory} may keep deleted rows in its files: "
                    "{hint}",
                    table_format=table_format,
                    directory=directory,
                    hint=Hint(
                        python="open it with its own library, and pass the dataset or the frame",
                        command="export its live rows to Parquet",
                    ),
                )


def _parse_partition(path: str) -> dict[str, str | None]:
    """Parse directory names such as store=7. Where a key repeats, the innermost counts."""
    partition: dict[str, str | None] = {}
    for part in Path(os.path.abspath(path)).parent.parts:
        key, separator, value = part.partition("=")
        if separator:
            from urllib.parse import unquote

            partition[unquote(key)] = None if value == _HIVE_NULL else unquote(value)
    return partition


def _get_natural_key(path: str) -> list[object]:
    """Sort part.2 before part.10."""
    segments = re.split(r"([0-9]+)", path)
    return [(int(text), text) if index % 2 else text for index, text in enumerate(segments)]
