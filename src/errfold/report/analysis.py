"""From a finished scan to the breakdowns of the error."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from errfold.grouping.key_table import Codes
from errfold.output.frames import factorize_sorted
from errfold.report.binning import Binning
from errfold.report.captured_warnings import capture_warnings
from errfold.report.outliers import RankedPairs, rank_worst_pairs
from errfold.report.pairs import Floats, KeyReader, Pairs
from errfold.report.scan import Scan
from errfold.report.sums import Breakdown, SumAccumulator, Sums
from errfold.runtime.regions import Region
from errfold.sources.batch import Batch

type Rereader = Callable[[], Iterable[tuple[Batch, Region]]]


@dataclasses.dataclass
class Calibration:
    model: int
    levels: Floats
    fractions: Floats  # of the true values at or below each level's quantile
    count: int


@dataclasses.dataclass
class Analysis:
    """What the point predictions show. Each list of `worst` belongs to one model."""

    total: Sums
    regular_total: Sums  # without the outliers
    outlier_count: int  # of all models
    worst: list[RankedPairs]
    keys: list[KeyReader]  # those of `Pairs.groups`
    breakdowns: list[Breakdown]
    sample: Pairs  # without omitted pairs and outliers
    is_sample_whole: bool
    are_bins_sampled: bool  # the breakdowns by size and by row come from the sample

    @property
    def pair_count(self) -> int:
        return int(self.total.count[0, 0])

    @property
    def key_breakdowns(self) -> list[Breakdown]:
        return [item for item in self.breakdowns if item.role not in ("row", "size")]

    def list_breakdowns(self, *roles: str) -> list[Breakdown]:
        return [breakdown for breakdown in self.breakdowns if breakdown.role in roles]


def list_calibrations(scan: Scan) -> list[Calibration]:
    calibrations = []
    for model, accumulator in scan.calibrations.items():
        with capture_warnings():  # the leaderboard's call has warned of crossed quantiles
            result = accumulator.result()
        levels = [float(name.removeprefix("calibration_")) for name in result]
        fractions = np.array([*result.values()])
        calibrations.append(Calibration(model, np.array(levels), fractions, result.count))
    return calibrations


def analyze_scan(scan: Scan, reread: Rereader | None) -> Analysis | None:
    """Return None if no pair was scanned. With `reread`, a second pass sums bins of the truth."""
    if not scan.has_pairs:
        return None
    candidates = scan.collect_worst()
    if not len(candidates):
        return None
    sample = scan.sampler.get_pairs().drop_omitted()
    other_sums = _read_total(scan)
    worst = []
    for model in range(len(candidates.predictions)):
        worst.append(rank_worst_pairs(candidates, other_sums, model, sample, scan.sampler.rate))
    outlier_indices = np.concatenate([item.pairs.indices[: item.outlier_count] for item in worst])
    is_outlier = np.isin(candidates.indices, outlier_indices)
    outliers = candidates.select(is_outlier)

    scan.accumulate(candidates.select(~is_outlier))
    regular_sums = [accumulator.read()[0] for accumulator in scan.accumulators]
    scan.accumulate(outliers)
    sample = sample.select(~np.isin(sample.indices, outliers.indices))
    breakdowns = []
    for index, key in enumerate(scan.keys):
        if not key.is_dropped:
            accumulator, codes = scan.accumulators[index], sample.groups[index]
            breakdowns.append(_build_key_breakdown(key, accumulator, regular_sums[index], codes))

    is_sample_whole = scan.sampler.rate == 1
    if len(sample):
        has_times = any(_is_time(breakdown) for breakdown in breakdowns)
        row_count = scan.pair_count if scan.is_in_order and not has_times else 0
        binning = Binning(sample, row_count, scan.threads)
        if is_sample_whole or reread is None:
            binning.add(sample)
        else:
            for batch, region in reread():
                binning.add(_omit_outliers(scan.read(batch, region, keys=()), outliers))
        breakdowns += binning.build_breakdowns()
    return Analysis(
        total=_read_total(scan),
        regular_total=regular_sums[0].add_blocks([0]),
        outlier_count=len(outliers),
        worst=worst,
        keys=list(scan.keys),
        breakdowns=breakdowns,
        sample=sample,
        is_sample_whole=is_sample_whole,
        are_bins_sampled=not is_sample_whole and reread is None,
    )


def _read_total(scan: Scan) -> Sums:
    return scan.accumulators[0].read()[0].add_blocks([0])


def _build_key_breakdown(
    key: KeyReader, accumulator: SumAccumulator, regular: Sums, sample_codes: Codes
) -> Breakdown:
    sums, groups = accumulator.read()
    assert groups is not None
    labels = key.decode(groups.values)
    ranks = [factorize_sorted(column)[1] for column in labels.values()]
    order = np.lexsort(ranks[::-1])
    order = order[sums.count[order, 0] > 0]
    labels = {name: column.take(order) for name, column in labels.items()}
    groups_by_code = np.zeros(len(key.index), np.intp)
    groups_by_code[groups.values[order]] = np.arange(len(order))
    sample_groups = groups_by_code[sample_codes]
    return Breakdown(
        key.name, key.role, labels, sums.take(order), regular.take(order), sample_groups
    )


def _is_time(breakdown: Breakdown) -> bool:
    key = breakdown.ordered_key
    return key is not None and (key.is_date or breakdown.role == "time")


def _omit_outliers(pairs: Pairs, outliers: Pairs) -> Pairs:
    first, last = pairs.row_indices[0], pairs.row_indices[-1]
    nearby = outliers.indices[(outliers.indices >= first) & (outliers.indices <= last)]
    return pairs.omit(np.isin(pairs.indices, nearby)) if nearby.size else pairs
