"""Opening a file of arrays in the format that its name indicates."""

import contextlib
import dataclasses
import errno
import functools
import os
from collections.abc import Callable
from pathlib import Path

from errfold.errors import InputError
from errfold.formats.array_file import ArrayFile, FileArray
from errfold.formats.npz import NpzFile
from errfold.formats.single_arrays import NpyFile
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.regions import Region

Opener = Callable[[str, contextlib.ExitStack], ArrayFile]


def _defer_opener(name: str) -> Opener:
    """Return a function of `containers`, which a .npy file or a table need not import."""

    def open_container(path: str, stack: contextlib.ExitStack) -> ArrayFile:
        from errfold.formats import containers

        opener: Opener = getattr(containers, name)
        return opener(path, stack)

    return open_container


_OPENERS: dict[str, Opener] = {
    ".npy": lambda path, _: NpyFile(path),
    ".npz": NpzFile,
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5"], _defer_opener("open_hdf5")),
    **dict.fromkeys([".nc", ".nc4", ".cdf", ".netcdf"], _defer_opener("open_netcdf")),
    ".zarr": _defer_opener("open_zarr"),
}
_ZARR_FILES = ("zarr.json", ".zgroup", ".zarray")


def get_opener(path: str) -> Opener | None:
    """Return the function that opens a file, or None if it is not known to hold arrays."""
    return _OPENERS.get(".zarr" if is_zarr(path) else Path(path).suffix.lower())


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in _ZARR_FILES)


def open_file_array(
    path: str, role: str, name: str | None = None, trust_fill: bool = False
) -> FileArray:
    """Open one array of a file, which stays open for as long as the array is referenced."""
    if not os.path.exists(path):
        cause = f"{role} is text, so it must be the path of an array file, but there is no file"
        raise FileNotFoundError(errno.ENOENT, cause, os.path.abspath(path))
    opener = get_opener(path) or _OPENERS[".npy"]
    with contextlib.ExitStack() as stack:
        try:
            file = opener(path, stack)
            file.trust_fill = trust_fill
            array = file.open(file.resolve_name(name, "errfold.open_array(path, name)"), role)
        except InputError as error:
            raise type(error)(
                "{role:argument}: {error}", role=role, error=error
            ) from error.__cause__
        stack.pop_all()
    if isinstance(file, NpzFile) and isinstance(array.values, LazyArray):
        read = functools.partial(_read_member, file, array.values)
        return FileArray(dataclasses.replace(array.values, read=read))
    return array


def _read_member(file: NpzFile, values: LazyArray, region: Region) -> object:
    """The reference to `file` keeps its temporary files from being deleted."""
    return values[region]
