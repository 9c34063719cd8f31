"""Rewrites api.md from the docstrings, and the tables in metrics.md from the metric registry."""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

import errfold as ef
import errfold.errors
from errfold.api import FUNCTIONS
from errfold.metrics import agreement, errors, events, losses, probabilistic
from errfold.metrics.definition import Definition, Family, Percentile
from errfold.metrics.prefixes import PREFIXES
from errfold.metrics.registry import get_metric, list_metrics

DOCS_DIRECTORY = Path(__file__).parent
LINE_WIDTH = 104

NAMES_BY_SECTION = {
    "Arrays": ["evaluate", "mae", "wrmse", "rank_histogram"],
    "Streams": ["Accumulator", "evaluate_chunks"],
    "Tables": ["evaluate_table", "evaluate_hierarchy"],
    "Reports and plots": ["build_report", "build_table_report", "Report", "plot"],
    "Argument types": ["Quantiles", "Ensemble", "Bins", "Metric", "naive_scale", "open_array"],
    "Result types": ["Result", "Undefined", "WorstPairs", "Scale"],
}
ENTRIES_BY_TABLE = {
    "errors": errors.METRICS,
    "agreement": agreement.METRICS,
    "losses": losses.METRICS,
    "events": events.METRICS,
    "probabilistic": probabilistic.METRICS,
}
API_INTRODUCTION = """\
# API reference

<!-- docs/generate.py writes this page from the docstrings. -->

These names are in `errfold`, and `help(name)` shows an example of each. A parameter without a
description means what it does in [`evaluate`](#evaluate). `errfold.sklearn` and
`errfold.pyinterpolate` keep the signatures of [their originals](extending.md#scikit-learn)."""


def wrap_text(text: str, first_indent: str = "", indent: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()),
        LINE_WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def render_item(names: Iterable[str], description: str, indent: str = "") -> str:
    label = ", ".join(f"`{name}`" for name in names)
    return wrap_text(f"{label}: {description}", f"{indent}- ", f"{indent}  ")


