import shutil
import subprocess
import sys
import tracemalloc
from urllib.parse import unquote

import h5py
import numpy as np
import pytest

import popart
import poprep
import popxl
from poprep.testing import replica_values
from tests.poprep.checkpoints.sessions import (
    adam,
    as_bytes,
    counting,
    holding,
    make,
    mlp,
    on_device,
    ready,
    steps,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SEED = "randomSeed___fromHost"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


def test_a_checkpoint_holds_the_state_of_the_device_for_plain_h5py(path):
    session = trained(path, replicas=4, shard=True)
    with h5py.File(path) as file:
        found = {unquote(name): dataset[...] for name, dataset in file["variables"].items()}
    state = {f"{prefix}___{name}" for prefix in ("Accl1", "Accl2", "Step") for name in ("w1", "w2")}
    assert set(found) == {"w1", "w2", SEED} | state
    assert (found["Accl1___w1"].shape, found["Step___w1"].tolist(), found[SEED].tolist()) == ((5, 7), 2, [15, 2])
    assert as_bytes(found) == as_bytes(poprep.read_checkpoint(path)) == on_device(session)


@pytest.mark.parametrize("replicas", [1, 2, 8])
def test_state_sharded_over_four_replicas_loads_on_other_counts(path, replicas):
    saved = trained(path, replicas=4, shard=True)
    session = make(mlp(seed=1), replicas=replicas, shard=True)
    poprep.load_checkpoint(session, path)
    assert session._core.program.variables["Accl1___w1"].shards == replicas
    assert on_device(session) == on_device(saved)
    steps(session, 2, 1)
    assert session._core.weights_to_host()["Step___w1"] == 3


def test_another_sharding_carries_on_with_the_same_bits(path):
    saved, session = trained(path, replicas=4, shard=True), make(mlp(seed=1), replicas=4)
    poprep.load_checkpoint(session, path)
    assert steps(session, 2, 3) == steps(saved, 2, 3)


def test_the_loss_scale_and_the_rounding_state_carry_on(path):
    scaling = popart.AutomaticLossScalingSettings(True, updatePeriod=3)
    arguments = {"model": mlp(dtype=np.float16), "optimizer": adam(lossScaling=(2.0, False)), "replicas": 2}
    arguments |= {"enableStochasticRounding": True, "automaticLossScalingSettings": scaling}
    arguments |= {"enableGradientAccumulation": True, "accumulationFactor": 2}
    saved, session = trained(path, **arguments), ready(make(**arguments), seed=99)
    poprep.load_checkpoint(session, path)
    assert poprep.read_checkpoint(path)["lossScaleUpdateFactor"] == 2
    assert steps(session, 2, 4) == steps(saved, 2, 4)
    assert on_device(session) == on_device(saved)


def test_saving_disturbs_neither_training_nor_the_host(path):
    saved, undisturbed = trained(path), ready(make())
    steps(undisturbed, 0, 2)
    assert steps(saved, 2, 1) == steps(undisturbed, 2, 1)
    assert as_bytes(saved._core.host) == as_bytes(undisturbed._core.host)


def test_training_after_a_load_leaves_the_loaded_values_on_the_host(path):
    trained(path)
    session = make()
    poprep.load_checkpoint(session, path)
    steps(session, 2, 2)
    session.weightsFromHost()
    assert on_device(session)["w1"] == as_bytes(poprep.read_checkpoint(path))["w1"]


def test_a_session_that_never_ran_saves_its_initial_weights(path):
    poprep.save_checkpoint(make(), path)
    expected = np.random.default_rng(0).uniform(-1, 1, (5, 7)).astype(np.float32)
    np.testing.assert_array_equal(poprep.read_checkpoint(path)["w1"], expected)


def test_batch_norm_statistics_are_kept_per_replica(path):
    saved = trained(path, model=mlp(batch_norm=True), replicas=4)
    means = replica_values(saved, "mean")
    with h5py.File(path) as file:
        assert set(file["replicas"]) == {"mean", "var"}
    session = make(mlp(batch_norm=True), replicas=4)
    poprep.load_checkpoint(session, path)
    session.weightsFromHost()  # As programs do out of habit.
    np.testing.assert_array_equal(replica_values(session, "mean"), means)

    smaller = make(mlp(batch_norm=True), replicas=2)
    with pytest.warns(UserWarning, match="'mean', 'var' for each of 4 replicas, but this session has 2"):
        poprep.load_checkpoint(smaller, path)
    np.testing.assert_array_equal(replica_values(smaller, "mean"), means[[0, 0]])


def test_an_inference_session_ignores_the_optimizer_state(path):
    saved, session = trained(path), make(mlp(seed=1), None, constantWeights=False)
    poprep.load_checkpoint(session, path)
    assert on_device(session) == {name: on_device(saved)[name] for name in ("w1", "w2")}
    assert steps(session, 0, 1) != steps(ready(make(mlp(seed=1), None)), 0, 1)


def test_constant_weights_are_refused_with_the_remedy(path):
    trained(path)
    for strict in (True, False):
        with pytest.raises(popart.popart_exception, match="constantWeights = False"):
            poprep.load_checkpoint(make(optimizer=None), path, strict=strict)
    with pytest.raises(popart.popart_exception, match="constantWeights = False"):
        poprep.save_checkpoint(make(optimizer=None), path)


def test_one_error_lists_every_difference_and_nothing_is_loaded(path):
    ones = np.ones(2, np.float32)
    poprep.save_checkpoint(holding(dict.fromkeys(["same", "shape", "dtype", "old"], ones))[0], path)
    zeros = {"same": 0 * ones, "shape": np.zeros(3, np.float32), "dtype": np.zeros(2, np.float16), "new": 0 * ones}
    session, variables = holding(zeros)
    lines = [
        "'shape' is float32[2] in the file and float32[3] in the session",
        "'dtype' is float32[2] in the file and float16[2] in the session",
        "'old' is only in the file",
        "'new' is only in the session",
    ]
    with session:
        with pytest.raises(popart.popart_exception) as error:
            poprep.load_checkpoint(session, path)
        assert [line.strip() for line in str(error.value).splitlines()[1:-1]] == lines
        assert on_device(session) == as_bytes(zeros)
        with pytest.warns(UserWarning, match="not loaded") as warned:
            poprep.load_checkpoint(session, path, strict=False, rename={"old": "new"})
        assert [line.strip() for line in str(warned[0].message).splitlines()[1:]] == lines[:2]
    assert [session.get_tensor_data(x).tolist() for x in variables.values()] == [[1, 1], [0, 0, 0], [0, 0], [1, 1]]


def test_a_lenient_load_refuses_to_match_nothing_but_the_seed(path):
    trained(path)
    with pytest.raises(popart.popart_exception, match=r"Nothing in .* matches"):
        poprep.load_checkpoint(make(mlp(shapes={"other": (5, 2)})), path, strict=False)


def test_a_lenient_load_sends_the_other_weights_too(path):
    saved = trained(path, model=mlp(shapes={"w1": (5, 7)}))
    session = make()
    with pytest.warns(UserWarning, match="'w2' is only in the session"):
        poprep.load_checkpoint(session, path, strict=False)
    assert on_device(session) == on_device(ready(make())) | on_device(saved)


@pytest.mark.parametrize("rename", [{"w1": "net/w1", "w2": "net/w2"}, lambda name: f"net/{name}"])
def test_optimizer_state_follows_a_renamed_weight(path, rename):
    saved, session = trained(path), make(mlp(seed=1, shapes={"net/w1": (5, 7), "net/w2": (7, 3)}))
    poprep.load_checkpoint(session, path, rename=rename)
    assert steps(session, 2, 2) == steps(saved, 2, 2)


@pytest.mark.parametrize(("rename", "message"), [({"w9": "w1"}, "rename has 'w9'"), ({"w1": "w2"}, "several")])
def test_a_wrong_rename_is_refused(path, rename, message):
    with pytest.raises(popart.popart_exception, match=message):
        poprep.load_checkpoint(trained(path), path, rename=rename)


@pytest.mark.parametrize("target", ["chip", "remote", "sharded"])
@pytest.mark.parametrize("source", ["chip", "remote", "sharded"])
@pytest.mark.parametrize("inside", [True, False])
def test_popxl_restores_on_any_storage_inside_or_outside_the_session(path, source, target, inside):
    saved, _ = counting(4, source, groups=2)
    with saved:
        saved.run()
        if inside:
            poprep.save_checkpoint(saved, path)
    if not inside:
        poprep.save_checkpoint(saved, path)
    session, v = counting(8, target, groups=2, stride=2)
    if not inside:
        poprep.load_checkpoint(session, path)
    with session:
        if inside:
            poprep.load_checkpoint(session, path)
        assert session.get_tensor_data(v).ravel().tolist() == list(range(1, 15))
        session.run()
    assert session.get_tensor_data(v).ravel().tolist() == list(range(2, 16))


def test_another_number_of_groups_is_refused(path):
    poprep.save_checkpoint(counting(4, groups=2)[0], path)
    with pytest.raises(popart.popart_exception, match="'v' has 2 replica groups in the file and 4 in the session"):
        poprep.load_checkpoint(counting(4, groups=4)[0], path)


def test_replicas_keep_their_place_in_their_group_outside_the_session(path, tmp_path):
    saved, _ = counting(4, drift=True, groups=2)
    with saved:
        saved.run()
    poprep.save_checkpoint(saved, path)
    session, v = counting(4, groups=2, stride=2, retrieval_mode="all_replicas")
    poprep.load_checkpoint(session, path)
    assert session.get_tensor_data(v)[:, 0].tolist() == [0, 9, 1, 10]
    poprep.save_checkpoint(session, tmp_path / "again.h5")
    assert poprep.read_checkpoint(tmp_path / "again.h5").per_replica("v")[:, 0].tolist() == [0, 9, 1, 10]
    with session:
        session.run()
    assert session.get_tensor_data(v)[:, 0].tolist() == [1, 10, 2, 11]


def test_copies_of_a_shard_that_differ_are_kept_whole(path):
    saved, _ = counting(4, "sharded", drift=True, shard_over=2)
    with saved:
        saved.run()
        poprep.save_checkpoint(saved, path)
        shards = replica_values(saved, "v")
    rows = poprep.read_checkpoint(path).per_replica("v") - np.arange(7)
    assert rows.tolist() == [[0, 0, 0, 0, 1, 1, 1]] * 2 + [[2, 2, 2, 2, 3, 3, 3]] * 2
    session, _ = counting(4, "sharded", shard_over=2)
    with session:
        poprep.load_checkpoint(session, path)
        np.testing.assert_array_equal(replica_values(session, "v")[:, :3], shards[:, :3])


def test_outside_the_session_the_newer_copy_is_saved(path):
    session, v = counting(2, drift=True)
    session.weights_to_host_on_exit = False
    with session:
        session.run()
    poprep.save_checkpoint(session, path)
    assert poprep.read_checkpoint(path).per_replica("v")[:, 0].tolist() == [0, 1]
    session.write_variable_data(v, np.full(7, 5, np.float32))
    poprep.save_checkpoint(session, path)
    with poprep.read_checkpoint(path) as file:
        assert (file["v"].tolist(), file.per_replica("v")) == ([5] * 7, None)


def test_any_name_and_dtype_round_trips(path):
    names = ["a", "a/b", "a/", "/", ".", "..", "%", "%2E", "a\0b", "é 中", "\udc80", "manifest", "A", "x" * 999]
    dtypes = [np.float32, np.float16, np.int8, np.uint32, np.bool_]
    values = {
        name: np.full((number % 3,) * (number % 4), number, dtypes[number % 5]) for number, name in enumerate(names)
    }
    values["f8"] = np.array([1, 128, 255], np.uint8).view(popxl.float8_152.as_numpy())
    poprep.save_checkpoint(holding(values, 2)[0], path)
    assert list(poprep.read_checkpoint(path)) == list(values)
    session, variables = holding({name: np.zeros_like(value) for name, value in values.items()})
    poprep.load_checkpoint(session, path)
    assert as_bytes({name: session.get_tensor_data(x) for name, x in variables.items()}) == as_bytes(values)
    with h5py.File(path) as file:
        assert (file["variables/f8"].dtype, file["variables/a%2Fb"].shape) == (np.uint8, (1,))


def test_a_memmap_is_written_through_unless_it_is_read_only(path, tmp_path):
    poprep.save_checkpoint(holding({"v": np.ones(2, np.float32)})[0], path)
    np.zeros(2, np.float32).tofile(tmp_path / "v")
    with pytest.raises(popart.popart_exception, match="read-only memmap"):
        poprep.load_checkpoint(holding({"v": np.memmap(tmp_path / "v", np.float32, "r")})[0], path)
    poprep.load_checkpoint(holding({"v": np.memmap(tmp_path / "v", np.float32, "r+")})[0], path)
    assert np.fromfile(tmp_path / "v", np.float32).tolist() == [1, 1]


def test_metadata_comes_back_as_it_went_in(path):
    metadata = {
        "plain": [None, True, 2**100, -0.0, float("inf"), "é", {"$tuple": ()}, {3: b"\0"}, {}],
        "scalars": (np.float16(0.1), np.int64(3), np.bool_(True), np.float64("nan"), np.str_("ab"), np.str_("")),
        "arrays": [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2)), np.array(1.5)],
        "generator": np.random.RandomState(0).get_state(),
    }
    session, _ = counting(1)
    poprep.save_checkpoint(session, path, metadata)
    assert repr(poprep.load_checkpoint(session, path)) == repr(metadata)
    poprep.save_checkpoint(session, path)
    assert poprep.load_checkpoint(session, path) is None


