"""The subcommands and their flags. Nothing here may import NumPy, which would slow down --help."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from errfold.version import __version__

EXIT_BAD_INPUT = 2

_SCORE_USAGE = """\
errfold score TRUE_FILE PRED_FILE... [options]
       errfold score FILE... --true NAME --pred NAME... [options]"""

_SCORE_DESCRIPTION = """\
Score predictions against the truth, in files of any size.

Arrays: .npy, .npz, HDF5, NetCDF, Zarr, or raw numbers with --dtype. The first
file holds the truth and each other one a model, or one file holds them all.
Tables: Parquet or CSV files, directories or globs, which are concatenated.

A NAME is a table's column, an array or coordinate in the files, or another
file of one array. Repeat a flag marked + to give it several values.
"""

_SCORE_EXAMPLES = """\
examples:
  errfold score true.npy ets.npy lgbm.npy --metrics mae,r2 --baseline ets
  errfold score true.bin pred.bin --dtype float32 --undefined zeros.csv
  errfold score obs.nc forecast.nc --true t2m --by lead --metrics rmse
  errfold score cv.parquet --true y --pred 'lgbm_*' --require 'abs(bias)<2'
  errfold score cv.csv --true y --pred ets --series id --actuals sales.csv \\
      --metrics mase --save monday.checkpoint
