"""For tests: a regression gate for runs, and a contract test for backends."""

import contextlib
import copy
import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np

from jaxlog_tracking.analysis.compare import ATOL, RTOL, compare
from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.backends.registry import make_backend
from jaxlog_tracking.errors import JaxLogImportError, JaxLogTypeError
from jaxlog_tracking.media import Audio, Histogram, Image, Media, Table, Text, Video
from jaxlog_tracking.rows import Row, Value
from jaxlog_tracking.runs.reader import Run, load_replicas
from jaxlog_tracking.views.compare import comparison_text

__all__ = ["assert_runs_close", "check_backend"]


def assert_runs_close(
    actual: Run | str | os.PathLike[str],
    expected: Run | str | os.PathLike[str],
    *,
    rtol: float = RTOL,
    atol: float = ATOL,
    ignore: str | Iterable[str] = (),
) -> None:
    r"""Fail, as `jaxlog compare` does, unless both runs have the same keys and steps with close values.

    Timing columns, `rate` keys and the keys that match a glob in `ignore` are left out.

    >>> _ = Path("actual.csv").write_text("step,loss\n1,0.5\n2,nan\n")
    >>> _ = Path("expected.csv").write_text("step,loss\n1,0.5\n2,0.4\n")
    >>> assert_runs_close("actual.csv", "expected.csv", rtol=1e-3)
    Traceback (most recent call last):
    AssertionError: The runs differ from step 2, first in loss (rtol=0.001, atol=1e-08):
      loss: first at step 2: nan, expected 0.4 (1 of 2 steps differ)
    """
    __tracebackhide__ = True
    ours, theirs = (
        [run._stored] if isinstance(run, Run) else load_replicas(run) for run in (actual, expected)
    )
    comparison = compare(ours, theirs, rtol, atol, ignore)
    if not comparison.is_match:
        raise AssertionError(comparison_text(comparison))


def check_backend(
    backend: Backend | Callable[[], Backend] | str,
    read: Callable[[RunInfo], Mapping[str, Mapping[int, float]]] | None = None,
) -> None:
    """Put a backend through what a tracker may ask of it, and raise `AssertionError` where it fails.

    From another thread, it drives an empty run, a new run and a resumed run that fails, with NaN, odd keys, media,
    and repeated and late steps. The runs are real, in the project `check-backend`.

    Args:
        backend: A function or class that makes the backend, its name, or an unstarted one to copy.
        read: Returns what the backend has stored for a run, as `{key: {step: value}}`. With it, the check
            also covers that ordinary values arrive, and survive a resume.

    >>> class Memory(Backend):
    ...     def start(self, run):
    ...         self.rows = []
    ...     def write(self, row):
    ...         self.rows.append(row)
    >>> check_backend(Memory)
    """
    __tracebackhide__ = True
    # The tracker calls a backend from a thread that is not the main one.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root, ThreadPoolExecutor(1) as thread:
        trial = _Trial(backend, Path(root), thread, read)
        trial.run("an empty run", trial.new("empty"), [])
        info = trial.run("a new run", trial.new("first"), _rows(50, 100) + _awkward(100))
        trial.expect("a new run", info, [50, 100])
        info = dataclasses.replace(info, resume_step=100, start_count=100, config={**info.config, "lr": 0.01})
        info = trial.run("a resumed, failing run", info, _rows(150), failed=True)
        trial.expect("a resumed run", info, [50, 100, 150])


def _ordinary(step: int) -> dict[str, float]:
    return {"loss": 1 / step, "eval/correct": step + 1}


def _rows(*steps: int) -> list[Row]:
    return [Row(step, 1.7e9 + step, _ordinary(step)) for step in steps]


