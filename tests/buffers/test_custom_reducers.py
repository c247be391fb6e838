"""A user's `Reducer`, against NumPy, by every way of logging."""

import pickle
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, Log, Reducer, collect, read_run, record
from tests.tracker.helpers import row_of

XS = np.random.default_rng(0).normal(size=(6, 3, 5)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).integers(0, 3, XS.shape).astype(np.float32)


@dataclass(frozen=True)
class Above(Reducer):
    threshold: float
    name = "above"

    def measure(self, x, weight):
        return {"hits": jnp.sum(weight * (x > self.threshold)), "all": jnp.sum(weight)}

    def finish(self, fields):
        assert fields["all"].dtype == np.float64
        return fields["hits"] / fields["all"]


class Shape(Reducer):
    """Its fields have the names of those that every state has, and one has an axis."""

    name = "shape"
    merge: ClassVar = {"peak": "max", "weight": "min"}

    def measure(self, x, weight):
        return {
            "peak": x.max(where=weight != 0, initial=-jnp.inf),
            "weight": x.min(where=weight != 0, initial=jnp.inf),
            "powers": jnp.stack([(weight * x**n).sum() for n in range(3)]),
        }

    def finish(self, fields):
        return {
            "span": fields["peak"] - fields["weight"],
            "square": fields["powers"][2] / fields["powers"][0],
        }


REDUCE = "mean", Above(0.5), Shape()


def expected(key, x, w):
    x = x.astype(np.float64)
    return {
        f"{key}/mean": np.average(x, weights=w),
        f"{key}/above": np.average(x > 0.5, weights=w),
        f"{key}/shape/span": np.ptp(x[w != 0]),
        f"{key}/shape/square": np.average(x**2, weights=w),
    }


def by_log(tracker, options):
    for x, w in zip(XS, WEIGHTS, strict=True):
        tracker.log({"x": Log(jnp.asarray(x), REDUCE, weight=w, **options)})


def by_log_of_numpy(tracker, options):
    for x, w in zip(XS, WEIGHTS, strict=True):
        tracker.log({"x": Log(x, REDUCE, weight=w, **options)})


def by_jit(tracker, options):
    step = tracker.jit(lambda x, w: record("x", x, REDUCE, weight=w, **options))
    for x, w in zip(XS, WEIGHTS, strict=True):
        step(x, w)


def by_scan(tracker, options):
    tracker.scan(
        lambda _, pair: (None, {"x": Log(pair[0], REDUCE, weight=pair[1], **options)}), None, (XS, WEIGHTS)
    )


def by_collect(tracker, options):
    def loop(xs, ws):
        jax.lax.map(lambda pair: record("x", pair[0], REDUCE, weight=pair[1], **options), (xs, ws))

    for part in (slice(0, 2), slice(2, None)):
        tracker.log(pickle.loads(pickle.dumps(jax.jit(collect(loop))(XS[part], WEIGHTS[part])[1])))


@pytest.mark.parametrize("split", [None, 0])
@pytest.mark.parametrize("way", [by_log, by_log_of_numpy, by_jit, by_scan, by_collect])
def test_every_way_agrees_with_numpy(way, split):
    with JaxLogTracker(exclude="time/*") as tracker:
        way(tracker, {"split": split})
    want = expected("x", XS, WEIGHTS)
    if split is not None:
        want = {k: v for i in range(3) for k, v in expected(f"x/{i}", XS[:, i], WEIGHTS[:, i]).items()}
    assert tracker.latest == pytest.approx(want, rel=1e-5)


def test_replicas_and_python_numbers():
    with JaxLogTracker(replicas=3, exclude="time/*") as tracker:
        for x, w in zip(XS, WEIGHTS, strict=True):
            tracker.log({"x": Log(x, REDUCE, weight=w), "y": Log(float(x[0, 0]), Above(0.5))})
    for replica in range(3):
        run = read_run(tracker.dir / f"replica_{replica}")
        want = expected("x", XS[:, replica], WEIGHTS[:, replica]) | {"y": np.mean(XS[:, 0, 0] > 0.5)}
        assert {key: run.series(key)[1][0] for key in run.keys} == pytest.approx(want, rel=1e-5)


def test_reducers_that_differ_in_a_setting_are_kept_apart():
    x = jnp.arange(4.0)
    assert row_of({"a": Log(x, Above(0.5)), "b": Log(x, Above(2.5))}) == {"a": 0.75, "b": 0.25}
    with JaxLogTracker() as tracker:
        tracker.log({"a": Log(x, Above(0.5))})
        with pytest.raises(JaxLogError, match=r"now with reduce=Above\(threshold=1.5\)"):
            tracker.log({"a": Log(x, Above(1.5))})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"__hash__": None}, "must be hashable"),
        ({"name": None}, "needs a name"),
        ({"merge": {"peak": "median"}}, "merge maps fields to"),
        ({"merge": {"peek": "max"}}, r"merge names \['peek'\]"),
        ({"finish": Reducer.finish}, "must define the method finish"),
        ({"measure": lambda self, x, weight: x.sum()}, "must return a dict"),
    ],
)
def test_a_malformed_reducer_is_an_error_that_names_it(changes, message):
    with JaxLogTracker() as tracker, pytest.raises(JaxLogError, match=f"Broken.*{message}"):
        tracker.log({"x": Log(jnp.ones(3), type("Broken", (Shape,), changes)())})


def test_a_finish_that_raises_costs_only_its_own_key():
    broken = type("Broken", (Shape,), {"finish": lambda self, fields: 1 / 0})()
    with pytest.warns(JaxLogWarning, match=r"'x' is left out.*Broken\(\).*ZeroDivisionError"):
        assert row_of({"x": Log(1.0, broken), "y": Log(2.0)}) == {"y": 2}


def test_an_empty_array_counts_for_nothing():
    class Largest(Above):
        merge: ClassVar = {"hits": "max", "all": "max"}

        def measure(self, x, weight):
            return {"hits": x.max(), "all": weight.max()}

    assert row_of({"x": Log(jnp.ones(0), Largest(0))}, {"x": Log(-jnp.ones(2), Largest(0))}) == {"x": -1}


class Slotted(Reducer):
    __slots__ = ("__threshold",)
    name, measure, finish = "above", Above.measure, Above.finish
    threshold = property(lambda self: self.__threshold)

    def __init__(self, threshold):
        self.__threshold = threshold


class SlottedChild(Slotted):
    __slots__ = ("never_set",)


class Shifted(Above):
    """Its setting is none of the dataclass's fields."""

    def __init__(self, shift):
        super().__init__(0)
        self.shift = shift

    def measure(self, x, weight):
        return super().measure(x - self.shift, weight)


@pytest.mark.parametrize("kind", [Slotted, SlottedChild, Shifted])
def test_settings_count_wherever_a_class_keeps_them(kind):
    x = jnp.arange(4.0)
    assert len({kind(0.5), kind(0.5), pickle.loads(pickle.dumps(kind(0.5)))}) == 1
    assert row_of({"a": Log(x, kind(0.5)), "b": Log(x, kind(2.5))}) == {"a": 0.75, "b": 0.25}
