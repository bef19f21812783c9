"""Files of every released format version. They are never regenerated: a change of format adds new ones."""

from pathlib import Path

import numpy as np

import popart
import poprep
from poprep.storage.executable_file import read_program
from tests.frontends.popart.sessions import floats, on_device, prepared, run, scaling
from tests.poprep.storage.sessions import counting

KEPT = Path(__file__).parent / "files"


def test_a_checkpoint_of_version_1_stays_loadable():
    session, v = counting(2, retrieval_mode="all_replicas")
    metadata = poprep.load_checkpoint(session, KEPT / "checkpoint-v1.h5")
    assert repr(metadata) == repr({"epoch": 3, "order": np.arange(3, dtype=np.int32), "best": (np.float32(0.5), None)})
    assert session.get_tensor_data(v).tolist() == [[0, 1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7]]


def test_an_executable_of_version_1_stays_loadable():
    builder, y, loss = scaling()
    session = prepared(builder, [y], 2, loss, popart.SGD({"defaultLearningRate": (0.5, False)}), replicas=2)
    session.loadExecutable(KEPT / "executable-v1.popef")
    session.weightsFromHost()
    assert run(session, x=floats(*[1] * 8))[y].tolist() == [[[1, 2]] * 2, [[0, 1]] * 2]
    assert on_device(session) == [-1, 0]
    assert read_program(KEPT / "executable-v1.popef").execution.batches == 2
