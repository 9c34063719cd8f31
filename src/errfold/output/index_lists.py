"""Undefined indices as CSV. There may be billions, so the formatting is vectorized."""

import functools
import itertools
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

HEADER = b"metric,position\n"

_LINES_PER_WRITE = 1 << 15  # these fit in the processor's cache
_POWERS_OF_TEN = 10 ** np.arange(1, 19, dtype=np.int64)


def write_indices(file: BinaryIO, blocks: Iterable[tuple[str, NDArray[np.int64]]]) -> None:
    """Write `blocks`, each of which is a metric's name and sorted indices."""
    file.write(HEADER)
    for metric, indices in blocks:
        boundaries = [0, *np.searchsorted(indices, _POWERS_OF_TEN).tolist(), indices.size]
        for digit_count, (first, end) in enumerate(itertools.pairwise(boundaries), 1):
            for start in range(first, end, _LINES_PER_WRITE):
                stop = min(start + _LINES_PER_WRITE, end)
                file.write(_format_lines(metric, indices[start:stop], digit_count))


def _format_lines(metric: str, indices: NDArray[np.int64], digit_count: int) -> bytearray:
    """Format `indices`, which all have `digit_count` digits, four at a time from the right."""
    template = f"{metric},{'0' * digit_count}\n".encode()
    text = bytearray(template) * indices.size
    for written_count in range(0, digit_count, 4):
        width = min(digit_count - written_count, 4)
        offset = len(template) - 1 - written_count - width
        field = np.ndarray(indices.size, f"V{width}", text, offset, strides=(len(template),))
        quotients = indices // 10_000
        field[:] = _build_digit_table(width).take(indices - quotients * 10_000)
        indices = quotients
    return text


@functools.cache
def _build_digit_table(width: int) -> NDArray[np.void]:
    """Return the zero-padded digits of every number below 10**width."""
    return np.array([b"%0*d" % (width, number) for number in range(10**width)]).view(f"V{width}")
