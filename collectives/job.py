"""Joining and leaving the MPI job, so that a fault on one rank ends them all."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import time
import traceback
from functools import cache
from types import TracebackType

from collectives.errors import CollectiveError
from collectives.launcher import current_launch
from collectives.mpi import MpiTransport
from collectives.transport import SoloTransport, Transport

_RANK_PID = os.getpid()  # Forked workers inherit our hooks, but are not ranks.


@cache
def guard_job() -> None:
    """Make an uncaught exception end the whole job. This does not load MPI, and does nothing without a launcher."""
    launch = current_launch()
    if launch.launcher == "Open MPI" and not {"MPI4PY_MPIABI", "MPI4PY_LIBMPI"} & os.environ.keys():
        os.environ["MPI4PY_MPIABI"] = "openmpi"  # Otherwise the mpich wheel's library is loaded, and aborts.
    if launch.size == 1:
        return
    previous = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != _RANK_PID:
            previous(kind, error, trace)
        else:
            abort("".join(traceback.format_exception(kind, error, trace)))

    sys.excepthook = report_and_abort


def abort(report: str) -> None:
    """Print why this rank failed, and end every rank with a non-zero status."""
    launch = current_launch()
    sys.stdout.flush()
    sys.stderr.write(f"poprep: rank {launch.rank} of {launch.size} failed, so the job ends.\n{report}")
    sys.stderr.flush()
    time.sleep(0.1)  # The launcher drops output that it has not yet forwarded.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)
    if launch.size == 1:
        os._exit(1)
    # Before MPI starts, Hydra takes only a signal as a reason to end the other ranks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


@cache
def connect() -> Transport:
    """Return this process's transport, starting MPI if there is a launcher. Every rank must call it."""
    launch = current_launch()
    if launch.size == 1:
        return SoloTransport()
    guard_job()
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_size() != launch.size:
        raise CollectiveError(
            f"The launcher ({launch.launcher}) started {launch.size} ranks, but this process's MPI library "
            f"({MPI.get_vendor()[0]}) sees {MPI.COMM_WORLD.Get_size()}: the launcher belongs to another MPI library. "
            "Use the mpirun that came with this library, or point MPI4PY_LIBMPI at the launcher's library."
        )
    transport = MpiTransport(MPI.COMM_WORLD)
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_", "OMPI_"))]:
        del os.environ[name]  # A child process that inherited these would die trying to join the job.
    atexit.register(_leave, transport)
    return transport


def _leave(transport: MpiTransport) -> None:
    from mpi4py import MPI

    if os.getpid() == _RANK_PID and not MPI.Is_finalized():
        try:
            transport.say_goodbye()
        except CollectiveError as error:
            abort(f"{error}\n")
