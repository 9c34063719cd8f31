"""The disk cache of machine code: one file for each kernel, with a checksum.

A file's name determines its content, so processes need no lock. A file that cannot be read or
fails its checksum is a cache miss.
"""

import contextlib
import errno
import functools
import hashlib
import os
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent.parent

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def build_file_name(kernel_name: str, *identity: object) -> str:
    """Return a name that changes with the kernel sources, the Python ABI and `repr(identity)`."""
    description = repr((_hash_sources(), EXTENSION_SUFFIXES[0], *identity))
    return f"{kernel_name.lstrip('_')}_{hashlib.sha256(description.encode()).hexdigest()[:24]}"


def list_directories() -> list[Path]:
    """Return the directories that are searched. New files go to the first that is writable."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "errfold")]
    directories = [PACKAGE_DIRECTORY / "kernels" / "__pycache__"]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(user_cache):  # it is not, for a user without a home directory
        directories.append(Path(user_cache, "errfold"))
    return directories


def read_entry(name: str) -> bytes | None:
    for directory in list_directories():
        with contextlib.suppress(OSError):
            content = (directory / name).read_bytes()
            checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
            if checksum == _compute_checksum(name, payload):
                return payload
    return None


def create_directory() -> Path:
    """Return the first directory that is writable. Raise the last OSError if none is."""
    *preferred, last = list_directories()
    for directory in preferred:
        with contextlib.suppress(OSError):
            return _create_writable(directory)
    return _create_writable(last)


def write_entry(name: str, payload: bytes) -> None:
    from errfold.runtime.atomic_files import replace_atomically

    with replace_atomically(create_directory() / name) as file:
        file.write(_compute_checksum(name, payload) + payload)


def list_sources() -> list[Path]:
    """Return the kernels' source files. Terms are not included: each `Program` hashes those."""
    paths = []
    for package in sorted(PACKAGE_DIRECTORY.iterdir()):
        suffix = ".py" if package.name == "kernels" else "_kernels.py"
        names = sorted(os.listdir(package)) if package.is_dir() else []
        paths += [package / name for name in names if name.endswith(suffix)]
    return paths


def _create_writable(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))
    return directory


def _compute_checksum(name: str, payload: bytes) -> bytes:
    """The name is included, so that the file of another kernel, release or CPU is rejected."""
    return hashlib.sha256(name.encode() + payload).digest()


@functools.cache
def _hash_sources() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, list_sources()))).hexdigest()
