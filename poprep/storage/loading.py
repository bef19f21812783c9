"""Restoring a session's state. Every rank reads the file itself."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np

from ipusim.site import WEIGHTS_FROM_HOST, WEIGHTS_TO_HOST
from poprep.session.agreement import agree
from poprep.storage.checkpoint_file import CheckpointFile, read_checkpoint
from poprep.storage.container import FileName
from poprep.storage.errors import jointly
from poprep.storage.holder import Holder, holder_of
from poprep.storage.matching import Match, Rename, match

_CALL = "load_checkpoint"


def load_checkpoint(session: Any, path: FileName, strict: bool = True, rename: Rename = None) -> Any:
    """Restore a session, on any layout, and return the metadata. Every rank must call this.

    If the file is damaged or does not match, the session is left untouched.

    Args:
        strict: if False, load the tensors that match, and warn about the others.
        rename: a dict, or a function of a weight's name, from the file's names to the session's. Optimizer state
            follows its weight.
    """
    return load(holder_of(session), path, strict, rename)


def load(holder: Holder, path: FileName, strict: bool, rename: Rename) -> Any:
    distribution = holder.core.distribution
    agree(distribution, _CALL)
    with ExitStack() as stack:

        def examine() -> tuple[CheckpointFile, Match, Any]:
            file = stack.enter_context(read_checkpoint(path))
            matched = match(file, holder, strict, rename)
            file.container.verify()  # A pass of its own, so that nothing changes, or is held twice, before it ends.
            return file, matched, file.metadata

        file, matched, metadata = jointly(distribution, _CALL, examine)
        facts = {"the file's checksum": f"{file.container.crc32:08x}", "what to load": repr(matched.sources)}
        agree(distribution, _CALL, facts, "Every rank must load the same file in the same way.")
        for message in matched.warnings:
            warnings.warn(message, stacklevel=3)
        to_device = holder.begin_load()
        if to_device and holder.core.sent:  # What is not loaded must survive the transfer that follows.
            holder.core.run_transfer_entry(WEIGHTS_TO_HOST)
        jointly(distribution, _CALL, lambda: _restore_all(holder, file, matched, to_device))
    if to_device:
        holder.core.run_transfer_entry(WEIGHTS_FROM_HOST)
    holder.end_load(matched.sources)
    return metadata


def _restore_all(holder: Holder, file: CheckpointFile, matched: Match, to_device: bool) -> None:
    for name, source in matched.sources.items():
        _restore(holder, name, file, source, to_device)


def _restore(holder: Holder, name: str, file: CheckpointFile, source: str, to_device: bool) -> None:
    core, value = holder.core, file[source]
    holder.store(name, value)
    core.restored.pop(name, None)
    saved = file.listed[source].grouping
    if saved and file.replicas == core.program.replicas and (rows := file.per_replica(source)) is not None:
        grouping = core.program.variables[name].grouping  # It has as many groups, but perhaps other members.
        core.restored[name] = np.take(rows, saved.members[grouping.group_of, grouping.index_of], axis=0)
    if not to_device:
        core.sent.discard(name)
        return
    if name in core.restored:
        core.device.write_replicas(name, core.restored[name])
    else:
        core.device.write(name, value, copy=False)
    core.sent.add(name)
