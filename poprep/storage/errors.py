"""Errors about files, and raising them on every rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ipusim.errors import popart_exception
from poprep.session.agreement import exchange
from poprep.session.distribution import Distribution

Result = TypeVar("Result")


class DamagedFileError(popart_exception):
    """A file is truncated, fails a checksum, or was never one of poprep's."""


def jointly(distribution: Distribution, call: str, work: Callable[[], Result]) -> Result:
    """Do this rank's `work`. If any rank's fails, raise on all of them."""
    if len(distribution.ranks) == 1:
        return work()
    try:
        result = work()
    except Exception as error:
        exchange(distribution, [isinstance(error, DamagedFileError), str(error) or repr(error)], call)
        raise
    for rank, failure in exchange(distribution, None, call).items():
        if failure:
            damaged, message = failure
            raise (DamagedFileError if damaged else popart_exception)(f"{message} (Found by rank {rank}.)")
    return result
