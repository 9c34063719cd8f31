"""The `errfold` command. A subcommand's module is imported lazily, so that --help is fast."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from errfold.cli.flags import EXIT_BAD_INPUT, build_parser
from errfold.cli.messages import print_message
from errfold.runtime.libraries import pause_garbage_collection

EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
EXIT_TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    pass


def command() -> int:
    """The process entry point. SIGTERM unwinds the stack, which removes temporary files."""

    def handle_sigterm(*_: object) -> NoReturn:
        raise _Terminated

    signal.signal(signal.SIGTERM, handle_sigterm)
    # No command needs parallel BLAS, whose threads spin on every core once NumPy or SciPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    exit_status = main()
    gc.freeze()  # skips the garbage collection of the libraries' objects at exit
    return exit_status


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        return _run_subcommand(options)
    except BrokenPipeError:  # as with `| head`
        _discard_output()
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt as interrupt:
        return EXIT_TERMINATED if isinstance(interrupt, _Terminated) else EXIT_INTERRUPTED
    except (ValueError, TypeError, OSError, ImportError) as error:
        print_message("error", error, options.file_names)
    except BaseException as error:  # an uncaught one would exit with 1, as --require does
        print_message("error", f"{type(error).__name__}: {error}", options.file_names)
    try:
        sys.stdout.flush()
    except (OSError, ValueError, AttributeError):
        _discard_output()
    return EXIT_BAD_INPUT


def _run_subcommand(options: argparse.Namespace) -> int:
    options.file_names = {}  # a subcommand adds its inputs' descriptions, for messages
    if sys.stdout is None or sys.stdout.closed:
        raise OSError("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a label's characters, but CSV output must be lossless.
        encoding = "utf-8" if getattr(options, "format", "") == "csv" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    with pause_garbage_collection(promotes_objects=True):
        run = importlib.import_module(f"errfold.cli.{options.module}").run
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: print_message(
            "warning", message, options.file_names
        )
        exit_status: int = run(options)
    sys.stdout.flush()
    return exit_status


def _discard_output() -> None:
    """Redirect stdout to the null device, or the flush at exit would print another error."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
