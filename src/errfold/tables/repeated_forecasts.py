"""Finding two rows with the same forecast key, which a scaled metric would count twice."""

import numpy as np

from errfold.errors import InputError
from errfold.metrics.plan import build_plan
from errfold.state.aggregation import AggregationState
from errfold.tables.column_names import deduplicate_names
from errfold.tables.keys import KeyIndex, index_rows_by_slot, load_columns
from errfold.tables.roles import Roles
from errfold.tables.table import Table


def validate_unique_forecasts(
    table: Table, roles: Roles, state: AggregationState, threads: int
) -> None:
    """Raise if two scored rows share their series, cutoff, time and group.

    The keys are read into memory only if the scoring pass saw some series' times out of order.
    """
    grouping = roles.grouping
    if state.time_ranges is None:
        return
    key_indices = [*grouping.by, *grouping.series, *grouping.cutoff]
    # A cluster column splits the groups further, and so may separate two equal keys.
    if not state.time_ranges.may_repeat and not _has_other_labels(roles, key_indices):
        return
    names = deduplicate_names(*(roles.labels[index] for index in key_indices), roles.time)
    lenient_plan = build_plan("mae", nan_policy="propagate")
    loaded = load_columns(table, [roles.truth, roles.predictions[0]], names, lenient_plan, threads)
    truth, prediction = loaded.numbers.values()
    scored_rows = np.flatnonzero(~np.isnan(truth) & ~np.isnan(prediction))
    keys = KeyIndex([loaded.labels[name] for name in names], truth.size)
    _, duplicates = index_rows_by_slot(keys.slots[scored_rows], keys.size)
    if duplicates:
        raise InputError(
            "two forecasts both have {key}: if they were made at different times, name the column "
            "that says so with {cutoff=}; if they belong to different series, name those with "
            "{series=}; otherwise remove one",
            key=loaded.format_row_key(names, scored_rows[duplicates[0]]),
        )


def _has_other_labels(roles: Roles, key_indices: list[int]) -> bool:
    others = [name for index, name in enumerate(roles.labels) if index not in key_indices]
    return any(name != roles.time for name in others)
