"""poprun's config files: one `option = value` on each line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from poprep_launch.errors import LaunchError

# People also paste the lines of a shell command, with their dashes, quotes and final backslash.
_SETTING = re.compile(
    r"""(?:--)? (?P<name> [A-Za-z][\w-]*)
        (?: (?: \s*[=:]\s* | \s+) (?: "(?P<double>(?:[^"\\]|\\.)*)" | '(?P<single>[^']*)' | (?P<plain>(?!\#).*?) ) )??
        (?: \s*\\ | \s+\#.* )?""",
    re.VERBOSE,
)
_IGNORED = re.compile(r"([#;].*|\[[\w .-]+\])?")


def read_config(name: str) -> Iterator[tuple[str, str]]:
    """Yield where each setting stands, and the setting as `--option=value`. An option alone means yes."""
    try:
        lines = Path(name).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise LaunchError(f"Cannot read the config file {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LaunchError(f"The config file {name} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if _IGNORED.fullmatch(line):
            continue
        place = f"{name}, line {number}"
        if not (match := _SETTING.fullmatch(line)):
            raise LaunchError(f"{place}: {line[:80]!r} is not of the form option = value.")
        double = match["double"] and re.sub(r'\\(["\\])', r"\1", match["double"])
        value = next((text for text in (double, match["single"], match["plain"]) if text is not None), "yes")
        yield place, f"--{match['name'].lower().replace('_', '-')}={value}"


def write_config(name: str, settings: Iterable[str]) -> None:
    """Write settings of the form `--option=value` so that `read_config` gives them back."""
    lines = []
    for setting in settings:
        option, _, value = setting.removeprefix("--").partition("=")
        value = " ".join(value.replace("\\\n", " ").splitlines())
        if not re.fullmatch(r"[\w.,:/\[\]-]+", value):
            value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
        lines.append(f"{option} = {value}\n")
    try:
        Path(name).expanduser().write_text("".join(lines), encoding="utf-8")
    except OSError as error:
        raise LaunchError(f"Cannot write the config file {name}: {error.strerror}.") from None
