"""Helpers for replication tests: run a function on real MPI ranks, compare results bit for bit, inspect replicas."""

from typing import TYPE_CHECKING

from poprep_collectives.lazy import lazy_exports

if TYPE_CHECKING:
    from poprep.testing.comparison import assert_same_on_ranks
    from poprep.testing.jobs import JobError, RankTraceback, run_on_ranks
    from poprep.testing.replicas import assert_replicas_in_sync, replica_values
else:  # pytest loads the plugin in every project, where importing NumPy would cost time and fix its thread settings.
    __getattr__, __dir__ = lazy_exports(
        __name__,
        comparison=["assert_same_on_ranks"],
        jobs=["JobError", "RankTraceback", "run_on_ranks"],
        replicas=["assert_replicas_in_sync", "replica_values"],
    )

__all__ = [
    "JobError",
    "RankTraceback",
    "assert_replicas_in_sync",
    "assert_same_on_ranks",
    "replica_values",
    "run_on_ranks",
]
