"""Making run folders, through a tracker's own calls or from rows that a test chooses, and looking at them."""

import csv
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import jaxlog_tracking as jl
from jaxlog_tracking import Backend, Row
from jaxlog_tracking.media import Media

ROOT = Path(__file__).parents[2]


def new_tracker(*backends, **options):
    """A tracker whose rows hold only what a test logs: by default in `run`, with one row for each step."""
    return jl.JaxLogTracker(list(backends), **{"dir": "run", "every": 1, "exclude": "time/*", **options})


def step(tracker, values=None, *, steps=1, label=None, **more):
    """Train for some steps that log these numbers as they are, and then write these media."""
    values = {**(values or {}), **more}
    numbers = {key: jl.Log(x, "last") for key, x in values.items() if not isinstance(x, Media)}
    for _ in range(steps):
        tracker.log(numbers, label)
    if media := {key: x for key, x in values.items() if isinstance(x, Media)}:
        tracker.write(media)


class Driver:
    """An open tracker that is given finished rows, for tests that must choose a row's step, time or types.

    `notices` holds what the user would be warned of.
    """

    def __init__(self, *backends, dir="run", **options):
        self.tracker = jl.JaxLogTracker(list(backends), dir=dir, **options)
        self.dir, self._lifecycle = self.tracker.dir, self.tracker._lifecycle
        self._lifecycle.give_warnings = lambda: None
        self._lifecycle.open("a test")

    @property
    def notices(self):
        return list(self._lifecycle._notices)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.tracker.__exit__(*error)

    def write(self, step, values=None, **more):
        row = Row(step, time.time(), {**(values or {}), **more})
        self.write_rows([row])
        return row

    def write_rows(self, rows, reducers=None):
        self._lifecycle.destinations.add_rows(rows, reducers or {})
        self._lifecycle.destinations.pass_on()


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
