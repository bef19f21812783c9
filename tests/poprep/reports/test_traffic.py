"""Traffic, pinned to closed forms."""

import pytest

import popart
import poprep
import popxl
from popxl import ops
from tests.poprep.compiler.training.sessions import options, pipelined, sharded
from tests.poprep.reports.sessions import ACTIVATION, ROWS, WEIGHT, WIDTH, load, mlp, store, xl
from tests.poprep.reports.test_memory import adam, at_peak


def by_operation(report):
    totals = {}
    for transfer in report.traffic:
        totals[transfer["operation"]] = totals.get(transfer["operation"], 0) + transfer["bytes"]
    return totals


@pytest.mark.parametrize("k", [1, 2, 3, 4, 16])
def test_an_all_reduce_sends_2_k_minus_1_over_k_of_its_bytes(k):
    def build(ir):
        store(ops.collectives.replicated_all_reduce(load((48, 5)), group=ir.replica_grouping(group_size=k)))

    assert poprep.report(xl(build, replicas=48)).collective_bytes == 2 * (k - 1) * 48 * 5 * 4 // k


def test_gradients_are_reduced_once_in_each_batch():
    report = poprep.report(mlp(3, options(4, accumulation=5), batches=7))
    assert report.collective_bytes == 7 * 3 * WEIGHT * 2 * 3 // 4
    assert report.host_traffic_bytes == 7 * 5 * (ACTIVATION + 4)
    assert report.link_bytes == {"ipu-link": report.collective_bytes, "host": report.host_traffic_bytes}


def test_grouped_weights_are_reduced_within_their_groups():
    pairs = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, 2))
    assert poprep.report(mlp(1, options(8), variable_settings=pairs)).collective_bytes == WEIGHT


def test_scatters_and_gathers_send_padded_shards_and_a_slice_sends_nothing():
    def build(ir):
        x = load((10,))
        store(ops.collectives.replicated_all_gather(ops.collectives.replicated_reduce_scatter(x)))
        store(ops.collectives.replica_sharded_slice(x))

    sent = by_operation(poprep.report(xl(build, replicas=4)))
    assert (sent["reduce-scatter"], sent["all-gather"]) == (3 * 3 * 4, 3 * 3 * 4)


@pytest.mark.parametrize(("mode", "norms"), [(popart.AdamMode.Adam, 0), (popart.AdamMode.Lamb, 2)])
def test_sharded_state_sends_what_an_all_reduce_would_and_a_scalar_for_each_norm(mode, norms):
    report = poprep.report(mlp(1, options(4, optimizerStateTensorLocationSettings=sharded()), adam(mode)))
    sent = by_operation(report)
    assert (sent["reduce-scatter"], sent["all-gather"]) == (WEIGHT * 3 // 4, WEIGHT * 3 // 4)
    assert report.collective_bytes == WEIGHT * 3 // 2 + norms * 6
    assert [x["name"] for x in report.traffic if x["operation"] == "all-gather"] == ["w0"]


def test_a_sharded_accumulator_takes_a_reduce_scatter_in_each_micro_batch():
    report = poprep.report(mlp(1, options(4, accumulation=5, accumulatorTensorLocationSettings=sharded())))
    assert at_peak(report, "accumulator") == WEIGHT // 4
    assert report.collective_bytes == (5 + 1) * WEIGHT * 3 // 4


@pytest.mark.parametrize(
    ("group", "links"),
    [
        ({}, {"ipu-link": 2 * WEIGHT * 63 // 64, "gw-link": 2 * WEIGHT // 64 * 3 // 4}),
        ({"group_size": 64}, {"ipu-link": 2 * WEIGHT * 63 // 64}),
        ({"stride": 64}, {"gw-link": 2 * WEIGHT * 3 // 4}),
    ],
)
def test_groups_that_span_link_domains_use_gw_links(group, links):
    def build(ir):
        store(ops.collectives.replicated_all_reduce(load((WIDTH, WIDTH)), group=ir.replica_grouping(**group)))

    report = poprep.report(xl(build, replicas=256))
    assert report.system == "bow-pod256"
    assert report.link_bytes == links | {"host": 2 * WEIGHT}


def test_a_pipeline_copies_activations_forward_and_gradients_back():
    report = poprep.report(mlp(3, pipelined(accumulation=6), ipus=3))
    copies = sorted((x["operation"], x["ipu"], x["bytes"]) for x in report.traffic if x["category"] == "copy")
    hops = [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert copies == [(f"copy from IPU {source}", target, 6 * ACTIVATION) for source, target in hops]
    assert (report.copy_bytes, report.collective_bytes) == (4 * 6 * ACTIVATION, 0)


def test_nested_loops_and_calls_multiply_traffic_and_flops():
    def build(ir):
        buffer = popxl.remote_buffer((ROWS, WIDTH), popxl.float32)

        def inner():
            ops.remote_store(buffer, 0, ops.collectives.replicated_all_reduce(ops.exp(ops.remote_load(buffer, 0))))

        def outer():
            ops.repeat(body, 3)
            ops.call(body)

        body = ir.create_graph(inner)
        ops.repeat(ir.create_graph(outer), 1_000_000)

    report = poprep.report(xl(build, replicas=2))
    assert report.collective_bytes == 4_000_000 * ACTIVATION
    assert report.link_bytes["streaming memory"] == 8_000_000 * ACTIVATION
    assert report.flops == [4_000_000 * ROWS * WIDTH]


def test_a_conditional_counts_its_costlier_branch_and_says_so():
    def build(ir):
        x = load()
        reduced = ir.create_graph(lambda x: ops.collectives.replicated_all_reduce(x @ x.T @ x), x)
        store(*ops.conditional(load((), popxl.bool), ir.create_graph(lambda x: -x, x), reduced, [x], [x]))

    report = poprep.report(xl(build, replicas=2))
    assert (report.collective_bytes, report.flops) == (ACTIVATION, [4 * ROWS * ROWS * WIDTH])
    assert "conditional" in report.notes[0]


def test_an_all_reduce_over_a_replica_s_ipus_is_a_ring_too():
    def build(ir):
        xs = []
        for ipu in range(4):
            with popxl.ipu(ipu):
                xs.append(load())
        for ipu, y in enumerate(ops.collectives.all_reduce(xs)):
            with popxl.ipu(ipu):
                store(y)

    report = poprep.report(xl(build))
    assert (report.copy_bytes, len(report.peak_bytes)) == (4 * ACTIVATION * 2 * 3 // 4, 4)
