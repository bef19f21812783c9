"""Weights stay out of the parsed model, and a model too large for one file gets a data file. The limits are lowered."""

import gc
import os
import weakref

import numpy as np
import onnx
import pytest

import popart
from popart._session.model_file import Checkpoint
from poprep.host.weightless import without_weights
from poprep.onnx import external, writing
from poprep.onnx.files import read_model
from poprep.onnx.importer import ImportSettings
from poprep.onnx.model import import_model
from poprep.onnx.writing import serialise
from tests.frontends.popart.sessions import prepared, run
from tests.poprep.onnx.text_models import parse

W = np.arange(4096, dtype=np.float32)
ONES = np.ones_like(W)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(external, "LARGE_BYTES", 8192)
    monkeypatch.setattr(writing, "LARGEST_MODEL", 8192)


def model(weight=W):
    proto = parse("g (float[4096] x) => (float loss) { y = Mul(x, w) loss = ReduceSum<keepdims = 0>(y) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    proto.graph.initializer[0].metadata_props.add(key="author", value="me")
    return proto


def exported(folder):
    onnx.save(model(), folder / "model.onnx", save_as_external_data=True, location="exported.data")
    return folder / "model.onnx"


def trained(source):
    session = prepared(None, ["loss"], loss="loss", model=source)
    run(session, x=ONES)
    return session


def saved_weight(path):
    (weight,) = onnx.load(path).graph.initializer
    assert [entry.value for entry in weight.metadata_props if entry.key == "author"] == ["me"]
    return onnx.numpy_helper.to_array(weight)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int64, np.uint8])
@pytest.mark.parametrize("raw", [True, False])
def test_there_is_one_read_only_array_for_each_initializer(dtype, raw):
    proto, weight = model(), (np.arange(8192) % 200).astype(dtype)
    type = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
    proto.graph.initializer.append(onnx.helper.make_tensor("v", type, [8192], weight.tobytes() if raw else weight, raw))
    checkpoint = Checkpoint(proto.SerializeToString())
    array = checkpoint.initializers()["v"]
    assert checkpoint.proto.ByteSize() < 1000
    assert array is checkpoint.initializers()["v"] and array.flags.aligned and not array.flags.writeable
    np.testing.assert_array_equal(array, weight, strict=True)


@pytest.mark.slow
def test_a_variable_starts_from_that_array_until_it_is_released():
    checkpoint = Checkpoint(model())
    first = weakref.ref(checkpoint.initializers()["w"])
    assert import_model(checkpoint.proto, ImportSettings(training=True)).tensors["w"].data is first()
    checkpoint.release(["w"])
    gc.collect()
    assert first() is None


def test_a_model_is_written_as_protobuf_would(tmp_path):
    writing.write_model(model(), tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == model().SerializeToString()


def test_a_model_file_may_be_overwritten_under_a_session(tmp_path):
    onnx.save(model(), path := tmp_path / "model.onnx")
    session = prepared(None, ["y"], model=path)
    path.write_bytes(model(-W).SerializeToString())
    np.testing.assert_array_equal(run(session, x=ONES)["y"], W)


@pytest.mark.parametrize("contents", [(-W).tobytes(), b""], ids=["overwritten", "emptied"])
@pytest.mark.parametrize("by_builder", [False, True])
def test_a_large_data_file_may_change_under_a_session(tmp_path, low_limits, contents, by_builder):
    data, path = tmp_path / "exported.data", tmp_path / "model.onnx"
    if by_builder:
        builder = popart.Builder(model().SerializeToString())
        builder.saveInitializersExternally(["w"], data)
        path.write_bytes(builder.getModelProto())
    else:
        exported(tmp_path)
    session = prepared(None, ["y"], model=path)
    data.write_bytes(contents)
    np.testing.assert_array_equal(run(session, x=ONES)["y"], W)


def test_a_builder_refuses_borrowed_data_that_has_changed(tmp_path, low_limits):
    path = exported(tmp_path)
    os.utime(tmp_path / "exported.data", (0, 0))
    builder = popart.Builder(path)
    (-W).tofile(tmp_path / "exported.data")
    with pytest.raises(popart.popart_exception, match="has changed since its model was opened"):
        prepared(builder, ["y"])


def test_a_renamed_model_keeps_its_data_file_and_a_private_one_stays_private(tmp_path, low_limits):
    session, path = trained(model().SerializeToString()), tmp_path / "model.onnx"
    session.modelToHost(path)
    path.rename(tmp_path / "best.onnx")
    before = set(tmp_path.iterdir())
    path.touch(0o600)
    run(session, x=ONES)
    session.modelToHost(path)
    np.testing.assert_array_equal(saved_weight(tmp_path / "best.onnx"), W - 1)
    assert [file.stat().st_mode & 0o777 for file in set(tmp_path.iterdir()) - before] == [0o600] * 2


def test_a_large_data_file_is_never_written(tmp_path, low_limits):
    path = exported(tmp_path)
    builder = popart.Builder(path)
    builder.saveModelProto(tmp_path / "copy.onnx")
    for source in (path, builder.getModelProto(), tmp_path / "copy.onnx"):
        trained(source).modelToHost(tmp_path / "trained.onnx")
        np.testing.assert_array_equal(saved_weight(tmp_path / "trained.onnx"), W - 1)
    np.testing.assert_array_equal(saved_weight(path), W)
    np.testing.assert_array_equal(saved_weight(tmp_path / "copy.onnx"), W)


def test_a_model_over_the_limit_keeps_one_data_file_and_can_replace_itself(tmp_path, low_limits):
    trained(model().SerializeToString()).modelToHost(path := tmp_path / "model.onnx")
    session = trained(path)
    session.modelToHost(path)
    assert path.stat().st_size < 1000 and len(list(tmp_path.iterdir())) == 2
    np.testing.assert_array_equal(saved_weight(path), W - 2)
    np.testing.assert_array_equal(run(session, x=ONES)["loss"], (W - 2).sum())


def test_a_failed_save_leaves_the_old_pair_of_files(tmp_path, low_limits):
    (path := tmp_path / "folder.onnx").mkdir()
    with pytest.raises(popart.popart_exception, match=r"folder\.onnx"):
        trained(model().SerializeToString()).modelToHost(path)
    assert list(tmp_path.iterdir()) == [path]


def test_borrowed_data_that_fits_goes_into_the_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(external, "LARGE_BYTES", 8192)
    proto = read_model(exported(tmp_path))
    assert external.is_borrowed(proto.graph.initializer[0])
    (weight,) = onnx.ModelProto.FromString(serialise(proto)).graph.initializer
    assert weight.raw_data == W.tobytes()


def test_a_model_imports_without_its_data_file(tmp_path):
    path = exported(tmp_path)
    (tmp_path / "exported.data").unlink()
    with without_weights():
        checkpoint = Checkpoint(popart.Builder(path).getModelProto())
        weight = import_model(checkpoint.proto, ImportSettings(training=True)).tensors["w"]
    assert weight.variable and (weight.data.shape, weight.data.strides) == ((4096,), (0,))
    with pytest.raises(popart.popart_exception, match="doesn't exist"):
        Checkpoint(path)


def test_absent_data_cannot_decide_a_shape():
    proto = parse("g (float[2] x) => (float[2] y) <int64[1] shape = {2}> { y = Reshape(x, shape) }")
    external.point_to(proto.graph.initializer[0], "absent.data", 0, 8)
    with without_weights(), pytest.raises(popart.popart_exception, match=r"\['shape'\] decide shapes"):
        import_model(read_model(proto), ImportSettings())
