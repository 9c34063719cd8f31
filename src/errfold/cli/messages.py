"""Rendering the library's messages for the command, with flags and files for parameters."""

import contextlib
import re
import shlex
import sys
from collections.abc import Mapping

from errfold.messages import NO_VALUE, Argument, Hint, Message, Parameter

_FLAG_NAMES = {"y_true": "true", "y_pred": "pred", "y": "train"}
# The parameter in a description such as "member 3 of y_pred['ets']", outside a user's quoted text.
_DATA_PARAMETER = re.compile(
    r"""'[^']*'|"[^"]*"|"""
    r"""\b(?P<name>y_true|y_pred|sample_weight|lag_points|climatology|by|series|^y$)\b"""
    r"""(?:\[(?P<key>'[^']*'|"[^"]*")\])?"""
)


def print_message(level: str, message: object, file_names: Mapping[str, str]) -> None:
    """Write one line to stderr. `file_names` describes `y_true` and each `y_pred`."""
    if isinstance(message, OSError) and message.filename:
        text = f"{message.strerror}: {message.filename}"
    else:
        text = (
            format_in_flags(message, file_names) if isinstance(message, Message) else str(message)
        )
    text = "".join(char if char.isprintable() else " " for char in text)
    if sys.stderr is not None:  # `print` would fall back on stdout
        with contextlib.suppress(OSError):
            print(f"errfold: {level}: {text.strip()}", file=sys.stderr, flush=True)


def format_in_flags(message: Message, file_names: Mapping[str, str]) -> str:
    """Render a message for the command. `file_names` describes `y_true` and each `y_pred`."""

    def format_argument(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match[0]
        flag = _format_flag(Parameter(match["name"]))
        return file_names.get(match[0], f"{flag} {match['key']}" if match["key"] else flag)

    texts = []
    for part in message.parts:
        if isinstance(part, Parameter):
            texts.append(file_names.get(part.name) or _format_flag(part))
        elif isinstance(part, Argument):
            texts.append(_DATA_PARAMETER.sub(format_argument, part.description))
        else:
            texts.append(part.command if isinstance(part, Hint) else part)
    return "".join(texts)


def _format_flag(parameter: Parameter) -> str:
    name = _FLAG_NAMES.get(parameter.name, parameter.name).replace("_", "-")
    if parameter.value is False:
        return f"--no-{name}"
    if parameter.value is True or parameter.value is NO_VALUE:
        return f"--{name}"
    return f"--{name} {shlex.quote(str(parameter.value))}"
