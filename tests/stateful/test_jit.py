import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import stateful
from jaxlog_tracking.stateful import LogState, ParamState, State, StateTrace, check_state_value_tree, states


class Leaky:
    def __init__(self):
        self.decay = ParamState(0.5)
        self.v = State(0.0)
        self.count = State(0)
        self.seen = LogState(0.0)
        self.runs = 0

    def step(self, x):
        self.runs += 1
        self.v.value = self.decay.value * self.v.value + x.sum()
        self.count.value += 1
        self.seen.value = x
        return 2 * self.v.value


def values(obj):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), states(obj).collect_values())


X = np.array([1.0, 2.0], np.float32)


def test_results_equal_the_eager_run_and_only_the_first_call_traces():
    eager, net = Leaky(), Leaky()
    step = stateful.jit(net.step)
    for index in range(5):
        if index == 2:
            for obj in (eager, net):
                obj.decay.value, obj.v.value = 0.25, 0.0
        assert step(X + index) == eager.step(X + index)
        assert values(net) == values(eager)
        assert net.runs == 2


def test_a_function_without_cells_is_traced_once():
    runs = []
    double = stateful.jit(lambda x, scale=2: runs.append(1) or scale * x)
    assert [double(1.0), double(2.0), len(runs)] == [2, 4, 1]


def test_a_weak_value_stays_weak_beside_a_narrow_dtype():
    cell = State(1.0)
    stateful.jit(lambda x: setattr(cell, "value", cell.value * x))(jnp.bfloat16(2))
    assert cell.value.dtype == jnp.bfloat16


def test_cells_first_touched_with_a_new_shape_are_inputs():
    late, last = State(1.0), State(0.0)

    @stateful.jit
    def f(x):
        if x.ndim > 0:
            last.value = x.sum()
        return x.sum() * (late.value + last.value if x.ndim == 2 else 1)

    assert [f(X[0]), f(X), f(X[None])] == [1, 3, 12]
    late.value = 2.0
    assert [f(X[None]), f(X[0]), f(2 * X), last.value] == [15, 1, 6, 6]


def test_a_cell_that_is_only_written_for_one_shape_and_read_for_another():
    cell = State(0.0)
    f = stateful.jit(lambda x: x + cell.value if x.ndim == 0 else setattr(cell, "value", x.sum()))
    for scale in (1, 2):
        f(scale * X)
        assert f(X[0]) == 1 + 3 * scale


@pytest.mark.parametrize("route", ["method", "closure", "argument"])
def test_a_cell_replaced_between_calls_is_followed(route):
    net = SimpleNamespace(parts=[Leaky()])
    spare = Leaky()

    def total(net):
        return sum(part.step(X) for part in net.parts)

    call = {
        "method": stateful.jit(total.__get__(net)),
        "closure": stateful.jit(lambda: total(net)),
        "argument": lambda compiled=stateful.jit(total): compiled(net),  # noqa: B008
    }[route]
    assert call() == 6
    old, net.parts[0].v = net.parts[0].v, State(10.0)
    assert (call(), old.value) == (16, 3)
    net.parts[0].v = old
    assert call() == 9
    net.parts.append(spare)
    assert call() == 10.5 + 6


@pytest.mark.parametrize(
    "way", ["self.shared", "Model.shared", "module.inner.shared", "self.find()", "self.found"]
)
def test_so_is_one_behind_a_class_a_module_or_another_methods_globals(way):
    module, inner = ModuleType("module"), ModuleType("inner")
    module.inner, variables = inner, {"module": module, "__name__": "model", "traces": []}
    source = f"""
class Model:
    def find(self): return hidden
    found = property(find)
    def step(self): traces.append(1); return {way}.value
"""
    exec(source, variables)
    step = stateful.jit(variables["Model"]().step)
    for value in (1.0, 2.0, 3.0):
        variables["Model"].shared = inner.shared = variables["hidden"] = State(value)
        assert step() == value
        State(0.0)
        variables["traces"].clear()
        assert (step(), variables["traces"]) == (value, [])


