"""The index of each row of a long table among the ensemble members of its forecast."""

import re
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.index import EncodedLabels

# A hub's other rows have a quantile's level, or no label, which R writes as NA.
_NOT_A_MEMBER = re.compile(r"None|NA||\d*[.,]\d*[1-9]\d*")


def index_members(
    members: EncodedLabels, ensembles: NDArray[np.int64], column: Hashable
) -> NDArray[np.int64]:
    """Number the distinct members of each of the `ensembles` from 0.

    So forecasts need not share their sample numbers. Rows that repeat a member get one index.
    """
    labels = members.index.get_labels().to_plain()
    is_invalid = np.array([bool(_NOT_A_MEMBER.fullmatch(str(label))) for label in labels])
    invalid_rows = np.flatnonzero(is_invalid.take(members.codes))
    if invalid_rows.size:
        raise InputError(
            "the member column {column!r} has {label!r} in data row {row}, which is not a sample "
            "number: drop the rows that are not samples, or for quantiles use {quantile=}",
            column=column,
            label=labels[members.codes[invalid_rows[0]]],
            row=invalid_rows[0] + 1,
        )
    keys, key_by_row = np.unique(ensembles * len(labels) + members.codes, return_inverse=True)
    key_ensembles = keys // len(labels)
    return key_by_row - key_ensembles.searchsorted(key_ensembles).take(key_by_row)
