"""The pytest plugin: under an MPI launcher, a test that fails on one rank ends the job with its report.

Otherwise pytest would move that rank on to the next test, while its peers wait for it in this one.
"""

from __future__ import annotations

import pytest

from poprep_collectives.job import abort
from poprep_collectives.launcher import current_launch


def pytest_configure(config: pytest.Config) -> None:
    """Watch the tests' reports, if this process is one of several ranks."""
    if current_launch().size > 1:
        config.pluginmanager.register(_EndJobOnFailure(config))


class _EndJobOnFailure:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if not report.failed:
            return
        if capture := self.config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture(in_=True)
        captured = "".join(f"--- {title} ---\n{text}\n" for title, text in report.sections)
        abort(f"FAILED {report.nodeid}\n{report.longreprtext}\n{captured}")

    @pytest.hookimpl(trylast=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.pytest_runtest_logreport(report)
