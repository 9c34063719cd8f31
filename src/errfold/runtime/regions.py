"""Regions, which are tuples of slices, and their division into regular grids."""

import math
from collections.abc import Iterator, Sequence

Region = tuple[slice, ...]
Shape = tuple[int, ...]


def get_full_region(shape: Shape) -> Region:
    return tuple([slice(0, length) for length in shape])


def get_region_shape(region: Region) -> Shape:
    return tuple([bounds.stop - bounds.start for bounds in region])


class RegionGrid:
    """The subregions of a regular grid, with the last axis of `order` changing fastest."""

    def __init__(self, region: Region, steps: Sequence[int], order: Sequence[int]) -> None:
        self._region = region
        self._steps = steps
        self._order = order
        self._counts = [
            -(-size // step) for size, step in zip(get_region_shape(region), steps, strict=True)
        ]

    @classmethod
    def from_size(
        cls, region: Region, size: int, order: Sequence[int], min_shape: Shape
    ) -> "RegionGrid":
        """Return multiples of `min_shape`, of at most `size` items unless it has more."""
        lengths = get_region_shape(region)
        steps = [min(pair) for pair in zip(min_shape, lengths, strict=True)]
        for axis in reversed(order):
            steps[axis] = get_even_step(lengths[axis], steps[axis], size // math.prod(steps))
            if steps[axis] < lengths[axis]:
                break
        return cls(region, steps, order)

    def __len__(self) -> int:
        return math.prod(self._counts)

    def __iter__(self) -> Iterator[Region]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Region:
        region = list(self._region)
        for axis in reversed(self._order):
            index, axis_index = divmod(index, self._counts[axis])
            start = region[axis].start + axis_index * self._steps[axis]
            region[axis] = slice(start, min(start + self._steps[axis], region[axis].stop))
        return tuple(region)


def get_even_step(length: int, min_step: int, max_multiple: int) -> int:
    """Return a multiple of `min_step` that splits `length` into nearly equal parts."""
    step_count = -(-length // min_step)
    part_count = -(-step_count // max(max_multiple, 1))
    return min(-(-step_count // part_count) * min_step, length)


def split_offsets(start: int, stop: int, part_count: int) -> list[int]:
    """Return the `part_count + 1` offsets that cut a range into parts of similar length."""
    return [start + (stop - start) * part // part_count for part in range(part_count + 1)]
