"""What ONNX's node tests leave out: gradients, subgraphs, the Builder and errors."""

import numpy as np
import onnx
import pytest

import popart
from poprep.onnx.registry import CONVERTERS, ONNX
from tests.frontends.popart.sessions import floats, prepared, run
from tests.poprep.onnx.converters.nodes import ints, run_node, values
from tests.poprep.onnx.text_models import parse, session_of


def gradient(text, opset, **inputs):
    return run(session_of(parse(text, opset), ["Gradient___w"], loss="loss"), **inputs)["Gradient___w"]


def test_an_op_that_is_expanded_has_a_gradient():
    text = """g (float[1,2] x) => (float loss) <float[2] w = {1, 1}>
        { y = RMSNormalization<epsilon = 0.0>(x, w) loss = ReduceSum<keepdims = 0>(y) }"""
    np.testing.assert_allclose(gradient(text, 23, x=floats([1, 7])), [0.2, 1.4], rtol=1e-6)


ATTENTIONS = {
    23: "y = Attention<scale = 1.0>(q, x, x, mask)",
    20: """keys = Transpose<perm = [0, 1, 3, 2]>(x) scores = MatMul(q, keys)
        never = Constant<value_float = -inf>() zero = Constant<value_float = 0.0>()
        bias = Where(mask, zero, never) biased = Add(scores, bias) p = Softmax(biased)
        empty = IsNaN(p) safe = Where(empty, zero, p) y = MatMul(safe, x)""",
}


@pytest.mark.parametrize("opset", ATTENTIONS)
def test_a_query_with_nothing_to_attend_to_gets_a_gradient_of_zero(opset):
    text = f"""g (float[1,1,2,1] x, bool[2,2] mask) => (float loss) <float[1,1,2,1] w = {{0, 0}}>
        {{ q = Identity(w) {ATTENTIONS[opset]} loss = ReduceSum<keepdims = 0>(y) }}"""
    found = gradient(text, opset, x=floats(0, 2).reshape(1, 1, 2, 1), mask=np.array([[0, 0], [1, 1]], bool))
    assert found.ravel().tolist() == [0, 1]  # The second is the variance of the values.


def test_the_gradient_passes_straight_through_a_quantisation_that_does_not_clip():
    model = parse("""g (float[3] x) => (float loss) <float[3] w = {0.3, 1.1, 100}, float scale = {0.5}, int8 zero = {0}>
        { q = QuantizeLinear(w, scale, zero) y = DequantizeLinear(q, scale, zero)
          z = Mul(x, y) loss = ReduceSum<keepdims = 0>(z) }""")
    session = session_of(model, ["y", "Gradient___w"], loss="loss")
    found = run(session, x=floats(2, 3, 4))
    assert (found["y"].tolist(), found["Gradient___w"].tolist()) == ([0.5, 1, 63.5], [2, 3, 0])
    assert run(session, x=floats(2, 3, 4))["y"].tolist() == [-1.5, -2, 63.5]


def test_a_builder_has_the_newest_ops_and_knows_their_shapes():
    builder = popart.Builder(opsets={"ai.onnx": 23})
    x = builder.addInputTensor("FLOAT", [1, 2], "x")
    y = builder.aiOnnx.rmsnormalization([x, builder.addInitializedInputTensor(floats(1, 2))], epsilon=0.0)
    assert builder.getTensorShape(y) == [1, 2]
    np.testing.assert_allclose(run(prepared(builder, [y]), x=floats([1, 7]))[y], [[0.2, 2.8]], rtol=1e-6)
    assert "Attention" in {op.type for op in popart.getSupportedOperations(False)}
    assert "Attention" not in {op.type for op in popart.getUnsupportedOperations(23)}


def test_an_op_is_unsupported_before_the_opset_that_defines_it():
    with pytest.raises(popart.popart_exception, match=r"RMSNormalization .*opset 17"):
        run_node("RMSNormalization", values(2), floats(1, 1))


@pytest.mark.parametrize(
    ("inputs", "attributes", "text"),
    [([], {}, r"needs its inputs \['X', 'scale'\]"), ([floats(1, 1)], {"eps": 1.0}, r"is also given \['eps'\]")],
)
def test_a_bad_node_is_refused_before_it_is_expanded(inputs, attributes, text):
    with pytest.raises(popart.popart_exception, match=text):
        run_node("RMSNormalization", values(2), *inputs, opset=23, **attributes)


def test_bernoulli_gives_one_with_the_stated_probability():
    (y,) = run_node("Bernoulli", np.tile(floats(0, 0.25, 1), (4000, 1)))
    np.testing.assert_allclose(y.mean(0), [0, 0.25, 1], atol=0.05)


def test_sequences_are_mapped_and_shortened():
    model = parse("""g (float[3] x) => (float[2] y) <float[1] ten = {10}> {
        parts = SplitToSequence(x) fewer = SequenceErase(parts)
        sums = SequenceMap(fewer, ten) <body = b (float[1] item, float[1] more) => (float[1] s) { s = Add(item, more) }>
        y = ConcatFromSequence<axis = 0>(sums) }""")
    assert run(session_of(model), x=floats(1, 2, 3))["y"].tolist() == [11, 12]


@pytest.mark.parametrize(("opset", "expected"), [(11, [1, 2.5, 0]), (12, [1, 2.5])])
def test_poparts_ceil_mode_keeps_a_last_window_that_starts_in_the_padding(opset, expected):
    window = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    assert run_node("AveragePool", floats([[1, 2, 3]]), opset=opset, **window)[0].ravel().tolist() == expected


def test_an_attribute_of_the_wrong_type_is_the_users_mistake():
    with pytest.raises(popart.popart_exception, match="'axis' of Gather must be INT, but it is STRING"):
        run_node("Gather", values(2), ints(0), axis="first")


def test_a_converters_own_type_error_is_not(monkeypatch):
    monkeypatch.setitem(CONVERTERS, (ONNX, "Neg"), lambda node, x: len(x))
    with pytest.raises(TypeError, match="has no len") as caught:
        run_node("Neg", values(2))
    assert caught.value.__notes__ == ["In Neg (the node that makes 'y0')."]


def test_bfloat16_weights_are_widened_exactly():
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) <bfloat16[2] w = {16256, 32639}> { y = Mul(x, w) }")
    transformer = popart.GraphTransformer(model.SerializeToString())
    transformer.convertBFloats16ToFloat32()
    (w,) = onnx.load_from_string(transformer.getModelProto()).graph.initializer
    assert onnx.numpy_helper.to_array(w).tolist() == [1, 255 * 2.0**120]


def test_an_attribute_that_is_newer_than_the_converters_must_have_its_default(monkeypatch):
    monkeypatch.setattr("poprep.onnx.model._NEWEST_READ", 18)
    assert run_node("Cast", floats(1.5), to=onnx.TensorProto.INT32, saturate=1, opset=19)[0] == 1
    with pytest.raises(popart.popart_exception, match=r"saturate=0 .* newer than opset 18"):
        run_node("Cast", floats(1.5), to=onnx.TensorProto.INT32, saturate=0, opset=19)