def test_a_cell_added_between_calls_is_followed_and_others_cost_no_trace():
    net = Leaky()
    net.monitors = []

    @stateful.jit
    def step():
        out = net.step(X)
        for monitor in net.monitors:
            monitor.value = out

    step()
    State(0)
    step()
    assert net.runs == 2
    net.monitors.append(State(0.0))
    step()
    assert net.monitors[0].value == 2 * net.v.value


def test_a_decorated_method_keeps_instances_apart():
    class Compiled(Leaky):
        step = stateful.jit(Leaky.step)

    a, b = Compiled(), Compiled()
    assert [a.step(X), b.step(2 * X), a.step(X), b.step(X)] == [6, 12, 9, 12]
    assert (a.runs, b.runs) == (2, 2)


def test_cells_as_arguments_are_written_back_without_a_trace_for_each():
    runs = []

    @stateful.jit
    def add(cells, x):
        runs.append(1)
        cells["total"].value += x
        return cells["total"]

    for start in (1.0, 2.0, 3.0):
        cell = State(start)
        assert add({"total": cell}, x=1.0) is cell
        assert cell.value == start + 1
    assert len(runs) == 2


def test_one_cell_under_several_names_is_one_cell():
    shared, other = State(0), State(0)

    def bump(a, b):
        a.value += 1
        b.value += 10
        shared.value += 100

    compiled = stateful.jit(bump)
    compiled(shared, shared)
    compiled(other, other)
    compiled(other, shared)
    assert (shared.value, other.value) == (321, 12)


def test_returned_cells():
    outside = State(1.0)
    same, new, text = stateful.jit(lambda x: (outside, ParamState(x + outside.value), "done"))(2.0)
    assert same is outside
    assert (type(new), new.value, text) == (ParamState, 3.0, "done")
    assert stateful.jit(lambda: outside)() is outside


def test_values_changed_in_place():
    original = np.zeros(2, np.float32)
    array, table = State(original), State({"n": 0})

    @stateful.jit
    def bump():
        array.value += 1
        table.value["n"] += 1

    bump()
    bump()
    assert (array.value.tolist(), table.value, original.tolist()) == ([2, 2], {"n": 2}, [0, 0])


def test_flags_functions_and_module_settings_are_static():
    training = State(True)
    model = ParamState((eqx.nn.Dropout(0.0), jnp.negative))

    @stateful.jit
    def f(x, mode):
        dropout, activation = model.value
        return activation(dropout(x)) if training.value and mode == "on" else x

    assert [f(1.0, "on"), f(1.0, "off")] == [-1, 1]
    training.value = False
    assert f(1.0, "on") == 1


def test_a_weight_is_an_input_and_can_be_written():
    cell = LogState(0.0, weight=1.0)
    write = stateful.jit(lambda x: setattr(cell, "value", x))
    write(1.0)
    cell.weight = 5.0
    write(2.0)
    assert (cell.value, cell.weight) == (2, 5)
    stateful.jit(lambda w: setattr(cell, "weight", w))(7.0)
    assert (cell.value, cell.weight) == (2, 7)


def test_nested_jit():
    eager, net = Leaky(), Leaky()
    inner = stateful.jit(net.step)
    outer = stateful.jit(lambda: inner(X) + net.step(X) + inner(X))
    for _ in range(2):
        assert inner(X) == eager.step(X)
        assert outer() == eager.step(X) + eager.step(X) + eager.step(X)
    assert values(net) == values(eager)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(x > 0, f, f, x)])
def test_cached_inner_traces_see_each_new_value(wrap):
    scale = State(2.0)
    inner = wrap(lambda x: scale.value * x)
    assert inner(jnp.float32(1)) == 2

    @stateful.jit
    def f(x):
        first = inner(x)
        scale.value += 1
        return first, inner(x)

    assert [f(jnp.float32(1)), f(jnp.float32(1))] == [(2, 3), (3, 4)]


@pytest.mark.parametrize("outer", [lambda f: f, stateful.jit])
@pytest.mark.parametrize("inner", [lambda f: f, stateful.jit])
@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum()), lambda f: lambda x: jax.lax.map(f, x)],
)
def test_writing_inside_a_plain_transformation_is_an_error(outer, inner, transform):
    net = Leaky()
    with pytest.raises(RuntimeError, match=r"test_jit.py:\d+ was assigned inside a JAX transformation"):
        outer(transform(inner(net.step)))(jnp.asarray(X))
    assert values(net) == values(Leaky())


