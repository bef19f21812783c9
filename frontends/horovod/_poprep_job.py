"""Horovod's view of the job, and its collectives on NumPy arrays. A Horovod rank is a process of the launcher's.

This folder has no `__init__.py`, and no file that Horovod has. So installing either leaves the other's files alone,
and Python prefers an installed Horovod: its package to a folder without `__init__.py`, and `torch/` to `torch.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import poprep
from poprep_collectives.launcher import owning_launch

if TYPE_CHECKING:
    import numpy as np

    from poprep.job.distribution import Distribution
    from poprep_collectives import Operator

_LABEL = "a Horovod collective"
_REMEDY = "Every rank must pass the same arguments, and tensors of the same types and shapes."

_initialized = False


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Start MPI, if there is a launcher. Every rank must call this. Subsets of the ranks are not supported."""
    from poprep.job.distribution import join_job

    global _initialized
    if process_sets or (comm and (comm != list(range(size())) if isinstance(comm, list) else comm.size != size())):
        raise NotImplementedError("poprep's Horovod spans all ranks. Call hvd.init() without arguments.")
    join_job()
    _initialized = True


def shutdown() -> None:
    """Undo `init`. MPI itself stays up until the process exits, since sessions may need it."""
    global _initialized
    _initialized = False


def is_initialized() -> bool:
    """Tell whether `init` has been called, and `shutdown` has not since."""
    return _initialized


def rank() -> int:
    """Return this process's rank, which under poprun is its instance index. A loader's worker gets its parent's."""
    return poprep.rank()


def size() -> int:
    """Return the number of ranks, which is 1 without a launcher."""
    return owning_launch().size


def local_rank() -> int:
    """Return this process's index among the ranks on its host."""
    return owning_launch().local_rank


def local_size() -> int:
    """Return the number of ranks on this host."""
    return owning_launch().local_size


def meet(call: str, facts: Mapping[str, str] | None = None, root: int | None = None) -> Distribution:
    """Return once every rank is in `call` with the same `facts` and `root`; raise on all of them otherwise."""
    from poprep.job.agreement import agree
    from poprep.job.distribution import job_distribution

    job = job_distribution()
    if job.layout.ranks != size():
        raise RuntimeError(f"{call} was called in a child of rank {rank()}. Call it in the rank's own process.")
    agree(job, call, {"root_rank": str(root), **(facts or {})}, _REMEDY)
    if root is not None and root not in range(size()):
        raise ValueError(f"In {call}, root_rank is {root}, but this job has ranks 0 to {size() - 1}.")
    return job


def reduce(job: Distribution, array: np.ndarray, operator: Operator) -> np.ndarray:
    """Combine the ranks' arrays in the order of the summation tree, as if each rank were one replica."""
    import numpy as np

    from poprep.job.distribution import translated_errors
    from poprep_collectives import Grouping
    from poprep_collectives.distributed import all_reduce, run_together
    from poprep_collectives.reduction import Reduction

    reduction, own = Reduction(Grouping.strided(size()), operator, array.dtype), np.array([rank()])
    reduction.add(own, array.copy(order="C")[None], np.array([0]), scratch=True)
    with translated_errors():
        (total,) = run_together([all_reduce(reduction, own, array.size, job.layout)], job.transport, _LABEL)
    return total.reshape(array.shape)


def gather(job: Distribution, array: np.ndarray) -> list[np.ndarray]:
    """Return every rank's array. Their first dimensions may differ."""
    import numpy as np

    from poprep.job.agreement import exchange

    lengths = exchange(job, len(array), _LABEL)
    parts = [np.empty((lengths.get(peer, 0), *array.shape[1:]), array.dtype) for peer in range(size())]
    parts[rank()][...] = array
    _transfer(job, {peer: [parts[rank()]] for peer in _peers()}, {peer: [parts[peer]] for peer in _peers()})
    return parts


def broadcast(job: Distribution, array: np.ndarray, root: int) -> np.ndarray:
    """Return a copy of `root`'s array."""
    result = array.copy(order="C")
    if rank() == root:
        _transfer(job, {peer: [result] for peer in _peers()}, {})
    else:
        _transfer(job, {}, {root: [result]})
    return result


def _peers() -> list[int]:
    return [peer for peer in range(size()) if peer != rank()]


def _transfer(job: Distribution, sends: dict[int, list[np.ndarray]], receives: dict[int, list[np.ndarray]]) -> None:
    from poprep.job.distribution import translated_errors

    with translated_errors():
        job.transport.exchange(sends, receives, _LABEL)
