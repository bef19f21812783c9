import os

import numpy as np
import pytest

import popart
import poprep
from tests.poprep.checkpoints.sessions import counting, damage, grouped, holding
from tests.poprep.checkpoints.test_damage import rewrite_manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def filled(folder, steps, keep=3):
    manager = poprep.CheckpointManager(folder, keep)
    for step in steps:
        manager.save(holding({"v": np.float32(step)})[0], step, {"saved": step})
    return manager


def restored(manager):
    session, variables = holding({"v": np.float32(-1)})
    return manager.restore(session), session.get_tensor_data(variables["v"]).item()


def resumed(folder, **arguments):
    """The manager of a restarted job, which knows only the files."""
    manager = poprep.CheckpointManager(folder, **arguments)
    restored(manager)
    return manager


def test_the_latest_files_are_kept_and_others_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    (tmp_path / ".step-000000007.h5.0a0b0c0d.partial").touch()
    manager = filled(tmp_path, [0, 9, np.int64(10), 10**9], keep=2)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "step-000000010.h5", "step-1000000000.h5"]
    assert restored(manager) == ((10**9, {"saved": 10**9}), 10**9)
    assert filled(tmp_path / "all", range(5), keep=None).steps() == [0, 1, 2, 3, 4]


def test_an_empty_or_missing_folder_restores_nothing(tmp_path):
    assert restored(filled(tmp_path, [])) == restored(filled(tmp_path / "missing", [])) == (None, -1)


def test_damaged_files_are_passed_over_until_none_is_left(tmp_path):
    manager = filled(tmp_path, [1, 2, 3])
    manager.path(3).write_bytes(b"")
    damage(manager.path(2), "variables/v")
    with pytest.warns(UserWarning, match=r"(?s)Restored step 1.*000000003.*000000002"):
        assert restored(manager) == ((1, {"saved": 1}), 1)
    damage(manager.path(1), "manifest")
    with pytest.raises(poprep.DamagedFileError, match=r"Every checkpoint in .* is damaged"):
        restored(manager)


def test_a_sound_file_that_cannot_be_used_is_not_passed_over(tmp_path):
    manager = filled(tmp_path, [1, 2])
    with pytest.raises(popart.popart_exception, match=r"Nothing in .*000000002"):
        manager.restore(counting(1)[0])
    rewrite_manifest(manager.path(2), lambda manifest: manifest.update(version=3))
    with pytest.raises(popart.popart_exception, match="Upgrade poprep"):
        restored(manager)


