"""Error messages as data, so that Python names keyword arguments and the command names flags."""

import ast
import dataclasses
import string
from collections.abc import Iterator, Mapping

NO_VALUE = ...  # a singleton, so it survives pickling


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A parameter of the public call, as in `time`, `time=` or `time=False`."""

    name: str
    value: object = NO_VALUE
    has_equals_sign: bool = False

    def __str__(self) -> str:
        if self.value is not NO_VALUE:
            return f"{self.name}={self.value!r}"
        return f"{self.name}=" if self.has_equals_sign else self.name


@dataclasses.dataclass(frozen=True)
class Argument:
    """The description of a data argument, such as `y_pred['ets']` or `y_true column 'sales'`."""

    description: str

    def __str__(self) -> str:
        return self.description


@dataclasses.dataclass(frozen=True)
class Hint:
    """Advice that differs between the interfaces. Each is plain text, and may be empty."""

    python: str = ""
    command: str = ""

    def __str__(self) -> str:
        return self.python


Part = str | Parameter | Argument | Hint


def parse_template(template: str, values: Mapping[str, object]) -> Iterator[Part]:
    """Split a `str.format` template into parts.

    A field that is in `values` is formatted, and never parsed again, so a user's text stays text.
    The format `{name:argument}` marks an `Argument`. Any other field is a `Parameter`, written as
    `{time}`, `{time=}` or `{time=False}`.
    """
    formatter = string.Formatter()
    for text, field, format_spec, conversion in formatter.parse(template):
        yield text
        if field is None:
            continue
        if field not in values:
            name, equals_sign, literal = field.partition("=")
            value = ast.literal_eval(literal) if literal else NO_VALUE
            yield Parameter(name, value, bool(equals_sign))
        elif isinstance(value := values[field], Parameter | Argument | Hint):
            yield value
        elif isinstance(value, Message):
            yield from value.parts
        elif format_spec == "argument":
            yield Argument(str(value))
        else:
            yield format(formatter.convert_field(value, conversion), format_spec or "")


class Message:
    """Text that names parameters. It may be a value in the template of another."""

    def __init__(self, template: str, /, **values: object) -> None:
        self.parts = tuple(part for part in parse_template(template, values) if part != "")

    def __str__(self) -> str:
        return "".join(map(str, self.parts))
