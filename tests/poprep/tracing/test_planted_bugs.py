"""Each bug of a PopXL job is located against a good run, and most are found without one."""

import pytest

import poprep
from poprep.testing import assert_replicas_in_sync
from tests.planted import line_of
from tests.poprep.tracing import popxl_job
from tests.poprep.tracing.popxl_job import Job

FINDINGS = {
    "missing": ("partial product", "product"),
    "grouping": ("partial product", "grouping"),
    "sum": ("sum or mean", "sum"),
    "one seed": ("equal masks", "one seed"),
    "nan": ("nan", "nan"),
    "early bias": ("partial product", "product"),
    "twice": ("summed twice", "twice"),
    "too wide": ("gradient group", "too wide"),
    "unreduced": ("gradient group", "update"),
    "missing backward": ("partial product", "first product"),
    "scale": None,
}


@pytest.fixture(scope="module")
def good():
    return Job().traced(2)


@pytest.fixture(scope="module")
def one_replica():
    return Job(ways=1, copies=1, dropout=0).traced(2)


def test_a_good_run_has_no_findings_and_agrees_with_itself(good):
    assert good.findings() == []
    assert poprep.first_difference(good, Job().traced(2)) is None


@pytest.mark.parametrize("bug", FINDINGS)
def test_a_bug_is_located_at_its_own_line(good, bug):
    bad = Job(bug).traced(budget_mb=0)
    difference = poprep.first_difference(good, bad)
    assert difference.source == line_of(bug, popxl_job)
    # Where one op replaces another, the second trace's is named.
    assert poprep.first_difference(bad, good).source == line_of("sum" if bug == "unreduced" else bug, popxl_job)
    assert (difference.run, difference.micro_batch) == (1, 1)
    expected = [(kind, line_of(line, popxl_job)) for kind, line in filter(None, [FINDINGS[bug]])]
    assert [(x.kind, x.source) for x in bad.findings()] == expected


@pytest.mark.parametrize("bug", ["missing", "nan"])
def test_256_replicas_that_stay_in_step_still_show_the_bug(bug):
    good, job = Job(copies=64, batch=128).traced(), Job(bug, copies=64, batch=128)
    bad = job.traced()
    with job.session:
        assert_replicas_in_sync(job.session)
    difference, (finding,) = poprep.first_difference(good, bad), bad.findings()
    assert (difference.source, difference.module, finding.module) == (line_of(bug, popxl_job), "block1", "block1")
    assert finding.replicas == {"missing": (0, 1, 2, 3), "nan": (6,)}[bug]
    assert difference.only_in == {"missing": "a", "nan": "b"}[bug]


def test_a_shared_graph_is_told_apart_by_its_call():
    (finding,) = Job("missing").traced().findings()
    assert finding.calls == (f"{line_of('call', popxl_job)} (call 2 of 2)",)


@pytest.mark.parametrize("budget_mb", [0, 64])
@pytest.mark.parametrize("layout", [(4, 4), (1, 8), (4, 1)])
def test_many_replicas_agree_with_one(one_replica, layout, budget_mb):
    many = Job("", *layout, dropout=0).traced(2, budget_mb=budget_mb)
    assert poprep.first_difference(one_replica, many, rtol=1e-4, atol=1e-6) is None
    assert poprep.first_difference(many, one_replica, rtol=1e-4, atol=1e-6) is None
    with pytest.raises(Exception, match="Give a tolerance"):
        poprep.first_difference(one_replica, many)


@pytest.mark.parametrize("bug", ["grouping", "sum", "early bias", "twice", "unreduced", "too wide"])
def test_a_bug_is_located_against_one_replica(one_replica, bug):
    difference = poprep.first_difference(one_replica, Job(bug, dropout=0).traced(2), rtol=1e-4, atol=1e-6)
    assert difference.source == line_of(bug, popxl_job)


def test_findings_need_only_the_inputs_and_the_variables():
    assert [x.kind for x in Job("missing").traced(only="block0/bias0").findings()] == ["partial product"]
    assert Job().traced(only="block0/bias0").findings() == []
