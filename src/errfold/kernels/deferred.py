"""Stand-ins for Numba's objects, so that Numba is imported only on a cache miss."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Intrinsic


class Deferred:
    """A proxy for the result of `create`, which is called when an attribute is first read."""

    def __init__(self, create: Callable[[], object]) -> None:
        self.resolve = functools.cache(create)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect`, `copy` and doctest probe for special names
            raise AttributeError(name)
        return getattr(self.resolve(), name)


class DeferredFunction(Deferred):
    """A dispatcher or an intrinsic, which a kernel calls as it would the object itself."""

    @functools.cached_property
    def _numba_type_(self) -> object:
        return numba_internals.get_function_type(self.resolve())

    def __call__(self, *arguments: object) -> Any:
        raise TypeError("only a kernel can call an inline function or an intrinsic")


def intrinsic(definition: Callable[..., object]) -> Intrinsic:
    """Like `numba.extending.intrinsic`. `definition` may use `types` and `cgutils`."""
    return DeferredFunction(lambda: extending.intrinsic(definition))


if TYPE_CHECKING:
    from numba import extending as extending
    from numba import types as types
    from numba.core import cgutils as cgutils

    from errfold.kernels import numba_internals as numba_internals
else:
    cgutils = Deferred(lambda: importlib.import_module("numba.core.cgutils"))
    extending = Deferred(lambda: importlib.import_module("numba.extending"))
    types = Deferred(lambda: importlib.import_module("numba.core.types"))
    numba_internals = Deferred(lambda: importlib.import_module("errfold.kernels.numba_internals"))
