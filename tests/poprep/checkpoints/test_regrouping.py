"""Restoring at another tensor-parallel size."""

import itertools

import numpy as np
import pytest

import popart
import poprep
from poprep.files.container import pieces
from tests.frontends.popart.sessions import ipus, options, run
from tests.poprep.checkpoints.sessions import adam, cut, grouped

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

AXES = {"*.up": 1, "*.down": 0}


def tensor_parallel(size, seed=0):
    """A two-layer block whose hidden units are cut over `size` replicas, with a bias that all of them share."""
    rng, builder = np.random.default_rng(seed), popart.Builder()
    each_its_own = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, 1))

    def weight(name, shape, axis):
        value = cut(rng.uniform(-1, 1, shape).astype(np.float32), size, axis)
        return builder.addInitializedInputTensor(value, each_its_own, name)

    hidden = builder.aiOnnx.matmul([builder.addInputTensor("FLOAT", [4, 5], "x"), weight("mlp.up", (5, 16), 1)])
    part = builder.aiOnnx.matmul([builder.aiOnnx.tanh([hidden]), weight("mlp.down", (16, 3), 0)])
    bias = builder.addInitializedInputTensor(rng.uniform(-1, 1, 3).astype(np.float32), "bias")
    y = builder.aiOnnx.add([builder.aiGraphcore.replicatedallreduce([part]), bias])
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.mul([y, y])], 1 / size)  # Each replica has all of the loss.
    flow, device = popart.DataFlow(1, [y]), ipus(size)
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, adam(), device, userOptions=options(size))
    session.prepareDevice()
    session.weightsFromHost()
    return session


def outputs(session, size, steps):
    batches = [np.random.default_rng(step).standard_normal((4, 5), np.float32) for step in steps]
    results = [run(session, x=np.stack([x] * size)) for x in batches]
    return np.array([y.reshape(size, 4, 3)[0] for anchors in results for y in anchors.values()])


@pytest.mark.parametrize("size", [2, 8])
def test_four_way_training_with_adam_resumes_at_another_size(tmp_path, size):
    unbroken, path = tensor_parallel(4), tmp_path / "state.h5"
    outputs(unbroken, 4, range(5))
    poprep.save_checkpoint(unbroken, path)
    expected = outputs(unbroken, 4, range(5, 15))

    session = tensor_parallel(size, seed=1)
    with pytest.raises(popart.popart_exception, match=r"(?s)'mlp.up' has 4 replica groups.*pass regroup="):
        poprep.load_checkpoint(session, path)
    poprep.load_checkpoint(session, path, regroup=AXES)
    np.testing.assert_allclose(outputs(session, size, range(5, 15)), expected, atol=1e-5)

    forgetful = tensor_parallel(size, seed=1)
    poprep.load_checkpoint(forgetful, path, only="weights", regroup=AXES)
    assert np.abs(outputs(forgetful, size, range(5, 15)) - expected).max() > 1e-2


@pytest.mark.parametrize("piece_bytes", [20, 200, 1 << 23])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_groups_are_joined_and_cut_as_numpy_does(tmp_path, monkeypatch, axis, piece_bytes):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    whole, path = np.arange(6**3, dtype=np.float32).reshape(6, 6, 6), tmp_path / "state.h5"
    for (before, after), shards in zip(itertools.permutations([1, 2, 3], 2), itertools.cycle([1, 5, 2])):
        poprep.save_checkpoint(grouped(cut(whole, before, axis), before, 7 - shards)[0], path)
        session, v = grouped(0 * cut(whole, after, axis), after, shards)
        poprep.load_checkpoint(session, path, regroup={"v": axis})
        with session:
            session.run()
        np.testing.assert_array_equal(session.get_tensor_data(v), cut(whole, after, axis), strict=True)


def test_a_tensor_of_another_format_is_one_group_unless_it_has_a_group_axis():
    whole = np.arange(24, dtype=np.float32).reshape(3, 8)
    for given in (whole, cut(whole, 2, 1)):
        session, v = grouped(0 * cut(whole, 4, 1), 4)
        poprep.load_checkpoint(session, {"v": given}, regroup={"*": 1})
        np.testing.assert_array_equal(session.get_tensor_data(v), cut(whole, 4, 1))


def test_equal_groups_are_repeated_and_a_wrong_axis_is_refused():
    session, v = grouped(np.zeros((4, 2, 2), np.float32), 4)
    poprep.load_checkpoint(session, {"v": np.float32([[[1, 2], [3, 4]]] * 2)}, regroup={"v": None})
    assert session.get_tensor_data(v).tolist() == [[[1, 2], [3, 4]]] * 4
    for given, axis, message in [
        (np.arange(8).reshape(2, 2, 2), None, "groups are not equal"),
        (np.ones((2, 8)), 0, "not one tensor cut along axis 0"),
        (np.ones((2, 8)), 2, "not one tensor cut along axis 2"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            poprep.load_checkpoint(session, {"v": np.float32(given)}, regroup={"v": axis})
    with pytest.raises(TypeError, match="regroup maps names or patterns to axes"):
        poprep.load_checkpoint(session, {"v": np.ones((2, 8), np.float32)}, regroup=["v"])
