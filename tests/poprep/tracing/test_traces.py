"""What a trace holds, for PopXL and PopART: values, loops, ranks, files, the page and the commands."""

import re
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import popart
import poprep
import popxl
from ipusim.errors import popart_exception
from poprep.cli import main
from poprep.testing import assert_same_on_ranks, run_on_ranks
from poprep.tracing import outline
from popxl import ops
from tests import jobs
from tests.poprep.tracing.popxl_job import Job


def popart_step(x, width=6, dtype=np.float32, **options):
    """Train two layers on `x`, which is (batches, accumulation, replicas, rows, features)."""
    rng, builder = np.random.default_rng(0), popart.Builder()
    batches, accumulation, replicas, *shape = x.shape
    given = builder.addInputTensor(popart.TensorInfo(np.dtype(dtype), shape), "x")
    weights = [rng.normal(0, 0.3, size).astype(dtype) for size in ((shape[1], width), (width, 4))]
    first, second = (builder.addInitializedInputTensor(w, name) for w, name in zip(weights, ("first", "second")))
    hidden = builder.aiOnnx.tanh([builder.aiOnnx.matmul([given, first])], "hidden")
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.matmul([hidden, second])], 1.0)
    settings = popart.SessionOptions()
    settings.enableReplicatedGraphs, settings.replicatedGraphCount = True, replicas
    settings.enableGradientAccumulation, settings.accumulationFactor = True, accumulation
    settings.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    settings.enableStochasticRounding = dtype == np.float16
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": replicas})
    optimizer = popart.Adam({"defaultLearningRate": (0.01, True), "defaultEps": (1e-3, True)})
    flow = popart.DataFlow(batches, [loss])
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device, userOptions=settings)
    session.prepareDevice()
    session.setRandomSeed(1) if dtype == np.float16 else None
    session.weightsFromHost()
    io = popart.PyStepIO({given: x.astype(dtype)}, session.initAnchorArrays())
    if options.pop("traced", True):
        with poprep.trace(session, **options) as trace:
            session.run(io)
    else:
        trace = session.run(io)
    return trace, hidden, weights, [poprep.testing.replica_values(session, name)[0] for name in (first, second)]


