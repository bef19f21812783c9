"""After a load, the next step is the one that the unbroken run would take, or else a fresh optimizer's."""

import numpy as np
import pytest
import safetensors.numpy

import popart
import poprep
from poprep.testing import run_on_ranks
from tests.poprep.checkpoints.sessions import make, mlp, on_device, ready, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COMBINED, SEPARATE = popart.SGDAccumulatorAndMomentum.Combined, popart.SGDAccumulatorAndMomentum.Separate


def sgd(scale=1, variant=COMBINED, const=True):
    values = {"defaultLearningRate": 0.1, "defaultMomentum": 0.9, "defaultWeightDecay": 0.1}
    values |= {"lossScaling": scale, "defaultVelocityScaling": scale}
    return popart.SGD({key: (value, const) for key, value in values.items()}, accumulatorAndMomentum=variant)


def adam(scale=1, mode="Adam", const=True):
    values = {"defaultLearningRate": (0.01, True), "lossScaling": (scale, const)}
    return popart.Adam(values, popart.AdamMode[mode], scaled_optimizer_state=True)


OPTIMIZERS = {
    "combined": sgd,
    "separate": lambda scale: sgd(scale, SEPARATE),
    "adam": adam,
    "adamax": lambda scale: adam(scale, "AdaMax"),
    "adam of a variable scale": lambda scale: adam(scale, const=False),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.h5"


def saved_run(path, optimizer, **arguments):
    session = ready(make(optimizer=optimizer, **arguments))
    steps(session, 0, 2)
    poprep.save_checkpoint(session, path)
    return session


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_another_scale_takes_the_same_steps(path, name):
    unbroken, session = saved_run(path, OPTIMIZERS[name](1024)), make(optimizer=OPTIMIZERS[name](4))
    poprep.load_checkpoint(session, path)
    assert steps(session, 2, 3) == steps(unbroken, 2, 3)


def rescheduled(path, optimizer):
    """The session is built with the schedule's first scale, and is given the current one after the restore."""
    layout = {"replicas": 2, "shard": True}
    unbroken = saved_run(path, optimizer(1024, const=False), **layout)
    session = make(optimizer=optimizer(1, const=False), **layout)
    poprep.load_checkpoint(session, path)
    session.updateOptimizerFromHost(optimizer(1024, const=False))
    assert on_device(session) == on_device(unbroken)
    poprep.save_checkpoint(session, path)
    session = make(optimizer=optimizer(2, const=False), **layout)
    poprep.load_checkpoint(session, path)
    assert steps(session, 2, 3) == steps(unbroken, 2, 3)


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_state_follows_a_scale_that_is_set_after_the_restore(path, optimizer):
    rescheduled(path, optimizer)


def fresh_start(path, optimizer=sgd):
    layout = {"replicas": 2, "shard": True}
    built, session = ready(make(mlp(seed=1), optimizer, **layout)), ready(make(mlp(), optimizer, **layout))
    poprep.save_checkpoint(built, path)
    steps(session, 0, 2)
    poprep.load_checkpoint(session, path, only="weights")
    session.setRandomSeed(7)
    assert on_device(session) == on_device(built)
    assert steps(session, 0, 2) == steps(built, 0, 2)


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_only_weights_is_like_a_session_that_was_built_with_them(path, optimizer):
    fresh_start(path, optimizer)


def on_each_rank(path):
    rescheduled(path, sgd)
    fresh_start(path)
    return "done"


def test_both_work_on_shards_of_several_ranks(path):
    assert run_on_ranks(on_each_rank, 2, path) == ["done"] * 2


def test_automatic_scaling_goes_on_from_the_scale_in_use_or_starts_afresh(path):
    scaling = popart.AutomaticLossScalingSettings(enabled=True)
    arguments = {"model": mlp(dtype=np.float16), "automaticLossScalingSettings": scaling}
    unbroken = saved_run(path, adam(4, const=False), **arguments)
    session = ready(make(optimizer=adam(4096, const=False), **arguments))
    fresh = on_device(session)
    poprep.load_checkpoint(session, path)
    assert steps(session, 2, 3) == steps(unbroken, 2, 3)
    poprep.load_checkpoint(session, path, only="weights")
    assert {name for name, x in on_device(session).items() if x != fresh[name]} == {"w1", "w2", "randomSeed___fromHost"}


def test_state_that_overflows_at_the_new_scale_changes_nothing(path):
    saved_run(path, sgd(), model=mlp(dtype=np.float16))
    values = {"defaultLearningRate": (0.1, True), "defaultMomentum": (0.9, True), "defaultVelocityScaling": (1e9, True)}
    session = ready(make(mlp(seed=1, dtype=np.float16), popart.SGD(values)))
    before = on_device(session)
    with pytest.raises(popart.popart_exception, match="overflows float16 under this session's"):
        poprep.load_checkpoint(session, path)
    assert on_device(session) == before


EDITS = {
    "new arrays": lambda file: {name: x * 1 for name, x in file.items()},
    "new names": lambda file: {"".join(list(name)): x for name, x in file.items()},
}


@pytest.mark.parametrize("is_written", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_checkpoint_keeps_its_optimizers_kind_and_scale(path, edit, is_written):
    unbroken = saved_run(path, sgd(1024, SEPARATE))
    source = EDITS[edit](poprep.read_checkpoint(path))
    if is_written:
        poprep.write_checkpoint(path, source)
        source = path
    with pytest.raises(popart.popart_exception, match="state of SGD, but the optimizer is RMSProp"):
        poprep.load_checkpoint(make(optimizer=popart.Adaptive({}, popart.AdaptiveMode.RMSProp)), source)
    poprep.load_checkpoint(session := make(optimizer=sgd(1, SEPARATE)), source)
    assert steps(session, 2, 2) == steps(unbroken, 2, 2)


def test_a_resized_tensor_of_a_safetensors_file_keeps_them_too(tmp_path):
    saved_run(path := tmp_path / "a.safetensors", sgd(8, SEPARATE))
    with safetensors.safe_open(path, "np") as file:
        texts, state = file.metadata(), file.get_tensor("Accl1___w1")[:2].copy()
    safetensors.numpy.save_file({"Accl1___w1": state}, tmp_path / "b.safetensors", texts)
    listed = poprep.read_checkpoint(tmp_path / "b.safetensors").listed["Accl1___w1"]
    assert (listed.optimizer, listed.scale) == ("SGD", 8)
