import copy
import pickle
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogError
from jaxlog_tracking.stateful import (
    LogState,
    LongTermState,
    ParamState,
    ShortTermState,
    State,
    StateTrace,
    check_state_value_tree,
)


class Named(ShortTermState):
    def __init__(self, value, name):
        super().__init__(value)
        self.name = name


def test_a_cell_takes_the_value_of_another():
    source = State(1.0)
    cell = State(source)
    source.value = 2.0
    assert cell.value == 1.0
    cell.value = source
    assert cell.value == 2.0


def test_subclasses():
    assert issubclass(ParamState, LongTermState)
    assert not issubclass(ShortTermState, LongTermState)


@pytest.mark.parametrize("make", [State, ParamState, LogState, lambda value: Named(value, "v")])
def test_cells_are_pytrees(make):
    cell = make({"a": jnp.ones(2), "b": 3.0})
    doubled = jax.jit(lambda cell: jax.tree.map(lambda x: 2 * x, cell))(cell)
    assert type(doubled) is type(cell)
    assert vars(doubled) == vars(cell)
    assert (doubled.value["b"], cell.value["b"]) == (6.0, 3.0)
    assert jax.vmap(lambda cell: cell.value + 1)(make(jnp.arange(2))).tolist() == [1, 2]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda cell: pickle.loads(pickle.dumps(cell))])
def test_copies_are_independent(clone):
    cell = LogState(1.0, "max", weight=2.0)
    twin = clone(cell)
    cell.value = 5.0
    assert (twin.value, twin.reduce, twin.weight) == (1.0, "max", 2.0)


def test_repr_shows_shapes_and_dtypes():
    cell = ParamState({"w": jnp.zeros((2, 3)), "n": np.zeros(4, np.int8)})
    assert repr(cell) == "ParamState({'n': int8[4], 'w': float32[2,3]})"
    assert repr(LogState(jnp.zeros(2), "sum", split=0)) == "LogState(float32[2], reduce='sum', split=0)"


def test_log_state_checks_its_options():
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        LogState(0.0, "avg")


def test_the_structure_check_says_where_the_cell_was_created():
    cell, line = Named({"v": 0.0}, "v"), sys._getframe().f_lineno
    with check_state_value_tree():
        cell.value = {"v": jnp.ones(3)}
        with pytest.raises(ValueError, match=rf"test_cells.py:{line}\b") as caught:
            cell.value = (1.0, 2.0)
    assert isinstance(caught.value, JaxLogError)
    assert list(cell.value) == ["v"]
    cell.value = (1.0, 2.0)
    assert cell.value == (1.0, 2.0)


def test_a_trace_notes_cells_in_order():
    a, b, c, untouched = State(1), State(2), State(3), State(4)
    with StateTrace() as trace:
        local = State(b.value)
        a.value = local.value + a.value
        c.value = 7
        c.value = c.value + 1
        repr(untouched)
    assert trace.states == [b, a, c]
    assert trace.types == ["read", "write", "write"]
    assert trace.collect_values("read") == (2,)
    assert trace.collect_values("write") == (3, 8)
    assert trace.collect_values() == trace.collect_values("write", "read") == (2, 3, 8)
    trace.recovery_original_values()
    assert (a.value, b.value, c.value) == (1, 2, 3)
    with pytest.raises(ValueError, match="'read', 'write'"):
        trace.collect_values("written")


def test_a_trace_recovers_what_augmented_assignment_changes_in_place():
    array, items = State(np.zeros(2)), State([1])
    with StateTrace() as trace:
        array.value += 1
        items.value += [2]
    trace.recovery_original_values()
    assert (array.value.tolist(), items.value) == ([0, 0], [1])


def test_traces_nest():
    a = State(1)
    with StateTrace() as outer:
        b = State(10)
        a.value = 2
        with StateTrace() as inner:
            a.value = b.value
    assert (outer.states, inner.states) == ([a], [b, a])
    inner.recovery_original_values()
    assert a.value == 2
    outer.recovery_original_values()
    assert a.value == 1


def test_a_trace_is_local_to_its_thread():
    cell = State(0)
    with StateTrace() as trace:
        other = threading.Thread(target=setattr, args=(cell, "value", 1))
        other.start()
        other.join()
    assert (trace.states, cell.value) == ([], 1)


def test_a_trace_can_find_the_cells_of_a_function_without_running_it():
    cell = State(1.0)
    with StateTrace() as trace:
        jax.eval_shape(lambda x: setattr(cell, "value", x), 2.0)
    trace.recovery_original_values()
    assert (trace.types, cell.value) == (["write"], 1.0)
