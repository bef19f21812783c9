import numpy as np

from ipusim.ops.pooling import AveragePoolGrad, average_pool, global_average_pool, max_pool, max_pool_indices, sum_pool
from ipusim.ops.roi_align import RoiAlign, RoiAlignMax
from ipusim.ops.windows import Sliding
from tests.ipusim.ops.harness import Case, In, onnxruntime_op


def maximum(name, shape, kernel, ceil_mode=0, storage_order=0, **sliding):
    def function(x):
        y = max_pool(x, kernel, Sliding(**sliding), ceil_mode)
        return y, max_pool_indices(x, y, kernel, Sliding(**sliding), ceil_mode, storage_order)

    attributes = {"kernel_shape": kernel, "ceil_mode": ceil_mode, "storage_order": storage_order, **sliding}
    return Case(function, onnxruntime_op("MaxPool", outputs=2, **attributes), [shape], f"max_pool, {name}")


def average(name, shape, kernel, ceil_mode=0, count_include_pad=0, **sliding):
    def function(x):
        return average_pool(x, kernel, Sliding(**sliding), ceil_mode, count_include_pad)

    attributes = {"kernel_shape": kernel, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad, **sliding}
    return Case(function, onnxruntime_op("AveragePool", opset=19, **attributes), [shape], f"average_pool, {name}")


def regions(kind, half_pixel, samples):
    def corners(rng):
        first = rng.uniform(-3, 12, (5, 2))
        return np.hstack([first, first + rng.uniform(0.5, 12, (5, 2))])

    oracle = onnxruntime_op(
        "RoiAlign",
        mode="max" if kind is RoiAlignMax else "avg",
        output_height=2,
        output_width=3,
        spatial_scale=0.5,
        sampling_ratio=samples,
        coordinate_transformation_mode="half_pixel" if half_pixel else "output_half_pixel",
    )
    inputs = [(2, 3, 7, 8), In((5, 4), draw=corners, differentiable=False), In((5,), 0, 2, np.int32)]
    op = kind((2, 3), 0.5, samples, half_pixel)
    return Case(op, lambda x, rois, images: oracle(x, rois, images.astype(np.int64)), inputs, f"{op.name} {samples}")


CASES = [
    maximum("tiled with a remainder", (2, 3, 5, 6), [2, 2], strides=[2, 2]),
    maximum("ceil", (2, 3, 6, 7), [3, 2], 1, 1, strides=[2, 3], pads=[1, 0, 1, 1]),
    maximum("1D dilated", (2, 3, 9), [3], dilations=[2], pads=[1, 1]),
    maximum("3D same", (1, 2, 3, 4, 5), [2, 1, 3], auto_pad="SAME_LOWER"),
    average("padded", (2, 3, 6, 5), [3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
    average("counting the padding", (2, 3, 6, 5), [3, 3], 1, 1, strides=[2, 2], pads=[1] * 4),
    average("1D dilated", (2, 3, 9), [3], 1, dilations=[2], strides=[3]),
    average("one tap", (2, 3, 4), [1]),
    Case(
        AveragePoolGrad(Sliding([2]).over((6,), (2,))[0]),
        lambda dy: dy.repeat(2, axis=1) / 2,
        [(2, 3, 4)],
    ),
    Case(lambda x: sum_pool(x, [2], Sliding(pads=[1, 0])), lambda x: x + x @ np.eye(4, k=1), [(2, 3, 4)], "sum_pool"),
    Case(global_average_pool, onnxruntime_op("GlobalAveragePool"), [(2, 3, 4, 5)]),
    *(regions(kind, half_pixel=False, samples=2) for kind in (RoiAlign, RoiAlignMax)),
    *(regions(kind, half_pixel=True, samples=0) for kind in (RoiAlign, RoiAlignMax)),
]
