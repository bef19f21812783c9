"""Work that the ranks do together, such as writing a file: if it fails on one, it fails on all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, overload

from ipusim.errors import popart_exception
from poprep.files.atomic import DamagedFileError
from poprep.job.agreement import agree, exchange
from poprep.job.distribution import Distribution

Result = TypeVar("Result")


@overload
def jointly(distribution: Distribution, call: str, work: Callable[[], Result]) -> Result: ...
@overload
def jointly(distribution: Distribution, call: str, work: Callable[[], Result], *, once: bool) -> Result | None: ...
def jointly(distribution: Distribution, call: str, work: Callable[[], Result], *, once: bool = False) -> Result | None:
    """Do this rank's `work`, and wait for the other ranks'. If any rank's fails, raise on all of them.

    With `once`, only the first rank works, and the others return None.
    """
    if len(distribution.ranks) == 1:
        return work()
    try:
        result = None if once and distribution.layout.rank != distribution.ranks[0] else work()
    except Exception as error:
        exchange(distribution, [isinstance(error, DamagedFileError), str(error) or repr(error)], call)
        raise
    for rank, failure in exchange(distribution, None, call).items():
        if failure:
            damaged, message = failure
            raise (DamagedFileError if damaged else popart_exception)(f"{message} (Found by rank {rank}.)")
    return result


def write_once(distribution: Distribution, call: str, write: Callable[[], object]) -> None:
    """Write a file that the program names: `jointly` and once in a spread job, whose ranks all name the same one."""
    if distribution.mode == "spread":
        agree(distribution, call)
        jointly(distribution, call, write, once=True)
    else:
        write()
