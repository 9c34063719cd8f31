"""`Bins`, a key whose labels are ranges of numbers."""

import itertools
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.errors import InputError
from errfold.grouping.index import KeyedLabels
from errfold.grouping.key_table import Codes
from errfold.grouping.values import Labels, to_object_array
from errfold.metrics.events import round_threshold
from errfold.runtime.buffers import get_scratch_buffer
from errfold.sources import bin_kernels
from errfold.sources.numbers import convert_to_loadable

_MAX_SCANNED_BOUNDS = 8  # up to here, vectorised comparisons are faster than a table of buckets
_BUCKETS_PER_BOUND = 64
_MAX_BUCKETS = 1 << 15  # so that their table stays in cache


class Bins:
    """A key that groups the pairs by the range in which a number lies. Pass it as `by`.

    Its labels, such as "[0, 10)", are ordered categories, computed one chunk at a time.

    Args:
        values: The numbers, in any form that weights may have. In a table, a column's name, and
            with xarray, also that of a coordinate. Missing values form the null group.
        edges: Increasing numbers. Each bin includes its lower edge, and there is an open bin below
            the first edge and another from the last. A float32 that prints as an edge reaches it.

    >>> import errfold as ef
    >>> y = [-1, 0, 5, 200]
    >>> ef.evaluate(y, 1, "bias", by=ef.Bins(y, [0, 10, 100])).groups.tolist()
    ['< 0', '[0, 10)', '>= 100']
    """

    def __init__(self, values: object, edges: ArrayLike) -> None:
        self.values = values
        self.edges = _validate_edges(edges)

    def __repr__(self) -> str:
        return f"Bins({reprlib.repr(self.values)}, {reprlib.repr(self.edges.tolist())})"


class _Buckets(NamedTuple):
    """The last arguments of `count_bounds_by_bucket`."""

    offsets: Codes
    size: int
    origin: float
    scale: float
    is_logarithmic: bool


def _choose_buckets(bounds: NDArray[np.float64]) -> _Buckets:
    """Space the buckets linearly or logarithmically, whichever separates `bounds` better."""
    linear = _build_buckets(bounds, min(_BUCKETS_PER_BOUND * bounds.size, _MAX_BUCKETS), False)
    if linear.size == 1:
        return linear
    magnitudes = (bounds.view(np.int64) >> 32) & bin_kernels.MAGNITUDE_MASK
    logarithmic = _build_buckets(np.copysign(magnitudes, bounds), _MAX_BUCKETS, True)
    return logarithmic if logarithmic.size < linear.size else linear


@np.errstate(over="ignore", divide="ignore")
def _build_buckets(positions: NDArray[np.float64], count: int, is_logarithmic: bool) -> _Buckets:
    """Round exactly as the kernel does. Then a lower bucket always means a lower number."""
    origin = float(positions[1])
    scale = float(np.clip((count - 2) / (positions[-1] - origin), 1e-300, 1e300))
    buckets = np.clip((positions - origin) * scale + 1.0, 0, count - 1).astype(np.intp)
    sizes = np.bincount(buckets, minlength=count)
    offsets = (sizes.cumsum() - sizes).astype(np.int32)
    return _Buckets(offsets, int(sizes.max()), origin, scale, is_logarithmic)


