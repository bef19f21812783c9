"""FLOPs and estimated time."""

import pytest

import poprep
import popxl
from popxl import ops
from tests.poprep.compiler.training.sessions import options, pipelined
from tests.poprep.reports.sessions import PRODUCT_FLOPS, ROWS, WIDTH, load, mlp, store, xl

SIDE = 2048
CUBE = 2 * SIDE**3


@pytest.mark.parametrize(
    ("system", "dtype", "rate", "host"),
    [
        ("bow-pod16", popxl.float16, 350e12, 5.5e9),
        ("ipu-pod16", popxl.float16, 250e12, 5.5e9),
        ("ipu-pod16", popxl.float32, 62.5e12, 5.5e9),
        ("c600", popxl.float16, 280e12, 32e9),
        ("mk1", popxl.float32, 31.1e12, 32e9),
    ],
)
def test_products_run_at_the_peak_rate_of_their_format(system, dtype, rate, host):
    def build(ir):
        x = load((SIDE, SIDE), dtype)
        store(*ops.repeat(ir.create_graph(lambda x: x @ x, x), 1000, x))

    report = poprep.report(xl(build), system)
    assert (report.flops, report.bound_by) == ([1000 * CUBE], "compute")
    assert report.step_seconds == pytest.approx(1000 * CUBE / rate + report.host_traffic_bytes / host, rel=1e-5)
    assert report.idle_share == pytest.approx(0, abs=1e-9)


def test_training_takes_three_products_a_layer_except_in_the_first():
    one, many = poprep.report(mlp(4)), poprep.report(mlp(4, batches=5))
    elementwise = (4 + 4 + 1) * ROWS * WIDTH + 4 * 2 * WIDTH * WIDTH  # tanh, its gradient, the loss; SGD.
    assert one.flops == [11 * PRODUCT_FLOPS + elementwise]
    assert many.flops == [5 * one.flops[0]]
    assert (many.step_seconds, many.batch_seconds) == pytest.approx((5 * one.step_seconds, one.step_seconds), rel=1e-3)


def test_what_bounds_the_step():
    assert poprep.report(mlp(2)).bound_by == "host"
    assert poprep.report(mlp(16, options(16), rows=1)).bound_by == "ipu-link"


def test_a_deeper_pipeline_idles_less():
    def report(depth):
        return poprep.report(mlp(8, pipelined(accumulation=depth), ipus=4))

    shallow, deep, deeper = report(7), report(700), report(701)
    assert shallow.pipeline == {"stages": 7, "micro_batches": 7, "cycles": 13, "ramp_share": 6 / 13}
    assert deep.idle_share < shallow.idle_share
    # One more micro-batch is one more cycle, as long as the busiest IPU's work on it.
    busy = [max(x.step_seconds - ipu["seconds"]["waiting"] for ipu in x.ipus) for x in (deep, deeper)]
    assert deeper.step_seconds - deep.step_seconds == pytest.approx(busy[1] - busy[0])


@pytest.mark.parametrize(("overlaps", "products"), [(True, 1), (False, 2)])
def test_a_hand_made_pipeline_overlaps_its_ipus(overlaps, products):
    def build(ir):
        def cycle(first, second):
            with popxl.ipu(0):
                first = first @ first
            passed = None if overlaps else first.copy_to_ipu(1)
            with popxl.ipu(1):
                second = second @ (second if overlaps else passed)
            return first, first.copy_to_ipu(1) if overlaps else second, second

        def body(first, arrived, second):
            return cycle(first, arrived if overlaps else second)

        first = ops.init((SIDE, SIDE), popxl.float32)
        with popxl.ipu(1):
            others = [ops.init((SIDE, SIDE), popxl.float32) for _ in range(2)]
        results = ops.repeat(ir.create_graph(body, first, *others), 1000, first, *others)
        with popxl.ipu(1):
            store(results[2][0, 0])

    report = poprep.report(xl(build), "ipu-pod16")
    assert report.flops == [1000 * CUBE] * 2
    assert report.step_seconds == pytest.approx(1000 * (products * CUBE / 62.5e12 + SIDE * SIDE * 4 / 64e9), rel=0.01)


def test_io_tiles_overlap_host_transfers_with_compute():
    def seconds(on_io_tiles):
        def build(ir):
            x = ops.init((SIDE, SIDE), popxl.float32)
            with popxl.io_tiles() if on_io_tiles else popxl.ipu(0):
                store(load((SIDE, 64)))
            store((x @ x)[0, 0])

        return poprep.report(xl(build), "ipu-pod16").step_seconds

    assert seconds(False) - seconds(True) == pytest.approx(2 * SIDE * 64 * 4 / 5.5e9, rel=0.01)
