"""Joining and leaving the MPI job, so that a fault on one rank ends them all."""

from __future__ import annotations

import atexit
import io
import math
import os
import signal
import sys
import time
import traceback
from contextlib import nullcontext, suppress
from functools import cache
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, NoReturn

from poprep_collectives.errors import CollectiveError
from poprep_collectives.launcher import SUPERVISED_VARIABLE, current_launch, drop_job_variables, library_variables
from poprep_collectives.participants import check_reachable
from poprep_collectives.startup import watched
from poprep_collectives.waiting import TIMEOUT_SECONDS
from poprep_collectives.workers import shelter_pytorch_workers

if TYPE_CHECKING:
    from poprep_collectives.mpi import MpiTransport
    from poprep_collectives.transport import Transport

_RANK_PID = os.getpid()  # Forked workers inherit our hooks, but are not ranks.


class _State:
    transport: MpiTransport | None = None
    finalizes = False
    """Finalizing MPI falls to us, not to mpi4py."""


_state = _State()


@cache
def guard_job() -> None:
    """Make an uncaught exception end the whole job, and a signal spare the loaders' workers. This does not load MPI."""
    shelter_pytorch_workers()
    launch = current_launch()
    os.environ.update(library_variables(launch.launcher))
    if launch.size == 1:
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Otherwise a rank that is ended loses its last lines.
    previous = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != _RANK_PID:
            previous(kind, error, trace)
        else:
            abort("".join(traceback.format_exception(kind, error, trace)))

    sys.excepthook = report_and_abort
    atexit.register(_leave)  # Early, so that it runs after the program's own handlers, which may still use MPI.


def abort(report: str) -> NoReturn:
    """Print why this rank failed, and end every rank with a non-zero status."""
    launch = current_launch()
    with suppress(OSError, ValueError):  # The program may have closed it.
        sys.stdout.flush()
    sys.stderr.write(f"poprep: rank {launch.rank} of {launch.size} failed, so the job ends.\n{report}")
    sys.stderr.flush()
    if launch.size > 1 and SUPERVISED_VARIABLE not in os.environ:
        time.sleep(0.1)  # The launcher drops output that it has not yet forwarded.
        if mpi := _running_mpi():
            mpi.COMM_WORLD.Abort(1)
        else:  # Before MPI starts, Hydra takes only a signal as a reason to end the other ranks.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)


def connect() -> Transport:
    """Return this process's transport, starting MPI if there is a launcher. Every rank must call it."""
    from poprep_collectives.mpi import MpiTransport  # Late, because these load NumPy.
    from poprep_collectives.transport import SoloTransport

    launch = current_launch()
    if launch.size == 1:
        return SoloTransport()
    if not _state.transport:
        check_reachable(range(launch.size), "starting MPI, as popdist.init() does,")
        guard_job()
        _state.transport = MpiTransport(_start_mpi().COMM_WORLD)
    return _state.transport


def _start_mpi() -> ModuleType:
    import mpi4py

    launch = current_launch()
    if "mpi4py.MPI" not in sys.modules:
        # mpi4py would finalize in forked workers too, where that hangs.
        mpi4py.rc.finalize, _state.finalizes = False, True
    with nullcontext() if _running_mpi() else watched():
        from mpi4py import MPI

        if not MPI.Is_initialized():
            MPI.Init_thread()
    if MPI.Is_finalized():
        raise CollectiveError("The program has called MPI.Finalize(), so no session can span the ranks any more.")
    if launch.launcher == "Slurm" and MPI.COMM_WORLD.Get_size() == 1:
        raise CollectiveError(
            f"Slurm started {launch.size} tasks, but did not connect them to this process's MPI library "
            f"({MPI.get_vendor()[0]}). Use `srun --mpi=pmi2` for MPICH, or `srun --mpi=pmix` for Open MPI. To run "
            "alone inside a step, as in an interactive shell, unset SLURM_STEP_NUM_TASKS."
        )
    if MPI.COMM_WORLD.Get_size() != launch.size:
        raise CollectiveError(
            f"The launcher ({launch.launcher}) started {launch.size} ranks, but this process's MPI library "
            f"({MPI.get_vendor()[0]}) sees {MPI.COMM_WORLD.Get_size()}: the launcher belongs to another MPI library. "
            "Use the mpirun that came with this library, or point MPI4PY_LIBMPI at the launcher's library."
        )
    drop_job_variables()  # A child that uses mpi4py without poprep would die trying to join the job.
    return MPI


def _running_mpi() -> ModuleType | None:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _leave() -> None:
    if os.getpid() != _RANK_PID or not (mpi := _running_mpi()):
        return
    try:
        if _state.transport:
            # A rank that is still busy may be evaluating or saving, and learns of our exit if it needs us. It does not
            # learn that in an MPI call of the program's own, so programs that imported MPI themselves get a limit.
            _state.transport.say_goodbye(math.inf if _state.finalizes else TIMEOUT_SECONDS)
    except (CollectiveError, KeyboardInterrupt) as error:
        abort(f"{error}\n")
    if _state.finalizes:
        mpi.Finalize()
