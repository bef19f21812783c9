"""The ways in which a user can say which system a report is for."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from ipusim.devices import System, UnsuitableSystem, described_system, find_system
from poprep.files.atomic import local_path

SystemChoice = System | str | os.PathLike[str] | Mapping[str, Any]
"""A system's name, a description of one, or a JSON file that holds a description."""

_LARGEST_FILE = 2**20


def chosen_system(choice: SystemChoice) -> System:
    """Return the system, or raise `UnsuitableSystem`. A built-in name comes before a file of that name."""
    if isinstance(choice, System):
        return choice
    if isinstance(choice, Mapping):
        return described_system(choice)
    if isinstance(choice, os.PathLike):
        return _read_system(choice)
    try:
        return find_system(choice)
    except UnsuitableSystem as error:
        if not (isinstance(choice, str) and ("." in choice or os.sep in choice or os.path.isfile(choice))):
            raise UnsuitableSystem(f"{error} For a system of your own, give a JSON file that describes it.") from None
    return _read_system(choice)


def _read_system(file: str | os.PathLike[str]) -> System:
    path = local_path(file)
    try:
        with path.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UnsuitableSystem("It is over 1 MiB, and a description takes a few lines of JSON.")
        return described_system(json.loads(content), path.stem)
    except OSError as error:
        problem = f"{error.strerror}. Give a JSON file, or a name such as bow-pod64."
    except UnsuitableSystem as error:
        problem = str(error)
    except (ValueError, RecursionError) as error:
        problem = f"It is not JSON ({error})."
    raise UnsuitableSystem(f"Cannot read a system from '{path}': {problem}")
