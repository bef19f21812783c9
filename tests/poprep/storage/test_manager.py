import os

import numpy as np
import pytest

import popart
import poprep
from tests.poprep.storage.sessions import counting, damage, holding
from tests.poprep.storage.test_damage import rewrite_manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def filled(folder, steps, keep=3):
    manager = poprep.CheckpointManager(folder, keep)
    for step in steps:
        manager.save(holding({"v": np.float32(step)})[0], step, {"saved": step})
    return manager


def restored(manager):
    session, variables = holding({"v": np.float32(-1)})
    return manager.restore(session), session.get_tensor_data(variables["v"]).item()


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


def test_saving_an_earlier_step_deletes_neither_it_nor_the_later_ones(tmp_path):
    filled(tmp_path, [20, 30])
    with pytest.warns(UserWarning, match=r"also has the steps \[20, 30\]"):
        assert filled(tmp_path, [1, 2], keep=1).steps() == [2, 20, 30]


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(popart.popart_exception, match="keep is 0"):
        poprep.CheckpointManager(tmp_path, keep=0)
    with pytest.raises(popart.popart_exception, match="step is -1"):
        filled(tmp_path, [-1])
    (tmp_path / "file").touch()
    with pytest.raises(popart.popart_exception, match="Cannot keep checkpoints"):
        filled(tmp_path / "file", [1])
