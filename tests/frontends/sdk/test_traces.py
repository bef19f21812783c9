"""`libpvti` writes Chrome's trace events, and `pva` reads them."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest

import libpvti
import pva


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.setenv("PVTI_OPTIONS", json.dumps({"enable": "true", "directory": str(tmp_path / "traces")}))
    libpvti._file.directory.cache_clear()
    yield tmp_path / "traces"
    libpvti.closeTrace()
    libpvti._file.directory.cache_clear()


def test_marks_are_trace_events(traces):
    channel, series = libpvti.createTraceChannel("train"), libpvti.Graph("Loss", "nats").addSeries("test")
    with libpvti.Tracepoint(channel, 'the "first"\n'):
        libpvti.Tracepoint.event(channel, "step", libpvti.createJsonMetadata("[1]"))
        libpvti.disableTraceChannel(channel)
        libpvti.Tracepoint.event(channel, "dropped")
    series.add(0.5)
    series.add(float("nan"))
    libpvti.HeatmapDouble("w", [0, 1], "").add([-1, 0, 0.5, 1, float("nan")])
    (file,) = traces.glob("*.pvti")
    events = json.loads(file.read_text(), parse_constant=pytest.fail)[1:]
    assert [(x["ph"], x["name"], x.get("args")) for x in events] == [
        ("B", 'the "first"\n', {}),
        ("i", "step", {"metadata": "[1]"}),
        ("E", 'the "first"\n', None),
        ("C", "Loss (nats)", {"test": 0.5}),
        ("i", "Loss (nats) test is nan", None),
        ("C", "w", {"[-inf, 0.0)": 1, "[0.0, 1.0)": 2, "[1.0, inf)": 1}),
    ]


def test_pva_finds_the_regions_of_each_thread(traces):
    channel = libpvti.createTraceChannel("train")
    sleep = libpvti.instrument_fn(channel)(time.sleep)
    start = time.monotonic()
    with libpvti.Tracepoint(channel, "epoch"):
        sleep(0.002)
        other = threading.Thread(target=sleep, args=[0])
        other.start()
        other.join()
    elapsed = time.monotonic() - start
    libpvti.Tracepoint.event(channel, "done")
    process = pva.openTrace(*traces.iterdir()).process(os.getpid())
    epoch, done = process.thread(threading.get_native_id()).events
    (inner,) = epoch.children()
    assert (epoch.label, inner.label, inner.channel, done.duration) == ("epoch", "sleep", "train", 0)
    assert 1999 <= inner.duration <= epoch.duration <= elapsed * 1e6 + 1
    assert [event.label for event in process.thread(other.native_id).events] == ["sleep"]


def test_a_killed_process_and_its_child_each_leave_a_whole_trace(traces):
    program = """
import libpvti, os
libpvti.Tracepoint.begin(libpvti.traceFramework, "parent")
if not os.fork():
    libpvti.Tracepoint.event(libpvti.traceFramework, "child")
    os._exit(0)
os.wait()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    threads = [pva.openTrace(file).processes[0].threads[0] for file in traces.iterdir()]
    assert sorted([event.label for event in thread.events] for thread in threads) == [["child"], ["parent"]]


@pytest.mark.parametrize(("options", "files"), [("", 0), ('{"enable": "false"}', 0), ('{"enable": true}', 1)])
def test_tracing_is_off_unless_asked_for(options, files, traces, monkeypatch):
    monkeypatch.setenv("PVTI_OPTIONS", options)
    monkeypatch.chdir(traces.parent)
    libpvti.Tracepoint.event(libpvti.traceFramework, "step")
    assert len(list(traces.parent.iterdir())) == files


@pytest.mark.parametrize("options", ["{enable:true}", "[]", '{"enable": "maybe"}'])
def test_bad_options_are_shown_with_good_ones(options, traces, monkeypatch):
    monkeypatch.setenv("PVTI_OPTIONS", options)
    with pytest.raises(ValueError, match=r"PVTI_OPTIONS is .* JSON of this form"):
        libpvti.Tracepoint.event(libpvti.traceFramework, "step")


def test_another_format_is_refused(tmp_path):
    (tmp_path / "sdk.pvti").write_bytes(b"SQLite format 3\0\xff")
    with pytest.raises(ValueError, match="SDK's traces have another format"):
        pva.openTrace(tmp_path / "sdk.pvti")
