"""Branchless sorting networks that sort one short list in each SIMD lane.

A tile is an array of vectors, one for each list item. A quad is four consecutive vectors.
"""

from __future__ import annotations

import functools
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from errfold.kernels.compiler import inline_function
from errfold.kernels.vectors import (
    LANES,
    VECTOR_BYTES,
    Vector,
    broadcast_scalar,
    load_vector,
    store_vector,
    vector_max,
    vector_min,
)

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Int64Array

    type Quad = tuple[Vector, Vector, Vector, Vector]


@inline_function
def _sort_pair(first: Vector, second: Vector) -> tuple[Vector, Vector]:
    return vector_min(first, second), vector_max(first, second)


@inline_function
def _load_quad(address: int) -> Quad:
    return (
        load_vector(address),
        load_vector(address + VECTOR_BYTES),
        load_vector(address + 2 * VECTOR_BYTES),
        load_vector(address + 3 * VECTOR_BYTES),
    )


@inline_function
def _store_quad(address: int, quad: Quad) -> None:
    for index in range(4):
        store_vector(address + index * VECTOR_BYTES, quad[index])


@inline_function
def _sort_quad(address: int) -> None:
    a, b, c, d = _load_quad(address)
    a, b = _sort_pair(a, b)
    c, d = _sort_pair(c, d)
    a, c = _sort_pair(a, c)
    b, d = _sort_pair(b, d)
    b, c = _sort_pair(b, c)
    _store_quad(address, (a, b, c, d))


@inline_function
def merge_quads(low_address: int, high_address: int) -> None:
    """Merge two sorted quads in place, with the smaller half at `low_address`."""
    a, b, c, d = _load_quad(low_address)
    e, f, g, h = _load_quad(high_address)
    a, e = _sort_pair(a, e)
    b, f = _sort_pair(b, f)
    c, g = _sort_pair(c, g)
    d, h = _sort_pair(d, h)
    c, e = _sort_pair(c, e)
    d, f = _sort_pair(d, f)
    b, c = _sort_pair(b, c)
    d, e = _sort_pair(d, e)
    f, g = _sort_pair(f, g)
    _store_quad(low_address, (a, b, c, d))
    _store_quad(high_address, (e, f, g, h))


@inline_function
def sort_quads(tile_address: int, vector_count: int) -> None:
    """Sort each quad of a tile, after padding the last quad with infinity."""
    for index in range(vector_count, (vector_count + 3) & -4):
        store_vector(tile_address + index * VECTOR_BYTES, broadcast_scalar(inf))
    for index in range(0, vector_count, 4):
        _sort_quad(tile_address + index * VECTOR_BYTES)


def get_tile_size(member_count: int) -> int:
    """Return the number of floats in a tile, including the padding of its last quad."""
    return _count_quads(member_count) * 4 * LANES


@functools.lru_cache(maxsize=8)
def build_sorting_network(member_count: int) -> Int64Array:
    """Return the byte offsets in a tile of the pairs of quads to merge: Batcher's merge exchange.

    A network that sorts numbers also sorts sorted blocks, which takes half as many stores.
    """
    quad_count = _count_quads(member_count)
    pairs = [np.zeros((0, 2), np.int64)]
    top_bit = (1 << (quad_count - 1).bit_length()) >> 1
    bit = top_bit
    while bit:
        bound = top_bit
        expected_bit = 0
        distance = bit
        while distance:
            candidates = np.arange(quad_count - distance)
            low = candidates[(candidates & bit) == expected_bit]
            pairs.append(np.column_stack([low, low + distance]))
            distance = bound - bit
            bound >>= 1
            expected_bit = bit
        bit >>= 1
    return np.concatenate(pairs) * 4 * VECTOR_BYTES


def _count_quads(member_count: int) -> int:
    return (member_count + 3) // 4
