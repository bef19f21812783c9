import pytest

from poprep_collectives import CollectiveError, Grouping, GroupingError, Layout


@pytest.mark.parametrize(
    ("stride", "size", "assignment", "transposed_stride"),
    [(1, 2, "00112233", 2), (2, 2, "01012323", None), (2, 4, "01010101", 1), (1, 8, "00000000", 1)],
)
def test_strided_groupings(stride, size, assignment, transposed_stride):
    grouping = Grouping.strided(8, stride, size)
    assert grouping == Grouping(map(int, assignment))
    assert (grouping.stride, grouping.size, grouping.transpose().stride) == (stride, size, transposed_stride)


def test_split_cuts_each_group_into_runs():
    assert Grouping.strided(8, 2, 4).split(2) == Grouping.strided(8, 2, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grouping.strided(8, 3, 2), "3 x 2 = 6"),
        (lambda: Grouping.strided(8, 0), "positive"),
        (lambda: Grouping([1, 0]), "order of first appearance"),
        (lambda: Grouping([0, 0, 1]), r"sizes are \[2, 1\]"),
    ],
)
def test_bad_groupings_are_refused(make, message):
    with pytest.raises(GroupingError, match=message):
        make()


def test_a_layout_that_does_not_divide_lists_those_that_would():
    with pytest.raises(CollectiveError, match=r"6 replicas evenly over 4 MPI ranks.*\(1, 2, 3, 6\)"):
        Layout(6, 4)