def test_cells_can_be_carried_through_a_scan():
    eager, net = Leaky(), Leaky()
    net.seen.value = X
    cells = states(net)

    def body(carry, x):
        cells.assign_values(carry)
        out = net.step(x)
        return cells.collect_values(), out

    @stateful.jit
    def run(xs):
        carry, outs = jax.lax.scan(body, cells.collect_values(), xs)
        cells.assign_values(carry)
        return outs

    for _ in range(2):
        assert run(np.stack([X, 2 * X])).tolist() == [eager.step(X), eager.step(2 * X)]
    assert values(net) == values(eager)


@pytest.mark.parametrize("fails_at", [1, 2])
def test_an_exception_changes_no_cell(fails_at):
    net = Leaky()

    @stateful.jit
    def step():
        net.step(X)
        if net.runs == fails_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step()
    assert values(net) == values(Leaky())
    step()
    assert net.v.value == 3


@pytest.mark.parametrize(
    "mistake",
    [
        lambda net: setattr(net, "v", net.v.value + 1),
        lambda net: setattr(net, "v", State(net.v.value + 1)),
        lambda net: vars(net).update(v=net.decay, decay=net.v),
    ],
)
def test_rebinding_a_cell_while_tracing_is_an_error(mistake):
    net = Leaky()
    before = states(net)
    with pytest.raises(RuntimeError, match="replaced, moved or added a cell"):
        stateful.jit(mistake)(net)
    assert states(net) == before


def test_a_view_made_while_tracing_is_no_rebinding():
    class Lazy(Leaky):
        view = functools.cached_property(states)

    net = Lazy()
    assert stateful.jit(lambda: net.view["decay"].value)() == 0.5


def test_a_cell_that_escapes_holds_no_tracer():
    net = Leaky()
    with pytest.raises(RuntimeError, match="create every cell beforehand"):
        stateful.jit(lambda x: setattr(net, "late", State(x)))(1.0)
    with pytest.raises(RuntimeError, match="has no value"):
        _ = net.late.value


def test_a_cell_inside_a_cell_is_an_error():
    outer = State([State(0.0)])
    with pytest.raises(TypeError, match="holds other cells"):
        stateful.jit(lambda: setattr(outer.value[0], "value", 1.0))()


def test_a_function_that_never_settles_is_an_error():
    cells = iter([State(0.0) for _ in range(20)])
    with pytest.raises(RuntimeError, match="other cells each time"):
        stateful.jit(lambda: next(cells).value)()


def test_other_threads_see_no_tracer():
    cell, seen = State(1.0), []

    @stateful.jit
    def f(x):
        cell.value += x
        other = threading.Thread(target=lambda: seen.append(cell.value))
        other.start()
        other.join()

    f(1.0)
    assert (seen, cell.value) == ([1.0, 1.0], 2.0)


def test_threads_can_share_a_compiled_function():
    step = stateful.jit(Leaky.step)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda net: [float(step(net, X)) for _ in range(3)], [Leaky() for _ in range(3)])
    assert list(results) == [[6, 9, 10.5]] * 3


def test_traces_and_structure_checks_see_compiled_calls():
    source, target = State(1.0), State(0.0)
    f = stateful.jit(lambda: setattr(target, "value", (source.value,)))
    with StateTrace() as trace:
        f()
    assert (trace.states, trace.types) == ([source, target], ["read", "write"])
    trace.recovery_original_values()
    with check_state_value_tree(), pytest.raises(ValueError, match="was assigned a"):
        f()
    assert target.value == 0.0


def test_recovering_inside_a_compiled_function():
    cell = State(1.0)

    @stateful.jit
    def dry_run():
        with StateTrace() as trace:
            cell.value = 100.0
        trace.recovery_original_values()
        return cell.value

    assert dry_run() == 1
    cell.value = 2.0
    assert (dry_run(), cell.value) == (2, 2)


def test_with_jit_disabled():
    net = Leaky()
    with jax.disable_jit():
        assert [stateful.jit(net.step)(X), net.count.value] == [6, 1]
