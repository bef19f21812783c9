from functools import partial

import numpy as np

from ipusim.ops.dynamic import DynamicAdd, DynamicSlice, DynamicUpdate, SequenceSlice, dynamic_zero
from ipusim.ops.gather import REDUCTIONS, Gather, Scatter, ScatterSum
from ipusim.ops.indexing import OneHot, gather_elements, gather_nd, scatter_elements, scatter_nd, scatter_reduce
from ipusim.ops.padding import MODES, pad
from ipusim.ops.ranges import CheckRange
from ipusim.ops.resize import Interpolation, Stretch
from ipusim.ops.shape import tile
from ipusim.ops.slicing import Split
from ipusim.ops.sorting import Bucketize, TopK
from tests.ipusim.ops.harness import Case, In, onnxruntime_op


def indices(shape, low, high):
    return In(shape, low, high, np.int32)


def distinct(shape, length):
    """Indices that never repeat along the last axis: a gradient through an overwritten update is not defined."""
    return In(shape, dtype=np.int32, draw=lambda rng: rng.random((*shape[:-1], length)).argsort()[..., : shape[-1]])


def with_int64(oracle):
    return lambda *xs: oracle(*(x.astype(np.int64) if x.dtype == np.int32 else x for x in xs))


def take_or_zero(x, at):
    return np.array([x[i] if 0 <= i < len(x) else 0 * x[0] for i in at])


def add_at(x, at, updates):
    x = x.copy()
    np.add.at(x, (slice(None), at), updates)
    return x


def window(starts, shape=(5, 3, 4), sizes=(2, 3)):
    return np.ix_((starts[0] + np.arange(sizes[0])) % shape[0], range(shape[1]), (starts[1] + np.arange(sizes[1])) % 4)


def updated(x, starts, update):
    x = x.copy()
    x[window(starts)] = update
    return x


def segments(reduce, empty):
    return lambda data, at: np.array(
        [reduce(data[at == i], 0) if i in at else np.full(3, empty, np.float32) for i in range(6)]
    )


def copied_runs(source, destination, *_):
    return np.concatenate([source[3:5], destination[2:3], source[:1]])


def fixed(*values):
    return In((len(values),), dtype=np.uint32, draw=lambda rng: values)


def resizing(scales, **attributes):
    def resize(x):
        stretches = [Stretch.by_scale(*pair) for pair in zip(x.shape, scales)]
        return Interpolation(whole_lengths=True, **attributes).resize(x, stretches)

    return resize


STARTS = indices((2,), 0, 4)
WIDTHS = [(2, 1), (0, 0), (1, 3)]
SCALES = (1, 1, 2.25, 0.75)
TIED = In((3, 40), draw=lambda rng: rng.integers(0, 9, 120))

