import numpy as np
import onnx
import pytest

import popart
from tests.frontends.popart.sessions import floats, prepared, run, scaling
from tests.poprep.onnx.text_models import parse


def transformed(builder, method, *arguments):
    transformer = popart.GraphTransformer(builder.getModelProto())
    getattr(transformer, method)(*arguments)
    return popart.Builder(transformer.getModelProto())


@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("convertFloatsToHalfs", "float32", "float16"),
        ("convertDoublesToFloats", "float64", "float32"),
        ("convertDoublesToHalfs", "float64", "float16"),
        ("convertBFloats16ToFloat32", "bfloat16", "float32"),
        *((f"convert{name.upper()}ToINT32", name, "int32") for name in ("int8", "int16", "int64", "uint8", "uint16")),
    ],
)
def test_a_conversion_reaches_inputs_weights_constants_and_casts(method, old, new):
    builder = popart.Builder()
    ops, three = builder.aiOnnx, np.array([3], old)
    terms = [builder.addInputTensor(old, [1], "x"), builder.addInitializedInputTensor(three), ops.constant(three)]
    y = ops.concat([*terms, ops.cast([ops.constant(np.array([True]))], old)], 0)
    result = run(prepared(transformed(builder, method), [y]), x=np.array([2], new))[y]
    assert (result.dtype, result.tolist()) == (new, [2, 3, 3, 1])


def test_values_that_do_not_fit():
    builder = popart.Builder()
    mask, big = builder.aiOnnx.constant(floats(-3e38, -np.inf)), builder.aiOnnx.constant(np.array([2**40]))
    with pytest.raises(popart.popart_exception, match="holds 1099511627776"):
        transformed(builder, "convertINT64ToINT32")
    anchors = run(
        prepared(transformed(transformed(builder, "convertINT64ToINT32", True), "convertFloatsToHalfs"), [mask, big])
    )
    assert (anchors[mask].tolist(), anchors[big].tolist()) == ([-65504, -np.inf], [2**31 - 1])


def test_initializers_become_constants_and_unused_inputs_go():
    builder, y, _ = scaling()
    builder.addInitializedInputTensor(np.array([1]), "count")
    builder.addInputTensor("FLOAT", [1], "spare")
    assert transformed(builder, "removeUnusedInputs").getInputTensorIds() == ["x", "w"]
    assert transformed(builder, "convertAllFixedPointInitializersToConstants").getTrainableTensorIds() == ["w"]
    fixed = transformed(builder, "convertInitializersToConstants", ["w"])
    assert fixed.getTrainableTensorIds() == ["count"]
    assert run(prepared(fixed, [y]), x=floats(3, 4))[y].tolist() == [3, 8]


@pytest.mark.parametrize("opset", [9, 15])
def test_prepared_batch_norm_uses_the_batchs_statistics(opset):
    builder = popart.Builder(opsets={"ai.onnx": opset})
    x = builder.addInputTensor("FLOAT", [2, 1, 1], "x")
    (y,) = builder.aiOnnx.batchnormalization(
        [x, *(builder.addInitializedInputTensor(floats(v)) for v in (1, 0, 0, 1))], 1
    )
    loss = builder.aiGraphcore.identityloss([y])
    session = prepared(transformed(builder, "prepareNodesForTraining"), [y], loss=loss)
    np.testing.assert_allclose(run(session, x=floats(4, 8))[y], [[[-1]], [[1]]], rtol=1e-5)


def test_saving_externally_appends_to_the_file(tmp_path):
    builder, y, _ = scaling()
    builder.addInitializedInputTensor(floats(7), "other")
    builder.saveInitializersExternally(["other"], tmp_path / "data")
    moved = transformed(builder, "saveInitializersExternally", ["w"], tmp_path / "data")
    assert np.fromfile(tmp_path / "data", np.float32).tolist() == [7, 1, 2]
    assert not any(tensor.float_data for tensor in onnx.load_from_string(moved.getModelProto()).graph.initializer)
    assert run(prepared(moved, [y]), x=floats(3, 4))[y].tolist() == [3, 8]


def calling(body):
    function = f'<domain: "own", opset_import: ["": 17]> F (a) => (b) {{ {body} }}'
    return popart.GraphTransformer(parse("g (float[2,1] x) => (float[2,1] y) { y = own.F(x) }", functions=function))


def test_a_conversion_reaches_a_models_functions():
    transformer = calling("c = Constant <value = float {3}> () d = Cast <to = 1> (a) b = Add(c, d)")
    transformer.convertFloatsToHalfs()
    y = run(prepared(None, ["y"], model=transformer.getModelProto()), x=np.float16([1, 2]))["y"]
    assert (y.dtype, y.tolist()) == (np.float16, [[4], [5]])


def test_a_batch_norm_in_a_function_is_prepared_for_training():
    constants = "one = Constant <value = float[1] {1}> () zero = Constant <value = float[1] {0}> ()"
    transformer = calling(f"{constants} b = BatchNormalization(a, one, zero, zero, one)")
    transformer.prepareNodesForTraining()
    y = run(prepared(None, ["y"], model=transformer.getModelProto()), x=floats(10, 20))["y"]
    np.testing.assert_allclose(y, [[-1], [1]], rtol=1e-5)
