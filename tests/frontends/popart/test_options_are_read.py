"""An option either has an effect, or the manual says that it has none."""

import dataclasses
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import popart
import popxl
from popart._internal.records import Record
from popxl import ops
from tests.frontends.popart.sessions import prepared, run, scaling
from tests.poprep.compiler.training.sessions import Trainer, chain, linear, pipelined, sharded

MANUAL = Path(__file__).parents[3] / "docs" / "compatibility.md"
OPTIONS = {field.name for field in dataclasses.fields(popart.SessionOptions)}


def named_under(heading):
    """The words in backquotes in every section whose heading starts like this."""
    sections = re.findall(rf"^#+ {heading}.*?(?=^#|\Z)", MANUAL.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return set(re.findall(r"`(\w+)`", "".join(sections)))


def unread(record, known):
    """The fields, nested ones too, that are not known. Naming a group of settings in the manual covers its fields."""
    read, listed = known
    for name in (field.name for field in dataclasses.fields(record) if field.name not in listed):
        if name not in read:
            yield name
        elif isinstance(value := getattr(record, name), Record):
            yield from unread(value, known)


@pytest.fixture
def fields_read(monkeypatch):
    """A function that gives the fields read so far. Copying, comparing and hashing read them all, so do not count."""
    by_reader = defaultdict(set)

    def spy(record, name):
        by_reader[sys._getframe(1).f_code].add(name)
        return object.__getattribute__(record, name)

    monkeypatch.setattr(Record, "__getattribute__", spy, raising=False)
    return lambda: {
        name
        for reader, names in by_reader.items()
        if reader.co_name not in ("__eq__", "__repr__") and len(names & OPTIONS) < len(OPTIONS) / 2
        for name in names
    }


def test_popart_reads_every_option_that_is_not_listed(fields_read, tmp_path):
    settings = pipelined(
        2, 5, weightTensorLocationSettings=sharded(), useHostCopyOps=True, enableExplicitMainLoops=True
    )
    Trainer(chain(), popart.ConstSGD(1), settings, ipus=3).session.modelToHost(tmp_path / "model.onnx")
    settings = popart.SessionOptions(enableDistributedReplicatedGraphs=True, enableLoadAndOffloadRNGState=True)
    settings.automaticLossScalingSettings.enabled = True
    Trainer(linear(np.float16), popart.SGD({"lossScaling": (2, False)}), settings).session.getRNGState()
    builder, y, _ = scaling()
    session = prepared(builder, [y], enableEngineCaching=True, cachePath=tmp_path)
    run(session, x=np.ones(2, np.float32))
    with pytest.raises(popart.popart_exception):
        session.getCycleCount()
    known = fields_read(), named_under("Accepted")
    assert ", ".join(sorted(set(unread(popart.SessionOptions(), known)))) == ""


def test_popxl_reads_exactly_the_options_that_are_listed_for_it(fields_read, tmp_path):
    ir = popxl.Ir(replication=2)
    options = ir._pb_ir.getSessionOptions()
    options.enableEngineCaching, options.cachePath, options.logDir = True, tmp_path, tmp_path
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 2
    with ir.main_graph:
        x, ones = ops.host_load(stream := popxl.h2d_stream((2, 2), popxl.float32)), popxl.variable(np.ones(2))
        y = ops.group_norm(x @ x, ones, ones, 1)
        ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
    with popxl.Session(ir, "ipu_hw") as session:
        session.run({stream: np.ones((2, 2, 2), np.float32)})
    effective = OPTIONS - named_under("Accepted")
    assert fields_read() & effective == named_under("Options that PopXL reads") & effective
