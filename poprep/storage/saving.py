"""Saving a session's state. It reaches rank 0, which writes, one tensor at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from poprep.session import SessionCore, core_of
from poprep.session.agreement import agree
from poprep.session.distribution import translated_errors
from poprep.storage.checkpoint_file import EncodedMetadata, SavedTensor, write_checkpoint
from poprep.storage.container import FileName
from poprep.storage.errors import jointly
from poprep_collectives.participants import check_reachable
from poprep_collectives.shards import from_shards

_CALL = "save_checkpoint"
_ROOT = 0


def save_checkpoint(session: Any, path: FileName, metadata: Any = None) -> None:
    """Write the session's state, replacing `path` only once the new file is whole. Every rank must call this.

    `metadata` may hold JSON-like values, tuples, bytes, and NumPy arrays and scalars. Rank 0's is kept.
    """
    save(core_of(session), path, metadata)


def save(
    core: SessionCore, path: FileName, metadata: Any, around: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> None:
    """The rank that writes does so inside `around()`."""
    distribution = core.distribution
    if core.traits.constant_weights and not any(
        variable.role == "weight" for variable in core.saved_variables.values()
    ):
        raise popart_exception(
            "This session's weights are constants, so it has none to save. Create it with "
            "SessionOptions.constantWeights = False."
        )
    if distribution.layout.ranks > 1:
        with translated_errors():
            check_reachable(range(distribution.layout.ranks), _CALL)
    agree(distribution, _CALL, {"the file": os.fspath(path)}, "The ranks write one file together: give all one name.")
    encoded = jointly(distribution, _CALL, lambda: EncodedMetadata(metadata))
    tensors = _gathered(core)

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


def _gathered(core: SessionCore) -> Iterator[SavedTensor]:
    """Every rank must take all of these."""
    for name, rows in core.weights.snapshot(list(core.saved_variables), _CALL).items():
        variable, replicas = core.program.variables[name], np.arange(core.program.replicas)
        own = rows.per_replica().astype(variable.type.dtype)
        with translated_errors():
            every = core.distribution.collect(own, replicas, f"saving {name!a}")
        runs = variable.grouping.split(variable.shards)
        whole = from_shards(every[runs.members], variable.whole_shape)[runs.group_of] if variable.sharded else every
        value = whole[variable.grouping.members[:, 0]]
        differ = value[variable.grouping.group_of].tobytes() != whole.tobytes()
        yield SavedTensor(
            name, variable.role, value.reshape(variable.host_shape), variable.grouping, whole if differ else None
        )
