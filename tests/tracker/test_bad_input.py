import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, Log, Text
from tests.tracker.helpers import compilations, row_of, rows


def deleted():
    array = jnp.ones(3)
    array.delete()
    return array


BAD_VALUES = [
    (lambda: Log("text"), TypeError, "'bad' is of type str.*Text"),
    (lambda: Log(1j), TypeError, "'bad' is of type complex.*jnp.abs"),
    (lambda: Log(jnp.ones(2, complex)), TypeError, "'bad' is an array of dtype complex64.*jnp.abs"),
    (lambda: Log(np.array(["a", "b"])), TypeError, "'bad' is an array of dtype <U1"),
    (lambda: Log(jax.random.key(0)), TypeError, "'bad'.*PRNG key"),
    (lambda: Log(object()), TypeError, "'bad'.*register_value"),
    (lambda: Log(Text("hi")), TypeError, "'bad'.*tracker.write"),
    (lambda: Log(np.ma.masked_invalid([1, np.nan])), TypeError, "'bad' is a masked array"),
    (
        lambda: Log(jnp.ones((2, 3)), weight=jnp.ones(3)),
        ValueError,
        r"weight of 'bad' has shape \(3,\).*\(2, 3\)",
    ),
    (lambda: Log(jnp.ones((1, 3)), weight=np.ones((2, 3))), ValueError, "does not broadcast"),
    (lambda: Log(1.0, weight=np.ones(2)), ValueError, "does not broadcast"),
    (lambda: Log(jnp.ones(2), weight=[1, 2]), TypeError, "weight of 'bad' is a list"),
    (lambda: Log(jnp.ones(2), weight="1"), TypeError, "weight of 'bad' is of type str"),
    (lambda: Log(jnp.ones(2), split=1), ValueError, "'bad' has split=1"),
    (lambda: Log(np.array([2**40, 1]), weight=jnp.ones(2)), ValueError, "'bad'.*do not fit in int32"),
    (lambda: Log(np.array([2**40]), "max_abs"), ValueError, "'bad'.*int32.*reducers such as.*'max_abs'"),
    (lambda: Log(deleted()), RuntimeError, "'bad' has been deleted.*donated"),
]


@pytest.mark.parametrize(("make", "kind", "words"), BAD_VALUES)
def test_a_bad_value_is_named_and_the_call_has_no_effect(make, kind, words):
    tracker = JaxLogTracker()
    tracker.log({"x": Log(jnp.float32(1))})
    for call in (tracker.log, tracker.log, tracker.write):
        with pytest.raises(kind, match=words) as caught:
            call({"x": Log(jnp.float32(100)), "bad": make()})
        assert isinstance(caught.value, JaxLogError)
    tracker.log({"x": Log(jnp.float32(3))})
    assert rows(tracker) == {2: {"x": 2}}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: t.log(jnp.float32(1)), r"no Log.*Log\(loss\)"),
        (lambda t: t.log([1.0, 2.0]), "no Log"),
        (lambda t: t.log({"a": [1.0]}), "no Log"),
        (lambda t: t.log(None), "no Log"),
        (lambda t: t.log({"a": jnp.ones(3)}), r"'a' has shape \(3,\).*Log\(x\)"),
        (lambda t: t.write({"a": np.ones(3)}), r"'a' has shape \(3,\)"),
        (lambda t: t.write({"a": "text"}), "Text"),
        (lambda t: t.write({"a": {"b": Text("")}, "a/b": 1}), "both give the key 'a/b'"),
        (lambda t: t.log({"x": 5}, step=1.5), "'step' cannot label rows"),
        (lambda t: t.log({"x": 5}, step=jnp.ones(2, int)), "'step' cannot label rows"),
        (lambda t: t.log({"x": Log(5, "max")}), "'x' was logged with reduce='mean'"),
        (
            lambda t: jax.jit(lambda x: t.log({"x": x}))(1.0),
            "tracker.log was called under a JAX transformation",
        ),
        (lambda t: jax.jit(lambda: t.log({"x": 1.0}))(), "under a JAX transformation"),
        (lambda t: jax.jit(lambda: t.write({"x": Text("")}))(), "a Text in compiled code"),
        (lambda t: t.phase(""), "takes a name"),
    ],
)
def test_a_bad_call(call, words):
    tracker = JaxLogTracker()
    tracker.log({"x": 1.0})
    with pytest.raises(JaxLogError, match=words):
        call(tracker)
    assert rows(tracker) == {1: {"x": 1}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": 0}, "every must be at least 1"),
        ({"every": 2.5}, "every takes an integer"),
        ({"backend": "wand"}, "Did you mean 'wandb'"),
        ({"on_nonfinite": "rais"}, "Did you mean 'raise'"),
        ({"include": 3}, "include takes glob patterns"),
        ({"dir": "nowhere://bucket/run"}, "nowhere://bucket/run"),
        ({"replicas": 0}, "replicas must be at least 1"),
        ({"resume": True}, "resume"),
    ],
)
def test_bad_options_create_nothing(options, words, tmp_path):
    with pytest.raises(JaxLogError, match=words):
        JaxLogTracker(**options)
    assert not list(tmp_path.iterdir())


def test_after_close():
    tracker = JaxLogTracker()
    tracker.close()
    tracker.close()
    tracker.flush()
    for call in (tracker.log, tracker.write, tracker.jit(lambda x: x)):
        with pytest.raises(RuntimeError, match=r"after close.*resume=True"):
            call({"x": 1})
    assert rows(tracker) == {}


def test_too_many_keys_are_refused_before_compiling():
    one, many = jnp.ones(()), jnp.ones(10**6)
    with JaxLogTracker() as tracker, compilations() as compiled:
        for tree in (Log([one] * 20_001), Log(many, split=0)):
            with pytest.raises(ValueError, match="the limit is 20,000"):
                tracker.log(tree)
    assert not compiled


@pytest.mark.parametrize(
    ("x", "weight", "reduce"),
    [
        (2.0, -1, "rms"),
        (np.arange(2.0), np.array([1, -2]), "median"),
        (np.arange(2.0), np.float32([1, -2]), "std"),
    ],
)
@pytest.mark.parametrize("place", [lambda x: x, jnp.asarray], ids=["host", "device"])
def test_a_negative_weight_gets_a_warning_unless_the_result_is_a_sum(x, weight, reduce, place):
    x, weight = place(x), place(weight)
    assert row_of(Log(x, "sum", weight=weight)) == {"value": -2}
    with pytest.warns(JaxLogWarning, match=f"Negative weights make '{reduce}' meaningless, and 'bad' had"):
        row_of({"bad": Log(x, reduce, weight=weight), "good": Log(x, reduce, weight=abs(weight))})
