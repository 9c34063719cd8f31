"""The state of a finished call, as that of an accumulator after the same input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from errfold.engine.axes import get_kept_axes
from errfold.errors import InputError
from errfold.messages import Hint
from errfold.metrics.plan import Plan
from errfold.runtime.regions import Shape
from errfold.sources.distributions import Forecast
from errfold.state.aggregation import AggregationState

if TYPE_CHECKING:
    from errfold.engine.checkpoint import ModelLevels


def reduce_for_checkpoint(plan: Plan, state: AggregationState) -> AggregationState:
    """Merge the groups that no later result needs to tell apart."""
    state = state.without_clusters()
    if plan.scaled or state.layout.grouping.series:
        return state
    return state.without_cutoffs()


def get_levels(forecasts: Sequence[Forecast] | None) -> ModelLevels:
    levels = tuple(forecast.levels or () for forecast in forecasts or ())
    return levels if any(levels) else ()


def validate_resumable(plan: Plan) -> None:
    """Reject a plan whose state could not take more chunks."""
    for metric in plan.exact:
        raise InputError(
            "{name} is exact, so it must read the data again, which {stream} does not allow: ask "
            "for {name}_approx{alternative}",
            name=metric.name,
            stream=Hint("a stream", "--save"),
            alternative=Hint(", or call evaluate on whole arrays or files", ""),
        )
    if plan.axis is not None and not plan.has_axis_names and min(plan.axis, default=1) > 0:
        raise _create_axis_error(plan)


def get_row_shape(plan: Plan, shape: Shape) -> Shape:
    """Return the part of a chunk's shape that later chunks must share."""
    # Named dimensions may be pooled in any order and length: the coordinates identify the groups.
    if plan.axis is None or plan.has_axis_names:
        return ()
    if 0 in get_kept_axes(plan, len(shape)):
        raise _create_axis_error(plan)
    return shape[1:]


def _create_axis_error(plan: Plan) -> InputError:
    return InputError(
        "{chunks} join along axis 0, so {axis} must include 0, but it is {axes}",
        chunks=Hint("chunks", "saved runs"),
        axes=plan.axis,
    )
