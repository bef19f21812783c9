"""poprep simulates replicated training on Graphcore IPUs, with the same bits on any number of MPI ranks.

Programs use it through `popart`, `popxl`, `popdist` and `poprun`. This package holds what they share: autodiff,
optimizers, ONNX import and the session core.
"""

from importlib.metadata import version

from collectives.job import guard_job
from collectives.launcher import current_launch

__version__ = version("poprep")

# At import, because a rank may fail long before it makes a session, and its peers would then wait for ever.
guard_job()


def rank() -> int:
    """This process's MPI rank, or 0 without a launcher. It does not start MPI."""
    return current_launch().rank
