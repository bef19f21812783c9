"""The same bits on shapes so large that NumPy buffers them, and kernels cut them into pieces or use threads."""

import numpy as np
import pytest

from ipusim.engine import blocks
from ipusim.op import as_tuple, current_emitter
from ipusim.ops.convolution import conv
from ipusim.ops.elementwise import Exp, Pow
from ipusim.ops.gelu import GeluErf
from ipusim.ops.matmul import matmul
from ipusim.ops.normalization import batch_norm, layer_norm
from ipusim.ops.pooling import global_average_pool
from ipusim.ops.reduction import ReduceLogSumExp, ReduceMean
from ipusim.ops.softmax import LogSoftmax, Softmax
from ipusim.ops.windows import Sliding
from poprep.compiler.autodiff import backpropagate
from tests.running import assert_same_bits, run

FUNCTIONS = {
    "a chain in pieces": (lambda a, b: GeluErf()(Exp()(a * b)) / a, (3, 30011), (30011,)),
    "a power with one exponent": (Pow(), (20011,), ()),
    "a sum over separate axes": (ReduceMean((0, 2)), (37, 5, 301)),
    "a sum of one column": (ReduceLogSumExp((0,)), (20011, 1)),
    "a softmax cut only beside others": (Softmax(1), (11, 9001)),
    "a softmax of short lines": (LogSoftmax(1), (9001, 11)),
    "a compiled softmax": (Softmax(1), (301, 1001)),
    "the gradient of a bias": (lambda x, b: x + b, (1001, 301), (301,)),
    "a layer norm": (lambda x, w, b: layer_norm(x, w, b, 1, 1e-5), (3, 9001), (9001,), (9001,)),
    "a batch norm": (lambda x, w, b: batch_norm(x, w, b, 1e-5), (3, 4, 61, 53), (4,), (4,)),
    "a global pool": (global_average_pool, (1, 1, 101, 103)),
    "a dot product": (matmul, (9001,), (9001,)),
    "a thin product": (matmul, (7, 515), (515, 131)),
    "a product for the pool": (matmul, (331, 321), (321, 333)),
    "many small products": (matmul, (5, 7, 61, 33), (7, 33, 67)),
    "Winograd": (lambda x, w: conv(x, w, None, Sliding(pads=[1] * 4)), (2, 33, 19, 17), (35, 33, 3, 3)),
    "a strided convolution": (lambda x, w: conv(x, w, None, Sliding([2, 1])), (3, 3, 67, 61), (9, 3, 5, 5)),
    "a depthwise convolution": (lambda x, w: conv(x, w, None, Sliding(), 6), (2, 6, 71, 67), (6, 1, 3, 3)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bits_depend_on_neither_neighbours_nor_threads(name, monkeypatch):
    function, *shapes = FUNCTIONS[name]

    def with_gradients(*inputs):
        graph, y = current_emitter(), as_tuple(function(*inputs))[0]
        found = backpropagate(graph.schedule(), {y: y}, inputs, graph)
        return y, *(found[x] for x in inputs)

    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1 << 40)  # Otherwise such large replicas would run one by one.
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0.1, 1.5, (3, *shape)).astype(np.float32) for shape in shapes]
    for given in (inputs, [inputs[0], *(x[-1:] for x in inputs[1:])]):
        monkeypatch.setenv("POPREP_THREADS", "1")
        together = run(with_gradients, given)
        monkeypatch.setenv("POPREP_THREADS", "2")
        for alone, beside in zip(run(with_gradients, [x[-1:] for x in given]), together, strict=True):
            assert_same_bits(alone, beside[-1:])