@pytest.mark.parametrize("step", [1, 20, 30])
def test_another_run_may_not_save_at_or_below_the_folders_steps(tmp_path, step):
    filled(tmp_path, [20, 30])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(popart.popart_exception, match=r"already has the steps \[(20, )?30\].*restore"):
        save(poprep.CheckpointManager(tmp_path), step, -1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_another_runs_files_are_never_evicted_even_after_a_restart(tmp_path):
    first = filled(tmp_path, [20, 30], keep=2)
    assert filled(tmp_path, [40, 50], keep=1).steps() == [20, 30, 50]
    with pytest.raises(popart.popart_exception, match=r"already has the steps \[50\]"):
        save(first, 50, -1)
    save(resumed(tmp_path, keep=1), 60, 0)
    assert first.steps() == [20, 30, 60]


def test_a_session_keeps_its_run_with_a_new_manager_for_each_save(tmp_path):
    session = holding({"v": np.float32(0)})[0]
    for step in (1, 2, 2, 3):
        poprep.CheckpointManager(tmp_path, keep=1).save(session, step)
    assert os.listdir(tmp_path) == ["step-000000003.h5"]


def test_a_folder_of_the_first_release_is_resumed_as_one_run(tmp_path):
    for step in (1, 2):
        poprep.write_checkpoint(tmp_path / f"step-{step:09}.h5", {"v": np.float32(step)})
    save(manager := resumed(tmp_path, keep=2), 3, 3)
    assert manager.steps() == [2, 3]


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(popart.popart_exception, match="keep is 0"):
        poprep.CheckpointManager(tmp_path, keep=0)
    with pytest.raises(popart.popart_exception, match="step is -1"):
        filled(tmp_path, [-1])
    (tmp_path / "file").touch()
    with pytest.raises(popart.popart_exception, match="Cannot keep checkpoints"):
        filled(tmp_path / "file", [1])


def save(manager, step, value, metadata=None):
    manager.save(holding({"v": np.float32(value)})[0], step, metadata)


def test_non_finite_files_never_evict_the_last_sound_finite_one(tmp_path):
    manager = filled(tmp_path, [1, 2], keep=2)
    damage(manager.path(2), "variables/v")
    for step, value in ((3, np.nan), (4, -np.inf), (5, np.nan)):
        with pytest.warns(UserWarning, match=rf"step {step} has non-finite .* 'v'.*last finite step, 1, is kept"):
            save(manager, step, value)
    assert manager.steps() == [1, 4, 5]
    with pytest.warns(UserWarning, match="restored step 5 has non-finite"):
        assert manager.restore(holding({"v": np.float32(0)})[0], step=5) == (5, None)
    manager = poprep.CheckpointManager(tmp_path, keep=2)
    with pytest.warns(UserWarning, match=r"(?s)Restored step 1.*Step 5 has non-finite.*Step 4"):
        assert restored(manager) == ((1, {"saved": 1}), 1)
    with pytest.warns(UserWarning, match="abandoned"):
        save(manager, 2, 0)
    assert manager.steps() == [1, 2]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_run_that_was_never_finite_is_not_resumed(tmp_path, value):
    session, manager = grouped(np.float32([value, 1]), 1)[0], poprep.CheckpointManager(tmp_path)
    with pytest.warns(UserWarning, match="No step is finite"):
        manager.save(session, 1)
    with pytest.raises(popart.popart_exception, match=r"(?s)No sound checkpoint .* is finite.*step=1"):
        manager.restore(session)


@pytest.mark.parametrize("mask", [-np.inf, np.inf, np.nan])
def test_a_constant_mask_is_no_divergence(tmp_path, mask):
    def masked(value):
        return holding({"v": np.float32(value), "mask": np.float32([0, mask])})[0]

    manager = poprep.CheckpointManager(tmp_path, keep=1, best=("loss", "min"))
    for step, loss in enumerate([3, 1, 2, 4]):
        manager.save(masked(step), step, {"loss": loss})
    assert (manager.steps(), manager.best_step()) == ([1, 3], 1)
    with pytest.warns(UserWarning, match=r"in 'v'\. The last finite step, 3"):
        manager.save(masked(np.nan), 4, {"loss": 0})
    with pytest.warns(UserWarning, match="Restored step 3"):
        assert poprep.CheckpointManager(tmp_path).restore(masked(0)) == (3, {"loss": 4})
    assert manager.steps() == [1, 3, 4]


@pytest.mark.parametrize(("direction", "best"), [("min", 2), ("max", 4)])
def test_the_best_is_kept_too(tmp_path, direction, best):
    for step, loss in enumerate([0.5, float("nan"), np.float32(0.25), None, np.array([0.75]), 0.25, 0.5]):
        manager = resumed(tmp_path, keep=1, best=("loss", direction))
        save(manager, step, 0, {"loss": loss})
    assert (manager.steps(), manager.best_step()) == ([best, 6], best)
    with pytest.raises(popart.popart_exception, match=r"metadata\['loss'\], which must be one number"):
        save(manager, 7, 0, {"loss": "low"})


def test_a_misspelt_key_or_direction_is_pointed_out(tmp_path):
    with pytest.raises(popart.popart_exception, match="'min' or 'max'"):
        poprep.CheckpointManager(tmp_path, best=("loss", "least"))
    manager = poprep.CheckpointManager(tmp_path, keep=1, best=("loss", "min"))
    for step in (1, 2):
        with pytest.warns(UserWarning, match=r"none has metadata\['loss'\]"):
            save(manager, step, 0, {"Loss": step})
    assert manager.steps() == [1, 2]


def test_going_back_sets_the_abandoned_steps_aside(tmp_path):
    manager, (session, variables) = filled(tmp_path, [10, 20, 30]), holding({"v": np.float32(0)})
    with pytest.raises(popart.popart_exception, match=r"no checkpoint of step 15.*\[10, 20, 30\]"):
        manager.restore(session, step=15)
    assert manager.restore(session, 10) == (10, {"saved": 10})
    assert (session.get_tensor_data(variables["v"]), manager.steps()) == (10, [10, 20, 30])
    with pytest.warns(UserWarning, match=r"abandoned step-0+20.h5, step-0+30.h5 moved to .*abandoned-1"):
        manager.save(session, 20, "anew")
    assert restored(poprep.CheckpointManager(tmp_path)) == ((20, "anew"), 10)
    assert restored(poprep.CheckpointManager(tmp_path / "abandoned-1")) == ((30, {"saved": 30}), 30)


def test_looking_at_an_earlier_step_with_another_session_abandons_nothing(tmp_path):
    manager, other = filled(tmp_path, [1, 2]), holding({"v": np.float32(0)})[0]
    manager.restore(other, step=1)
    save(manager, 3, 3)
    assert manager.steps() == [1, 2, 3]


def test_a_chosen_step_that_is_damaged_is_not_passed_over(tmp_path):
    manager = filled(tmp_path, [1, 2])
    damage(manager.path(2), "variables/v")
    with pytest.raises(poprep.DamagedFileError, match="checksum"):
        manager.restore(holding({"v": np.float32(0)})[0], step=2)
