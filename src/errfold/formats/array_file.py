"""The interface of an open file of arrays."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from errfold.errors import InputError, create_unknown_name_error, format_choices
from errfold.runtime.lazy_array import LazyArray

if TYPE_CHECKING:
    from xarray import DataArray


@dataclass(frozen=True)
class FileArray:
    """An array whose values have not been read yet."""

    values: LazyArray | DataArray  # xarray decodes dates and text
    metadata: DataArray | None = None  # the dimension names and coordinates of a `LazyArray`


class ArrayFile(abc.ABC):
    """An open file. It closes with the exit stack that it was given, or when it is unreferenced."""

    path: str
    names: list[str]  # of its arrays, without those that are coordinates of the others
    coordinates: list[str] = []
    may_name_dimensions = False
    trust_fill = False

    @abc.abstractmethod
    def open(self, name: str, role: str) -> FileArray:
        """Open an array. `role` keys its read buffer, so no two arrays in use may share one."""

    def units(self, name: str) -> object:
        return None

    def has(self, name: str) -> bool:
        return name.lstrip("/") in (*self.names, *self.coordinates)

    def resolve_name(self, name: str | None, option: str) -> str:
        """Validate an array's name. If it is None, the file must have exactly one array."""
        if name is None:
            if len(self.names) != 1:
                raise InputError(
                    "{path} holds {count:,} arrays: name one with {option}{choices}",
                    path=self.path,
                    count=len(self.names),
                    option=option,
                    choices=format_choices(self.names),
                )
            return self.names[0]
        if not self.has(name):
            error = create_unknown_name_error("array", name, self.names)
            raise InputError("{path}: {error}", path=self.path, error=error)
        return name.lstrip("/")


class StorageError(InputError):
    """A file is corrupt, truncated or incompletely written."""


@contextlib.contextmanager
def translate_read_errors(description: str) -> Iterator[None]:
    """Name the array that another library failed to read. Corrupt bytes can raise any exception."""
    try:
        yield
    except (ImportError, MemoryError, StorageError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(
            "{description} cannot be read: {cause}", description=description, cause=cause
        ) from error
