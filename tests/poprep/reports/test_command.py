"""`poprep report` on whole programs and on saved reports."""

import json
import sys
from xml.etree import ElementTree

import pytest

import poprep
from poprep.cli import main
from tests.poprep.compiler.training.sessions import options
from tests.poprep.reports.sessions import mlp

PROGRAM = """
import atexit, os, sys
import numpy as np
import popdist, popxl

atexit.register(lambda: open("saved at exit", "w"))
print("building with", sys.argv[1:], popdist.getNumIpusPerReplica())
os.mkdir("elsewhere"), os.chdir("elsewhere")
ir = popxl.Ir(replication="popdist")
with ir.main_graph:
    w = popxl.variable(np.broadcast_to(np.float16(0), (2**19, 2**19)), name="w")
    popxl.ops.collectives.replicated_all_reduce_(w)
try:
    popxl.Session(ir, "ipu_hw")
finally:
    open("went on", "w")
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(text):
    return [line.split() for line in text.splitlines()]


def test_a_program_of_512_gib_is_reported_on_and_stopped(tmp_path, capfd):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "train.py", "--json", "--", "a b"]
    flags = ["--replicas", "128", "--ipus-per-replica", "2", "--system", "ipu-pod256", "--json", "--html", "a.html"]
    assert main(["report", *flags, "--", *command]) == 0
    printed = capfd.readouterr()
    figures = json.loads(printed.out)
    assert (figures["replicas"], figures["system"], figures["fits"]) == (128, "ipu-pod256", False)
    assert (figures["variable_bytes"], figures["collective_bytes"]) == (2**39, 2**40 * 127 // 128)
    assert figures["name"].endswith("train.py --json -- 'a b'")
    assert "building with ['--json', '--', 'a b'] 2" in printed.err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.html", "elsewhere", "train.py"]


def test_a_script_stops_at_its_popart_program_and_an_error_there_is_shown(tmp_path, capfd):
    (tmp_path / "train.py").write_text(
        "import popart\n"
        "builder, options = popart.Builder(), popart.SessionOptions()\n"
        "options.enableReplicatedGraphs, options.replicatedGraphCount = True, 32\n"
        "y = builder.aiOnnx.tanh([builder.addInputTensor('FLOAT', [4])])\n"
        "device = popart.DeviceManager().acquireAvailableDevice(32)\n"
        "popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), device, userOptions=options)\n"
    )
    script = tmp_path / "job"
    script.write_text(f"#!/bin/sh\n'{sys.executable}' train.py && touch published\n")
    script.chmod(0o755)
    assert main(["report", "--system", "bow-pod16", "--", "./job"]) == 2
    assert "The job needs 32 IPUs" in capfd.readouterr().err
    assert not (tmp_path / "published").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "sh", "-c", "exit 7"], "ended with status 7 before it made a session"),
        (["--", "absent.py"], "Cannot run 'absent.py'"),
        (["--", "poprun", "--num-replicas", "4", "python", "a.py"], "Leave out poprun"),
        (["--system", "pod17", "--", "touch", "ran"], "Unknown system 'pod17'"),
        (["--html", "absent/a.html", "--", "touch", "ran"], "Give --html a file in a folder that exists"),
        (["--against", "absent.json", "--", "touch", "ran"], "absent.json"),
    ],
)
def test_a_command_that_cannot_give_a_report(arguments, message, tmp_path, capfd):
    assert main(["report", *arguments]) == 2
    assert message in capfd.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a FILE, or give a command"),
        (["python", "train.py"], "Put -- before a command"),
        (["a.json", "--replicas", "4"], "are for a command"),
        (["--replicas", "0", "--", "true"], "at least 1"),
    ],
)
def test_bad_usage(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments])
    assert message in capsys.readouterr().err


def test_two_reports_side_by_side(tmp_path, capsys):
    first, second = poprep.report(mlp(4, options(2))), mlp(2, options(2))
    first.to_json("a.json"), second.compileAndExport("b.popef")
    assert main(["report", "a.json", "--against", "b.popef"]) == 0
    lines = words(capsys.readouterr().out)
    assert lines[:2] == [["A", "is", "a.json"], ["B", "is", "b.popef"]]
    assert ["variables", "on", "chip", "64.0", "KiB", "32.0", "KiB", "2.00"] in lines
    assert lines[2:] == words(first.against(poprep.report(second)))[2:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_prints_as_the_report_did(encoding, tmp_path, capsys):
    report = poprep.report(mlp())
    (tmp_path / "-folder").mkdir()
    (tmp_path / "-folder" / "report.json").write_text(json.dumps(report.to_dict()), encoding=encoding)
    assert main(["report", "--", "-folder"]) == 0
    assert capsys.readouterr().out == f"{report}\n"


def test_a_saved_report_without_an_expected_time_still_compares(tmp_path, capsys):
    figures = poprep.report(mlp()).to_dict()
    poprep.report(mlp()).to_json("new.json")
    for key in ("expected_step_seconds", "expected_batch_seconds", "advice", "remote_by_kind"):
        del figures[key]
    del figures["ipus"][0]["expected_seconds"]
    (tmp_path / "old.json").write_text(json.dumps(figures))
    assert main(["report", "old.json", "--against", "new.json"]) == 0
    assert ["step", "time,", "expected", "-"] in [line[:4] for line in words(capsys.readouterr().out)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cut.json"], "'cut.json' is not a whole report"),
        (["other.json"], "'other.json' is not a whole report"),
        (["a.json", "--trace", "t.json"], "--trace needs the whole schedule"),
        (["a.json", "--system", "c600"], "is a report for bow-pod64, not for c600"),
    ],
)
def test_what_a_saved_report_cannot_give(arguments, message, tmp_path, capsys):
    text = poprep.report(mlp()).to_json("a.json").read_text()
    (tmp_path / "cut.json").write_text(text[:-20])
    (tmp_path / "other.json").write_text('{"learning_rate": 0.1}')
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_picture_is_well_formed_and_keeps_names_as_text():
    name = "</svg>&\x1b"
    mlp(name=name).compileAndExport("a.popef")
    assert main(["report", "a.popef", "--svg", "a.svg"]) == 0
    assert ElementTree.parse("a.svg").getroot().tag == "{http://www.w3.org/2000/svg}svg"
    text = poprep.report(mlp(name=name)).to_svg("b.svg").read_text()
    texts = list(ElementTree.fromstring(text).itertext())
    assert {"</svg>&\\x1b on bow-pod64", "Expected step", "Step, lower bound", "Memory of IPU 0"} <= set(texts)
    assert "var(" not in text
