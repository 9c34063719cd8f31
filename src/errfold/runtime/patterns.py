"""Names with wildcards, for the columns of a table or the arrays in a file."""

import fnmatch
from collections.abc import Callable, Iterable

from errfold.errors import InputError, format_choices


class Pattern(str):
    """A name in which `*`, `?` and `[...]` work as they do in a shell."""

    def filter_names(
        self,
        names: Iterable[object],
        where: str = "",
        get_variants: Callable[[str], Iterable[str]] | None = None,
    ) -> list[str]:
        """Return the names that match, in their given order. Raise if there are none.

        With `get_variants`, a name matches if one of its variants does, ignoring case.
        """
        candidates = [name for name in names if isinstance(name, str)]
        normalize = str.casefold if get_variants else str

        def is_match(name: str) -> bool:
            variants = get_variants(name) if get_variants else [name]
            return any(fnmatch.fnmatchcase(normalize(text), normalize(self)) for text in variants)

        if matches := [name for name in candidates if is_match(name)]:
            return matches
        raise InputError(
            "nothing{where} matches the pattern {pattern!r}{choices}",
            where=where,
            pattern=self,
            choices=format_choices(candidates),
        )


def parse_pattern(name: str) -> str:
    """Return a `Pattern` if the name has a wildcard, and otherwise the name."""
    return Pattern(name) if any(wildcard in name for wildcard in "*?[") else name
