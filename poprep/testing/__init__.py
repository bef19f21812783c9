"""Helpers for replication tests: run a function on real MPI ranks, compare results bit for bit, inspect replicas."""

from poprep.testing.comparison import assert_same_on_ranks
from poprep.testing.jobs import JobError, RankTraceback, run_on_ranks

__all__ = ["JobError", "RankTraceback", "assert_same_on_ranks", "run_on_ranks"]
