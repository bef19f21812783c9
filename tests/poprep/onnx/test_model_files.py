import re

import numpy as np
import onnx
import pytest

import popart
from poprep.onnx import external
from poprep.onnx.files import read_model
from poprep.onnx.tensors import to_array
from poprep.onnx.writing import serialise
from tests.frontends.popart.sessions import floats, prepared, run, scaling
from tests.poprep.onnx.text_models import parse

MODEL = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"


def refusal(path):
    with pytest.raises(popart.popart_exception, match=re.escape(str(path))) as caught:
        popart.InferenceSession(str(path), popart.DataFlow(1, ["y"]), popart.DeviceManager().createCpuDevice())
    return str(caught.value)


def save_with_data_in(path, location):
    model = parse(MODEL)
    external.point_to(model.graph.initializer[0], str(location), 0, 8)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "hold no graph"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (parse("g (float[1] x) => (float[1] y) { y = Add(x, z) z = Neg(y) }").SerializeToString(), "cycle.*'y'.*'z'"),
        (parse("g (float[1] x) => (float[1] y) { y = Neg(x) y = Abs(x) }").SerializeToString(), "Two nodes produce"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    assert re.search(cause, refusal(tmp_path / "model.onnx"))


def test_a_file_cut_anywhere_is_refused():
    model = parse(MODEL)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(popart.popart_exception, match="truncated"):
            read_model(data[:length])


@pytest.mark.parametrize("location", ["../data", "{root}/data", "link"])
def test_external_data_may_not_leave_the_models_folder(location, tmp_path):
    floats(3, 4).tofile(tmp_path / "data")
    path = save_with_data_in(tmp_path / "inner" / "model.onnx", location.format(root=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "data")
    assert "lies outside the model's folder" in refusal(path)


def save_with_a_functions_data_in(path, location, is_default):
    constant = "<k: tensor = float[2] {0, 0}> (a) => (b) { c = Constant <value: tensor = @k> ()"
    constant = constant if is_default else "(a) => (b) { c = Constant <value = float[2] {0, 0}> ()"
    function = f'<domain: "own", opset_import: ["": 17]> Shift {constant} b = Add(a, c) }}'
    model = parse("g (float[2] x) => (float[2] y) { y = own.Shift(x) }", functions=function)
    (shift,) = model.functions
    external.point_to((shift.attribute_proto if is_default else shift.node[0].attribute)[0].t, location, 0, 8)
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("is_default", [False, True])
def test_a_functions_data_is_read_from_beside_the_model(is_default, tmp_path, monkeypatch):
    path = save_with_a_functions_data_in(tmp_path / "inner" / "model.onnx", "data", is_default)
    floats(3, 4).tofile(path.parent / "data")
    floats(100, 200).tofile(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert run(prepared(None, ["y"], model=path), x=floats(1, 1))["y"].tolist() == [4, 5]

    monkeypatch.setattr(external, "LARGE_BYTES", 1)  # The data is then borrowed, until the model is written.
    written = serialise(read_model(path))
    (path.parent / "data").unlink()
    assert run(prepared(None, ["y"], model=written), x=floats(1, 1))["y"].tolist() == [4, 5]


@pytest.mark.parametrize("is_default", [False, True])
def test_a_functions_data_may_not_leave_the_models_folder(is_default, tmp_path):
    floats(3, 4).tofile(tmp_path / "data")
    path = save_with_a_functions_data_in(tmp_path / "inner" / "model.onnx", str(tmp_path / "data"), is_default)
    assert "lies outside the model's folder" in refusal(path)


def test_external_data_must_be_whole(tmp_path):
    path = save_with_data_in(tmp_path / "model.onnx", "data")
    assert "doesn't exist" in refusal(path)
    floats(3).tofile(tmp_path / "data")
    assert "has 4 bytes, but tensor 'w' lies at 0 to 8" in refusal(path)


def test_an_exporters_data_is_read_from_beside_the_model_even_through_a_caches_links(tmp_path):
    blob = save_with_data_in(tmp_path / "blobs" / "a", "model.data")
    floats(3, 4).tofile(tmp_path / "blobs" / "b")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.onnx").symlink_to(blob)
    (tmp_path / "snapshot" / "model.data").symlink_to(tmp_path / "blobs" / "b")
    (weight,) = read_model(tmp_path / "snapshot" / "model.onnx").graph.initializer
    assert onnx.numpy_helper.to_array(weight).tolist() == [3, 4]


def test_a_builders_data_stays_external_and_is_found_from_another_directory(tmp_path, monkeypatch):
    builder = scaling()[0]
    monkeypatch.chdir(tmp_path)
    builder.saveInitializersExternally(["w"], "data")
    builder.saveModelProto("model.onnx")
    monkeypatch.chdir(tmp_path.parent)
    (weight,) = read_model(tmp_path / "model.onnx").graph.initializer
    assert external.is_external(weight)
    np.testing.assert_array_equal(to_array(weight), [1, 2])


@pytest.mark.parametrize("is_absolute", [False, True])
def test_saving_a_model_away_from_its_data_warns_and_its_bytes_still_open(is_absolute, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "epoch").mkdir()
    builder = popart.Builder()
    builder.addInitializedInputTensor(np.float32([1, 2]), "w")
    builder.saveInitializersExternally(["w"], tmp_path / "data" if is_absolute else "data")
    builder.saveModelProto("model.onnx")
    assert not caplog.records
    builder.saveModelProto("epoch/model.onnx")
    assert "Pass the model's bytes instead" in caplog.text
    with pytest.raises(popart.popart_exception, match="Keep a model and its data files together"):
        popart.Builder("epoch/model.onnx")
    assert popart.Builder((tmp_path / "epoch/model.onnx").read_bytes()).getTensorShape("w") == [2]
