"""The mpi4py transport: polled point-to-point messages on a communicator of our own."""

from __future__ import annotations

import os
import zlib
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from poprep_collectives.errors import CollectiveError, RankLeftError
from poprep_collectives.participants import check_reachable
from poprep_collectives.transport import Messages
from poprep_collectives.waiting import wait_for

if TYPE_CHECKING:
    from mpi4py import MPI

_GOODBYE_TAG = 0
_LARGEST_TAG = 32767  # The least that the MPI standard guarantees.
_MESSAGE_BYTES = 1 << 30  # Open MPI refuses counts above 2**31.


class MpiTransport:
    """Moves bytes only. MPI's own reductions are never used: their order depends on the number of ranks."""

    def __init__(self, world: MPI.Intracomm) -> None:
        self.rank: int = world.Get_rank()
        self.size: int = world.Get_size()
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._pid = os.getpid()
        self._failure: str | None = None
        # Programs make their own MPI calls, which must never match one of ours.
        self._comm, request = world.Idup()
        wait_for(lambda: () if request.Test() else self._peers, "the start of poprep's communicator")

    def exchange(self, sends: Messages, receives: Messages, label: str) -> None:
        """Send `sends` and fill `receives`. Raise CollectiveError if a peer has left, is late or is in another call."""
        self._check_usable()
        peers = [peer for part in (sends, receives) for peer, arrays in part.items() if any(a.size for a in arrays)]
        check_reachable(peers, label)
        try:
            self._exchange(sends, receives, label)
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            raise

    def say_goodbye(self, default_limit: float) -> None:
        """Tell every peer that this rank is exiting, and wait until they all are."""
        self._check_usable()
        nothing = np.empty(0, np.uint8)
        requests = {
            peer: [self._comm.Isend(nothing, peer, _GOODBYE_TAG), self._comm.Irecv(nothing, peer, _GOODBYE_TAG)]
            for peer in self._peers
        }
        wait_for(
            lambda: [peer for peer, pair in requests.items() if not all(r.Test() for r in pair)],
            "its exit",
            default_limit,
        )

    def _check_usable(self) -> None:
        """Messages of a failed exchange are still under way, and would be taken for later ones."""
        if self._failure:
            raise CollectiveError(f"The ranks cannot carry on together after an earlier error: {self._failure}")

    def _exchange(self, sends: Messages, receives: Messages, label: str) -> None:
        from mpi4py import MPI

        if os.getpid() != self._pid:
            raise CollectiveError(f"A forked process is not an MPI rank, so it cannot take part in {label}.")
        tag = 1 + zlib.crc32(label.encode()) % _LARGEST_TAG
        # Receiving any tag lets a goodbye, or a message of another call, show up as such rather than as a hang.
        incoming = {
            peer: deque(self._comm.Irecv(piece, peer, MPI.ANY_TAG) for piece in _pieces(arrays))
            for peer, arrays in receives.items()
        }
        outgoing = {
            peer: deque(self._comm.Isend(piece, peer, tag) for piece in _pieces(arrays))
            for peer, arrays in sends.items()
        }
        status = MPI.Status()

        def received(peer: int, request: MPI.Request) -> bool:
            try:
                if not request.Test(status):
                    return False
            except MPI.Exception as error:
                if error.Get_error_class() != MPI.ERR_TRUNCATE:
                    raise CollectiveError(f"MPI failed to receive from rank {peer} in {label}: {error}") from None
            else:
                if status.Get_tag() == tag:
                    return True
                if status.Get_tag() == _GOODBYE_TAG:
                    raise RankLeftError(peer, label)
            raise CollectiveError(
                f"Rank {self.rank} is in {label}, but rank {peer} sent the data of another operation. "
                "Every rank must make the same calls in the same order."
            )

        def missing() -> set[int]:
            for peer, requests in incoming.items():
                while requests and received(peer, requests[0]):
                    requests.popleft()
            for requests in outgoing.values():
                while requests and requests[0].Test():
                    requests.popleft()
            return {peer for pending in (incoming, outgoing) for peer, requests in pending.items() if requests}

        wait_for(missing, label)


def _pieces(arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
    for array in arrays:
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, len(data), _MESSAGE_BYTES):
            yield data[start : start + _MESSAGE_BYTES]
