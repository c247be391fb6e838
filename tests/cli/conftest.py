import shlex

import pytest

from jaxlog_tracking.cli import main


@pytest.fixture
def jaxlog(capsys, monkeypatch):
    """Runs a command line, checks its exit code, and returns what it printed."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(line, code=0):
        exit_code, printed = main(shlex.split(line)), capsys.readouterr()
        assert exit_code == code, printed
        return printed

    return run
