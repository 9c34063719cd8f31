"""Laying out what a report has found as the sections of a page."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import UndefinedSMAPEWarning
from errfold.report import charts
from errfold.report.analysis import Analysis, Calibration
from errfold.report.document import Block, Cell, Chart, Charts, Document, Paragraph, Section, Table
from errfold.report.findings import Finding, rank_regressions
from errfold.report.leaderboard import Leaderboard
from errfold.report.leaderboard_section import build_leaderboard_section
from errfold.report.overview import get_anchor, iter_notes, list_statements, summarize_input
from errfold.report.pairs import Floats
from errfold.report.sums import Breakdown, Sums, divide
from errfold.report.text import (
    count_nouns,
    format_key_labels,
    format_number,
    format_percent,
    shorten_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DETAILED_MODELS = len(charts.COLOURS)
_ROWS_FOR_ONE_MODEL = 10  # in a ranking
_ROWS_FOR_SEVERAL_MODELS = 5
_MAX_UNDEFINED_INDICES = 20
_MAX_CHART_POINTS = 400
_MAX_SUBSTITUTE_ROWS = 10
_MIN_GROUPS_FOR_CHART = 4
_PERCENTILES = (1, 10, 50, 90, 99)


class PageBuilder:
    def __init__(
        self,
        leaderboard: Leaderboard,
        analysis: Analysis | None,
        calibrations: list[Calibration],
        findings: list[Finding],
        worst_count: int | None,
        unit: str | None,
    ) -> None:
        self._leaderboard = leaderboard
        self._analysis = analysis
        self._calibrations = calibrations
        self._findings = findings
        has_one_model = len(leaderboard.models) == 1
        self._row_count = _ROWS_FOR_ONE_MODEL if has_one_model else _ROWS_FOR_SEVERAL_MODELS
        self._worst_count = worst_count or self._row_count
        self._unit = f" ({shorten_text(unit)})" if unit else ""
        self._names = [shorten_text(name) for name in leaderboard.models]
        self._models = self._select_models()
        self._colours = dict(zip(self._models, charts.COLOURS, strict=False))

    def build_document(self) -> Document:
        sections = [build_leaderboard_section(self._leaderboard, self._analysis)]
        if analysis := self._analysis:
            sections.append(self._build_worst(analysis))
            flagged = [finding.subject for finding in self._findings]
            keys = [*analysis.key_breakdowns, *analysis.list_breakdowns("row")]
            keys.sort(key=lambda key: not any(key is subject for subject in flagged))
            sections += [self._build_key(analysis, key) for key in keys if len(key.sums) > 1]
            sections += self._build_regressions(analysis)
            for breakdown in analysis.list_breakdowns("size"):
                sections += [self._build_sizes(analysis, breakdown), self._build_spread(analysis)]
        if self._calibrations:
            sections.append(self._build_calibration())
        if notes := [*iter_notes(self._leaderboard, self._analysis, len(self._models))]:
            sections.append(Section("notes", "Notes", [Paragraph(note) for note in notes]))
        for section in sections:
            _scale_bars(section)
        statements = list_statements(self._findings, self._leaderboard.models, self._analysis)
        return Document(summarize_input(self._leaderboard, self._analysis), statements, sections)

    def _select_models(self) -> list[int]:
        """Return the models to show in detail: the best, the baseline, and those with findings."""
        ranking = self._leaderboard.rank_models().tolist()
        flagged = [item.model for item in self._findings if item.subject != "regressions"]
        candidates = dict.fromkeys([ranking[0], self._leaderboard.baseline, *flagged, *ranking])
        selected = [model for model in candidates if model is not None][:_MAX_DETAILED_MODELS]
        return [model for model in ranking if model in selected]

    def _get_caption(self, model: int) -> str:
        return self._names[model] if len(self._names) > 1 else ""

    def _build_worst(self, analysis: Analysis) -> Section:
        weighted = "" if analysis.sample.weights is None else "weighted "
        text = f"These pairs have the largest {weighted}squared errors. Indices count from 0."
        if analysis.outlier_count:
            text += (
                f" The outliers, {analysis.outlier_count:,} in all, are highlighted. The "
                "breakdowns below leave them out, so that they hide nothing else."
            )
        blocks: list[Block] = [Paragraph(text)]
        keys = {}
        for index, key in enumerate(analysis.keys):
            if not key.is_dropped and len(set(key.names)) == 1:  # each column is a key too
                keys[index] = key
        headers = ["index", *(shorten_text(key.name) for key in keys.values())]
        for model in self._models:
            ranked = analysis.worst[model]
            pairs = ranked.pairs.take(np.arange(min(self._worst_count, len(ranked.pairs))))
            columns = [[Cell(str(index)) for index in pairs.indices]]
            for index, key in keys.items():
                columns.append([*map(Cell, format_key_labels(key.decode(pairs.groups[index])))])
            for values in (pairs.truth, pairs.predictions[model]):
                columns.append([Cell(format_number(value, 5)) for value in values])
            columns.append(_build_share_column(ranked.error_shares[: len(pairs)]))
            table = Table(
                [*headers, "true", "predicted", "share of error"],
                _transpose(columns),
                range(len(headers)),
                frozenset(range(ranked.outlier_count)),
                self._get_caption(model),
            )
            blocks.append(table)
        for warning in self._leaderboard.warnings:
            if isinstance(warning, UndefinedSMAPEWarning):
                blocks.append(Paragraph(_describe_undefined_pairs(warning)))
        return Section("worst", "Worst pairs", blocks)

    def _build_key(self, analysis: Analysis, breakdown: Breakdown) -> Section:
        name = shorten_text(breakdown.name)
        blocks: list[Block] = []
        if breakdown.role == "row":
            text = "Each point is a block of consecutive rows, which shows a drift if the rows are "
            blocks.append(Paragraph(f"{text}in time order.{_describe_bins(analysis)}"))
        if self._needs_charts(breakdown):
            blocks.append(self._build_ordered_charts(breakdown))
        flagged = {}
        for finding in self._findings:
            if finding.subject is breakdown and finding.groups is not None:
                flagged[finding.model] = finding.groups
        if breakdown.role in ("by", "series", "series_column") or flagged:
            group_count = len(breakdown.sums)
            text = "The groups are ranked by their share of the squared error."
            if group_count > self._row_count:
                text += f" These are the worst {self._row_count} of {group_count:,}."
            blocks.append(Paragraph(text))
            for model in self._models:
                bad_groups = flagged.get(model, np.zeros(0, np.intp))
                blocks.append(self._build_group_table(breakdown, model, bad_groups))
        title = "Along the rows" if breakdown.role == "row" else f"By {name}"
        return Section(get_anchor(breakdown, analysis), title, blocks)

    def _needs_charts(self, breakdown: Breakdown) -> bool:
        """Many numbers without a trend are probably identifiers, whose order means nothing."""
        key = breakdown.ordered_key
        if key is None:
            return False
        if breakdown.role != "by" or _MIN_GROUPS_FOR_CHART <= len(key) <= _MAX_CHART_POINTS:
            return True
        has_trend = any(
            item.subject is breakdown and item.groups is None for item in self._findings
        )
        return has_trend or (key.is_date and len(key) >= _MIN_GROUPS_FOR_CHART)

    def _build_group_table(
        self, breakdown: Breakdown, model: int, bad_groups: NDArray[np.intp]
    ) -> Table:
        """A bad group is listed even if it is too small to have a large share."""
        sums = breakdown.regular_sums.select_model(model)
        ranking = np.argsort(-sums.squared_error, kind="stable")
        is_shown = np.isin(ranking, bad_groups[: self._row_count])
        is_shown[np.flatnonzero(~is_shown)[: self._row_count - is_shown.sum()]] = True
        groups = ranking[is_shown]
        columns = [
            [*map(Cell, breakdown.format_labels(groups))],
            _build_share_column(sums.error_share[groups]),
            _build_share_column(sums.row_share[groups]),
        ]
        for values in (sums.bias, sums.mae, sums.rmse):
            columns.append([Cell(format_number(value)) for value in values[groups]])
        return Table(
            [
                shorten_text(breakdown.name),
                "share of error",
                "share of rows",
                "bias",
                "MAE",
                "RMSE",
            ],
            _transpose(columns),
            highlighted_rows=frozenset(np.flatnonzero(np.isin(groups, bad_groups)).tolist()),
            caption=self._get_caption(model),
        )

    def _build_ordered_charts(self, breakdown: Breakdown) -> Charts:
        key = breakdown.ordered_key
        assert key is not None and key.positions is not None
        starts = breakdown.split_blocks(_MAX_CHART_POINTS)
        stops = np.append(starts[1:], len(key))
        draw = functools.partial(
            charts.draw_along_key, key=key, positions=key.positions[(starts + stops - 1) // 2]
        )
        sums = breakdown.add_blocks(starts)

        starts = breakdown.split_blocks(_MAX_SUBSTITUTE_ROWS)
        header = shorten_text(breakdown.name)
        if len(starts) < len(key):
            header = f"from {header}"
        substitute = self._build_bin_table(
            header, breakdown.format_labels(starts), breakdown.add_blocks(starts)
        )
        suffix = "" if len(sums) == len(key) else f", in {len(sums)} blocks"
        return self._build_error_charts(draw, sums, substitute, suffix)

    def _build_error_charts(
        self, draw: Callable[..., None], sums: Sums, substitute: Table, suffix: str = ""
    ) -> Charts:
        pictures = []
        for title, values in (("Bias", sums.bias), ("MAE", sums.mae)):
            traces = {colour: values[:, model] for model, colour in self._colours.items()}
            title += self._unit + suffix
            pictures.append(_create_chart(title, functools.partial(draw, traces=traces)))
        return Charts(pictures, self._list_legend(), substitute)

    def _build_bin_table(self, header: str, labels: list[str], sums: Sums) -> Table:
        headers = [header, "share of rows"]
        columns = [[*map(Cell, labels)], [Cell(format_percent(x)) for x in sums.row_share[:, 0]]]
        for title, values in (("bias", sums.bias), ("MAE", sums.mae)):
            for model in self._models:
                headers.append(f"{self._get_caption(model)} {title}".strip())
                columns.append([Cell(format_number(value)) for value in values[:, model]])
        return Table(headers, _transpose(columns))

    def _list_legend(self) -> list[tuple[str, str]]:
        if len(self._names) == 1:
            return []
        return [(self._names[model], colour) for model, colour in self._colours.items()]

    def _build_regressions(self, analysis: Analysis) -> Iterator[Section]:
        baseline = self._leaderboard.baseline
        if baseline is None:
            return
        for series in analysis.list_breakdowns("series"):
            text = f"These series have a higher MAE than with {self._names[baseline]}, and are "
            text += "ranked by the absolute error that they add, with any outliers."
            tables: list[Block] = []
            for model in self._models:
                worse = rank_regressions(series, model, baseline)
                groups = worse[: self._row_count]
                before, after = series.sums.mae[groups, baseline], series.sums.mae[groups, model]
                columns = [
                    [*map(Cell, series.format_labels(groups))],
                    [Cell(f"{count:,.0f}") for count in series.sums.count[groups, model]],
                    [Cell(format_number(value)) for value in before],
                    [Cell(format_number(value)) for value in after],
                    [Cell(format_number(ratio)) for ratio in divide(after, before)],
                ]
                headers = [shorten_text(series.name), "pairs", "baseline's MAE", "MAE", "ratio"]
                caption = f"{self._names[model]}: {len(worse):,} of {len(series.sums):,} series"
                if len(worse):
                    tables.append(Table(headers, _transpose(columns), caption=caption))
            blocks = [Paragraph(text if tables else "No series got worse."), *tables]
            yield Section("regressions", "Worse than the baseline", blocks)

    def _build_sizes(self, analysis: Analysis, breakdown: Breakdown) -> Section:
        labels = breakdown.format_labels(np.arange(len(breakdown.sums)))
        text = (
            "Each bin holds about a tenth of the true values, unless many are equal. Where the "
            "truth is noisy, even a good model is too high in the lowest bins and too low in the "
            f"highest.{_describe_bins(analysis)}"
        )
        draw = functools.partial(charts.draw_along_bins, labels=labels)
        substitute = self._build_bin_table("true value", labels, breakdown.sums)
        pictures = self._build_error_charts(draw, breakdown.sums, substitute)
        return Section("size", "By the size of the truth", [Paragraph(text), pictures])

    def _build_spread(self, analysis: Analysis) -> Section:
        sample = analysis.sample
        errors = {}
        rows = []
        for model, colour in self._colours.items():
            errors[colour] = sample.truth - sample.predictions[model]
            percentiles = _compute_percentiles(errors[colour], sample.weights)
            cells = [Cell(format_number(value)) for value in percentiles]
            rows.append([Cell(self._get_caption(model) or "error"), *cells])
        draw_histograms = functools.partial(
            charts.draw_histograms,
            errors=errors,
            weights=sample.weights,
            title=f"true value minus prediction{self._unit}",
        )
        pictures = [_create_chart("Errors", draw_histograms)]
        for model, colour in self._colours.items():
            draw_density = functools.partial(
                charts.draw_density,
                truth=sample.truth,
                predictions=sample.predictions[model],
                weights=sample.weights,
                colour=colour,
                unit=self._unit,
            )
            title = ": ".join(filter(None, ["Predicted against true", self._get_caption(model)]))
            pictures.append(_create_chart(title, draw_density))
        blocks: list[Block] = [
            Charts(pictures, self._list_legend()),
            Table(["percentile", *map(str, _PERCENTILES)], rows),
        ]
        if not analysis.is_sample_whole:
            text = f"This section comes from a random sample of {len(sample):,} pairs, "
            blocks.insert(0, Paragraph(text + "with a fixed seed."))
        return Section("distribution", "Distribution of the errors", blocks)

    def _build_calibration(self) -> Section:
        shown = {}
        for calibration in self._calibrations:
            if calibration.model in self._colours:
                shown[self._colours[calibration.model]] = calibration
        rows = []
        for calibration in shown.values():
            for level, fraction in zip(calibration.levels, calibration.fractions, strict=True):
                name = self._names[calibration.model] or "quantile"
                rows.append([Cell(name), Cell(f"{level:g}"), Cell(format_number(fraction))])
        text = "A calibrated quantile has the share of true values at or below it that its level "
        text += "states. A flatter line means that the intervals are too narrow."
        chart = _create_chart(
            "Reliability", functools.partial(charts.draw_reliability, calibrations=shown)
        )
        substitute = Table(["model", "level", "share at or below it"], rows)
        pictures = Charts([chart], self._list_legend(), substitute)
        return Section("calibration", "Calibration", [Paragraph(text), pictures])


def _create_chart(title: str, draw: Callable[[Axes], None]) -> Chart:
    return Chart(title, functools.partial(charts.render_svg, draw))


def _describe_undefined_pairs(warning: UndefinedSMAPEWarning) -> str:
    text = f"SMAPE is undefined for {count_nouns(warning.count, 'pair')} with both values 0."
    indices = [str(index) for index in warning.indices[:_MAX_UNDEFINED_INDICES]]
    if not indices:
        return text
    ending = ", ..." if len(indices) < warning.count else "."
    return f"{text} Indices: {', '.join(indices)}{ending}"


def _describe_bins(analysis: Analysis) -> str:
    if not analysis.are_bins_sampled:
        return ""
    return (
        " The input could be read only once, so this comes from a random sample of "
        f"{len(analysis.sample):,} pairs."
    )


def _build_share_column(shares: Floats) -> list[Cell]:
    return [Cell(format_percent(share), bar=np.nan_to_num(share)) for share in shares]


def _scale_bars(section: Section) -> None:
    """Scale the bars of all the section's tables by one factor, so that the longest is 1."""
    cells: list[Cell] = []
    for block in section.blocks:
        for row in block.rows if isinstance(block, Table) else ():
            cells += row
    max_length = max((cell.bar or 0 for cell in cells), default=0)
    for cell in cells:
        if cell.bar:
            cell.bar /= max_length


def _transpose(columns: list[list[Cell]]) -> list[list[Cell]]:
    return [list(row) for row in zip(*columns, strict=True)]


def _compute_percentiles(errors: Floats, weights: Floats | None) -> Floats:
    if weights is not None and not weights.any():
        return np.full(len(_PERCENTILES), np.nan)
    return np.percentile(errors, _PERCENTILES, method="inverted_cdf", weights=weights)
