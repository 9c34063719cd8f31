"""Collecting errfold's warnings instead of emitting them."""

import contextlib
from collections.abc import Iterator

from errfold.errors import withheld_warnings


@contextlib.contextmanager
def capture_warnings() -> Iterator[list[Warning]]:
    captured: list[Warning] = []
    token = withheld_warnings.set(captured)
    try:
        yield captured
    finally:
        withheld_warnings.reset(token)
