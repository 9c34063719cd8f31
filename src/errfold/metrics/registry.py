"""Looking up a metric by its name."""

import math
import re
from collections.abc import Mapping

from errfold.errors import InputError, create_unknown_name_error
from errfold.metrics import agreement, errors, events, losses, probabilistic
from errfold.metrics.definition import Definition, Family, Metadata, Percentile
from errfold.metrics.prefixes import PREFIXES, split_prefixes

DEFAULT_METRICS = ("bias", "mae", "rmse", "smape")

_ENTRIES: list[Definition | Family] = [
    *errors.METRICS,
    *agreement.METRICS,
    *losses.METRICS,
    *events.METRICS,
    *probabilistic.METRICS,
]
DEFINITIONS = {entry.name: entry for entry in _ENTRIES if isinstance(entry, Definition)}
FAMILIES = {entry.name: entry for entry in _ENTRIES if isinstance(entry, Family)}
# The `best` of the most recent custom metric of each name, since a frame holds only the name.
CUSTOM_BESTS: dict[str, float | None] = {}

_PERCENTILE_EXAMPLES = ("medae", "p90ae", "medae_approx", "p90ae_approx")
_PERCENTILE_PATTERN = re.compile(r"(?:med|p(?P<percent>\d+(?:\.\d+)?))ae(?P<approx>_approx)?")
_FAMILY_PATTERN = re.compile(
    r"(?P<family>[a-z_]+)_(?P<parameter>-?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)"
)


def list_metrics() -> dict[str, Metadata]:
    """Return the metadata of every public metric, with one example of each family."""
    metadata_by_name = {}
    for entry in (*_ENTRIES, *(get_metric(name, {}) for name in _PERCENTILE_EXAMPLES)):
        if entry.metadata is not None:  # only the private metrics have none
            name = entry.example_name if isinstance(entry, Family) else entry.name
            metadata_by_name[name] = entry.metadata
    return metadata_by_name


def get_metadata(name: str) -> Metadata | None:
    """Return the metadata of a built-in metric or of its family, or None for any other name."""
    try:
        metric = get_metric(name, {})
    except ValueError:
        return None
    for prefix in split_prefixes(name)[0]:
        if not PREFIXES[prefix].keeps_unit:
            return PREFIXES[prefix].metadata
    metric = metric.base or metric
    if metric.metadata is not None:
        return metric.metadata
    family = FAMILIES.get(metric.name.rpartition("_")[0])
    return None if family is None else family.metadata


def list_summed_names() -> list[str]:
    """List the names of the public summed metrics, with one example of each family."""
    names = [name for name in DEFINITIONS if not name.startswith("_")]
    return names + [family.example_name for family in FAMILIES.values()]


def get_metric(metric: object, custom_metrics: Mapping[str, Definition]) -> Definition | Percentile:
    """Resolve one item of `metrics`. Prefixes also apply to `custom_metrics`."""
    metric = getattr(metric, "definition", metric)  # functions such as errfold.mae have one
    if isinstance(metric, Definition | Percentile):
        return metric
    if not isinstance(metric, str):
        advice = ": wrap a function of (y, p) in errfold.Metric" if callable(metric) else ""
        raise InputError("unknown metric {metric:.60}{advice}", metric=repr(metric), advice=advice)

    prefixes, name = split_prefixes(metric)
    if prefixes and (custom_metric := find_custom_metric(metric, custom_metrics)):
        return custom_metric
    if definition := _find_definition(name):
        return _apply_prefixes(prefixes, definition)
    if percentile_match := _PERCENTILE_PATTERN.fullmatch(name):
        return _apply_prefixes(prefixes, _build_percentile(percentile_match))
    if name in FAMILIES:
        raise InputError(
            "{name} needs a number in its name, as in {example}",
            name=name,
            example=FAMILIES[name].example_name,
        )
    known_names = ["".join(prefixes) + known_name for known_name in list_summed_names()]
    raise create_unknown_name_error("metric", metric, [*known_names, *_PERCENTILE_EXAMPLES])


def find_custom_metric(name: str, custom_metrics: Mapping[str, Definition]) -> Definition | None:
    """Return the one of `custom_metrics` that `name` names after any prefixes, with those."""
    prefixes, rest = split_prefixes(name)
    for count in range(len(prefixes) + 1):  # its own name may start like a prefix
        if base := custom_metrics.get("".join(prefixes[count:]) + rest):
            metric = _apply_prefixes(prefixes[:count], base)
            assert isinstance(metric, Definition)
            if base.name in CUSTOM_BESTS:
                CUSTOM_BESTS[name] = metric.best
            return metric
    return None


def _apply_prefixes(
    prefixes: list[str], metric: Definition | Percentile
) -> Definition | Percentile:
    for prefix in reversed(prefixes):
        metric = PREFIXES[prefix].derive(prefix + metric.name, metric)
    return metric


def _find_definition(name: str) -> Definition | None:
    match = _FAMILY_PATTERN.fullmatch(name)
    if not match or match["family"] not in FAMILIES:
        return DEFINITIONS.get(name)
    family = FAMILIES[match["family"]]
    parameter = float(match["parameter"]) + 0.0  # converts -0.0 to 0.0
    if not (math.isfinite(parameter) and family.is_valid(parameter)):
        raise InputError(
            "invalid metric {name!r}: {constraint}", name=name, constraint=family.constraint
        )
    return family.build_definition(name, parameter)


def _build_percentile(match: re.Match[str]) -> Percentile:
    name = match[0]
    fraction = float(f"{match['percent'] or 50}e-2")  # rounded once, like the literal 0.999
    if fraction > 1:
        raise InputError("the percentile in {name!r} must be between 0 and 100", name=name)
    return Percentile(name, fraction, is_median=not match["percent"], exact=not match["approx"])
