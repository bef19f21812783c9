"""Reports for a system that the user describes."""

import json
import sys

import pytest

import poprep
from poprep.cli import main
from tests.poprep.compiler.training.sessions import options
from tests.poprep.reports.sessions import WEIGHT, mlp

BOW = {"like": "bow-pod64"}


@pytest.fixture(scope="module")
def session():
    return mlp(2, options(8))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["bow-pod16", "c600", "mk1"])
def test_a_report_s_own_description_gives_the_same_report(session, name):
    report = poprep.report(session, name)
    assert poprep.report(session, report.system_description).to_dict() == report.to_dict()


def test_chips_and_links_change_the_figures(session):
    def link_seconds(rate):
        system = BOW | {"chip": {"hop_seconds": 0}, "links": {"ipu-link": rate}}
        return poprep.report(session, system).ipus[0]["seconds"]["ipu-link"]

    sent = 2 * WEIGHT * 2 * 7 / 8
    assert [link_seconds(1e9), link_seconds(4e9)] == pytest.approx([sent / 1e9, sent / 4e9])
    small = poprep.report(session, BOW | {"chip": {"tiles": 4, "tile_bytes": 2.048e3}})
    assert (small.system, small.chip, small.capacity_bytes, small.fits) == ("custom", "custom", 8192, False)
    assert poprep.report(session, BOW | {"domain_ipus": 4}).link_bytes["gw-link"] == 2 * WEIGHT * 2 // 8
    with pytest.raises(ValueError, match=r"needs 8 IPUs .* rack has 6"):
        poprep.report(session, BOW | {"name": "rack", "ipus": 6})


def test_the_page_draws_a_last_domain_that_is_not_full(session):
    system = BOW | {"name": "<b>", "ipus": 10, "domain_ipus": 4}
    page = poprep.report(session, system).to_html("a.html").read_text()
    assert "IPU 9: unused" in page and "IPU 10" not in page and "<b>" not in page
    assert "your description" in page and "datasheet" not in page


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_what_its_dict_does(session, encoding, tmp_path):
    system, path = BOW | {"links": {"host": 1e9}}, tmp_path / "my rack.json"
    path.write_text(json.dumps(system), encoding=encoding)
    expected = poprep.report(session, system | {"name": "my rack"}).to_dict()
    assert poprep.report(session, path).to_dict() == poprep.report(session, "my rack.json").to_dict() == expected


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ({"ipus": 8}, 'lacks domain_ipus. Give each, or add "like"'),
        ({"like": "h100"}, "Unknown system 'h100'"),
        (BOW | {"link": {}}, "unknown key 'link'. Its keys are: .* links"),
        (BOW | {"chip": {"memory": 1}}, "\"chip\" has the unknown key 'memory'"),
        (BOW | {"chip": "bow"}, '"chip" must map keys to values'),
        (BOW | {"links": {"host": 64}}, '"host" must be a number of bytes a second .* but is 64'),
        (BOW | {"links": {"host": "64 GB/s"}}, "but is '64 GB/s'. Write it with no unit"),
        (BOW | {"chip": {"clock_hz": float("nan")}}, "but is nan"),
        (BOW | {"chip": {"tiles": 1.5}}, "whole number of tiles"),
        (BOW | {"ipus": True}, "but is True"),
        (BOW | {"ipus": 10**400}, "from 1 to 16777216"),
        (BOW | {"domain_ipus": 6}, "power of two"),
        (BOW | {"name": "a\x1b"}, "one line of text"),
        ("absent.json", "Cannot read a system from 'absent.json': No such file"),
        ("rack", "Unknown system 'rack'.* JSON file"),
    ],
)
def test_a_bad_description(session, system, message):
    with pytest.raises(ValueError, match=message):
        poprep.report(session, system)


@pytest.mark.parametrize(
    ("text", "message"),
    [("ipus = 8", "not JSON .*line 1"), ("[]", "is a list"), ('{"ipu": 8}', "unknown key"), (" " * 2**21, "1 MiB")],
    ids=["toml", "list", "key", "large"],
)
def test_a_bad_file_is_named(session, text, message, tmp_path):
    (tmp_path / "rack.json").write_text(text)
    with pytest.raises(ValueError, match=f"from 'rack.json': .*{message}"):
        poprep.report(session, "rack.json")


def test_the_command_takes_a_file_and_notices_when_it_has_changed(tmp_path, capfd):
    (tmp_path / "rack.json").write_text(json.dumps(BOW | {"domain_ipus": 2}))
    program = (
        "import os, popxl; os.chdir('/'); print(os.environ['POPLAR_TARGET_OPTIONS'])\n"
        "with (ir := popxl.Ir(replication='popdist')).main_graph: popxl.variable(1.0) + 1\n"
        "popxl.Session(ir, 'ipu_hw')"
    )
    flags = ["--system", "rack.json", "--json"]
    assert main(["report", *flags, "--replicas", "8", "--", sys.executable, "-c", program]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["system_description"]["domain_ipus"] == 2
    assert '"ipuLinkDomainSize": "2"' in printed.err
    (tmp_path / "saved.json").write_text(printed.out)
    assert main(["report", "saved.json", *flags]) == 0
    (tmp_path / "rack.json").write_text(json.dumps(BOW))
    assert main(["report", "saved.json", *flags]) == 2
    assert "a rack with other figures" in capfd.readouterr().err
