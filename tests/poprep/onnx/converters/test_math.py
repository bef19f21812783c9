"""The converters of elementwise ops, activations, reductions and losses, each as a model of one node."""

import numpy as np
import onnx
import pytest

import popart
from tests.ipusim.ops.harness import onnxruntime_op
from tests.poprep.onnx.converters.nodes import GRAPHCORE, floats, ints, node, run_node, values

X, Y, COLUMN = values(2, 3, 4), values(3, 4), values(3)
POSITIVE, UNIT = np.abs(X) + 1.5, np.tanh(X) * 0.9
WHOLE = (X * 9).astype(np.int32)
DIVISORS = np.array([3, -4, 5, -2], np.int32)
SPECIAL = floats(0, np.nan, np.inf, -np.inf)
LABELS = ints([0, 2, 1, 1], [2, 2, 0, 1])
HALF = X.astype(np.float16)
ANY_NUMBER = """Abs Neg Sign Reciprocal Exp Erf Ceil Floor Round Sin Cos Atan Sinh Cosh Asinh Relu Sigmoid Tanh Softplus
    Softsign Gelu LeakyRelu Elu Selu Celu ThresholdedRelu Shrink HardSigmoid HardSwish Mish Softmax LogSoftmax Hardmax
    Clip ArgMax ArgMin"""
REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"]
REDUCTIONS += ["ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"]

STANDARD = [
    *(node(name, X) for name in ANY_NUMBER.split()),
    *(node(name, POSITIVE) for name in ("Sqrt", "Log", "Acosh")),
    *(node(name, UNIT) for name in ("Tan", "Asin", "Acos", "Atanh")),
    *(node(name, X, Y) for name in ("Add", "Sub", "Mul", "Div", "PRelu")),
    *(node(name, WHOLE, DIVISORS) for name in ("Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Mod")),
    *(node(name, WHOLE, DIVISORS) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(node(name, X > 0, Y > 0) for name in ("And", "Or", "Xor")),
    *(node(name, X, Y, Y[0]) for name in ("Max", "Min", "Sum", "Mean")),
    *(node(name, POSITIVE, axes=[-1, 0], opset=11) for name in REDUCTIONS),
    *(node(name, POSITIVE, ints(1), keepdims=0) for name in REDUCTIONS),
    *(node(name, X, axis=1, opset=opset) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)),
    *(node("IsInf", SPECIAL, detect_negative=a, detect_positive=b) for a in (0, 1) for b in (0, 1)),
    *(node("BitShift", ints(9, 70).astype(np.uint32), np.uint32(2), direction=way) for way in ("LEFT", "RIGHT")),
    node("IsNaN", SPECIAL),
    node("Not", X > 0),
    node("BitwiseNot", WHOLE),
    node("Where", X > 0, Y, Y[0]),
    node("Mod", WHOLE, DIVISORS, fmod=1),
    node("Pow", POSITIVE, Y),
    node("Pow", X, np.float32(2)),
    node("Pow", X, ints(3)),
    node("Pow", np.abs(WHOLE), np.float32(0.6)),
    node("Sum", X),
    node("Clip", X, min=-0.5, max=0.25, opset=10),
    node("Clip", X, None, np.float32(0.25), opset=11),
    node("Clip", X, np.float32(1), np.float32(-1)),
    node("Clip", WHOLE, np.int32(-2)),
    node("Cast", X * 9, to=onnx.TensorProto.INT64),
    node("Cast", WHOLE, to=onnx.TensorProto.BOOL),
    node("Cast", X, to=onnx.TensorProto.FLOAT16),
    node("CastLike", WHOLE, Y),
    node("Gelu", X, approximate="tanh"),
    node("Celu", X, alpha=0.5),
    node("Selu", X, alpha=0.5, gamma=3.0),
    node("Shrink", X, lambd=1.0, bias=0.5),
    node("HardSigmoid", X, alpha=0.7, beta=0.1),
    node("ReduceSum", X),
    node("ReduceSum", X, ints()),
    node("ReduceSum", X, ints(), noop_with_empty_axes=1),
    node("ReduceMax", X[:0], ints(0)),
    node("ArgMax", WHOLE // 9, axis=-1, keepdims=0, select_last_index=1),
    node("CumSum", X, np.int32(-2), exclusive=1, reverse=1),
    node("NegativeLogLikelihoodLoss", X, LABELS, reduction="none", ignore_index=2),
    node("SoftmaxCrossEntropyLoss", X, LABELS, np.abs(COLUMN), ignore_index=0, outputs=2),
    node("SoftmaxCrossEntropyLoss", Y, ints(3, -100, 0), ignore_index=-100),
]

PARTICULAR = [
    node(
        "Nll",
        floats([-1], [-3]),
        np.uint32([0, 2**32 - 1]),
        ignoreIndex=2**32 - 1,
        inputIsLogProbability=1,
        expected=np.float32(1),
    ),
    node("Erf", np.int32([-9, 0, 1, 9]), domain="", expected=np.int32([-1, 0, 0, 1])),
    node("Dropout", X, seed=3, domain="", expected=X),
    node("AutoLossScaleProxy", X, expected=X),
    node("UnaryZeroGrad", X, expected=np.zeros_like(X)),
    node("Add", X, COLUMN, broadcast=1, axis=1, opset=6, domain="", expected=X + COLUMN[:, None]),
    node("Less", X, Y, broadcast=1, opset=6, domain="", expected=X < Y),
    node("PRelu", X, COLUMN, opset=6, domain="", expected=np.where(X > 0, X, X * COLUMN[:, None])),
    node("Mul", HALF, floats(1e-3), domain="", expected=(HALF.astype(np.float32) * 1e-3).astype(np.float16)),
    node("Round", floats(0.5, 1.5, -2.5), expected=floats(0, 2, -2)),
    node("NearbyInt", floats(0.5, 1.5, -2.5), expected=floats(0, 2, -2)),
    node("Expm1", floats(1e-10), expected=floats(1e-10)),
    node("Log1p", floats(1e-10), expected=floats(1e-10)),
    node("Square", X, expected=X * X),
    node("Atan2", floats(1, 0), floats(0, -1), expected=floats(np.pi / 2, np.pi)),
    node("Fmod", floats(-7), floats(3), expected=floats(-1)),
    node("Remainder", floats(-7), floats(3), expected=floats(2)),
    node("BitwiseXnor", WHOLE, DIVISORS, expected=~(WHOLE ^ DIVISORS)),
    node("Nop", X, expected=X),
    node("Detach", X, expected=X),
    node("Sqrt", np.uint32([8, 9, 2**32 - 1]), domain="", expected=np.uint32([2, 3, 65535])),
    node("Scale", X, scale=0.25, expected=X / 4),
    node("ScaledAdd", X, Y, scale0=2.0, scale1=-0.5, expected=2 * X - Y / 2),
    node("ScaledAdd", X, Y, floats(3), floats(2), expected=3 * X + 2 * Y),
    node("IncrementMod", np.uint8([3, 250]), increment=10.0, modulus=255.0, expected=np.uint8([13, 5])),
    node("Gelu", floats(1), expected=floats(0.84119199)),
    node("GeluErf", floats(1), expected=floats(0.84134475)),
    node("Swish", floats(1), expected=floats(0.73105858)),
    node("ReduceMedian", floats([4, 1, 3, 2]), axes=[-1], keepdims=0, outputs=2, expected=floats(2)),
    node("Histogram", floats(-3, 1, 2, 0), levels=[1.0, 3.0], absoluteOfInput=1, expected=np.uint32([1, 2, 1])),
    node("IdentityLoss", floats(1, 2), expected=np.float32(1.5)),
    node("L1", floats(1, -2), reduction="Sum", expected=np.float32(1.5), **{"lambda": 0.5}),
    node("Nll", floats([0.5, 0], [1, 0]), ints(0, 1), reduction="None", expected=-np.log(floats(0.5, 1e-7))),
    node("Nll", floats([-1, -2], [-3, -4]), ints(0, 1), ignoreIndex=0, inputIsLogProbability=1, expected=np.float32(4)),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "expected"), STANDARD)
