"""Options that are given as text: a file of calls, or JSON."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from poptorch import enums


class ConfigFileError(Exception):
    """A line of a file of options cannot be applied."""


def apply_file(options: Any, path: str | os.PathLike[str]) -> None:
    """Run each line of the file as a call on `options`."""
    names = {"options": options, "poptorch": sys.modules["poptorch"], "torch": torch}
    for number, line in enumerate(Path(path).expanduser().read_text("utf-8-sig").splitlines(), 1):
        if (call := line.strip()) and not call.startswith("#"):
            try:
                exec(compile(f"options.{call}", path, "exec"), names)
            except (SyntaxError, NameError, AttributeError, TypeError) as error:
                raise ConfigFileError(
                    f"{error.msg if isinstance(error, SyntaxError) else error} at line {number} of {path}: {call}\n"
                    "Each line must be one call of a method of Options, such as deviceIterations(4)."
                ) from error


def apply_json(options: Any, text: str) -> None:
    """Call the method that each key names. A list is several arguments, and "OutputMode.All" an enum's member."""
    try:
        calls = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise ValueError(f'Options in JSON look like {{"deviceIterations": 4}}, but got {text!r}: {error}') from None
    for name, value in calls.items():
        method = functools.reduce(getattr, name.split("."), options)
        method(*map(_argument, value if isinstance(value, list) else [value]))


def _argument(value: Any) -> Any:
    kind, _, name = str(value).removeprefix("poptorch.").partition(".")
    return getattr(getattr(enums, kind, None), "__members__", {}).get(name, value)
