"""The docstrings of the single-metric functions, with their formulas from the registry."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping

from errfold.metrics.definition import NOTATIONS, Definition, Percentile
from errfold.metrics.registry import list_metrics
from errfold.metrics.terms import ENSEMBLE_SUMMARIES, Summary

_LINE_WIDTH = 84
_METADATA = list_metrics()
_NAME_PATTERN = re.compile(r"(?<![.\w])\w+(?:\.\d+)?")  # rmse or pinball_0.9, but not scale.rmse

_POINT_EXAMPLE = "[2, 4, 6, 8], [3, 4, 5, 4]"
_QUANTILE_EXAMPLE = "[10, 3], ef.Quantiles([[4, 6, 8], [4, 6, 8]], [0.1, 0.5, 0.9])"
_ENSEMBLE_EXAMPLE = "[2], ef.Ensemble([[1, 3, 6]])"
_SCALE_EXAMPLE = "ef.naive_scale([1, 3, 5])"

_Y_PRED_DOCS = {
    _POINT_EXAMPLE: "The predictions, in the same shape, or one number for all.",
    _QUANTILE_EXAMPLE: "The predicted `Quantiles`.",
    _ENSEMBLE_EXAMPLE: "The predicted `Ensemble`.",
}


def build_docstring(metric: Definition | Percentile) -> str:
    """Return the docstring of a function such as `errfold.mae`."""
    name = metric.name
    metadata = _METADATA[name]
    data = _select_example_data(metric)
    interpretation = f"Range: {metadata.range} ({metadata.sign})."
    if metric.undefined_if:
        interpretation += f" It is NaN, with a warning, in this case: {metric.undefined_if}."
    arguments = {
        "y_true": "The true values, as a list, an array, a column or the path of an array file.",
        "y_pred": f"{_Y_PRED_DOCS[data]} A mapping from names to these scores several models.",
        "sample_weight": "A weight for each true value. By default, all are equal.",
    }
    call_arguments = "y_true, y_pred"
    if metric.is_scaled:
        arguments["scale"] = "The result of `naive_scale`. It is required."
        call_arguments += f", scale={_SCALE_EXAMPLE}"
    if name == "acc":
        arguments["climatology"] = "The expected value of each pair. It is required."
        call_arguments += ", climatology=4"
    arguments["options"] = (
        "Those of `evaluate`, except `worst`, `confidence`, `baseline` and `horizon`."
    )
    example = [
        "import errfold as ef",
        f"y_true, y_pred = {data}",
        f"round(ef.{name}({call_arguments}), 3)",
    ]
    return _join_paragraphs(
        f"Return the {metric.summary}.",
        _format_formulas([name]),
        _wrap_text(interpretation),
        _format_arguments(arguments),
        "Returns:\n    A float, or with `by`, `axis` or several models, an array.",
        "".join(f">>> {line}\n" for line in example) + str(metadata.example),
    )


def _select_example_data(metric: Definition | Percentile) -> str:
    sources: set[object] = set()
    if isinstance(metric, Definition):
        for term in metric.terms:
            sources.update(term.given.values())
    if sources.intersection(ENSEMBLE_SUMMARIES):
        return _ENSEMBLE_EXAMPLE
    if sources.intersection(Summary):
        return _QUANTILE_EXAMPLE
    return _POINT_EXAMPLE


def add_docstring[Function: Callable[..., object]](
    arguments: Mapping[str, str], *formulas: str, notation: str = ""
) -> Callable[[Function], Function]:
    """Return a decorator that puts formulas and arguments after a docstring's first paragraph.

    Each formula is the name of a metric in the registry, or a literal line with an equals sign.
    `arguments` must describe every parameter of the function.
    """

    def decorate(function: Function) -> Function:
        summary, _, rest = inspect.cleandoc(function.__doc__ or "").partition("\n\n")
        descriptions = {name: arguments[name] for name in inspect.signature(function).parameters}
        formula = _format_formulas(formulas, notation)
        function.__doc__ = _join_paragraphs(summary, formula, _format_arguments(descriptions), rest)
        return function

    return decorate


def _format_formulas(formulas: Iterable[str], notation: str = "") -> str:
    """Format `formulas`, then the metrics that they refer to, then define their symbols."""
    queue = list(formulas)
    lines = []
    for formula in queue:  # the loop appends the references that it finds
        line = f"{formula} = {_METADATA[formula].formula}" if formula in _METADATA else formula
        lines.append(f"    {line}")
        for name in _NAME_PATTERN.findall(line):
            if name in _METADATA and name not in queue:
                queue.append(name)
    text = "\n".join(lines)
    notes = [note for pattern, note in NOTATIONS.items() if re.search(pattern, text)]
    return _join_paragraphs(text, _wrap_text(" ".join(["Here", *notes, notation])))


def _format_arguments(arguments: Mapping[str, str]) -> str:
    lines = (_wrap_text(f"{name}: {text}", " " * 4) for name, text in arguments.items())
    return "\n".join(["Args:", *lines])


@functools.cache  # most paragraphs recur, and this runs at import
def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _LINE_WIDTH, initial_indent=indent, subsequent_indent=2 * indent)


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(texts)
