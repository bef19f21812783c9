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
from poprep.checkpoints.gathering import CALL, ROOT, Piece, gather, replicas_differ
from poprep.checkpoints.interchange import writing_as_named
from poprep.checkpoints.metadata import EncodedMetadata
from poprep.checkpoints.neighbours import Neighbours
from poprep.checkpoints.source import Listed
from poprep.checkpoints.target import Target, target_of
from poprep.files.atomic import FileName
from poprep.files.container import Stored
from poprep.job.agreement import agree
from poprep.job.distribution import translated_errors
from poprep.job.together import jointly
from poprep.session import SessionCore, core_of
from poprep_collectives.participants import check_reachable


def save_checkpoint(session: Any, path: FileName, metadata: Any = None, *, wait: bool = True) -> BackgroundSave | None:
    """Write the session's state, replacing `path` only once the new file is whole. Every rank must call this.

    Only rank 0 needs to see `path`. A failure raises `popart_exception` on every rank, and leaves the old file whole.
    A name that ends in .safetensors, .safetensors.index.json or .npz chooses that format.

    Args:
        metadata: whatever `json.dumps` takes, and bytes, paths, arrays and tensors. Rank 0's is kept.
        wait: if False, take a snapshot, write it in the background, and return an object with a `wait()` method. An
            error is then raised by `wait()` or by the next save, or else reported at exit with status 1.
    """
    return save(core_of(session), path, metadata, wait)


def save(
    core: SessionCore,
    path: FileName,
    metadata: Any,
    wait: bool,
    before: Callable[[], list[str]] = list,
    after: Callable[[], list[str]] = list,
    run: int | None = None,
) -> BackgroundSave | None:
    """Rank 0 calls `before` ahead of writing, and `after` once the file is whole. Both return warnings.

    `run` marks the file as part of a run: see `CheckpointFile.run`.
    """
    distribution, target = core.distribution, target_of(core)
    if target.constant_weights and not any(variable.role == "weight" for variable in target.variables.values()):
        raise popart_exception(
            "This session's weights are constants, so it has none to save. Create it with "
            "SessionOptions.constantWeights = False."
        )
    if distribution.layout.ranks > 1:
        with translated_errors():
            check_reachable(range(distribution.layout.ranks), CALL)
    with core.weights.lock, ExitStack() as stack:  # A run on another thread would mix its messages with ours.
        facts = {"the file": os.fsdecode(path), "wait": str(bool(wait))}
        agree(distribution, CALL, facts, "The ranks write one file together: give all the same name and `wait`.")
        background.settle(distribution, CALL)
        encoded = jointly(distribution, CALL, lambda: EncodedMetadata(metadata))
        snapshot = core.weights.snapshot(list(core.saved_variables), CALL, lasting=not wait)
        snapshot |= {name: Rows.of(value[None], distribution.layout.per_rank) for name, value in core.frozen.items()}
        notes = jointly(distribution, CALL, before, once=True) or []
        output = _Output(core, target)
        stack.enter_context(output.file)
        stack.enter_context(output.neighbours)
        jointly(distribution, CALL, lambda: output.open(path, encoded, run), once=True)
        if not wait and distribution.layout.ranks > 1:
            output.neighbours.connect(output.checkpoint)
        for name, variable in target.variables.items():
            output.add(variable, snapshot.pop(name))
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

    def open(self, path: FileName, metadata: EncodedMetadata, run: int | None) -> None:
        self.checkpoint = self.file.enter_context(writing_as_named(path, metadata, self._core.program.replicas))
        self.checkpoint.has_frozen_weights, self.checkpoint.run = True, run

    def add(self, variable: Variable, rows: Rows) -> None:
        core, name, is_frozen = self._core, variable.name, variable.name in self._target.frozen
        per_replica = not is_frozen and replicas_differ(core.distribution, variable, rows)
        optimizer = self._target.optimizer if variable.role == "optimizer_state" else None
        stored = Stored(variable.host_shape, variable.type.dtype)
        scale = self._target.scales.get(name)
        listed = Listed(variable.role, stored, variable.grouping, per_replica, optimizer, is_frozen, scale)
        self._attempt(lambda checkpoint: checkpoint.declare(name, listed))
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
            for piece in pieces:
                yield variable.name, piece, piece.cut_from(rows, variable.type.dtype)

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
