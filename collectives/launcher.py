"""What an MPI launcher tells a process through its environment. Nothing here loads MPI."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Launch:
    """This process's place in its job."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


# Launcher: its variables for rank, size, rank on this host and size on this host.
_VARIABLES = {
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "Hydra": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A plain sbatch script has SLURM_PROCID too; only a step started by srun has SLURM_STEP_NUM_TASKS.
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
}


@cache
def current_launch() -> Launch:
    """Read the environment once: the launcher's variables are dropped when MPI starts."""
    for launcher, (rank, size, local_rank, local_size) in _VARIABLES.items():
        if rank in os.environ and size in os.environ:
            on_host = int(os.environ.get(local_rank, 0)), int(os.environ.get(local_size, 1))
            return Launch(launcher, int(os.environ[rank]), int(os.environ[size]), *on_host)
    return Launch()
