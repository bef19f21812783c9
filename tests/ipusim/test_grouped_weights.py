import tracemalloc

import numpy as np
import pytest

import popxl
from ipusim.engine import blocks
from popxl import ops


@pytest.mark.parametrize("stride", [1, 4])
def test_a_weight_that_groups_share_is_not_copied_for_each_replica(stride, monkeypatch, rng):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1 << 40)
    monkeypatch.setenv("POPREP_THREADS", "1")
    ir, weights, x = popxl.Ir(32), rng.standard_normal((4, 1024, 512), np.float32), rng.standard_normal((32, 2, 1024))
    grouping = ir.replica_grouping(stride=stride, group_size=8)
    with ir.main_graph:
        y = ops.host_load(stream := popxl.h2d_stream((2, 1024), popxl.float32))
        ops.host_store(
            out := popxl.d2h_stream((2, 512), popxl.float32), y @ popxl.variable(weights, replica_grouping=grouping)
        )
    with popxl.Session(ir, "ipu_model") as session:
        session.run(inputs := {stream: x.astype(np.float32)})
        tracemalloc.start()
        try:
            result = session.run(inputs)[out]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    np.testing.assert_allclose(result, x @ weights[grouping.assignment], atol=1e-3)
    assert peak < weights[0].nbytes
