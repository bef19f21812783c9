"""Graphcore's Horovod extension for PopART, over poprep's own transport."""

from __future__ import annotations

from typing import Any, NoReturn

from horovod._poprep_job import init as init
from horovod._poprep_job import is_initialized as is_initialized
from horovod._poprep_job import local_rank as local_rank
from horovod._poprep_job import local_size as local_size
from horovod._poprep_job import rank as rank
from horovod._poprep_job import shutdown as shutdown
from horovod._poprep_job import size as size
from popart import TrainingSession


class DistributedTrainingSession(TrainingSession):
    """A `popart.TrainingSession`. `enableEngineCaching` has no effect: the session's options decide that."""

    def __init__(self, *args: Any, enableEngineCaching: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def broadcast_weights(session: TrainingSession, root_rank: int = 0) -> None:
    """Give every rank the weights that `root_rank` has on the host, and send them to the device."""
    session.broadcastWeights(root_rank)
    session.weightsFromHost()


def DistributedOptimizer(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise NotImplementedError: this needs the `hostAllReduce` option of early PopART releases."""
    raise NotImplementedError(
        "hvd.DistributedOptimizer needs the session option hostAllReduce, which PopART 3 does not have. Remove it, "
        "call popdist.popart.configureSessionOptions(options), and start the program with poprun. The session then "
        "sums the gradients of all instances itself."
    )
