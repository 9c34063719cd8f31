"""One pass over the pairs, which gives each key's sums, the worst pairs and a sample."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.accumulator import Accumulator
from errfold.api import evaluate
from errfold.errors import InputError
from errfold.metrics.plan import Plan, build_plan
from errfold.report.captured_warnings import capture_warnings
from errfold.report.pairs import Floats, KeyReader, Pairs, concatenate_pairs, read_pairs
from errfold.report.sums import SumAccumulator
from errfold.runtime.regions import Region
from errfold.runtime.threads import parallel_map
from errfold.sources.batch import Batch
from errfold.sources.distributions import Quantiles
from errfold.sources.summaries import validate_forecasts

MIN_WORST_COUNT = 200  # for each model; it limits the number of outliers
_MAX_HELD_CHUNKS = 16
_MAX_SAMPLE_SIZE = 200_000


class Sampler:
    """A uniform random sample of a stream. The seed is fixed, so a report is reproducible."""

    def __init__(self) -> None:
        self.rate = 1.0
        self._rng = np.random.default_rng(0)
        self._parts: list[Pairs] = []
        self._size = 0

    def reserve(self, pair_count: int) -> None:
        """Lower the rate until the sample has the capacity for `pair_count` more pairs."""
        while self._size + self.rate * pair_count > _MAX_SAMPLE_SIZE:
            self.rate /= 2
            self._parts = [self._draw(self.get_pairs(), 0.5)] if self._parts else []
            self._size = sum(map(len, self._parts))

    def add(self, pairs: Pairs) -> None:
        self.reserve(len(pairs))
        self._parts.append(self._draw(pairs, self.rate))
        self._size += len(self._parts[-1])

    def get_pairs(self) -> Pairs:
        return concatenate_pairs(self._parts)

    def _draw(self, pairs: Pairs, rate: float) -> Pairs:
        count = self._rng.binomial(len(pairs), rate)
        rows = self._rng.choice(len(pairs), count, replace=False, shuffle=False)
        return pairs.take(np.sort(rows))


class Scan:
    """Accumulates every pair but the worst, which are held until it is known which are outliers.

    Subtracting outliers afterwards would not work: beside a fill value such as 1e36, the sum of the
    other errors is lost to rounding.
    """

    def __init__(self, keys: Sequence[KeyReader], plan: Plan, threads: int) -> None:
        self._worst_count = max(plan.worst or 0, MIN_WORST_COUNT)
        self.keys = keys
        self.threads = threads
        # One for each key. Without keys, one has all the pairs in a single group.
        self.accumulators = [SumAccumulator() for _ in range(len(keys) or 1)]
        self.sampler = Sampler()
        self.calibrations: dict[int, Accumulator] = {}  # of each model that has quantiles
        self.pair_count = 0
        self.is_in_order = True  # the indices of the pairs have been consecutive
        self._propagates = plan.nan_policy == "propagate"
        self._held: list[Pairs] = []

    @property
    def has_pairs(self) -> bool:
        """False if the models have no point predictions, or if the input could not be scanned."""
        return bool(self._held)

    def add_region(self, batch: Batch, region: Region, first_index: int = 0) -> None:
        self._add_quantiles(batch, region)
        if not _has_point_predictions(batch):
            return
        pairs = self.read(batch, region, self.keys, first_index)
        self.is_in_order &= batch.in_c_order and bool(pairs.row_indices[0] == self.pair_count)
        if not self.pair_count:
            self.sampler.reserve(batch.size)
        self.pair_count += len(pairs)
        self.sampler.add(pairs)
        self._add_pairs(pairs)
        if len(self._held) >= _MAX_HELD_CHUNKS:
            self.collect_worst()

    def read(
        self, batch: Batch, region: Region, keys: Sequence[KeyReader], first_index: int = 0
    ) -> Pairs:
        pairs = read_pairs(batch, region, keys, first_index, self.threads)
        if self._propagates:  # only that policy lets infinity through
            pairs = pairs.omit(np.isinf(pairs.truth))
            pairs.predictions = [np.where(np.isinf(x), np.nan, x) for x in pairs.predictions]
        return pairs

    def collect_worst(self) -> Pairs:
        """Accumulate the held pairs, except for the worst of each model, and return those."""
        held = concatenate_pairs(self._held)
        self._held = []
        self._add_pairs(held)
        return self._held[0]

    def accumulate(self, pairs: Pairs) -> None:
        def update_accumulator(index: int, _: object) -> None:
            self.accumulators[index].add(pairs, pairs.groups[index] if self.keys else None)

        parallel_map(update_accumulator, len(self.accumulators), self.threads)

    def _add_pairs(self, pairs: Pairs) -> None:
        rows = self._find_worst_rows(pairs)
        self._held.append(pairs.take(rows))
        self.accumulate(pairs.omit(rows))

    def _find_worst_rows(self, pairs: Pairs) -> NDArray[np.int64]:
        if not len(pairs):
            return np.zeros(0, np.int64)
        with capture_warnings():  # every pair of a chunk may be omitted
            result = evaluate(
                pairs.truth,
                dict(enumerate(pairs.predictions)),
                "mse",
                sample_weight=pairs.weights,
                nan_policy="omit",
                threads=self.threads,
                worst=self._worst_count,
            )
        return np.unique(np.concatenate([worst.indices for worst in result.worst.values()]))

    def _add_quantiles(self, batch: Batch, region: Region) -> None:
        if not any(forecast.levels for forecast in batch.forecasts or ()):
            return
        batch = batch.unstack()
        shape = tuple(bounds.stop - bounds.start for bounds in region)

        def read_floats(operand_values: NDArray[np.generic]) -> Floats:
            values = np.ma.filled(operand_values.astype(float), np.nan)
            return np.broadcast_to(np.where(np.isinf(values), np.nan, values), shape).ravel()

        truth = read_floats(batch.truth.read(region))
        weights = None if batch.weights is None else read_floats(batch.weights.read(region))
        predictions = [read_floats(operand.read(region)) for operand in batch.predictions]
        for values in predictions:  # a pair that one model lacks is omitted for all
            truth = np.where(np.isnan(values), np.nan, truth)
        for model, forecast in enumerate(batch.forecasts or ()):
            if not forecast.levels or forecast.subsets:
                continue
            columns: dict[Hashable, Floats] = {}
            for level, column in zip(forecast.levels, forecast.columns, strict=True):
                columns[level] = predictions[column]
            if model not in self.calibrations:
                metrics = [f"calibration_{level!r}" for level in forecast.levels]
                self.calibrations[model] = Accumulator(metrics, nan_policy="omit", threads=1)
            self.calibrations[model].update(truth, Quantiles(columns), sample_weight=weights)


def _has_point_predictions(batch: Batch) -> bool:
    """Quantiles have one only if they include the median."""
    if not batch.forecasts:
        return True
    try:
        has_quantiles = any(forecast.levels for forecast in batch.forecasts)
        validate_forecasts(build_plan("mae", has_quantiles=has_quantiles), batch.forecasts)
    except InputError:
        return False
    return True
