"""Resolving the command's files and flags to arrays, and naming the models."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from errfold.cli.paths import get_file_id, validate_distinct_paths
from errfold.errors import InputError, create_unknown_name_error
from errfold.formats.array_file import ArrayFile
from errfold.formats.detection import get_opener
from errfold.formats.single_arrays import RawFile, RawFormat
from errfold.runtime.patterns import Pattern, parse_pattern
from errfold.runtime.regions import Shape
from errfold.sources.array_opening import attach_dimensions

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq", ".gz", ".bz2", ".zst", ".lz4", ".zip"}


class ArrayLocation(NamedTuple):
    array_file: ArrayFile
    name: str  # empty if the format stores a single unnamed array

    def __str__(self) -> str:
        return f"{self.name!r} in {self.array_file.path}" if self.name else self.array_file.path

    def open(self, role: str) -> object:
        return attach_dimensions(self.array_file.open(self.name, role))


class ArrayResolver:
    """The files of one command. The first holds the truth, and the models if it is alone."""

    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._options = options
        self._stack = stack
        truth_path, *prediction_paths = options.files
        self._truth_format, self._prediction_format = _parse_raw_formats(
            options.dtype, options.offset or (0, 0)
        )
        for flag in ("shape", "offset"):
            if options.dtype is None and getattr(options, flag):
                raise InputError(
                    "--{flag} is for files of raw numbers, so it needs --dtype", flag=flag
                )
        paths = [*options.files, options.train, options.sample_weight, options.lag_points]
        paths.append(options.climatology)
        existing_paths = [path for path in paths if path and os.path.exists(path)]
        if options.dtype and all(map(get_opener, existing_paths)):
            for path in options.files:
                os.stat(path)  # a missing file is the more likely cause
            raise InputError(
                "--dtype is for files of raw numbers, but these files store their data types"
            )
        validate_distinct_paths(prediction_paths)
        array_file = self._open_file(truth_path, self._truth_format, options.shape or (-1,))
        if not prediction_paths and (array_file.names == [""] or not options.pred):
            raise InputError(
                "give the truth's file and then each model's, as in two .npy files, or one file of "
                "several arrays with --true and --pred"
            )
        self.truth = _locate_array(array_file, options.true, "--true")
        self._prediction_files = [
            self._open_file(path, self._prediction_format, None) for path in prediction_paths
        ]
        self._files = [array_file, *self._prediction_files]
        self._validate_array_flags()
        self.names_models_by_array = False

    def find_models(self) -> dict[str, ArrayLocation]:
        """Return each model's array by name: that of its file, of its array, or both if needed."""
        prediction_files = self._prediction_files or [self.truth.array_file]
        locations = []
        for array_file in prediction_files:
            locations += self._find_predictions(array_file)
        for array_file, name in locations:
            if name == self.truth.name and self._is_truth_file(array_file):
                raise InputError(
                    "{truth} is given as both the truth and a prediction", truth=self.truth
                )
        has_distinct_names = len({location.name for location in locations if location.name}) > 1
        is_selected = bool(self._options.pred) and locations[0].name not in ("", self.truth.name)
        uses_array_name = has_distinct_names or (len(prediction_files) == 1 and is_selected)
        if len(self._options.variables) > 1:  # each variable has another array in every model
            uses_array_name = False
        uses_file_name = len(prediction_files) > 1 or not uses_array_name
        self.names_models_by_array = uses_array_name
        if self._options.names:
            return dict(zip(self._parse_model_names(locations), locations, strict=True))
        file_names = dict(
            zip(self._prediction_files, _get_short_names(self._prediction_files), strict=True)
        )
        models = {}
        for location in locations:
            file_name = file_names.get(location.array_file, "") if uses_file_name else ""
            array_name = location.name if uses_array_name else ""
            models[":".join(filter(None, [file_name, array_name])) or "pred"] = location
        return models

    def open_auxiliary_array(self, name: str, role: str, are_numbers: bool = False) -> object:
        """Return weights or labels: an array in the files, a file, or the name of a coordinate."""
        for array_file in self._files:
            if name in array_file.coordinates and not are_numbers:
                return name.rpartition("/")[2]  # the library checks that the files agree on it
            if array_file.has(name):
                if role == "climatology" and len(self._options.variables) > 1:
                    raise InputError("with several {true}, {climatology} names a file of them all")
                return _locate_array(array_file, name, role).open(role)
        if self.is_file(name):
            flag = f"--{role.split()[0].replace('_', '-')}"
            raw_format = self._truth_format if are_numbers else None
            array_file = self._open_file(name, raw_format, self._get_truth_shape())
            has_variables = len(array_file.names) > 1 or len(self._options.variables) > 1
            if role == "climatology" and has_variables and self.truth.name:
                name = array_file.resolve_name(self.truth.name, flag)
                return ArrayLocation(array_file, name).open(role)
            return _locate_only_array(array_file, flag).open(role)
        if any(array_file.may_name_dimensions for array_file in self._files):
            return name  # a dimension, or a datetime component
        array_names: list[str] = []
        for array_file in self._files:
            array_names += filter(None, array_file.names)
        raise create_unknown_name_error("array or file", name, array_names)

    def is_file(self, name: str) -> bool:
        return not any(array_file.has(name) for array_file in self._files) and (
            get_opener(name) is not None or os.path.isfile(name)
        )

    def get_column_name(self, name: str) -> str:
        """Return the result column's name: store for store.npy, month for time.month."""
        if any(array_file.has(name) for array_file in self._files):
            return name
        return Path(name).stem if self.is_file(name) else name.rpartition(".")[2]

    def open_history(self) -> tuple[object, object]:
        """Return the values of --train, and the labels of --train-series or None."""
        array_file = self._open_file(self._options.train, self._truth_format, (-1,))
        truth_name = self.truth.name if array_file.has(self.truth.name) else None
        values = _locate_array(array_file, truth_name, "--true").open("train")
        series_name = self._options.train_series
        if series_name is None:
            return values, None
        if array_file.has(series_name):
            location = ArrayLocation(array_file, series_name)
        else:
            location = _locate_only_array(self._open_file(series_name, None, ()), "--train-series")
        return values, location.open("train series")

    def _parse_model_names(self, locations: list[ArrayLocation]) -> list[str]:
        names = [name.strip() for name in self._options.names.split(",")]
        if len(set(names)) != len(locations) or len(names) != len(locations):
            raise InputError(
                "--names needs {count} different names, for {arrays}",
                count=len(locations),
                arrays=", ".join(map(str, locations)),
            )
        return names

    def _is_truth_file(self, array_file: ArrayFile) -> bool:
        return get_file_id(array_file.path) == get_file_id(self.truth.array_file.path)

    def _find_predictions(self, array_file: ArrayFile) -> list[ArrayLocation]:
        options = self._options
        truth = self.truth
        if array_file.names == [""] or not options.pred:
            return [
                _locate_array(
                    array_file, truth.name if array_file.has(truth.name) else None, "--pred"
                )
            ]
        is_only_file = array_file is truth.array_file
        reserved = [
            options.sample_weight,
            options.lag_points,
            options.climatology,
            *(options.by or ()),
            *(options.series or ()),
        ]
        if is_only_file:
            reserved.append(truth.name)
        available = [name for name in array_file.names if name not in reserved]
        names: list[str] = []
        for name in map(parse_pattern, options.pred):
            if isinstance(name, Pattern) and not array_file.has(name):
                names += Pattern(name.lstrip("/")).filter_names(available, f" in {array_file.path}")
            else:
                names.append(array_file.resolve_name(name, "--pred"))
        if is_only_file and truth.name in names:
            raise InputError(
                "--pred names the true values, {truth}: if the predictions are in another file, "
                "give that too",
                truth=truth,
            )
        model_names = [name for name in names if name != truth.name]
        if (
            not self._is_truth_file(array_file)
            and model_names
            and array_file.has(truth.name)
            and all(map(truth.array_file.has, model_names))
        ):
            raise InputError(
                "{path} and {other_path} each hold both {name!r} and {prediction!r}, so the truth "
                "of one would be paired with the predictions of the other: score each file by "
                "itself with --save, and merge them with errfold merge",
                path=truth.array_file.path,
                other_path=array_file.path,
                name=truth.name,
                prediction=model_names[0],
            )
        return [ArrayLocation(array_file, name) for name in dict.fromkeys(names)]

    def _validate_array_flags(self) -> None:
        for flag, array_files in [("true", self._files[:1]), ("pred", self._prediction_files)]:
            are_unnamed = all(array_file.names == [""] for array_file in array_files)
            if getattr(self._options, flag) and array_files and are_unnamed:
                raise InputError(
                    "--{flag} selects from a file of several arrays, but {path} is one array",
                    flag=flag,
                    path=array_files[0].path,
                )

    def _open_file(self, path: str, raw_format: RawFormat | None, shape: Shape | None) -> ArrayFile:
        """Open a file. A raw file's `shape` defaults to that of a prediction."""
        os.stat(path)  # gives one error for a missing file, whatever library would open it
        if opener := get_opener(path):
            array_file = opener(path, self._stack)
            array_file.trust_fill = bool(self._options.trust_fill)
            return array_file
        if raw_format is None or Path(path).suffix.lower() in _TABLE_SUFFIXES:
            raise InputError(
                "{path} is not a file of arrays (.npy, .npz, .h5, .nc or .zarr): arrays cannot be "
                "scored beside a table, and raw numbers, other than labels, need --dtype",
                path=path,
            )
        return RawFile(path, raw_format, self._get_prediction_shape() if shape is None else shape)

    def _get_truth_shape(self) -> Shape:
        if self._options.dtype is None:
            return ()  # nothing is raw
        shape = tuple(self.truth.array_file.open(self.truth.name, "y_true").values.shape)
        requested_shape = self._options.shape or shape
        if len(requested_shape) != len(shape) or any(
            expected not in (-1, actual)
            for expected, actual in zip(requested_shape, shape, strict=True)
        ):
            raise InputError(
                "--shape is {requested_shape}, but {truth} has the shape {shape}",
                requested_shape=requested_shape,
                truth=self.truth,
                shape=shape,
            )
        return shape

    def _get_prediction_shape(self) -> Shape:
        shape = list(self._get_truth_shape())
        options = self._options
        if options.levels or options.ensemble:
            axis = -1 if options.pred_axis is None else options.pred_axis
            if not isinstance(axis, int) or not -len(shape) - 1 <= axis <= len(shape):
                raise InputError(
                    "--pred-axis must be a number from 0 to {dimension_count}, not {axis}",
                    dimension_count=len(shape),
                    axis=axis,
                )
            shape.insert(axis % (len(shape) + 1), -1)
        return tuple(shape)


