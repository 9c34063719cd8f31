"""`--bins`."""

from errfold.cli.flags import BinnedName
from errfold.errors import InputError
from errfold.sources.bins import Bins


def apply_bins(name: str, values: object) -> object:
    """Return the `Bins` of `values` if `name` is from `--bins`, or else `values`."""
    return Bins(values, name.edges) if isinstance(name, BinnedName) else values


def validate_binned_names(names: list[str]) -> None:
    for name in names:
        if isinstance(name, BinnedName) and names.count(name) > 1:
            raise InputError("--bins names {name!r}, as another --by or --bins does", name=name)
