"""Finding the MPI launcher, and what differs between MPICH's (Hydra) and Open MPI's."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from poprep_collectives.launcher import (
    JOB_PREFIXES,
    LAUNCHER_VARIABLES,
    OWNER_VARIABLE,
    SUPERVISED_VARIABLE,
    library_variables,
    owning_launch,
)
from poprep_collectives.settings import MPIEXEC
from poprep_launch.errors import LaunchError


@dataclass(frozen=True)
class Mpiexec:
    """An installed MPI launcher."""

    path: str
    is_open_mpi: bool

    def command(
        self, ranks: int, hosts: Sequence[str] = (), arguments: Sequence[str] = (), exported: Sequence[str] = ()
    ) -> list[str]:
        """The words that start `ranks` processes, split evenly over `hosts`, with the variables named in `exported`."""
        words = [self.path, *arguments]
        if hosts:
            words += ["-H" if self.is_open_mpi else "-hosts", ",".join(f"{h}:{ranks // len(hosts)}" for h in hosts)]
        if self.is_open_mpi:  # Hydra by default exports everything, allows more ranks than cores, and binds none.
            given = {word.lstrip("-") for word in arguments}
            words += [] if given & {"oversubscribe", "nooversubscribe"} else ["--oversubscribe"]
            words += [] if "bind-to" in given else ["--bind-to", "none"]
            words += [word for name in exported for word in ("-x", name)]
        return [*words, "-n", str(ranks)]

    @property
    def variables(self) -> dict[str, str]:
        """Environment variables that every rank needs."""
        return library_variables(self._name)

    @property
    def rank_variables(self) -> tuple[str, str]:
        """The variables that give a process its rank in the job, and on its host."""
        names = LAUNCHER_VARIABLES[self._name]
        return names.rank, names.local_rank

    @property
    def _name(self) -> str:
        return "Open MPI" if self.is_open_mpi else "Hydra"


def find_mpiexec(environment: Mapping[str, str] = os.environ) -> Mpiexec:
    """Return the launcher named by POPREP_MPIEXEC, or else the one installed beside Python, or else that on PATH."""
    search_path = environment.get("PATH", os.defpath)
    if name := environment.get(MPIEXEC.name, "").strip():
        if not (path := shutil.which(os.path.expanduser(name), path=search_path)):
            raise LaunchError(f"POPREP_MPIEXEC is {name!r}, which is not a program. Set it to the path of an mpiexec.")
    elif not (path := shutil.which("mpiexec", path=sysconfig.get_path("scripts") + os.pathsep + search_path)):
        raise LaunchError("There is no mpiexec on PATH. Install MPICH or Open MPI, or set POPREP_MPIEXEC to its path.")
    return _identify(path)


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the traces of a job that this process may be a rank of."""
    traces: tuple[str, ...] = ("POPDIST_", SUPERVISED_VARIABLE, OWNER_VARIABLE)
    launcher = owning_launch().launcher
    if launcher == "Open MPI":  # Otherwise its variables are the user's settings.
        traces += (*JOB_PREFIXES, "MPI4PY_MPIABI")
    elif launcher != "none":
        traces += tuple(prefix for prefix in JOB_PREFIXES if prefix != "OMPI_")
    return {name: value for name, value in environment.items() if not name.startswith(traces)}


def slurm_variables(environment: Mapping[str, str], stays_here: bool) -> dict[str, str]:
    """What the launcher needs in a Slurm job, where it would start its ranks as a step of their own, with `srun`.

    Such a step waits for ever for CPUs that the caller's step holds, unless it may overlap. On one host it is not
    needed at all, and MPICH is told to do without, as Open MPI does by itself.
    """
    if "SLURM_JOB_ID" not in environment:
        return {}
    variables = {"SLURM_OVERLAP": "1"} if "SLURM_STEP_ID" in environment else {}
    return variables | ({"HYDRA_RMK": "user", "HYDRA_LAUNCHER": "fork"} if stays_here else {})


@cache
def _identify(path: str) -> Mpiexec:
    version = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
    return Mpiexec(path, is_open_mpi="open-mpi" in version.lower())