def _awkward(step: int) -> list[Row]:
    odd_keys = ["a b", "a_b", "a[0]", "../up", "/", "=1+1", "[/red]", "größe/損失", "two\nlines", "k" * 300]
    media: dict[str, Value] = {
        "weights": Histogram([0, 1, 3], [2, 5], nonfinite=1),
        "constant": Histogram.from_values([1, 1]),
        "empty": Histogram.from_values([]),
        "../grey": Image(np.zeros((4, 6))),
        "colour": Image(np.ones((4, 6, 4))),
        "sample": Text("<b>ü</b>\n"),
        "../sound": Audio(np.zeros((8, 2)), 8000),
        "../table": Table({"=1+1": ["<b>ü</b>\n", None], "mixed": [math.nan, "a"]}),
        "no rows": Table({"a": []}),
    }
    with contextlib.suppress(JaxLogImportError):  # Without the extra, no tracker can make one either.
        media["../film"] = Video(np.zeros((1, 5, 7)))
    values: list[Mapping[str, Value]] = [
        {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "huge": 1e300, "count": 2**53},
        dict.fromkeys(odd_keys, 1.0),
        media,
        {},
    ]
    return [*(Row(step, 1.7e9 + step, part) for part in values), Row(0, 1.7e9 + step, {"late": 1.0})]


@dataclasses.dataclass
class _Trial:
    """One `check_backend` call: makes a fresh backend for each run, and drives it from `thread`."""

    backend: Backend | Callable[[], Backend] | str
    root: Path
    thread: ThreadPoolExecutor
    read: Callable[[RunInfo], Mapping[str, Mapping[int, float]]] | None

    def new(self, name: str) -> RunInfo:
        (self.root / name).mkdir()
        config = {"lr": 0.1, "model": {"sizes": [8, 2], "name": "mlp"}, "seed": None, "odd [key]": True}
        return RunInfo(
            dir=self.root / name,
            name=name,
            project="check-backend",
            config=config,
            live=True,
            total_steps=200,
        )

    def run(self, what: str, info: RunInfo, rows: Sequence[Row], failed: bool = False) -> RunInfo:
        """Returns `info` with the ids that the backend saved."""
        backend, saved, beside = self._make(), [info.ids], set(self.root.iterdir())
        backend.check_can_start(info.live)
        backend.prepare_on_user_thread()
        started = dataclasses.replace(
            info, save_ids=lambda ids: saved.append(json.loads(json.dumps(dict(ids))))
        )
        with _blaming(f"start of {what}"):
            self.thread.submit(backend.start, started).result()
        for row in rows:
            known = {
                key: value
                for key, value in row.values.items()
                if not isinstance(value, Media) or isinstance(value, backend.accepted_media)
            }
            # Other backends get the same row, so it is not to be changed.
            with _blaming(f"write of step {row.step} with the keys {[key[:20] for key in row.values]}"):
                shared = dataclasses.replace(row, values=MappingProxyType(known))
                self.thread.submit(backend.write, shared).result()
        with _blaming(f"flush of {what}"):
            self.thread.submit(backend.flush).result()
            self.thread.submit(backend.flush).result()
        with _blaming(f"close of {what}"):
            self.thread.submit(backend.close, failed).result()
        if strays := set(self.root.iterdir()) - beside:
            raise AssertionError(f"A key made the backend write outside the run's folder: {strays.pop()}")
        return dataclasses.replace(info, ids=saved[-1])

    def expect(self, what: str, info: RunInfo, steps: list[int]) -> None:
        if self.read is None:
            return
        stored = self.read(info)
        for step in steps:
            for key, value in _ordinary(step).items():
                found = stored.get(key, {}).get(step)
                # Some stores keep only float32.
                if found is None or not math.isclose(found, value, rel_tol=1e-6):
                    raise AssertionError(f"After {what}, {key!r} at step {step} is {found}, not {value}.")

    def _make(self) -> Backend:
        if isinstance(self.backend, str):
            return make_backend(self.backend)
        made = self.backend() if callable(self.backend) else copy.copy(self.backend)
        if not isinstance(made, Backend):
            raise JaxLogTypeError(f"check_backend takes a Backend or what makes one, and got {made!r}.")
        return made


@contextlib.contextmanager
def _blaming(call: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"The backend raised {error!r} in {call}.") from error