"""

_MERGE_DESCRIPTION = """\
Print the joint result of runs that were saved with --save, as if their data
had been scored together. The data itself is not read again.
"""

_MERGE_EXAMPLES = """\
examples:
  errfold merge days/*.checkpoint --require 'wape<=35'
  errfold merge month.checkpoint today.checkpoint --save month.checkpoint
"""

_EXIT_STATUS_HELP = "\nexit status: 0, or 1 if a --require fails, or 2 for bad input"


class BinnedName(str):
    """The NAME of `--bins`, which takes its turn among those of `--by`."""

    edges: list[float]


class _StoreOnceAction(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        options: argparse.Namespace,
        value: object,
        flag: str | None = None,
    ) -> None:
        seen_destinations = vars(options).setdefault("_given", set())
        if self.dest in seen_destinations:
            parser.error(f"{flag} is given more than once")
        seen_destinations.add(self.dest)
        setattr(options, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.register("action", None, _StoreOnceAction)  # by default, the last value silently wins

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        options, extra = super().parse_known_args(args, namespace)
        if extra and not extra[0].startswith("-") and "files" in options:
            self.error(
                self._describe_extra_argument(extra[0], [*(sys.argv[1:] if args is None else args)])
            )
        return options, extra

    def _describe_extra_argument(self, argument: str, arguments: list[str]) -> str:
        """Return the error for an argument that is neither one of the files nor a flag's value."""
        preceding = arguments[: len(arguments) - arguments[::-1].index(argument)]
        flag = next((text for text in reversed(preceding) if text.startswith("--")), "")
        flag = flag.partition("=")[0]
        advice = "list all the files together, before the flags"
        if isinstance(self._option_string_actions.get(flag), argparse._AppendAction):
            advice = f"for another value write {flag} {argument}, and {advice}"
        return f"{argument!r} follows {flag or 'a flag'}, which takes no further value: {advice}"

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_BAD_INPUT, f"errfold: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. The parsed `module` names the module whose `run` is the subcommand."""
    parser = _Parser(prog="errfold", description="Score predictions against the truth.")
    parser.add_argument("--version", action="version", version=f"errfold {__version__}")
    commands = parser.add_subparsers(required=True, title="commands", metavar="COMMAND")

    score = commands.add_parser(
        "score",
        help="score files of arrays or tables",
        usage=_SCORE_USAGE,
        description=_SCORE_DESCRIPTION,
        epilog=_SCORE_EXAMPLES + _EXIT_STATUS_HELP,
    )
    score.set_defaults(module="score")
    _add_score_flags(score)

    merge = commands.add_parser(
        "merge",
        help="add up runs that were saved with --save",
        usage="errfold merge FILE... [options]",
        description=_MERGE_DESCRIPTION,
        epilog=_MERGE_EXAMPLES + _EXIT_STATUS_HELP,
    )
    merge.set_defaults(module="merging", report=None)
    _add_merge_flags(merge)

    summary = "list each metric's formula, sign and range"
    metrics = commands.add_parser("metrics", help=summary, description=summary)
    metrics.set_defaults(module="metric_list")
    _add_format_flag(metrics)

    summary = "fill the kernel cache, and print its directory"
    precompile = commands.add_parser("precompile", help=summary, description=summary)
    precompile.set_defaults(module="precompile")
    _add_precompile_flags(precompile)

    summary = "score millions of random pairs, beside NumPy"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.set_defaults(module="demo")
    demo.add_argument(
        "--pairs", type=int, default=30_000_000, help="16 bytes of disk each (default: 30000000)"
    )
    demo.add_argument("--report", metavar="FILE", help="also write a report, as .html or .md")
    demo.add_argument("--overwrite", action="store_true", help="let it replace any other file")
    return parser


def _add_precompile_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--metrics",
        action="append",
        metavar="LIST",
        help="the metrics of one call; repeat it for others (default: those of score, and mase)",
    )
    add(
        "--dtype",
        action="append",
        choices=("float32", "float64", "int32", "int64"),
        help="of values and weights; may repeat (default: float32 and float64)",
    )
    add("--nan-policy", metavar="POLICY", default="raise", help="as in score (default: raise)")
    add("--processes", type=int, metavar="N", help="default: one for each processor")


def _add_score_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", help=argparse.SUPPRESS, metavar="FILE")

    add = parser.add_argument_group("what to score").add_argument
    add("--true", metavar="NAME", action="append", help="+ the true values, or each variable")
    add(
        "--pred",
        metavar="NAME",
        action="append",
        help="+ a model's predictions, or a pattern such as 'lgbm_*'",
    )
    add(
        "--metrics",
        metavar="A,B",
        action="append",
        help="+ see `errfold metrics` (default: bias,mae,rmse,smape)",
    )
    add("--by", metavar="NAME", action="append", help="+ labels to split by, ds.month or horizon")
    add(
        "--bins",
        dest="by",
        type=_parse_bins,
        metavar="NAME=0,10",
        action="append",
        help="+ split the result by ranges of a number",
    )
    add(
        "--series",
        metavar="NAME",
        action="append",
        help="+ labels of series, scored apart and then averaged",
    )
    add("--sample-weight", metavar="NAME", help="the weight of each pair")
    add("--lag-points", metavar="NAME", help="point pairs in each lag, for wrmse_dense")
    add("--climatology", metavar="NAME", help="what acc measures anomalies from")
    add(
        "--nan-policy",
        metavar="POLICY",
        default="raise",
        help="raise (default), omit, omit_true or propagate",
    )

    add = _add_output_flags(parser).add_argument
    add("--report", metavar="FILE", help="show where the error is, as .html or .md")
    add(
        "--max-indices",
        type=_parse_max_indices,
        default=argparse.SUPPRESS,
        metavar="N",
        help="undefined positions that --save keeps (1000), or all",
    )
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar (default: on a terminal)",
    )
    add("--threads", type=int, metavar="N", help="default: one for each processor")

    add = parser.add_argument_group("arrays").add_argument
    add("--axis", type=_parse_axes, metavar="0,1", help="axes or dimensions to pool (default: all)")
    add("--area-weights", action="store_true", default=None, help="weigh by cos(latitude)")
    add("--names", metavar="A,B", help="the models' names (default: their files' or arrays')")
    add("--dtype", metavar="TYPE", help="of raw files, as in float32, '>i2', or TRUE,PRED")
    add(
        "--shape",
        type=_parse_shape,
        metavar="365,-1",
        help="of raw files; a length of -1 is inferred",
    )
    add(
        "--offset", type=_parse_offsets, metavar="BYTES", help="of raw files' headers, or TRUE,PRED"
    )
    add(
        "--time-is",
        choices=("init", "valid"),
        metavar="KIND",
        help="init or valid: what the dates of a forecast with leads are",
    )
    add(
        "--any-date", action="store_true", default=None, help="pair files whose scalar dates differ"
    )
    add(
        "--trust-fill",
        action="store_true",
        default=None,
        help="score an HDF5 or Zarr fill value as data",
    )

    add = parser.add_argument_group("tables").add_argument
    add("--actuals", metavar="FILE", help="a second table, which holds the --true column")
    add(
        "--on",
        metavar="NAME",
        action="append",
        help="+ what rows match on (default: --series and --time)",
    )
    add("--model", metavar="NAME", help="in a long table, the column of the models' names")
    add("--quantile", metavar="NAME", help="in a long table, the column of the quantiles' levels")
    add("--member", metavar="NAME", help="in a long table, the column of the sample numbers")
    add(
        "--hierarchy",
        metavar="A,B",
        action="append",
        help="+ score the totals for each A and B, or the grand total",
    )
    add("--time", metavar="NAME", help="the time (default: the one column of dates, or ds)")
    add(
        "--no-time",
        dest="time",
        action="store_const",
        const=False,
        help="use all of --train: it ends before the forecasts begin",
    )
    add("--time-format", metavar="FORMAT", help="of ambiguous dates in text, as in '%%d/%%m/%%Y'")
    add("--encoding", help="of CSV files (default: utf-8)")
    add(
        "--decimal",
        choices=".,",
        metavar="MARK",
        help="'.' or ',' in CSV (default: inferred from the numbers)",
    )

    add = parser.add_argument_group(
        "quantiles and ensembles (columns such as ets-lo-80 need no flag)"
    ).add_argument
    add("--levels", metavar="0.1,0.9", help="the levels along an axis, or of each --pred in turn")
    add("--ensemble", action="store_true", help="an axis, or the --pred columns, hold members")
    add(
        "--pred-axis",
        type=_parse_axis,
        metavar="AXIS",
        help="that axis or dimension (default: found by its name, or the last)",
    )

    add = parser.add_argument_group("history, for mase and other scaled metrics").add_argument
    add("--train", metavar="FILE", help="earlier true values (default: --actuals)")
    add("--train-series", metavar="NAME", help="their series' labels, if they are an array")
    add(
        "--season",
        type=_parse_season,
        default=1,
        metavar="N",
        help="rows in a season (default: 1), or LABEL=N,LABEL=N",
    )
    add(
        "--trim-leading-zeros",
        action="store_true",
        default=None,
        help="with --hierarchy, start at each first non-zero value",
    )
    add("--cutoff", metavar="NAME", help="the last time that the model saw (default: cutoff)")
    add(
        "--gaps",
        choices=("raise", "ignore", "zero"),
        metavar="POLICY",
        help="for absent rows: raise, ignore, or zero (--hierarchy)",
    )

    add = _add_comparison_flags(parser).add_argument
    add("--horizon", type=int, metavar="N", help="steps ahead, for the Diebold-Mariano test")
    add("--cluster", metavar="NAME", help="independent clusters (default: series and cutoffs)")


def _add_merge_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", help=argparse.SUPPRESS, metavar="FILE")
    _add_output_flags(parser).add_argument(
        "--metrics",
        metavar="A,B",
        action="append",
        help="show only these; name custom metrics as for score",
    )
    _add_comparison_flags(parser)


def _add_output_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    _add_format_flag(group)
    add = group.add_argument
    add(
        "--require",
        action="append",
        default=[],
        metavar="RULE",
        help="+ exit with 1 if a row breaks it, as in 'wape<=35'",
    )
    add("--sort", metavar="COLUMN", help="print the rows with the worst scores first")
    add(
        "--top",
        type=_parse_row_count,
        metavar="N",
        help="print only the first N rows of each metric",
    )
    add("--worst", type=int, metavar="N", help="also print each model's N largest errors")
    add("--undefined", metavar="FILE", help="write every undefined position, as CSV")
    add("--save", metavar="FILE", help="write a checkpoint, for `errfold merge`")
    add("--plot", metavar="FILE", help="draw the result, as .png, .svg or .pdf")
    add(
        "--overwrite", action="store_true", help="let those replace a file whose data would be lost"
    )
    return group


def _add_comparison_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("comparing models")
    add = group.add_argument
    add("--baseline", metavar="MODEL", help="add each model's skill against it, and a p-value")
    add("--confidence", type=float, metavar="0.95", help="add an interval for each metric")
    return group


def _add_format_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--format",
        choices=("table", "json", "csv"),
        default="table",
        metavar="FORMAT",
        help="table (default), json or csv",
    )


def _parse_axis(text: str) -> int | str:
    return int(text) if text.strip().removeprefix("-").isdecimal() else text.strip()


def _parse_axes(text: str) -> tuple[int | str, ...]:
    return tuple(map(_parse_axis, text.split(",")))


def _parse_bins(text: str) -> BinnedName:
    prefix, _, edges = text.rpartition("=")
    name = BinnedName(prefix)
    with contextlib.suppress(ValueError):
        name.edges = [float(edge) for edge in edges.split(",")]
        if name:
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not a name and edges such as y=0,10,100")


def _parse_shape(text: str) -> tuple[int | str, ...]:
    shape = _parse_axes(text)
    if shape.count(-1) > 1 or not all(
        isinstance(length, int) and (length > 0 or length == -1) for length in shape
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 365,180,360 or 365,-1")
    return shape


def _parse_offsets(text: str) -> tuple[int, int]:
    sizes = text.split(",")
    if len(sizes) > 2 or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes such as 128 or 128,0")
    return int(sizes[0]), int(sizes[-1])


def _parse_row_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_max_indices(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a non-negative integer nor all")
    return None if text == "all" else int(text)


def _parse_season(text: str) -> int | dict[str, int]:
    try:
        pairs = [item.rpartition("=") for item in text.split(",")]
        return {label: int(length) for label, _, length in pairs} if "=" in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a number nor LABEL=N pairs"
        ) from None
