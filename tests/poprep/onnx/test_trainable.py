"""Which initializers learn. The exporter's notes are written by hand here; `tests/models` has real exports."""

import numpy as np
import onnx
import pytest

import popart
import poprep
from tests.frontends.popart.sessions import floats, on_device, prepared, run
from tests.poprep.onnx.text_models import parse

KIND, FOLDED = "pkg.torch.export.graph_signature.InputSpec.kind", "pkg.onnxscript.optimizer.folded_from"
NAMES = ["net.w", "net.b", "freq", "val_1", "val_2", "val_3"]


def exported(freq="BUFFER"):
    """The loss is the sum of the initializers, so that each has the gradient 1."""
    stored = ", ".join(f"float[1] n{i} = {{{i}}}" for i in range(len(NAMES)))
    model = parse(f"g (float[1] x) => (float[1] loss) <{stored}> {{ loss = Sum(x, n0, n1, n2, n3, n4, n5) }}")
    graph = model.graph
    for tensor, name in zip(graph.initializer, NAMES):
        tensor.name = name
    graph.node[0].input[1:] = NAMES
    graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes")
    signature = "p_t: PARAMETER target='net.t'"
    graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    notes = [(KIND, "PARAMETER"), (KIND, "PARAMETER"), (KIND, freq), (FOLDED, "['net.t']"), (FOLDED, "['freq']")]
    for name, (key, value) in zip(NAMES, notes):
        graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    return popart.Builder(model.SerializeToString())


def learned(builder, folder, loss="loss", **options):
    session = prepared(builder, [loss], loss=loss, **options)
    run(session, x=floats(1))
    session.modelToHost(str(folder / "trained.onnx"))
    before, after = onnx.load_from_string(builder.getModelProto()), onnx.load(folder / "trained.onnx")
    pairs, values = zip(before.graph.initializer, after.graph.initializer), onnx.numpy_helper.to_array
    return [old.name for old, new in pairs if not np.array_equal(values(old), values(new))]


def test_only_an_exports_parameters_learn_even_if_they_were_renamed(tmp_path):
    builder = exported()
    assert learned(builder, tmp_path) == builder.getTrainableTensorIds() == ["net.w", "net.b", "val_1"]


def test_a_buffer_can_be_written_and_is_in_checkpoints(tmp_path):
    session = prepared(exported(), ["loss"], loss="loss")
    session.writeWeights(popart.PyWeightsIO({"freq": floats(102)}))
    session.weightsFromHost()
    assert run(session, x=floats(0))["loss"] == 115
    poprep.save_checkpoint(session, tmp_path / "state.h5")
    assert poprep.read_checkpoint(tmp_path / "state.h5")["freq"] == 102


def test_a_weight_that_is_added_to_an_export_learns(tmp_path):
    builder = exported()
    loss = builder.aiOnnx.add(["loss", builder.addInitializedInputTensor(floats(1), "head")])
    assert learned(builder, tmp_path, loss) == ["net.w", "net.b", "val_1", "head"]


@pytest.mark.parametrize(
    ("method", "ids", "expected"),
    [
        ("freezeInitializers", ["net.*"], ["val_1"]),
        ("trainOnlyInitializers", ["*.b"], ["net.b"]),
        ("trainOnlyInitializers", ["val_*"], ["val_1"]),
        ("trainOnlyInitializers", ["val_3", "freq"], ["freq", "val_3"]),
        ("trainOnlyInitializers", [], []),
    ],
)
def test_the_user_chooses_by_name_or_pattern(method, ids, expected, tmp_path):
    builder = exported()
    getattr(builder, method)(ids)
    reopened = popart.Builder(builder.getModelProto())
    assert learned(reopened, tmp_path) == builder.getTrainableTensorIds() == expected


@pytest.mark.parametrize("method", ["freezeInitializers", "trainOnlyInitializers"])
def test_a_pattern_that_matches_nothing_changes_nothing(method):
    builder = exported()
    with pytest.raises(popart.popart_exception, match=r"'head\.\*' is not an initializer, and matches none"):
        getattr(builder, method)(["net.w", "head.*"])
    assert builder.getTrainableTensorIds() == ["net.w", "net.b", "val_1"]


def test_running_statistics_move_while_only_other_weights_learn():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 1, 1], "x")
    given = [builder.addInitializedInputTensor(floats(1), name) for name in ("scale", "bias", "mean", "var")]
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.batchnormalization([x, *given], 5, momentum=0.5)[0]], 1.0)
    builder.trainOnlyInitializers(["bias"])
    session = prepared(builder, [loss], loss=loss)
    run(session, x=floats(3, 3))
    assert [on_device(session, name) for name in given] == [[1], [0], [2], [0.5]]


@pytest.mark.parametrize("power", ["Pow(h, two)", "Pow(h, cast)"])
def test_an_exponent_does_not_learn_in_a_model_with_no_notes(power, tmp_path):
    model = parse(f"""g (float[1] x) => (float[1] loss) <float[1] w = {{3}}, float two = {{2}}>
        {{ h = Mul(x, w) cast = CastLike(two, x) loss = {power} }}""")
    assert learned(popart.Builder(model.SerializeToString()), tmp_path) == ["w"]


def test_a_builders_exponent_learns_as_in_popart(tmp_path):
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [1], "x"), builder.addInitializedInputTensor(floats(3), "w")
    loss = builder.aiOnnx.pow([builder.aiOnnx.mul([x, w]), builder.addInitializedInputTensor(floats(2), "two")])
    assert learned(builder, tmp_path, loss) == ["w", "two"]
