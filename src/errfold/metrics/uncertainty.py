"""Confidence intervals, skill and paired tests, from the variances that the jackknife estimates."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError, create_unknown_name_error
from errfold.grouping.groups import Grouping
from errfold.messages import Hint, Message, Parameter
from errfold.metrics import jackknife_kernels as kernels
from errfold.metrics.definition import Definition, Percentile, SeriesStatistic
from errfold.metrics.plan import Plan
from errfold.metrics.scores import SUFFIXES, Scores, Variances, get_suffixes
from errfold.metrics.series_statistics import clip_interval
from errfold.metrics.terms import Maximum
from errfold.runtime.arguments import validate_integer
from errfold.runtime.libraries import import_optional

Floats = NDArray[np.float64]

_TOO_FEW_CLUSTERS = "too few series, cutoffs, times or rows for the jackknife"
_NO_VARIANCE = "its estimated variance is not positive"


class Comparison(NamedTuple):
    """The validated `confidence`, `baseline` and `horizon` of a call."""

    confidence: float | None
    baseline: int | None  # its index among the models
    horizon: int | None
    needs_clusters: bool  # otherwise only skill is computed
    has_row_blocks: bool = False  # the clusters are already blocks of rows, not single times
    has_chosen_clusters: bool = False  # the caller named the cluster column

    def needs_cluster_labels(self, grouping: Grouping) -> bool:
        if not self.needs_clusters or grouping.series or grouping.cluster:
            return False
        return self.horizon is not None or not grouping.cutoff


def build_comparison(
    plan: Plan,
    confidence: object,
    baseline: object,
    horizon: object,
    models: Sequence[object] | None,
    grouping: Grouping,
    has_rows: bool = True,
) -> Comparison | None:
    """Validate the options. If `has_rows` is false, as for a saved state, only series cluster."""
    _validate_rivals(plan, baseline, models)
    if confidence is None and baseline is None:
        if horizon is not None:
            raise InputError(
                "{horizon} says how errors are related in time, so it needs {confidence=} or "
                "{baseline=}: for a score at each step ahead, pass the steps as {by=}"
            )
        return None
    level = None if confidence is None else _validate_confidence(confidence)
    baseline_index = None if baseline is None else _find_baseline(baseline, models)
    step_count = None if horizon is None else validate_integer("horizon", horizon, minimum=1)
    if step_count is not None and grouping.series:
        raise InputError(
            "{series} makes each series a cluster, and {horizon} makes each time one: pass only "
            "one of them"
        )
    _check_column_names(plan)

    if plan.axis is not None or not (has_rows or grouping.series):
        if level is not None or step_count is not None:
            raise _create_skill_only_error(plan)
        return Comparison(None, baseline_index, None, needs_clusters=False)
    for metric in plan.metrics:
        _check_supports_jackknife(plan, metric, grouping)
    import_optional("scipy.special", "stats")
    return Comparison(level, baseline_index, step_count, needs_clusters=True)


def _validate_rivals(plan: Plan, baseline: object, models: Sequence[object] | None) -> None:
    if plan.ranks and len(models or ()) < 2:
        raise InputError(
            "metric {name!r} ranks models, so it needs several in {y_pred}", name=plan.ranks[0]
        )
    for metric in plan.metrics:
        if metric.series_statistic is SeriesStatistic.WIN_RATE and baseline is None:
            raise InputError(
                "metric {name!r} needs {baseline=}, the model to beat", name=metric.name
            )


def _validate_confidence(confidence: object) -> float:
    if isinstance(confidence, numbers.Real) and 0 < float(confidence) < 1:
        return float(confidence)
    raise InputError(
        "{confidence} must lie between 0 and 1, such as 0.95, got {value!r}", value=confidence
    )


def _find_baseline(baseline: object, models: Sequence[object] | None) -> int:
    """Return the index of `baseline` in `models`."""
    if models is None:
        raise InputError(
            "{baseline} names one of several models: {advice}",
            advice=Hint(
                python="pass y_pred as a mapping of them",
                command="give several prediction files, or repeat --pred",
            ),
        )
    names = [str(model) for model in models]
    if str(baseline) not in names:
        raise InputError(
            "{error}: it must be in {y_pred}, or in a long table's {model=} column",
            error=create_unknown_name_error(Parameter("baseline"), baseline, names),
        )
    return names.index(str(baseline))


def _check_column_names(plan: Plan) -> None:
    for name in plan.names:
        for suffix in get_suffixes(name):
            if name + suffix in plan.names:
                raise InputError(
                    "the metric {name!r} has the name of a result column: rename it",
                    name=name + suffix,
                )


def _create_skill_only_error(plan: Plan) -> InputError:
    limit = Message("there is only the skill against {baseline=}, and no interval or test")
    if plan.axis is not None:
        return InputError(
            "with {axis}, {limit}: instead, name the dimensions to keep with {by}{example}",
            limit=limit,
            example=Hint(python=", as in by='lead'"),
        )
    return InputError(
        "in {source} without {series}, {limit}",
        source=Hint(python="an accumulator", command="a merge of runs"),
        limit=limit,
    )


def _check_supports_jackknife(
    plan: Plan, metric: Definition | Percentile, grouping: Grouping
) -> None:
    if grouping.series and not metric.unpooled:
        return
    if isinstance(metric, Percentile) or any(isinstance(term, Maximum) for term in metric.terms):
        raise InputError(
            "metric {name!r} is not a function of sums, so it has no confidence interval or "
            "p-value unless it is averaged over {series=}",
            name=metric.name,
        )
    if metric.name in plan.lagged:
        raise InputError(
            "metric {name!r} weights pairs by position, so it has no confidence interval or "
            "p-value",
            name=metric.name,
        )


@np.errstate(all="ignore")
def add_comparison_columns(
    plan: Plan, comparison: Comparison | None, scores: Scores, models: int
) -> Scores:
    """Insert the columns for interval, skill and p-value after each metric."""
    if comparison is None:
        return scores
    columns = {}
    undefined = scores.undefined.copy()
    for metric in plan.metrics:
        name = metric.name
        values = scores.values[name].reshape(-1, models)
        columns_by_suffix = {"": values}
        has_skill = metric.series_statistic in (None, SeriesStatistic.MEDIAN)
        if comparison.baseline is not None and metric.best is not None and has_skill:
            columns_by_suffix["_skill"] = _compute_skill(values, comparison.baseline, metric.best)
            is_paired = _mark_paired_scores(values, comparison.baseline)
            is_undefined = is_paired & np.isnan(columns_by_suffix["_skill"])
            undefined[f"{name}_skill", "the baseline is perfect"] = int(is_undefined.sum())
        if comparison.needs_clusters:
            estimates = scores.variances[name]
            cluster_counts = np.max([estimate.cluster_counts for estimate in estimates], axis=0)
            has_few_clusters = cluster_counts <= (comparison.horizon or 1)
            undefined_masks = _add_inference(name, columns_by_suffix, comparison, estimates)
            clip_interval(metric, columns_by_suffix)
            for label, is_undefined in undefined_masks.items():
                undefined[label, _TOO_FEW_CLUSTERS] = int((is_undefined & has_few_clusters).sum())
                undefined[label, _NO_VARIANCE] = int((is_undefined & ~has_few_clusters).sum())
        for suffix in ("", *SUFFIXES):
            if suffix in columns_by_suffix:
                columns[name + suffix] = columns_by_suffix[suffix].ravel()
    return dataclasses.replace(scores, values=columns, undefined=+undefined)


def _mark_paired_scores(values: Floats, baseline: int) -> NDArray[np.bool_]:
    """Mark the finite scores of other models whose baseline is finite too."""
    is_paired: NDArray[np.bool_] = np.isfinite(values) & np.isfinite(values[:, [baseline]])
    is_paired[:, baseline] = False
    return is_paired


def _compute_skill(values: Floats, baseline: int, best: float) -> Floats:
    reference = values[:, [baseline]]
    skill = np.where(reference == best, np.nan, 1 - abs(values - best) / abs(reference - best))
    skill[:, baseline] = abs(0 * values[:, baseline])  # 0, or NaN if the score is not finite
    return skill


def _add_inference(
    name: str,
    columns_by_suffix: dict[str, Floats],
    comparison: Comparison,
    estimates: list[Variances],
) -> dict[str, NDArray[np.bool_]]:
    """Add the widest interval and the largest p-value. Return where no clustering gives one."""
    special = import_optional("scipy.special", "stats")
    baseline = comparison.baseline
    values = columns_by_suffix[""]
    is_undefined = {}
    standard_errors = np.sqrt([estimate.values for estimate in estimates])
    degrees_of_freedom = np.maximum([estimate.cluster_counts - 1 for estimate in estimates], 1)
    if comparison.confidence is not None:
        distinct, indices = np.unique(degrees_of_freedom, return_inverse=True)  # stdtrit is slow
        quantiles = special.stdtrit(distinct, 0.5 + comparison.confidence / 2)[indices]
        margins = np.fmax.reduce(quantiles[:, None] * standard_errors)
        if baseline is not None:
            margins[kernels.SKILL, :, baseline] = 0
        for suffix, statistic in (("", kernels.VALUE), ("_skill", kernels.SKILL)):
            if suffix in columns_by_suffix:
                centre = columns_by_suffix[suffix]
                margin = margins[statistic]
                columns_by_suffix[f"{suffix}_low"] = centre - margin
                columns_by_suffix[f"{suffix}_high"] = centre + margin
                is_undefined[f"the interval of {name}{suffix}"] = np.isfinite(centre) & np.isnan(
                    margin
                )
    if baseline is not None:
        t_values = abs(values - values[:, [baseline]]) / standard_errors[:, kernels.DIFFERENCE]
        columns_by_suffix["_p"] = np.fmax.reduce(2 * special.stdtr(degrees_of_freedom, -t_values))
        is_undefined[f"{name}_p"] = _mark_paired_scores(values, baseline) & np.isnan(
            columns_by_suffix["_p"]
        )
    return is_undefined
