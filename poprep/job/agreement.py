"""The handshake before every call that all ranks must make.

Each rank says which call it is in and gives a digest of what must be equal. That one mechanism catches different
graphs, different data, different calls and a rank that has left.
"""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import xxhash

from ipusim.errors import popart_runtime_error
from ipusim.site import user_source
from poprep.job.distribution import Distribution
from poprep_collectives.errors import CollectiveError, RankLeftError
from poprep_collectives.transport import share

SEEDING_REMEDY = (
    "Under plain mpirun every rank must pass the same weights and inputs. Seed every generator with one number on all "
    "ranks (np.random.seed(0), np.random.default_rng(0), torch.manual_seed(0)), or start the program with poprun, "
    "where each instance loads its own data."
)

_LABEL = "the handshake of a session call"
_LONGEST_VALUE = 400

_joint_runs = 0


def joint_runs() -> int:
    """How many runs, of any session, all ranks have made together."""
    return _joint_runs


def count_run(distribution: Distribution) -> None:
    global _joint_runs
    _joint_runs += distribution.layout.ranks > 1 and not distribution.is_confined


def agree(
    distribution: Distribution,
    call: str,
    facts: Mapping[str, str] | None = None,
    remedy: str = "",
    sources: Mapping[str, str] | None = None,
) -> None:
    """Return once every rank has reached `call` with the same `facts`; raise on all of them otherwise.

    `sources` has the user's source line for some facts. It is shown and not compared, as paths vary between hosts.
    """
    if len(distribution.ranks) == 1:
        return
    facts = facts or {}
    digest = hashlib.blake2b(repr(list(facts.items())).encode(), digest_size=8).hexdigest()
    view = {"call": call, "session": distribution.serial, "source": user_source(), "digest": digest}
    views = exchange(distribution, view, call)
    several_sessions = len({view["session"] for view in views.values()}) > 1
    if several_sessions or len({view["call"] for view in views.values()}) > 1:
        form = "{call} (session {session}) at {source}" if several_sessions else "{call} at {source}"
        places = _ranks_by_value({rank: form.format_map(view) for rank, view in views.items()})
        raise popart_runtime_error(
            f"The ranks are in different calls:{places}\nEvery rank must make these calls, in the same order."
        )
    if len({view["digest"] for view in views.values()}) > 1:
        cited = {subject: [value, (sources or {}).get(subject) or view["source"]] for subject, value in facts.items()}
        if difference := _first_difference(exchange(distribution, cited, call)):
            raise popart_runtime_error(f"In {call}, {difference}\n{remedy}")


def exchange(distribution: Distribution, value: Any, call: str = "a session call") -> dict[int, Any]:
    """Return every rank's JSON-like `value`."""
    try:
        return share(distribution.transport, value, distribution.ranks, _LABEL)
    except CollectiveError as error:
        waiting = f"Rank {distribution.layout.rank} is in {call} at {user_source()}."
        if isinstance(error, RankLeftError):
            raise popart_runtime_error(
                f"Rank {error.rank} left the job after {_joint_runs} run{'s' * (_joint_runs != 1)}. {waiting} "
                "Every rank must make the same calls, and the same number of runs."
            ) from None
        raise popart_runtime_error(f"{error} {waiting}") from None


def checksum(array: np.ndarray, start: int = 0) -> int:
    """Return 63 bits that depend on every byte, and on `start`, which may be the checksum of what came before."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start) >> 1


def describe(array: np.ndarray) -> str:
    return f"{array.dtype.name}{list(array.shape)} with checksum {checksum(array):016x}"


def _first_difference(facts: Mapping[int, Mapping[str, list[str]]]) -> str | None:
    """Describe the earliest subject whose value is not the same in every rank's values and sources."""
    for subject in dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*facts.values())))):
        cited = {rank: theirs.get(subject) for rank, theirs in facts.items()}
        if len({pair and pair[0] for pair in cited.values()}) > 1:
            texts = {rank: f"{_short(pair[0])} at {pair[1]}" if pair else "absent" for rank, pair in cited.items()}
            return f"{subject} differs between ranks:{_ranks_by_value(texts)}"
    return None


def _short(text: str) -> str:
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:_LONGEST_VALUE]}... (checksum {zlib.crc32(text.encode()):08x})"


def _ranks_by_value(values: Mapping[int, str]) -> str:
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(str(rank))
    return "".join(f"\n  rank {', '.join(those)}: {value}" for value, those in ranks.items())
