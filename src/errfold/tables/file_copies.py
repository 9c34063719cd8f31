"""Detecting a file that is a copy of another file of the same table."""

import collections
import filecmp
import re
import zlib
from pathlib import Path

from errfold.errors import InputError
from errfold.runtime.libraries import import_optional
from errfold.tables.files import DataFile
from errfold.tables.parquet import is_parquet

_SIGNATURE_BYTES = 4096
_MAX_HEADER_BYTES = 1 << 20


def reject_copies(files: list[DataFile]) -> None:
    """Raise if a file has the bytes of another and contains its name, as `a (1).csv` does."""
    paths_by_size = collections.defaultdict(list)
    for file in files:
        if file.version is not None:  # reading a pipe would consume it
            size = Path(file.path).stat().st_size
            paths_by_size[size, *file.partition.items()].append(file.path)
    for paths in paths_by_size.values():
        if len(paths) == 1:
            continue
        originals: dict[int, str] = {}
        for path in sorted(paths, key=len):
            original = originals.setdefault(_compute_signature(path), path)
            if original == path or not _contains_name(path, original):
                continue
            if filecmp.cmp(path, original, shallow=False) and has_rows(path):
                raise InputError(
                    "{path} is a copy of {original}, so its rows would be counted twice: remove it",
                    path=path,
                    original=original,
                )


def has_rows(path: str) -> bool:
    """Return whether a file has data rows. Identical files without any count nothing twice."""
    if is_parquet(path):
        return bool(import_optional("pyarrow.parquet", "tables").read_metadata(path).num_rows)
    with import_optional("pyarrow", "tables").input_stream(path) as stream:  # it decompresses
        start = stream.read(_MAX_HEADER_BYTES)
        # The NUL bytes are those of UTF-16.
        return len(start.strip(b"\0\r\n").splitlines()) > 1 or bool(stream.read(1))


def _compute_signature(path: str) -> int:
    with open(path, "rb") as file:
        return zlib.crc32(file.read(_SIGNATURE_BYTES))


def _contains_name(path: str, original: str) -> bool:
    """Return whether the stem of `original` is a whole word or phrase in the name of `path`."""
    stem = Path(original).stem
    return bool(re.search(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])", Path(path).stem))
