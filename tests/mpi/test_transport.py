"""Run by `mpiexec -n 3 python -m mpi4py -m pytest -x --with-mpi tests/mpi`."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings

from poprep_collectives.job import connect
from tests.collectives.problems import check_rank, problems

pytestmark = pytest.mark.mpi(min_size=2)


@settings(phases=[Phase.generate])  # Shrinking would take one rank down a path of its own.
@given(problems(12))
def test_collectives_match_their_definitions_over_mpi(problem):
    check_rank(problem, connect())


def test_a_programs_own_messages_do_not_mix_with_ours():
    from mpi4py import MPI

    transport, world = connect(), MPI.COMM_WORLD
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    own = world.isend("the program's", after)
    received = np.empty(1, int)
    transport.exchange({after: [np.array([world.rank])]}, {before: [received]}, "test")
    assert (received[0], world.recv(source=before)) == (before, "the program's")
    own.wait()