def test_standard_ops_match_onnxruntime(op_type, inputs, attributes, expected):
    attributes = {"opset": 20} | attributes
    wanted = onnxruntime_op(op_type, *inputs[1:], **attributes)(inputs[0])
    for actual, y in zip(run_node(op_type, *inputs, **attributes), wanted, strict=True):
        np.testing.assert_allclose(actual, y.astype(np.int32) if y.dtype == np.int64 else y, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "expected"), PARTICULAR)
def test_old_forms_and_popart_s_own_ops(op_type, inputs, attributes, expected):
    actual = run_node(op_type, *inputs, **{"domain": GRAPHCORE} | attributes)[0]
    np.testing.assert_allclose(actual, expected, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        node("Add", X, HALF, expected=r"incompatible types FLOAT and FLOAT16 \(shapes \[2 3 4\] and \[2 3 4\]\)"),
        node("Mul", HALF, Y, expected="incompatible types FLOAT16 and FLOAT"),
        node("Add", X, COLUMN, expected=r"frames \[2, 3, 4\] and \[3\] are not aligned"),
        node("MatMul", X, COLUMN, expected=r"contracting dimensions unequal: lhs 'x' \[2 3 4\], rhs 'c0' \[3\]"),
        node("MatMul", X, np.float32(1), expected="scalar tensor c0 as the rhs input"),
        node("Sum", X, Y, opset=7, expected="Inputs to ai.onnx.Sum:6 do not all the same type & shape"),
        node("Exp", WHOLE, expected="Expected floating-point inputs, not int32"),
        node("BitwiseNot", X, opset=18, expected="Expected integer inputs, not float32"),
        node("ReduceMean", X, axes=[3], expected=r"^Axis 3 is out of acceptable range \[-3, 2\]"),
        node("ArgMax", np.array(1, np.float32), expected=r"float32\[\] has no axes"),
        node("Nll", X[0, :, :0], ints(0, 0, 0), domain=GRAPHCORE, expected="must hold at least one class"),
        node("ArgMax", X[:0], expected="Axis 0 is empty"),
        node("Cast", X, to=onnx.TensorProto.FLOAT8E4M3FNUZ, opset=19, expected="needs a scale"),
        node("Cast", X, to=onnx.TensorProto.STRING, expected="An IPU has no type STRING"),
        node("Clip", X, floats(0, 1), expected="expected a single number"),
        node("Gelu", X, approximate="fast", opset=20, expected="must be none or tanh"),
        node("SoftmaxCrossEntropyLoss", X, LABELS, reduction="max", expected="must be sum, mean or none"),
        node("Nll", X, LABELS, domain=GRAPHCORE, expected=r"\(INT32   \[2 4\]\) must have shape \[2 3\]"),
    ],
)
def test_bad_nodes_are_refused_with_the_cause(op_type, inputs, attributes, expected):
    with pytest.raises(popart.popart_exception, match=expected):
        run_node(op_type, *inputs, **attributes)


