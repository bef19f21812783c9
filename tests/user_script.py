"""A user's script, which tests/check_install.sh gives to `mypy --strict` beside the installed wheel, and then runs.

Each `type: ignore` marks a mistake that mypy must find: strict mode fails on one that silences nothing.
"""

from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import assert_type

import popart
import popdist
import poprep
import popxl
from poprep.testing import assert_replicas_in_sync
from popxl import ops

ir = popxl.Ir(replication=2)
with ir.main_graph:
    weight = popxl.variable(np.ones(3, np.float32), name="weight")
    gradient = assert_type(ops.collectives.replicated_all_reduce(ops.relu(weight * 2)), popxl.Tensor)
    ops.scaled_add_(weight, gradient, b=-0.5)

with popxl.Session(ir, "ipu_model") as session:
    session.run()
    assert_replicas_in_sync(session)
    poprep.save_checkpoint(session, "state.h5", metadata={"rank": assert_type(poprep.rank(), int)})
assert poprep.read_checkpoint("state.h5")["weight"].tolist() == [-1, -1, -1]

builder = popart.Builder()
assert_type(builder.addInputTensor(popart.TensorInfo("FLOAT", [3])), str)
assert_type(popdist.getNumInstances(), int)

if TYPE_CHECKING:
    poprep.save_checkpoints(session, "state.h5")  # type: ignore[attr-defined]
    poprep.save_checkpoint(session)  # type: ignore[call-arg]
    poprep.CheckpointManager("folder", keep="all")  # type: ignore[arg-type]
    ops.relu("weight")  # type: ignore[arg-type]
    popart.SessionOptions().replicatedGraphCount = "2"  # type: ignore[assignment]
