"""Each piece of advice against the report of a program that has taken it."""

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.devices import BOW
from poprep.reports.fitting import find_excess
from poprep.session import core_of
from popxl import ops
from tests.poprep.compiler.training.sessions import options, pipelined, sharded
from tests.poprep.reports.sessions import WEIGHT, load, mlp, store, xl

OFF_CHIP = popart.TensorLocationSettings(popart.TensorLocation(popart.TensorStorage.OffChip), 2, 2)
WIDE = 4096


@poprep.without_weights()
def with_adam(layers, settings, system=None, **shape):
    return poprep.report(mlp(layers, settings, popart.Adam({"defaultLearningRate": (0.1, True)}), **shape), system)


def advice(report, resource="memory"):
    return {entry["action"]: entry for entry in report.advice if entry["resource"] == resource}


def test_a_program_that_fits_and_is_bound_by_compute_needs_none():
    report = with_adam(16, options(), rows=1024, width=1024)
    assert (report.fits, report.bound_by, report.advice) == (True, "compute", [])
    assert "No change was found" not in str(report)


def test_a_report_says_when_nothing_would_help(tmp_path):
    report = poprep.report(xl(lambda ir: store(load((2**15, 2**15), popxl.float16))))
    assert (report.fits, report.bound_by, report.advice) == (False, "host", [])
    for text in (str(report), report.to_html(tmp_path / "report.html").read_text()):
        assert "No change was found that would lower the highest peak" in text
        assert "No change was found that would take 1% off the host traffic" in text


@pytest.mark.parametrize(("action", "location"), [("shard", sharded()), ("off_chip", OFF_CHIP)])
def test_what_the_optimizer_s_state_would_save(action, location):
    before = with_adam(6, options(8), width=WIDE)
    after = with_adam(6, options(8, optimizerStateTensorLocationSettings=location), width=WIDE)
    entry = advice(before)[action]
    assert (before.fits, entry["fits"], after.fits) == (False, True, True)
    assert entry["saved_bytes"] == before.peak_bytes[0] - entry["peak_bytes"][0]
    assert entry["peak_bytes"] == pytest.approx(after.peak_bytes, rel=0.02)
    assert entry["expected_step_seconds"] == pytest.approx(after.expected_step_seconds, rel=0.1)
    assert " ".join(str(before).split()).count(entry["text"]) == 1


def test_what_recomputing_would_save():
    before = with_adam(16, options(), rows=2**18)
    after = with_adam(16, options(autoRecomputation=popart.RecomputationType.Standard), rows=2**18)
    entry = advice(before)["recompute"]
    assert (before.fits, entry["fits"]) == (False, True)
    assert entry["peak_bytes"] == pytest.approx(after.peak_bytes, rel=0.15)
    assert entry["expected_step_seconds"] > before.expected_step_seconds
    assert before.advice[0] == entry


def test_what_recomputing_would_save_in_a_pipeline():
    before = with_adam(16, pipelined(accumulation=8), ipus=4, rows=2**17)
    recomputing = pipelined(accumulation=8, autoRecomputation=popart.RecomputationType.Pipeline)
    after = with_adam(16, recomputing, ipus=4, rows=2**17)
    assert advice(before)["recompute"]["peak_bytes"] == after.peak_bytes


def test_changes_are_combined_if_none_is_enough():
    entries = advice(with_adam(8, options(8), rows=2 * WIDE, width=WIDE))
    assert list(entries)[-1] == "together"
    assert not any(entry["fits"] for action, entry in entries.items() if action != "together")
    assert entries["together"]["saved_bytes"] > max(
        entries[x]["saved_bytes"] for x in ("shard", "off_chip", "recompute")
    )


def test_a_chip_without_streaming_memory_is_not_told_to_use_it():
    assert "off_chip" not in advice(with_adam(3, options(2), "mk1", width=WIDE))


def test_a_program_that_streaming_memory_bounds():
    before = with_adam(4, options(4, optimizerStateTensorLocationSettings=OFF_CHIP), rows=1, width=1024)
    location = sharded(storage=popart.TensorStorage.OffChip)
    after = with_adam(4, options(4, optimizerStateTensorLocationSettings=location), rows=1, width=1024)
    entries = advice(before, "streaming memory")
    assert entries["shard"]["saved_bytes"] == before.remote_traffic_bytes - after.remote_traffic_bytes
    assert entries["on_chip"]["saved_bytes"] == before.remote_traffic_bytes


def test_a_program_that_ipu_links_bound():
    def report(accumulation, batches):
        return poprep.report(mlp(16, options(16, accumulation), rows=1, batches=batches))

    entries, sent = advice(report(2, 2), "ipu-link"), 2 * 16 * WEIGHT * 2 * 15 // 16
    assert entries["accumulate"]["saved_bytes"] == sent - report(4, 1).collective_bytes
    assert entries["float16"]["saved_bytes"] == sent // 2


def test_popxl_s_optimizer_state_is_found_by_its_use():
    def build(ir):
        w, momentum = (popxl.variable(np.broadcast_to(np.float32(0), (12_000, 12_000))) for _ in range(2))
        x = load((1, 12_000))
        store(y := x @ w)
        ops.var_updates.accumulate_(momentum, ops.reshape(y, (12_000,)))
        ops.scaled_add_(w, momentum, b=-0.1)

    with poprep.without_weights():
        report = poprep.report(xl(build, replicas=4))
    assert advice(report)["shard"]["saved_bytes"] == 12_000**2 * 4 * 3 // 4


@pytest.mark.parametrize(
    ("front_end", "option"),
    [("popart", "weightTensorLocationSettings"), ("popxl", "popxl.remote_variable"), ("poptorch", "setWeightLocation")],
)
def test_running_out_of_memory_names_one_front_end_s_options(front_end, option):
    with poprep.without_weights():
        program = core_of(mlp(1, width=2**15)).program
    message = find_excess(program, BOW, front_end).message
    assert option in message
    assert ("virtualGraphMode" in message) == (front_end == "popart")
