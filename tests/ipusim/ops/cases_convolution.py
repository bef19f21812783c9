import numpy as np

from ipusim.ops.convolution import ConvFilterGrad, conv, conv_transpose
from ipusim.ops.windows import Sliding, spread_out
from tests.ipusim.ops.harness import Case, onnxruntime_op


def convolution(name, shapes, group=1, **sliding):
    def function(x, w, bias=None):
        return conv(x, w, bias, Sliding(**sliding), group)

    return Case(function, onnxruntime_op("Conv", group=group, **sliding), shapes, f"conv, {name}", tolerance=2e-4)


def transposed(name, shapes, group=1, output=None, **sliding):
    def function(x, w, bias=None):
        return conv_transpose(x, w, bias, Sliding(**sliding), group, **output or {})

    oracle = onnxruntime_op("ConvTranspose", group=group, **sliding, **output or {})
    return Case(function, oracle, shapes, f"conv_transpose, {name}", tolerance=2e-4)


def filter_gradient(x, dy):
    return np.stack([np.einsum("npc,npo->co", x[:, tap : tap + 3], dy) for tap in range(3)])


CASES = [
    convolution("1D with bias", [(2, 3, 7), (5, 3, 3), (5,)]),
    convolution("uneven", [(2, 3, 8, 9), (4, 3, 3, 2)], strides=[2, 3], dilations=[2, 2], pads=[1, 0, 2, 3]),
    convolution("stride beyond the kernel", [(1, 2, 7, 8), (3, 2, 1, 2)], strides=[3, 4], dilations=[1, 2]),
    convolution("padding beyond the kernel", [(1, 2, 3, 3), (3, 2, 2, 2)], pads=[4, 3, 3, 4]),
    convolution("3D groups", [(2, 4, 4, 3, 5), (6, 2, 2, 3, 2)], 2, strides=[1, 1, 2], pads=[1] * 6),
    convolution("depthwise", [(2, 3, 6, 5), (3, 1, 3, 3)], 3, strides=[2, 1], auto_pad="SAME_UPPER"),
    convolution("same lower", [(1, 2, 6, 5), (4, 1, 2, 4)], 2, auto_pad="SAME_LOWER"),
    convolution("pieces of whole images", [(11, 32, 15, 15), (5, 32, 3, 3)], pads=[1] * 4),
    convolution("pieces of bands", [(2, 29, 41, 37), (7, 29, 3, 3)], pads=[1] * 4),
    convolution("Winograd", [(3, 33, 13, 17), (35, 33, 3, 3)], pads=[1] * 4),
    convolution("Winograd, strided across", [(3, 32, 18, 23), (32, 32, 3, 2)], strides=[1, 2], pads=[0, 1, 0, 0]),
    convolution("Winograd in 1D", [(5, 32, 103), (32, 32, 3)], pads=[2, 0]),
    transposed("Winograd in each phase", [(4, 32, 12, 12), (32, 32, 6, 2)], strides=[2, 2]),
    transposed("1D with bias", [(2, 3, 4), (3, 2, 3), (2,)], strides=[4]),
    transposed(
        "uneven groups",
        [(2, 4, 3, 4), (4, 3, 3, 2)],
        2,
        {"output_padding": [1, 2]},
        strides=[2, 3],
        dilations=[2, 1],
        pads=[1, 0, 2, 1],
    ),
    transposed("3D depthwise", [(1, 2, 2, 3, 2), (2, 1, 2, 2, 3)], 2),
    transposed("same upper", [(1, 2, 3, 3), (2, 2, 3, 3)], strides=[2, 2], auto_pad="SAME_UPPER"),
    transposed("output shape", [(1, 1, 3, 3), (1, 2, 3, 3)], 1, {"output_shape": [10, 6]}, strides=[3, 2]),
    Case(ConvFilterGrad(Sliding().over((5,), (3,))[0]), filter_gradient, [(2, 5, 3), (2, 3, 4)]),
    Case(
        lambda x: spread_out(x, [2], [1, 0]),
        lambda x: np.insert(x, [0, 1, 2], 0, axis=2),
        [(2, 2, 3)],
        "spread_out",
    ),
]
