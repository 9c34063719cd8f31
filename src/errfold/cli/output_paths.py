"""Validating output paths. An output flag whose path is omitted consumes the next input's path."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from errfold.cli.paths import expand_directories, expand_files, get_file_id
from errfold.errors import InputError
from errfold.formats.detection import is_zarr
from errfold.output.index_lists import HEADER
from errfold.runtime.atomic_files import is_special_file

if TYPE_CHECKING:
    from errfold.engine.checkpoint import Run

_IMAGE_PREFIXES = (b"\x89PNG", b"\xff\xd8\xff", b"%PDF", b"%!PS", b"GIF8", b"<svg")
_IMAGE_MARKERS = (b"<!DOCTYPE svg", b"WEBPVP8")
_OVERWRITE_ADVICE = (
    "if the output's name was left out, add it, or to replace the file, pass --overwrite"
)


def validate_output_paths(outputs: Mapping[str, str], inputs: Sequence[str]) -> None:
    """Raise if an output equals another or an input, or is inside an input directory.

    `outputs` maps each flag to its path.
    """
    flags_by_file: dict[Hashable, str] = {}
    input_directories: set[Hashable] = set()
    for pattern in inputs:
        input_directories.update(map(get_file_id, expand_directories(pattern)))
    for flag, path in outputs.items():
        if get_file_id(path) in flags_by_file:
            raise InputError(
                "{other_flag} and {flag} both name {path}",
                other_flag=flags_by_file[get_file_id(path)],
                flag=flag,
                path=path,
            )
        flags_by_file[get_file_id(path)] = flag
        for directory in map(str, Path(path).resolve().parents):
            if is_zarr(directory) or get_file_id(directory) in input_directories:
                kind = "Zarr store" if is_zarr(directory) else "input directory"
                raise InputError(
                    "{flag} {path} would become a part of the {kind} {directory}: write it "
                    "elsewhere",
                    flag=flag,
                    path=path,
                    kind=kind,
                    directory=directory,
                )
    if any(map(os.path.isfile, outputs.values())):
        for pattern in inputs:
            for path in expand_files(pattern):
                if output_flag := flags_by_file.get(get_file_id(path)):
                    raise InputError(
                        "{output_flag} would overwrite the input {path}",
                        output_flag=output_flag,
                        path=path,
                    )


def validate_output_formats(outputs: Mapping[str, str]) -> None:
    """Raise if an output would replace a file that is not in its flag's format."""
    for flag, path in outputs.items():
        kind, has_format = _OUTPUT_FORMATS[flag]
        if _has_content(path) and not has_format(path):
            raise InputError(
                "{flag} would replace {path}, which is not {kind}: {overwrite_advice}",
                flag=flag,
                path=path,
                kind=kind,
                overwrite_advice=_OVERWRITE_ADVICE,
            )


def validate_runs_are_kept(path: str, kept: Iterable[Run], spare: int = 0) -> None:
    """Raise if the checkpoint at `path` has more than `spare` runs that are not in `kept`."""
    identities = set[str]().union(*kept)
    from errfold.engine import checkpoint

    runs = checkpoint.read_summary(path).runs if _has_content(path) else ()
    lost_count = sum(not run <= identities for run in runs)
    if lost_count > spare:
        raise InputError(
            "--save would replace {path}, and lose {lost_count:,} of the runs in it: to add to it, "
            "give it to errfold merge as an input too; {overwrite_advice}",
            path=path,
            lost_count=lost_count,
            overwrite_advice=_OVERWRITE_ADVICE,
        )


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and not is_special_file(path) and os.path.getsize(path) > 0


def _read_prefix(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(128)


def _is_image(path: str) -> bool:
    prefix = _read_prefix(path)
    return prefix.startswith(_IMAGE_PREFIXES) or any(marker in prefix for marker in _IMAGE_MARKERS)


def _is_report(path: str) -> bool:
    from errfold.report.document import MARKER

    return MARKER.encode() in _read_prefix(path)


def _is_checkpoint(path: str) -> bool:
    from errfold.engine import checkpoint

    try:
        checkpoint.read_summary(path)
    except ValueError:
        return False
    return True


_OUTPUT_FORMATS = {
    "--undefined": ("a list of positions", lambda path: _read_prefix(path).startswith(HEADER)),
    "--save": ("a checkpoint", _is_checkpoint),
    "--plot": ("an image", _is_image),
    "--report": ("a report", _is_report),
}
