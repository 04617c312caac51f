"""A pytest plug-in: under CI, a run in which a test was skipped, or was expected to fail, fails."""

import os

import pytest


def pytest_sessionfinish(session: pytest.Session) -> None:
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and {"skipped", "xfailed"} & reporter.stats.keys():
        reporter.write_line("\nUnder CI, no test may be skipped.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