CASES = [
    Case(Split(1, (1, 0, 3)), lambda x: np.split(x, [1, 1], 1), [(2, 4)]),
    Case(partial(tile, repeats=(2, 3)), lambda x: np.tile(x, (2, 3)), [(3, 2)], "tile"),
    Case(CheckRange((5,), wraps=True), lambda i: i, [indices((2, 4), -5, 5)]),
    Case(Gather(0), lambda x, i: x[i], [(5, 3), indices((2, 4), 0, 5)], "Gather of an embedding"),
    Case(Gather(1), lambda x, i: x[:, i], [(2, 5, 3), indices((7,), -5, 5)], "Gather from the end"),
    Case(Gather(1), lambda x, i: x[:, i], [(2, 5), indices((), 0, 5)], "Gather of one index"),
    Case(Gather(0), lambda x, i: x[i], [(2, 5), indices((0,), 0, 2)], "Gather of nothing"),
    Case(Gather(0, wraps=False), take_or_zero, [(3, 2), indices((9,), -3, 6)], "Gather out of range"),
    Case(
        Gather(2, batch_dims=1),
        lambda x, i: np.stack([x[0][:, i[0]], x[1][:, i[1]]]),
        [(2, 3, 4, 2), indices((2, 5), 0, 4)],
        "Gather in groups",
    ),
    Case(
        ScatterSum(1, (2, 4, 3)),
        lambda i, u: add_at(np.zeros((2, 4, 3), np.float32), i, u),
        [indices((9,), -4, 4), (2, 9, 3)],
    ),
    Case(Scatter(1, "add"), add_at, [(2, 4, 3), indices((9,), 0, 4), (2, 9, 3)]),
    Case(
        partial(gather_elements, axis=1),
        onnxruntime_op("GatherElements", axis=1),
        [(3, 4, 3), indices((2, 6, 3), -4, 4)],
        "gather_elements",
    ),
    *(
        Case(
            partial(scatter_elements, axis=1, reduction=reduction),
            onnxruntime_op("ScatterElements", opset=18, axis=1, reduction=reduction),
            [(4, 5), distinct((3, 4), 5) if reduction == "none" else indices((3, 4), -5, 5), (3, 4)],
            f"scatter_elements {reduction}",
        )
        for reduction in REDUCTIONS
    ),
    Case(
        partial(gather_nd, batch_dims=1),
        with_int64(onnxruntime_op("GatherND", batch_dims=1)),
        [(2, 3, 4, 2), indices((2, 5, 2), -3, 3)],
        "gather_nd",
    ),
    Case(
        partial(scatter_nd, reduction="add"),
        with_int64(onnxruntime_op("ScatterND", reduction="add")),
        [(3, 4, 2), indices((5, 2), 0, 3), (5, 2)],
        "scatter_nd",
    ),
    *(
        Case(
            partial(scatter_reduce, initial=None, axis=0, size=6, reduction=reduction),
            segments(reduce, reduction == "mul"),
            [(7, 3), indices((7,), 0, 6)],
            f"scatter_reduce {reduction}",
        )
        for reduction, reduce in {"add": np.sum, "mul": np.prod, "max": np.max, "min": np.min}.items()
    ),
    Case(
        OneHot(4, 1),
        lambda i, values: values[np.eye(4, dtype=int)[i]].transpose(0, 2, 1),
        [indices((2, 3), -4, 4), (2,)],
    ),
    Case(DynamicSlice((0, 2), (2, 3)), lambda x, at: x[window(at)], [(5, 3, 4), STARTS]),
    Case(DynamicSlice((0,), (1,)), lambda x, at: x[at][None], [(5, 3), indices((), 0, 5)], "DynamicSlice of an entry"),
    Case(DynamicUpdate((0, 2)), updated, [(5, 3, 4), STARTS, (2, 3, 3)]),
    Case(DynamicAdd((0, 2)), lambda x, at, u: x + updated(0 * x, at, u), [(5, 3, 4), STARTS, (2, 3, 3)]),
    Case(
        partial(dynamic_zero, axes=(0, 2), sizes=(2, 3)),
        partial(updated, update=0),
        [(5, 3, 4), STARTS],
        "dynamic_zero",
    ),
    Case(SequenceSlice(), copied_runs, [(6, 2), (4, 2), fixed(2, 1), fixed(3, 0), fixed(0, 3)], gradient=False),
    *(
        Case(
            TopK(k, axis, largest),
            onnxruntime_op("TopK", [k], outputs=2, axis=axis, largest=largest),
            [spec],
            f"TopK {name} largest={largest}",
            gradient=spec is not TIED,
        )
        for largest in (True, False)
        for name, k, axis, spec in [("of few", 3, 0, (40, 3)), ("of all", 5, 1, (2, 5, 3)), ("with ties", 6, 1, TIED)]
    ),
    *(
        Case(
            Bucketize(right),
            partial(np.digitize, right=not right),
            [In((3, 4), 0, 9, np.uint32), fixed(1, 3, 4, 7)],
            f"Bucketize right={right}",
        )
        for right in (True, False)
    ),
    *(
        Case(
            partial(pad, widths=WIDTHS, mode=mode),
            partial(np.pad, pad_width=WIDTHS, mode=mode),
            [(3, 2, 3)],
            f"pad {mode}",
        )
        for mode in MODES
    ),
    Case(
        lambda x: pad(x, [(-1, 2)], value=0.5),
        lambda x: np.pad(x[1:], (0, 2), constant_values=0.5),
        [(4,)],
        "pad that crops",
    ),
    *(
        Case(
            resizing(SCALES, mode=mode),
            onnxruntime_op("Resize", None, np.float32(SCALES), mode=mode),
            [(1, 2, 3, 7)],
            f"resize {mode}",
        )
        for mode in ("nearest", "linear", "cubic")
    ),
]
