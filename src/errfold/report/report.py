"""`Report`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from errfold.errors import InputError, warn_caller
from errfold.metrics.plan import Plan
from errfold.report.analysis import Analysis, Calibration
from errfold.report.document import Document, render_html, render_markdown
from errfold.report.findings import list_findings, merge_findings
from errfold.report.frames import Frames, build_tables
from errfold.report.leaderboard import Leaderboard
from errfold.report.sections import PageBuilder
from errfold.report.text import shorten_text
from errfold.runtime.atomic_files import replace_atomically
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    from errfold.report.frames import Frame

_DEFAULT_WORST_COUNT = 10
_RENDERERS = {".html": render_html, ".htm": render_html, ".md": render_markdown}


class Report:
    """What `build_report` and `build_table_report` return. A notebook shows it as a page.

    >>> import errfold as ef
    >>> report = ef.build_report([1, 5, 2], [0, 2, 2], by={"store": ["a", "b", "b"]})
    >>> report.tables["by_store"][["store", "error_share"]]
      store  error_share
    0     b          0.9
    1     a          0.1
    """

    def __init__(
        self, document: Document, findings: Sequence[str], tables: Frames, inputs: Sequence[str]
    ) -> None:
        self._document = document
        self._findings = tuple(findings)
        self._tables = tables
        self._inputs = [os.path.abspath(path) for path in inputs]

    @property
    def findings(self) -> tuple[str, ...]:
        """The statements that lead the page. One model has none if nothing stands out.

        >>> import errfold as ef
        >>> ef.build_report([1, 5, 2], [0, 2, 2]).findings
        ()
        """
        return self._findings

    @property
    def tables(self) -> Mapping[str, Frame]:
        """The numbers behind the page, with every group and model, as frames.

        For a table, they are of the library that `evaluate_table` returns. For arrays, they are of
        pandas, or of Polars if pandas is not installed.

        >>> import errfold as ef
        >>> list(ef.build_report([1, 5, 2], [0, 2, 2], by={"store": ["a", "b", "b"]}).tables)
        ['leaderboard', 'worst', 'by_store', 'by_size']
        """
        return self._tables

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file. A failure leaves the previous file intact.

        Args:
            path: A file whose name ends in .html, or in .md for Markdown, which has no pictures.
                It must not be one of the report's inputs.

        >>> import os, tempfile
        >>> import errfold as ef
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ef.build_report([1, 5, 2], [0, 2, 2]).save(f"{directory}/review.md")
        ...     os.listdir(directory)
        ['review.md']
        """
        for input_path in filter(os.path.exists, self._inputs):
            if os.path.exists(path) and os.path.samefile(path, input_path):
                raise InputError("the report would overwrite its input {file}", file=input_path)
        content = render_report(self, path)
        with replace_atomically(path) as file:
            file.write(content)

    def __repr__(self) -> str:
        lines = [f"Error report: {self._document.summary}"]
        for statement in self._document.statements:
            lines.append(f"- {statement.headline} {statement.detail}".rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return render_html(self._document, is_fragment=True)


def create_report(
    plan: Plan,
    leaderboard: Leaderboard,
    analysis: Analysis | None,
    calibrations: list[Calibration],
    unit: str | None = None,
    library: str | None = None,
    inputs: Sequence[str] = (),
) -> Report:
    """Assemble a report, and emit the warnings of the leaderboard's call."""
    for warning in leaderboard.warnings:
        warn_caller(warning)
    worst_count = plan.worst or _DEFAULT_WORST_COUNT
    findings = list_findings(leaderboard, analysis, calibrations)
    builder = PageBuilder(leaderboard, analysis, calibrations, findings, plan.worst, unit)
    texts = [str(finding) for finding in merge_findings(findings, leaderboard.models)]
    tables = Frames(build_tables(leaderboard, analysis, calibrations, worst_count), library)
    return Report(builder.build_document(), texts, tables, inputs)


def join_reports(reports: Mapping[str, Report]) -> Report:
    """Return one report, whose findings, sections and tables start with each variable's name."""
    document = Document("", [], [])
    summaries = []
    findings = []
    tables = {}
    inputs = []
    for index, (variable, report) in enumerate(reports.items()):
        prefix = f"{shorten_text(variable)}: "
        summaries.append(prefix + report._document.summary)
        for statement in report._document.statements:
            anchor = statement.anchor and f"{statement.anchor}-{index}"
            headline = prefix + statement.headline
            document.statements.append(replace(statement, headline=headline, anchor=anchor))
        for section in report._document.sections:
            anchor = f"{section.anchor}-{index}"
            document.sections.append(replace(section, title=prefix + section.title, anchor=anchor))
        findings += [prefix + finding for finding in report.findings]
        for name, columns in report._tables.columns_by_table.items():
            tables[f"{variable}/{name}"] = columns
        inputs += report._inputs
    document.summary = "; ".join(summaries)
    return Report(document, findings, Frames(tables, library=None), inputs)


def validate_report_path(path: str | os.PathLike[str]) -> None:
    """Raise unless the extension names a format whose libraries are installed."""
    if Path(path).suffix.lower() not in _RENDERERS:
        raise InputError(
            "the name of a report's file must end in .html or .md, got {name!r}",
            name=os.fspath(path),
        )
    for module in ("jinja2", "matplotlib"):
        import_optional(module, "plot")


def render_report(report: Report, path: str | os.PathLike[str]) -> bytes:
    """Return the content of a file at `path`."""
    validate_report_path(path)
    text = _RENDERERS[Path(path).suffix.lower()](report._document)
    return text.encode(errors="backslashreplace")
