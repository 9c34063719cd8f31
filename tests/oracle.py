"""The metrics in exact arithmetic, written plainly. Nothing here comes from errfold."""

import math
import operator
import statistics
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
from scipy import stats

SUMMED = ["bias", "mae", "mse", "rmse", "smape", "smape200", "mape", "wape", "r2", "max_error"]
SUMMED += ["smape_nonzero"]
MOMENTS = ["r2", "nse", "explained_variance", "pearson", "concordance", "kge", "kge2012"]
LAGGED = ["wrmse_closest", "wrmse_distant", "wrmse_dense"]


def fractions(values):
    return [Fraction(value) for value in np.ravel(values).tolist()]


def divide(numerator, denominator):
    return numerator / denominator if denominator else math.nan


def sqrt(value):
    if value != value:
        return value
    with localcontext(prec=40):
        return float((Decimal(value.numerator) / Decimal(value.denominator)).sqrt())


def sum_quotients(quotients):
    """Each is rounded once and all are positive; an exact sum's denominator would be huge."""
    return Fraction(math.fsum(quotients))


def metrics(y_true, y_pred, weights=None):
    y, p = fractions(y_true), fractions(y_pred)
    w = [Fraction(1)] * len(y) if weights is None else fractions(weights)
    rows = list(zip(y, p, w, strict=True))
    total = sum(w)
    absolute = sum(c * abs(a - b) for a, b, c in rows)
    squares = sum(c * (a - b) ** 2 for a, b, c in rows)
    mean = sum(c * a for a, _, c in rows) / total if total else 0
    symmetric = sum_quotients(c * abs(a - b) / (abs(a) + abs(b)) for a, b, c in rows if a or b)
    relative = sum_quotients(c * abs(a - b) / abs(a) for a, b, c in rows if a)
    values = {
        "bias": divide(sum(c * (a - b) for a, b, c in rows), total),
        "mae": divide(absolute, total),
        "mse": divide(squares, total),
        "rmse": sqrt(divide(squares, total)),
        "smape": 100 * divide(symmetric, total),
        "smape200": 200 * divide(symmetric, total),
        "smape_nonzero": 100 * divide(symmetric, sum(c for a, b, c in rows if a or b)),
        "mape": 100 * divide(relative, sum(c for a, _, c in rows if a)),
        "wape": 100 * divide(absolute, sum(c * abs(a) for a, _, c in rows)),
        "r2": 1 - divide(squares, sum(c * (a - mean) ** 2 for a, _, c in rows)),
        "max_error": max((abs(a - b) for a, b, c in rows if c), default=math.nan),
    }
    return {name: float(value) for name, value in values.items()}


def _compute_deviance(y, p, power):
    if power == 0:
        return (y - p) ** 2
    if power == 1:
        return 2 * ((y * (y / p).ln() if y else 0) - y + p)
    if power == 2:
        return 2 * ((p / y).ln() + y / p - 1)
    a, b = 2 - power, 1 - power
    return 2 * ((y**a / (a * b) if y > 0 else 0) - y * p**b / b + p**a / a)


LOSSES = {
    "msle": lambda y, p: ((1 + y).ln() - (1 + p).ln()) ** 2,
    "poisson_deviance": lambda y, p: _compute_deviance(y, p, 1),
    "gamma_deviance": lambda y, p: _compute_deviance(y, p, 2),
    "tweedie": _compute_deviance,
    "huber": lambda y, p, d: (y - p) ** 2 / 2 if abs(y - p) <= d else d * (abs(y - p) - d / 2),
    "pinball": lambda y, p, q: max(q * (y - p), (q - 1) * (y - p)),
}


def loss(name, y_true, y_pred, weights=None):
    """Return a mean loss to 60 digits, or None if the name is none of these."""
    if name == "rmsle":
        return math.sqrt(loss("msle", y_true, y_pred, weights))
    family, _, number = (name, "", "") if name in LOSSES else name.rpartition("_")
    if family not in LOSSES:
        return None
    weights = np.ones(len(y_true)) if weights is None else weights
    with localcontext(prec=60):
        rows = [[*map(Decimal, row)] for row in np.column_stack([y_true, y_pred, weights]).tolist()]
        parameters = [Decimal(float(number))] if number else []
        total = sum(w * LOSSES[family](y, p, *parameters) for y, p, w in rows if y != p)
        return float(total / sum(w for _, _, w in rows))


