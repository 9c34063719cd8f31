"""The text around a page's sections: the summary, the statements and the notes."""

from collections.abc import Iterator

from errfold.errors import UndefinedSMAPEWarning
from errfold.report.analysis import Analysis
from errfold.report.document import Statement
from errfold.report.findings import Finding, merge_findings
from errfold.report.leaderboard import Leaderboard
from errfold.report.sums import Breakdown
from errfold.report.text import count_nouns, join_words, shorten_text

_MAX_STATEMENTS = 10
_COMPARISONS = ("leaderboard", "regressions")  # the subjects of findings that are no faults
_MAX_NOTE_LENGTH = 1000


def summarize_input(leaderboard: Leaderboard, analysis: Analysis | None) -> str:
    parts = [count_nouns(int(leaderboard.get_value("count", 0)), "pair")]
    if omitted_count := int(leaderboard.get_value("omitted", 0)):
        parts.append(f"{omitted_count:,} omitted")
    if len(leaderboard.models) > 1:
        parts.append(count_nouns(len(leaderboard.models), "model"))
    elif leaderboard.models[0]:
        parts.append(f"model {shorten_text(leaderboard.models[0])}")
    if analysis:
        keys = analysis.list_breakdowns("by", "series", "time", "horizon")
        if keys:
            parts.append("by " + join_words([shorten_text(key.name) for key in keys]))
        if analysis.sample.weights is not None:
            parts.append("weighted")
    return " · ".join(parts)


def list_statements(
    findings: list[Finding], models: list[str], analysis: Analysis | None
) -> list[Statement]:
    statements = []
    findings = merge_findings(findings, models)
    for finding in findings[:_MAX_STATEMENTS]:
        anchor = get_anchor(finding.subject, analysis)
        is_neutral = finding.subject in _COMPARISONS
        statements.append(Statement(finding.headline, finding.detail, anchor, is_neutral))
    if hidden_count := len(findings) - len(statements):
        detail = "Report.findings lists them all."
        statements.append(Statement(f"And {count_nouns(hidden_count, 'more finding')}.", detail))
    if analysis and all(finding.subject in _COMPARISONS for finding in findings):
        detail = "No outlier, bad group, drift or large bias was detected."
        statements.append(Statement("Nothing stands out in the errors.", detail))
    return statements


def get_anchor(subject: str | Breakdown, analysis: Analysis | None) -> str:
    if isinstance(subject, str):
        return subject
    assert analysis is not None
    return f"key-{analysis.breakdowns.index(subject)}"


def iter_notes(
    leaderboard: Leaderboard, analysis: Analysis | None, detailed_model_count: int
) -> Iterator[str]:
    for warning in leaderboard.warnings:
        if not (isinstance(warning, UndefinedSMAPEWarning) and analysis):
            yield f"{shorten_text(str(warning), _MAX_NOTE_LENGTH)}."
    if detailed_model_count < len(leaderboard.models):
        yield (
            f"The details show {detailed_model_count} of the {len(leaderboard.models):,} "
            "models. Report.tables has them all."
        )
    if analysis is None:
        yield "Breakdowns need finite point predictions, or a median, outside a GPU's memory."
        return
    if skipped := int(leaderboard.get_value("count", 0)) - analysis.pair_count:
        yield f"The breakdowns omit {count_nouns(skipped, 'pair')} with NaN or infinity."
    for key in analysis.keys:
        if key.is_dropped:
            name = shorten_text(key.name)
            yield f"{name} has no breakdown: its labels are too many, invalid or absent."
