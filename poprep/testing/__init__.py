"""Helpers for replication tests: run a function on real MPI ranks, compare results bit for bit, inspect replicas."""

from typing import TYPE_CHECKING

from poprep_collectives.lazy import lazy_exports

if TYPE_CHECKING:
    from poprep.testing.comparison import assert_same_on_ranks as assert_same_on_ranks
    from poprep.testing.eager import assert_matches_pytorch as assert_matches_pytorch
    from poprep.testing.jobs import JobError as JobError
    from poprep.testing.jobs import RankTraceback as RankTraceback
    from poprep.testing.jobs import run_on_ranks as run_on_ranks
    from poprep.testing.replicas import assert_replicas_in_sync as assert_replicas_in_sync
    from poprep.testing.replicas import replica_values as replica_values
else:  # pytest loads the plugin in every project, where importing NumPy would cost time and fix its thread settings.
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            ".comparison": "assert_same_on_ranks",
            ".eager": "assert_matches_pytorch",
            ".jobs": "JobError RankTraceback run_on_ranks",
            ".replicas": "assert_replicas_in_sync replica_values",
        },
    )
