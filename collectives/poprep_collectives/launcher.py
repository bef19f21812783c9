"""What an MPI launcher tells a process through its environment. Nothing here loads MPI.

A rank's children inherit that environment, but only one process can be the rank. It is the first to call
`current_launch`, which it notes in a variable of its own. Its descendants find the note and run alone.
"""

from __future__ import annotations

import json
import os
import re
import stat
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from typing import NamedTuple

from poprep_collectives.errors import CollectiveError


@dataclass(frozen=True)
class Launch:
    """A process's place in its job, and among the ranks on its host."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


class Variables(NamedTuple):
    """The names of the environment variables that give the fields of a `Launch`."""

    rank: str
    size: str
    local_rank: str
    local_size: str


LAUNCHER_VARIABLES = {
    "Open MPI": Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    "Hydra": Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A plain sbatch script has SLURM_PROCID too; only a step started by srun has SLURM_STEP_NUM_TASKS.
    "Slurm": Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
JOB_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "SLURM_STEP_NUM_TASKS")
"""The variables that make a process try to join the job."""
SUPERVISED_VARIABLE = "POPREP_SUPERVISED"
"""Set by poprun, which ends the job as soon as an instance exits with a non-zero status."""
OWNER_VARIABLE = "POPREP_RANK_OWNER"
"""Set by a rank for its descendants: its process id, its link to the launcher, and its `Launch`."""


@cache
def current_launch() -> Launch:
    """Return this process's place in its job. Without a launcher, and in a rank's child, it is rank 0 of 1.

    The environment is read once, since the launcher's variables are dropped when MPI starts.
    """
    launch = _read_launch()
    if launch.launcher == "none":
        return launch
    link = _link_to_launcher(launch)
    pid, owners_link, _ = _owner()
    if link is not None and (link != owners_link or pid == os.getpid()):
        os.environ[OWNER_VARIABLE] = json.dumps([os.getpid(), link, astuple(launch)])
        return launch
    if pid is None:  # No ancestor uses poprep, so this process was probably meant to be the rank.
        os.environ[OWNER_VARIABLE] = json.dumps([os.getppid(), None, astuple(launch)])
        if launch.size > 1:
            sys.stderr.write(
                f"poprep: this child of rank {launch.rank} runs alone, because its parent closed the launcher's "
                "socket. For it to be the rank, start it with os.execv, or with close_fds=False.\n"
            )
    drop_job_variables()
    return Launch()


def owning_launch() -> Launch:
    """Return the place of the rank that this process is, or descends from, as a data loader's worker does."""
    launch = current_launch()
    return launch if launch.launcher != "none" else Launch(*_owner()[2])


def drop_job_variables() -> None:
    """Remove what would make this process, or one that it starts, try to join the job."""
    for name in [name for name in os.environ if name.startswith(JOB_PREFIXES)]:
        del os.environ[name]


def library_variables(launcher: str) -> dict[str, str]:
    """What makes mpi4py load the launcher's own library. Under Open MPI it would take the mpich wheel's, and abort."""
    chosen = {"MPI4PY_MPIABI", "MPI4PY_LIBMPI"} & os.environ.keys()
    return {"MPI4PY_MPIABI": "openmpi"} if launcher == "Open MPI" and not chosen else {}


def _read_launch() -> Launch:
    found = [name for name, names in LAUNCHER_VARIABLES.items() if {names.rank, names.size} <= os.environ.keys()]
    if {"PMI_PORT", "PMI_ID"} <= os.environ.keys() and "Hydra" not in found:
        raise CollectiveError(
            "The launcher has not told poprep the number of ranks, so each would run the whole job alone. MPICH "
            "does that when it is given -pmi-port: leave that option out."
        )
    if not found:
        return Launch()
    # `srun --mpi=pmi2` sets Hydra's rank and size too, and Hydra inside an allocation passes on Slurm's variables.
    is_srun = found == ["Hydra", "Slurm"] and LAUNCHER_VARIABLES["Hydra"].local_rank not in os.environ
    launcher = "Slurm" if is_srun else found[0]
    names = LAUNCHER_VARIABLES[launcher]
    local_rank = int(os.environ.get(names.local_rank, 0))
    local_size = _tasks_on_slurm_node() if launcher == "Slurm" else int(os.environ.get(names.local_size, 1))
    rank, size = int(os.environ[names.rank]), int(os.environ[names.size])
    return Launch(launcher, rank, size, local_rank, min(max(local_size, local_rank + 1), size))


def _tasks_on_slurm_node() -> int:
    """Slurm lists the tasks of all nodes: "2(x3),1" is three nodes with two each, and then a node with one."""
    node = int(os.environ.get("SLURM_NODEID", 0))
    # SLURM_NTASKS_PER_NODE comes last: it is what the job asked for, and a step may have fewer tasks.
    lists = (LAUNCHER_VARIABLES["Slurm"].local_size, "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    text = next(filter(None, map(os.environ.get, lists)), "")
    tasks = "1"
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return int(tasks)


def _link_to_launcher(launch: Launch) -> str | None:
    """Return what tells this job from one that a rank starts, or None if this process cannot reach the launcher."""
    if launch.launcher == "Open MPI" or "PMI_FD" not in os.environ:
        return " ".join(os.environ.get(name, "") for name in ("PMIX_NAMESPACE", "PMI_PORT", "SLURM_STEP_ID"))
    # A parent that closed the socket leaves its number free for any file. Python's own files are not inheritable.
    with suppress(OSError):
        descriptor = int(os.environ["PMI_FD"])
        status = os.fstat(descriptor)
        if stat.S_ISSOCK(status.st_mode) and (os.get_inheritable(descriptor) or "mpi4py.MPI" in sys.modules):
            return f"socket {status.st_ino}"
    return None


def _owner() -> list:
    return json.loads(os.environ.get(OWNER_VARIABLE, "[null, null, []]"))


def _leave_job_to_parent() -> None:
    if current_launch.cache_info().currsize and current_launch().launcher != "none":
        drop_job_variables()
        current_launch.cache_clear()


os.register_at_fork(after_in_child=_leave_job_to_parent)
