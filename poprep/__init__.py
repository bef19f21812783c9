"""poprep simulates replicated training on Graphcore IPUs, with the same bits on any number of MPI ranks.

Programs use it through `popart`, `popxl`, `popdist` and `poprun`. This package holds what they share: autodiff,
optimizers, ONNX import, the session core, checkpoints and reports.
"""

from typing import TYPE_CHECKING

from poprep.addons.cpp_modules import watch_cppimport
from poprep.version import POPREP_VERSION
from poprep_collectives.job import guard_job
from poprep_collectives.launcher import owning_launch
from poprep_collectives.lazy import lazy_exports
from poprep_collectives.settings import TRACE

if TYPE_CHECKING:
    from ipusim.types import TensorType as TensorType
    from poprep.checkpoints.host_random import host_random_state as host_random_state
    from poprep.checkpoints.interchange import read_checkpoint as read_checkpoint
    from poprep.checkpoints.interchange import write_checkpoint as write_checkpoint
    from poprep.checkpoints.loading import load_checkpoint as load_checkpoint
    from poprep.checkpoints.manager import CheckpointManager as CheckpointManager
    from poprep.checkpoints.saving import save_checkpoint as save_checkpoint
    from poprep.compiler.custom import CustomOp as CustomOp
    from poprep.files.atomic import DamagedFileError as DamagedFileError
    from poprep.host.weightless import without_weights as without_weights
    from poprep.job.preemption import preempted as preempted
    from poprep.reports import report as report
    from poprep.session.identity import executable_info as executable_info
    from poprep.tracing.traces import first_difference as first_difference
    from poprep.tracing.traces import load_trace as load_trace
    from poprep.tracing.watching import trace as trace
else:  # So that a program which saves nothing never loads h5py.
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "ipusim.types": "TensorType",
            ".checkpoints.host_random": "host_random_state",
            ".checkpoints.interchange": "read_checkpoint write_checkpoint",
            ".checkpoints.loading": "load_checkpoint",
            ".checkpoints.manager": "CheckpointManager",
            ".checkpoints.saving": "save_checkpoint",
            ".compiler.custom": "CustomOp",
            ".files.atomic": "DamagedFileError",
            ".host.weightless": "without_weights",
            ".job.preemption": "preempted",
            ".reports": "report",
            ".session.identity": "executable_info",
            ".tracing.traces": "first_difference load_trace",
            ".tracing.watching": "trace",
        },
    )
    __all__ += ["rank"]

__version__: str = POPREP_VERSION

# At import, because a rank may fail long before it makes a session, and its peers would then wait for ever.
guard_job()
watch_cppimport()
if TRACE.text:
    from poprep.tracing.request import answer_request

    answer_request(TRACE.text)


def rank() -> int:
    """Return this process's MPI rank, or 0 without a launcher, and do not start MPI.

    A process that a rank started, such as a data loader's worker, gets that rank's number.
    """
    return owning_launch().rank
