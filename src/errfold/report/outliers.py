"""Each model's worst pairs, and which of them are outliers."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from errfold.report.pairs import Floats, Pairs
from errfold.report.scan import MIN_WORST_COUNT
from errfold.report.sums import Sums, divide

# These are ratios of weighted squared errors.
_MIN_RATIO_TO_MEAN = 100
_MIN_GAP = 4  # to the next pair, if the outliers have `_MIN_SHARE` of the total
_MIN_GAP_AT_ANY_SHARE = 16
_MIN_SHARE = 0.05
_MIN_PAIRS_PER_OUTLIER = 10
_MIN_GROUP_SIZE = 20  # as many large errors in one group make it a bad group instead


@dataclasses.dataclass
class RankedPairs:
    """The candidates of all models, from one model's largest weighted squared error down."""

    pairs: Pairs
    error_shares: Floats
    outlier_count: int


def rank_worst_pairs(
    candidates: Pairs, other_sums: Sums, model: int, sample: Pairs, sample_rate: float
) -> RankedPairs:
    """Rank `candidates`. `other_sums` has one group, with all the other pairs."""
    losses = candidates.compute_losses(model)
    order = np.lexsort([candidates.indices, -losses])
    losses = losses[order]
    pair_count = len(candidates) + int(other_sums.count[0, model])
    # The total from each rank on, which is summed from the small end so that nothing cancels.
    remainders = np.cumsum(np.r_[other_sums.squared_error[0, model], losses[::-1]])[::-1]
    pairs = candidates.take(order)

    counts = [0]
    max_count = min(len(pairs) - 1, MIN_WORST_COUNT - 1, pair_count // _MIN_PAIRS_PER_OUTLIER)
    for count in range(1, max_count + 1):
        has_share = remainders[count] <= (1 - _MIN_SHARE) * remainders[0]
        gap = _MIN_GAP if has_share else _MIN_GAP_AT_ANY_SHARE
        mean_loss = remainders[count] / (pair_count - count)
        if losses[count - 1] > max(gap * losses[count], _MIN_RATIO_TO_MEAN * mean_loss):
            counts.append(count)
    while len(counts) > 1 and _is_one_group(pairs, counts[-2], counts[-1], sample, sample_rate):
        counts.pop()
    return RankedPairs(pairs, divide(losses, remainders[0]), counts[-1])


def find_commonest_group(groups: NDArray[np.int32]) -> tuple[int, int]:
    """Return the group that occurs most often, and its count."""
    values, counts = np.unique(groups, return_counts=True)
    return int(values[counts.argmax()]), int(counts.max())


def _is_one_group(pairs: Pairs, start: int, stop: int, sample: Pairs, sample_rate: float) -> bool:
    """Return whether the pairs from `start` to `stop` are most of the pairs of one group."""
    for groups, sampled_groups in zip(pairs.groups, sample.groups, strict=True):
        group, count = find_commonest_group(groups[start:stop])
        group_size = np.count_nonzero(sampled_groups == group) / sample_rate
        if count >= max(_MIN_GROUP_SIZE, group_size / 2, 0.9 * (stop - start)):
            return True
    return False
