"""Random collective problems, and one rank's way of solving them."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from poprep_collectives import Grouping, Layout, Operator, distributed, reference
from poprep_collectives.layout import divisors
from poprep_collectives.reduction import Reduction
from tests.running import assert_same_bits


@dataclass
class Problem:
    grouping: Grouping
    operator: Operator
    dtype: type
    elements: int
    block: int
    seed: int

    def data(self):
        """Different on every replica, and of mixed magnitudes, so that the order of a sum shows."""
        rng, shape = np.random.default_rng(self.seed), (self.grouping.replicas, self.elements)
        if "float" in np.dtype(self.dtype).name:
            return (rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 2, shape)).astype(self.dtype)
        return rng.integers(0, 2 if self.dtype is bool else 5, shape).astype(self.dtype)


@st.composite
def groupings(draw, replicas):
    size = draw(st.sampled_from(divisors(replicas)))
    if draw(st.booleans()):
        return Grouping.strided(replicas, draw(st.sampled_from(divisors(replicas // size))), size)
    numbers = {}
    return Grouping(numbers.setdefault(r // size, len(numbers)) for r in draw(st.permutations(range(replicas))))


def problems(replicas):
    return st.builds(
        Problem,
        groupings(replicas),
        st.sampled_from([operator for operator in Operator if operator is not Operator.LOCAL]),
        st.sampled_from([np.float32, np.float16, bfloat16, np.int32, np.uint32, bool]),
        st.sampled_from([0, 1, 7, 12, 33_001]),  # The last is large enough to be scattered and gathered.
        st.integers(1, 5),
        st.integers(0, 1000),
    )


def check_rank(problem, transport):
    """Run all three collectives as one rank, and compare its replicas' results with the definitions."""
    grouping, operator, x = problem.grouping, problem.operator, problem.data()
    layout = Layout(grouping.replicas, transport.size, transport.rank)
    own = np.array(layout.owned)

    def folded():  # Two threads' worth of blocks, which arrive out of order.
        halves = [Reduction(grouping, operator, x.dtype) for _ in range(2)]
        for number, start in enumerate(reversed(range(0, len(own), problem.block))):
            block = own[start : start + problem.block]
            halves[number % 2].add(block, x[block], np.arange(len(block)), scratch=True)
        halves[0].merge(halves[1])
        return halves[0]

    with np.errstate(all="ignore"):
        exchanges = [
            distributed.all_reduce(folded(), own, problem.elements, layout),
            distributed.reduce_scatter(folded(), own, problem.elements, layout),
            distributed.all_gather(x[own], np.arange(len(own)), grouping, own, layout),
        ]
        reduced, shards, gathered = distributed.run_together(exchanges, transport, "test")
        rows = [distributed.groups_of(grouping, own).index(group) for group in grouping.group_of[own]]
        assert_same_bits(reduced[rows], reference.all_reduce(x, grouping, operator)[own])
        assert_same_bits(shards, reference.reduce_scatter(x, grouping, operator)[own])
        assert_same_bits(gathered[rows], reference.all_gather(x, grouping)[own])
