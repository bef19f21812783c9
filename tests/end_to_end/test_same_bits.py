import os

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.engine import blocks
from poprep.testing import run_on_ranks
from tests.end_to_end.programs import PROGRAMS, data
from tests.running import assert_same_bits


@pytest.mark.parametrize(("replicas", "ranks"), [(8, 2), (8, 4), (8, 8), (6, 2), (6, 3), (6, 6)])
def test_ranks_and_threads_change_no_bit_and_each_rank_computes_only_its_own(replicas, ranks):
    def on_each_rank():
        blocks._BLOCK_BYTES = 1  # The model is so small that it would otherwise be one block, on one thread.
        runs = []
        for threads in "12":
            os.environ["POPREP_THREADS"] = threads
            runs.append([train(replicas, *data(replicas)) for train in PROGRAMS])
        return runs

    alone = [train(replicas, *data(replicas))[0] for train in PROGRAMS]
    assert not any(np.array_equal(results[1], data(replicas)[0][0]) for results in alone)
    for rank, runs in enumerate(run_on_ranks(on_each_rank, ranks)):
        for run in runs:
            for (results, computed), expected in zip(run, alone, strict=True):
                assert computed == set(range(rank * replicas // ranks, (rank + 1) * replicas // ranks))
                for actual, wanted in zip(results, expected, strict=True):
                    assert_same_bits(actual, wanted)


def test_ranks_that_pass_different_data_are_told_which_tensor_and_what_to_do():
    def messages():
        (weights, x, labels), (own_weights, own_x, _) = data(4), data(4, seed=poprep.rank())
        found = []
        for train in PROGRAMS:
            for arguments in (([own_weights[0], weights[1]], x, labels), (weights, own_x, labels)):
                with pytest.raises(popart.popart_exception, match=r"np\.random\.seed.*torch\.manual_seed") as error:
                    train(4, *arguments)
                found.append(str(error.value))
        return found

    for found in run_on_ranks(messages, 2):
        for message, tensor in zip(found, ["variable 'w0'", "input 'x'"] * 2, strict=True):
            assert tensor in message


def test_a_replica_count_that_the_ranks_do_not_divide_is_refused():
    with pytest.raises(popart.popart_exception, match=r"3 replicas evenly over 2 MPI ranks.*\(1, 3\)"):
        run_on_ranks(lambda: PROGRAMS[0](3, *data(3)), 2)


def test_one_rank_alone_reads_a_variable_that_all_replicas_hold():
    def read_on_last_rank():
        ir = popxl.Ir(replication=4)
        with ir.main_graph:
            stream = popxl.h2d_stream((), popxl.float32)
            x = popxl.ops.host_load(stream)
            reduced, unreduced = popxl.variable(0.0), popxl.variable(0.0)
            reduced += popxl.ops.collectives.replicated_all_reduce(x)
            unreduced += x
        variables = ir.main_graph.variables
        with popxl.Session(ir) as session:
            session.run({stream: np.array([1, 2, 3, 4], np.float32)})
            total = float(session.get_tensor_data(variables[0])) if poprep.rank() == 1 else None
        return total, float(session.get_tensor_data(variables[1]))

    assert run_on_ranks(read_on_last_rank, 2) == [(None, 1), (10, 1)]  # The second is replica 0's on both ranks.
