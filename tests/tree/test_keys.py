import collections
import dataclasses
import enum
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlog_tracking import JaxLogTracker, Log, named_logs, register_value
from tests.tracker.helpers import row_of, rows


class Layer(eqx.Module):
    w: jax.Array
    act: Log


class Pair(NamedTuple):
    left: object
    right: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    item: object


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


ONE = Log(1.0)


@pytest.mark.parametrize(
    ("tree", "keys"),
    [
        (ONE, ["value"]),
        ({"model": [Layer(jnp.ones(2), ONE)]}, ["model/0/act"]),
        (Pair(Box(ONE), (ONE,)), ["left/item", "right/0"]),
        (({"a": ONE}, Box(ONE), ONE), ["a", "item", "value"]),
        ([ONE, ONE], ["0", "1"]),
        ({"a": Log({"b": 1.0, "c": [1.0, None]})}, ["a/b", "a/c/0"]),
        ({1: ONE, "a": ONE, ("x", 2): ONE, None: ONE, b"b": ONE}, ["1", "a", "x/2", "None", "b"]),
        ({Colour.RED: ONE, Colour.BLUE: ONE}, ["RED", "BLUE"]),
        ({Layer: ONE}, ["Layer"]),
        (collections.defaultdict(list, a=ONE), ["a"]),
        ({"step": ONE, "wall_time": ONE, "a": {"step": ONE}}, ["a/step", "step_", "wall_time_"]),
        ({"time": {"count": ONE}}, ["time/count_"]),
        ({"a": Log(1.0, ("mean",)), "step": Log(1.0, ("min", "max"))}, ["a/mean", "step/min", "step/max"]),
        ({"a": Log(np.ones((3, 2)), ("min", "max"), split=-1)}, ["a/0/min", "a/0/max", "a/1/min", "a/1/max"]),
        ({"a\udc80\0": ONE}, ["a\\udc80\\x00"]),
        ({"a": Log(None), "b": ONE}, ["b"]),
    ],
)
def test_named_logs_and_the_tracker_agree_on_keys(tree, keys):
    assert list(named_logs(tree)) == keys
    assert row_of(tree) == dict.fromkeys(keys, 1)


def test_the_inner_log_wins():
    tree = Log({"inner": Log(np.array([1, 3])), "outer": np.array([1, 3])}, "sum", weight=2)
    assert row_of(tree) == {"inner": 2, "outer": 8}


@pytest.mark.parametrize(
    ("tree", "paths"),
    [
        ({"a/b": ONE, "a": {"b": ONE}}, r"tree\['a'\]\['b'\] and tree\['a/b'\] both give the key 'a/b'"),
        (({"x": ONE}, {"x": ONE}), r"tree\[0\]\['x'\] and tree\[1\]\['x'\]"),
        ({"step": ONE, "step_": ONE}, "'step_'"),
        ({"a": Log(np.ones(2), split=0), "a/1": ONE}, "'a/1'"),
        ({"a": Log(1.0, ("min", "max")), "a/max": ONE}, "'a/max'"),
    ],
)
def test_two_paths_with_one_key(tree, paths):
    for use in (named_logs, row_of):
        with pytest.raises(ValueError, match=paths):
            use(tree)


class Kept(NamedTuple):
    seen: Log


KEEPER = optax.GradientTransformation(
    lambda _: Kept(Log(1.0)), lambda updates, state, _=None: (updates, state)
)
ADAM = optax.chain(optax.adamw(0.1), KEEPER)


@pytest.mark.parametrize(
    ("tx", "key"),
    [
        (ADAM, "opt/1/seen"),
        (optax.MultiSteps(ADAM, 2), "opt/inner_opt_state/1/seen"),
        (optax.apply_if_finite(ADAM, 2), "opt/inner_state/1/seen"),
        (optax.inject_hyperparams(lambda lr: ADAM)(0.1), "opt/inner_state/1/seen"),
        (optax.partition({"all": ADAM}, lambda _: "all"), "opt/inner_states/all/inner_state/1/seen"),
        (optax.lookahead(ADAM, 2, 0.5), "opt/fast_state/1/seen"),
    ],
)
def test_optax_copies_give_no_keys_but_a_users_own_log_does(tx, key):
    model = Layer(jnp.ones(2), Log(jnp.ones(())))
    params = optax.LookaheadParams.init_synced(model) if "fast" in key else model
    assert list(named_logs({"model": model, "opt": tx.init(params)})) == ["model/act", key]


def test_a_registered_type_is_one_value_whether_or_not_it_is_a_pytree():
    class Scaled(NamedTuple):
        data: object
        scale: object

    class Opaque:
        def __init__(self, array):
            self.array = array

    with JaxLogTracker(every=1) as tracker:
        tracker.log({"x": Log(Scaled(jnp.ones(2), 3.0))})
        register_value(Scaled, lambda x: x.data * x.scale)
        register_value(Opaque, lambda x: x.array)
        tracker.log({"x": Log(Scaled(jnp.ones(2), 3.0))})
        tracker.log({"x": Log(Scaled(np.ones(2), 4.0))})
        tracker.log({"x": Log(Opaque(jnp.array([4.0, 6.0])))})
        tracker.log({"x": Opaque(6.0)})
    assert list(rows(tracker).values()) == [
        {"x/data": 1, "x/scale": 3},
        {"x": 3},
        {"x": 4},
        {"x": 5},
        {"x": 6},
    ]


@pytest.mark.parametrize(
    "tx", [optax.sm3(0.1), optax.partition({"a": optax.adam(1), "b": optax.adam(1)}, {"w": "a", "act": "b"})]
)
def test_a_weighted_log_may_be_copied_into_any_shape(tx):
    model = {"w": jnp.ones(2), "act": Log(jnp.ones(2), weight=jnp.ones(2))}
    assert list(named_logs({"model": model, "opt": tx.init(model)})) == ["model/act"]
