"""Optional libraries: recognising their objects, and importing them on first use."""

import contextlib
import functools
import gc
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

_KNOWN_LIBRARIES = {
    "numpy",
    "pandas",
    "polars",
    "pyarrow",
    "xarray",
    "torch",
    "cupy",
    "jax",
    "dask",
    "zarr",
    "h5py",
    "netCDF4",
    "cftime",
}


def get_library_name(value: object) -> str:
    """Return the library that a value's class comes from, without importing any."""
    return _get_class_library(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _get_class_library(value_class: type) -> str:
    for base in value_class.__mro__:
        library = (base.__module__ or "").partition(".")[0]
        if library == "jaxlib":
            return "jax"
        if library in _KNOWN_LIBRARIES:
            return library
    return ""


@functools.cache
def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def import_optional(module: str, extra: str | None) -> Any:
    """Import an optional dependency, or raise with the command that installs it or its `extra`."""
    try:
        with pause_garbage_collection(promotes_objects=module not in sys.modules):
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        target = f'"errfold[{extra}]"' if extra else module
        message = f"this needs {module}, which is missing: pip install {target}"
        raise ModuleNotFoundError(message, name=module) from error


@contextlib.contextmanager
def pause_garbage_collection(promotes_objects: bool = False) -> Iterator[None]:
    """Disable collection, which slows imports and compilation with their many long-lived objects.

    With `promotes_objects`, they move to the oldest generation, so young collections skip them.
    """
    was_enabled = gc.isenabled()
    if was_enabled:  # otherwise another thread may be about to enable it
        gc.disable()
    try:
        yield
    finally:
        if promotes_objects and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
