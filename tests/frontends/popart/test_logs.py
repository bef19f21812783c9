import os
import subprocess
import sys

import pytest

import popart


def test_levels_apply_to_one_logger_or_to_all(capsys):
    session, builder = popart.getLogger("session"), popart.getLogger("builder")
    session.setLevel("debug")
    session.debug("100%")
    builder.info("hidden")
    popart.getLogger().setLevel("WARN")
    session.info("hidden")
    for write in (session.warn, builder.error, builder.critical):
        write("shown")
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert [(words[1], *words[3:]) for words in lines] == [
        ("popart:session", "D:", "100%"),
        ("popart:session", "W:", "shown"),
        ("popart:builder", "E:", "shown"),
        ("popart:builder", "C:", "shown"),
    ]
    with pytest.raises(popart.popart_exception, match="Unknown log level 'LOUD'"):
        session.setLevel("LOUD")


def test_an_empty_message_stays_empty(capsys):
    popart.getLogger().warn("")
    assert capsys.readouterr().err.endswith(" W: \n")


def test_the_environment_configures_logging(tmp_path):
    (tmp_path / "levels.json").write_text('{"ir": "INFO"}', encoding="utf-8-sig")
    settings = {"LEVEL": "OFF", "FORMAT": "[%l] %n %v", "DEST": tmp_path / "log", "CONFIG": tmp_path / "levels.json"}
    environment = os.environ | {f"POPART_LOG_{name}": str(value) for name, value in settings.items()}
    program = "import popart; popart.getLogger('ir').info('%d'); popart.getLogger('op').error('hidden')"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert (tmp_path / "log").read_text() == "[info] popart:ir %d\n"


def test_the_builder_traces_each_node(caplog):
    caplog.set_level(5, "popart")
    builder = popart.Builder()
    builder.aiOnnx.relu([builder.addInputTensor("FLOAT", [1])])
    assert "Adding ai.onnx.Relu" in caplog.text