def render_table(rows: list[dict[str, str]]) -> str:
    """Render the columns that have a value in some row."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns)]
    lines += [[row[column] for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


@dataclasses.dataclass
class Docstring:
    """A Google-style docstring, without its example."""

    paragraphs: list[str]
    fields: dict[str, str]  # the arguments and attributes; a key may list several names
    sections: dict[str, str]  # Markdown, by title


def parse_docstring(value: object) -> Docstring:
    text = (inspect.getdoc(value) or "").partition(">>>")[0]
    introduction, *parts = re.split(r"^([A-Z][a-z ]+):\n", text, flags=re.M)
    docstring = Docstring(introduction.strip().split("\n\n"), {}, {})
    for title, rest in zip(parts[::2], parts[1::2], strict=True):
        indented_body, *paragraphs = re.split(r"\n\n(?=\S)", rest.rstrip())
        docstring.paragraphs += paragraphs
        body = textwrap.dedent(indented_body)
        if title in ("Args", "Attributes"):
            for field in re.split(r"\n(?=\S)", body):
                names, _, description = field.partition(": ")
                if " ".join(description.split()) != "As in `evaluate`.":
                    docstring.fields[names] = description
        elif title == "Returns":
            docstring.paragraphs.append(f"The result is {body[0].lower()}{body[1:]}")
        else:
            docstring.sections[title] = body
    return docstring


def format_signature(name: str, function: Callable[..., object]) -> str:
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def render_description(docstring: Docstring) -> str:
    """Join the paragraphs. An indented one is a list of formulas."""
    sentences = []
    for paragraph in docstring.paragraphs:
        if paragraph.startswith(" "):
            formulas = [f"`{line.strip()}`" for line in paragraph.splitlines()]
            paragraph = f"{', '.join(formulas)}."
        sentences.append(paragraph)
    return " ".join(sentences)


def render_fields(docstring: Docstring, indent: str = "") -> list[str]:
    items = []
    for names, description in docstring.fields.items():
        items.append(render_item(names.split(", "), description, indent))
    return items


def render_members(owner: type) -> list[str]:
    items = []
    for name in vars(owner):
        member = getattr(owner, name)
        is_property = isinstance(member, property | functools.cached_property)
        if name.startswith("_") or not (is_property or inspect.isroutine(member)):
            continue
        if ">>>" not in (member.__doc__ or ""):  # every public member has an example
            continue
        docstring = parse_docstring(member)
        label = name if is_property else format_signature(name, member)
        items.append(render_item([label], render_description(docstring)))
        items += render_fields(docstring, " " * 4)
    return items


def render_object(name: str) -> list[str]:
    value = getattr(ef, name)
    docstring = parse_docstring(value)
    blocks = [f"### {name}"]
    is_called_by_users = "Args:" in value.__doc__
    if is_called_by_users:
        blocks.append(f"```text\n{wrap_text(format_signature(name, value), indent='    ')}\n```")
    if name in FUNCTIONS or name == "wrmse":  # metrics.md has the formulas and their notation
        docstring.paragraphs[1:-1] = []
    if name in FUNCTIONS:
        others = ", ".join(f"`{other}`" for other in FUNCTIONS if other != name)
        docstring.paragraphs.append(f"These [metrics](metrics.md) have its signature: {others}.")
    blocks.append(wrap_text(render_description(docstring)))

    items = render_fields(docstring)
    if inspect.isclass(value) and (members := render_members(value)):
        if is_called_by_users:
            blocks += ["\n".join(items), "Its methods are:"]
            items = []
        items += members
    if items:
        blocks.append("\n".join(items))
    for title, body in docstring.sections.items():
        blocks += [f"#### {title}", body]
    return blocks


def render_exceptions() -> str:
    rows = []
    for name, value in vars(errfold.errors).items():
        if not inspect.isclass(value) or name.startswith("_"):
            continue
        if not (name in ef.__all__ or issubclass(value, Warning)):
            continue
        qualified_name = name if name in ef.__all__ else f"errors.{name}"
        bases = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
        base = next(base for base in bases if not base.startswith("_"))
        summary = parse_docstring(value).paragraphs[0]
        rows.append({"class": f"`{qualified_name}`", "base": f"`{base}`", "meaning": summary})
    return render_table(rows)


def render_api_page() -> str:
    blocks = [API_INTRODUCTION]
    for section, names in NAMES_BY_SECTION.items():
        blocks.append(f"## {section}")
        for name in names:
            blocks += render_object(name)
    blocks += ["## Exception and warning classes", render_exceptions()]
    return "\n\n".join(blocks) + "\n"


def describe_metric(name: str) -> dict[str, str]:
    metadata = list_metrics()[name]
    metric = get_metric(name, {})
    bounds = []
    for term in metric.terms if isinstance(metric, Definition) else ():
        for bound in term.domain:
            if bound.argument in ("y", "p"):
                bounds.append(f"{bound.argument} {bound}")
    return {
        "name": f"`{name}`",
        "meaning": metric.summary if name in FUNCTIONS else "",
        "formula": f"`{metadata.formula}`",
        "best": "" if metric.best is None else f"{metric.best:g}",
        "domain": ", ".join(bounds),
        "undefined for": metric.undefined_if,
    }


def render_metric_table(table: str) -> str:
    if table == "prefixes":
        rows = []
        for name, prefix in PREFIXES.items():
            rows.append({"name": f"`{name}mae`", "meaning": prefix.metadata.formula})
        return render_table(rows)
    if table == "percentiles":
        names = [name for name in list_metrics() if isinstance(get_metric(name, {}), Percentile)]
    else:
        names = []
        for entry in ENTRIES_BY_TABLE[table]:
            if entry.metadata is not None:
                names.append(entry.example_name if isinstance(entry, Family) else entry.name)
    return render_table([describe_metric(name) for name in names])


def render_metrics_page() -> str:
    """Return metrics.md, with a new table after each marker."""
    return re.sub(
        r"^(<!-- docs/generate.py writes the table: (\w+) -->\n)(?:\n(?:\|.*\n)+)?",
        lambda match: f"{match[1]}\n{render_metric_table(match[2])}\n",
        (DOCS_DIRECTORY / "metrics.md").read_text("utf-8"),
        flags=re.M,
    )


def render_pages() -> dict[str, str]:
    return {"api.md": render_api_page(), "metrics.md": render_metrics_page()}


if __name__ == "__main__":
    for file_name, text in render_pages().items():
        (DOCS_DIRECTORY / file_name).write_text(text, "utf-8")
