import inspect
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from popart import popart_exception
from popart.builder import graphcore
from poprep.onnx.registry import CONVERTERS, GRAPHCORE
from tests.frontends.popart.sessions import floats, prepared, run, scaling, staged


@pytest.fixture
def builder():
    return popart.Builder()


@pytest.fixture
def x(builder):
    return builder.addInputTensor("FLOAT", [2, 3], "x")


def test_names_come_from_scopes_and_op_types(builder, x):
    scope = builder.nameScope("layer")
    assert isinstance(scope, popart.NameContextManager)
    with scope, scope:
        assert builder.getNameScope("w") == "layer/layer/w"
        inner = builder.aiOnnx.relu([x], "named")
    ids = [builder.aiOnnx.relu([x]), builder.aiOnnx.relu([x]), *builder.aiOnnx.split([x], 2)]
    assert [inner, *ids] == ["layer/layer/Relu:0", "Relu:0", "Relu:0/1", "Split:0", "Split:1"]
    assert builder.getValueTensorIds() == [inner, *ids]
    assert onnx.load_from_string(builder.getModelProto()).graph.node[0].name == "layer/layer/named"


def test_each_way_to_add_an_input(builder):
    info, broadcast = popart.TensorInfo("FLOAT16", [4]), popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    ids = [
        builder.addInputTensor(info),
        builder.addInputTensor("FLOAT16", [4]),
        builder.addInputTensor(info, broadcast, "a"),
        builder.addInputTensor(dataType="FLOAT16", shape=(4,), settings=broadcast, debugContext="b"),
        builder.addInputTensor(tensorInfo=info, debugContext=popart.DebugContext("c")),
        builder.addInitializedInputTensor(np.ones(4, ">f2")),
        builder.addInitializedInputTensor(np.ones(8, np.float16)[::2], popart.VariableSettings(), "w"),
    ]
    assert ids == builder.getInputTensorIds() == ["input", "input/1", "a", "b", "c", "init_input", "w"]
    assert {(builder.getTensorDtypeString(id), *builder.getTensorShape(id)) for id in ids} == {("float16", 4)}
    assert builder.getTrainableTensorIds() == list(filter(builder.isInitializer, ids)) == ["init_input", "w"]
    with pytest.raises(TypeError, match="Give a TensorInfo, or a type and a shape"):
        builder.addInputTensor("FLOAT")


@pytest.mark.parametrize(("version", "count"), [(6, 95), (7, 102), (8, 104), (9, 123), (10, 137), (11, 156)])
def test_an_opset_has_a_method_for_each_schema(builder, version, count):
    ops = getattr(builder, f"aiOnnxOpset{version}")
    assert isinstance(ops, getattr(popart, f"AiOnnxOpset{version}")) and builder.aiOnnx is ops
    assert (ops.version, len(dir(ops)) - 1) == (version, count)
    with pytest.raises(RuntimeError, match=f"already defined as {version}"):
        builder.aiOnnxOpsetVersion(12)


def test_signatures_follow_the_schemas(builder):
    assert builder.aiOnnx.version == popart.defaultAiOnnxOpset
    assert str(inspect.signature(builder.aiOnnx.maxpool)) == (
        "(args, num_outputs, kernel_shape, ceil_mode=0, dilations=[], pads=[], storage_order=0, strides=[], "
        "debugContext='')"
    )
    assert str(inspect.signature(builder.aiOnnx.selu)) == "(args, alpha=1.67326, gamma=1.0507, debugContext='')"


