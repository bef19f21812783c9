"""Restoring a session's state. Every rank reads the file itself."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np

from ipusim.engine import Rows
from poprep.session import SessionCore, core_of
from poprep.session.agreement import agree
from poprep.storage.checkpoint_file import CheckpointFile, read_checkpoint
from poprep.storage.container import FileName
from poprep.storage.errors import jointly
from poprep.storage.matching import Match, Rename, match
from poprep_collectives.shards import to_shards

_CALL = "load_checkpoint"


def load_checkpoint(session: Any, path: FileName, strict: bool = True, rename: Rename = None) -> Any:
    """Restore a session, on any layout, and return the metadata. Every rank must call this.

    If the file is damaged or does not match, the session is left untouched.

    Args:
        strict: if False, load the tensors that match, and warn about the others.
        rename: a dict, or a function of a weight's name, from the file's names to the session's. Optimizer state
            follows its weight.
    """
    return load(session, path, strict, rename)


def load(session: Any, path: FileName, strict: bool, rename: Rename) -> Any:
    core = core_of(session)
    distribution = core.distribution
    agree(distribution, _CALL)
    with ExitStack() as stack:

        def examine() -> tuple[CheckpointFile, Match, Any]:
            file = stack.enter_context(read_checkpoint(path))
            matched = match(file, core, strict, rename)
            file.container.verify()  # A pass of its own, so that nothing changes, or is held twice, before it ends.
            return file, matched, file.metadata

        file, matched, metadata = jointly(distribution, _CALL, examine)
        facts = {"the file's checksum": f"{file.container.crc32:08x}", "what to load": repr(matched.sources)}
        agree(distribution, _CALL, facts, "Every rank must load the same file in the same way.")
        for message in matched.warnings:
            warnings.warn(message, stacklevel=3)
        with core_of(session, loading=True).weights.loading(matched.sources):
            for name, source in matched.sources.items():
                _restore(core, name, file, source)
    return metadata


def _restore(core: SessionCore, name: str, file: CheckpointFile, source: str) -> None:
    saved, variable = file.listed[source].grouping, core.program.variables[name]
    if saved and file.replicas == core.program.replicas and (rows := file.per_replica(source)) is not None:
        grouping, owned = variable.grouping, np.array(core.distribution.layout.owned)
        rows = np.take(rows, saved.members[grouping.group_of, grouping.index_of][owned], axis=0)
        if variable.sharded:
            rows = to_shards(rows, variable.shards)[np.arange(len(owned)), grouping.index_of[owned] % variable.shards]
        core.weights.write_rows(name, Rows.of(rows.reshape(len(owned), *variable.type.shape), len(owned)), True)
    else:
        core.weights.write_rows(name, core.device.rows_of(name, file[source]))
