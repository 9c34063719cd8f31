"""The README's chart: each contender's time, and its error on ill-conditioned input."""

from contenders import LABELS
from matplotlib.figure import Figure
from timing import format_duration


def draw_chart(seconds, errors, path):
    """`seconds` and `errors` map the names of contenders to their figures."""
    names = sorted(seconds, key=seconds.get)
    labels = ["only reading the arrays" if name == "read_floor" else LABELS[name] for name in names]
    colors = ["#1f6feb" if name == "errfold" else "#afb8c1" for name in names]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [seconds[name] for name in names], color=colors)
    axes.bar_label(bars, [format_duration(seconds[name]) for name in names], padding=4)

    style = {"transform": axes.get_yaxis_transform(), "ha": "center", "color": "#57606a"}
    axes.text(1.14, -0.6, "relative error on\nill-conditioned input", va="bottom", **style)
    for index, name in enumerate(names):
        if name in errors:
            axes.text(1.14, index, f"{errors[name]:.0e}", va="center", **style)
    axes.set(title="Five metrics on 30 million float64 pairs", xticks=[], xmargin=0.16)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
