"""Driving `Output` as the tracker does, without JAX."""

import csv
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from jaxlog_tracking.backends.base import Backend
from jaxlog_tracking.backends.output import Output
from jaxlog_tracking.rows import Row

ROOT = Path(__file__).parents[2]


class Driver:
    """An `Output` that is checked and open. `notices` holds what the user would be warned of."""

    def __init__(self, *backends, dir="run", **options):
        self.notices = []
        self.output = Output(backends, dir=dir, notify=self.notices.append, **options)
        self.output.check()
        self.output.open()
        self.dir = self.output.dir

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.output.close(failed=kind is not None)

    def write(self, step, values=None, **more):
        row = Row(step, time.time(), {**(values or {}), **more})
        self.output.write([row], {})
        return row


class Recorder(Backend):
    """Keeps what it is given. Its `write` waits while `gate` is clear."""

    def __init__(self):
        self.runs, self.rows, self.flushes, self.ends = [], [], [], []
        self.gate = threading.Event()
        self.gate.set()

    def start(self, run):
        self.runs.append(run)

    def write(self, row):
        self.gate.wait()
        self.rows.append(row)

    def flush(self):
        self.flushes.append(len(self.rows))

    def close(self, failed):
        self.ends.append(failed)


def cells(path="run/metrics.csv"):
    """The lines of a table, header included, without the column of times."""
    with open(path, newline="", encoding="utf-8") as file:
        return [[line[0], *line[2:]] for line in csv.reader(file)]


def files(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def python(source, *arguments):
    """The command that runs `source`, with this checkout importable."""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments, exit_code=0):
    done = subprocess.run(python(source, *arguments), capture_output=True, text=True, timeout=180)
    assert done.returncode == exit_code, done.stderr
    return done
