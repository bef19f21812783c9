"""Letting the ranks on rank 0's host write their own pieces of a checkpoint, so that a background save stalls none.

A background thread must not use MPI, so each such neighbour reports to rank 0 through a named pipe. A pipe opens only
on the host that reads it, which keeps out ranks that merely share the folder: hosts that write to one page of a file
on a network can undo each other's writes. And a pipe closes when its writer dies, so rank 0 never waits in vain.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from ipusim.errors import popart_exception
from poprep.checkpoints.checkpoint_file import CheckpointWriter
from poprep.checkpoints.gathering import CALL, ROOT, Piece
from poprep.files.container.writer import write_piece
from poprep.files.dtypes import is_finite
from poprep.job.agreement import exchange
from poprep.job.distribution import Distribution


class Neighbours(ExitStack):
    """One save's neighbours, as any rank sees them. There are none until `connect`. Closing it closes the pipes."""

    def __init__(self, distribution: Distribution) -> None:
        super().__init__()
        self._distribution = distribution
        self.ranks: set[int] = set()
        self._pipes: dict[int, IO[bytes]] = {}
        self._offsets: dict[str, list[int]] = {}

    def connect(self, checkpoint: CheckpointWriter | None) -> None:
        """Find the ranks that can open both a pipe and the root's `checkpoint`. Every rank calls this."""
        distribution, offer, has_joined = self._distribution, None, False
        with ExitStack() as stack:
            if checkpoint:
                with suppress(OSError):
                    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="poprep-"))
                    for rank in range(1, distribution.layout.ranks):
                        os.mkfifo(pipe := Path(folder, str(rank)))
                        self._pipes[rank] = self._open_pipe(pipe, os.O_RDONLY, "rb")
                    offer = [folder, checkpoint.partial_file]
            if (offer := exchange(distribution, offer, CALL)[ROOT]) and not checkpoint:
                with suppress(OSError):
                    self._pipes[ROOT] = self._open_pipe(
                        Path(offer[0], str(distribution.layout.rank)), os.O_WRONLY, "wb"
                    )
                    self._descriptor = os.open(offer[1], os.O_WRONLY)
                    self.callback(os.close, self._descriptor)
                    has_joined = True
            self.ranks = {rank for rank, joined in exchange(distribution, has_joined, CALL).items() if joined}

    def share_offsets(self, checkpoint: CheckpointWriter | None) -> None:
        """Tell the neighbours where each tensor goes, once the root has declared all. Every rank calls this."""
        if self.ranks:
            self._offsets = exchange(self._distribution, checkpoint and checkpoint.offsets(), CALL)[ROOT]

    def write(self, pieces: Iterable[tuple[str, Piece, np.ndarray]]) -> None:
        """On a neighbour: write its pieces, each given with its tensor's name, and report to the root."""
        written, failure = [], None
        with suppress(BrokenPipeError), self:  # A root that has given up reports its own error.
            try:
                for name, piece, array in pieces:
                    stretch = write_piece(self._descriptor, self._offsets[name][piece.per_replica], piece.start, array)
                    written.append([name, piece.per_replica, stretch, is_finite(array)])
            except Exception as error:
                failure = str(error) or repr(error)
            self._pipes[ROOT].write(json.dumps([written, failure]).encode() + b"\n")

    def collect(self, checkpoint: CheckpointWriter) -> None:
        """On the root: wait for the neighbours, and enter what they wrote. If one failed, raise `popart_exception`."""
        # One line, rather than up to the end: a neighbour's forked workers keep its pipe open.
        for rank, line in [(rank, self._pipes[rank].readline()) for rank in sorted(self.ranks)]:
            written, failure = json.loads(line) if line.endswith(b"\n") else ([], "It ended before it had finished")
            if failure:
                raise popart_exception(f"Rank {rank} could not write its part. {failure}.")
            for name, per_replica, stretch, was_finite in written:
                checkpoint.record(name, per_replica, tuple(stretch), was_finite)

    def _open_pipe(self, path: Path, flags: int, mode: str) -> IO[bytes]:
        """Never wait for the other end. For a writer it is an error that no process on this host reads."""
        descriptor = os.open(path, flags | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return self.enter_context(open(descriptor, mode))
