"""Restoring a session's state from a file of any format, or from a mapping."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from poprep.checkpoints import background
from poprep.checkpoints.matching import Regroup, Request
from poprep.checkpoints.optimizer_state import note_restored, start_afresh
from poprep.checkpoints.scattering import CALL, Scattering
from poprep.checkpoints.selection import Choice, Only, Rename
from poprep.checkpoints.target import target_of
from poprep.files.atomic import FileName
from poprep.job.agreement import agree
from poprep.session import core_of


def load_checkpoint(
    session: Any,
    source: FileName | Mapping[str, Any],
    strict: bool = True,
    rename: Rename = None,
    *,
    only: Only = None,
    cast: bool = False,
    regroup: Regroup = None,
) -> Any:
    """Restore a session, on any layout, and return the metadata. Every rank must call this.

    Only rank 0 needs to see the file. If it is damaged (`DamagedFileError`) or does not match (`popart_exception`),
    the session is left untouched.

    Args:
        source: a checkpoint, a .safetensors, .safetensors.index.json, .npz or .onnx file, or a mapping from name to
            tensor such as a torch `state_dict`.
        strict: if False, load the tensors that match, and warn about the others.
        rename: a dict, or a function of a weight's name, from the source's names to the session's. None drops a
            tensor. Optimizer state follows its weight.
        only: "weights", which starts the optimizer afresh and keeps the seed, or patterns such as ["encoder.*"].
        cast: convert dtypes that differ. An overflow is refused.
        regroup: for another tensor-parallel size. It maps patterns of names to the axis of one group's tensor along
            which the groups are joined and cut anew, or to None for a tensor that is equal in all groups.
    """
    return load(session, source, Request(strict, rename, only, cast, regroup))


def load(session: Any, source: FileName | Mapping[str, Any], request: Request) -> Any:
    """Do the work of `load_checkpoint`."""
    core, request = core_of(session), replace(request, only=Choice(request.only).patterns)  # It may be an iterator.
    with core.weights.lock, ExitStack() as stack:
        agree(core.distribution, CALL)
        background.join()  # The file may be the one that is being written.
        target = target_of(core)
        scattering = Scattering(stack, core.distribution, source, target, request)
        for message in scattering.warnings:
            background.warn(message)
        variables = [name for name in scattering.names if name not in target.frozen]
        constants = {name: scattering.rows(name).data[0, ...] for name in scattering.names if name in target.frozen}
        with core_of(session, loading=True).weights.loading(variables):
            if constants:
                core.device.replace_constants(constants)
            for name in variables:
                core.weights.write_rows(name, scattering.rows(name), per_replica=scattering.names[name])
        start_afresh(core, variables, everything="weights" in (request.only or ()))
        note_restored(core, {name: scattering.names[name] for name in scattering.scaled})
    return scattering.metadata
