"""Validation that the snapshots of two accumulators, runs or chunks can be merged."""

from collections.abc import Hashable, Sequence, Set

from errfold.engine.checkpoint import ModelLevels, Run, Snapshot, are_same_metric
from errfold.errors import InputError
from errfold.messages import Hint, Parameter
from errfold.metrics.plan import Plan
from errfold.runtime.regions import Shape
from errfold.sources.distributions import LEVEL_TOLERANCE, format_levels
from errfold.state.aggregation import AggregationState

# The keys of `y_pred`, or None if it is not a mapping.
ModelNames = tuple[Hashable, ...] | None

_ACCUMULATORS = Hint(python="accumulators", command="runs")
_CHUNKS = Hint(python="chunks", command="runs")


def validate_same_options(earlier: Plan, later: Plan) -> None:
    later_options = _get_comparable_options(later)
    for name, value in _get_comparable_options(earlier).items():
        if value != later_options[name]:
            raise InputError(
                "{prefix} {option}{suffix}: {earlier} and {later}",
                prefix=Hint(python="cannot merge accumulators whose", command="the runs differ in"),
                option=Parameter(name),
                suffix=Hint(python=" differ"),
                earlier=_format_option_value(name, value),
                later=_format_option_value(name, later_options[name]),
            )
    for name in earlier.custom.keys() | later.custom.keys():
        first = earlier.custom.get(name)
        second = later.custom.get(name)
        if not (first and second and are_same_metric(first.identity, second.identity)):
            raise InputError(
                "cannot merge {accumulators} whose definitions of the metric {name!r} differ",
                accumulators=_ACCUMULATORS,
                name=name,
            )


def validate_same_prediction_kind(earlier: Plan, later: Plan) -> None:
    if earlier.has_quantiles != later.has_quantiles:
        raise InputError(
            "some {chunks} have {quantiles} and others do not: use one kind of prediction in all",
            chunks=_CHUNKS,
            quantiles=Hint(python="Quantiles", command="quantiles"),
        )


def validate_same_models(earlier: ModelNames, later: ModelNames) -> None:
    """The order of the names may differ."""
    if set(earlier or ()) != set(later or ()):
        raise _create_mismatch_error(_format_models(earlier), _format_models(later))


def validate_same_layout(earlier: AggregationState, later: AggregationState) -> None:
    if earlier.layout != later.layout:
        raise _create_mismatch_error(
            earlier.layout.grouping.to_message(), later.layout.grouping.to_message()
        )


def validate_same_row_shape(earlier: Shape, later: Shape) -> None:
    if earlier != later:
        raise InputError(
            "{chunks} join along axis 0, but earlier rows have the shape {earlier} and these have "
            "{later}",
            chunks=_CHUNKS,
            earlier=earlier,
            later=later,
        )


def validate_disjoint_runs(identities: Set[str], later_runs: Sequence[Run]) -> None:
    """`identities` is the union of the runs that are already merged."""
    for run in later_runs:
        if not identities.isdisjoint(run):
            raise InputError(
                "cannot merge {accumulators} that hold the same run, or runs that share a file: "
                "those rows would be counted twice",
                accumulators=Hint(python="accumulators", command="checkpoints"),
            )


def merge_levels(models: ModelNames, levels: ModelLevels, later: Snapshot) -> ModelLevels:
    """Return the quantile levels in the order of `models`. If both sides have any, they agree."""
    if not later.levels:
        return levels
    levels_by_model = dict(zip(later.models or [None], later.levels, strict=True))
    names = models or (None,)
    later_levels = tuple(levels_by_model[name] for name in names)
    for name, first, second in zip(names, levels, later_levels, strict=False):
        if not _are_same_levels(first, second):
            raise InputError(
                "earlier {chunks} have the quantile levels [{first}]{model}, but these have "
                "[{second}]: use the same levels in all",
                chunks=_CHUNKS,
                first=format_levels(first),
                model="" if name is None else f" for the model {name!r}",
                second=format_levels(second),
            )
    return levels or later_levels


def _are_same_levels(first: Sequence[float], second: Sequence[float]) -> bool:
    if len(first) != len(second):
        return False
    return all(abs(a - b) < LEVEL_TOLERANCE for a, b in zip(first, second, strict=True))


def _get_comparable_options(plan: Plan) -> dict[str, object]:
    options = {**plan.options, "metrics": sorted(plan.names)}
    del options["has_quantiles"]  # it depends on the input, which an empty accumulator lacks
    return options


def _format_option_value(name: str, value: object) -> str | Hint:
    if value is None:
        return Hint(python="None", command="none" if name == "worst" else "all")
    return repr(value)


def _format_models(models: ModelNames) -> str:
    return "one array of predictions" if models is None else f"the models {list(models)}"


def _create_mismatch_error(earlier: object, later: object) -> InputError:
    return InputError(
        "earlier {chunks} have {earlier}, but these have {later}",
        chunks=_CHUNKS,
        earlier=earlier,
        later=later,
    )
