"""Run by `mpiexec -n 3 python -m mpi4py -m pytest -x --with-mpi tests/mpi`."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings

from poprep_collectives import mpi
from poprep_collectives.job import connect
from tests.collectives.problems import check_rank, problems

pytestmark = pytest.mark.mpi(min_size=2)


@settings(phases=[Phase.generate])  # Shrinking would take one rank down a path of its own.
@given(problems(12))
def test_collectives_match_their_definitions_over_mpi(problem):
    check_rank(problem, connect())


def test_an_array_above_the_limit_of_one_message_travels_in_pieces(monkeypatch):
    assert mpi._MESSAGE_BYTES < 2**31
    monkeypatch.setattr(mpi, "_MESSAGE_BYTES", 1001)  # It cuts through elements.
    transport, sent = connect(), np.arange(3000.0).reshape(3, -1)
    after, before = (transport.rank + 1) % transport.size, (transport.rank - 1) % transport.size
    received = np.empty_like(sent)
    transport.exchange({after: [sent + transport.rank]}, {before: [received]}, "test")
    assert max(piece.nbytes for piece in mpi._pieces([sent])) == 1001
    np.testing.assert_array_equal(received, sent + before)


def test_a_programs_own_messages_do_not_mix_with_ours():
    from mpi4py import MPI

    transport, world = connect(), MPI.COMM_WORLD
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    own = world.isend("the program's", after)
    received = np.empty(1, int)
    transport.exchange({after: [np.array([world.rank])]}, {before: [received]}, "test")
    assert (received[0], world.recv(source=before)) == (before, "the program's")
    own.wait()
