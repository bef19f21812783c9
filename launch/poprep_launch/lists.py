"""Lists of numbers and of hosts, with ranges: `0-2,4` and `node[0-2,4],login`."""

from __future__ import annotations

import itertools
import re
from collections import Counter

from poprep_launch.errors import LaunchError

MAX_ITEMS = 65_536


def expand_numbers(text: str, option: str) -> list[str]:
    """Return each number as text, since `08-10` keeps its leading zero."""
    numbers: list[str] = []
    for part in _items(text):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise LaunchError(f"{option}: {part!r} is neither a number nor a rising range, such as 0-3.")
        first, last = int(match[1]), int(match[2] or match[1])
        _check_length(len(numbers) + last - first + 1, text, option)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def expand_hosts(text: str) -> list[str]:
    """Return the host names that `text` lists. Raise LaunchError for a bad or repeated one."""
    hosts: list[str] = []
    for pattern in _items(text):
        # Splitting at the brackets leaves their contents at the odd places.
        parts = re.split(r"\[([^\[\]]+)\]", pattern)
        choices = [expand_numbers(part, "--host") if index % 2 else [part] for index, part in enumerate(parts)]
        for pieces in itertools.product(*choices):
            hosts.append("".join(pieces))
            _check_length(len(hosts), text, "--host")
            if not re.fullmatch(r"\w[\w.@-]*", hosts[-1], re.ASCII):
                raise LaunchError(
                    f"--host: {pattern!r} is not a host name. Give names such as a,b or node[0-2,4], without slot "
                    "counts: the instances are split evenly."
                )
    if repeated := [host for host, count in Counter(hosts).items() if count > 1]:
        raise LaunchError(f"--host names {repeated[0]} more than once. Name each host once.")
    return hosts


def _items(text: str) -> list[str]:
    """Split at commas and spaces outside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)


def _check_length(length: int, text: str, option: str) -> None:
    if length > MAX_ITEMS:
        raise LaunchError(f"{option}: {text!r} has more than {MAX_ITEMS:,} items.")
