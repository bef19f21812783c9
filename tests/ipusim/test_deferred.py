"""Gradients that stay formulas of terms until their sum: the same bits as whole ones, in a fraction of the memory."""

import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest

import popxl
from ipusim.engine import blocks, deferred, footprint
from ipusim.ops.collective import AllReduce
from ipusim.ops.grouped_products import GroupedOuterProduct
from ipusim.ops.matmul import matmul
from ipusim.ops.shape import Transpose
from poprep_collectives import Grouping
from popxl import ops
from popxl.ops import collectives, var_updates
from tests.running import assert_same_bits, run_on_layout


@dataclass(frozen=True)
class Job:
    """Accumulates made-up gradients of one (rows, width) weight, and sums them over replicas."""

    terms: str = "product"
    replicas: int = 6
    steps: int = 3
    rows: int = 203
    width: int = 171
    depth: int = 4
    dtype: str = "float32"
    accumulate: str = "sum"
    group: int | None = None
    scatter: bool = False
    scale: float = 1.0
    stochastic: bool = False
    own_factor: bool = False
    transposed: bool = False
    lines_read: int = 0

    def run(self):
        ir, rng, dtype = popxl.Ir(self.replicas), np.random.default_rng(0), getattr(popxl, self.dtype)
        ir.num_host_transfers = self.steps
        ir._pb_ir.getSessionOptions().enableStochasticRounding = self.stochastic
        leading, shape = (self.steps, self.replicas), (self.rows, self.width)
        host = {
            "x": rng.standard_normal((*leading, self.depth, self.rows)).astype(dtype.as_numpy()),
            "dy": (rng.standard_normal((*leading, self.depth, self.width)) * self.scale).astype(dtype.as_numpy()),
            # Few lines, so that replicas meet on them, and some that are out of range.
            "ids": rng.choice([0, 1, 7, 8, 100, self.rows - 1, self.rows], (*leading, self.depth)).astype(np.int32),
            "factor": rng.standard_normal(leading).astype(np.float32),
        }

        def micro_batch(total, count):
            x, dy, ids, factor = (ops.host_load(stream) for stream in streams)
            if self.terms == "sparse_accumulate":
                return var_updates.sparse_accumulate_(total, dy, ids % self.rows, f=-0.5), count
            table = ops.init(shape, dtype)
            forward = ir.create_graph(ops.gather, table, ids, zero_OOR=True)
            backward = popxl.transforms.autodiff(forward)
            (scattered,) = ops.call(
                backward.graph, dy, inputs_dict=backward.inputs_dict(ops.call_with_info(forward, table, ids))
            )
            product = (dy.T @ x * 2).T if self.transposed else x.T @ dy
            gradient = {"product": product, "scatter": scattered, "tied": product + scattered}[self.terms]
            if self.accumulate == "mean":
                return var_updates.accumulate_mean_(total, gradient, count), count + 1
            return var_updates.accumulate_(total, gradient, factor if self.own_factor else None), count

        with ir.main_graph, popxl.in_sequence():
            streams = [popxl.h2d_stream(a.shape[2:], popxl.dtype.as_dtype(a)) for a in host.values()]
            start = popxl.variable(np.full(shape, self.accumulate == "onto_ones", dtype.as_numpy()))
            carried = start + 0, ops.init((), popxl.float32)
            total, _ = ops.repeat(ir.create_graph(micro_batch, *carried), self.steps, *carried)
            group = ir.replica_grouping(group_size=self.group)
            reduce = collectives.replicated_reduce_scatter if self.scatter else collectives.replicated_all_reduce
            total = reduce(total, "mean", group)
            total = total[: self.lines_read] if self.lines_read else total
            ops.host_store(stream := popxl.d2h_stream(total.shape, dtype), total)
        with popxl.Session(ir, "ipu_hw") as session:
            return session.run(dict(zip(streams, host.values())))[stream][0]


