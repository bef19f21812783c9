"""The expected time: its closed forms, and its agreement with the measurements that it was fitted to."""

from dataclasses import fields, replace

import pytest

import poprep
import popxl
from benchmarks.step_times import ROWS
from ipusim.cost import CALIBRATION, Calibration
from ipusim.devices import BOW
from popxl import ops
from tests.poprep.compiler.training.sessions import options, pipelined
from tests.poprep.reports.sessions import load, mlp, store, xl

NOMINAL = Calibration(1, 1, 1, 0, 0, 0)


def product(rows, inner, columns, dtype=popxl.float16):
    def build(ir):
        store((ops.init((rows, inner), dtype) @ ops.init((inner, columns), dtype))[0, 0])

    return poprep.report(xl(build), "bow-pod16")


def test_there_are_at_most_six_constants():
    assert len(fields(Calibration)) <= 6


@pytest.mark.parametrize(("settings", "ipus"), [(options(), 1), (options(16, 4), 1), (pipelined(2, 8), 4)])
def test_the_lower_bound_is_below_it(settings, ipus):
    report = poprep.report(mlp(4, settings, ipus=ipus, batches=3))
    assert report.step_seconds <= report.expected_seconds(NOMINAL) < report.expected_step_seconds
    assert report.expected_seconds(CALIBRATION) == report.expected_step_seconds == 3 * report.expected_batch_seconds
    for ipu in report.ipus:
        assert sum(ipu["expected_seconds"].values()) == pytest.approx(report.expected_step_seconds)


@pytest.mark.parametrize("row", [ROWS[2], ROWS[4], *ROWS[5:]], ids=lambda row: row.name)
@pytest.mark.slow
def test_the_constants_still_fit_the_published_times(row):
    """After a change to the model, fit them again, and rewrite the manual's tables."""
    assert row.build().expected_batch_seconds == pytest.approx(row.seconds, rel=0.07)


def test_a_cube_sends_each_operand_to_the_cube_root_of_the_tiles():
    spent, slowdown = product(2048, 2048, 2048).ipus[0]["expected_seconds"], CALIBRATION.product_slowdown
    assert spent["products"] == pytest.approx(slowdown * 2 * 2048**3 / 350e12)
    assert spent["exchange"] == pytest.approx(slowdown * 3 * 2048**2 * 2 * 1472 ** (1 / 3) / (4 * 1472 * 1.85e9))


def test_a_product_pays_for_whole_blocks_of_the_matrix_unit():
    seconds = [product(4096, inner, 4096).ipus[0]["expected_seconds"]["products"] for inner in (256, 257, 272)]
    assert seconds[1] == pytest.approx(seconds[2]) == pytest.approx(seconds[0] * 17 / 16)


def test_thin_products_are_less_efficient():
    thin, square = product(16, 4096, 4096), product(1024, 512, 512)
    assert thin.flops == square.flops
    assert thin.expected_seconds(NOMINAL) > square.expected_seconds(NOMINAL)


def test_fixed_costs_count_each_op_each_transfer_and_the_run():
    def build(ir):
        store(*ops.repeat(ir.create_graph(ops.tanh, x := load()), 50, x))

    report = poprep.report(xl(build), "bow-pod16")

    def added(**constant):
        return report.expected_seconds(replace(NOMINAL, **constant)) - report.expected_seconds(NOMINAL)

    assert added(op_cycles=BOW.clock_hz) == pytest.approx(50)
    assert added(transfer_seconds=1) == pytest.approx(2)
    assert added(run_seconds=1) == pytest.approx(1)
    assert added(link_slowdown=2) == pytest.approx(report.host_traffic_bytes / 5.5e9)
