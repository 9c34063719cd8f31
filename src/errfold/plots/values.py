"""One metric's column, with the properties that decide how it is plotted."""

import math

import numpy as np
from numpy.typing import NDArray

from errfold.metrics.prefixes import strip_unit_preserving_prefixes
from errfold.metrics.registry import CUSTOM_BESTS, get_metric
from errfold.output.frames import Columns
from errfold.output.units import get_unit
from errfold.plots.keys import Floats

# The score of the naive forecast, or of predicting the mean.
_BENCHMARKS = {"mase": 1.0, "rmsse": 1.0, "r2": 0.0, "nse": 0.0}


class Values:
    """The scores in the column `name`.

    Attributes:
        raw, finite, clipped: The scores; then with NaN for infinity; then raised to `floor`.
        bounds: The clipped [low, high] rows of the confidence intervals, or None.
        best: The perfect score, if it is known.
        reference: The score at which to draw a line, or None.
        is_signed: Whether scores can lie on both sides of `best`.
        is_ranked: Whether some scores are better than others, so that they can be sorted.
        colour_scale_scores: The scores that the colour scale of a map spans.
        level: The quantile level of a calibration metric, or None.
    """

    def __init__(self, columns: Columns, name: str, data_unit: str | None) -> None:
        self.name = name
        self.raw = _read_floats(columns, name)
        self.finite = self.clipped = _mask_infinities(self.raw)
        self.bounds: Floats | None = None
        if f"{name}_low" in columns and f"{name}_high" in columns:
            bounds = [_read_floats(columns, name + suffix) for suffix in ("_low", "_high")]
            self.bounds = _mask_infinities(np.array(bounds))
        unit = get_unit(name, data_unit)
        self.title = f"{name} ({unit})" if unit else name

        metric_name = name if name in CUSTOM_BESTS else strip_unit_preserving_prefixes(name)
        family, _, parameter = metric_name.rpartition("_")
        self.reference = _BENCHMARKS.get(metric_name)
        self.is_signed = False
        is_unbounded_below = False
        try:
            metric = get_metric(metric_name, {})
        except ValueError:  # of a custom metric, the columns hold only the name
            self.best = CUSTOM_BESTS.get(metric_name)
            self.is_ranked = self.best is not None or metric_name not in CUSTOM_BESTS
        else:
            self.best = metric.best
            self.is_ranked = metric.best is not None
            if metric.best == 1 and metric.metadata is not None:
                is_unbounded_below = metric.metadata.minimum == -math.inf
            if family in ("coverage", "calibration"):
                self._set_target(float(parameter) / (100 if family == "coverage" else 1))
        if metric_name in ("bias", "percent_bias"):
            self._set_target(0.0)
            self.title += "\ntruth minus prediction"
        elif metric_name == "spread_skill" or family == "frequency_bias":
            self._set_target(1.0)
        elif metric_name == "spread":
            self.title += "\nbest near the rmse"
        elif parameter == "skill" and name.removesuffix("_skill") in columns:
            self.best = 1.0
            self.reference = 0.0
            is_unbounded_below = True
        self.level = self.best if family == "calibration" else None

        self.floor = -math.inf
        if is_unbounded_below and not np.isnan(self.finite).all():
            self._clip_outliers()
        self.colour_scale_scores = self.clipped

    def share_colour_scale(self, other: "Values") -> None:
        scores = np.concatenate([self.clipped, other.clipped])
        self.colour_scale_scores = other.colour_scale_scores = scores

    def _set_target(self, target: float) -> None:
        self.best = self.reference = target
        self.is_signed = self.is_ranked = True

    def _clip_outliers(self) -> None:
        """Clip at -1, or lower if the median is low, so that outliers do not compress the axis."""
        median = np.nanquantile(self.finite, 0.5, method="higher")
        floor = min(-1.0, float(np.floor(1 - 3 * (1 - median))))
        if (self.finite < floor).any() or (self.bounds is not None and (self.bounds < floor).any()):
            self.floor = floor
            self.clipped = np.maximum(self.finite, floor)
            if self.bounds is not None:
                self.bounds = np.maximum(self.bounds, floor)
            self.title += f"\ncut off at {floor:g}"

    @property
    def worst_label(self) -> str:
        return "highest" if self.best is None else "worst"

    @property
    def is_clipped(self) -> NDArray[np.bool_]:
        return self.finite < self.floor

    def compute_losses(self) -> Floats:
        """Return each score's distance from `best`, or the score if `best` is unknown."""
        return self.raw if self.best is None else abs(self.raw - self.best)

    def rank_labels(
        self, codes: NDArray[np.intp], label_count: int, worst_first: bool = False
    ) -> NDArray[np.intp]:
        """Argsort the labels by their rows' mean loss, NaN last. Row i has the label `codes[i]`."""
        if not self.is_ranked and not worst_first:
            return np.arange(label_count)
        losses = self.compute_losses()
        has_score = ~np.isnan(losses)
        totals = np.bincount(codes[has_score], losses[has_score], label_count)
        row_counts = np.bincount(codes[has_score], minlength=label_count)
        means = np.where(row_counts, totals / np.maximum(row_counts, 1), np.nan)
        return np.argsort(-means if worst_first else means, kind="stable")

    def format_score(self, row: int) -> str:
        value = self.raw[row]
        if math.isnan(value):
            return "NaN"
        if 1e4 <= abs(value) < 1e9:
            return f"{value:,.0f}"
        return f"{value:.4g}"


def _read_floats(columns: Columns, name: str) -> Floats:
    return columns[name].to_array().astype(float)


def _mask_infinities(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, np.nan)
