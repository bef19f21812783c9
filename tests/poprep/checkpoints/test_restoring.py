"""What `load_checkpoint` takes besides a checkpoint of the very same session."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import popart
import poprep
import popxl
from tests.frontends.popart.sessions import floats, run
from tests.poprep.checkpoints.sessions import (
    as_bytes,
    grouped,
    holding,
    make,
    mlp,
    on_device,
    ready,
    steps,
    trained,
    two_factors,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WEIGHTS = ("w1", "w2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


def weights_of(session):
    return {name: on_device(session)[name] for name in WEIGHTS}


def momentum():
    settings = {"defaultLearningRate": (0.01, True), "defaultMomentum": (0.9, True)}
    return popart.SGD(settings, accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate)


def rms_prop():
    return popart.Adaptive({"defaultLearningRate": (0.01, True)}, popart.AdaptiveMode.RMSProp)


def test_another_optimizers_state_is_refused_or_left_out(path):
    saved, session = trained(path, optimizer=momentum), ready(make(optimizer=rms_prop))
    fresh = on_device(session)
    with pytest.raises(
        popart.popart_exception, match=r"(?s)state of SGD, but the optimizer is RMSProp.*only='weights'"
    ):
        poprep.load_checkpoint(session, path)
    assert on_device(session) == fresh
    with pytest.warns(UserWarning, match="'Accl1___w1' is state of SGD"):
        poprep.load_checkpoint(session, path, strict=False)
    assert weights_of(session) == weights_of(saved)
    assert on_device(session)["Accl1___w1"] == fresh["Accl1___w1"]


def test_only_leaves_the_rest_of_the_session_alone(path):
    saved, session = trained(path), ready(make(mlp(seed=1)), seed=3)
    fresh = on_device(session)
    poprep.load_checkpoint(session, path, only="weights")
    assert on_device(session) == fresh | weights_of(saved)

    session = ready(make(mlp(seed=1)), seed=3)
    poprep.load_checkpoint(session, path, only=["*1"])
    assert on_device(session) == fresh | {name: x for name, x in on_device(saved).items() if name.endswith("w1")}


@pytest.mark.parametrize("rename", [{"w2": None}, {"w1": "w1"}.get])
def test_a_rename_to_none_drops_a_weight_and_its_state(path, rename):
    saved, session = trained(path), make(mlp(seed=1, shapes={"w1": (5, 7)}))
    poprep.load_checkpoint(session, path, rename=rename)
    assert on_device(session) == {name: x for name, x in on_device(saved).items() if "w2" not in name}


@pytest.mark.parametrize("form", ["mapping", "npz", "safetensors", "onnx", "written"])
def test_weights_load_from_every_kind_of_source(tmp_path, form):
    other = ready(make(mlp(seed=1)))
    poprep.save_checkpoint(other, tmp_path / "other.h5")
    source = weights = {name: poprep.read_checkpoint(tmp_path / "other.h5")[name] for name in WEIGHTS}
    if form != "mapping":
        source = tmp_path / f"weights.{form}"
        {
            "npz": lambda: np.savez(source, **weights),
            "safetensors": lambda: safetensors.numpy.save_file(weights, source),
            "onnx": lambda: source.write_bytes(mlp(seed=1)[0]),
            "written": lambda: poprep.write_checkpoint(source, weights),
        }[form]()
    session = ready(make())
    with pytest.raises(popart.popart_exception, match=r"(?s)'Step___w1' is only in the session.*only='weights'"):
        poprep.load_checkpoint(session, source)
    poprep.load_checkpoint(session, source, only="weights")
    assert steps(session, 0, 2) == steps(other, 0, 2)
    assert as_bytes(weights) == {
        name: as_bytes(poprep.read_checkpoint(tmp_path / "other.h5"))[name] for name in WEIGHTS
    }


def test_cast_converts_and_an_overflow_changes_nothing():
    session, variables = holding({"a": np.zeros(2, np.float32), "b": np.zeros(2, np.float16)})
    given = {"a": np.array([1.5, -2], ml_dtypes.bfloat16), "b": np.array([0.1, 1e5])}
    with pytest.raises(popart.popart_exception, match=r"(?s)'a' is bfloat16\[2\] in the file.*cast=True"):
        poprep.load_checkpoint(session, given)
    with pytest.raises(popart.popart_exception, match="Cannot cast 'b' from float64 to float16"):
        poprep.load_checkpoint(session, given, cast=True)
    assert session.get_tensor_data(variables["a"]).tolist() == [0, 0]
    poprep.load_checkpoint(session, given | {"b": np.array([0.1, 3])}, cast=True)
    assert [session.get_tensor_data(x).tolist() for x in variables.values()] == [[1.5, -2], [np.float16(0.1), 3]]


@pytest.mark.parametrize(("was_frozen", "is_frozen"), [(False, True), (True, True), (True, False)])
def test_a_frozen_weight_is_saved_and_restored(path, was_frozen, is_frozen):
    saved, y = two_factors(was_frozen, first=(3, 4))
    run(saved, x=floats(1, 1))
    poprep.save_checkpoint(saved, path)
    session, _ = two_factors(is_frozen)
    run(session, x=floats(1, 1))
    poprep.load_checkpoint(session, path, only=None if is_frozen else "weights")
    poprep.save_checkpoint(session, again := path.with_name("again.h5"))
    assert run(session, x=floats(1, 1))[y].tolist() == run(saved, x=floats(1, 1))[y].tolist()
    assert poprep.read_checkpoint(again)["w"].tolist() == poprep.read_checkpoint(path)["w"].tolist()


def seeded(groups):
    ir = popxl.Ir(2 * groups)
    with ir.main_graph:
        seeds = popxl.create_seeds(groups, replicas=groups)
        seed = popxl.variable(seeds, popxl.uint32, "seed", replica_grouping=ir.replica_grouping(group_size=2))
        seed += 1
    return popxl.Session(ir), seed


def test_seeds_of_other_groups_are_kept_or_derived(path):
    saved, seed = seeded(2)
    poprep.save_checkpoint(saved, path)
    expected, found = saved.get_tensor_data(seed).tolist(), []
    for groups, message in ((1, "others are left out"), (4, "missing ones are derived"), (4, "derived")):
        session, seed = seeded(groups)
        with pytest.warns(UserWarning, match=f"'seed' for 2 replica groups.*{message}"):
            poprep.load_checkpoint(session, path)
        found.append(session.get_tensor_data(seed).tolist())
    assert (found[0], found[1][:2], found[2]) == (expected[0], expected, found[1])
    assert len(set(map(tuple, found[1]))) == 4


def test_a_bool_is_not_taken_for_a_step(tmp_path):
    manager, session = poprep.CheckpointManager(tmp_path, 3), holding({"w": np.float32(1)})[0]
    manager.save(session, 0)
    with pytest.raises(TypeError, match="strict=False"):
        manager.restore(session, False)


def test_a_pair_of_counters_is_not_taken_for_a_seed(path):
    poprep.save_checkpoint(grouped(np.uint32([[1, 2], [3, 4]]), 2)[0], path)
    with pytest.raises(popart.popart_exception, match="2 replica groups in the file and 4 in the session"):
        poprep.load_checkpoint(grouped(np.zeros((4, 2), np.uint32), 4)[0], path)
