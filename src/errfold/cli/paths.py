"""Expanding path patterns, and detecting paths that refer to the same file."""

import contextlib
import os
from collections.abc import Hashable, Iterable

from errfold.errors import InputError
from errfold.formats.detection import get_opener
from errfold.tables.files import find_files, match_paths


def validate_distinct_paths(paths: Iterable[str]) -> None:
    first_paths: dict[Hashable, str] = {}
    for path in paths:
        file_id = get_file_id(path)
        if file_id in first_paths:
            first_path = first_paths[file_id]
            alias = "" if first_path == path else f", the first time as {first_path}"
            raise InputError("{path} is given twice{alias}", path=path, alias=alias)
        first_paths[file_id] = path


def expand_files(pattern: str) -> list[str]:
    """Return the table files that a directory or a glob expands to, or else `[pattern]`."""
    with contextlib.suppress(OSError, ValueError, ImportError):  # it may be a column's name
        if not os.path.isfile(pattern) and not get_opener(pattern):
            return [file.path for file in find_files([pattern])]
    return [pattern]


def expand_directories(pattern: str) -> list[str]:
    """Return the directories that `pattern` matches, which are read recursively."""
    return [*filter(os.path.isdir, match_paths(os.path.expanduser(pattern)))]


def get_file_id(path: str) -> Hashable:
    """Return the device and inode, or the resolved path if the file does not exist."""
    if not os.path.exists(path):
        return os.path.realpath(path)
    status = os.stat(path)
    return status.st_dev, status.st_ino
