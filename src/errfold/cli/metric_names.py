"""Parsing `--metrics`."""

from __future__ import annotations

import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from errfold.errors import InputError
from errfold.metrics.prefixes import split_prefixes
from errfold.metrics.registry import find_custom_metric

if TYPE_CHECKING:
    from errfold.custom_metric import Metric


def parse_metrics(lists: Iterable[str]) -> list[str | Metric]:
    """Split comma-separated lists of names, and import the custom metrics."""
    metrics: list[str | Metric] = []
    for text in lists:
        for name in map(str.strip, text.split(",")):
            metrics.append(_import_metric(name) if ":" in name else name)
    return metrics


def get_metric_name(metric: str | Metric) -> str:
    return metric if isinstance(metric, str) else metric.name


def _import_metric(reference: str) -> Metric:
    """Import a custom metric from a reference such as `package.module:cost`."""
    from errfold.custom_metric import Metric

    if "" not in sys.path:  # as with `python -m`
        sys.path.append("")
    prefixes, target = split_prefixes(reference)
    while prefixes and not importlib.util.find_spec(re.split("[.:]", target)[0] or "_"):
        target = prefixes.pop() + target  # the module's own name starts like a prefix
    try:
        metric = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise InputError(
            "the metric {reference!r} cannot be imported: {error}", reference=reference, error=error
        ) from None
    if not isinstance(metric, Metric):
        raise InputError(
            "{reference!r} must be an errfold.Metric, got {name__}",
            reference=reference,
            name__=type(metric).__name__,
        )
    prefixed = find_custom_metric("".join(prefixes) + metric.name, {metric.name: metric})
    assert isinstance(prefixed, Metric)
    return prefixed
