"""Saving a session's state. It reaches rank 0, which writes, one tensor at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from ipusim.site import WEIGHTS_TO_HOST
from ipusim.state import Variable
from poprep.session import SessionCore
from poprep.session.agreement import agree, checksum, exchange
from poprep.session.distribution import translated_errors
from poprep.storage.checkpoint_file import EncodedMetadata, SavedTensor, write_checkpoint
from poprep.storage.container import FileName
from poprep.storage.errors import jointly
from poprep.storage.holder import Holder, holder_of
from poprep_collectives.participants import check_reachable

_CALL = "save_checkpoint"
_ROOT = 0


def save_checkpoint(session: Any, path: FileName, metadata: Any = None) -> None:
    """Write the session's state, replacing `path` only once the new file is whole. Every rank must call this.

    `metadata` may hold JSON-like values, tuples, bytes, and NumPy arrays and scalars. Rank 0's is kept.
    """
    save(holder_of(session), path, metadata)


def save(
    holder: Holder, path: FileName, metadata: Any, around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> None:
    """The rank that writes does so inside `around()`."""
    core, distribution = holder.core, holder.core.distribution
    if holder.constant_weights and not any(variable.role == "weight" for variable in holder.variables.values()):
        raise popart_exception(
            "This session's weights are constants, so it has none to save. Create it with "
            "SessionOptions.constantWeights = False."
        )
    if distribution.layout.ranks > 1:
        with translated_errors():
            check_reachable(range(distribution.layout.ranks), _CALL)
    agree(distribution, _CALL, {"the file": os.fspath(path)}, "The ranks write one file together: give all one name.")
    encoded = jointly(distribution, _CALL, lambda: EncodedMetadata(metadata))
    tensors = _gathered(holder)

    def write() -> None:
        try:
            if distribution.layout.rank == _ROOT:
                with around():
                    write_checkpoint(path, tensors, encoded, core.program.replicas)
        except popart_runtime_error:
            raise
        except Exception:
            if distribution.layout.ranks > 1:  # The others go on sending, and learn of the failure afterwards.
                deque(tensors, maxlen=0)
            raise
        deque(tensors, maxlen=0)

    jointly(distribution, _CALL, write)


def _gathered(holder: Holder) -> Iterator[SavedTensor]:
    """Every rank must take all of these, but only the root's have values."""
    core = holder.core
    own = [[name in core.sent, holder.device_is_current(name)] for name in holder.variables]
    states = exchange(core.distribution, own, _CALL).values()  # A rank may have read its weights alone.
    if core.sent:
        core.run_transfer_entry(WEIGHTS_TO_HOST)
    for variable, *by_rank in zip(holder.variables.values(), *states):
        with translated_errors():
            yield _gather(core, variable, all(sent for sent, _ in by_rank), by_rank[_ROOT][1])


def _gather(core: SessionCore, variable: Variable, sent: bool, current: bool) -> SavedTensor:
    name, grouping = variable.name, variable.grouping
    rows = core.device.read_whole_replicas(name, _ROOT) if sent and _replicas_differ(core, variable) else None
    if sent and current:
        return SavedTensor(name, variable.role, core.device.read_groups(name, _ROOT, copy=False), grouping, rows)
    value = core.host[name]
    # The device's replicas still belong to the host's value unless that has been replaced since it was fetched.
    if rows is None or not len(rows) or rows[grouping.members[:, 0]].tobytes() != value.tobytes():
        rows = core.restored_replicas(name)
    return SavedTensor(name, variable.role, value, grouping, rows)


def _replicas_differ(core: SessionCore, variable: Variable) -> bool:
    """Tell whether replicas that were loaded alike hold different bytes. The layout does not change the answer."""
    if variable.grouping.size == variable.shards:
        return False
    value, holdings = core.engine.read(variable.name), variable.holdings

    def differ(labels: np.ndarray) -> bool:
        return len(set(zip(holdings.tolist(), labels.tolist()))) > variable.grouping.count * variable.shards

    if core.distribution.layout.ranks == 1 and not differ(value.sharing.row_of):
        return False
    own = np.array([checksum(row) for row in value.data])[value.sharing.row_of]
    return differ(np.concatenate(list(exchange(core.distribution, own.tolist(), _CALL).values())))
