"""Refusing a Program that cannot fit in the host's memory, before the kernel kills the process for trying.

A refusal rests on the least that a rank can hold, so it never stops a job that would have run in memory. The advice
rests on the most, so that it can be followed.
"""

from __future__ import annotations

import gc
import mmap
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import numpy as np

from ipusim.engine.resident import resident_entries
from ipusim.errors import popart_exception
from ipusim.ops.transfer import RemoteStore
from ipusim.program import Program
from ipusim.site import WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST
from ipusim.state import Variable
from ipusim.types import TensorType, carrier
from poprep_collectives import Grouping, Layout
from poprep_collectives.host import MemoryLimit, memory_limits, process_limits
from poprep_collectives.launcher import owning_launch
from poprep_collectives.layout import divisors
from poprep_collectives.settings import MEMORY_CHECK, REMOTE_FOLDER

# A rank takes at most this factor times its share of the variables, plus these bytes.
_HEADROOM, _OVERHEAD = 1.3, 200e6
_NEGLIGIBLE_BYTES = 1 << 24  # Reading the limits would cost small sessions a millisecond.


def host_memory() -> int:
    """Return the most bytes that this process could get: the host's, or less under a cgroup or `ulimit`."""
    return min([_lasting_limit(), *(limit.size for limit in process_limits())])


def check_fits(subject: str, type: TensorType, copies: int = 1) -> None:
    """Refuse `copies` of a tensor if they alone exceed the host's memory."""
    needed = copies * type.size * carrier(type.dtype).itemsize
    if needed > host_memory() and MEMORY_CHECK.is_on(popart_exception):
        each, remedy = ("", "") if copies == 1 else (f" in each of {copies:,} copies", ", use fewer replicas")
        raise popart_exception(
            f"{subject} is {type}{each}, which takes {_gib(needed)} ({needed:,} bytes), but this host has "
            f"{_gib(host_memory())} of memory for this process. Make it smaller{remedy}, or run with more memory."
        )


def check_capacity(program: Program, layout: Layout, host: Mapping[str, np.ndarray] | None = None) -> None:
    """Refuse a Program whose variables together cannot fit on this rank.

    `host` has the variables' values. Those that map a file take no memory unless the Program writes to them.
    """
    if not MEMORY_CHECK.is_on(popart_exception):
        return
    host, folder, written = host or {}, REMOTE_FOLDER.text, _written(program)
    held = [x for name, x in program.variables.items() if name in written or not _is_mapped(host.get(name))]
    resident = resident_entries(program)
    movable = {x.name for x in held if x.remote and x.remote not in resident}
    in_memory = [x for x in held if not (folder and x.name in movable)]
    ranks_here = min(owning_launch().local_size, layout.ranks)
    # The device may take over the host's arrays, so they count as part of the share and not beside it.
    reusable = sum(host[x.name].nbytes for x in in_memory if x.name in host and not _is_mapped(host[x.name]))
    _check_memory(_Shares(in_memory), layout, ranks_here, reusable, suggest_files=bool(movable) and not folder)
    if folder:
        _check_disk(_Shares(x for x in held if x.name in movable and x.name in written).of(layout), ranks_here, folder)


def check_tensors(program: Program, layout: Layout, host: Mapping[str, np.ndarray]) -> None:
    """Refuse a Program with one tensor that this host could never hold, whatever else it does."""
    variables = [x for name, x in program.variables.items() if not _is_mapped(host.get(name))]
    for subject, type, copies in _held_at_once(program, layout, variables):
        check_fits(subject, type, copies)


