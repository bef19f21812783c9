"""Restoring a session's state from a file of any format, or from a mapping."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

from poprep.checkpoints import background
from poprep.checkpoints.matching import Regroup, Request
from poprep.checkpoints.optimizer_state import note_restored, start_afresh
from poprep.checkpoints.scattering import CALL, Scattering
from poprep.checkpoints.selection import Choice, Only, Rename
from poprep.checkpoints.stateful import GivenExtras, Restoring, checked
from poprep.checkpoints.target import Target, place_of, target_of
from poprep.files.atomic import FileName
from poprep.job.agreement import agree
from poprep.job.together import jointly
from poprep.session import SessionCore, core_of


def load_checkpoint(
    target: Any,
    source: FileName | Mapping[str, Any],
    strict: bool = True,
    rename: Rename = None,
    *,
    only: Only = None,
    cast: bool = False,
    regroup: Regroup = None,
    extras: GivenExtras = None,
) -> Any:
    """Restore a session, on any layout, or a plain `torch.nn.Module`. Return the metadata. Every rank must call this.

    For a session only rank 0 needs to see the file. If it is damaged (`DamagedFileError`) or does not match
    (`popart_exception`), the target and the extras are left untouched.

    Args:
        source: a checkpoint or a manager's folder; a safetensors, `torch.save`, .npz or ONNX file; a Hugging Face or
            `torch.distributed.checkpoint` folder; or a mapping from name to tensor, such as a `state_dict`.
        strict: if False, load the tensors and extras that match, and warn about the others.
        rename: a dict, or a function of a weight's name, from the source's names to the target's. In a dict, each *
            stands for any text, as in {"net.*": "*"}. None drops a tensor. Optimizer state follows its weight.
        only: "weights", which starts the optimizer afresh and keeps the seed, or patterns such as ["encoder.*"].
        cast: convert dtypes that differ. An overflow is refused.
        regroup: for another tensor-parallel size. It maps patterns of names to the axis of one group's tensor along
            which the groups are joined and cut anew, or to None for a tensor that is equal in all groups.
        extras: objects by the names that they were saved under. Each gets its state through `load_state_dict`.
    """
    (core, distribution), objects = place_of(target), checked(extras)
    is_whole, request = only in (None, "weights"), Request(strict, rename, Choice(only).patterns, cast, regroup)
    with core.weights.lock if core else nullcontext(), ExitStack() as stack:
        agree(distribution, CALL, {"the list of extras": repr(sorted(objects))}, "Give every rank the same names.")
        background.join()  # The file may be the one that is being written.
        described = target_of(target, core)
        scattering = Scattering(stack, distribution, source, described, request)
        restoring, warnings = Restoring(objects, described.model, is_whole), scattering.warnings
        if restoring.is_needed:
            states, label = scattering.extras(restoring.read)
            warnings += jointly(
                distribution, CALL, lambda: restoring.prepare(states, distribution, request.strict, label)
            )
        for message in warnings:
            background.warn(message)
        if core:
            core_of(target, loading=True)  # It may draw a seed, so the host's generators are restored after it.
        with restoring.applied(distribution, CALL):
            if core:
                _load_variables(core, described, scattering, afresh="weights" in (request.only or ()))
            if described.model and (names := [name for name in scattering.names if name in described.in_model]):
                values = {name: scattering.rows(name).data[0, ...] for name in names}
                described.model.load({name: x for holder, x in values.items() for name in described.names_of(holder)})
    return scattering.metadata


def _load_variables(core: SessionCore, target: Target, scattering: Scattering, afresh: bool) -> None:
    variables = [name for name in scattering.names if name not in target.frozen]
    constants = {name: scattering.rows(name).data[0, ...] for name in scattering.names if name in core.traits.frozen}
    with core.weights.loading(variables):
        if constants:
            core.device.replace_constants(constants)
        for name in variables:
            core.weights.write_rows(name, scattering.rows(name), per_replica=scattering.names[name])
    start_afresh(core, variables, everything=afresh)
    note_restored(core, {name: scattering.names[name] for name in scattering.scaled})
