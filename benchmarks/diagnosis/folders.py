"""Turns what a training logged into run folders, by passing each step through a real tracker.

So the tracker's live detectors can change without any training being repeated. How a run logs, such as the names of its
keys and the size of its windows, is drawn from its title.

The speed of a replay says nothing of the training, so speed is logged only in the cases that have a `pace`.
There each step really sleeps, and a slowdown is real waiting, compiling or copying.
"""

import contextlib
import functools
import random
import time
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from benchmarks.diagnosis.training import EVALUATE_EVERY
from jaxlog_tracking import JaxLogTracker, JaxLogWarning, named_logs, watch_optimizer

VIEWS = "everything", "without_health", "loss_only"
_PACED_RUN_SECONDS = 2.0


@dataclass(frozen=True)
class Habits:
    """How one user logs.

    Attributes:
        hidden: The optimiser's settings that are not logged.
        evaluation: The name of the phase, or `None` if the run does not evaluate.
    """

    every: int
    loss: str
    optimizer: str
    hidden: tuple[str, ...]
    evaluation: str | None
    evaluate_every: int
    monitor: bool

    @classmethod
    def of(cls, case, family):
        choose = random.Random(case.title).choice
        settings = ("b1", "b2", "eps", "eps_root", "weight_decay")
        phases = ("eval", "val", "validation", "test")
        return cls(
            every=choose((5, 10, 10, 20, 25, 50)),
            loss=choose(family.loss_keys),
            optimizer=choose(("opt", "opt_state", "optimizer")),
            hidden=choose(((), settings, (*settings, "learning_rate"), (*settings, "learning_rate"))),
            evaluation=choose(phases if "overfitting" in case.causes else (*phases, None)),
            evaluate_every=choose((1, 2)) * EVALUATE_EVERY,
            monitor=case.pace is not None and choose((True, True, False)),
        )

    def tracker_options(self, case, view):
        hidden = [*self.hidden, *(_health_keys() if view == "without_health" else ())]
        return {
            "every": self.every,
            "rename": {"loss": self.loss, "opt": self.optimizer},
            "include": [self.loss] if view == "loss_only" else None,
            "exclude": [f"{self.optimizer}/{key}" for key in hidden]
            + ([] if case.pace else ["time/steps_per_sec"]),
            "monitor": self.monitor and view != "loss_only",
        }


@functools.cache
def _health_keys():
    """The keys that `health=True` adds."""
    params, tx = {"w": jnp.ones(2)}, optax.adam(0.1)
    without, with_health = (
        set(named_logs(watch_optimizer(tx, health=on).init(params))) for on in (False, True)
    )
    return sorted(with_health - without)


def write_folder(folder, case, family, trained, view):
    habits = Habits.of(case, family)
    (steps,), structure = jax.tree.flatten(trained.logs)
    structure = _shared(structure)
    load = _Loader(case, len(steps)) if case.pace and view != "loss_only" else None
    ends = [end for end in (case.resumes_at, len(steps)) if end]
    for start, end in zip([0, *ends], ends, strict=False):
        opening = {"resume": True, "start_step": start} if start else {"overwrite": True}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxLogWarning)  # of the NaN that many cases make
            with JaxLogTracker(dir=folder, **opening, **habits.tracker_options(case, view)) as tracker:
                for count in range(start + 1, end + 1):
                    if load:
                        with (
                            tracker.timer("data")
                            if habits.monitor and case.pace == "waits"
                            else contextlib.nullcontext()
                        ):
                            load(count)
                    tracker.log(structure.unflatten([steps[count - 1]]))
                    if habits.evaluation and view != "loss_only" and count % habits.evaluate_every == 0:
                        with tracker.phase(habits.evaluation):
                            at = count // EVALUATE_EVERY
                            tracker.log(
                                {key: float(values[at]) for key, values in trained.evaluations.items()}
                            )


@functools.cache
def _shared(structure):
    """The first of all equal structures, since JAX recognises the same object faster than an equal one."""
    return structure


class _Loader:
    """Takes the time of a step, and more in a run that slows down."""

    def __init__(self, case, steps):
        self.case, self.steps, self.seconds = case, steps, _PACED_RUN_SECONDS / steps
        self.kept = b""
        self.pad = jax.jit(lambda batch: batch + 1)

    def __call__(self, count):
        time.sleep(self.seconds)
        pace, has_begun = self.case.pace, count >= (self.case.onset or 0)
        if pace == "pauses" and count % (self.steps // 4) == 0:
            time.sleep(30 * self.seconds)
        elif pace == "waits" and has_begun:
            time.sleep(3 * self.seconds)
        elif pace == "recompiles" and has_begun and count % (self.steps // 150) == 0:
            self.pad.lower(jax.ShapeDtypeStruct((count,), float)).compile()
        elif pace == "leaks" and has_begun and count % (self.steps // 50) == 0:
            self.kept = self.kept + bytes(8_000_000)
