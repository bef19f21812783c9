"""The converters of products, convolutions, pooling, normalisation and sequence ops."""

import numpy as np
import pytest

import popart
from tests.frontends.popart.sessions import on_device, prepared, run
from tests.ipusim.ops.harness import onnxruntime_op
from tests.poprep.onnx.converters.nodes import GRAPHCORE, assert_outputs, floats, ints, node, run_node, values

IMAGE, FILTERS, CHANNELS = values(2, 4, 5, 6), values(4, 2, 3, 2), values(4)
STATISTICS = [CHANNELS, -CHANNELS, CHANNELS / 2, CHANNELS**2]
SEQUENCE, LENGTHS = values(5, 3, 4), np.array([5, 2, 4], np.int32)
LOG_HALVES = np.full((2, 2, 2), np.log(0.5), np.float32)


def layer(op_type, directions=1, inputs=3, **attributes):
    width = {"RNN": 2, "GRU": 6, "LSTM": 8}[op_type]
    weights = [values(directions, width, 4), values(directions, width, 2), values(directions, 2 * width)]
    states = [values(directions, 3, 2), -values(directions, 3, 2), values(directions, 6)]
    given = [SEQUENCE, *weights, LENGTHS, *states][:inputs]
    return node(op_type, *given, hidden_size=2, outputs=2 + (op_type == "LSTM"), **attributes)


