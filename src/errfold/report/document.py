"""A report's page as plain data, and its HTML and Markdown forms. Every string in it is text."""

from __future__ import annotations

import dataclasses
import functools
import importlib.resources
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from errfold.runtime.libraries import import_optional
from errfold.version import __version__

if TYPE_CHECKING:
    from jinja2 import Template

MARKER = "<!-- errfold report -->"  # near the start of a file in either format

# An underscore between two letters or digits never starts emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$#!@]|:(?=\S)|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
_MARKDOWN_BLOCK_START = re.compile(r"^(\s*\d*)([-+=.)])(?=\s|$)")


@dataclasses.dataclass
class Cell:
    text: str
    notes: list[str] = dataclasses.field(default_factory=list)  # in smaller type
    bar: float | None = None  # its length, from 0 to 1


@dataclasses.dataclass
class Table:
    headers: list[str]
    rows: list[list[Cell]]
    label_columns: range = range(1)  # these hold labels, and the others numbers
    highlighted_rows: frozenset[int] = frozenset()
    caption: str = ""
    wraps: bool = False  # on a narrow screen, a row's cells wrap, each under its header
    kind = "table"


@dataclasses.dataclass
class Chart:
    title: str
    draw: Callable[[], str]  # returns SVG; it is not called for Markdown


@dataclasses.dataclass
class Charts:
    charts: list[Chart]
    legend: list[tuple[str, str]]  # each model's name and colour
    substitute: Table | None = None  # for Markdown, which has no pictures
    kind = "charts"


@dataclasses.dataclass
class Paragraph:
    text: str
    kind = "paragraph"


type Block = Table | Charts | Paragraph


@dataclasses.dataclass
class Section:
    anchor: str
    title: str
    blocks: Sequence[Block]


@dataclasses.dataclass
class Statement:
    headline: str
    detail: str
    anchor: str | None = None
    is_neutral: bool = True  # it points to no fault


@dataclasses.dataclass
class Document:
    summary: str
    statements: list[Statement]
    sections: list[Section]


def render_html(document: Document, is_fragment: bool = False) -> str:
    """With `is_fragment`, return one element that leaves the rest of a notebook's page alone."""
    return _load_template().render(
        document=document, is_fragment=is_fragment, marker=MARKER, version=__version__
    )


@functools.cache
def _load_template() -> Template:
    jinja = import_optional("jinja2", "plot")
    environment = jinja.Environment(
        autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = importlib.resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    template: Template = environment.from_string(source)
    return template


def render_markdown(document: Document) -> str:
    findings = []
    for statement in document.statements:
        line = f"- **{_escape(statement.headline)}** {_escape(statement.detail)}"
        findings.append(line.rstrip())
    parts = [MARKER, "# Error report", _escape(document.summary), "\n".join(findings)]
    for section in document.sections:
        parts += [f"## {_escape(section.title)}", *map(_render_block, section.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _render_block(block: Block) -> str:
    if isinstance(block, Paragraph):
        return _escape(block.text)
    table = block.substitute if isinstance(block, Charts) else block
    if table is None:
        return ""
    alignments = []
    for column in range(len(table.headers)):
        alignments.append("---" if column in table.label_columns else "---:")
    lines = [list(map(_escape, table.headers)), alignments]
    for index, row in enumerate(table.rows):
        texts = []
        for cell in row:
            text = _escape(f"{cell.text} ({'; '.join(cell.notes)})" if cell.notes else cell.text)
            is_bold = index in table.highlighted_rows and text.strip()
            texts.append(f"**{text.strip()}**" if is_bold else text)
        lines.append(texts)
    caption = f"### {_escape(table.caption)}\n\n" if table.caption else ""
    return caption + "\n".join(f"| {' | '.join(texts)} |" for texts in lines)


def _escape(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKDOWN_BLOCK_START.sub(r"\1\\\2", _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text))
