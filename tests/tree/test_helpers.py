import jax
import jax.numpy as jnp
import pytest

from jaxlog_tracking import (
    JaxLogError,
    Log,
    collect,
    filter_logs,
    list_of_logs,
    map_logs,
    merge_logs,
    prune_logs,
    record,
    set_all_logs,
)
from tests.tracker.helpers import row_of

TREE = {"a": Log(1.0, "max", weight=2, split=None), "b": [3.0, Log(None)], "c": Log({"x": 4.0}), "d": None}


def test_log_stores_data_as_given_and_keeps_options_static():
    data = [1, "two"]
    log = Log(data, ["mean", "max"], weight=0.5, split=-1)
    assert log.data is data
    assert (log.reduce, log.split) == (("mean", "max"), -1)
    assert jax.tree.leaves(log) == [1, "two", 0.5]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"reduce": "maxx"}, ValueError, "Did you mean 'max'"),
        ({"reduce": "avg"}, ValueError, "Did you mean 'mean'"),
        ({"reduce": ("mean", "mean")}, ValueError, "only once"),
        ({"reduce": ()}, ValueError, "at least one"),
        ({"reduce": jnp.mean}, TypeError, "a name such as"),
        ({"split": True}, TypeError, "an axis"),
    ],
)
def test_bad_options(options, kind, words):
    with pytest.raises(kind, match=words) as caught:
        Log(1.0, **options)
    assert isinstance(caught.value, JaxLogError)


def test_map_logs_keeps_options_and_maps_the_rest_apart():
    mapped = map_logs(lambda data: [data], TREE, state_fn=lambda leaf: -leaf)
    assert mapped["a"] == Log([1.0], "max", weight=2)
    assert mapped["b"] == [-3.0, Log([None])]


def test_filter_list_and_set():
    assert filter_logs(TREE) == {**TREE, "b": [None, Log(None)]}
    assert list_of_logs(TREE) == [1.0, {"x": 4.0}]
    assert list_of_logs(TREE, keep_none=True) == [1.0, None, {"x": 4.0}]
    assert list_of_logs(set_all_logs(TREE)) == []
    assert list_of_logs(set_all_logs(TREE, 0)) == [0, 0, 0]


def test_merge_undoes_prune():
    pruned, logs = prune_logs(TREE)
    assert pruned == {"a": None, "b": [3.0, None], "c": None, "d": None}
    assert merge_logs(pruned, logs) == TREE
    assert merge_logs(*prune_logs(Log(1.0))) == Log(1.0)
    with pytest.raises(JaxLogError, match="two halves"):
        merge_logs({"a": None}, logs)


def test_logs_pass_through_jit_grad_vmap_and_scan():
    def loss(x):
        return x**2, {"x": Log(x, "sum")}

    def scanned(xs):
        return jax.lax.scan(lambda c, x: (c, jax.grad(loss, has_aux=True)(x)[1]), 0, xs)[1]

    assert row_of(jax.jit(jax.vmap(scanned))(jnp.arange(6.0).reshape(2, 3))) == {"x": 15}


@pytest.mark.parametrize(("reduce", "doubled"), [("mean", 4), ("sum", 8), ("max", 6), ("std", 2)])
def test_mapping_collected_logs_logs_the_new_data(reduce, doubled):
    _, logs = collect(lambda x: record("x", x, reduce))(jnp.array([1.0, 3.0]))
    assert row_of(map_logs(lambda x: 2 * x, logs)) == {"x": doubled}
    assert row_of(filter_logs(logs)) == {"x": doubled / 2}
    assert row_of(set_all_logs(logs)) == {}