@pytest.mark.parametrize(("value", "message"), [({1}, "type set"), (np.array([None]), "dtype object")])
def test_metadata_that_would_need_pickle_is_refused(path, value, message):
    with pytest.raises(popart.popart_exception, match=message):
        poprep.save_checkpoint(counting(1)[0], path, {"key": value})
    assert not list(path.parent.iterdir())


def test_wrong_arguments_are_named(path):
    with pytest.raises(TypeError, match="Expected a PopART or PopXL session"):
        poprep.save_checkpoint(path, counting(1)[0])
    with pytest.raises(popart.popart_exception, match=r"state.h5': No such file"):
        poprep.read_checkpoint(path)
    with pytest.raises(popart.popart_exception, match="Is a directory"):
        poprep.save_checkpoint(counting(1)[0], path.parent)


def test_a_reader_keeps_its_file_when_a_save_replaces_it(path):
    poprep.save_checkpoint(holding({"v": np.float32(1)})[0], path)
    with poprep.read_checkpoint(path) as file:
        poprep.save_checkpoint(holding({"v": np.float32(2)})[0], path)
        assert (file["v"], poprep.read_checkpoint(path)["v"], file.get("w")) == (1, 2, None)
    with pytest.raises(popart.popart_exception, match="has been closed"):
        file["v"]


