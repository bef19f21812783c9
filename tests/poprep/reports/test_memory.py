"""Memory, pinned to closed forms."""

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.cost import most_bytes
from popxl import ops
from tests.poprep.compiler.training.sessions import options, pipelined, sharded
from tests.poprep.reports.sessions import ACTIVATION, PRODUCT_FLOPS, ROWS, WEIGHT, WIDTH, load, mlp, store, weight, xl

OFF_CHIP = popart.TensorLocationSettings(popart.TensorLocation(popart.TensorStorage.OffChip), 2, 2)
STEP_COUNTER = 4


def adam(mode=popart.AdamMode.Adam):
    return popart.Adam({"defaultLearningRate": (0.1, True)}, mode=mode)


def at_peak(report, kind, ipu=0):
    return report.ipus[ipu]["peak_by_kind"][kind]


def phased(phases, **fields):
    settings = options(virtualGraphMode=popart.VirtualGraphMode.ExecutionPhases, **fields)
    settings.executionPhaseSettings.phases, settings.executionPhaseSettings.stages = phases, 1
    return settings


def in_own_phase(builder, layer, made):
    for tensor in made:
        builder.executionPhase(tensor, layer)
    return made[-1]


@pytest.mark.parametrize("group", [2, 4, 8])
def test_sharding_divides_adam_state_by_the_group_size(group):
    domain = popart.CommGroup(popart.CommGroupType.Consecutive, group)
    whole = poprep.report(mlp(2, options(8), adam()))
    split = poprep.report(mlp(2, options(8, optimizerStateTensorLocationSettings=sharded(domain)), adam()))
    assert whole.variable_bytes == 2 * (3 * WEIGHT + STEP_COUNTER)
    assert split.variable_bytes == 2 * (WEIGHT + 2 * WEIGHT // group + STEP_COUNTER)
    assert at_peak(split, "optimizer_state") == 2 * (2 * WEIGHT // group + STEP_COUNTER)
    assert split.peak_bytes[0] < whole.peak_bytes[0]


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("accumulation", [None, 8])
@pytest.mark.parametrize("recomputation", [popart.RecomputationType.NoRecompute, popart.RecomputationType.Pipeline])
def test_stage_f_stashes_twice_the_later_stages_plus_one(stages, accumulation, recomputation):
    settings = pipelined(accumulation=accumulation, autoRecomputation=recomputation)
    report = poprep.report(mlp(2 * stages, settings, ipus=stages, batches=8))
    # Without recomputation a stage keeps its input and both its layers' outputs; with it, only its input.
    tensors = 3 if recomputation == popart.RecomputationType.NoRecompute else 1
    for f in range(stages - 1):
        entries = 2 * (stages - 1 - f) + 1
        stashes = [(x["ipu"], x["entries"], x["bytes"]) for x in report.stashes if x["stage"] == f]
        assert stashes == [(f, entries, entries * ACTIVATION)] * tensors
        assert at_peak(report, "stash", f) == tensors * entries * ACTIVATION
    assert at_peak(report, "stash", stages - 1) == 0
    assert [at_peak(report, "weight", ipu) for ipu in range(stages)] == [2 * WEIGHT] * stages


@pytest.mark.parametrize("accumulation", [None, 4])
def test_a_checkpoint_inside_a_stage_is_stashed(accumulation):
    def checkpoint(builder, layer, made):
        return builder.checkpointOutput(made[-1:])[0] if layer == 0 else made[-1]

    settings = pipelined(accumulation=accumulation, autoRecomputation=popart.RecomputationType.Pipeline)
    report = poprep.report(mlp(6, settings, ipus=2, batches=4, mark=checkpoint))
    assert [(x["name"].split(":")[0], x["entries"]) for x in report.stashes] == [("x", 3), ("Tanh", 3)]


def test_automatic_recomputation_lowers_the_peak_and_raises_the_flops():
    plain = poprep.report(mlp(16, rows=1024))
    recomputed = poprep.report(mlp(16, options(autoRecomputation=popart.RecomputationType.Standard), rows=1024))
    assert recomputed.peak_bytes[0] < 0.6 * plain.peak_bytes[0]
    assert plain.flops[0] < recomputed.flops[0] < 4 / 3 * plain.flops[0]


def test_marked_layers_are_dropped_and_run_twice():
    def all_but_every_fourth(builder, layer, made):
        for tensor in made if layer % 4 != 3 else ():
            builder.recomputeOutputInBackwardPass(tensor)
        return made[-1]

    rows, scale = 32 * ROWS, 32
    plain, marked = poprep.report(mlp(16, rows=rows)), poprep.report(mlp(16, rows=rows, mark=all_but_every_fourth))
    assert marked.flops[0] - plain.flops[0] == 12 * scale * (PRODUCT_FLOPS + ROWS * WIDTH)
    assert at_peak(plain, "activation") // (scale * ACTIVATION) == 16  # The input, and all outputs but the last.
    assert at_peak(marked, "activation") // (scale * ACTIVATION) == 1 + 3 + 3  # It, three kept and three made again.


def test_off_chip_optimizer_state_is_on_chip_for_one_weight_at_a_time():
    report = poprep.report(mlp(8, options(optimizerStateTensorLocationSettings=OFF_CHIP), adam(), rows=1, batches=3))
    assert report.variable_bytes == 8 * (WEIGHT + STEP_COUNTER)
    assert report.remote_bytes == 8 * 2 * WEIGHT
    assert report.remote_traffic_bytes == 3 * 2 * report.remote_bytes
    assert at_peak(report, "optimizer_state") == 2 * WEIGHT + 8 * STEP_COUNTER


def test_phases_hold_one_phase_s_weights():
    report = poprep.report(mlp(8, phased(8, weightTensorLocationSettings=OFF_CHIP), rows=1, mark=in_own_phase))
    assert (report.variable_bytes, report.remote_bytes) == (0, 8 * WEIGHT)
    assert at_peak(report, "weight") == WEIGHT
    assert report.peak_bytes[0] < 2.2 * WEIGHT  # A weight and its gradient.
    # The last phase's backward pass follows its forward pass at once. Each weight is stored once.
    assert report.remote_traffic_bytes == (15 + 8) * WEIGHT


def test_phases_gather_a_sharded_weight_again_for_the_backward_pass():
    location = sharded(storage=popart.TensorStorage.OffChip)
    settings = phased(8, replicas=4, weightTensorLocationSettings=location)
    report = poprep.report(mlp(8, settings, rows=1, mark=in_own_phase))
    gathered = sum(x["bytes"] for x in report.traffic if x["operation"] == "all-gather")
    assert gathered == 14 * WEIGHT * 3 // 4  # The first layer's backward pass does not read its weight.
    assert report.peak_bytes[0] < 2.6 * WEIGHT


def test_off_chip_activations_wait_in_streaming_memory():
    kept = poprep.report(mlp(8, phased(8), rows=32 * ROWS, mark=in_own_phase))
    settings = phased(8, activationTensorLocationSettings=OFF_CHIP)
    parked = poprep.report(mlp(8, settings, rows=32 * ROWS, mark=in_own_phase))
    assert (kept.remote_bytes, parked.remote_bytes) == (0, 8 * 32 * ACTIVATION)
    assert parked.peak_bytes[0] < 0.5 * kept.peak_bytes[0]


def test_gradients_are_accumulated_as_they_appear():
    report = poprep.report(mlp(8, options(accumulation=4), rows=1))
    assert at_peak(report, "accumulator") == 8 * WEIGHT
    assert WEIGHT <= at_peak(report, "gradient") < 1.1 * WEIGHT


def test_stochastic_rounding_takes_no_float32_copies():
    def peak(rounds):
        def build(ir):
            ir._pb_ir.getSessionOptions().enableStochasticRounding = rounds
            x = load(dtype=popxl.float16)
            store(x @ x.T)

        return at_peak(poprep.report(xl(build, device="ipu_hw")), "activation")

    assert peak(True) == peak(False) == (ROWS * WIDTH + ROWS * ROWS) * 2


def test_the_largest_tensors_name_their_source_lines():
    largest = poprep.report(mlp(2, rows=32 * ROWS)).ipus[0]["largest"]
    assert [x["bytes"] for x in largest] == sorted((x["bytes"] for x in largest), reverse=True)
    (first_layer,) = (x for x in largest if x["name"] == "Tanh:0")
    file, line = first_layer["source"].rsplit(":", 1)
    with open(file) as source:
        assert "aiOnnx.tanh" in source.readlines()[int(line) - 1]


def test_views_and_updates_in_place_take_no_memory():
    def build(ir):
        w = weight()
        w += 1
        w += w.T.reshape((WIDTH * WIDTH,))[0]
        store(w.T[:3])

    report = poprep.report(xl(build))
    assert report.variable_bytes == WEIGHT
    assert report.peak_bytes[0] - WEIGHT == at_peak(report, "constant") == 4


def test_a_loop_keeps_what_it_carries_once_and_what_it_reads_to_the_end():
    def build(ir):
        def body(total, x):
            product = x @ x.T
            total += product
            total *= product @ product
            return total

        x, total = load(), load((ROWS, ROWS))
        (total,) = ops.repeat(ir.create_graph(body, total, x), 5, total, x)
        store(total)

    assert poprep.report(xl(build)).peak_bytes == [ACTIVATION + 3 * ROWS * ROWS * 4]


def test_explicit_recomputation_in_popxl():
    def costs(recomputes):
        def build(ir):
            def layer(x, w):
                return ops.tanh(ops.tanh(ops.tanh(x @ w) @ w) @ w)

            x, w = load((32 * ROWS, WIDTH)), weight()
            forward = ir.create_graph(layer, x, w)
            backward = popxl.transforms.autodiff(forward)
            calls = []
            for _ in range(8):
                calls.append((x, ops.call_with_info(forward, x, w)))
                x = calls[-1][1].outputs[0]
            dx = x
            for given, call in reversed(calls):
                call = ops.call_with_info(forward, given, w) if recomputes else call
                dx, dw = ops.call(backward.graph, dx, inputs_dict=backward.inputs_dict(call))
                store(dw)

        return poprep.report(xl(build))

    plain, recomputed = costs(False), costs(True)
    assert recomputed.flops[0] - plain.flops[0] == 8 * 3 * 32 * (PRODUCT_FLOPS + ROWS * WIDTH)
    assert plain.peak_bytes[0] // (32 * ACTIVATION) == 1 + 8 * 3 + 1
    assert recomputed.peak_bytes[0] // (32 * ACTIVATION) == 8 + 3 + 1


def test_popxl_s_remote_and_sharded_variables():
    def build(ir):
        data = np.zeros((WIDTH, WIDTH), np.float32)
        buffer = popxl.remote_buffer(data.shape, popxl.float32, entries=3)
        popxl.remote_variable(data, buffer, 1)
        _, shard = popxl.replica_sharded_variable(data)
        store(ops.remote_load(buffer, 1))
        store(shard)

    report = poprep.report(xl(build, replicas=4))
    assert (report.variable_bytes, report.remote_bytes) == (WEIGHT // 4, 3 * WEIGHT + WEIGHT // 4)
    assert (report.peak_bytes, report.remote_traffic_bytes) == ([WEIGHT + WEIGHT // 4 + 4], WEIGHT)  # With the offset.


@pytest.mark.parametrize(
    "settings",
    [
        options(),
        pipelined(accumulation=7),
        pipelined(autoRecomputation=popart.RecomputationType.Pipeline),
        pipelined(2, 7, weightTensorLocationSettings=sharded(storage=popart.TensorStorage.OffChip)),
    ],
)
def test_the_quick_bound_is_never_below_the_peak(settings):
    session = mlp(4, settings, adam(), ipus=4, batches=7, rows=32 * ROWS)
    assert max(poprep.report(session).peak_bytes) <= most_bytes(session.getIr())
