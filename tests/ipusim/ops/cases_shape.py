import numpy as np

from ipusim.ops.shape import BroadcastTo, ReduceSum, Reshape, Transpose
from ipusim.ops.slicing import Concat, Slice, UpdateSlice
from tests.ipusim.ops.harness import Case

CASES = [
    Case(Reshape((6, 2)), lambda x: x.reshape(6, 2), [(3, 4)]),
    Case(Transpose((2, 0, 1)), lambda x: x.transpose(2, 0, 1), [(2, 3, 4)]),
    Case(BroadcastTo((2, 3, 4)), lambda x: np.broadcast_to(x, (2, 3, 4)), [(3, 1)]),
    Case(ReduceSum((0, 2)), lambda x: x.sum((0, 2)), [(2, 3, 4)]),
    Case(ReduceSum((0,)), np.sum, [(20_000,)], "ReduceSum of a long row", tolerance=1e-3),
    Case(Slice(((1, 3, 1), (4, -1, -2))), lambda x: x[1:3, ::-2], [(4, 5)]),
    Case(UpdateSlice(((1, 3, 1),)), lambda x, u: np.concatenate([x[:1], u, x[3:]]), [(5,), (2,)]),
    Case(Concat(1), lambda *xs: np.concatenate(xs, 1), [(2, 3), (2, 1)]),
]
