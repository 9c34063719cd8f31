"""The metrics and options of a call, validated and resolved once."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from errfold.errors import InputError, create_unknown_name_error
from errfold.kernels.spec import OMISSIONS
from errfold.messages import Hint, Message, Parameter
from errfold.metrics.custom_terms import CustomTerm
from errfold.metrics.definition import Definition, Percentile, SeriesStatistic
from errfold.metrics.layout import Layout
from errfold.metrics.probabilistic import CROSSED
from errfold.metrics.ranking_terms import RANKING_TERMS
from errfold.metrics.registry import DEFAULT_METRICS, get_metric
from errfold.metrics.terms import WIS_PARTS, EventFraction, Level, Summary, Term
from errfold.runtime.arguments import validate_integer

if TYPE_CHECKING:
    from errfold.grouping.groups import Grouping
    from errfold.state.aggregation import StateLayout

Metrics = str | Definition | Iterable[str | Definition] | None
Axis = int | str | Sequence[int] | Sequence[str] | None
NanPolicy = Literal["raise", "omit", "omit_true", "propagate"]

DEFAULT_MAX_INDICES = 1000

_QUANTILE_SUMMARIES = (Summary.PINBALL, Summary.SYMMETRIC_PINBALL, *WIS_PARTS)


class Plan:
    """What to compute. Create one with `build_plan`."""

    def __init__(
        self,
        requested: tuple[str | Definition, ...],
        axis: tuple[Any, ...] | None,  # all integers, or all names of dimensions
        nan_policy: str,
        max_indices: int | None,
        has_quantiles: bool,
        worst: int | None,
    ) -> None:
        if not requested:
            raise InputError("{metrics} is empty: name at least one, such as 'mae'")
        if nan_policy not in OMISSIONS:
            raise create_unknown_name_error(Parameter("nan_policy"), nan_policy, OMISSIONS)
        self.axis = axis
        self.has_axis_names = isinstance(axis[0], str) if axis else False
        self.nan_policy = nan_policy
        self.omissions = OMISSIONS[nan_policy]
        self.max_indices = max_indices
        self.worst = worst
        self.index_limit = math.inf if max_indices is None else max_indices

        self.metrics = _resolve_metrics(requested)
        self.names = tuple(metric.name for metric in self.metrics)
        self.summed = [metric for metric in self.metrics if isinstance(metric, Definition)]
        self.percentiles = [metric for metric in self.metrics if isinstance(metric, Percentile)]
        self.exact = [metric for metric in self.percentiles if metric.exact]
        self.approximate = [metric for metric in self.percentiles if not metric.exact]
        self.scaled = [metric.name for metric in self.summed if metric.is_scaled]
        self.custom = {metric.name: metric for metric in self.summed if _is_custom(metric)}
        self.lagged = [metric.name for metric in self.summed if _is_lagged(metric)]
        statistics = {metric.name: metric.series_statistic for metric in self.metrics}
        self.over_series = [name for name in self.names if statistics[name]]
        self.ranks = [name for name in self.names if statistics[name] is SeriesStatistic.RANK]

        # Any plan accepts quantiles, and some require them. It then also counts those that cross.
        self.has_quantiles = has_quantiles
        sources: list[Hashable] = []
        terms: list[Term] = [*RANKING_TERMS] if worst else []
        for metric in self.summed:
            sources += self.get_sources(metric)
            terms += metric.terms
        if any(isinstance(source, Level) or source in _QUANTILE_SUMMARIES for source in sources):
            self.has_quantiles = True
        if self.has_quantiles:
            terms.append(CROSSED)
        has_summaries = any(isinstance(source, Summary | EventFraction) for source in sources)
        self.needs_distributions = self.has_quantiles or has_summaries

        self.layout = Layout(terms, self.has_quantiles)
        self.needs_climatology = "climatology" in self.layout.others
        get_slot = self.layout.names.index
        self.formulas = {metric.name: metric.build_formula(get_slot) for metric in self.summed}
        if self.lagged and self.needs_distributions:
            raise InputError("metric {name!r} supports only point predictions", name=self.lagged[0])
        if self.lagged and axis is not None:
            raise self._create_lag_error(Parameter("axis"))

    def __reduce__(self) -> tuple[object, ...]:
        return build_plan, tuple(self.options.values())

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `build_plan` that reproduce this plan."""
        return {
            "metrics": tuple(self.custom.get(name, name) for name in self.names),
            "axis": self.axis,
            "nan_policy": self.nan_policy,
            "max_indices": self.max_indices,
            "has_quantiles": self.has_quantiles,
            "worst": self.worst,
        }

    def with_quantiles(self, has_quantiles: bool) -> Plan:
        """Return the plan for input that has quantiles, or that has none."""
        if has_quantiles == self.has_quantiles:
            return self
        options: dict[str, Any] = self.options | {"has_quantiles": has_quantiles}
        return build_plan(**options)

    def get_sources(self, metric: Definition | Percentile) -> list[Hashable]:
        """Return the operands that a metric's terms derive from the predictions."""
        return self._sources[metric.name]

    @functools.cached_property
    def _sources(self) -> dict[str, list[Hashable]]:
        return {metric.name: self._find_sources(metric) for metric in self.metrics}

    def _find_sources(self, metric: Definition | Percentile) -> list[Hashable]:
        if isinstance(metric, Percentile):
            return ["p"]
        sources: list[Hashable] = []
        for term in metric.terms:
            for argument in term.arguments:
                source = term.get_source(argument, self.has_quantiles)
                if source == "p" or isinstance(source, Level | Summary | EventFraction):
                    sources.append(source)
        return sources

    def build_state_layout(self, models: int = 1, grouping: Grouping | None = None) -> StateLayout:
        from errfold.grouping.groups import UNGROUPED
        from errfold.state.aggregation import StateLayout

        propagates = self.nan_policy == "propagate"
        grouping = grouping or UNGROUPED
        return StateLayout(self.layout.slots, propagates, bool(self.approximate), models, grouping)

    def validate_key_names(self, by: Iterable[object], has_models: bool) -> None:
        """Raise if a name in `by` collides with that of a result column."""
        reserved_names = ["count", "omitted", *self.names]
        reserved_names += [term.name for term in self.layout.undefined.values()]
        if has_models:
            reserved_names.append("model")
        for name in by:
            if name in reserved_names:
                raise InputError(
                    "the {by} column {name!r} has the name of a result column: rename it", name=name
                )

    def validate_arguments(
        self, sample_weight: bool, lag_points: bool, climatology: bool, grouping: Grouping
    ) -> None:
        """Raise if the data arguments that were passed conflict with the metrics or `axis`."""
        if climatology and not self.needs_climatology:
            raise InputError("{climatology} is used only by acc, which is not in {metrics}")
        if self.needs_climatology and not climatology:
            raise InputError("acc needs {climatology}, from which the anomalies are measured")
        if self.lagged and climatology:
            raise self._create_lag_error(Parameter("climatology"))
        needs_lag_points = "lag_points" in self.layout.others
        if lag_points and not needs_lag_points:
            raise InputError("{lag_points} is used only by wrmse_dense, which is not in {metrics}")
        if needs_lag_points and not lag_points:
            raise InputError(
                "wrmse_dense needs {lag_points}, the number of point pairs in each lag"
            )
        if self.lagged and sample_weight:
            raise self._create_lag_error(Parameter("sample_weight"))
        if self.lagged and grouping.column_count:
            raise self._create_lag_error(grouping.to_message())
        if grouping.column_count and self.axis is not None:
            raise InputError(
                "{axis} cannot be combined with {grouping}: leave out {axis}, and add "
                "the dimensions to keep to {by}{example}",
                grouping=grouping.to_message(),
                example=Hint(
                    python=", as in by=['time.month', 'lead'], or for plain arrays, as labels"
                ),
            )
        if grouping.series or grouping.cutoff:
            for metric in self.summed:
                if metric.is_scaled and metric.unpooled:
                    raise InputError(
                        "metric {name!r} is invalid where each series or cutoff has its own scale",
                        name=metric.name,
                    )
        if self.over_series and not grouping.series:
            raise InputError(
                "metric {name!r} is computed from the scores of series, so it needs {series=}",
                name=self.over_series[0],
            )
        if sample_weight:
            for percentile in self.percentiles:
                if not (percentile.is_median and percentile.exact):
                    raise InputError(
                        "{name} takes no {sample_weight}: the only weighted percentile is medae",
                        name=percentile.name,
                    )

    def can_average_in_parts(self, grouping: Grouping) -> bool:
        """Return whether every metric is the same weighted mean of its series' scores."""
        for metric in self.metrics:
            if metric.unpooled or metric.series_statistic:
                return False
            if grouping.series and not metric.is_weighted:
                return False
        return True

    def _create_lag_error(self, argument: Parameter | Message) -> InputError:
        return InputError(
            "metric {name!r} weights pairs by position, so it takes no {argument}",
            name=self.lagged[0],
            argument=argument,
        )


