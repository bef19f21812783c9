"""poprep simulates replicated training on Graphcore IPUs, with the same bits on any number of MPI ranks.

Programs use it through `popart`, `popxl`, `popdist` and `poprun`. This package holds what they share: autodiff,
optimizers, ONNX import, the session core, checkpoints and reports.
"""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from poprep_collectives.job import guard_job
from poprep_collectives.launcher import current_launch

__version__ = version("poprep")

# These are imported on first use, so that a program which saves nothing never loads h5py.
_EXPORTS = {
    "CheckpointManager": "poprep.storage.manager",
    "CustomOp": "poprep.custom",
    "DamagedFileError": "poprep.storage.errors",
    "TensorType": "ipusim.types",
    "executable_info": "poprep.storage.identity",
    "load_checkpoint": "poprep.storage.loading",
    "read_checkpoint": "poprep.storage.checkpoint_file",
    "report": "poprep.reporting",
    "save_checkpoint": "poprep.storage.saving",
}

# At import, because a rank may fail long before it makes a session, and its peers would then wait for ever.
guard_job()


def rank() -> int:
    """This process's MPI rank, or 0 without a launcher. It does not start MPI."""
    return current_launch().rank


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'poprep' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