def agreement(y_true, y_pred, weights=None):
    y, p = fractions(y_true), fractions(y_pred)
    w = [Fraction(1)] * len(y) if weights is None else fractions(weights)

    def mean(values):
        return sum(c * value for c, value in zip(w, values, strict=True)) / sum(w)

    def covariance(first, second):
        return mean(map(operator.mul, first, second)) - mean(first) * mean(second)

    e = [*map(operator.sub, y, p)]
    var_y, var_p, cov_yp = covariance(y, y), covariance(p, p), covariance(y, p)
    r = math.copysign(sqrt(divide(cov_yp**2, var_y * var_p)), 1 if cov_yp > 0 else -1)
    parts = r - 1, sqrt(divide(var_p, var_y)) - 1, divide(mean(p), mean(y)) - 1
    values = {
        "nse": 1 - divide(mean(error**2 for error in e), var_y),
        "explained_variance": 1 - divide(covariance(e, e), var_y),
        "pearson": r,
        "concordance": divide(2 * cov_yp, var_y + var_p + mean(e) ** 2),
        "kge": 1 - math.hypot(*parts),
        "kge2012": 1 - math.hypot(parts[0], divide(parts[1] + 1, parts[2] + 1) - 1, parts[2]),
        "percent_bias": 100 * divide(mean(e), mean(y)),
        "nrmse": sqrt(divide(mean(error**2 for error in e), mean(map(abs, y)) ** 2)),
    }
    return {name: float(value) for name, value in values.items()}


def of_events(y_true, y_pred, threshold, weights=None):
    y, p = fractions(y_true), fractions(y_pred)
    w = [Fraction(1)] * len(y) if weights is None else fractions(weights)
    rows = [(a >= threshold, b >= threshold, c) for a, b, c in zip(y, p, w, strict=True)]
    hits = sum(c for observed, predicted, c in rows if observed and predicted)
    misses = sum(c for observed, predicted, c in rows if observed and not predicted)
    false_alarms = sum(c for observed, predicted, c in rows if predicted and not observed)
    chance = (hits + misses) * (hits + false_alarms) / sum(w)
    values = {
        "pod": divide(hits, hits + misses),
        "far": divide(false_alarms, hits + false_alarms),
        "csi": divide(hits, hits + misses + false_alarms),
        "frequency_bias": divide(hits + false_alarms, hits + misses),
        "ets": divide(hits - chance, hits + misses + false_alarms - chance),
    }
    return {f"{name}_{threshold}": float(value) for name, value in values.items()}


def anomaly_correlation(y_true, y_pred, climatology, weights=None):
    arrays = np.broadcast_arrays(y_true, y_pred, climatology, 1 if weights is None else weights)
    rows = [(y - c, p - c, w) for y, p, c, w in zip(*map(fractions, arrays), strict=True)]
    product = sum(w * a * b for a, b, w in rows)
    squares = sum(w * a * a for a, _, w in rows) * sum(w * b * b for _, b, w in rows)
    return math.copysign(sqrt(divide(product**2, squares)), product)


def rank_histogram(y_true, members, weights=None):
    w = fractions(np.ones(len(y_true)) if weights is None else weights)
    totals = [Fraction(0)] * (len(members[0]) + 1)
    for y, forecast, weight in zip(y_true, members, w, strict=True):
        ranks = range(sum(x < y for x in forecast), sum(x <= y for x in forecast) + 1)
        for rank in ranks:
            totals[rank] += weight / len(ranks)
    return [float(total / sum(w)) for total in totals]


def _compute_weighted_means(rows, weights):
    w = fractions(np.ones(len(rows)) if weights is None else weights)
    return {
        name: sum(c * row[name] for c, row in zip(w, rows, strict=True)) / sum(w)
        for name in rows[0]
    }


def of_quantiles(y_true, quantiles, levels, weights=None, scale=2):
    """The levels must include 0.1, 0.5 and 0.9."""
    rows = []
    for y, forecast in zip(fractions(y_true), map(fractions, quantiles), strict=True):
        by_level = dict(zip(levels, forecast, strict=True))
        losses = {}
        for level, x in by_level.items():
            losses[level] = max(Fraction(level) * (y - x), (Fraction(level) - 1) * (y - x))
        low, high = by_level[0.1], by_level[0.9]
        median, factor = by_level[0.5], Fraction(2, len(levels))
        lower = [level for level in levels if level < 0.5]
        widths = [Fraction(a) * (by_level[round(1 - a, 9)] - by_level[a]) for a in lower]
        over = [max(by_level[a] - y, 0) for a in lower]
        under = [max(y - by_level[round(1 - a, 9)], 0) for a in lower]
        rows.append({
            "wis_dispersion": factor * sum(widths),
            "wis_overprediction": factor * (sum(over) + Fraction(max(median - y, 0)) / 2),
            "wis_underprediction": factor * (sum(under) + Fraction(max(y - median, 0)) / 2),
            "pinball": sum(losses.values()) / len(levels),
            "pinball_0.9": losses[0.9],
            "calibration_0.9": y <= high,
            "coverage_80": low <= y <= high,
            "width_80": high - low,
            "winkler_80": high - low + 10 * (max(low - y, 0) + max(y - high, 0)),
            "mae": abs(y - by_level[0.5]),
            "abs_truth": abs(y),
        })  # fmt: skip
    means = _compute_weighted_means(rows, weights)
    means |= {"wis": 2 * means["pinball"], "wql": 2 * means["pinball"] / means.pop("abs_truth")}
    means |= {"spl": means["pinball"] / scale, "msis_80": means["winkler_80"] / scale}
    return {name: float(value) for name, value in means.items()}


