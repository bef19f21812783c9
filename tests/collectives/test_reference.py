import numpy as np
import pytest

from poprep_collectives import Grouping, Operator, reference
from poprep_collectives.reduction import Reduction
from poprep_collectives.shards import to_shards
from poprep_collectives.tree import tree_reduce
from tests.running import assert_same_bits


@pytest.mark.parametrize(
    ("members", "expected"),
    [("abc", "((ab)c)"), ("abcde", "(((ab)(cd))e)"), ("abcdefg", "(((ab)(cd))((ef)g))")],
)
def test_the_tree_splits_at_the_largest_power_of_two(members, expected):
    bracket = np.frompyfunc(lambda left, right: f"({left}{right})", 2, 1)
    assert tree_reduce(np.array(list(members), object), bracket) == expected


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (Operator.ADD, [3, 6]),
        (Operator.MEAN, [1.5, 3]),
        (Operator.MUL, [0, 8]),
        (Operator.MIN, [0, 2]),
        (Operator.MAX, [3, 4]),
        (Operator.AND, [0, 1]),
        (Operator.OR, [1, 1]),
        (Operator.SQUARE_ADD, [9, 20]),
    ],
)
def test_operators(operator, expected):
    x = np.array([0, 2, 3, 4], np.float32)
    assert reference.all_reduce(x, Grouping.strided(4, 2), operator).tolist() == expected * 2


def test_float16_sums_in_float32_and_rounds_once():
    x = np.array([2048, 1, 0, 1], np.float16)
    assert reference.all_reduce(x, Grouping.strided(4), Operator.ADD)[0] == 2050


def test_scatter_pads_at_the_end_and_gather_orders_by_position():
    x, grouping = np.arange(12).reshape(4, 3), Grouping.strided(4, 2)
    assert reference.reduce_scatter(x, grouping, Operator.ADD).tolist() == [[6, 8], [12, 14], [10, 0], [16, 0]]
    assert reference.reduce_scatter(x, grouping, Operator.LOCAL).tolist() == [[0, 1], [3, 4], [8, 0], [11, 0]]
    assert reference.all_gather(x[:, 0], grouping).tolist() == [[0, 6], [3, 9], [0, 6], [3, 9]]


def test_shards_hold_each_row_in_order_and_then_zeros():
    assert to_shards(np.arange(1, 7).reshape(2, 1, 3), 2).tolist() == [[[1, 2], [3, 0]], [[4, 5], [6, 0]]]


@pytest.mark.parametrize("replicas", [1, 3, 7, 12])
def test_equal_members_fold_to_the_same_bits_as_separate_ones(replicas, rng):
    row, grouping = rng.random((1, 50), np.float32), Grouping.strided(replicas)
    reduction = Reduction(grouping, Operator.ADD, row.dtype)
    reduction.add(np.arange(replicas), row, np.zeros(replicas, int))
    assert_same_bits(reduction.trees[0].root(), tree_reduce(row.repeat(replicas, 0), np.add))