def _build_bounds(edges: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return the lower bounds of the ranges that have one bin each, and the index of that bin.

    A float32 that prints as an edge reaches it, as it does an event's threshold. If it is below
    the edge, it gets a range of its own.
    """
    rounded = np.array([round_threshold(edge) for edge in edges.tolist()])
    lowered = np.flatnonzero(rounded < edges)
    points = rounded[lowered]
    bounds = np.unique(np.concatenate([[-np.inf], edges, points, np.nextafter(points, np.inf)]))
    bins = np.searchsorted(edges, bounds, side="right")
    bins[np.searchsorted(bounds, points)] = lowered + 1
    return bounds, bins


class Binner:
    """Converts numbers to the labels of their bins. Unlike `Bins`, it refers to no data."""

    def __init__(self, edges: NDArray[np.float64]) -> None:
        bounds, self._bins_by_bound = _build_bounds(edges)
        self._namespace = edges.tobytes()
        self._buckets = _choose_buckets(bounds) if bounds.size > _MAX_SCANNED_BOUNDS else None
        padding = -bounds.size % bin_kernels.UNROLL_FACTOR
        if self._buckets:
            padding = max(self._buckets.size, bin_kernels.MAX_SCANNED_BUCKET_SIZE)
        self._bounds = np.append(bounds, np.full(padding, np.nan))
        texts = [repr(edge).removesuffix(".0") for edge in edges.tolist()]
        names = [f"[{lower}, {upper})" for lower, upper in itertools.pairwise(texts)]
        self._categories = Labels(to_object_array([f"< {texts[0]}", *names, f">= {texts[-1]}"]))

    def label_values(self, name: str, values: NDArray[np.generic]) -> KeyedLabels:
        """Return the labels of a vector. They are valid until this thread's next call."""
        floats = convert_to_loadable(name, np.asarray(values))
        is_masked = np.ma.is_masked(values)
        if is_masked or floats.dtype != np.float64 or not floats.flags.c_contiguous:
            buffer = get_scratch_buffer("binned values", floats.shape, np.float64)
            np.copyto(buffer, floats)
            floats = buffer
        if is_masked:
            floats[np.ma.getmaskarray(values)] = np.nan
        keys = get_scratch_buffer(("bin keys", name), floats.shape, np.int32)
        floats = np.require(floats, requirements="A")
        if self._buckets:
            bits = floats.view(np.int64)
            bin_kernels.count_bounds_by_bucket(floats, keys, self._bounds, bits, *self._buckets)
        else:
            bin_kernels.count_bounds_by_scan(floats, keys, self._bounds)

        def take_labels(rows: Codes) -> Labels:
            return Labels(
                self._categories.values[self._bins_by_bound[keys[rows] - 1]], keys[rows] == 0
            )

        return KeyedLabels(
            keys[:, None], self._namespace, take_labels, order=lambda: self._categories
        )


def split_bins(argument: str, keys: object, has_grid: bool) -> tuple[object, dict[int, Binner]]:
    """Return `keys` with values in place of `Bins`, and their binners by column index."""
    if isinstance(keys, Bins):
        return keys.values, {0: Binner(keys.edges)}
    if isinstance(keys, Mapping):
        items = list(keys.values())
    elif isinstance(keys, list | tuple):
        items = list(keys)
    else:
        return keys, {}
    if Bins not in set(map(type, items)):
        return keys, {}
    binners = {}
    for index, item in enumerate(items):
        if isinstance(item, Bins):
            binners[index] = Binner(item.edges)
            items[index] = item.values
    if isinstance(keys, Mapping):
        return dict(zip(keys, items, strict=True)), binners
    if not has_grid:
        raise InputError(
            "{argument:argument} is a list that holds Bins: pass one alone, or a mapping from each "
            "key's name to its Bins or labels",
            argument=argument,
        )
    names = [item if isinstance(item, str) else getattr(item, "name", None) for item in items]
    if None in names or len(set(names)) < len(names):
        raise InputError(
            "each key in {argument:argument} needs a distinct name, got {names}: pass a mapping",
            argument=argument,
            names=names,
        )
    return dict(zip(shorten_key_names(names), items, strict=True)), binners


def shorten_key_names(names: Sequence[Hashable]) -> list[Hashable]:
    """Return the result's names for keys: "month" for "time.month", unless two would be equal."""
    suffixes = [name.rpartition(".")[2] if isinstance(name, str) else name for name in names]
    return suffixes if len(set(suffixes)) == len(suffixes) else list(names)


def _validate_edges(edges: ArrayLike) -> NDArray[np.float64]:
    """Return the finite edges. The outer bins are open, so an infinite edge adds nothing."""
    array = np.asarray(edges)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise InputError(
            "the edges of bins must be a list of numbers, such as [0, 10, 100], got {edges!r:.80}",
            edges=edges,
        )
    floats = array.astype(np.float64) + 0.0  # converts -0.0 to 0.0
    finite: NDArray[np.float64] = floats[np.isfinite(floats)]
    if not finite.size or not (floats[1:] > floats[:-1]).all():
        raise InputError(
            "the edges of bins must be strictly increasing and include a finite number, got "
            "{edges:.80}",
            edges=str(array.tolist()),
        )
    return finite
