"""PyTorch's tensors serve wherever a session takes NumPy's arrays."""

import numpy as np
import pytest
import torch

import popart
import popxl
from popxl import ops
from tests.frontends.popart.sessions import prepared, scaling

BATCHES = {
    "plain": torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
    "requires_grad": torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True),
    "transposed": torch.tensor([[1.0, 3.0], [2.0, 4.0]]).T,
}


@pytest.mark.parametrize("name", ["plain", "requires_grad"])
def test_a_step_io_reads_and_fills_tensors(name):
    builder, y, _ = scaling(weight=(10, 100))
    result = torch.zeros(2, 2)
    prepared(builder, [y], batches=2).run(popart.PyStepIO({"x": BATCHES[name]}, {y: result}))
    assert result.tolist() == [[10, 200], [30, 400]]


@pytest.mark.parametrize("name", BATCHES)
def test_popxl_takes_tensors_as_inputs_and_variables(name):
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        x, y = popxl.h2d_stream((2,), popxl.float32), popxl.d2h_stream((2,), popxl.float32)
        w = popxl.variable(torch.nn.Parameter(torch.tensor([10.0, 100.0])))
        ops.host_store(y, ops.host_load(x) * w)
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_array_equal(session.run({x: BATCHES[name]})[y], [[10, 200], [30, 400]])
        session.write_variable_data(w, torch.tensor([-1.0, 2.0]))
        np.testing.assert_array_equal(session.run({x: BATCHES[name]})[y], [[-1, 4], [-3, 8]])


def test_a_step_io_reads_and_fills_bfloat16_tensors():
    builder, result = popart.Builder(), torch.zeros(2, dtype=torch.bfloat16)
    y = builder.aiOnnx.neg([builder.addInputTensor("BFLOAT16", [2], "x")])
    prepared(builder, [y]).run(popart.PyStepIO({"x": torch.tensor([1, 2.0**100]).bfloat16()}, {y: result}))
    assert result.tolist() == [-1, -(2.0**100)]
