"""The section of a page that shows each model's overall scores."""

import math

from errfold.metrics.registry import get_metadata
from errfold.output.frames import get_metric_names
from errfold.report.analysis import Analysis
from errfold.report.document import Block, Cell, Paragraph, Section, Table
from errfold.report.leaderboard import Leaderboard
from errfold.report.text import (
    count_nouns,
    format_number,
    format_p_value,
    format_percent,
    join_words,
    shorten_text,
)


def build_leaderboard_section(leaderboard: Leaderboard, analysis: Analysis | None) -> Section:
    names = [shorten_text(name) for name in leaderboard.models]
    metrics = get_metric_names(leaderboard.columns)
    has_names = len(names) > 1
    rows = []
    for model in leaderboard.rank_models().tolist():
        cells = [_build_score_cell(leaderboard, metric, model) for metric in metrics]
        name = Cell(names[model], ["baseline"] if model == leaderboard.baseline else [])
        rows.append([name, *cells] if has_names else cells)
    headers = ["model"] * has_names + [shorten_text(metric) for metric in metrics]

    sentences = []
    averaged = [shorten_text(metric) for metric in metrics if leaderboard.is_averaged(metric)]
    if averaged:
        sentences.append(
            f"Each series is scored by itself, and {join_words(averaged)} "
            f"{'is' if len(averaged) == 1 else 'are'} averaged over series. Every other MAE and "
            "RMSE on this page is pooled over pairs, so it is not comparable."
        )
    if has_names and (values := leaderboard.main_metric):
        sentences.append(f"Models are ranked by {values.name}.")
    if any(f"{metric}_low" in leaderboard.columns for metric in metrics):
        level = 100 * (leaderboard.options.confidence or 0)
        sentences.append(f"Ranges are {level:g}% confidence intervals.")
    if any(f"{metric}_skill" in leaderboard.columns for metric in metrics):
        sentences.append("Skill is the share of the baseline's error that a model removes.")
    blocks: list[Block] = [Table(headers, rows, range(has_names), wraps=True)]
    if sentences:
        blocks.insert(0, Paragraph(" ".join(sentences)))
    if analysis and analysis.outlier_count:
        blocks.append(_build_outlier_table(leaderboard, analysis))
    return Section("leaderboard", "Leaderboard" if has_names else "Scores", blocks)


def _build_score_cell(leaderboard: Leaderboard, metric: str, model: int) -> Cell:
    def get_value(suffix: str) -> float:
        return leaderboard.get_value(metric + suffix, model)

    is_baseline = model == leaderboard.baseline
    if metric.startswith("win_rate_"):
        return Cell("" if is_baseline else format_percent(get_value("")))
    notes = []
    low, high = get_value("_low"), get_value("_high")
    if math.isfinite(low):
        if metadata := get_metadata(metric):  # a symmetric interval can pass the bounds
            low, high = max(low, metadata.minimum), min(high, metadata.maximum)
        notes.append(f"{format_number(low, 4)} to {format_number(high, 4)}")
    if math.isfinite(get_value("_skill")) and not is_baseline:
        notes.append(f"skill {format_percent(get_value('_skill'))}")
    if math.isfinite(get_value("_p")):
        notes.append(format_p_value(get_value("_p")))
    return Cell(format_number(get_value(""), 4), notes)


def _build_outlier_table(leaderboard: Leaderboard, analysis: Analysis) -> Table:
    has_names = len(leaderboard.models) > 1
    before, after = analysis.total.pool(), analysis.regular_total.pool()
    rows = []
    for model in leaderboard.rank_models().tolist():
        cells = [Cell(shorten_text(leaderboard.models[model]))] if has_names else []
        for scores in (before.mae, after.mae, before.rmse, after.rmse):
            cells.append(Cell(format_number(scores[model], 4)))
        rows.append(cells)
    headers = ["model"] * has_names + ["MAE", "MAE without", "RMSE", "RMSE without"]
    outliers = count_nouns(analysis.outlier_count, "outlier")
    caption = f"Pooled over all pairs, with and without the {outliers}"
    return Table(headers, rows, range(has_names), caption=caption, wraps=True)