VARIATIONS = [
    {},
    {"replicas": 16, "group": 4},
    {"replicas": 5, "scatter": True},
    {"accumulate": "mean"},
    {"accumulate": "onto_ones"},
    {"own_factor": True},
    {"dtype": "float16"},
    {"dtype": "float16", "scale": 12000},
    {"dtype": "float16", "stochastic": True},
    {"dtype": "bfloat16", "accumulate": "mean"},
    {"steps": 40},
]
JOBS = [Job(terms, **changes) for terms in ("product", "scatter", "tied") for changes in VARIATIONS] + [
    Job("sparse_accumulate"),
    Job("sparse_accumulate", dtype="float16", accumulate="onto_ones"),
    Job("scatter", rows=40000, width=1),
    Job(transposed=True),
    Job(rows=1200, width=1100, depth=270, replicas=2, steps=2),
]


def name_of(job):
    return "-".join(f"{key}={value}" for key, value in vars(job).items() if value != getattr(Job, key)) or "plain"


@pytest.mark.parametrize("job", JOBS, ids=name_of)
def test_deferring_changes_no_bit(job, monkeypatch):
    sums = []
    add_to = deferred.Deferred.add_to
    monkeypatch.setattr(deferred.Deferred, "add_to", lambda *arguments: sums.append(add_to(*arguments)))
    in_one_block = job.run()
    assert sums
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(deferred, "_DEEPEST_SUM", 30)
    in_blocks = job.run()
    monkeypatch.setattr(footprint, "_WAVE_BYTES", 1)
    in_waves = job.run()
    sums.clear()
    monkeypatch.setattr("ipusim.engine.segments.deferred_slots", lambda regions: set())
    whole = job.run()
    assert not sums and whole.any()
    for result in (in_one_block, in_blocks, in_waves):
        assert result.tobytes() == whole.tobytes()


@pytest.mark.parametrize("terms", ["product", "scatter", "tied"])
def test_no_replica_holds_a_whole_gradient(terms):
    job = Job(terms, replicas=16, steps=2, rows=4096, width=256, lines_read=1)
    replace(job, replicas=2).run()  # Compiling takes memory too.
    tracemalloc.start()
    try:
        job.run()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 4 * job.rows * job.width


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("form", ["alone", "two", "with_product", "transposed"])
def test_deferring_the_gradients_of_experts_changes_no_bit(form, dtype, monkeypatch):
    rng, (replicas, lines, experts, m, n) = np.random.default_rng(0), (6, 24, 3, 150, 171)
    a, b, wide = (rng.standard_normal((replicas, lines, x)).astype(dtype) for x in (m, n, experts * m))
    # Some experts get no lines, and some lines no expert.
    ends = np.sort(rng.choice([0, 5, 6, 20, lines], (replicas, experts)), 1).astype(np.int32)

    def summed(a, b, wide, ends):
        gradient = GroupedOuterProduct()(a, b, ends)
        if form == "two":
            gradient = gradient * 0.5 + GroupedOuterProduct()(a * 3, b, ends)
        elif form == "with_product":
            gradient = gradient + matmul(Transpose((1, 0))(wide), b).reshape(gradient.shape)
        elif form == "transposed":
            gradient = Transpose((0, 2, 1))(gradient)
        return AllReduce(Grouping([0] * replicas))(gradient)

    sums, add_to = [], deferred.Deferred.add_to
    monkeypatch.setattr(deferred.Deferred, "add_to", lambda *arguments: sums.append(add_to(*arguments)))
    layouts = [{}, {"ranks": 3}, {"threads": 2, "block_bytes": 1}]
    results = [run_on_layout(summed, [a, b, wide, ends], **layout)[0] for layout in layouts]
    assert sums or form == "transposed"
    monkeypatch.setattr("ipusim.engine.segments.deferred_slots", lambda regions: set())
    (whole,) = run_on_layout(summed, [a, b, wide, ends])
    assert whole.any()
    for result in results:
        assert_same_bits(result, whole)
