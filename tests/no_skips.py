"""A pytest plugin for CI, where all is installed: `-p tests.no_skips` turns each skip into a failure."""

import pytest


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped in this run. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # Without the heavy packages, their tests' modules skip before a marker can deselect them.
    return report if "not integration" in collector.config.option.markexpr else _fail_if_skipped(report)
