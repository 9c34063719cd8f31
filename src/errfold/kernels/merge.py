"""Merging the sums of two states, in plain Python that compiles for the CPU and for CUDA."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from errfold.kernels.functions import Inliner
from errfold.kernels.spec import OMITTED, ROW_COUNT, WEIGHT, Slots

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import Dispatcher, FloatArray, Sums

# A centre is kept while its offset from the mean causes at most this fraction of the squares.
_MAX_OFFSET_FRACTION = 1 / 64


@functools.cache
def build_merge_function(slots: Slots, inliner: Inliner, is_ordered: bool = True) -> Dispatcher:
    """Return `merge(state, group, part)`, which merges the state row `part` into `state[group]`.

    If `is_ordered`, the pairs of `part` follow those of the group. Otherwise they are interleaved,
    and the position-weighted sums of both already refer to the same start and end. `merge` returns
    the non-finite flag: 0.0, or NaN if a merged sum is not finite.
    """
    _, first_maximum, first_centre, width, variables, _, to_end, from_start, unweighted = slots
    shifts_end = is_ordered and bool(to_end)
    shifts_start = is_ordered and bool(from_start)
    has_weighted_centres = len(variables) > len(unweighted)
    has_unweighted_centres = bool(unweighted)
    has_maxima = first_centre > first_maximum
    maximum = inliner(max_or_nan)

    @inliner
    def add_compensated(
        state: FloatArray, group: int, slot: int, value: float, compensation: float
    ) -> float:
        # Knuth's two-sum, renormalised so that the slot alone holds the rounded total.
        previous = state[group, slot]
        rounded = previous + value
        added = rounded - previous
        error = (previous - (rounded - added)) + (value - added)
        error += state[group, slot + width] + compensation
        if error != error:  # an infinite sum stays infinite
            error = 0.0
        total = rounded + error
        state[group, slot] = total
        state[group, slot + width] = error - (total - rounded)
        return total - total

    merge_weighted_centres = _build_centre_merger(slots, inliner, add_compensated, True)
    merge_unweighted_centres = _build_centre_merger(slots, inliner, add_compensated, False)

    @inliner
    def merge(state: FloatArray, group: int, part: Sums) -> float:
        non_finite_flag = 0.0
        if state[group, ROW_COUNT] == 0.0:
            for slot in range(width):
                value = part[slot]
                state[group, slot] = value
                state[group, slot + width] = part[slot + width]
                non_finite_flag += value - value
        elif part[ROW_COUNT] > 0.0:
            # Position-weighted sums move to the joint ends by additions alone, so nothing cancels.
            if shifts_end:
                for slot, slope in to_end:
                    add_compensated(state, group, slot, part[ROW_COUNT] * state[group, slope], 0.0)
            if shifts_start:
                for slot, slope in from_start:
                    add_compensated(state, group, slot, state[group, ROW_COUNT] * part[slope], 0.0)
            if has_weighted_centres:
                merge_weighted_centres(state, group, part, state[group, WEIGHT], part[WEIGHT])
            if has_unweighted_centres:
                state_count = state[group, ROW_COUNT] - state[group, OMITTED]
                part_count = part[ROW_COUNT] - part[OMITTED]
                merge_unweighted_centres(state, group, part, state_count, part_count)
            for slot in range(first_maximum):
                non_finite_flag += add_compensated(
                    state, group, slot, part[slot], part[slot + width]
                )
            if has_maxima:
                for slot in range(first_maximum, first_centre):
                    state[group, slot] = maximum(state[group, slot], part[slot])
        return non_finite_flag

    return merge


def _build_centre_merger(
    slots: Slots, inliner: Inliner, add_compensated: Dispatcher, is_weighted: bool
) -> Dispatcher:
    """Return `merge_centres` for the weighted variables of `slots`, or for the unweighted ones."""
    unweighted = slots.unweighted_centres
    variables = tuple(item for item in slots.variables if (item[0] in unweighted) != is_weighted)
    products = tuple(item for item in slots.products if (item[1] in unweighted) != is_weighted)

    @inliner
    def compute_joint_mean(
        state: FloatArray,
        group: int,
        part: Sums,
        state_weight: float,
        part_weight: float,
        centre: int,
        deviation: int,
    ) -> float:
        state_centre = state[group, centre]
        # Start from the side with more weight: the other may be too distant to subtract exactly.
        base = state_centre if state_weight >= part_weight else part[centre]
        offset_sum = state_weight * (state_centre - base) + part_weight * (part[centre] - base)
        offset_sum += state[group, deviation] + part[deviation]
        return base + offset_sum / (state_weight + part_weight)

    @inliner
    def can_keep_centres(state: FloatArray, group: int, part: Sums, weight: float) -> bool:
        """Return whether both sides have the same centres, and those are close to the means."""
        can_keep = True
        for centre, deviation, square in variables:
            joint_deviation = state[group, deviation] + part[deviation]
            offset_squares = joint_deviation * (joint_deviation / weight)
            is_close = offset_squares <= _MAX_OFFSET_FRACTION * (
                state[group, square] + part[square]
            )
            can_keep &= is_close & (state[group, centre] == part[centre])
        return can_keep

    @inliner
    def merge_centres(
        state: FloatArray, group: int, part: Sums, state_weight: float, part_weight: float
    ) -> None:
        """Move the centres to the joint means, and add the corrections for both sides' sums."""
        if state_weight == 0.0:
            for centre, _, _ in variables:
                state[group, centre] = part[centre]
        elif part_weight > 0.0 and not can_keep_centres(
            state, group, part, state_weight + part_weight
        ):
            for slot, centre_a, deviation_a, centre_b, deviation_b in products:
                mean_a = compute_joint_mean(
                    state, group, part, state_weight, part_weight, centre_a, deviation_a
                )
                mean_b = compute_joint_mean(
                    state, group, part, state_weight, part_weight, centre_b, deviation_b
                )
                shift_a = state[group, centre_a] - mean_a
                shift_b = state[group, centre_b] - mean_b
                state_correction = shift_a * (state[group, deviation_b] + shift_b * state_weight)
                state_correction += shift_b * state[group, deviation_a]
                shift_a = part[centre_a] - mean_a
                shift_b = part[centre_b] - mean_b
                part_correction = shift_a * (part[deviation_b] + shift_b * part_weight)
                part_correction += shift_b * part[deviation_a]
                add_compensated(state, group, slot, state_correction + part_correction, 0.0)
            for centre, deviation, _ in variables:
                mean = compute_joint_mean(
                    state, group, part, state_weight, part_weight, centre, deviation
                )
                state_correction = (state[group, centre] - mean) * state_weight
                add_compensated(state, group, deviation, state_correction, 0.0)
                part_correction = (part[centre] - mean) * part_weight
                add_compensated(state, group, deviation, part_correction, 0.0)
                state[group, centre] = mean

    return merge_centres


def max_or_nan(first: float, second: float) -> float:
    return second if (second > first) | (second != second) else first
