import numpy as np
import pytest

import popart
import popxl
from poprep.session import capacity


@pytest.fixture(autouse=True)
def small_host(monkeypatch):
    monkeypatch.setattr(capacity, "host_memory", lambda: 10_000)


def test_equal_replicas_count_once_and_groups_each():
    def session(group_size):
        ir = popxl.Ir(replication=64)
        with ir.main_graph:
            grouping = ir.replica_grouping(group_size=group_size)
            data = np.zeros((grouping.num_groups, 1000), np.float16)
            w = popxl.variable(data, name="w", replica_grouping=grouping)
            w += 1
        return popxl.Session(ir, "ipu_hw")

    session(group_size=32)
    with pytest.raises(popart.popart_exception, match=r"'w' is float16\[1000] in each of 4 copies.*\(16,000 bytes\)"):
        session(group_size=16)


def test_an_output_is_held_for_every_replica():
    ir = popxl.Ir(replication=64)
    with ir.main_graph:
        popxl.ops.host_store(popxl.d2h_stream((100,), popxl.float32, name="y"), popxl.variable(np.zeros(100, "f4")))
    with pytest.raises(popart.popart_exception, match=r"in each of 64 copies.*\(25,600 bytes\).*fewer replicas"):
        popxl.Session(ir, "ipu_hw")
