import dataclasses
import weakref
from collections import namedtuple
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxlog_tracking import map_logs, merge_logs, named_logs, prune_logs
from jaxlog_tracking.stateful import (
    LogState,
    LongTermState,
    ParamState,
    ShortTermState,
    State,
    StateDictManager,
    states,
    visible_state_dict,
)


@dataclasses.dataclass(slots=True)
class Slotted:
    v: State


def test_paths():
    pair = namedtuple("Pair", "left right")(State(0), 1)
    obj = SimpleNamespace(
        layers=[Slotted(State(0)), (State(0),)], table={"a": State(0), 3: State(0)}, pair=pair, _own=State(0)
    )
    assert list(states(obj)) == ["layers/0/v", "layers/1/0", "table/a", "table/3", "pair/left", "_own"]
    assert states(obj)["pair/left"] is pair.left


def test_a_shared_cell_is_listed_once_under_its_shortest_path_despite_cycles():
    net = SimpleNamespace()
    pop = SimpleNamespace(v=State(0), net=net)
    net.synapse, net.pop, net.again = SimpleNamespace(post=pop), pop, pop
    assert list(states(net)) == ["pop/v"]


def test_the_walk_runs_none_of_an_objects_code():
    class Touchy:
        __slots__ = ("unset", "v")

        def __getattr__(self, name):
            raise RuntimeError(name)

    obj = Touchy()
    obj.v = [State(0), weakref.proxy(State(0)), jnp.zeros(1)]
    assert list(states(obj)) == ["v/0"]


def test_only_visible_dicts_are_looked_into():
    view = StateDictManager(a=State(0))
    obj = SimpleNamespace(view=view, shown=visible_state_dict(b=State(0)))
    assert list(states(obj)) == ["shown/b"]
    assert states(view) == view


def test_two_cells_with_one_path_are_an_error():
    with pytest.raises(ValueError, match="both give the key 'a/b'"):
        states({"a/b": State(0), "a": {"b": State(0)}})


@pytest.mark.parametrize(
    "add",
    [
        lambda cells: StateDictManager(a=1),
        lambda cells: cells.__setitem__("a", 1),
        lambda cells: cells.update({"b": State(0), "a": 1}),
        lambda cells: cells.setdefault("a", 1),
        lambda cells: cells.__ior__({"a": 1}),
        lambda cells: cells | {"a": 1},
    ],
)
def test_a_manager_admits_only_cells(add):
    cells = StateDictManager()
    with pytest.raises(TypeError, match="only cells, but 'a'"):
        add(cells)
    assert not cells


def test_splitting():
    cells = StateDictManager(w=ParamState(1), m=LongTermState(2), v=ShortTermState(3))
    assert cells.split_values(ParamState, LongTermState) == ({"w": 1}, {"m": 2}, {"v": 3})
    assert [list(part) for part in cells.split(LongTermState, ParamState)] == [["w", "m"], [], ["v"]]
    assert cells.subset(LongTermState).to_dict_values() == {"w": 1, "m": 2}


def test_assigning_is_all_or_nothing():
    cells = StateDictManager(rate=State(0), v=State(0))
    cells.assign_values({"rate": 1}, {"v": 2})
    with pytest.raises(KeyError, match="Did you mean 'rate'"):
        cells.assign_values({"v": 5, "rates": 5})
    assert cells.collect_values() == {"rate": 1, "v": 2}


@pytest.mark.parametrize("cls", [StateDictManager, visible_state_dict])
def test_a_manager_is_a_pytree(cls):
    doubled = jax.tree.map(lambda x: 2 * x, cls(b=State(1), a=ParamState(2)))
    assert type(doubled) is cls
    assert doubled.collect_values() == {"a": 4, "b": 2}


def test_log_cells_are_logs_under_their_path():
    pop = SimpleNamespace(rate=LogState(3.0, ("mean", "max")), v=State(0.0), name=State("a"))
    cells = states(SimpleNamespace(pop=pop, each=LogState(jnp.arange(2), split=0), unset=LogState(None)))
    expected = {"each/0": 0, "each/1": 1, "pop/rate/mean": 3.0, "pop/rate/max": 3.0}
    assert named_logs(cells) == expected
    assert named_logs(merge_logs(*prune_logs(cells))) == expected
    assert map_logs(lambda x: x, cells)["pop/rate"].reduce == ("mean", "max")
