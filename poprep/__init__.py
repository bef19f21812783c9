"""poprep simulates replicated training on Graphcore IPUs, with the same bits on any number of MPI ranks.

Programs use it through `popart`, `popxl`, `popdist` and `poprun`. This package holds what they share: autodiff,
optimizers, ONNX import, the session core, checkpoints and reports.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from poprep_collectives.job import guard_job
from poprep_collectives.launcher import owning_launch

if TYPE_CHECKING:
    from ipusim.types import TensorType
    from poprep.custom import CustomOp
    from poprep.files import DamagedFileError
    from poprep.preemption import preempted
    from poprep.reporting import report
    from poprep.storage.identity import executable_info
    from poprep.storage.interchange import read_checkpoint, write_checkpoint
    from poprep.storage.loading import load_checkpoint
    from poprep.storage.manager import CheckpointManager
    from poprep.storage.saving import save_checkpoint
    from poprep.weightless import without_weights

__version__: str = version("poprep")

__all__ = [
    "CheckpointManager",
    "CustomOp",
    "DamagedFileError",
    "TensorType",
    "executable_info",
    "load_checkpoint",
    "preempted",
    "rank",
    "read_checkpoint",
    "report",
    "save_checkpoint",
    "without_weights",
    "write_checkpoint",
]

# These are imported on first use, so that a program which saves nothing never loads h5py.
_EXPORTS = {
    "CheckpointManager": "poprep.storage.manager",
    "CustomOp": "poprep.custom",
    "DamagedFileError": "poprep.files",
    "TensorType": "ipusim.types",
    "executable_info": "poprep.storage.identity",
    "load_checkpoint": "poprep.storage.loading",
    "preempted": "poprep.preemption",
    "read_checkpoint": "poprep.storage.interchange",
    "report": "poprep.reporting",
    "save_checkpoint": "poprep.storage.saving",
    "without_weights": "poprep.weightless",
    "write_checkpoint": "poprep.storage.interchange",
}

# At import, because a rank may fail long before it makes a session, and its peers would then wait for ever.
guard_job()


def rank() -> int:
    """Return this process's MPI rank, or 0 without a launcher, and do not start MPI.

    A process that a rank started, such as a data loader's worker, gets that rank's number.
    """
    return owning_launch().rank


def _import_export(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'poprep' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _import_export


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
