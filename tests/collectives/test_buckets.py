from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from poprep_collectives import Grouping, Layout, Operator, distributed, reference
from poprep_collectives.buckets import Part, bucketed
from poprep_collectives.layout import divisors
from poprep_collectives.reduction import Reduction
from tests.collectives.problems import Problem, problems
from tests.running import assert_same_bits
from tests.threaded_ranks import on_threaded_ranks

SUM = Problem(Grouping.strided(4), Operator.ADD, np.float32, elements=10, block=1, seed=0)


def buckets_of(problems, layout):
    own, parts = np.array(layout.owned), {}
    for number, problem in enumerate(problems):
        reduction = Reduction(problem.grouping, problem.operator, np.dtype(problem.dtype))
        reduction.add(own, problem.data()[own], np.arange(len(own)))
        parts[number] = Part(reduction, problem.elements)
    return bucketed(parts, layout)


def members(problems, ranks=2):
    buckets = buckets_of(problems, Layout(4, ranks, 0))
    return [list(bucket.split(np.empty((1, bucket.elements)))) for bucket in buckets]


@settings(max_examples=100)
@given(st.data(), st.sampled_from([2, 6, 8, 12]))
def test_bucketed_all_reduces_match_their_definitions(data, replicas):
    kinds = data.draw(st.lists(problems(replicas), min_size=1, max_size=3))
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 7, 9_000, 70_000]), min_size=2, max_size=4))
    cases = [replace(kind, elements=size, seed=seed) for seed, size in enumerate(sizes) for kind in kinds]

    def check(transport):
        layout = Layout(replicas, transport.size, transport.rank)
        own, results = np.array(layout.owned), {}
        with np.errstate(all="ignore"):
            buckets = buckets_of(cases, layout)
            exchanges = [distributed.all_reduce(b.reduction, own, b.elements, layout) for b in buckets]
            for bucket, rows in zip(buckets, distributed.run_together(exchanges, transport, "test")):
                results |= bucket.split(rows)
            for number, case in enumerate(cases):
                rows = [distributed.groups_of(case.grouping, own).index(group) for group in case.grouping.group_of[own]]
                expected = reference.all_reduce(case.data(), case.grouping, case.operator)
                assert_same_bits(results[number][rows], expected[own])

    on_threaded_ranks(check, data.draw(st.sampled_from(divisors(replicas))))


def test_only_reductions_of_one_kind_share_a_bucket():
    others = [
        replace(SUM, operator=Operator.MEAN),
        replace(SUM, dtype=np.float16),
        replace(SUM, grouping=Grouping.strided(4, 2, 2)),
    ]
    assert members([SUM, *others, SUM]) == [[0, 4], [1], [2], [3]]


def test_a_large_reduction_goes_alone():
    assert members([SUM, replace(SUM, elements=65_537), SUM]) == [[0, 2], [1]]


def test_a_full_bucket_is_closed():
    assert members([replace(SUM, elements=65_536)] * 18) == [list(range(16)), [16, 17]]


def test_reductions_that_send_nothing_are_not_joined():
    assert members([SUM, SUM], ranks=1) == [[0], [1]]