def session_for(builder, anchors, **options):
    flow = popart.DataFlow(1, dict.fromkeys(anchors, popart.AnchorReturnType("All")))
    device = popart.DeviceManager().createCpuDevice()
    kind = popart.TrainingSession if options else popart.InferenceSession
    session = kind(fnModel=builder.getModelProto(), dataFlow=flow, deviceInfo=device, **options)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def step(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def test_clip_takes_a_computed_bound_only_in_the_opsets_that_popart_lacks():
    assert run_node("Clip", np.float32(5), np.float32(1), np.float32(3))[0] == 3
    builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
    x, low = builder.addInputTensor("FLOAT", [3], "x"), builder.addInputTensor("FLOAT", [], "low")
    y = builder.aiOnnx.clip([x, low, builder.aiOnnx.constant(np.array(2, np.float32))])
    with pytest.raises(
        popart.popart_exception, match=r"only supports constant min/max parameters. Input 'min' \(low\)"
    ):
        session_for(builder, [y])
    model = onnx.load_from_string(builder.getModelProto())
    next(entry for entry in model.opset_import if entry.domain != GRAPHCORE).version = 13
    session = session_for(popart.Builder(model.SerializeToString()), [y])
    assert step(session, {x: floats(-5, 1, 5), low: np.array(-1, np.float32)})[y].tolist() == [-1, 1, 2]


def test_the_gradients_of_a_power_at_a_base_of_zero():
    builder = popart.Builder()
    x, n = (builder.addInitializedInputTensor(data) for data in (floats(0, 0, 0, 0), floats(-1, 0, 1, 2)))
    fixed = builder.aiOnnx.pow([x, builder.aiOnnx.constant(floats(0))])
    total = builder.aiOnnx.add([builder.aiOnnx.pow([x, n]), fixed])
    loss = builder.aiGraphcore.identityloss([total], popart.ReductionType.Sum)
    dx, dn = (popart.reservedGradientPrefix() + name for name in (x, n))
    anchors = step(session_for(builder, [dx, dn], loss=loss, optimizer=popart.ConstSGD(1)), {})
    assert (anchors[dx].tolist(), anchors[dn].tolist()) == ([-np.inf, 0, 1, 0], [-np.inf, 0, 0, 0])


def test_copyvarupdate_lasts_from_one_run_to_the_next():
    builder = popart.Builder()
    counter, x = builder.addInitializedInputTensor(floats(0)), builder.addInputTensor("FLOAT", [1])
    total = builder.aiOnnx.add([counter, x])
    builder.aiGraphcore.copyvarupdate([counter, total])
    session = session_for(builder, [total], loss=builder.aiGraphcore.identityloss([x]), optimizer=popart.ConstSGD(1))
    assert [step(session, {x: floats(2)})[total][0] for _ in range(3)] == [2, 4, 6]


def test_printtensor_names_the_value_and_its_gradient(capsys):
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(floats(1, -20), "w")
    printed = builder.aiGraphcore.printtensor([w], digits=3, separator=", ")
    builder.aiGraphcore.printtensor([w], title="unused", floatFormat=2, digits=2, openBracket="(", closeBracket=")")
    loss = builder.aiGraphcore.l1loss([printed], 0.5)
    step(session_for(builder, [loss], loss=loss, optimizer=popart.ConstSGD(1)), {})
    expected = ["w: [  1.0, -20.0]", "unused: ( 1.0e+00 -2.0e+01)", "Gradient___w: [ 0.25, -0.25]"]
    assert capsys.readouterr().err.splitlines() == expected


def test_abort_stops_a_run_only_if_its_input_is_not_zero():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1])
    builder.aiGraphcore.abort([x])
    y = builder.aiOnnx.exp([x])
    session = session_for(builder, [y])
    assert step(session, {x: floats(0)})[y] == 1
    with pytest.raises(popart.poplar_runtime_error, match=r"^Abort Program"):
        step(session, {x: floats(1)})
