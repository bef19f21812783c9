"""In a PopXL program, weights, optimizer state and accumulators count as what they are, under their names."""

import importlib
import sys

import numpy as np
import pytest

import poprep
import popxl
from popxl import ops
from tests.poprep.reports.sessions import WEIGHT, WIDTH, load, store, weight, xl

SHAPE = (WIDTH, WIDTH)


def remote(name):
    buffer = popxl.remote_buffer(SHAPE, popxl.float32, 1)
    popxl.remote_variable(np.zeros(SHAPE, np.float32), buffer, 0, name=name)
    return buffer


def training(ir):
    """Two micro-batches and an update with momentum. All state rests in streaming memory."""
    weights, momenta, totals = remote("w"), remote("momentum"), remote("total")
    w, total = ops.remote_load(weights, 0), ops.remote_load(totals, 0)
    forward = ir.create_graph(lambda x, w: x @ w, popxl.TensorSpec((1, WIDTH), popxl.float32), w)
    backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
    for _ in range(2):
        call = ops.call_with_info(forward, load((1, WIDTH)), w)
        (gradient,) = ops.call(backward.graph, call.outputs[0], inputs_dict=backward.inputs_dict(call))
        ops.var_updates.accumulate_(total, gradient)
    momentum = ops.remote_load(momenta, 0)
    ops.var_updates.accumulate_moving_average_(momentum, total, 0.9)
    ops.scaled_add_(w, momentum, b=-0.1)
    for buffer, tensor in ((weights, w), (momenta, momentum), (totals, total)):
        ops.remote_store(buffer, 0, tensor)


def test_remote_state_keeps_its_kind_and_name_on_chip():
    report = poprep.report(xl(training))
    held = {kind: count for kind, count in report.remote_by_kind.items() if count}
    assert held == {"weight": WEIGHT, "optimizer_state": WEIGHT, "accumulator": WEIGHT}
    moved = {(x["operation"], x["name"]) for x in report.traffic if x["category"] == "remote"}
    assert moved == {(f"remote {way}", name) for way in ("load", "store") for name in ("w", "momentum", "total")}
    kinds = {x["name"]: x["kind"] for x in report.ipus[0]["largest"]}
    assert (kinds["w"], kinds["total"]) == ("weight", "accumulator")


@pytest.mark.parametrize(
    "update",
    [
        lambda total, x: ops.var_updates.accumulate_(total, x, 0.5),
        lambda total, x: ops.var_updates.accumulate_mean_(total, x, popxl.variable(np.float32(1))),
        lambda total, x: ops.var_updates.accumulate_square_(total, x, 0.5),
        lambda total, x: ops.var_updates.accumulate_moving_average_(total, x, 0.9),
        lambda total, x: ops.var_updates.accumulate_moving_average_square_(total, x, 0.9),
        lambda total, x: ops.scaled_add_(total, x, 0.5, 0.25),
    ],
)
def test_an_update_in_place_takes_no_temporaries(update):
    report = poprep.report(xl(lambda ir: update(popxl.variable(np.zeros(SHAPE, np.float16)), load(SHAPE, popxl.half))))
    assert report.peak_bytes[0] == pytest.approx(WEIGHT, abs=32)  # Two tensors of float16, and a few scalars.


@pytest.mark.parametrize(("folder", "package"), [("checkout", "popxl_addons"), ("site-packages", "some_layers")])
def test_source_lines_name_the_application_and_not_its_library(folder, package, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / f"{package}.py").write_text("def layer(x, w):\n    return x @ w\n")
    spec = importlib.util.spec_from_file_location(package, tmp_path / folder / f"{package}.py")
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    line = sys._getframe().f_lineno + 1
    report = poprep.report(xl(lambda ir: store(library.layer(load(), weight()))))
    assert report.ipus[0]["peak_at"].endswith(f"{__file__}:{line}")


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_tensor_that_gradients_are_added_to_is_an_accumulator_from_its_first_zeros_to_its_shard(in_loop):
    def build(ir):
        w, total = weight(), ops.init(SHAPE, popxl.float32, "total", "zero")
        forward = ir.create_graph(lambda x, w: x @ w, popxl.TensorSpec((1, WIDTH), popxl.float32), w)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])

        def micro_batch(total: popxl.TensorByRef, w):
            call = ops.call_with_info(forward, load((1, WIDTH)), w)
            (gradient,) = ops.call(backward.graph, call.outputs[0], inputs_dict=backward.inputs_dict(call))
            ops.var_updates.accumulate_(total, gradient)

        micro_batch(total, w)
        if in_loop:
            with popxl.in_sequence():
                ops.repeat(ir.create_graph(micro_batch, total, w), 5, total, w)
        micro_batch(total, w)
        shard = ops.collectives.replicated_reduce_scatter(total)
        ops.remote_store(popxl.remote_buffer(shard.shape, shard.dtype, 1), 0, shard)

    report = poprep.report(xl(build, replicas=4))
    assert report.ipus[0]["peak_by_kind"]["accumulator"] == WEIGHT
    assert report.remote_by_kind["accumulator"] == WEIGHT // 4
    assert {x["name"] for x in report.traffic if x["category"] != "host"} == {"total"}
