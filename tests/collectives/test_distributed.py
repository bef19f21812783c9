import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from poprep_collectives import Grouping, Layout, Operator, distributed, reference, rounds
from poprep_collectives.layout import divisors
from poprep_collectives.reduction import Reduction
from poprep_collectives.transport import share
from tests.collectives.problems import check_rank, problems
from tests.threaded_ranks import on_threaded_ranks


@settings(max_examples=200)
@given(st.data(), st.sampled_from([1, 2, 5, 6, 8, 12, 14]), st.sampled_from([rounds.ROUND_BYTES, 100_000]))
def test_collectives_match_their_definitions_on_any_rank_count(data, replicas, round_bytes):
    problem, ranks = data.draw(problems(replicas)), data.draw(st.sampled_from(divisors(replicas)))
    with patch.object(rounds, "ROUND_BYTES", round_bytes):
        on_threaded_ranks(lambda transport: check_rank(problem, transport), ranks)


@pytest.mark.parametrize(("dtype", "big"), [(np.float16, 2048), (bfloat16, 256)])
def test_narrow_floats_are_rounded_once(dtype, big):
    x = np.array([[big], [1], [1], [0]], dtype)  # `big + 1` alone rounds to `big`.
    total = reference.all_reduce(x, Grouping.strided(4), Operator.ADD)
    assert (total.dtype, total[0, 0]) == (dtype, big + 2)


class ZeroPeers:
    """Rank 0 of 4, whose peers send zeros."""

    def exchange(self, sends, receives, label):
        for arrays in receives.values():
            for array in arrays:
                array[...] = 0


@pytest.mark.parametrize("collective", [distributed.all_reduce, distributed.reduce_scatter])
@pytest.mark.parametrize(("tensors", "groups"), [(1, 1), (128, 1), (1, 4)])
def test_reductions_take_little_memory_beyond_their_results(collective, tensors, groups):
    layout, grouping = Layout(4 * groups, 4), Grouping.strided(4 * groups, stride=groups)
    own, data = np.arange(groups), np.ones((tensors, groups, (16 << 20) // tensors // groups), np.float32)
    exchanges = []
    for rows in data:
        reduction = Reduction(grouping, Operator.ADD, data.dtype)
        reduction.add(own, rows, own, scratch=True)
        exchanges.append(collective(reduction, own, rows.shape[1], layout))
    tracemalloc.start()
    try:
        results = distributed.run_together(exchanges, ZeroPeers(), "test")
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < 3 * rounds.ROUND_BYTES < data.nbytes / 5
    assert all(result[0, 0] == 1 for result in results)
    if (collective, groups) == (distributed.all_reduce, 1):
        assert kept < 1 << 20, "The totals should have replaced the partial sums."


def test_a_ranks_own_members_are_summed_in_pieces(rng):
    x, replicas = rng.standard_normal((8, 1 << 19), np.float32), np.arange(8)
    reduction, order = Reduction(Grouping.strided(8), Operator.ADD, x.dtype), rng.permutation(8)
    tracemalloc.start()
    try:
        reduction.add(replicas, x, order)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3
    expected = reference.all_reduce(x[order], reduction.grouping, Operator.ADD)[0]
    assert reduction.tree(0).root().tobytes() == expected.tobytes()


def test_share_carries_short_and_long_values():
    values = {0: "short", 1: ["é" * 2000], 2: None}
    assert on_threaded_ranks(lambda t: share(t, values[t.rank], range(3), "test"), 3) == [values] * 3
