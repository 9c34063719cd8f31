"""The protocol of anything that a pass collects from individual pairs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.ranking import BlockSummaries
from errfold.kernels.spec import Spec


@dataclasses.dataclass(slots=True)
class AggregatedChunk:
    """One model's pairs in a chunk, just after its kernel has run. Its buffers are then reused."""

    model: int
    # The absolute errors, if a collector has `needs_errors`. That of an omitted pair is negative.
    errors: NDArray[np.float64] | None
    summaries: BlockSummaries | None  # if the plan has `worst`
    build_operands: Callable[[], tuple[Spec, Sequence[object]]]  # as vectors, for another kernel
    # Maps indices within the chunk to flat C-order indices of the whole input.
    map_indices: Callable[[NDArray[np.int64]], NDArray[np.int64]]
    min_index: int  # no pair of the chunk has a smaller index in the input
    is_in_input_order: bool  # whether `map_indices` is increasing


class Collector(Protocol):
    """Chunks arrive in any order, and a collector must be picklable for Dask."""

    needs_errors: bool  # storing every error slows a kernel down

    def collect(self, chunk: AggregatedChunk) -> Self | None:
        """Return a new collector of one chunk, or None to ignore the chunk.

        It runs on any thread, while another may merge into `self`, and must not change `self`.
        """

    def merge(self, other: Self, index_offset: int = 0) -> None:
        """Add what `other` has collected, whose indices are to be shifted by `index_offset`.

        A collector that an accumulator holds must replace its attributes and not mutate them,
        since a shallow copy is what rolls a merge back.
        """