STANDARD = [
    node("MatMul", IMAGE, values(4, 6, 3)),
    node("Gemm", values(3, 2), values(4, 3), CHANNELS, transA=1, transB=1, alpha=0.5, beta=2.0),
    node("Einsum", IMAGE, CHANNELS, equation="nc...,c->...n"),
    node("Conv", IMAGE, FILTERS, CHANNELS, group=2, strides=[2, 1], auto_pad="SAME_LOWER", kernel_shape=[3, 2]),
    node("Conv", IMAGE, FILTERS, group=2, auto_pad="VALID", opset=10),
    node("ConvTranspose", IMAGE, FILTERS, CHANNELS, group=2, strides=[2, 3], output_padding=[1, 0], pads=[0, 1, 1, 0]),
    node("ConvTranspose", IMAGE, FILTERS, output_shape=[6, 6]),
    node("ConvTranspose", IMAGE, FILTERS, strides=[2, 1], auto_pad="SAME_LOWER", opset=11),
    node("MaxPool", IMAGE, kernel_shape=[2, 3], dilations=[2, 1], strides=[1, 2], ceil_mode=1, outputs=2),
    node("MaxPool", (IMAGE * 9 - 40).astype(np.int8), kernel_shape=[2, 2], pads=[1] * 4, outputs=2),
    node("RoiAlign", IMAGE, floats([0, 1, 4, 3], [2, 2, 2.5, 9]), ints(1, 0), output_width=2, mode="max"),
    node("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    node("LpPool", IMAGE, kernel_shape=[2, 3], pads=[1, 0, 0, 1], p=3),
    *(node(f"Global{kind}Pool", IMAGE) for kind in ("Average", "Max", "Lp")),
    *(
        node("RoiAlign", IMAGE, floats([0, 1, 4, 3], [2, 2, 2.5, 9]), ints(1, 0), output_width=2, opset=opset)
        for opset in (10, 16)
    ),
    node("BatchNormalization", IMAGE, *STATISTICS, epsilon=0.1),
    node("BatchNormalization", IMAGE[:, :, 0, 0].copy(), *STATISTICS, epsilon=0.1),
    node("BatchNormalization", IMAGE, *STATISTICS, training_mode=1, momentum=0.75, outputs=3),
    node("BatchNormalization", IMAGE, *[values(4, 5, 6) ** 2] * 4, spatial=0, opset=7),
    node("InstanceNormalization", IMAGE, CHANNELS, -CHANNELS),
    node("GroupNormalization", IMAGE, floats(1, 2), floats(3, 4), num_groups=2, opset=18),
    node("LayerNormalization", IMAGE, values(6)),
    node("LayerNormalization", IMAGE, values(5, 6), -values(5, 6), axis=2, epsilon=0.5, outputs=3),
    node("LRN", IMAGE, size=3, alpha=0.5),
    layer("RNN", opset=10),
    layer(
        "RNN",
        2,
        6,
        direction="bidirectional",
        activations=["LeakyRelu", "HardSigmoid"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    layer("GRU", 1, 6, direction="reverse", clip=1.0),
    layer("GRU", 2, 6, direction="bidirectional", linear_before_reset=1, opset=10),
    layer("LSTM", 2, 8, direction="bidirectional"),
    layer("LSTM", 1, 4, activations=["relu", "sigmoid", "tanh"], opset=10),
]

OWN = [
    node("AddBias", IMAGE, CHANNELS, expected=[IMAGE + CHANNELS[:, None, None]]),
    node("ConvFlipWeights", floats([[1, 2]], [[3, 4]]), expected=[floats([[2, 1], [4, 3]])]),
    node(
        "MultiConv",
        *(floats([[1, 2]]), floats([[1, 10]]), floats(0.5), floats([[[1, 2, 3]]]), floats([[[2]]])),
        numConvs=2,
        strides=[1, 1, 2],
        inDilations=[2, 1, 1],
        outPads=[1, 0, 0, 0, 0, 0],
        outputs=2,
        expected=[floats([[0.5, 1.5, 20.5]]), floats([[[2, 6]]])],
    ),
    node(
        "GroupNormalization",
        *(floats([0, 4, 1, 2]), floats(1, 2, 3, 4), floats(0, 0, 0, 1)),
        num_groups=2,
        epsilon=0.0,
        outputs=3,
        expected=[floats([-1, 2, -3, 5]), floats(2, 1.5), floats(0.5, 2)],
    ),
    node(
        "BatchNormalization",
        *(floats([0], [4]), floats(1), floats(0), floats(10), floats(20)),
        momentum=0.5,
        outputs=5,
        expected=[floats([-1], [1]), floats(6), floats(14), floats(2), floats(8)],
    ),
    node(
        "NormalizeImage",
        *(np.array([[2, 4, 6]], np.uint8), np.float16([1, 0, 1]), np.float16([1, 2, 3])),
        scale=0.5,
        expected=[np.float16([[0, 4, 6, 0]])],
    ),
    node(
        "Ctc",
        *(LOG_HALVES, np.uint32([[1], [1]]), np.uint32([2, 2]), np.uint32([1, 0])),
        reduction="Mean",
        expected=[np.float32(-np.log(0.75 * 0.25) / 2)],
    ),
    node(
        "CtcBeamSearchDecoder",
        *(LOG_HALVES[:, :1].copy(), np.uint32([2])),
        top_paths=2,
        outputs=3,
        expected=[np.log(floats([0.75, 0.25])), np.uint32([[1, 0]]), np.uint32([[[1, 0], [0, 0]]])],
    ),
    node(
        "SplineBasis",
        *(floats([0.3125], [1]), np.int32([5]), np.uint8([1])),
        degree=1,
        outputs=2,
        expected=[floats([0.75, 0.25], [1, 0]), ints([1, 2], [4, 0])],
    ),
    node(
        "SplineWeighting",
        *(floats([1, 2]), floats([[1], [2]], [[3], [4]]), floats([0.5, 2]), np.int32([[1, 0]])),
        expected=[floats([15.5])],
    ),
]

REFUSED = [
    node("Gemm", IMAGE, IMAGE, expected="two matrices"),
    node("Gemm", values(1, 2), values(2, 4), values(3, 4), expected="must broadcast to the product"),
    node("MatMul", values(2, 2), values(2, 2), np.int32(1), expected="only for two float8 operands"),
    node("Einsum", IMAGE, equation="ij->i", expected="'ij' does not fit"),
    node("Einsum", values(2, 3), equation="ii", expected="both 2 and 3 long"),
    node("Conv", IMAGE, FILTERS, expected=r"input channels \(4\) must equal"),
    node("Conv", IMAGE, FILTERS, floats(1), group=2, expected="one value for each of 4 channels"),
    node("Conv", IMAGE, FILTERS, group=2, strides=[1, 0], expected="at least 1"),
    node("Conv", IMAGE, FILTERS, group=2, dilations=[9, 1], expected=r"invalid spatial output shape: \[-13 5\]"),
    node("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 2], opset=11, expected="newer opset is free of it"),
    node("AveragePool", IMAGE, kernel_shape=[2, 2], count_include_pad=1, opset=11, expected="count_include_pad"),
    node("RoiAlign", IMAGE, values(1, 4), ints(0), mode="min", expected="Use avg or max"),
    node("BatchNormalization", IMAGE, *STATISTICS[:3], floats(1), expected=r"shape of var to be \[4\]"),
    node("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=3, domain=GRAPHCORE, expected="divide the 4"),
    layer("LSTM", 2, expected=r"W must have shape \[1, 8, 4\]"),
    layer("GRU", activations=["Tanh"], expected="only supports 2 activations"),
    layer("RNN", activations=["Sine"], expected="'Sine' is not supported"),
    layer("RNN", clip=1.0, opset=11, expected="clip is not supported"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "_"), STANDARD)
def test_standard_ops_match_onnxruntime(op_type, inputs, attributes, _):
    expected = onnxruntime_op(op_type, **attributes)(*(x.copy() for x in inputs))
    assert_outputs(run_node(op_type, *inputs, **attributes), expected)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "expected"), OWN)
def test_graphcore_ops(op_type, inputs, attributes, expected):
    assert_outputs(run_node(op_type, *inputs, domain=GRAPHCORE, **attributes), expected)


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "message"), REFUSED)
def test_bad_operands_are_refused_with_their_cause(op_type, inputs, attributes, message):
    with pytest.raises(popart.popart_exception, match=message):
        run_node(op_type, *inputs, **attributes)


def test_indices_and_lengths_are_checked_as_the_model_runs():
    with pytest.raises(popart.poplar_application_runtime_error, match="image 2 of a batch of 2"):
        run_node("RoiAlign", IMAGE, values(1, 4), ints(2))
    with pytest.raises(popart.poplar_application_runtime_error, match="input length is 3"):
        run_node("Ctc", LOG_HALVES, ints([1], [1]), ints(2, 3), ints(1, 1), domain=GRAPHCORE)


def test_older_transposed_convolutions_crop_an_odd_pixel_from_the_other_end():
    x, w = floats([[1, 2]]), floats([[1, 10]])
    assert run_node("ConvTranspose", x, w, output_shape=[2], opset=11)[0].tolist() == [[[1, 12]]]
    assert run_node("ConvTranspose", x, w, output_shape=[2], opset=12)[0].tolist() == [[[12, 20]]]


def test_a_batch_first_layer_is_the_plain_one_transposed():
    weights, first = [values(2, 8, 4), values(2, 8, 2), None, LENGTHS], values(2, 3, 2)
    options = {"direction": "bidirectional", "outputs": 3}
    y, h, c = run_node("LSTM", SEQUENCE, *weights, first, **options)
    actual = run_node("LSTM", SEQUENCE.swapaxes(0, 1).copy(), *weights, first.swapaxes(0, 1), layout=1, **options)
    assert_outputs(actual, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_graphcore_lstm_orders_its_gates_forget_input_cell_output():
    weights, bias, first = values(4, 6, 2), values(4, 2), values(2, 3, 2)
    joined, onnx_bias = weights[[1, 3, 0, 2]].swapaxes(1, 2).reshape(1, 8, 6), np.zeros((1, 16), np.float32)
    onnx_bias[0, :8] = bias[[1, 3, 0, 2]].ravel()
    oracle = onnxruntime_op("LSTM", outputs=3, hidden_size=2)
    y, h, c = oracle(SEQUENCE, joined[..., :4], joined[..., 4:], onnx_bias, LENGTHS, *first[:, None])
    for full_sequence, expected in [(1, y[:, 0]), (0, h[0])]:
        options = {"domain": GRAPHCORE, "outputs": 2, "outputFullSequence": full_sequence}
        assert_outputs(run_node("LSTM", SEQUENCE, weights, bias, first, LENGTHS, **options), [expected, c[0]])


def batch_norm_model(outputs, wrap=lambda builder, inputs, body: body(builder, inputs)):
    builder = popart.Builder()
    inputs = [builder.addInputTensor("FLOAT", [2, 1, 1], "x")]
    for name, value in {"scale": 1, "bias": 0, "mean": 0, "var": 1}.items():
        inputs.append(builder.addInitializedInputTensor(floats(value), name))
    results = wrap(builder, inputs, lambda b, xs: b.aiOnnx.batchnormalization(xs, outputs, momentum=0.5)[:2])
    return builder, results, builder.aiGraphcore.identityloss(results[:1])


def detached(builder, inputs, body):
    return body(builder, [*inputs[:3], *(builder.aiGraphcore.detach([x]) for x in inputs[3:])])


def called(builder, inputs, body):
    callee = builder.createSubgraphBuilder()
    for y in body(callee, [callee.addUntypedInputTensor() for _ in inputs]):
        callee.addOutputTensor(y)
    return builder.aiGraphcore.call(inputs, 2, callee)


@pytest.mark.parametrize("wrap", [[], [detached], [called]], ids=["plain", "detached", "called"])
def test_each_replica_keeps_its_own_running_statistics_and_the_host_gets_the_first(wrap):
    builder, (_, mean), loss = batch_norm_model(5, *wrap)
    optimizer = popart.ConstSGD(0.1, weight_decay=1.0)
    session = prepared(builder, [mean], loss=loss, optimizer=optimizer, replicas=2)
    x = floats(0, 8, 10, 30).reshape(2, 2, 1, 1)
    assert run(session, x=x)[mean].ravel().tolist() == [2, 10]
    assert run(session, x=x)[mean].ravel().tolist() == [3, 15]
    assert (on_device(session, "mean"), on_device(session, "var")) == ([3], [12.25])


def test_training_through_an_inference_batch_norm_is_refused():
    builder, results, loss = batch_norm_model(1)
    with pytest.raises(popart.popart_exception, match="has to be detached first"):
        prepared(builder, results, loss=loss)


def test_the_session_option_makes_group_norm_strided():
    builder = popart.Builder()
    x, ones = builder.addInputTensor("FLOAT", [1, 4], "x"), builder.addInitializedInputTensor(floats(1, 1, 1, 1))
    _, mean, _ = builder.aiGraphcore.groupnormalization([x, ones, ones], 2)
    session = prepared(builder, [mean], groupNormStridedChannelGrouping=True)
    assert run(session, x=floats([0, 10, 2, 30]))[mean].tolist() == [1, 20]


def test_a_serialised_product_must_split_evenly():
    builder = popart.Builder()
    y = builder.aiOnnx.matmul([builder.addInputTensor("FLOAT", shape) for shape in ([2, 4], [4, 3])])
    builder.setSerializeMatMul({y}, "reducing_dim", 3)
    with pytest.raises(popart.popart_exception, match="Invalid serialisation factor 3 for reducing dim 4"):
        prepared(builder, [y])
