"""The scores of all groups, which workers write in parts as they finalize the groups they own."""

import math
import threading
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from errfold.metrics.plan import Plan
from errfold.metrics.scores import Scores, create_zero_counts, is_all_zero
from errfold.runtime.buffers import allocate_aligned
from errfold.runtime.regions import Region, Shape


class ScoreBuffer:
    """`shape` ends with the models. A count that is 0 everywhere takes no memory."""

    def __init__(self, plan: Plan, shape: Shape, rows_per_group: int | None = None) -> None:
        self._shape, self._rows_per_group = shape, rows_per_group
        self._values = {name: allocate_aligned(shape, np.float64, np.empty) for name in plan.names}
        self._count_names = ["count", "omitted", *plan.layout.undefined]
        self._counts: dict[str, NDArray[np.int64]] = {}
        self._undefined: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def write(self, index: Region | NDArray[np.int64], shape: Shape, scores: Scores) -> None:
        """Store the scores of the groups at `index`, which selects an array of this `shape`."""
        for name, values in self._values.items():
            values[index] = scores.values[name].reshape(shape)
        for name in self._count_names:
            if (name == "count" and self._rows_per_group) or is_all_zero(scores.counts[name]):
                continue
            with self._lock:
                if name not in self._counts:
                    self._counts[name] = allocate_aligned(self._shape, np.int64)
            self._counts[name][index] = scores.counts[name].reshape(shape)
        with self._lock:
            self._undefined.update(scores.undefined)

    def build_scores(self) -> Scores:
        size, counts = math.prod(self._shape), {}
        for name in self._count_names:
            stored = self._counts.get(name)
            counts[name] = create_zero_counts(size) if stored is None else stored.ravel()
        if self._rows_per_group:
            counts["count"] = np.broadcast_to(np.int64(self._rows_per_group), size)
            if "omitted" in self._counts:
                counts["count"] = counts["count"] - counts["omitted"]
        values = {name: array.ravel() for name, array in self._values.items()}
        return Scores(values, counts, self._undefined)
