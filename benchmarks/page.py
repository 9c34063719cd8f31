"""Renders docs/benchmarks.md from the contents of results.json."""

import itertools
import textwrap

from cases import CASES, CHARTED_CASE
from contenders import LABELS, PEERS, REFERENCES
from test_memory import MEMORY_CASES
from timing import find_fastest, format_duration

MAX_RATIO_FOR_TIE = 1.05

# The causes of losses, by the part of a case's title before the colon.
LOSS_CAUSES = {
    "Arrays": "errfold also validates each value and compensates each sum.",
    "Small calls": "Axes, models, quantiles and tables add 0.3 ms or more of Python to a call.",
    "Axes": "The kernel validates each value, and keeps a compensated sum for each cell.",
    "Panels": "Most of the time is PyArrow's decoding.",
    "Backtests": "A small table spends its time on indexing keys and merging sums.",
    "Files": "A path is copied through a buffer, and PyArrow decodes the tables.",
    "Processes": "Importing errfold, LLVM and PyArrow takes longer than a small job, and an empty "
    "cache adds [compilation](compilation.md).",
}

TEMPLATE = """\
# Benchmarks

## Method

{environment}
- Contenders take turns on the same data, with files in the page cache, and the best time counts.
  Ratios can move by 20% between runs. Each contender must first agree with errfold on every metric
  of every group, to 1e-10 on float64 input and 1e-5 on float32.
- A peer counts in its fastest form, gets the data in its own format outside the timing, and
  validates nothing. The *read floor* is a compiled loop that only reads the input. The
  *hand-written loop* uses Numba's `prange` and `fastmath`.
- A case that names no metric computes bias, mae, rmse and smape. "Five metrics" adds
  [wrmse_closest](extending.md#variograms). A panel has 400,000 series in 14.4M rows.

## Where errfold loses

{losses}

## Speed

| case | errfold | speed-up over the fastest peer | time, as a multiple of a reference |
| --- | --- | --- | --- |
{speed_rows}

## Accuracy and memory

{accuracy}

{memory}

## Measuring again

```sh
pip install -e ".[bench]"
python benchmarks/report.py        # rewrites this page and the README's chart, in 15 minutes
python benchmarks/compare.py HEAD  # times a commit beside the working tree; both take --cases REGEX
```

`ERRFOLD_BENCHMARK_SCALE=0.01` shrinks the inputs of `compare.py` and of `pytest benchmarks`.
[Limits](limits.md) has the figures for many cores, and [GPU arrays](gpu.md) those for a GPU.
"""


def wrap_text(text):
    indent = "  " if text.startswith("- ") else ""
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)


def format_speed_row(case, seconds):
    duration, speedup, references = "not measured", "", []
    if seconds:
        duration = format_duration(seconds["errfold"])
        if peer := find_fastest(seconds, PEERS):
            speedup = f"{seconds[peer] / seconds['errfold']:.2f}x {LABELS[peer]}"
        for name in case.contenders:
            if name in REFERENCES and name in seconds:
                references.append(f"{seconds['errfold'] / seconds[name]:.2f}x {LABELS[name]}")
    cells = case.title, duration, speedup, "; ".join(references)
    return f"| {' | '.join(cells)} |"


def describe_losses(category, seconds_by_title):
    """Return a list item if other code is faster than errfold in any of these cases, or None."""
    losses = []
    for title, seconds in seconds_by_title.items():
        fastest = find_fastest(seconds, {*PEERS, "numba_loop"})
        if fastest and (ratio := seconds["errfold"] / seconds[fastest]) > MAX_RATIO_FOR_TIE:
            losses.append((ratio, LABELS[fastest], title.removeprefix(f"{category}: ")))
    if not losses:
        return None
    ratio, label, title = max(losses)
    return wrap_text(
        f"- **{category}**, {len(losses)} of {len(seconds_by_title)} cases. At worst ({title}), "
        f"{label} is {ratio:.1f} times as fast. {LOSS_CAUSES.get(category, '')}"
    )


def describe_accuracy(errors):
    if not errors:
        return "Accuracy was not measured."
    figures = [f"{LABELS[name]} {errors[name]:.1e}" for name in sorted(errors, key=errors.get)]
    return wrap_text(
        "On 30M pairs whose errors drift from 100,000 to -100,000, and so cancel in the bias, the "
        f"largest relative error of the five metrics is: {'; '.join(figures)}."
    )


def format_memory_table(memory):
    rows = ["| memory | case: figure |", "| --- | --- |"]
    measured_cases = [case for case in MEMORY_CASES if case.title in memory]
    for unit, cases in itertools.groupby(measured_cases, lambda case: case.unit):
        figures = [f"{case.title}: **{memory[case.title]['errfold']:.3g}**" for case in cases]
        rows.append(f"| {unit} | {'<br>'.join(figures)} |")
    return "\n".join(rows)


def render_page(results):
    speed_rows, categories = [], {}
    for case in CASES:
        seconds = results["seconds"].get(case.title)
        speed_rows.append(format_speed_row(case, seconds))
        if seconds:
            categories.setdefault(case.title.partition(":")[0], {})[case.title] = seconds
    losses = filter(None, itertools.starmap(describe_losses, categories.items()))
    environment = "- Measured on {machine}, with {versions}.".format(**results["environment"])
    return TEMPLATE.format(
        environment=wrap_text(environment),
        losses="\n".join(losses) or "No other code is faster in any case.",
        speed_rows="\n".join(speed_rows),
        accuracy=describe_accuracy(results["errors"].get(CHARTED_CASE.title)),
        memory=format_memory_table(results["memory"]),
    )
