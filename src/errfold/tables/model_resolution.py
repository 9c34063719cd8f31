"""Resolving the names and patterns in `y_pred` to the columns of a wide table."""

import bisect
import collections
import math
import re
from collections.abc import Hashable, Iterable, Sequence

from errfold.errors import InputError
from errfold.messages import Hint
from errfold.metrics.plan import Plan
from errfold.metrics.terms import Level
from errfold.runtime.patterns import Pattern
from errfold.tables.model_columns import ModelColumns, build_quantile_model
from errfold.tables.table import Table, list_distinct_text, slice_rows

_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
# The suffixes that statsforecast, mlforecast, neuralforecast and TimeGPT add to a model's name.
_QUANTILE_COLUMN = re.compile(
    rf"(?P<model>.*)(?:-median|-(?P<kind>lo|hi|q)-(?P<percent>{_NUMBER})"
    rf"|[-_]ql(?P<level>{_NUMBER})|_q(?P<huber_level>{_NUMBER})_d{_NUMBER})"
)
_TRAILING_NUMBER = re.compile(r"(?<!\d)(\d+(?:[.,]\d+)?)%?$")
_SEPARATORS = re.compile(r"[\s_-]+")
_MAX_LISTED_COLUMNS = 5
_SAMPLE_ROWS = 100
_MAX_SAMPLED_COLUMNS = 100


def resolve_models(
    table: Table, models: list[ModelColumns], reserved: Sequence[Hashable], plan: Plan
) -> list[ModelColumns]:
    """Expand patterns, and add each model's quantile columns. `reserved` columns have other roles.

    Quantile columns are added only if a metric needs them, or the model has no point column.
    """
    if any(isinstance(column, Pattern) for model in models for column in model.columns):
        models = _expand_patterns(table, models, reserved)
    requested_levels = _get_requested_levels(plan)
    needs_quantiles = plan.has_quantiles or bool(requested_levels)
    names = set(table.names)
    quantile_columns = None
    resolved = []
    for model in models:
        has_point = not model.distribution_columns and (
            model.point in names or table.has_column(model.point)
        )
        if not model.distribution_columns and (needs_quantiles or not has_point):
            if quantile_columns is None:
                quantile_columns = _index_quantile_columns(table)
            if pairs := _find_quantiles(table, str(model.point), quantile_columns):
                model = build_quantile_model(model.name, model.point if has_point else None, pairs)
        resolved.append(model)
    if requested_levels and not plan.has_quantiles:
        _validate_point_models(table, resolved, reserved, requested_levels)
    return resolved


def _get_requested_levels(plan: Plan) -> dict[float, str]:
    """Map each level that a metric reads to the name of such a metric."""
    levels = {}
    for metric in plan.summed:
        for term in metric.terms:
            for source in term.given.values():
                if isinstance(source, Level):
                    levels[source.level] = metric.name
    return levels


def _normalize_name(name: Hashable) -> str:
    """Return a key that is equal for all names that a table may take for one column."""
    return _SEPARATORS.sub("", str(name)).casefold()


def _list_unused_columns(table: Table, used: Iterable[Hashable]) -> list[Hashable]:
    used_by_key = collections.defaultdict(list)
    for name in used:
        used_by_key[_normalize_name(name)].append(name)
    unused = []
    for column in table.list_all_columns():
        similar = used_by_key.get(_normalize_name(column), [])
        if column not in similar and not any(
            table.are_same_column(column, name) for name in similar
        ):
            unused.append(column)
    return unused


def _expand_patterns(
    table: Table, models: list[ModelColumns], reserved: Sequence[Hashable]
) -> list[ModelColumns]:
    # A column that matches only in a later file is reported as absent from the first file.
    available = dict.fromkeys(_list_unused_columns(table, reserved))
    is_csv = all(map(table.is_text, table.names))

    def match_columns(name: Hashable) -> Sequence[Hashable]:
        if not isinstance(name, Pattern) or name in available:
            return [name]
        return name.filter_names(available, get_variants=_list_header_variants if is_csv else None)

    expanded = {}
    for model in models:
        if model.distribution_columns:
            columns = [
                column for name in model.distribution_columns for column in match_columns(name)
            ]
            expanded[model.name] = model._replace(
                distribution_columns=tuple(dict.fromkeys(columns))
            )
            continue
        for column in match_columns(model.point):
            # A column such as ets-lo-80 belongs to its model, unless it is requested by name.
            name = column if column == model.point else _get_model_name(str(column))
            expanded[name] = ModelColumns(name, name)
    return list(expanded.values())


def _get_model_name(column: str) -> str:
    match = _QUANTILE_COLUMN.fullmatch(column)
    return match["model"] if match else column


def _list_header_variants(header: str) -> list[str]:
    """Return a CSV header with each separator between its words, since a pattern may use any."""
    model = _get_model_name(header)
    suffix = header[len(model) :]
    return [header, *(_SEPARATORS.sub(separator, model) + suffix for separator in " _-")]


def _index_quantile_columns(table: Table) -> dict[str, list[re.Match[str]]]:
    """Group the columns that have a quantile suffix by their normalized model name."""
    matches = collections.defaultdict(list)
    for column in table.list_all_columns():
        if match := _QUANTILE_COLUMN.fullmatch(str(column)):
            matches[_normalize_name(match["model"])].append(match)
    return matches


