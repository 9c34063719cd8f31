"""The rule that selects the decimal mark of the CSV files of a call.

Only scored values count. An unambiguous one, such as 0.5 or 1.250,5, proves the mark of
its file. An ambiguous one, such as 1.250, takes the mark of its file, or else the one mark of the
call's files with the same delimiter. Without any proof, only comma-separated files in which every
value has a point are accepted, as a format such as %.3f writes them.

Files are streamed, so a mark may be assumed before it is proven. `validate` checks the assumptions.
"""

import collections
import dataclasses

from errfold.errors import InputError
from errfold.messages import Parameter


@dataclasses.dataclass(frozen=True)
class AmbiguousValue:
    text: str
    column: object
    line: int
    assumed_mark: str


@dataclasses.dataclass
class DelimiterEvidence:
    """The evidence from all the files that have one delimiter."""

    proven_marks: set[str] = dataclasses.field(default_factory=set)
    has_values_without_point: bool = False


@dataclasses.dataclass
class FileEvidence:
    delimiter: str
    shared: DelimiterEvidence
    proven_mark: str | None = None
    first_ambiguous: AmbiguousValue | None = None

    def record_proof(self, mark: str | None) -> None:
        if mark is not None and self.proven_mark is None:
            self.proven_mark = mark
            self.shared.proven_marks.add(mark)

    def get_current_mark(self) -> str | None:
        """Return the mark that values are being read with, whether proven or assumed."""
        if self.proven_mark is None and self.first_ambiguous is not None:
            return self.first_ambiguous.assumed_mark
        return self.proven_mark

    def resolve_mark(self) -> str | None:
        """Apply the rule to the evidence so far."""
        if self.proven_mark is not None:
            return self.proven_mark
        if len(self.shared.proven_marks) == 1:
            return next(iter(self.shared.proven_marks))
        if self.shared.proven_marks or self.shared.has_values_without_point:
            return None
        return "." if self.delimiter == "," else None


class DecimalMarks:
    """The evidence from every CSV file of one call."""

    def __init__(self) -> None:
        self._files: dict[str, FileEvidence] = {}
        self._delimiters: dict[str, DelimiterEvidence] = collections.defaultdict(DelimiterEvidence)

    def get_evidence(self, path: str, delimiter: str) -> FileEvidence:
        return self._files.setdefault(path, FileEvidence(delimiter, self._delimiters[delimiter]))

    def validate(self) -> None:
        """Raise for an ambiguous value whose assumed mark no other value confirmed."""
        for path, evidence in self._files.items():
            value = evidence.first_ambiguous
            if value is None or value.assumed_mark == evidence.resolve_mark():
                continue
            mark, other_mark = (".", ",") if "." in value.text else (",", ".")
            raise InputError(
                "{path}: line {line}: {text!r} in column {column!r} is ambiguous: pass "
                "{as_decimal_mark} to read it as {fraction}, or {as_thousands_separator} to read "
                "it as {integer}",
                path=path,
                line=value.line,
                text=value.text,
                column=value.column,
                as_decimal_mark=Parameter("decimal", mark),
                fraction=float(value.text.replace(mark, ".")),
                as_thousands_separator=Parameter("decimal", other_mark),
                integer=value.text.replace(mark, ""),
            )
