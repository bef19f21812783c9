"""What the rows of `cases_indexing.py` cannot show: ties, zeros, order and faults."""

import numpy as np
import pytest

from ipusim.errors import poplar_application_runtime_error
from ipusim.op import current_emitter
from ipusim.ops.dynamic import DynamicUpdate, SequenceSlice
from ipusim.ops.gather import Gather, Scatter
from ipusim.ops.indexing import gather_nd
from ipusim.ops.padding import pad
from ipusim.ops.ranges import in_range
from ipusim.ops.sorting import Bucketize, TopK
from ipusim.value import full
from poprep.compiler.autodiff import backpropagate
from tests.running import run, run_on_layout


def row(values, dtype=np.float32):
    return np.array([values], dtype)


def gradients(op, *inputs):
    """The gradients of the sum of the result, for each float input."""

    def function(*xs):
        graph, y = current_emitter(), op(*xs)
        wanted = [x for x in xs if x.dtype.kind == "f"]
        return list(backpropagate(graph.schedule(), {y: full(y.shape, y.dtype, 1)}, wanted, graph).values())

    return [gradient[0].tolist() for gradient in run(function, inputs)]


def test_a_product_has_gradients_at_zeros():
    inputs = row([2, 2, 0]), row([0, 0, 1, 1, 2], np.int32), row([0, 3, 0, 0, 5])
    assert gradients(Scatter(0, "mul"), *inputs) == [[0, 0, 5], [6, 0, 0, 0, 0]]


def test_equal_maxima_share_the_gradient():
    inputs = row([1, 4]), row([0, 0, 1], np.int32), row([3, 3, 4])
    assert gradients(Scatter(0, "max"), *inputs) == [[0, 0.5], [0.5, 0.5, 0.5]]


def test_the_last_of_several_updates_stays_and_those_out_of_range_are_dropped():
    (y,) = run(Scatter(0), [row([1, 2]), row([1, 1, 2, -3], np.int32), row([5, 6, 7, 8])])
    assert y.tolist() == [[1, 6]]


def test_an_embedding_gradient_is_summed_in_the_order_of_the_indices():
    def op(table, indices, weights):
        return Gather(0)(table, indices) * weights

    inputs = row([[1, 1], [1, 1]]), row([1, 1, 1], np.uint32), row([[1e8, 1], [-1e8, 1e8], [1, -1e8]])
    assert gradients(op, *inputs)[0] == [[0, 0], [1, 0]]


def test_a_coordinate_out_of_range_does_not_reach_the_next_line():
    with pytest.raises(poplar_application_runtime_error, match="index 2 is out of range: it must be from -2 to 1"):
        run(gather_nd, [row([[1, 2], [3, 4], [5, 6]]), row([[2, -1], [0, 2]], np.int32)])


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_an_index_out_of_range_names_its_replica(block_bytes):
    indices = np.int32([[0, 1]] * 5 + [[1, 3]] + [[2, 2]] * 2)
    with pytest.raises(poplar_application_runtime_error, match=r"index 3 .* on replica 5\]"):
        run_on_layout(lambda x, at: Gather(0)(x, in_range(at, 3)), [row([1, 2, 3]), indices], block_bytes=block_bytes)


@pytest.mark.parametrize(("no_overlap", "expected"), [(False, [1, 0, 1]), (True, [1, 1, 1])])
def test_an_update_without_overlap_passes_the_whole_gradient_on(no_overlap, expected):
    inputs = row([1, 2, 3]), row(1, np.uint32), row([9])
    assert gradients(DynamicUpdate((0,), no_overlap), *inputs) == [expected, [1]]


@pytest.mark.parametrize("length", [4, 40])
@pytest.mark.parametrize(("largest", "expected"), [(True, [1, 2]), (False, [3, 0])])
def test_nan_sorts_as_the_largest_value(length, largest, expected):
    x = row([-1, np.nan, np.inf, -2, *range(length - 4)])
    assert run(TopK(2, 0, largest).apply, [x])[1].tolist() == [expected]


def test_a_bucket_does_not_depend_on_neighbouring_values():
    (y,) = run(Bucketize(), [row([5, 4, 5, np.nan, 0]), row([1, 2, 3, 6, 4, 5])])
    assert y.tolist() == [[3, 3, 3, 6, 0]]


def test_float16_padding_holds_a_float16_value():
    (y,) = run(lambda x: pad(x, [(1, 0)], value=0.3).astype(np.float32), [row([1], np.float16)])
    assert y.tolist() == [[0.300048828125, 1]]


def test_a_sequence_that_overruns_its_source_is_a_fault():
    runs = [row([n], np.uint32) for n in (2, 2, 0)]
    with pytest.raises(poplar_application_runtime_error, match="2 entries from offset 2 of 3"):
        run(SequenceSlice(), [row([1, 2, 3]), row([0, 0]), *runs])
