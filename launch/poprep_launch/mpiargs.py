"""The launcher's arguments that scripts give to poprun. Upstream runs Open MPI, so they are in its spelling."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from poprep_launch.errors import LaunchError

# Options that poprun sets itself, each with what to use in its place.
_RESERVED = (
    dict.fromkeys(("n", "np", "c", "N", "npernode", "ppn"), "--num-instances")
    | dict.fromkeys(("H", "host", "hosts"), "--host")
    | dict.fromkeys(
        ("prepend-rank", "prepend-pattern", "l", "xml", "outfile-pattern", "errfile-pattern"), "--tag-output"
    )
)
# Open MPI's options that Hydra rejects and has no need of, each with its number of values.
_ONLY_OPEN_MPI = (
    dict.fromkeys(("allow-run-as-root", "oversubscribe", "nooversubscribe", "use-hwthread-cpus", "q", "quiet"), 0)
    | dict.fromkeys(("report-bindings", "display-map", "display-allocation", "enable-recovery"), 0)
    | dict.fromkeys(("prefix", "map-by", "rank-by"), 1)
    | dict.fromkeys(("mca", "gmca", "prtemca", "pmixmca"), 2)
)


@dataclass
class MpiArguments:
    """The user's launcher arguments, sorted by who acts on them."""

    words: list[str] = field(default_factory=list)
    """For the launcher, in its own spelling."""
    variables: dict[str, str] = field(default_factory=dict)
    """From `-x`."""
    dropped: list[str] = field(default_factory=list)
    # poprun relays the output itself, so these are its job under either launcher.
    output_folder: str | None = None
    timestamps: bool = False
    merge_stderr: bool = False


def translate(texts: Iterable[str], is_open_mpi: bool) -> MpiArguments:
    """Sort out the arguments. Whatever is not known here goes to the launcher as it is."""
    result, rest = MpiArguments(), [word for text in texts for word in _words(text)]

    def values(option: str, count: int) -> list[str]:
        if len(rest) < count:
            raise LaunchError(f"The MPI argument {option} needs {count} value{'s' * (count > 1)} after it.")
        return [rest.pop(0) for _ in range(count)]

    while rest:
        word = rest.pop(0)
        name = word.lstrip("-") if word.startswith("-") else ""
        if name in _RESERVED:
            raise LaunchError(f"poprun sets the MPI argument {word} itself. Use its option {_RESERVED[name]}.")
        if name == "x":
            variable, is_set, value = values(word, 1)[0].partition("=")
            if not variable:
                raise LaunchError(f"The MPI argument -x needs NAME or NAME=value, but has '={value}'.")
            if is_set or variable in os.environ:
                result.variables[variable] = value if is_set else os.environ[variable]
        elif name == "output-filename":
            (result.output_folder,) = values(word, 1)
        elif name == "timestamp-output":
            result.timestamps = True
        elif name == "merge-stderr-to-stdout":
            result.merge_stderr = True
        elif name in _ONLY_OPEN_MPI:
            (result.words if is_open_mpi else result.dropped).extend([word, *values(word, _ONLY_OPEN_MPI[name])])
        elif name == "wd":
            result.words.append("-wdir")
        elif name != "tag-output":
            result.words.append(word)
    return result


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise LaunchError(f"Cannot read the MPI arguments {text!r}: {str(error).lower()}.") from None
