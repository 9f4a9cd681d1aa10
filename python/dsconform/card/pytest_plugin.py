"""`pytest --dsconform-card h100`: runs unchanged tests on an emulated GPU."""

from collections.abc import Generator

import pytest

from dsconform.card.journal import Journal, Summary
from dsconform.card.runtime import EmulationError
from dsconform.card.session import plug_in

_INCONCLUSIVE = "inconclusive"
_NO_VERDICT = 2


class _Card:
    """Judges each phase of a test by what happened on the GPU meanwhile. Reports carry that from xdist's workers."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        lines = self._journal.take()
        vars(report).update(dsconform_lines=lines)
        summary = Summary.of(lines) if lines else None
        if summary and (summary.faults or summary.gaps):
            vars(report).pop("wasxfail", None)
            if report.failed:
                report.sections.append(("The test's own error", report.longreprtext))
        if summary and summary.faults:
            report.outcome, report.longrepr = "failed", "\n".join(summary.faults)
        elif summary and summary.gaps:
            reason = f"{_INCONCLUSIVE}: " + "; ".join(summary.gaps)
            report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, reason)
            vars(report).update(dsconform_is_inconclusive=True)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if lines := self._journal.take():
            summary = Summary.of(lines)
            self._lines.append(lines)
            # xdist hands on only those that fail.
            if troubles := [*summary.faults, *(f"{_INCONCLUSIVE}: {gap}" for gap in summary.gaps)]:
                report.outcome, report.longrepr = "failed", "\n".join(troubles)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._lines.append(getattr(report, "dsconform_lines", ""))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return (_INCONCLUSIVE, "?", "INCONCLUSIVE") if getattr(report, "dsconform_is_inconclusive", False) else None

    def _summary(self) -> Summary:
        self._lines.append(self._journal.take())
        return Summary.of("".join(self._lines))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        summary = self._summary()
        if session.exitstatus == pytest.ExitCode.OK and (summary.faults or summary.gaps):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if summary.faults else _NO_VERDICT

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("kernels on the emulated GPU")
        terminalreporter.write_line(str(self._summary()))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dsconform")
    group.addoption("--dsconform-card", metavar="CARD", help="run the tests on an emulated GPU, such as h100 or b200")
    group.addoption("--dsconform-seed", type=int, default=0, metavar="N", help="seed of the order of warps")
    group.addoption("--dsconform-waivers", metavar="FILE", help="a TOML file of hazards to tolerate")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import torch and ask it for a GPU."""
    options = early_config.known_args_namespace
    if options.dsconform_card:
        try:
            journal = plug_in(options.dsconform_card, options.dsconform_waivers, seed=options.dsconform_seed)
        except (EmulationError, FileNotFoundError) as error:
            raise pytest.UsageError(f"--dsconform-card: {error}") from error
        early_config.pluginmanager.register(_Card(journal), "dsconform-card")