def _find_quantiles(
    table: Table, model_name: str, quantile_columns: dict[str, list[re.Match[str]]]
) -> list[tuple[float, str]]:
    """Return the level and the name of each of a model's quantile columns."""
    pairs = []
    interval_medians = {}
    for match in quantile_columns.get(_normalize_name(model_name), []):
        if match["model"] != model_name and not table.are_same_column(match["model"], model_name):
            continue
        level = _parse_level(match)
        if level == 0.5 and match["kind"] in ("lo", "hi"):
            interval_medians[match["kind"]] = match.string
        else:
            pairs.append((level, match.string))
    # Both ends of the 0% interval are the median, so they count once, and only if it is absent.
    if interval_medians and all(level != 0.5 for level, _ in pairs):
        pairs.append((0.5, interval_medians.get("lo") or interval_medians["hi"]))
    return pairs


def _parse_level(match: re.Match[str]) -> float:
    if match["kind"] == "lo":
        return (100 - float(match["percent"])) / 200
    if match["kind"] == "hi":
        return (100 + float(match["percent"])) / 200
    if match["kind"] == "q":
        return float(match["percent"]) / 100
    return float(match["level"] or match["huber_level"] or 0.5)


def _validate_point_models(
    table: Table,
    models: list[ModelColumns],
    reserved: Sequence[Hashable],
    requested_levels: dict[float, str],
) -> None:
    """Raise if a point column would be scored as a quantile that an unused column may hold.

    Such a column's name extends the model's name, or ends with the requested level.
    """
    point_models = [model for model in models if not model.distribution_columns]
    if not point_models:
        return
    used = [*reserved, *(column for model in models for column in model.columns)]
    unused_columns = _list_unused_columns(table, used)
    _validate_no_level_column(table, unused_columns, requested_levels)
    unused = [str(column) for column in unused_columns]
    # A column with a known suffix belongs to another model.
    unused = [column for column in unused if not _QUANTILE_COLUMN.fullmatch(column)]
    unused.sort(key=str.casefold)
    for level, metric in requested_levels.items():
        level_columns = [column for column in unused if _ends_with_level(column, level)]
        for model in point_models:
            name = str(model.point)
            if _ends_with_level(name, level):
                continue
            candidates = level_columns or _find_extended_names(name, unused)
            if candidates and table.has_column(model.point):
                column_list = " or ".join(map(repr, candidates[:_MAX_LISTED_COLUMNS]))
                example = candidates[0] if len(candidates) == 1 else "COLUMN"
                hint = Hint(
                    python=f"{{{model.name!r}: {{{level:.10g}: {example!r}}}}}",
                    command=f"--pred {example!r} --levels {level:.10g}",
                )
                raise InputError(
                    "{metric} would score the point column {name!r}, but the quantile may be in "
                    "column {column_list}: map the level to its column, which may be {name!r} "
                    "itself, as in {hint}",
                    metric=metric,
                    name=name,
                    column_list=column_list,
                    hint=hint,
                )


def _validate_no_level_column(
    table: Table, unused_columns: list[Hashable], requested_levels: dict[float, str]
) -> None:
    """Raise if an unused column holds the levels of a long table, whose rows are not points."""
    counts = collections.Counter(table.names)
    names = [name for name in unused_columns if counts[name] == 1][:_MAX_SAMPLED_COLUMNS]
    if not names:
        return
    for name, column in table.head(names).items():
        try:
            texts = list_distinct_text(slice_rows(column, slice(0, _SAMPLE_ROWS)))
            levels = {round(float(text.replace(",", ".")), 6) for text in texts if text != "NA"}
        except ValueError:
            continue
        # Central intervals make levels symmetric, unlike other fractions such as discounts.
        mirrored = {round(1 - level, 6) for level in levels if 0 < level < 1}
        if len(levels) < 2 or levels != mirrored:
            continue
        for level, metric in requested_levels.items():
            if round(level, 6) in levels:
                raise InputError(
                    "{metric} would score every row as a point prediction, but column {name!r} "
                    "seems to hold quantile levels: name it with {quantile=}, or else drop it",
                    metric=metric,
                    name=name,
                )


def _ends_with_level(column: str, level: float) -> bool:
    """Return whether a name ends with `level` as a fraction or a percentage, as 0.9 or p90 do."""
    match = _TRAILING_NUMBER.search(column)
    if match is None:
        return False
    number = float(match[1].replace(",", "."))
    return math.isclose(number, level) or math.isclose(number, 100 * level)


def _find_extended_names(name: str, sorted_columns: list[str]) -> list[str]:
    """Return the columns that consist of `name`, a separator and a suffix, in any case."""
    prefix = name.casefold()
    extended = []
    start = bisect.bisect_right(sorted_columns, prefix, key=str.casefold)
    for index in range(start, len(sorted_columns)):
        column = sorted_columns[index].casefold()
        if not column.startswith(prefix):
            break
        if not column[len(prefix)].isalnum():
            extended.append(sorted_columns[index])
    return extended
