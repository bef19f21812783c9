"""The table, the dict, the page, the trace and the command."""

import json
from html.parser import HTMLParser

import pytest

import popart
import poprep
from ipusim.engine import Engine
from poprep.cli import main
from poprep.reports import wording
from tests.poprep.compiler.training.sessions import options, pipelined
from tests.poprep.reports.sessions import WEIGHT, load, mlp, offline, xl

MARKUP = '</title></svg><script>alert("é&amp;")</script>\x1b[2J{}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def pipeline():
    return poprep.report(mlp(4, pipelined(4, accumulation=50), ipus=4, batches=3), system="bow-pod64")


def test_the_table(pipeline):
    lines = [" ".join(line.split()) for line in str(pipeline).splitlines()]
    assert lines[0] == "training on bow-pod64: 4 replicas of 4 IPUs, 1 rank, 3 x 50 micro-batches in a run"
    assert "Variables on chip 128 KiB in one replica" in lines
    assert "ipu-link all-reduce 288 KiB" in lines
    assert any(line.startswith("Step time") and "lower-bound estimate" in line for line in lines)


def test_the_dict_is_plain_data_of_its_own(pipeline):
    figures = pipeline.to_dict()
    assert json.loads(json.dumps(figures)) == figures
    assert all(getattr(pipeline, name) == value for name, value in figures.items())
    assert (figures["variable_bytes"], len(figures["peak_bytes"]), figures["remote_bytes"]) == (8 * WEIGHT, 4, 0)
    figures["peak_bytes"].clear()
    assert len(pipeline.to_dict()["peak_bytes"]) == 4


def test_the_page_has_its_pictures_and_needs_nothing_else(pipeline, tmp_path):
    page = Page(pipeline.to_html(str(tmp_path / "report.html")))
    assert [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"] == [
        "Replicas on bow-pod64",
        *(f"Memory of IPU {ipu} over the schedule" for ipu in range(4)),
        "Estimated timeline of one replica",
    ]
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in page.tags)
    assert "IPU 13: replica 3, virtual graph 1, group 0, rank 0" in page.texts
    assert "IPU 16: unused" in page.texts
    assert any(text.startswith("stage 6, micro-batch 49") for text in page.texts)


def test_names_stay_text(tmp_path):
    report = poprep.report(mlp(1, options(2), weight_name=MARKUP, name=MARKUP))
    page, shown = Page(report.to_html(tmp_path / "report.html")), MARKUP.format(0).replace("\x1b", "\\x1b")
    assert "script" not in dict(page.tags)
    assert shown in page.texts
    assert shown in str(report)
    assert "\x1b" not in str(report)
    assert MARKUP.format(0) in [x["name"] for x in report.ipus[0]["largest"]]


def test_the_trace_covers_the_run_and_follows_the_pipeline(pipeline, tmp_path):
    events = json.loads(pipeline.to_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["args"]["name"] for x in events if x["name"] == "process_name"] == [f"IPU {ipu}" for ipu in range(4)]
    spans = [x for x in events if x["ph"] == "X"]
    assert max(x["ts"] + x["dur"] for x in spans) == pytest.approx(pipeline.step_seconds * 1e6, abs=0.002)
    assert min(x["dur"] for x in spans) > 0
    first = sorted((x for x in spans if x["args"].get("micro-batch") == 0), key=lambda x: x["ts"])
    assert [(x["name"], x["pid"]) for x in first] == [(f"stage {j}", min(j, 6 - j)) for j in range(7)]
    assert any(x["name"] == "MatMul: product2" and x["pid"] == 2 for x in spans)


def test_the_events_of_a_track_nest_as_trace_viewers_require(pipeline, tmp_path):
    events = json.loads(pipeline.to_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    open_ends = {}
    for x in sorted((x for x in events if x["ph"] == "X"), key=lambda x: (x["ts"], -x["dur"])):
        start, end = round(1000 * x["ts"]), round(1000 * (x["ts"] + x["dur"]))
        ends = open_ends.setdefault((x["pid"], x["tid"]), [])
        ends[:] = [*(later for later in ends if later > start), end]
        assert end == min(ends), x
    assert len(open_ends) == 4


def test_a_program_with_almost_nothing_in_it(tmp_path):
    report = poprep.report(xl(lambda ir: load((0,)) + 1))
    assert (report.peak_bytes, report.flops, report.collective_bytes) == ([0], [0], 0)
    assert "The program on bow-pod64" in Page(report.to_html(tmp_path / "report.html")).texts


def test_256_replicas_on_an_offline_device_run_nothing(monkeypatch, tmp_path):
    monkeypatch.delattr(Engine, "run")
    session = mlp(4, options(256))
    report = poprep.report(session)
    assert (report.system, report.collective_bytes) == ("bow-pod256", 4 * WEIGHT * 2 * 255 // 256)
    assert "domain 3" in Page(report.to_html(tmp_path / "report.html")).texts
    with pytest.raises(popart.popart_exception, match=r"needs 256 IPUs .* bow-pod64 has 64.* bow-pod256"):
        poprep.report(session, system="bow-pod64")


def test_bad_arguments(pipeline, tmp_path):
    with pytest.raises(TypeError, match=r"PopART or PopXL session.*but got str"):
        poprep.report("model.onnx")
    with pytest.raises(popart.popart_exception, match=r"missing/report\.html.*folder exists"):
        pipeline.to_html(tmp_path / "missing" / "report.html")


def test_the_command_reports_on_a_saved_executable(tmp_path, capsys):
    session = mlp(4, pipelined(2, accumulation=7), ipus=4, device=offline(8, "ipu21"))
    file = str(tmp_path / "saved.popef")
    session.compileAndExport(file)
    assert (
        main(["report", file, "--json", "--html", str(tmp_path / "a.html"), "--trace", str(tmp_path / "a.json")]) == 0
    )
    assert json.loads(capsys.readouterr().out) == poprep.report(session).to_dict() | {"name": file}
    assert f"{file} on c600x8" in Page(tmp_path / "a.html").texts
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    assert main(["report", file, "--system", "IPU-POD16"]) == 0
    assert capsys.readouterr().out.startswith(f"{file} on ipu-pod16: 2 replicas of 4 IPUs")
    assert main(["report", file, "--system", "pod17"]) == 2
    assert "Unknown system 'pod17'" in capsys.readouterr().err
    assert main(["report", str(tmp_path / "missing.popef")]) == 2
    assert "missing.popef" in capsys.readouterr().err


def test_wording():
    assert [wording.size(n) for n in (0, 1023, 1536, 940_572_672)] == ["0 B", "1,023 B", "1.50 KiB", "897 MiB"]
    assert [wording.duration(t) for t in (0, 2.5e-5, 3.72, 4000)] == ["0", "25.0 us", "3.72 s", "4,000 s"]
