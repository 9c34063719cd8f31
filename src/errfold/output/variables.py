"""Joining the results of several variables, under the key `variable`."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.values import Labels, to_object_array
from errfold.output.coordinates import Coordinate, Coordinates
from errfold.output.result import Result, Undefined

VARIABLE = "variable"


def stack_coordinates(by_variable: Mapping[str, Coordinates]) -> Coordinates:
    """Return the joint coordinates. If dimensions are kept, `variable` is the first of them."""
    first_name, first = next(iter(by_variable.items()))
    attrs = {}
    for name, coordinates in by_variable.items():
        if list(coordinates.sizes.items()) != list(first.sizes.items()):
            raise InputError(
                "the variable {first!r} keeps the dimensions {expected}, but {name!r} keeps "
                "{actual}: add those that differ to {axis}, or score the variables separately",
                first=first_name,
                expected=first.sizes,
                name=name,
                actual=coordinates.sizes,
            )
        if coordinates.unit:  # later chunks are checked against these
            attrs[name] = {"units": coordinates.unit}
    units = {coordinates.unit for coordinates in by_variable.values()}
    parts = [dataclasses.replace(part, unit=None) for part in by_variable.values()]
    joint = functools.reduce(Coordinates.merge, parts)
    joint = dataclasses.replace(
        joint, attrs=attrs | joint.attrs, unit=first.unit if len(units) == 1 else None, group=None
    )
    if not joint.sizes:
        return joint
    coordinate = Coordinate((VARIABLE,), Labels(to_object_array(list(by_variable))))
    return dataclasses.replace(
        joint,
        sizes={VARIABLE: len(by_variable)} | joint.sizes,
        variables={VARIABLE: coordinate} | joint.variables,
    )


def stack_results(results: Mapping[str, Result], max_indices: int | None) -> Result:
    """Return one result. Its undefined indices count through the variables in turn."""
    parts = list(results.values())
    first = parts[0]
    keys = [part._get_group_keys() for part in parts]
    if VARIABLE in keys[0] or VARIABLE in first.coordinates().sizes:
        raise InputError("with several variables, no other key may be named 'variable'")
    coordinates = stack_coordinates({name: part.coordinates() for name, part in results.items()})
    join = np.concatenate if keys[0] else np.stack
    values = {name: join([part[name] for part in parts]) for name in first}
    counts = {name: join([part._counts[name] for part in parts]) for name in first._counts}

    labels = None
    if not coordinates.sizes:
        group_counts = [len(part.count) if keys[0] else 1 for part in parts]
        labels = {VARIABLE: Labels(to_object_array(list(results)).repeat(group_counts))}
    if labels and keys[0]:
        index = GroupIndex(len(keys[0]))  # finds the labels' common type
        codes = np.concatenate([index.encode(list(columns.values())) for columns in keys])
        labels.update(zip(keys[0], index.get_labels(codes), strict=True))

    offsets = np.cumsum([0, *map(count_pairs, parts[:-1])])
    undefined = {}
    for kind in first.undefined:
        indices = []
        for part, offset in zip(parts, offsets, strict=True):
            indices.append(part.undefined[kind].indices + offset)
        undefined[kind] = Undefined(int(counts[kind].sum()), np.concatenate(indices)[:max_indices])
    return Result(values, counts, undefined, labels, first.models, coordinates)


def count_pairs(result: Result) -> int:
    """Return the number of pairs in the input of one model."""
    return int(np.sum(result.count) + np.sum(result.omitted)) // len(result.models or [None])
