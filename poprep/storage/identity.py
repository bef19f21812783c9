"""What makes two executables the same, and the hash that stands for it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import poprep


@dataclass(frozen=True)
class Identity:
    facts: Mapping[str, str]
    """Everything that shapes the Program and is known before compiling, by a name that an error can show."""
    folded: Mapping[str, str] = field(default_factory=dict)
    """A digest of each tensor whose value has shaped the Program. Only compiling tells which those are."""
    release: str = poprep.__version__

    @property
    def hash(self) -> int:
        return int(digest(json.dumps([dict(self.facts), dict(self.folded), self.release], sort_keys=True)), 16)

    def differences(self, other: Identity) -> list[str]:
        """Name what differs, the release aside."""
        facts = [key for key in {**self.facts, **other.facts} if self.facts.get(key) != other.facts.get(key)]
        folded = [key for key in {**self.folded, **other.folded} if self.folded.get(key) != other.folded.get(key)]
        return facts + [f"the value of '{name}'" for name in folded]


@dataclass(frozen=True)
class ExecutableInfo:
    hash: int
    """The same in every process for sessions that can share an executable."""
    path: Path | None
    """The file in the cache, or None if the session does not use the cache."""
    hit: bool
    """The Program came from the cache."""
    deserialized: bool
    """The Program came from a file, through the cache or `loadExecutable`."""


def executable_info(session: Any) -> ExecutableInfo:
    """Return a session's hash, its file in the executable cache, and whether that was a hit."""
    if not hasattr(session, "_executable"):
        raise TypeError(f"Expected a PopART or PopXL session, but got {type(session).__name__}.")
    return session._executable.info()


def digest(*parts: str | bytes | memoryview) -> str:
    """64 bits, in hexadecimal."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:16]


def array_digest(array: np.ndarray) -> str:
    return digest(f"{array.dtype.name}{array.shape}", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
