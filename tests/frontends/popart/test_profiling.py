"""Reports for unmodified programs, and the check of a hardware device's memory."""

import json
import os

import numpy as np
import pytest

import popart
import poprep
import popxl
from poprep.testing import run_on_ranks
from tests.poprep.compiler.training.sessions import options, sharded
from tests.poprep.reports.sessions import WEIGHT, load, mlp, offline, store, weight, xl


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def prepared(**arguments):
    session = mlp(**arguments)
    session.prepareDevice(loadEngine=False)
    return session


def test_poprep_report_writes_a_report_for_each_session(tmp_path, monkeypatch):
    monkeypatch.setenv("POPREP_REPORT", "my reports")
    monkeypatch.setenv("POPREP_REPORT_SYSTEM", "ipu-pod16")
    prepared(layers=1).prepareDevice(loadEngine=False)
    prepared(layers=2)
    xl(lambda ir: store(load() @ weight()))
    folder = tmp_path / "my reports"
    names = ["fromIr", "training-2", "training"]
    assert files(folder) == [f"{name}/report.{kind}" for name in names for kind in ("html", "json")]
    figures = [json.loads((folder / name / "report.json").read_text()) for name in names]
    assert [(x["system"], x["variable_bytes"]) for x in figures] == [("ipu-pod16", n * WEIGHT) for n in (1, 2, 1)]


@pytest.mark.parametrize(
    ("engine", "name", "folder"),
    [
        ({"autoReport.all": "true", "autoReport.directory": "profile"}, "bert", "profile/bert"),
        ({"autoReport.outputGraphProfile": "True"}, "bert", "bert"),
        ({"autoReport.all": "true", "autoReport.directory": "profile"}, "../up", "profile/.._up"),
        ({"autoReport.all": "true", "autoReport.directory": "profile"}, "..", "profile/_"),
        ({"autoReport.all": "false", "autoReport.directory": "profile"}, "bert", None),
        ({}, "bert", None),
    ],
)
def test_auto_report_options(tmp_path, engine, name, folder):
    prepared(settings=options(engineOptions=engine), name=name)
    assert files(tmp_path) == ([f"{folder}/report.html", f"{folder}/report.json"] if folder else [])


def test_auto_report_options_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": true, "autoReport.directory": "profile"}')
    prepared()
    assert files(tmp_path) == ["profile/training/report.html", "profile/training/report.json"]
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "{autoReport.all: true}")
    with pytest.raises(popart.poplar_exception, match="POPLAR_ENGINE_OPTIONS must be a JSON object"):
        prepared()


def test_a_report_folder_that_is_a_file(tmp_path, monkeypatch):
    (tmp_path / "taken").write_text("mine")
    monkeypatch.setenv("POPREP_REPORT", "taken")
    with pytest.raises(popart.popart_exception, match=r"Cannot make the folder '.*taken/training'.*POPREP_REPORT"):
        prepared()
    assert (tmp_path / "taken").read_text() == "mine"


def test_a_job_of_several_ranks_writes_one_report(tmp_path):
    def program():
        ir = popxl.Ir(replication=4)
        with ir.main_graph:
            popxl.ops.host_store(popxl.d2h_stream((), popxl.float32), popxl.variable(1.0))
        return poprep.report(popxl.Session(ir)).ranks

    assert run_on_ranks(program, 2, env={"POPREP_REPORT": os.fspath(tmp_path)}) == [2, 2]
    assert files(tmp_path) == ["fromIr/report.html", "fromIr/report.json"]
    assert "IPU 2: replica 2, virtual graph 0, group 0, rank 1" in (tmp_path / "fromIr/report.html").read_text()


def test_the_summary_report_is_the_table():
    session, other = prepared(), xl(lambda ir: store(load()))
    assert session.getSummaryReport() == session.getSummaryReport(False) == str(poprep.report(session))
    assert other._pb_session.getSummaryReport() == str(poprep.report(other))


def large(device, settings=None):
    """48 MiB of float16 weights, and three float32 tensors of their shape for Adam and accumulation."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [1, 8192], "x")
    table = builder.addInitializedInputTensor(np.zeros((8192, 3072), np.float16), "table")
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.matmul([x, table])])
    adam = popart.Adam({}, accum_type=popart.DataType.FLOAT)
    flow, settings = popart.DataFlow(1, [loss]), settings or options(accumulation=2)
    return popart.TrainingSession(builder.getModelProto(), flow, loss, adam, device, userOptions=settings)


def test_variables_that_cannot_fit_are_refused_on_hardware_only(tmp_path, monkeypatch):
    manager = popart.DeviceManager()
    large(manager.createIpuModelDevice({"ipuVersion": "ipu1"})).prepareDevice(loadEngine=False)
    large(offline(2, "ipu1"), options(2, 2, optimizerStateTensorLocationSettings=sharded())).prepareDevice(False)
    monkeypatch.setenv("POPREP_REPORT", "reports")
    with pytest.raises(popart.OutOfMemoryException) as raised:
        large(offline(1, "ipu1")).prepareDevice(loadEngine=False)
    message = str(raised.value)
    assert "IPU 0 alone take 336 MiB" in message
    assert "has 304 MiB (318,767,104 bytes)" in message
    assert "'Accl1___table' (float32[8192, 3072], 96.0 MiB)" in message
    assert "optimizerStateTensorLocationSettings" in message
    assert "Memory at the peak" in raised.value.getSummaryReport()
    assert raised.value.getProfilePath() == str(tmp_path / "reports/training/report.html")


def test_a_peak_above_capacity_is_a_warning(caplog):
    prepared(layers=4, rows=1 << 16)
    prepared(layers=4, rows=1 << 20, device=popart.DeviceManager().createIpuModelDevice({}))
    assert not caplog.messages
    assert not poprep.report(prepared(layers=4, rows=1 << 20)).fits
    (message,) = caplog.messages
    assert "estimated peak on IPU 0 is 1.50 GiB" in message
    assert "autoRecomputation" in message


def test_capacity_is_that_of_whole_ipus(caplog):
    prepared(rows=1 << 16, device=popart.DeviceManager().createOfflineIPUDevice({"tilesPerIPU": 4}))
    assert not caplog.messages
