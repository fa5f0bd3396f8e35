"""A pytest plugin that prints each traceback at once, so that an interrupted run still has them."""

import pytest


def pytest_configure(config):
    config.pluginmanager.register(_Printer(config))


class _Printer:
    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.get_terminal_writer()
            terminal.line(f"\nFAILED {report.nodeid}\n{report.longreprtext}")
            terminal.flush()
