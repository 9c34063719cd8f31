"""Identifying a run by the content of the files that give its rows."""

import argparse
import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from errfold.engine.checkpoint import Run
from errfold.tables.file_copies import has_rows
from errfold.tables.files import find_files

_BLOCK_BYTES = 4096
_SAMPLED_BLOCKS = 256
_MAX_UNSAMPLED_BYTES = 8 << 20  # a file up to this size is hashed in full


def identify_table_run(options: argparse.Namespace) -> Run:
    """Identify each file by its content, the truth's column, and the partition keys in use."""
    columns = {*(options.by or ()), *(options.series or ()), *(options.on or ())}
    columns |= {options.time, options.cutoff or "cutoff", options.model, options.quantile}
    columns.add(options.member)
    truth = re.sub(r"[\s_-]+", "_", options.true.casefold())  # as CSV headers are matched
    identities = set()
    for file in find_files(options.files):
        if file.version is None:  # a pipe cannot be read again
            identities.add(secrets.token_hex(16))
        elif has_rows(file.path):
            labels = sorted(item for item in file.partition.items() if item[0] in columns)
            identities.add(_hash_values(_hash_file(file.path), truth, labels))
    return frozenset(identities)


def identify_array_run(options: argparse.Namespace) -> Run:
    """Identify the truth, or each forecast if the truth is looked up, by its file and its name."""
    identities = set()
    for path, name in options.scored_arrays:
        content = [*_hash_store(path, name)] if os.path.isdir(path) else _hash_file(path)
        identities.add(_hash_values(content, name))
    return frozenset(identities)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _hash_file(path: str | Path) -> str:
    """Hash the size and evenly spaced blocks, or every byte if a sample might miss a difference."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        if size <= _MAX_UNSAMPLED_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        blocks = []
        for index in range(_SAMPLED_BLOCKS):
            file.seek((size - _BLOCK_BYTES) * index // (_SAMPLED_BLOCKS - 1))
            blocks.append(file.read(_BLOCK_BYTES))
        # Files that are largely zeros, fill values or repeated rows can agree in every sample.
        repetitive_count = sum(len(zlib.compress(block, 1)) < len(block) // 2 for block in blocks)
        checksum = _compute_checksum(file) if repetitive_count > _SAMPLED_BLOCKS // 8 else None
    return _hash_values(size, hashlib.sha256(b"".join(blocks)).hexdigest(), checksum)


def _compute_checksum(file: BinaryIO) -> int:
    file.seek(0)
    checksum = 0
    while block := file.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _hash_store(root: str, array_name: str) -> Iterator[tuple[str, int | str]]:
    """Yield each file of a Zarr store, with its hash or its size.

    Only the chunks of `array_name` and small files, such as coordinates and metadata, are read.
    """
    array_directory = Path(root, array_name)
    if not array_directory.is_dir():  # the store is one array
        array_directory = Path(root)
    for directory, subdirectories, names in Path(root).walk(follow_symlinks=True):
        subdirectories.sort()
        is_in_array = directory.is_relative_to(array_directory)
        for path in sorted(directory / name for name in names):
            size = path.stat().st_size
            is_read = is_in_array or size <= _BLOCK_BYTES
            yield path.relative_to(root).as_posix(), _hash_file(path) if is_read else size
