import numpy as np
import pytest

import popart
from poprep.onnx.files import read_model
from poprep.onnx.importer import ImportSettings
from poprep.onnx.model import import_model
from poprep.onnx.registry import converts
from tests.frontends.popart.sessions import floats, prepared, run
from tests.poprep.onnx.text_models import parse, session_of


def test_a_function_keeps_its_default_attributes_at_any_depth():
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    functions = f"""{header} leak <slope: float = 0.5> (p) => (q) {{ q = LeakyRelu <alpha: float = @slope> (p) }}
        {header} outer <given> (p) => (q) {{ q = own.leak <slope: float = @given> (p) }}"""
    graph = """g (float x) => (float a, float b, float c, float d)
        { a = own.leak(x) b = own.leak<slope = 2.0>(x) c = own.outer(x) d = own.outer<given = 3.0>(x) }"""
    anchors = run(session_of(parse(graph, functions=functions)), x=np.float32([-1]))
    assert [anchors[name] for name in "abcd"] == [-0.5, -2, -0.5, -3]


def test_unsorted_nodes_and_functions():
    twice = '<domain: "own", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }'
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(z) z = own.Twice(x) }", functions=twice)
    assert run(session_of(model), x=floats(1, 2))["y"].tolist() == [-2, -4]


def test_one_error_lists_every_unsupported_op():
    model = parse("g (float[2] x) => (float[2] y) { z = StringNormalizer(x) y = own.Fancy(z) }")
    model.graph.node[0].name = "lower"
    with pytest.raises(popart.popart_exception) as caught:
        session_of(model)
    _, first, second, remedy = str(caught.value).splitlines()
    assert first == "  StringNormalizer (node 'lower'), ai.onnx opset 17"
    assert second == "  Fancy (the node that makes 'y'), own opset 1"
    assert "help(poprep.CustomOp)" in remedy


def test_a_custom_op_needs_a_definition():
    builder = popart.Builder()
    outputs = builder.customOp("Fancy", 3, "own", [builder.addInputTensor("FLOAT", [1])], {"gain": 0.5}, 2, "mine")
    assert builder.getFloatNodeAttribute("gain", set(outputs)) == 0.5
    with pytest.raises(popart.popart_exception, match=r"Fancy \(node 'mine'\), own opset 3"):
        prepared(builder, outputs)


@pytest.mark.parametrize(
    ("graph", "opset", "text"),
    [
        ("g (float[2] x) => (float[2] y) { y = Neg(z) }", 17, "'z' is not an input, an initializer or the output"),
        ("g (float[2] x) => (float[2] y) { y = Neg(x, x) }", 17, "Neg has invalid number of inputs"),
        ('g (float[2] x) => (float[2] y) { y = Add("", x) }', 17, "Add needs its input 'A'"),
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", 5, "opset 5"),
        ("g (float[2] x, int64[1] s) => (float[2] y) { y = Reshape(x, s) }", 17, "input 'shape'.*data for s"),
        ("g () => (int64 y) <int64 n = {4294967296}> { y = Neg(n) }", 17, "'n' holds 4294967296"),
        ("g (float[N] x) => (float[N] y) { y = Neg(x) }", 17, "unknown value 'N'"),
    ],
)
def test_a_model_that_cannot_run_says_why(graph, opset, text):
    with pytest.raises(popart.popart_exception, match=text):
        session_of(parse(graph, opset))


def test_slice_bounds_beyond_32_bits_mean_the_end():
    model = parse("""g (float[3] x) => (float[2] y) <int64[1] start = {1}, int64[1] end = {1000000000000}>
        { y = Slice(x, start, end) }""")
    assert run(session_of(model), x=floats(1, 2, 3))["y"].tolist() == [2, 3]


def test_initializers_that_shape_the_graph_are_constants_and_their_arithmetic_is_gone():
    model = parse("""g (float[4] x) => (float[2,2] y)
        <float[4] w = {1, 2, 3, 4}, int64[1] two = {2}, float[4] Accl___w = {0, 0, 0, 1}>
        { shape = Concat<axis = 0>(two, two) z = Mul(x, w) y = Reshape(z, shape) }""")
    imported = import_model(model, ImportSettings(training=True))
    assert [tensor.id for tensor in imported.ir.variables()] == ["w"]
    assert [node.op.name for node in imported.graph.schedule()] == ["HostLoad", "Mul", "Reshape"]
    assert imported.saved_state["Accl___w"].tolist() == [0, 0, 0, 1]


def test_constant_weights_are_not_folded_into_their_consumers():
    model = parse("g () => (float[2] y) <float[2] w = {1, 2}> { y = Neg(w) }")
    imported = import_model(model, ImportSettings(constant_weights=True))
    assert imported.tensors["y"].producer.inputs == [imported.tensors["w"]]


def test_a_long_chain_of_shape_arithmetic_needs_no_deep_stack():
    chain = " ".join(f"s{i + 1} = Abs(s{i})" for i in range(1100))
    model = parse(f"g (float[1,2] x) => (float[2] y) <int64[1] s0 = {{2}}> {{ {chain} y = Reshape(x, s1100) }}")
    assert import_model(model, ImportSettings()).tensors["y"].shape == (2,)


def test_users_names_win_over_those_of_intermediate_results():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 2])
    y = builder.aiOnnx.add([builder.aiOnnx.sum([x, x, x]), x])
    assert import_model(read_model(builder.getModelProto()), ImportSettings()).tensors[y].id == "Add:0"


def test_annotations_reach_the_ops_of_a_callee():
    builder = popart.Builder()
    callee = builder.createSubgraphBuilder()
    callee.addOutputTensor(callee.aiOnnx.neg([callee.addUntypedInputTensor()], "negate"))
    with (
        builder.virtualGraph(1),
        builder.pipelineStage(2),
        builder.executionPhase(3),
        builder.recomputeOutput(popart.RecomputeType.Recompute),
        builder.outputTensorLocation(popart.TensorLocation(popart.TensorStorage.OffChip)),
    ):
        (y,) = builder.aiGraphcore.call([builder.addInputTensor("FLOAT", [2])], 1, callee)
    (kept,) = builder.checkpointOutput([y])
    tensors = import_model(read_model(builder.getModelProto()), ImportSettings()).tensors
    site, notes = tensors[y].producer.site, tensors[y].producer.notes
    assert (site.name, site.ipu, site.stage, site.phase) == ("negate", 1, 2, 3) and site.source.startswith(__file__)
    assert (notes["recompute"], notes["location"]) == ("Recompute", (True, False))
    assert tensors[kept].producer.notes["checkpoint"] and tensors[kept].producer.site.ipu is None


def test_an_op_cannot_be_given_a_second_converter():
    with pytest.raises(popart.popart_exception, match=r"ai\.onnx\.Relu has a converter already, in poprep\.onnx"):
        converts("Relu")(lambda node, x: x)


def test_an_updated_variable_is_read_as_it_was_and_keeps_its_new_value():
    builder = popart.Builder()
    x, state = builder.addInputTensor("FLOAT", [1], "x"), builder.addInitializedInputTensor(floats(1))
    new = builder.aiGraphcore.copyvarupdate([state, x])
    old = builder.aiOnnx.identity([state])
    session = prepared(builder, [new, old], batches=2)
    np.testing.assert_array_equal(run(session, x=floats(5, 6))[old], [[1], [5]])
    np.testing.assert_array_equal(run(session, x=floats(7, 8))[old], [[6], [7]])