def _locate_array(array_file: ArrayFile, name: str | None, flag: str) -> ArrayLocation:
    return ArrayLocation(
        array_file, "" if array_file.names == [""] else array_file.resolve_name(name, flag)
    )


def _locate_only_array(array_file: ArrayFile, flag: str) -> ArrayLocation:
    if len(array_file.names) != 1:
        raise InputError(
            "{flag} takes a file of one array, but {path} holds {count:,}",
            flag=flag,
            path=array_file.path,
            count=len(array_file.names),
        )
    return ArrayLocation(array_file, array_file.names[0])


def _parse_raw_formats(text: str | None, offsets: tuple[int, int]) -> tuple[RawFormat | None, ...]:
    """Parse `--dtype` into the raw formats of the truth and of the predictions."""
    if text is None:
        return None, None
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        names = [name.strip() for name in text.split(",")]
        if len(names) <= 2 and all(np.dtype(name).kind in "biuf" for name in names):
            return tuple(
                RawFormat(np.dtype(name), name.startswith(("<", ">", "=")), offset)
                for name, offset in zip((names[0], names[-1]), offsets, strict=True)
            )
    raise InputError(
        "--dtype {text!r} is not a type of real numbers such as float32, int16 or '>f8', nor one "
        "for the truth and one for the predictions",
        text=text,
    )


def _get_short_names(array_files: list[ArrayFile]) -> list[str]:
    """Name files by their stems, or if those repeat, by their directories or their paths."""
    paths = [Path(os.path.abspath(array_file.path)) for array_file in array_files]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths]):
        if len({*names}) == len(names):
            return names
    return [array_file.path for array_file in array_files]
