"""`gcipuinfo`, the `gc-*` commands and `pva`'s reports describe the simulated system."""

import json
import re
import sys

import pytest

import gcipuinfo
import popart
import popxl
import pva
from gcipuinfo import commands
from tests.sources import ROOT

SCRIPTS = dict(re.findall(r'^(gc-\w+) = "gcipuinfo.commands:(\w+)"', (ROOT / "pyproject.toml").read_text(), re.M))


@pytest.fixture
def output(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        getattr(commands, SCRIPTS[sys.argv[0]])()
        return capsys.readouterr().out

    return run


def test_attributes_are_known_and_measurements_are_not():
    system = gcipuinfo.gcipuinfo()
    assert system.getNamedAttributeForAll(gcipuinfo.DeviceId) == [str(id) for id in range(128)]
    assert system.getNamedAttributeForDevice(5, gcipuinfo.ClockFrequency) == "1850MHz"
    assert system.getDevices()[0].get(gcipuinfo.UserProcessId) is None  # Loggers poll for this.
    with pytest.raises(KeyError, match="no 'ipu power': it has no sensors"):
        system.getNamedAttributeForAll(gcipuinfo.IpuPower)


def test_the_commands_answer(output):
    assert json.loads(output("gc-inventory -j"))["devices"][0]["remote buffers"] == "1"
    assert output("gc-inventory").count("  tiles: 1472\n") == 128
    answers = [output(f"gc-info -d 3 --{flag}") for flag in ("ipu-count", "ipu-arch", "tile-clock-speed")]
    assert answers == ["128\n", "ipu2\n", "1850MHz\n"]
    assert "  id: 3\n" in output("gc-info --device-id 3 -i")
    with popart.DeviceManager().acquireDeviceById(130, connectionType=popart.DeviceConnectionType.OnDemand) as device:
        assert f"Id: [130], target: [Multi IPU], IPUs: {device.driverIds}" in output("gc-info -l")
    assert [len(card["ipus"]) for card in json.loads(output("gc-monitor --json"))["cards"]] == [4] * 32
    assert "Machine 31: IPUs 124 to 127" in output("gc-monitor")
    assert "nothing to reset" in output("gc-reset -d 0")


@pytest.mark.parametrize(
    ("line", "reason"),
    [("gc-info -d 128 -i", "IPUs 0 to 127"), ("gc-monitor -s", "no sensors"), ("gc-powertest", "measures hardware")],
)
def test_the_commands_fail_with_the_reason(line, reason, output, capsys):
    with pytest.raises(SystemExit) as stop:
        output(line)
    assert stop.value.code and reason in f"{stop.value.code}{capsys.readouterr().err}"


def test_a_report_knows_its_target_and_no_tile(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"autoReport\.all"):
        pva.openReport(tmp_path / "profile.pop")
    monkeypatch.setenv(
        "POPLAR_ENGINE_OPTIONS", json.dumps({"autoReport.all": "true", "autoReport.directory": str(tmp_path)})
    )
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        w = popxl.variable(1.0)
        w += 1
    popxl.Session(ir, "ipu_hw")
    (folder,) = tmp_path.iterdir()
    for path in (folder, folder / "profile.pop", folder / "report.json"):
        compilation = pva.openReport(path).compilation
        target = compilation.target
        assert (target.numReplicas, target.numTiles, target.bytesPerTile) == (4, 4 * 1472, 624 * 1024)
    with pytest.raises(AttributeError, match=r"no 'tiles'\. poprep does not lay programs out"):
        _ = compilation.tiles
