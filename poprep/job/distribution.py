"""How a session's replicas are divided among ranks, for each of the three ways to start a program."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from ipusim.errors import popart_exception, popart_runtime_error
from poprep.job.instances import export_instance, runs_as_instances
from poprep_collectives import CollectiveError, Layout
from poprep_collectives.job import connect
from poprep_collectives.launcher import current_launch
from poprep_collectives.layout import MAX_REPLICAS
from poprep_collectives.participants import check_reachable, participants
from poprep_collectives.settings import SPREAD
from poprep_collectives.transport import SoloTransport, Transport

_serials = itertools.count(1)


@dataclass(frozen=True)
class Distribution:
    """In "spread" mode the program sees all replicas on every rank. As "instances" it sees only this rank's."""

    mode: Literal["local", "spread", "instances"]
    layout: Layout
    transport: Transport
    serial: int = 0
    """Numbers the sessions that span ranks, so that ranks notice when they are in different ones."""

    @property
    def visible(self) -> range:
        """The replicas whose inputs and outputs the program handles."""
        return self.layout.owned if self.mode == "instances" else range(self.layout.replicas)

    @property
    def ranks(self) -> list[int]:
        """The ranks that make the current call."""
        return participants(self.layout.ranks) if self.layout.ranks > 1 else [0]

    @property
    def is_confined(self) -> bool:
        """Only some of the session's instances make the current call."""
        return len(self.ranks) < self.layout.ranks

    def collect(self, own: np.ndarray, replicas: np.ndarray, label: str) -> np.ndarray:
        """Return a row for each of the ascending `replicas`, given `own`, the rows of those that this rank owns."""
        layout = self.layout
        if layout.ranks == 1:
            return own
        own = np.ascontiguousarray(own)
        sends = {rank: [own] for rank in self.ranks if rank != layout.rank}
        result = np.empty((len(replicas), *own.shape[1:]), own.dtype)
        parts = np.split(result, np.searchsorted(replicas, np.arange(1, layout.ranks) * layout.per_rank))
        parts[layout.rank][...] = own
        self.transport.exchange(sends, {r: [part] for r, part in enumerate(parts) if r != layout.rank}, label)
        return result


def check_replicas(replicas: int) -> None:
    if not 1 <= replicas <= MAX_REPLICAS:
        raise popart_exception(f"The replication factor is {replicas}, but poprep simulates 1 to {MAX_REPLICAS:,}.")


def distribute(replicas: int, local_replicas: int | None = None, offset: int = 0) -> Distribution:
    """Place a session. `local_replicas` and `offset` are given if the program asks for distributed replication."""
    check_replicas(replicas)
    launch = current_launch()
    with translated_errors():
        if local_replicas is not None and local_replicas != replicas:
            if (local_replicas * launch.size, local_replicas * launch.rank) != (replicas, offset):
                raise popart_exception(
                    f"The session is one instance of {replicas} replicas, with {local_replicas} of them from replica "
                    f"{offset}, but this process is rank {launch.rank} of {launch.size}. Start it with `poprun "
                    f"--num-instances {replicas // local_replicas} --num-replicas {replicas}`."
                )
            check_reachable(range(launch.size), "creating a distributed session")
            return Distribution("instances", Layout(replicas, launch.size, launch.rank), join_job(), next(_serials))
        if replicas == 1 or not spreads():
            return Distribution("local", Layout(replicas), SoloTransport())
        layout = Layout(replicas, launch.size, launch.rank)
        _announce(layout)
        return Distribution("spread", layout, join_job(), next(_serials))


def join_job() -> Transport:
    """Start MPI if there is a launcher. Every rank must call this."""
    export_instance()
    with translated_errors():
        return connect()


def job_distribution() -> Distribution:
    """The instances themselves, for a handshake outside any session."""
    launch = current_launch()
    return Distribution("instances", Layout(launch.size, launch.size, launch.rank), join_job())


@contextmanager
def translated_errors() -> Iterator[None]:
    """Programs catch PopART's exceptions, not those of `collectives`."""
    try:
        yield
    except CollectiveError as error:
        raise popart_runtime_error(str(error)) from None


def spreads() -> bool:
    """Tell whether sessions are spread over several ranks, each of which sees all replicas."""
    return current_launch().size > 1 and not runs_as_instances() and SPREAD.is_on(popart_exception)


@cache
def _announce(layout: Layout) -> None:
    if layout.rank == 0:
        print(
            f"poprep: {layout.replicas} replicas spread over {layout.ranks} MPI ranks, {layout.per_rank} on each",
            file=sys.stderr,
        )
