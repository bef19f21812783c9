import numpy as np

from ipusim.ops.masked_softmax import MaskedSoftmax
from ipusim.ops.running_product import CumProd, cumulative_product
from ipusim.ops.sampling import MODES, PADDINGS, deformable_conv, fold_patches, grid_sample
from ipusim.ops.windows import Sliding
from tests.ipusim.ops.harness import Case, In, onnxruntime_op

WITH_ZEROS = In((2, 4), draw=lambda rng: rng.uniform(1, 2, (2, 4)) * [[1, 0, 1, 1], [0, 1, 0, 1]])
DEFORMED = onnxruntime_op(
    "DeformConv", opset=19, strides=(2, 1), dilations=(1, 2), pads=(1, 0, 1, 1), group=2, offset_group=2
)


def sampled(mode, padding, corners, image=(2, 2, 3, 4), grid=(2, 3, 2, 2), reach=2.5):
    oracle = onnxruntime_op("GridSample", opset=20, mode=mode, padding_mode=padding, align_corners=corners)
    inputs = [image, In(grid, -reach, reach)]
    name = f"grid_sample, {mode}, {padding}, {len(image) - 2} axes"
    return Case(lambda x, at: grid_sample(x, at, mode, padding, bool(corners)), oracle, inputs, name)


CASES = [
    *(
        # Beyond the image, onnxruntime moves a cubic's centre inside, where ONNX and PyTorch move each tap.
        sampled(mode, padding, (i + j) % 2, reach=1 if mode == "cubic" and padding == "border" else 2.5)
        for i, mode in enumerate(MODES)
        for j, padding in enumerate(PADDINGS)
    ),
    sampled("linear", "zeros", 1, (1, 2, 2, 3, 4), (1, 2, 2, 2, 3), reach=1.2),
    Case(
        lambda x: fold_patches(x, (4, 5), (2, 3), Sliding((2, 1), (1, 2), (1, 0, 0, 1))),
        onnxruntime_op("Col2Im", [4, 5], [2, 3], opset=18, strides=(2, 1), dilations=(1, 2), pads=(1, 0, 0, 1)),
        [(2, 12, 4)],
        "fold_patches",
    ),
    Case(
        lambda x, w, offsets, mask: deformable_conv(x, w, offsets, mask, Sliding((2, 1), (1, 2), (1, 0, 1, 1)), 2, 2),
        lambda x, w, offsets, mask: DEFORMED(x, w, offsets, np.zeros(6, np.float32), mask),
        [(2, 4, 4, 4), (6, 2, 3, 2), (2, 24, 2, 3), (2, 12, 2, 3)],
        "deformable_conv",
    ),
    Case(CumProd(1), lambda x: x.cumprod(1), [WITH_ZEROS]),
    Case(
        lambda x: cumulative_product(x, 0, exclusive=True, reverse=True),
        lambda x: np.stack([x[1] * x[2], x[2], np.ones(2)]),
        [(3, 2)],
        "cumulative_product",
    ),
    Case(MaskedSoftmax(1), onnxruntime_op("Softmax", axis=1), [(3, 4)]),
]
