"""poprep simulates replicated training on Graphcore IPUs, with the same bits on any number of MPI ranks.

Programs use it through `popart`, `popxl`, `popdist` and `poprun`. This package holds what they share: autodiff,
optimizers, ONNX import, the session core, checkpoints and reports.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from poprep.addons.cpp_modules import watch_cppimport
from poprep.version import POPREP_VERSION
from poprep_collectives.job import guard_job
from poprep_collectives.launcher import owning_launch

if TYPE_CHECKING:
    from ipusim.types import TensorType
    from poprep.checkpoints.interchange import read_checkpoint, write_checkpoint
    from poprep.checkpoints.loading import load_checkpoint
    from poprep.checkpoints.manager import CheckpointManager
    from poprep.checkpoints.saving import save_checkpoint
    from poprep.compiler.custom import CustomOp
    from poprep.files.atomic import DamagedFileError
    from poprep.host.weightless import without_weights
    from poprep.job.preemption import preempted
    from poprep.reports import report
    from poprep.session.identity import executable_info

__version__: str = POPREP_VERSION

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
    "CheckpointManager": "poprep.checkpoints.manager",
    "CustomOp": "poprep.compiler.custom",
    "DamagedFileError": "poprep.files.atomic",
    "TensorType": "ipusim.types",
    "executable_info": "poprep.session.identity",
    "load_checkpoint": "poprep.checkpoints.loading",
    "preempted": "poprep.job.preemption",
    "read_checkpoint": "poprep.checkpoints.interchange",
    "report": "poprep.reports",
    "save_checkpoint": "poprep.checkpoints.saving",
    "without_weights": "poprep.host.weightless",
    "write_checkpoint": "poprep.checkpoints.interchange",
}

# At import, because a rank may fail long before it makes a session, and its peers would then wait for ever.
guard_job()
watch_cppimport()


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
