"""Looking inside a session's replicas. In a job, every rank must make these calls, and each gets the whole answer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ipusim.errors import popart_exception
from poprep.session import Session, SessionCore, core_of


def replica_values(session: Any, tensor: Any) -> np.ndarray:
    """Return what each replica holds of a variable, as (all replicas, *shape on a replica).

    For a sharded variable the rows are the shards, flat and padded. `tensor` is a PopXL variable or a tensor id.
    """
    core, name = _core_of(session), _name_of(tensor)
    if name not in core.program.variables:
        raise popart_exception(
            f"'{name}' is not a variable of this session, and only variables outlast a run. Stream it to the host, or "
            f"choose one of {list(core.program.variables)}."
        )
    return core.replica_values(name)


def assert_replicas_in_sync(session: Any, ignore: Iterable[Any] = ()) -> None:
    """Assert that each variable, or each shard of it, has the same bits on all replicas of its group.

    Seeds and PopART's gradient accumulators are left out, as is whatever `ignore` gives: variables, tensor ids, or
    patterns such as "*running_mean".
    """
    __tracebackhide__ = True
    patterns = [_name_of(tensor) for tensor in ([ignore] if isinstance(ignore, str) else ignore)]
    if drift := _core_of(session).describe_drift(patterns):
        raise AssertionError(f"Replicas are out of sync:{drift}")


def _core_of(session: Any) -> SessionCore:
    if not isinstance(session, Session):
        raise TypeError(f"Expected a PopXL session, a PopART session or a PopTorch model, but got {session!r}.")
    return core_of(session)


def _name_of(tensor: Any) -> str:
    return tensor if isinstance(tensor, str) else tensor.id
