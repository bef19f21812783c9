"""Each benchmark runs at a tiny size, and a missed target fails. `make test-bench` installs what they need."""

import gc
import os
import sys

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import compile_time, sizes, targets
from poprep.testing import run_on_ranks
from tests import jobs
from tests.sources import ROOT

TINY = {sizes.TINY_VARIABLE: "1"}


def run(module, *words, folder):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with jobs.started([sys.executable, "-m", module, *words], {"PYTHONPATH": path}, cwd=folder) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    return output


@pytest.mark.parametrize("section", command.SECTIONS)
def test_a_section_runs_and_reports_figures(section, tmp_path):
    lines = run("benchmarks", "--tiny", section, folder=tmp_path).splitlines()
    figures = [line for line in lines if line.endswith((") met", ") MISSED"))]
    assert figures
    assert [line for line in figures if " nan " in line] == []


@pytest.mark.parametrize(("module", "last"), [("bert_estimate", "published"), ("step_times", "leave-one-out")])
def test_an_estimate_runs(module, last, tmp_path):
    assert last in run(f"benchmarks.{module}", folder=tmp_path)


def test_every_workload_gives_pytorchs_losses():
    """A tiny section runs only its first workload, so this runs the others."""

    def losses():
        from benchmarks.engines import with_jax, with_popart, with_popxl, with_torch
        from benchmarks.workloads import WORKLOADS

        def two_steps(engine, workload, *form):
            gc.collect()  # Earlier sessions must release their IPUs.
            step = engine.prepare(workload, *form)
            return [step(), step()]

        found = {}
        for name, workload in WORKLOADS.items():
            found[name] = [two_steps(with_torch, workload, "flat")]
            found[name] += [two_steps(engine, workload) for engine in (with_popart, with_popxl)]
            if name in ("transformer", "convolutions"):
                found[name].append(two_steps(with_jax, workload, "vmap"))
        return found

    for name, (expected, *others) in run_on_ranks(losses, 1, env=TINY, timeout=280)[0].items():
        np.testing.assert_allclose(others, [expected] * len(others), rtol=2e-3, err_msg=name)


def test_only_a_missed_target_fails_the_run(monkeypatch):
    monkeypatch.setattr(targets, "missed", [])
    monkeypatch.setattr(compile_time, "main", lambda: targets.report("quick", 1, at_least=1, at_most=2))
    command.main(["compile_time"])
    monkeypatch.setattr(compile_time, "main", lambda: targets.report("slow", 3, at_most=2))
    with pytest.raises(SystemExit, match=r"Missed targets:\s+slow$"):
        command.main(["compile_time"])