def test_every_graphcore_method_has_a_converter(builder):
    assert isinstance(builder.aiGraphcore, popart.AiGraphcoreOpset1)
    assert {(GRAPHCORE, method.op_type) for method in graphcore._METHODS.values()} <= CONVERTERS.keys()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda b: b.aiOnnx.relu("x"), TypeError, "'x' is not a list"),
        (lambda b: b.aiOnnx.softmax(["x"], "last"), TypeError, r"softmax\(\): incompatible function arguments"),
        (lambda b: b.aiOnnx.relu(["y"]), popart_exception, "Unknown tensor 'y'"),
        (lambda b: b.aiOnnx.add(["x"]), popart_exception, "Add has invalid number of inputs 1"),
        (lambda b: b.aiOnnx.dropout(["x"], 3), popart_exception, "invalid number of outputs 3"),
        (lambda b: b.aiOnnx.cast(["x"], "REAL"), popart_exception, "Invalid data type 'REAL'"),
        (lambda b: b.aiOnnx.pad(["x"], [1]), popart_exception, r"Padding vector \(length 1\)"),
        (lambda b: b.aiOnnx.gelu, AttributeError, "Opset 10 of ai.onnx has no op 'gelu'"),
        (lambda b: b.aiGraphcore.multiconv([["x"]]), popart_exception, "at least two inputs"),
        (lambda b: b.addUntypedInputTensor(), popart_exception, "top-level graph"),
        (lambda b: b.createSubgraphBuilder().addInputTensorFromParentGraph("y"), popart_exception, "Tensor 'y'"),
        (lambda b: b.freezeInitializers(["x"]), popart_exception, "'x' is not an initializer"),
    ],
)
def test_a_refused_call_adds_nothing(builder, x, call, error, text):
    with pytest.raises(error, match=text):
        call(builder)
    assert not onnx.load_from_string(builder.getModelProto()).graph.node


def test_other_faults_wait_for_the_session_and_name_the_line(builder, x):
    y, line = builder.aiOnnx.matmul([x, x], "product"), inspect.currentframe().f_lineno
    with pytest.raises(popart_exception, match="The shape of 'MatMul:0' is not known"):
        builder.getTensorShape(y)
    with pytest.raises(popart_exception) as caught:
        prepared(builder, [y])
    assert caught.value.__notes__ == [f"In MatMul (node 'product'), added at {__file__}:{line}."]


def test_types_are_onnxs_own_and_shapes_flow_through_computed_values(builder, x):
    ops = builder.aiOnnx
    flipped = ops.gather([ops.shape([x]), ops.constant(np.array([1, 0]))])
    y = ops.reshape([x, flipped])
    indices = ops.argmax([builder.reshape_const(ops, [y], [-1])], keepdims=0)
    unsupported = ops.stringnormalizer([builder.addInputTensor("STRING", [2])])
    assert (builder.getTensorShape(y), builder.getTensorShape(indices)) == ([3, 2], [])
    assert list(map(builder.getTensorDtypeString, [flipped, indices, unsupported])) == ["int64", "int64", "string"]


def test_a_built_model_is_valid_onnx():
    builder = popart.Builder(opsets={"ai.onnx": 11})
    x, w = builder.addInputTensor("FLOAT", [2], "x"), builder.addInitializedInputTensor(floats(3, -4))
    builder.addOutputTensor(y := builder.aiOnnx.leakyrelu([builder.aiOnnx.mul([x, w])], 0.5))
    assert builder.getOutputTensorIds() == [y]
    onnx.checker.check_model(builder.getModelProto(), full_check=True)
    assert onnxruntime.InferenceSession(builder.getModelProto()).run(None, {"x": floats(1, 2)})[0].tolist() == [3, -4]


def test_a_saved_model_can_be_continued(tmp_path):
    first, y, _ = scaling()
    first.saveModelProto(tmp_path / "model.onnx")
    second = popart.Builder(tmp_path / "model.onnx")
    assert second.getModelProto() == first.getModelProto()
    z = second.aiOnnx.mul([y, y])
    assert (z, second.getTensorShape(z)) == ("Mul:0/1", [2])
    assert run(prepared(second, [z]), x=floats(2, 3))[z].tolist() == [4, 36]


def test_a_frozen_initializer_is_not_trained():
    builder, y, _ = scaling()
    bias = builder.addInitializedInputTensor(floats(0, 0), "b")
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.add([y, bias])], popart.ReductionType.Sum)
    builder.freezeInitializers(["w"])
    assert builder.getTrainableTensorIds() == ["b"]
    session = prepared(builder, [y], loss=loss)
    assert [run(session, x=floats(1, 1))[y].tolist() for _ in range(2)] == [[1, 2], [1, 2]]
    session.weightsToHost()
    assert staged(session, "b") == [-2, -2]


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        ("Int64", 3),
        ("Int64Vector", [1, 2]),
        ("Float", 0.5),
        ("FloatVector", [0.5]),
        ("String", "a"),
        ("StringVector", ["a"]),
    ],
)
def test_node_attributes_keep_their_types(builder, x, getter, value):
    node = {builder.aiOnnx.relu([x])}
    builder.addNodeAttribute("extra", value, node)
    assert getattr(builder, f"get{getter}NodeAttribute")("extra", node) == value
    with pytest.raises(popart_exception, match="already has attribute extra"):
        builder.addNodeAttribute("extra", value, node)
    builder.removeNodeAttribute("extra", node)
    assert not builder.nodeHasAttribute("extra", node)


