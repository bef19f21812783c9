"""Saving a session's state. It reaches the file one bounded piece at a time, mostly through rank 0."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ipusim.engine.rows import Rows
from ipusim.errors import popart_exception
from ipusim.state import Variable
from poprep.checkpoints import background
from poprep.checkpoints.background import BackgroundSave
from poprep.checkpoints.checkpoint_file import CheckpointWriter
from poprep.checkpoints.extras import Extras
from poprep.checkpoints.gathering import CALL, ROOT, Piece, gather, replicas_differ
from poprep.checkpoints.interchange import writing_as_named
from poprep.checkpoints.metadata import EncodedMetadata
from poprep.checkpoints.neighbours import Neighbours
from poprep.checkpoints.selection import Choice, Only
from poprep.checkpoints.source import Listed
from poprep.checkpoints.stateful import GivenExtras, checked, collected
from poprep.checkpoints.target import Target, constant_variables, target_of
from poprep.files.atomic import FileName
from poprep.files.container import Stored
from poprep.job.agreement import agree
from poprep.job.distribution import translated_errors
from poprep.job.together import jointly
from poprep.session import SessionCore, core_of
from poprep_collectives.participants import check_reachable


def save_checkpoint(
    session: Any,
    path: FileName,
    metadata: Any = None,
    *,
    wait: bool = True,
    only: Only = None,
    extras: GivenExtras = None,
) -> BackgroundSave | None:
    """Write the session's state, replacing `path` only once the new file is whole. Every rank must call this.

    Only rank 0 needs to see `path`. A failure raises `popart_exception` on every rank, and leaves the old file whole.
    A name that ends in .safetensors, .safetensors.index.json or .npz chooses that format.

    Args:
        metadata: whatever `json.dumps` takes, and bytes, paths, arrays and tensors. Rank 0's is kept.
        wait: if False, take a snapshot, write it in the background, and return an object with a `wait()` method. An
            error is then raised by `wait()` or by the next save, or else reported at exit with status 1.
        only: "weights", or patterns such as ["*lora_*"], which keep those weights, their optimizer state and the seed.
        extras: objects with `state_dict` and `load_state_dict` by name, such as a data loader, a scheduler, the
            optimizer and `poprep.host_random_state`. Where instances differ, each one's state is kept.
    """
    return save(session, path, metadata, wait, only, extras)


def save(
    session: Any,
    path: FileName,
    metadata: Any,
    wait: bool,
    only: Only,
    extras: GivenExtras,
    before: Callable[[], list[str]] = list,
    after: Callable[[], list[str]] = list,
    run: int | None = None,
) -> BackgroundSave | None:
    """Rank 0 calls `before` ahead of writing, and `after` once the file is whole. Both return warnings.

    `run` marks the file as part of a run: see `CheckpointFile.run`.
    """
    core, choice, objects = core_of(session), Choice(only), checked(extras)
    distribution, target = core.distribution, target_of(session, core)
    patterns = None if only is None else choice.patterns
    if target.constant_weights and not any(variable.role == "weight" for variable in target.variables.values()):
        raise popart_exception(
            "This session's weights are constants, so it has none to save. Create it with "
            "SessionOptions.constantWeights = False."
        )
    if distribution.layout.ranks > 1:
        with translated_errors():
            check_reachable(range(distribution.layout.ranks), CALL)
    with core.weights.lock, ExitStack() as stack:  # A run on another thread would mix its messages with ours.
        facts = {"the file": os.fsdecode(path), "wait": str(bool(wait)), "only": repr(patterns)}
        agree(distribution, CALL, facts, "The ranks write one file together: give all the same arguments.")
        background.settle(distribution, CALL)
        names = _chosen(core, target, choice)
        encoded = jointly(distribution, CALL, lambda: EncodedMetadata(metadata))
        states = collected(distribution, CALL, objects, target.model)
        snapshot = _snapshot(core, target, names, lasting=not wait)
        notes = jointly(distribution, CALL, before, once=True) or []
        output = _Output(core, target)
        stack.enter_context(output.file)
        stack.enter_context(output.neighbours)
        optional = {"run": run, "only": patterns, "has_whole_model": True if target.model else None}
        jointly(distribution, CALL, lambda: output.open(path, encoded, states, optional), once=True)
        if not wait and distribution.layout.ranks > 1:
            output.neighbours.connect(output.checkpoint)
        for name in names:
            output.add(target.variables[name], snapshot.pop(name))
        jointly(distribution, CALL, output.check)
        output.neighbours.share_offsets(output.checkpoint)

        def finish() -> list[str]:
            if distribution.layout.rank == ROOT:
                output.close()
                return after()
            if distribution.layout.rank in output.neighbours.ranks:
                output.neighbours.write(output.own_pieces())
            return []

        if wait:
            background.conclude(distribution, CALL, lambda: notes + finish())
            return None
        if distribution.layout.rank in output.writers:
            background.start(os.fsdecode(path), finish)
            stack.pop_all()
        background.conclude(distribution, CALL, lambda: notes)
        return BackgroundSave(distribution)


def _chosen(core: SessionCore, target: Target, choice: Choice) -> list[str]:
    """Return the variables to save. What belongs to no weight is needed to resume whichever weights are chosen."""
    for pattern in choice.patterns if target.variables else ():
        if not any(target.is_chosen(name, Choice(pattern)) for name in target.variables):
            raise popart_exception(
                f"`only` has {pattern!r}, which matches no tensor of this session. Its first is "
                f"{next(iter(target.variables))!r}; a * stands for any text."
            )
    constant, resumes = constant_variables(core), "weights" not in choice.patterns
    return [
        name
        for name, x in target.variables.items()
        if target.is_chosen(name, choice) or (resumes and x.role not in ("weight", "optimizer_state"))
        if x.role != "other_state" or name not in constant
    ]


def _snapshot(core: SessionCore, target: Target, names: list[str], lasting: bool) -> dict[str, Rows]:
    snapshot = core.weights.snapshot([name for name in names if name not in target.frozen], CALL, lasting)
    constants = core.frozen
    for name in (name for name in names if name in target.frozen):
        if target.model and name in target.in_model:
            value = target.model.tensors[target.names_of(name)[0]].read()
            constants[name] = value.copy() if lasting else np.require(value, requirements="C")
        snapshot[name] = Rows.of(constants[name][None], core.distribution.layout.per_rank)
    return snapshot


class _Output:
    """Takes a session's variables to the file, which rank 0 makes.

    Pieces that are sent to rank 0 are written as they arrive. Those of the `writers` wait for the end, and need no
    copy meanwhile: the engine never writes to rows that someone else holds.
    """

    def __init__(self, core: SessionCore, target: Target) -> None:
        self._core, self._target = core, target
        self.file, self.neighbours = ExitStack(), Neighbours(core.distribution)
        self.checkpoint: CheckpointWriter | None = None
        self._waiting: deque[tuple[Variable, Rows, list[Piece]]] = deque()
        self._error: Exception | None = None

    @property
    def writers(self) -> set[int]:
        return {ROOT} | self.neighbours.ranks

    def open(self, path: FileName, metadata: EncodedMetadata, extras: Extras, facts: dict[str, Any]) -> None:
        self.checkpoint = self.file.enter_context(writing_as_named(path, metadata, self._core.program.replicas))
        self.checkpoint.has_frozen_weights, self.checkpoint.facts = True, facts
        self._attempt(lambda checkpoint: checkpoint.add_extras(extras))

    def add(self, variable: Variable, rows: Rows) -> None:
        core, target, is_frozen = self._core, self._target, variable.name in self._target.frozen
        name, *tied = target.names_of(variable.name)
        per_replica = not is_frozen and replicas_differ(core.distribution, variable, rows)
        listed = Listed(
            variable.role,
            Stored(variable.host_shape, target.dtype_of(variable.name)),
            variable.grouping,
            per_replica,
            optimizer=target.optimizer if variable.role == "optimizer_state" else None,
            frozen=is_frozen,
            scale=target.scales.get(name),
            entry=target.model.optimizer.entries.get(name) if target.model and target.model.optimizer else None,
            tie=name if tied else None,
        )
        self._attempt(lambda checkpoint: checkpoint.declare(name, listed))
        self._attempt(lambda checkpoint: checkpoint.listed.update(dict.fromkeys(tied, listed)))
        if own := gather(core.distribution, variable, rows, per_replica, self.writers, partial(self._write, name)):
            self._waiting.append((variable, rows, own))

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        """Complete the file."""
        assert self.checkpoint
        with self.file, self.neighbours:
            for name, piece, array in self.own_pieces():
                self._write(name, piece, array)
            try:
                self.neighbours.collect(self.checkpoint)
            finally:
                self.check()

    def own_pieces(self) -> Iterator[tuple[str, Piece, np.ndarray]]:
        """Let go of each variable as soon as it is written."""
        while self._waiting and not self._error:
            variable, rows, pieces = self._waiting.popleft()
            name, dtype = self._target.names_of(variable.name)[0], self._target.dtype_of(variable.name)
            for piece in pieces:
                yield name, piece, piece.cut_from(rows, variable.type.dtype).astype(dtype, copy=False)

    def _write(self, name: str, piece: Piece, array: np.ndarray) -> None:
        self._attempt(lambda checkpoint: checkpoint.write(name, piece.start, array, piece.per_replica))

    def _attempt(self, action: Callable[[CheckpointWriter], None]) -> None:
        """On a failure, give up the file and keep the error, as the other ranks go on sending to the last piece."""
        if self.checkpoint and not self._error:
            try:
                with ExitStack() as on_failure:
                    on_failure.enter_context(self.file)
                    action(self.checkpoint)
                    on_failure.pop_all()
            except Exception as error:
                self._error = error
