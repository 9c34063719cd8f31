"""Transposing one vector per slot into one row per pair, with shuffle instructions.

Without them, LLVM would emit slow scatter stores.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from llvmlite import ir

from errfold.kernels.deferred import intrinsic, types
from errfold.kernels.processor import VECTOR_FLOATS
from errfold.kernels.spec import ABS_ERROR, ROW_COUNT, Spec

if TYPE_CHECKING:
    from errfold.kernels.type_aliases import (
        BaseContext,
        Intrinsic,
        Lowering,
        Signature,
        TypingContext,
        Values,
    )

_DOUBLE = ir.DoubleType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_EIGHT_DOUBLES = ir.VectorType(_DOUBLE, 8)


def _get_vector_pointer(
    builder: ir.IRBuilder, data: ir.Value, index: ir.Value, vector_type: ir.VectorType
) -> ir.Value:
    return builder.bitcast(builder.gep(data, [index]), vector_type.as_pointer())


def _get_data_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    arguments: Values,
    argument_index: int,
) -> ir.Value:
    array_class = context.make_array(signature.args[argument_index])
    return array_class(context, builder, arguments[argument_index]).data


def _shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]
) -> ir.Value:
    """Return the given `lanes` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _transpose_tile(builder: ir.IRBuilder, tile: list[ir.Value]) -> list[ir.Value]:
    size = len(tile)
    for bit in (1, 2, 4)[: size.bit_length() - 1]:
        # Swap this bit of the row index with the same bit of the column index.
        swapped = []
        for row in range(size):
            lanes = []
            for column in range(size):
                source_offset = size if column & bit else 0
                lanes.append(source_offset + ((column & ~bit) | (row & bit)))
            swapped.append(_shuffle(builder, tile[row & ~bit], tile[row | bit], lanes))
        tile = swapped
    return tile


@intrinsic
def transpose_8_by_8(
    _: TypingContext,
    source: types.Array,
    source_offset: types.Integer,
    source_pitch: types.Integer,
    target: types.Array,
    target_offset: types.Integer,
    target_pitch: types.Integer,
) -> Lowering:
    """Copy 8 rows of 8 floats, transposed. Offsets and pitches (row strides) are in items."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> None:
        def get_row_pointers(array_argument: int) -> list[ir.Value]:
            data = _get_data_pointer(context, builder, signature, arguments, array_argument)
            offset, pitch = arguments[array_argument + 1 : array_argument + 3]
            pointers = []
            for row in range(8):
                start = builder.add(offset, builder.mul(pitch, _INT64(row)))
                pointers.append(_get_vector_pointer(builder, data, start, _EIGHT_DOUBLES))
            return pointers

        tile = [builder.load(pointer, align=8) for pointer in get_row_pointers(0)]
        for vector, pointer in zip(
            _transpose_tile(builder, tile), get_row_pointers(3), strict=True
        ):
            builder.store(vector, pointer, align=8)

    index = types.int64
    return types.void(source, index, index, target, index, index), generate


class RowLayout(NamedTuple):
    """The slots in a row of partial sums. Shorter rows are faster to add, and fit in cache."""

    slots: tuple[int, ...]
    width: int  # padded to whole vectors where `build_row_adder` is used
    is_reduced: bool  # OMITTED and WEIGHT are not stored, since they are 0 and ROW_COUNT


@functools.cache
def get_row_layout(spec: Spec) -> RowLayout:
    slots = spec.program.slots
    all_slots = tuple(range(slots.width))
    if slots.variables:
        return RowLayout(all_slots, slots.width, is_reduced=False)
    is_reduced = spec.has_unit_weights
    stored_slots = (ROW_COUNT, *all_slots[ABS_ERROR:]) if is_reduced else all_slots
    width = 4 if len(stored_slots) <= 4 else (len(stored_slots) + 7) // 8 * 8
    return RowLayout(stored_slots, width, is_reduced)


@functools.cache
def build_row_adder(layout: RowLayout, first_maximum: int, pitch: int) -> Intrinsic:
    """Return `add_rows(columns, row_offsets, step, rows)`, which adds eight pairs to `rows`.

    Slot s of pair i is `columns[step + i + s * pitch]`, and its row begins at the item offset
    `row_offsets[step + i]`. It returns the maximum ROW_COUNT of the updated rows.
    """

    def add_tile(
        builder: ir.IRBuilder, columns: ir.Value, rows: list[ir.Value], slots: tuple[int, ...]
    ) -> list[ir.Value]:
        """Transpose a square tile of `columns`, add it to `rows`, and return their new sums."""
        lane_count = len(rows)
        float_vector = ir.VectorType(_DOUBLE, lane_count)
        integer_vector = ir.VectorType(_INT64, lane_count)
        tile = [float_vector(None)] * lane_count
        for lane in range(len(slots)):
            pointer = _get_vector_pointer(builder, columns, _INT64(lane * pitch), float_vector)
            tile[lane] = builder.load(pointer, align=8)
        maximum_lanes = [lane for lane, slot in enumerate(slots) if slot >= first_maximum]
        totals = []
        for row, addend in zip(rows, _transpose_tile(builder, tile), strict=True):
            pointer = builder.bitcast(row, float_vector.as_pointer())
            previous = builder.load(pointer, align=8)
            total = builder.fadd(previous, addend)
            if maximum_lanes:
                # Non-negative floats order as their bits do, and NaN sorts above them all.
                addend_bits = builder.bitcast(addend, integer_vector)
                previous_bits = builder.bitcast(previous, integer_vector)
                is_greater = builder.icmp_signed(">", addend_bits, previous_bits)
                maximum = builder.select(is_greater, addend, previous)
                lanes = [
                    lane + lane_count if lane in maximum_lanes else lane
                    for lane in range(lane_count)
                ]
                total = _shuffle(builder, total, maximum, lanes)
            builder.store(total, pointer, align=8)
            totals.append(total)
        return totals

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values
    ) -> ir.Value:
        def advance(pointer: ir.Value, item_count: int) -> ir.Value:
            return builder.gep(pointer, [_INT64(item_count)])

        columns, row_offsets, rows = (
            _get_data_pointer(context, builder, signature, arguments, index) for index in (0, 1, 3)
        )
        step = arguments[2]
        columns = builder.gep(columns, [step])
        row_offsets = builder.gep(row_offsets, [step])
        row_pointers = []
        for pair in range(8):
            row_pointers.append(builder.gep(rows, [builder.load(advance(row_offsets, pair))]))
        max_count = _DOUBLE(0)
        for first_slot in range(0, len(layout.slots), VECTOR_FLOATS):
            slots = layout.slots[first_slot : first_slot + VECTOR_FLOATS]
            lane_count = 1 << (len(slots) - 1).bit_length()
            for pair in range(0, 8, lane_count):
                targets = [advance(row, first_slot) for row in row_pointers[pair:][:lane_count]]
                tile_start = advance(columns, first_slot * pitch + pair)
                totals = add_tile(builder, tile_start, targets, slots)
                if first_slot == ROW_COUNT:
                    for total in totals:
                        count = builder.extract_element(total, _INT32(ROW_COUNT))
                        is_greater = builder.fcmp_ordered(">", count, max_count)
                        max_count = builder.select(is_greater, count, max_count)
        return max_count

    return intrinsic(
        lambda _, columns, row_offsets, step, rows: (
            types.float64(columns, row_offsets, types.int64, rows),
            generate,
        )
    )