def test_scopes_nest_and_a_later_annotation_wins(builder, x):
    on_first = builder.virtualGraph(0)
    assert isinstance(on_first, popart.AttributeContextManager)
    with on_first, builder.pipelineStage(value=2), builder.executionPhase(3), builder.virtualGraph(1):
        assert (builder.getVirtualGraph(), builder.getPipelineStage(), builder.getExecutionPhase()) == (1, 2, 3)
        y = builder.aiOnnx.relu([x])
    assert not (builder.hasVirtualGraph() or builder.hasPipelineStage() or builder.hasExecutionPhase())
    with on_first:
        z = builder.aiOnnx.relu([y])
    assert (builder.getVirtualGraph(y), builder.getVirtualGraph({z})) == (1, 0)
    builder.virtualGraph(z, 4)
    assert builder.getVirtualGraph(z) == 4


def test_hints_become_attributes(builder):
    image = builder.addInputTensor("FLOAT", [1, 1, 2, 2])
    outer = builder.outlineAttributes({"a": "1"})
    assert isinstance(outer, popart.KeyValueContextManager)
    with outer, builder.outlineAttributes({"b": "2"}), builder.schedulePriority(2):
        y = builder.aiOnnx.conv([image, image])
    assert builder.getPartialsType(y) == "FLOAT"
    builder.setPartialsType(y, "HALF")
    builder.setAvailableMemoryProportion(y, 0.5)
    builder.setEnableConvDithering(y, True)
    builder.setInplacePreferences(y, {"ConvInplace": 1})
    builder.excludePatterns(y, ["InPlace"])
    builder.setSerializeMatMul({y}, "none")
    builder.recomputeOutputInBackwardPass(y)
    assert builder.getPartialsType(y) == "HALF" and builder.getRecomputeOutputInBackwardPass({y})
    assert builder.getStringVectorNodeAttribute("__outline_attribute", y) == ["a", "1", "b", "2"]
    assert builder.getFloatNodeAttribute("__available_memory_proportion", y) == 0.5
    assert "__exclude_patterns" in builder.getAllNodeAttributeNames(y)
    with pytest.raises(popart_exception, match=r"must be in \(0,1\], but it is 2.0"):
        builder.setAvailableMemoryProportion(y, 2)


def test_debug_information_reaches_its_file(builder, x, tmp_path):
    popart.initializePoplarDebugInfo(tmp_path / "debug.json")
    info = popart.DebugInfo(popart.DebugContext("block", popart.SourceLocation("f", "net.py", 7)), "app")
    assert (info.setValue("depth", 2), info.setValue("depth", 3)) == (True, False)
    builder.aiOnnx.relu([x], popart.DebugContext(info, "act"))
    popart.closePoplarDebugInfo()
    first, second = json.loads((tmp_path / "debug.json").read_text())["contexts"]
    assert first == {"id": info.getId(), "layer": "app", "name": "block", "location": "net.py:7", "depth": 2}
    assert (second["name"], second["outputs"]) == ("block/act", ["Relu:0"])


def test_supported_and_unsupported_ops():
    conv, strings = (popart.OperatorIdentifier("ai.onnx", *op) for op in [("Conv", 11), ("StringNormalizer", 10)])
    gather = popart.OperatorIdentifier("ai.graphcore", "ReplicatedAllGather", 1)
    assert {conv, strings, gather} & set(popart.getSupportedOperations(False)) == {conv}
    assert {conv, strings, gather} & set(popart.getSupportedOperations(True)) == {conv, gather}
    assert {conv, strings} & set(popart.getUnsupportedOperations(11)) == {strings}
    definition = popart.getSupportedOperationsDefinition(False)[conv]
    assert isinstance(definition, popart.OpDefinition) and "strides" in definition.attributes
    assert [x.name for x in (*definition.inputs, *definition.outputs)] == ["X", "W", "B", "Y"]
    assert popart.DataType.FLOAT16 in definition.inputs[0].supportedTensors