def inputs(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def test_values_and_gradients_are_those_of_the_formulas():
    x = inputs(1, 2, 4, 3, 5)
    trace, hidden, (first, second), after = popart_step(x)
    values = np.tanh(x[0] @ first)
    gradients = np.sign(values @ second) @ second.T / 12
    np.testing.assert_allclose(trace[hidden], values[1], atol=1e-6)
    np.testing.assert_allclose(trace.value(hidden, micro_batch=1), values[0], atol=1e-6)
    np.testing.assert_allclose(trace.gradient(hidden), gradients[1], atol=1e-6)
    np.testing.assert_allclose(trace["Gradient___first"], x[0, 1].mT @ (gradients * (1 - values**2))[1], atol=1e-6)
    np.testing.assert_array_equal(trace["first"], [after[0]] * 4)
    assert (trace.groups("first"), trace.groups(hidden)) == ([[0, 1, 2, 3]], [[0], [1], [2], [3]])
    assert hidden in trace.names() and hidden in trace and "other" not in trace
    assert trace.findings() == []


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("budget_mb", [0, 256])
@pytest.mark.slow
def test_tracing_changes_no_bit_of_compiled_and_deferred_ops(dtype, budget_mb):
    x = inputs(2, 2, 4, 16, 1024)
    *_, plain = popart_step(x, 1024, dtype, traced=False)
    *_, traced = popart_step(x, 1024, dtype, budget_mb=budget_mb)
    assert [w.tobytes() for w in plain] == [w.tobytes() for w in traced]


def test_a_difference_names_the_micro_batch_and_the_replica_of_a_changed_input():
    x = inputs(2, 3, 4, 3, 5)
    changed = x.copy()
    changed[1, 1, 2, 0, 4] += 1e-3
    a, b = popart_step(x)[0], popart_step(changed)[0]
    difference = poprep.first_difference(a, b)
    assert (difference.op, difference.micro_batch, difference.replicas) == ("HostLoad", 5, (2,))
    assert difference.values == (x[1, 1, 2, 0, 4], changed[1, 1, 2, 0, 4])
    assert "element [0, 4] on replica 2" in str(difference)
    assert poprep.first_difference(a, b, atol=1e-2) is None
    with pytest.raises(popart_exception, match="0 or more"):
        poprep.first_difference(a, b, rtol=-1)


def test_statistics_stand_in_for_values_beyond_the_budget():
    x = inputs(1, 2, 4, 3, 5)
    a, b, c = (popart_step(x + shift, budget_mb=0)[0] for shift in (0, 1e-7, 1e-2))
    assert poprep.first_difference(a, b) is not None
    assert poprep.first_difference(a, b, 1e-4, 1e-5) is None
    assert poprep.first_difference(a, c, 1e-4, 1e-5).op == "HostLoad"
    assert a.groups("first") == [[0, 1, 2, 3]]
    with pytest.raises(KeyError, match=r"beyond the trace's budget. Trace with only='first'"):
        a["first"]


def test_replicas_agree_with_accumulation_on_the_same_batch():
    x = inputs(2, 2, 4, 3, 5)
    many, few = popart_step(x)[0], popart_step(x.reshape(2, 4, 2, 3, 5))[0]
    assert poprep.first_difference(many, few, 1e-4, 1e-6) is None


def test_only_chooses_what_is_kept_and_refuses_a_wrong_name():
    x = inputs(1, 2, 4, 3, 5)
    trace, hidden, *_ = popart_step(x, only="Tan*")
    assert trace[hidden].shape == trace.gradient(hidden).shape == (4, 3, 6)
    with pytest.raises(KeyError, match="was not recorded"):
        trace["Gradient___second"]
    with pytest.raises(KeyError, match="Did you mean 'first'"):
        trace["frist"]
    with pytest.raises(popart_exception, match=r"'decoder', which matches no tensor or module.*'first'"):
        popart_step(x, only=["decoder"])


def test_the_latest_runs_keep_their_values():
    trace = Job().traced(4, budget_mb=0.1)
    assert trace.runs == [1, 2, 3, 4]
    assert trace["block1"].shape == (16, 2, 8)
    assert trace.groups("block1", run=1) == np.arange(16).reshape(4, 4).tolist()
    with pytest.raises(KeyError, match="budget"):
        trace.value("block1", run=1)
    assert sum(x.values.nbytes for x in trace._records if x.values is not None) <= 0.1 * 2**20


def test_a_difference_beyond_the_recorded_iterations_shows_in_the_weights(monkeypatch):
    monkeypatch.setattr(outline, "_MOST_SUMMARY_BYTES", 1)
    x = inputs(3, 2, 4, 3, 5)
    changed = x.copy()
    changed[-1] *= 2
    assert poprep.first_difference(popart_step(x)[0], popart_step(changed)[0]).op == "Variable"


def branching(values):
    ir = popxl.Ir(replication=len(values))
    with ir.main_graph, popxl.in_sequence():
        given, taken = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
        x = ops.host_load(given)
        root, same = ir.create_graph(lambda x: ops.sqrt(x + 1), x), ir.create_graph(lambda x: x * 1, x)
        (y,) = ops.conditional(ops.greater(x * x, popxl.constant(1.0)), root, same, [x], [x])
        (y,) = ops.repeat(ir.create_graph(lambda y: y * 2, y), 3, y)
        ops.host_store(taken, y)
    with popxl.Session(ir, "ipu_model") as session, poprep.trace(session) as trace:
        session.run({given: np.float32(values)})
    return trace, root.outputs[0], y


def test_branches_and_loops_are_traced_on_the_replicas_that_run_them():
    trace, root, y = branching([3, 0.5, 8, -5])
    np.testing.assert_array_equal(trace[root], [2, 0, 3, np.nan])
    np.testing.assert_array_equal(trace[y], [16, 4, 24, np.nan])
    np.testing.assert_array_equal(trace.value(y, call=1), [4, 1, 6, np.nan])
    (finding,) = trace.findings()
    assert (finding.kind, finding.op, finding.replicas) == ("nan", "Sqrt", (3,))


def test_any_number_of_ranks_gives_one_trace(tmp_path):
    def save(name):
        trace = Job("missing").traced(2)
        trace.save(tmp_path / name)
        return trace["block1"], trace.groups("block0"), [str(x) for x in trace.findings()]

    expected = save("1.h5")
    for values, groups, findings in run_on_ranks(save, 2, "2.h5"):
        np.testing.assert_array_equal(values, expected[0])
        assert (groups, findings) == expected[1:]
    assert poprep.first_difference(tmp_path / "1.h5", tmp_path / "2.h5") is None
    loaded = poprep.load_trace(tmp_path / "2.h5")
    np.testing.assert_array_equal(loaded["block1"], expected[0])
    assert list(map(str, loaded.findings())) == expected[2]


def test_a_failing_comparison_of_ranks_says_how_to_find_the_op():
    with pytest.raises(AssertionError, match=r"poprep\.trace.*poprep\.first_difference"):
        assert_same_on_ranks(poprep.rank, ranks=(2,))


def test_the_finite_check_gives_the_place_of_the_first_nan(monkeypatch):
    (finding,) = Job("nan").traced().findings()
    monkeypatch.setenv("POPREP_CHECK", "finite")
    place = re.escape(finding.site.describe(finding.op))
    with pytest.raises(popart_exception, match=f"{place} made a NaN on replica 6, in run 1, micro-batch 1"):
        Job("nan").traced()


def test_an_empty_trace_and_a_wrong_session_are_refused():
    with poprep.trace(Job().session) as trace:
        pass
    with pytest.raises(popart_exception, match="The trace is empty"):
        trace.findings()
    with pytest.raises(TypeError, match="Expected a PopART or PopXL session"), poprep.trace(object()):
        pass


def test_the_page_has_no_script_and_keeps_names_as_text(tmp_path):
    with popxl.name_scope("<script>"):
        good, bad = Job().traced(), Job("nan").traced()
    texts = [bad.to_html(tmp_path / "a.html").read_text(), bad.to_html(tmp_path / "b.html", good).read_text()]
    for text, phrase in zip(texts, ("NaN on replicas 4-7", "The first difference")):
        tags, parser = [], HTMLParser()
        parser.handle_starttag = lambda name, attributes, tags=tags: tags.append((name, dict(attributes)))
        parser.feed(text)
        assert "script" not in dict(tags) and "&lt;script&gt;/block1" in text and phrase in text
        assert {f"#{x['id']}" for name, x in tags if name == "g"} == {x["href"] for name, x in tags if name == "use"}


PROGRAM = """
import sys
from tests.poprep.tracing.popxl_job import Job
job = Job(sys.argv[1])
with job.session:
    for step in range(5):
        job.step(step)
print("done")
"""


@pytest.mark.slow
def test_the_commands_trace_an_unchanged_program_on_any_ranks(tmp_path, capsys):
    def traced(name, bug, *launcher, runs="3-4"):
        words = ["-m", "poprep.cli", "trace", "-o", tmp_path / name, "--runs", runs, "--", *launcher]
        return jobs.run([sys.executable, *words, sys.executable, "-c", PROGRAM, bug])

    good, bad = traced("good.h5", "", *jobs.launcher_words("mpirun")), traced("bad.h5", "sum", runs="1-9")
    assert (good.returncode, good.stdout.count("done"), bad.returncode) == (0, 2, 0)
    assert (
        "Traced 2 runs" in good.stderr and "Traced 5 runs" in bad.stderr and "summed and others averaged" in bad.stderr
    )
    assert poprep.load_trace(tmp_path / "good.h5").runs == [3, 4]
    Job().traced(4).save(tmp_path / "alone.h5")
    a, b, c = (str(tmp_path / name) for name in ("good.h5", "alone.h5", "bad.h5"))
    assert main(["diff", a, b]) == 0 and "agree in the 2 runs" in capsys.readouterr().out
    assert main(["diff", b, c, "--html", str(tmp_path / "page.html")]) == 1
    assert "ReduceScatter" in capsys.readouterr().out and (tmp_path / "page.html").exists()
    assert main(["verify", a]) == 0 and main(["inspect", a]) == 2
    late = traced("good.h5", "", runs="8")
    assert late.returncode == 2 and "before it finished run 8" in late.stderr
    assert poprep.load_trace(a).runs == [3, 4]
