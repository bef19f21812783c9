"""Helpers for replication tests: run a function on real MPI ranks, compare results bit for bit, inspect replicas."""

from poprep.testing.comparison import assert_same_on_ranks
from poprep.testing.jobs import JobError, RankTraceback, run_on_ranks
from poprep.testing.replicas import assert_replicas_in_sync, replica_values

__all__ = [
    "JobError",
    "RankTraceback",
    "assert_replicas_in_sync",
    "assert_same_on_ranks",
    "replica_values",
    "run_on_ranks",
]
