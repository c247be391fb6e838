import jax
import jax.numpy as jnp
import pytest

from jaxlog_tracking import JaxLogError, MetricAggregator


def test_pop_gives_the_tree_of_means_and_clears():
    aggregator = MetricAggregator(2000)
    for i in range(1500):
        aggregator.update({"a": (jnp.asarray(i), None), "step": float(i)})
    assert aggregator.pop() == {"a": (749.5, None), "step": 749.5}
    aggregator.update([jnp.bfloat16(2)])
    [mean] = aggregator.pop(to_cpu=False)
    assert isinstance(mean, jax.Array)
    assert mean == 2


def test_misuse_is_an_error_and_loses_nothing():
    aggregator = MetricAggregator(2)
    with pytest.raises(JaxLogError, match="empty"):
        aggregator.pop()
    aggregator.update({"a": 1.0})
    for tree, words in [
        ({"b": 1.0}, "structure"),
        ({"a": jnp.ones(2)}, r"\['a'\] has shape"),
        ({"a": "x"}, r"\['a'\]"),
    ]:
        with pytest.raises(JaxLogError, match=words):
            aggregator.update(tree)
    aggregator.update({"a": jnp.float32(2)})
    with pytest.raises(JaxLogError, match="full"):
        aggregator.update({"a": 9.0})
    assert aggregator.pop() == {"a": 1.5}
    with pytest.raises(ValueError, match="at least 1"):
        MetricAggregator(0)
