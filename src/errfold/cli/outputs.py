"""The output of `score` and `merge`: the printed result, its files and the `--require` checks."""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

import numpy as np

from errfold.cli.output_paths import (
    validate_output_formats,
    validate_output_paths,
    validate_runs_are_kept,
)
from errfold.cli.requirements import Requirement
from errfold.cli.sorting import find_sort_metric, select_rows
from errfold.cli.worst_pairs import format_output, name_single_model
from errfold.grouping.values import Labels
from errfold.output import frames
from errfold.output.coordinates import Coordinates
from errfold.output.index_lists import write_indices
from errfold.output.result import Result
from errfold.output.worst_pairs import Worst
from errfold.runtime.atomic_files import (
    attribute_errors_to,
    is_special_file,
    replace_atomically,
    sync_file,
    validate_replaceable,
)
from errfold.runtime.libraries import import_optional
from errfold.state.spilled_indices import SpilledIndices

if TYPE_CHECKING:
    from errfold.engine.checkpoint import Run, Snapshot
    from errfold.report.report import Report


class CommandResult(NamedTuple):
    columns: frames.Columns
    shape: tuple[int, ...] = ()  # of the kept axes
    coordinates: Coordinates | None = None
    units: str | None = None  # of the data
    snapshot: Snapshot | None = None  # for --save
    worst: Worst | None = None
    report: Report | None = None


def build_array_result(result: Result, default_model: str) -> CommandResult:
    """Convert `result` to columns. If it names no models, `model` holds `default_model`."""
    columns = result.columns()
    shape = np.shape(result.count)
    worst = name_single_model(result.worst, default_model)
    if result.models is not None:
        return CommandResult(columns, shape[:-1], result.coordinates(), worst=worst)
    keys = {name: columns[name] for name in frames.get_key_names(columns)}
    keys["model"] = Labels(np.full(np.size(result.count), default_model, object))
    return CommandResult(keys | columns, shape, result.coordinates(), worst=worst)


def needs_grouped_scores(options: argparse.Namespace) -> bool:
    """A report breaks down each `--by` by itself, so it needs no cross product of several."""
    if options.report is None or len(set(options.by or ())) < 2:
        return True
    return any([options.require, options.save, options.plot, options.sort])


class OutputWriter:
    """Validates the output flags before any data is read. No file changes until all are written."""

    def __init__(self, options: argparse.Namespace, inputs: Sequence[str]) -> None:
        self._options = options
        self._stack = contextlib.ExitStack()
        self._requirements = [Requirement.parse(text) for text in options.require]
        writers = {
            "plot": self._write_plot,
            "report": self._write_report,
            "undefined": self._write_undefined_indices,
            "save": self._write_checkpoint,
        }
        self._writers: dict[str, Callable[[BinaryIO, CommandResult], None]] = {
            name: writer for name, writer in writers.items() if getattr(options, name) is not None
        }
        paths = {f"--{name}": getattr(options, name) for name in self._writers}
        validate_output_paths(paths, inputs)
        if not options.overwrite:
            validate_output_formats(paths)
        for path in paths.values():
            validate_replaceable(path)
        if options.report is not None:
            from errfold.report.report import validate_report_path

            validate_report_path(options.report)
        if options.plot:
            import_optional("matplotlib.pyplot", "plot")
        self.spilled: SpilledIndices | None = None  # for --undefined

    def __enter__(self) -> Self:
        if (path := self._options.undefined) is not None:
            # Use the output's file system: it needs the capacity anyway, and /tmp may be memory.
            if is_special_file(path):
                directory = tempfile.gettempdir()
                name_in_errors = directory
            else:
                directory = str(Path(path).resolve().parent)
                name_in_errors = path
            file = self._stack.enter_context(tempfile.TemporaryFile(dir=directory))
            self.spilled = SpilledIndices(file, name_in_errors)
        return self

    def __exit__(self, *_: object) -> None:
        # After a failed write, closing retries it, and would replace the error that names the path.
        with contextlib.suppress(OSError):
            self._stack.close()

    def get_extra_metrics(self, names: list[str]) -> list[str]:
        """Return the metrics that `--require` and `--sort` need and `names` lacks."""
        extra_metrics = []
        for requirement in self._requirements:
            requirement.validate_names_metric(names)
            if requirement.metric and {requirement.metric, requirement.column}.isdisjoint(names):
                extra_metrics.append(requirement.metric)
        if metric := find_sort_metric(self._options.sort, names):
            extra_metrics.append(metric)
        return extra_metrics

    def validate_no_runs_lost(self, runs: Sequence[Run], max_lost: int = 0) -> None:
        """Raise if `--save` would drop more than `max_lost` runs of an existing checkpoint."""
        if self._options.save is not None and not self._options.overwrite:
            validate_runs_are_kept(self._options.save, runs, max_lost)

    def write(self, result: CommandResult) -> int:
        """Return the exit status. The files replace older ones only once stdout is written."""
        options = self._options
        violations = [
            requirement.describe_failure(result.columns, options.baseline)
            for requirement in self._requirements
        ]
        printed_columns = select_rows(result.columns, options.sort, options.top)
        text = format_output(options.format, printed_columns, result.worst, options.worst)
        pipe_error = None
        with contextlib.ExitStack() as files:
            for name, writer in self._writers.items():
                file = files.enter_context(replace_atomically(getattr(options, name)))
                writer(file, result)
                sync_file(file)
            try:
                with attribute_errors_to("standard output"):
                    print(text, flush=True)
            except BrokenPipeError as error:  # as with `| head`; the files are still written
                pipe_error = error
        if pipe_error:
            raise pipe_error
        for violation in filter(None, violations):
            with contextlib.suppress(OSError):  # the exit status must still be 1
                print(f"errfold: requirement {violation}", file=sys.stderr)
        return 1 if any(violations) else 0

    def _write_plot(self, file: BinaryIO, result: CommandResult) -> None:
        from errfold.plots.figure import draw

        figure = draw(result.columns, result.shape, known=result.coordinates)
        try:
            figure.savefig(file, dpi=120, format=Path(self._options.plot).suffix[1:] or None)
        finally:
            import_optional("matplotlib.pyplot", "plot").close(figure)

    def _write_report(self, file: BinaryIO, result: CommandResult) -> None:
        from errfold.report.report import render_report

        assert result.report
        file.write(render_report(result.report, self._options.report))

    def _write_undefined_indices(self, file: BinaryIO, _: CommandResult) -> None:
        assert self.spilled
        write_indices(file, self.spilled.iter_sorted_blocks())

    def _write_checkpoint(self, file: BinaryIO, result: CommandResult) -> None:
        assert result.snapshot
        from errfold.engine import checkpoint

        checkpoint.write(file, result.snapshot, result.units)
