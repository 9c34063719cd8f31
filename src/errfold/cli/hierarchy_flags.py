"""`errfold score --hierarchy`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from errfold.cli.outputs import CommandResult
from errfold.engine.job import CallOptions
from errfold.errors import InputError
from errfold.messages import Parameter
from errfold.metrics.plan import Plan

if TYPE_CHECKING:
    from errfold.tables.table_call import TableArguments


HIERARCHY_FLAGS = ("hierarchy", "trim_leading_zeros")


def score_hierarchy_files(
    plan: Plan, call_options: CallOptions, arguments: TableArguments, options: argparse.Namespace
) -> CommandResult:
    from errfold.tables.hierarchy import TOTAL, score_hierarchy

    if not options.hierarchy:
        raise InputError("{trim_leading_zeros} needs {hierarchy}")
    for name in ("save", "undefined", "report"):
        if getattr(options, name) is not None:
            raise InputError("{flag} cannot be combined with {hierarchy}", flag=Parameter(name))
    levels = []
    for text in options.hierarchy:
        levels.append([] if text == TOTAL else [name.strip() for name in text.split(",")])
    trims = bool(options.trim_leading_zeros)
    return CommandResult(score_hierarchy(plan, call_options, arguments, levels, trims).columns)
