"""Writing a file atomically, so that a failure leaves the old one intact."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file, which atomically replaces `path` if the block succeeds."""
    if is_special_file(path):  # a pipe or a device must stay one
        descriptor = _find_standard_stream(path)
        # Opening the path again would truncate a redirected stream, and write at another offset.
        destination = path if descriptor is None else os.dup(descriptor)
        with attribute_errors_to(path), open(destination, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name[:64]}.{os.urandom(6).hex()}.tmp")
    try:
        with attribute_errors_to(path, str(temporary)):
            with open(temporary, "xb") as file:
                yield file
                sync_file(file)
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def attribute_errors_to(path: str | os.PathLike[str], alias: str | None = None) -> Iterator[None]:
    """Give `path` as the file name of an `OSError` that names no file, or that names `alias`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, alias):
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def is_special_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a pipe, a device, or the file behind stdout or stderr."""
    if not os.path.exists(path):
        return False
    return not os.path.isfile(path) or _find_standard_stream(path) is not None


def _find_standard_stream(path: str | os.PathLike[str]) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # it may be closed
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def validate_replaceable(path: str) -> None:
    """Raise before any long computation if the directory of `path` is missing or read-only."""
    if os.path.isdir(Path(path)):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path or ".")
    if not is_special_file(path):
        try:
            tempfile.TemporaryFile(dir=Path(path).resolve().parent).close()
        except OSError as error:
            raise type(error)(error.errno, error.strerror, path) from None


def sync_file(file: BinaryIO) -> None:
    """Flush `file` to the disk, which is when a full disk is reported."""
    file.flush()
    if os.path.isfile(file.name):
        os.fsync(file.fileno())