def test_a_file_overwritten_in_place_after_it_was_verified_is_noticed(path, tmp_path):
    for name, value in ((path, 1), (tmp_path / "other.h5", 2)):
        poprep.save_checkpoint(holding({"v": np.full(9, value, np.float32)})[0], name, "x" * value)
    with poprep.read_checkpoint(path) as file:
        file.container.verify()
        shutil.copyfile(tmp_path / "other.h5", path)
        with pytest.raises(poprep.DamagedFileError, match="checksum"):
            file["v"]


def test_a_tensor_that_is_read_in_pieces_comes_back_whole(path, rng):
    value = rng.integers(0, 256, 17 * 2**20 + 3, np.uint8)
    poprep.save_checkpoint(holding({"v": value})[0], path)
    session, variables = holding({"v": np.zeros_like(value)})
    poprep.load_checkpoint(session, path)
    assert session.get_tensor_data(variables["v"]).tobytes() == poprep.read_checkpoint(path)["v"].tobytes()
    assert session.get_tensor_data(variables["v"]).tobytes() == value.tobytes()


def test_saving_and_loading_hold_about_one_tensor(path):
    size = 1 << 22
    tracemalloc.start()
    try:
        session, _ = holding({f"v{n}": np.zeros(size, np.uint8) for n in range(8)}, replicas=4)
        with session:
            for call in (poprep.save_checkpoint, poprep.load_checkpoint):
                tracemalloc.reset_peak()
                before = tracemalloc.get_traced_memory()[0]
                call(session, path)
                assert tracemalloc.get_traced_memory()[1] - before < 2.5 * size
    finally:
        tracemalloc.stop()


def test_h5py_is_loaded_only_for_files_and_mpi_not_even_then(path):
    poprep.save_checkpoint(counting(2)[0], path)
    code = (
        "import sys, popart, popxl, poprep; print('h5py' in sys.modules);"
        "print(poprep.read_checkpoint(sys.argv[1])['v'][6], 'mpi4py' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).split() == ["False", "6.0", "False"]
