"""Every function that writes a file that its caller names treats the path alike."""

import os

import numpy as np
import pytest

import popart
import poprep
from tests.frontends.popart.sessions import prepared, scaling


def session():
    builder, y, loss = scaling()
    return prepared(builder, [y], loss=loss)


WRITERS = {
    "save_checkpoint": lambda path: poprep.save_checkpoint(session(), path),
    "write_checkpoint": lambda path: poprep.write_checkpoint(path, {"w": np.ones(2)}),
    "modelToHost": lambda path: session().modelToHost(path),
    "compileAndExport": lambda path: session().compileAndExport(path),
    "saveExecutable": lambda path: session().saveExecutable(path),
    "saveVariables": lambda path: session().saveVariables(path),
    "saveModelProto": lambda path: scaling()[0].saveModelProto(path),
    "saveInitializersExternally": lambda path: scaling()[0].saveInitializersExternally(["w"], path),
    "to_json": lambda path: poprep.report(session()).to_json(path),
    "to_html": lambda path: poprep.report(session()).to_html(path),
    "to_trace": lambda path: poprep.report(session()).to_trace(path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_tilde_is_expanded_and_a_url_or_a_pipe_is_refused(tmp_path, monkeypatch, writer):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)  # So that a writer which opens the pipe does not hang.
    for path, message in (("gs://bucket/file", "is a URL"), (str(pipe), "a pipe")):
        with pytest.raises(popart.popart_exception, match=message):
            WRITERS[writer](path)
    os.close(reader)
    WRITERS[writer]("~/file")
    assert (sorted(os.listdir()), os.listdir(home), pipe.is_fifo()) == (["home", "pipe"], ["file"], True)


def test_a_manager_treats_its_folder_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(popart.popart_exception, match="is a URL"):
        poprep.CheckpointManager("s3://bucket/run")
    assert poprep.CheckpointManager("~/run").save(session(), 1).parent == tmp_path / "run"
