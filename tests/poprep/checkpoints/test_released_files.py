"""Files of every released format version. They are never regenerated: a change of format adds new ones."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import popart
import poprep
from poprep.cli import main
from poprep.session.executable_file import read_program
from poprep.tracing.findings import first_nan
from tests.frontends.popart.sessions import floats, on_device, prepared, run, scaling
from tests.poprep.checkpoints.sessions import counting, two_factors

KEPT = Path(__file__).parent / "files"


def test_a_checkpoint_of_version_1_stays_loadable():
    session, v = counting(2, retrieval_mode="all_replicas")
    metadata = poprep.load_checkpoint(session, KEPT / "checkpoint-v1.h5")
    assert repr(metadata) == repr({"epoch": 3, "order": np.arange(3, dtype=np.int32), "best": (np.float32(0.5), None)})
    assert session.get_tensor_data(v).tolist() == [[0, 1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7]]


def test_a_checkpoint_of_version_1_loads_strictly_without_frozen_weights_or_the_optimizers_kind():
    session, y = two_factors(frozen=True, first=(3, 4))
    poprep.load_checkpoint(session, KEPT / "checkpoint-v1-frozen.h5")
    outputs = [run(session, x=floats(1, 2))[y] for _ in range(2)]
    np.testing.assert_allclose(outputs, [[2.97, 7.92], [2.94, 7.842786]], rtol=1e-6)


def test_a_checkpoint_of_version_2_stays_loadable():
    session, y = two_factors(frozen=True)
    metadata = poprep.load_checkpoint(session, KEPT / "checkpoint-v2.h5")
    assert repr(metadata) == repr({"data": Path("a/b"), "scale": np.array([1.5], ml_dtypes.bfloat16)})
    outputs = [run(session, x=floats(1, 2))[y] for _ in range(2)]
    np.testing.assert_allclose(outputs, [[2.97, 7.92], [2.94, 7.842786]], rtol=1e-6)
    listed = poprep.read_checkpoint(KEPT / "checkpoint-v2.h5").listed
    assert (listed["Step___u"].optimizer, listed["w"].frozen) == ("Adam", True)


def test_a_report_of_the_first_release_is_shown_and_compared(capsys):
    report = str(KEPT / "report-v1.json")
    assert main(["report", report]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for part in ("on bow-pod64: 2 replicas", "Peak on an IPU 80.0 KiB", "Expected step 732 us", "train.py:43"):
        assert part in text
    assert main(["report", report, "--against", str(KEPT / "executable-v1.popef")]) == 0
    assert "80.0 KiB" in capsys.readouterr().out


def test_an_executable_of_version_1_stays_loadable():
    builder, y, loss = scaling()
    session = prepared(builder, [y], 2, loss, popart.SGD({"defaultLearningRate": (0.5, False)}), replicas=2)
    session.loadExecutable(KEPT / "executable-v1.popef")
    session.weightsFromHost()
    assert run(session, x=floats(*[1] * 8))[y].tolist() == [[[1, 2]] * 2, [[0, 1]] * 2]
    assert on_device(session) == [-1, 0]
    assert read_program(KEPT / "executable-v1.popef").execution.batches == 2


def test_a_trace_of_version_1_opens_whole(tmp_path):
    """Two replicas made two runs of two micro-batches: y = float16(sqrt(x * w)), then w += the sum of all x."""
    path, product = KEPT / "trace-v1.h5", "step_subgraph(0)/layer/mul_out"
    trace = poprep.load_trace(path)
    assert (trace.runs, len(trace.names())) == ([1, 2], 8)
    assert trace["w"].tolist() == [[11, 66], [11, 66]]
    assert trace.value(product, micro_batch=1).tolist() == [[9, 36], [9, 36]]
    assert trace[product].tolist() == [[121, 484], [-121, 484]]
    np.testing.assert_array_equal(trace["step_subgraph(0)/cast_out"], np.float16([[11, 22], [np.nan, 22]]), strict=True)

    # The first run's values were beyond the budget, so it has digests and statistics alone.
    with pytest.raises(KeyError, match="beyond the trace's budget"):
        trace.value(product, run=1)
    assert [trace.groups("layer", run=1, micro_batch=n) for n in (1, 2)] == [[[0], [1]], [[0, 1]]]
    page = trace.to_html(tmp_path / "groups.html").read_text()
    assert "Replica 0: mean 302.5, from 121 to 484" in page

    (nan,) = trace.findings()
    assert (nan.kind, nan.run, nan.micro_batch, nan.op, nan.replicas) == ("nan", 2, 2, "Sqrt", (1,))
    assert (nan.module, nan.source, nan.calls, nan.part) == ("layer", "train.py:14", ("train.py:18",), "forward")
    assert nan.code == "root = ops.sqrt(x * w)"
    assert first_nan(trace.recorded()[1]) == nan  # The points and statistics still lead to it.
    assert main(["diff", str(path), str(trace.save(tmp_path / "again.h5"))]) == 0
