"""Places where a model can be read in more than one way."""

import numpy as np
import onnx
import onnx.parser
import pytest

import popart
from tests.frontends.popart.sessions import floats, prepared, run


def parsed(text, opset=16):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')


@pytest.mark.parametrize(("opset", "expected"), [(11, [3, 4]), (12, 4), (17, 4)])
def test_an_empty_list_of_axes_means_all_of_them_after_poparts_opsets(opset, expected):
    model = parsed("g (float[2] x) => (float y) { y = ReduceMax<keepdims=0>(x) }", opset)
    model.graph.node[0].attribute.add(name="axes", type=onnx.AttributeProto.INTS)
    assert run(prepared(None, ["y"], model=model.SerializeToString()), x=floats(3, 4))["y"].tolist() == expected


@pytest.mark.parametrize("anchor", ["parts", "copy"])
def test_a_sequence_is_refused_as_an_anchor(anchor):
    model = parsed("g (float[2] x) => (seq(float[1]) copy) { parts = SplitToSequence(x) copy = Identity(parts) }")
    with pytest.raises(popart.popart_exception, match=f"'{anchor}' is a sequence"):
        prepared(None, [anchor], model=model.SerializeToString())


@pytest.mark.parametrize(("frozen", "constant_weights"), [(["mode"], False), ([], True)])
def test_only_the_taken_branch_must_fit_when_a_constant_initializer_chooses_it(frozen, constant_weights):
    model = parsed("""g (float[2] x) => (float[1, 2] y) <int64 mode = {1}, int64[1] wrong = {3}> {
        is_on = Cast<to=9>(mode)
        y = If(is_on) <then_branch = a () => (float[1, 2] row) { row = Flatten<axis=0>(x) },
                       else_branch = b () => (float[3] bad) { bad = Reshape(x, wrong) }> }""")
    builder = popart.Builder(model.SerializeToString())
    builder.freezeInitializers(frozen)
    session = prepared(builder, ["y"], constantWeights=constant_weights)
    assert run(session, x=floats(3, 4))["y"].tolist() == [[3, 4]]


def test_a_weight_that_chooses_a_branch_can_still_be_written():
    model = parsed("""g (float[2] x) => (float[2] y) <float w = {1}> {
        is_on = Cast<to=9>(w)
        y = If(is_on) <then_branch = a () => (float[2] p) { p = Abs(x) },
                       else_branch = b () => (float[2] q) { q = Neg(x) }> }""")
    session = prepared(None, ["y"], model=model.SerializeToString(), constantWeights=False)
    session.writeWeights(popart.PyWeightsIO({"w": np.zeros((), np.float32)}))
    session.weightsFromHost()
    assert run(session, x=floats(3, 4))["y"].tolist() == [-3, -4]


@pytest.mark.parametrize(("domain", "variance"), [("aiOnnx", 1), ("aiGraphcore", 2)])
def test_only_graphcores_batch_norm_saves_the_unbiased_variance(domain, variance):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 1, 1], "x")
    parameters = [builder.addInitializedInputTensor(floats(1)) for _ in range(4)]
    saved = getattr(builder, domain).batchnormalization([x, *parameters], 5)[4]
    assert run(prepared(builder, [saved], constantWeights=False), x=floats(-1, 1))[saved] == variance
