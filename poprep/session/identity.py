"""What makes two executables the same, and the hash that stands for it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from poprep.files.digests import digest
from poprep.session import Session, core_of
from poprep.version import POPREP_VERSION

_COMPILING_PACKAGES = ("ipusim", "popart", "poprep", "poprep_collectives", "poptorch", "popxl")
_FOLDED_BITS = 40


@cache
def current_release() -> str:
    """Return poprep's version and a digest of its source. Two commits with one version may compile differently."""
    parts: list[str | bytes] = []
    for spec in filter(None, map(find_spec, _COMPILING_PACKAGES)):
        for folder in map(Path, spec.submodule_search_locations or ()):
            for path in sorted(folder.rglob("[!.]*.py")):  # An editor's lock file starts with a dot.
                parts += [path.relative_to(folder.parent).as_posix(), path.read_bytes()]
    return f"{POPREP_VERSION}+{digest(*parts)}"


@dataclass(frozen=True)
class Identity:
    """Sessions with equal identities compile to the same Program."""

    facts: Mapping[str, str]
    """Everything that shapes the Program and is known before compiling, by a name that an error can show."""
    folded: Mapping[str, str] = field(default_factory=dict)
    """A digest of each tensor whose value has shaped the Program. Only compiling tells which those are."""
    release: str | None = None
    """None stands for `current_release()`, which a session that uses no file never needs to work out."""

    def stamped(self) -> Identity:
        """Return this identity with its release spelt out, as a file holds it."""
        return replace(self, release=self.release or current_release())

    @property
    def hash(self) -> int:
        """64 bits. The first 24 do not depend on `folded`, so they are known before compiling."""
        known = digest(json.dumps([dict(self.facts), self.stamped().release], sort_keys=True))
        whole = digest(known, json.dumps(dict(self.folded), sort_keys=True))
        return int(known, 16) >> _FOLDED_BITS << _FOLDED_BITS | int(whole, 16) % (1 << _FOLDED_BITS)

    def differences(self, other: Identity) -> list[str]:
        """Name what differs, the release aside."""
        facts = [key for key in {**self.facts, **other.facts} if self.facts.get(key) != other.facts.get(key)]
        folded = [key for key in {**self.folded, **other.folded} if self.folded.get(key) != other.folded.get(key)]
        return facts + [f"the value of '{name}'" for name in folded]


@dataclass(frozen=True)
class ExecutableInfo:
    """Where a session's executable came from. `poprep.executable_info` returns one."""

    hash: int
    """The same in every process for sessions that can share an executable."""
    path: Path | None
    """The file in the cache, or None if the session does not use the cache."""
    hit: bool
    """The Program came from the cache."""
    deserialized: bool
    """The Program came from a file, through the cache or `loadExecutable`."""


def executable_info(session: Session) -> ExecutableInfo:
    """Return a session's hash, its file in the executable cache, and whether that was a hit."""
    compilation = core_of(session).traits.compilation
    assert compilation
    return compilation.info()


def differ_only_in_folded(a: int, b: int) -> bool:
    """Tell whether two hashes may stem from the same facts and release."""
    return a >> _FOLDED_BITS == b >> _FOLDED_BITS