def of_members(y_true, members, weights=None):
    rows = []
    for y, forecast in zip(fractions(y_true), map(fractions, members), strict=True):
        count = len(forecast)
        mean = sum(forecast) / len(forecast)
        distance = sum(abs(x - y) for x in forecast) / count
        pairwise_distance = sum(abs(a - b) for a in forecast for b in forecast)
        rows.append({
            "crps": distance - pairwise_distance / (2 * count**2),
            "crps_fair": distance - pairwise_distance / (2 * count * (count - 1)),
            "spread": sum((x - mean) ** 2 for x in forecast) / (count - 1),
            "brier_0.5": (Fraction(sum(x >= 0.5 for x in forecast), count) - (y >= 0.5)) ** 2,
            "mse": (y - mean) ** 2,
        })  # fmt: skip
    means = _compute_weighted_means(rows, weights)
    means["spread_skill"] = divide(means["spread"] * (count + 1) / count, means.pop("mse"))
    return {
        name: sqrt(value) if "spread" in name else float(value) for name, value in means.items()
    }


def diebold_mariano(differences, horizon):
    """Return the two-sided p-value, with the correction of Harvey, Leybourne and Newbold."""
    n, mean = len(differences), math.fsum(differences) / len(differences)
    covariances = [
        math.fsum((differences[t] - mean) * (differences[t - lag] - mean) for t in range(lag, n))
        / n
        for lag in range(horizon)
    ]
    statistic = mean / math.sqrt((covariances[0] + 2 * sum(covariances[1:])) / n)
    statistic *= math.sqrt((n + 1 - 2 * horizon + horizon * (horizon - 1) / n) / n)
    return 2 * stats.t.sf(abs(statistic), n - 1)


def lagged(y_true, y_pred, lag_points):
    n = len(y_true)
    kept = [i for i in range(n) if not np.isnan(y_true[i] - y_pred[i])]
    squares = {i: (Fraction(y_true[i]) - Fraction(y_pred[i])) ** 2 for i in kept}
    points = fractions(lag_points)
    dense = divide(sum(squares[i] * points[i] for i in kept), sum(points[i] for i in kept))
    return {
        "wrmse_closest": sqrt(sum(squares[i] * (n - i - 1) for i in kept) / n / len(kept)),
        "wrmse_distant": sqrt(sum(squares[i] * (i + 1) for i in kept) / n / len(kept)),
        "wrmse_dense": sqrt(dense / len(kept)),
    }


def weighted_median(errors, weights):
    pairs = sorted((e, w) for e, w in zip(np.ravel(errors), fractions(weights), strict=True) if w)
    half = sum(w for _, w in pairs) / 2
    cumulative_weight = 0
    for index, (error, weight) in enumerate(pairs):
        cumulative_weight += weight
        if cumulative_weight >= half:
            return error if cumulative_weight > half else (error + pairs[index + 1][0]) / 2
    return math.nan


def summarize_series(scores, best=0, baseline=0):
    """Given each series' score for each model, return each prefix's value for each model."""
    kept = [row for row in scores if not any(map(math.isnan, row))]
    values = {"median": [], "rank": [], "win_rate": []}
    for model in range(len(scores[0])):
        rank_total = win_count = 0
        for row in kept:
            losses = [abs(Fraction(score) - best) for score in row]
            loss = losses[model]
            rank_total += sum(other < loss for other in losses) + (losses.count(loss) + 1) / 2
            win_count += 0.5 if loss == losses[baseline] else loss < losses[baseline]
        values["median"].append(statistics.median(row[model] for row in kept))
        values["rank"].append(rank_total / len(kept))
        values["win_rate"].append(win_count / len(kept))
    return values


def find_bins(values, edges):
    """Return each value's bin index. NaN gets the index after the last bin."""
    return [
        len(edges) + 1 if math.isnan(value) else sum(int(value >= edge) for edge in edges)
        for value in values
    ]


def assert_accurate(result, expected, bound=1e-14, group=()):
    for name, expected_value in expected.items():
        actual = float(np.asarray(result[name])[group])
        if math.isnan(expected_value):
            assert math.isnan(actual), name
        elif name in MOMENTS:
            assert abs(actual - expected_value) <= 1e-12 * max(1, abs(expected_value)), (
                name,
                actual,
                expected_value,
            )
        else:
            magnitude = expected["mae"] if name == "bias" else abs(expected_value)
            assert abs(actual - expected_value) <= bound * magnitude, (name, actual, expected_value)
