"""Models with more state than a rank may allocate train, save and restore, with the bits of an unlimited run.

They are the memory benchmark's, at 128 MiB.
"""

import sys
from functools import partial

import psutil
import pytest

import popart
from benchmarks.memory import MB, limited, measure, written
from benchmarks.memory_models import train_save_restore

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")]

WIDTH, LAYERS = 512, 32
ROOM = 112 * MB  # A rank's quarter, the 64 MiB of host copies that may stay in memory, and 16 MiB to work in.
# By default the undo and malloc may each keep more than this whole model.
SMALL = {"POPREP_UNDO_MB": 0, "POPREP_TUNE_MALLOC": 0, "POPREP_THREADS": 1}


def with_little_room(model, tiny):
    """A small model first loads the libraries and compiles the kernels, whose sizes vary between hosts."""
    train_save_restore(tiny)
    return limited(model, psutil.Process().memory_info().data + ROOM)


def under_a_limit(model, ranks, launcher="mpirun", **env):
    with written(model.kind, 2, WIDTH, model.folder) as tiny:
        return measure(model, ranks, launcher, partial(with_little_room, tiny=tiny), SMALL | env)[1]


@pytest.mark.parametrize(("kind", "launcher"), [("popxl", "mpirun"), ("popart", "poprun")])
def test_four_ranks_hold_a_model_that_one_could_not(kind, launcher, tmp_path):
    with written(kind, LAYERS, WIDTH, tmp_path) as model:
        assert model.size > ROOM
        assert under_a_limit(model, 4, launcher) == measure(model, 1)[1]


def test_a_phased_model_streams_from_files(tmp_path):
    with written("phased", LAYERS, WIDTH, tmp_path) as model:
        with pytest.raises(popart.popart_exception, match="POPREP_REMOTE_FOLDER"):
            under_a_limit(model, 1)
        assert under_a_limit(model, 1, POPREP_REMOTE_FOLDER=tmp_path) == measure(model, 1)[1]