class _Shares:
    """The bytes that some variables take on a rank, where replicas that are loaded alike share one copy."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        variables = list(variables)
        self._sizes: Counter[tuple[Grouping, int]] = Counter()
        for x in variables:
            self._sizes[x.grouping, x.shards] += x.type.size * x.type.dtype.itemsize
        samples = {(x.grouping, x.shards): x for x in variables}
        self._holdings = {key: x.holdings for key, x in samples.items()}

    def by_rank(self, replicas: int, ranks: int) -> np.ndarray:
        """Return each rank's bytes."""
        totals = np.zeros(ranks)
        for key, size in self._sizes.items():
            steps = np.diff(np.sort(self._holdings[key].reshape(ranks, replicas // ranks)))
            totals += float(size) * (1 + np.count_nonzero(steps, axis=1))
        return totals

    def of(self, layout: Layout) -> int:
        """Return this rank's bytes."""
        return int(self.by_rank(layout.replicas, layout.ranks)[layout.rank])


def _check_memory(shares: _Shares, layout: Layout, ranks_here: int, reusable: int, suggest_files: bool) -> None:
    share = shares.of(layout)
    if share < _NEGLIGIBLE_BYTES:
        return
    limits = memory_limits(ranks_here)

    def other(limit: MemoryLimit) -> int:
        return max(0, limit.in_use() - min(reusable, share))

    def exceeded() -> MemoryLimit | None:
        return next((limit for limit in limits if limit.ranks * share + other(limit) > limit.size), None)

    if exceeded():
        gc.collect()  # An earlier session may only be waiting for this.
    if limit := exceeded():
        together = f", or {_gib(limit.ranks * share)} for the {limit.ranks} ranks here" if limit.ranks > 1 else ""
        raise popart_exception(
            f"The variables take {_gib(share)} ({share:,} bytes) on rank {layout.rank} of {layout.ranks}{together}, "
            f"and the process holds {_gib(other(limit))} besides, but {limit.source} has {_gib(limit.size)} of memory. "
            + _ranks_that_fit(shares, layout.replicas, {limit: limit.in_use() for limit in limits})
            + " POPREP_REMOTE_FOLDER=<a local folder> keeps remote variables in files." * suggest_files
            + " POPREP_MEMORY_CHECK=0 turns this check off."
        )


def _ranks_that_fit(shares: _Shares, replicas: int, in_use: Mapping[MemoryLimit, int]) -> str:
    """Name the arrangement on the fewest hosts like this one, and then with the fewest ranks."""
    fitting = []
    for ranks in divisors(replicas):
        share = shares.by_rank(replicas, ranks).max()
        room = {limit: int(limit.size // (_HEADROOM * share + max(_OVERHEAD, used))) for limit, used in in_use.items()}
        if per_host := min(ranks if count and limit.per_process else count for limit, count in room.items()):
            fitting.append((next(hosts for hosts in divisors(ranks) if hosts * per_host >= ranks), ranks, share))
    if not fitting:
        return (
            f"No number of ranks is sure to fit: with one replica, a rank still has {_gib(share)} of variables. Shard "
            "them over more replicas, or give their values as np.memmap, so that no rank holds them whole."
        )
    hosts, ranks, share = min(fitting)
    where = "this host" if hosts == 1 else f"{hosts} hosts like this one"
    return f"{ranks} rank{'s' * (ranks > 1)} on {where} would fit, with {_gib(share)} of variables each."


def _check_disk(share: int, ranks_here: int, folder: str) -> None:
    if os.path.isdir(folder) and (needed := ranks_here * share) > (free := shutil.disk_usage(folder).free):
        raise popart_exception(
            f"The remote variables of this host's ranks take {_gib(needed)} ({needed:,} bytes), but "
            f"POPREP_REMOTE_FOLDER ({folder}) has {_gib(free)} free. Choose a larger disk, or use more hosts."
        )


def _held_at_once(
    program: Program, layout: Layout, variables: Iterable[Variable]
) -> Iterator[tuple[str, TensorType, int]]:
    """Yield tensors with the least number of copies that this rank holds: equal replicas share one."""
    for variable in variables:
        yield f"Variable '{variable.name}'", variable.type, len(np.unique(variable.holdings[layout.owned]))
    for name, stream in program.streams.items():
        yield f"Stream '{name}'", stream.type, layout.per_rank if stream.direction == "out" else 1
    limit = host_memory()
    for entry in program.entries.values():
        for instruction in entry.region.walk():
            for slot in instruction.outputs:
                if slot.type.size * carrier(slot.dtype).itemsize > limit:  # Describing every instruction is slow.
                    yield f"The result of {instruction}", slot.type, 1


def _written(program: Program) -> set[str]:
    """The variables that a run may change. Offsets can be computed, so a store counts for its whole buffer."""
    runs = [entry for name, entry in program.entries.items() if name not in (WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST)]
    state = {name for entry in runs for name in entry.writes}
    # That entry stores shards back, which changes their buffers only if a run has changed them.
    if (saving := program.entries.get(WEIGHTS_TO_HOST)) and not state.isdisjoint(saving.reads):
        runs.append(saving)
    buffers = {x.op.buffer for entry in runs for x in entry.region.walk() if isinstance(x.op, RemoteStore)}
    return {name for name, x in program.variables.items() if name in state or (x.remote and x.remote[0] in buffers)}


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, mmap.mmap)


@cache
def _lasting_limit() -> int:
    return min(limit.size for limit in memory_limits() if limit.counts == "resident")


def _gib(size: float) -> str:
    return f"{size / 2**30:,.{1 if size >= 10 * 2**30 else 2}f} GiB"
