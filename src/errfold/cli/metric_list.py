"""`errfold metrics`."""

import argparse
import textwrap

from errfold.grouping.values import Labels, to_object_array
from errfold.metrics.definition import NOTATION
from errfold.metrics.prefixes import PREFIXES
from errfold.metrics.registry import list_metrics
from errfold.output import rendering

_NOTES = (
    NOTATION,
    "Where a name has a number, as huber_2 and p90ae do, use your own. The prefixes before mae "
    "apply to other metrics too. Name a custom metric as in package.module:cost.",
)


def run(options: argparse.Namespace) -> int:
    metrics = list_metrics() | {f"{name}mae": prefix.metadata for name, prefix in PREFIXES.items()}
    columns = {"metric": Labels(to_object_array([*metrics]))}
    for name in ("range", "sign", "formula"):
        values = [getattr(metadata, name) for metadata in metrics.values()]
        columns[name] = Labels(to_object_array(values))
    print(rendering.FORMATS[options.format](columns))
    if options.format == "table":
        for note in _NOTES:
            print(f"\n{textwrap.fill(note, 80)}")
    return 0
