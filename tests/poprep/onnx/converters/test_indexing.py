"""The converters of shape, slicing, indexing and image ops, each as a model of one node."""

import numpy as np
import onnx
import pytest

import popart
from tests.ipusim.ops.harness import onnxruntime_op
from tests.poprep.onnx.converters.nodes import GRAPHCORE, assert_outputs, floats, ints, node, run_node, values

INT64 = np.iinfo(np.int64)


X, IMAGE = values(2, 3, 4), values(1, 2, 5, 6)
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

STANDARD = [
    node("Constant", None, value_ints=[1, -2]),
    node("Constant", None, value_float=0.5),
    node("ConstantOfShape", None, ints(2, 3)),
    node("ConstantOfShape", None, ints(2), value=onnx.numpy_helper.from_array(ints(7))),
    node("Shape", X, start=-2),
    node("Size", X),
    node("Range", None, np.int64(10), np.int64(3), np.int64(-3)),
    node("Range", None, np.float32(0.5), np.float32(2), np.float32(0.4)),
    node("EyeLike", X[0], k=1),
    node("NonZero", None, ints([0, 2], [3, 4])),
    node("Reshape", X, ints(0, -1)),
    node("Reshape", X[:0], ints(3, 0), allowzero=1),
    node("Flatten", X, axis=-1),
    node("Flatten", X, axis=0),
    node("Squeeze", values(1, 3, 1)),
    node("Squeeze", values(1, 3, 1), ints(-1)),
    node("Squeeze", values(1, 3, 1), axes=[0], opset=11),
    node("Unsqueeze", X, ints(-1, 1)),
    node("Unsqueeze", X, axes=[4, 0], opset=9),
    node("Transpose", X),
    node("Transpose", X, perm=[1, 2, 0]),
    node("Expand", values(3, 1), ints(2, 1, 4)),
    node("Tile", X, ints(2, 1, 3)),
    node("DepthToSpace", values(1, 8, 2, 3), blocksize=2),
    node("DepthToSpace", values(1, 8, 2, 3), blocksize=2, mode="CRD"),
    node("SpaceToDepth", values(1, 2, 4, 6), blocksize=2),
    node("Concat", X, values(2, 3, 1), axis=-1),
    node("Split", X, axis=-1, outputs=2),
    node("Split", X, ints(1, 2), axis=1, outputs=2),
    node("Split", X, split=[3, 1], axis=2, outputs=2, opset=11),
    node("Split", values(7), num_outputs=3, outputs=3, opset=18),
    node("Slice", X, starts=[1, -3], ends=[9, -1], axes=[0, 2], opset=9),
    node("Slice", X, ints(1), ints(INT64.max), ints(-1)),
    node("Slice", X, ints(-1), ints(-INT64.max), ints(1), ints(-1)),
    node("Slice", X, ints(-9, 0), ints(INT64.min, 3), None, ints(-1, 2)),
    node("Pad", X, pads=[0, 1, 2, 1, 0, -1], value=1.5, opset=10),
    node("Pad", X, ints(1, 2), np.float32(3), ints(-1), opset=18),
    *(node("Pad", X, ints(0, 2, 1, 0, 1, 3), mode=mode, opset=19) for mode in ("reflect", "edge", "wrap")),
    node("Trilu", X),
    node("Trilu", X > 0, np.int64(-1), upper=0),
    node("Gather", X, ints([0, -1], [1, 1]), axis=-2),
    node("GatherElements", X[0], ints([2, 0, -1]), axis=0),
    node("GatherND", X, ints([1, 2], [0, -1])),
    node("Scatter", X[0], ints([1, 3]), floats([7, 8]), axis=1, opset=9),
    node("ScatterElements", X[0], ints([1, 1]), floats([7, 8]), axis=-1, reduction="mul"),
    node("ScatterND", X, ints([1, 2], [0, 0]), values(2, 4)),
    node("OneHot", None, ints([0, -1], [5, 2]), np.int64(3), floats(-1, 2), axis=1),
    node("TopK", X, k=2, axis=1, outputs=2, opset=9),
    node("TopK", X, ints(3), largest=0, outputs=2),
    *(node("Upsample", IMAGE, floats(1, 1, 2, 1.5), mode=mode, opset=9) for mode in ("nearest", "linear")),
    node("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    node("Resize", IMAGE, floats(1, 1, 2.5, 2), opset=10),
    *(node("Resize", IMAGE, None, floats(1, 1, 1.7, 0.5), nearest_mode=rounding) for rounding in ROUNDINGS),
    *(
        node("Resize", IMAGE, None, floats(1, 1, 1.7, 0.6), mode=mode, coordinate_transformation_mode=name, opset=19)
        for mode in ("linear", "cubic")
        for name in COORDINATES
    ),
    node("Resize", IMAGE, None, None, ints(1, 2, 9, 4), mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    *(
        node("Resize", IMAGE, None, None, ints(1, 2, 2, 4), mode=mode, antialias=1, exclude_outside=1, opset=18)
        for mode in ("linear", "cubic")
    ),
    node("Resize", IMAGE, None, None, ints(10, 9), axes=[2, 3], keep_aspect_ratio_policy="not_larger", opset=18),
    node(
        "Resize",
        IMAGE,
        floats(0, 0, 0.4, 0.6, 1, 1, 1.2, 1.7),
        None,
        ints(1, 2, 4, 3),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=10.0,
    ),
]

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)
OWN = [
    node("AllReduce", floats(1, 2), floats(4, 8), outputs=2, expected=[floats(5, 10)] * 2),
    *(node(name, X, expected=[X]) for name in ("Nop", "TensorRemap", "Detach")),
    node("Init", None, shape=[2], data_type="FLOAT16", init_type="NoInit", expected=[np.zeros(2, np.float16)]),
    node("ZerosLike", X, expected=[np.zeros_like(X)]),
    node("Reshape", X, shape=[-1, 4], expected=[X.reshape(6, 4)]),
    node("Slice", X, starts=[1], ends=[3], axes=[2], expected=[X[..., 1:3]]),
    node("Subsample", X, strides=[1, 2, 3], expected=[X[:, ::2, ::3]]),
    node("Reverse", X, dimensions=[2, 0], expected=[X[::-1, :, ::-1]]),
    node("DynamicSlice", ROWS, ints(1), axes=[0], sizes=[2], expected=[ROWS[1:]]),
    node("DynamicUpdate", ROWS, ints(1), floats(8, 9), axes=[0], sizes=[1], expected=[floats([0, 1], [8, 9], [4, 5])]),
    node("DynamicAdd", ROWS, ints(2), floats([8, 9]), axes=[0], sizes=[1], expected=[floats([0, 1], [2, 3], [12, 14])]),
    node("DynamicZero", ROWS, ints(1), axes=[1], sizes=[1], expected=[floats([0, 0], [2, 0], [4, 0])]),
    node(
        "SequenceSlice",
        ROWS,
        ROWS + 9,
        ints(1),
        ints(2),
        ints(1),
        zeroUnused=1,
        expected=[floats([0, 0], [4, 5], [0, 0])],
    ),
    node("GroupedGather", ROWS, ints([1], [0], [1]), axis=1, group_size=3, expected=[floats([1], [2], [5])]),
    node(
        "ScatterReduce",
        -ROWS,
        ints(2, 0, 2),
        axis=0,
        axis_size=3,
        reduction="Max",
        expected=[-floats([2, 3], [0, 0], [0, 1])],
    ),
    node(
        "ScatterReduce",
        ROWS,
        ints([0, 0], [0, 1], [1, 1]),
        axis_size=2,
        group_size=3,
        expected=[floats([1, 0], [2, 3], [0, 9])],
    ),
    node("Sort", floats(2, 7, 2, 1), descending=1, outputs=2, expected=[floats(7, 2, 2, 1), ints(1, 0, 2, 3)]),
    node("Bucketize", floats(0, 3, 9), floats(1, 3), right=1, expected=[ints(0, 2, 2)]),
]

REFUSED = [
    node("SpaceToDepth", values(1, 2, 2, 2), blocksize=2, mode="RCD", opset=28, expected="must be DCR or CRD"),
    node("Reshape", X, ints(5, -1), expected=r"No length in place of the -1 in \[5, -1\]"),
    node("Squeeze", X, ints(1), expected="must have length 1"),
    node("Unsqueeze", X, ints(0, -5), expected="more than once"),
    node("Split", X, axis=1, outputs=2, expected="of length 3, into 2 equal parts"),
    node("Slice", X, ints(0), ints(1), ints(0), ints(0), expected="cannot be 0"),
    node("Slice", ints(0).astype(np.int32), ints(0), ints(1, 2), expected="differ in number"),
    node("Pad", X, ints(0, 0, 0, -3, 0, 0), expected="crop more than all of axis 0"),
    node("Gather", X, floats(0), expected="Indices must be integers"),
    node("TopK", X, ints(5), outputs=2, expected="top 5 of the 4 values"),
    node("Resize", IMAGE, None, floats(1, 1, 2, 2), mode="area", expected="Unknown mode 'area'"),
    node("Pad", X.astype(np.uint8), pads=[1] * 6, value=-1.0, opset=10, expected="-1.0 does not fit in uint8"),
    node("DynamicUpdate", X, ints(0), X, axes=[1], sizes=[2], domain=GRAPHCORE, expected=r"shape \[2, 2, 4\]"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "_"), STANDARD)
def test_standard_ops_match_onnxruntime(op_type, inputs, attributes, _):
    expected = onnxruntime_op(op_type, *inputs[inputs[0] is None :], **attributes)()
    assert_outputs(run_node(op_type, *inputs, **attributes), expected)


def test_a_newer_attribute_may_have_its_default_value():
    x = values(1, 2, 2, 2)
    assert_outputs(
        run_node("SpaceToDepth", x, blocksize=2, mode="DCR", opset=28), onnxruntime_op("SpaceToDepth", blocksize=2)(x)
    )


@pytest.mark.parametrize("widths", [(-4, 3), (3, -4), (-3, 2)])
def test_a_crop_past_the_whole_axis_leaves_the_rest_of_the_padding(widths):
    assert_outputs(run_node("Pad", floats(1, 2, 3), ints(*widths), np.float32(7)), [floats(7, 7)])


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "expected"), OWN)
def test_graphcore_ops(op_type, inputs, attributes, expected):
    assert_outputs(run_node(op_type, *inputs, domain=GRAPHCORE, **attributes), expected)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "message"), REFUSED)
def test_bad_operands_are_refused_with_their_cause(op_type, inputs, attributes, message):
    with pytest.raises(popart.popart_exception, match=message):
        run_node(op_type, *inputs, **attributes)


def test_scatter_leaves_out_updates_beyond_its_indices():
    (y,) = run_node("Scatter", floats(0, 0, 0), ints(2, 0), floats(7, 8, 9), opset=9)
    assert y.tolist() == [8, 0, 7]
    with pytest.raises(popart.popart_exception, match="must be as long on every axis as the indices"):
        run_node("Scatter", floats(0, 0, 0), ints(2, 0), floats(7), opset=9)