def _is_custom(metric: Definition) -> bool:
    return any(isinstance(term, CustomTerm) for term in metric.terms)


def _is_lagged(metric: Definition) -> bool:
    return any(term.slope or "lag_points" in term.arguments for term in metric.terms)


def _resolve_metrics(requested: tuple[str | Definition, ...]) -> list[Definition | Percentile]:
    """Look up each metric, and drop duplicates."""
    custom_metrics = {item.name: item for item in requested if isinstance(item, Definition)}
    metrics = [get_metric(item, custom_metrics) for item in dict.fromkeys(requested)]
    first_by_name: dict[str, Definition | Percentile] = {}
    for metric in metrics:
        for named in (metric.base or metric, metric):
            first = first_by_name.setdefault(named.name, named)
            if first is not named and first.identity != named.identity:
                raise InputError(
                    "two different metrics are named {name!r}: rename one", name=named.name
                )
    return list({metric.name: metric for metric in metrics}.values())


def _normalize_axis(axis: object) -> tuple[int, ...] | tuple[str, ...]:
    """Return the axes in `axis` as a sorted tuple."""
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    if not axes or not isinstance(axes[0], str):
        return tuple(sorted([validate_integer("axis", item) for item in axes]))
    if not all(isinstance(item, str) for item in axes):
        raise TypeError(f"axis must have names alone or numbers alone, not {axis!r}")
    return tuple(sorted(set(axes)))


_get_cached_plan = functools.lru_cache(maxsize=512)(Plan)


def build_plan(
    metrics: Metrics,
    axis: Axis = None,
    nan_policy: str = "raise",
    max_indices: int | None = DEFAULT_MAX_INDICES,
    has_quantiles: bool = False,
    worst: int | None = None,
) -> Plan:
    if worst is not None:
        worst = validate_integer("worst", worst, minimum=1)
    if metrics is None:
        metrics = DEFAULT_METRICS
    if type(axis) is int:
        axis = (axis,)
    elif axis is not None:
        axis = _normalize_axis(axis)
    if max_indices is not DEFAULT_MAX_INDICES and max_indices is not None:
        max_indices = validate_integer("max_indices", max_indices, minimum=0)
    if isinstance(metrics, str) or not hasattr(metrics, "__iter__"):
        requested: tuple[object, ...] = (metrics,)
    else:
        requested = tuple(metrics)  # type: ignore[arg-type]
    return _get_cached_plan(requested, axis, nan_policy, max_indices, has_quantiles, worst)
