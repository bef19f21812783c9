"""The handshake before every call that all ranks must make.

Each rank says which call it is in and gives a digest of what must be equal. That one mechanism catches different
graphs, different data, different calls and a rank that has left.
"""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from collectives.transport import share
from ipusim.errors import popart_runtime_error
from ipusim.site import user_source
from poprep.session.distribution import Distribution, translated_errors

SEEDING_REMEDY = (
    "Under plain mpirun every rank must pass the same weights and inputs. Seed every generator with one number on all "
    "ranks (np.random.seed(0), np.random.default_rng(0), torch.manual_seed(0)), or start the program with poprun, "
    "where each instance loads its own data."
)

_LABEL = "the handshake of a session call"
_SAMPLED_ELEMENTS = 1 << 14


def agree(distribution: Distribution, call: str, facts: Mapping[str, str] | None = None, remedy: str = "") -> None:
    """Return once every rank has reached `call` with the same `facts`; raise on all of them otherwise."""
    if distribution.layout.ranks == 1:
        return
    facts = facts or {}
    digest = hashlib.blake2b(repr(list(facts.items())).encode(), digest_size=8).hexdigest()
    views = exchange(distribution, {"call": call, "source": user_source(), "digest": digest})
    if len({view["call"] for view in views.values()}) > 1:
        places = _ranks_by_value({rank: f"{view['call']} at {view['source']}" for rank, view in views.items()})
        raise popart_runtime_error(
            f"The ranks are in different calls:{places}\nEvery rank must make these calls, in the same order."
        )
    if len({view["digest"] for view in views.values()}) > 1:
        everyones = exchange(distribution, dict(facts))
        subjects = dict.fromkeys(subject for theirs in everyones.values() for subject in theirs)
        for subject in subjects:
            values = {rank: theirs.get(subject, "nothing") for rank, theirs in everyones.items()}
            if len(set(values.values())) > 1:
                raise popart_runtime_error(
                    f"In {call}, {subject} differs between ranks:{_ranks_by_value(values)}\n{remedy}"
                )


def exchange(distribution: Distribution, value: Any) -> dict[int, Any]:
    """Return every rank's JSON-like `value`."""
    with translated_errors():
        return share(distribution.transport, value, distribution.ranks, _LABEL)


def checksum(array: np.ndarray, start: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)


def sample(array: np.ndarray) -> np.ndarray:
    """All of a small array, and evenly spaced elements of a large one: inputs are checked on every run."""
    return array if array.size <= _SAMPLED_ELEMENTS else array.flat[:: array.size // _SAMPLED_ELEMENTS | 1]


def describe(array: np.ndarray, sampled: bool = False) -> str:
    return f"{array.dtype.name}{list(array.shape)} with checksum {checksum(sample(array) if sampled else array):08x}"


def _ranks_by_value(values: Mapping[int, str]) -> str:
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(str(rank))
    return "".join(f"\n  rank {', '.join(those)}: {value}" for value, those in ranks.items())
