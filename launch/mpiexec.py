"""Finding the MPI launcher, and what differs between MPICH's (Hydra) and Open MPI's."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from collectives.launcher import current_launch
from launch.errors import LaunchError

# What a launcher tells its ranks. A job started from within a rank must not take these for its own.
_JOB_PREFIXES = (
    *("PMI_", "PMIX_", "OMPI_", "HYDI_", "MPI_LOCAL", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"),
    *("POPDIST_", "POPREP_RANK_PID"),
)


@dataclass(frozen=True)
class Mpiexec:
    path: str
    is_open_mpi: bool

    def command(self, ranks: int) -> list[str]:
        """The words that start `ranks` processes. They may outnumber the cores, and their threads may use any."""
        liberties = ["--oversubscribe", "--bind-to", "none"] if self.is_open_mpi else []
        return [self.path, *liberties, "-n", str(ranks)]

    @property
    def variables(self) -> dict[str, str]:
        """Environment variables that every rank needs."""
        variables = {"PYTHONUNBUFFERED": "1"}  # Otherwise a rank that the launcher ends loses its last lines.
        if self.is_open_mpi and "MPI4PY_LIBMPI" not in os.environ:
            variables["MPI4PY_MPIABI"] = "openmpi"  # Otherwise the mpich wheel's library is loaded, and aborts.
        return variables


def find_mpiexec(environment: Mapping[str, str] = os.environ) -> Mpiexec:
    """Return the launcher named by POPREP_MPIEXEC, or else the one installed beside Python, or else that on PATH."""
    search_path = environment.get("PATH", os.defpath)
    if name := environment.get("POPREP_MPIEXEC", "").strip():
        if not (path := shutil.which(os.path.expanduser(name), path=search_path)):
            raise LaunchError(f"POPREP_MPIEXEC is {name!r}, which is not a program. Set it to the path of an mpiexec.")
    elif not (path := shutil.which("mpiexec", path=sysconfig.get_path("scripts") + os.pathsep + search_path)):
        raise LaunchError("There is no mpiexec on PATH. Install MPICH or Open MPI, or set POPREP_MPIEXEC to its path.")
    return _identify(path)


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` without the traces of a job that this process may be a rank of."""
    if current_launch().launcher == "none":
        return {name: value for name, value in environment.items() if not name.startswith("POPDIST_")}
    traces = (*_JOB_PREFIXES, "MPI4PY_MPIABI")
    return {name: value for name, value in environment.items() if not name.startswith(traces)}


@cache
def _identify(path: str) -> Mpiexec:
    version = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace").stdout
    return Mpiexec(path, is_open_mpi="open-mpi" in version.lower())
