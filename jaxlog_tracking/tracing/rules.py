"""The interpreter's rules: how records get out of primitives that hold jaxprs, such as calls, loops and branches.

Each rule binds its primitive again, with a body that also returns its records. Records leave loops and branches as
partial states, so memory does not grow with a loop's length. A function with a custom derivative becomes one with
the same derivative that also returns records. When it is differentiated, JAX runs the user's derivative rule in its
place, which may or may not record the same values.

For loops and branches, waiting for the interpreter would be too late. So `prepare_collecting`, in the second half
of the file, has their rules applied as soon as they are bound. `_bind_control_flow` says why.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import Primitive
from jax.extend.core.primitives import cond_p, scan_p, while_p
from jax.interpreters.ad import Zero, zeros_like_aval
from jax.sharding import PartitionSpec

from jaxlog_tracking.errors import JaxLogWarning
from jaxlog_tracking.reducers.base import collapse
from jaxlog_tracking.tracing.hooks import (
    AnyJaxpr,
    Markers,
    Params,
    called_jaxpr,
    calling_library,
    consts_of,
    intercept_binds,
    is_batched,
    lane_predicate,
    opened,
    operation_in,
    scan_layout,
    self_check,
    stable_scans,
    trace_around,
    unspecified_sharding,
    varying_axes,
    without_flag,
    wrap_trial_of_linen_scan,
)
from jaxlog_tracking.tracing.interpreter import (
    RULES,
    Outcome,
    Rewritten,
    evaluate,
    finder,
    rule,
    run_collecting,
    with_partials,
    with_records,
)
from jaxlog_tracking.tracing.iterations import after_iteration
from jaxlog_tracking.tracing.owners import keeps_its_place
from jaxlog_tracking.tracing.primitives import (
    Collector,
    InLoop,
    Recorded,
    RecordSpec,
    Role,
    collecting,
    emit,
    is_collecting,
    made_to_vary,
    merged_records,
    no_collector,
    record_effect,
    record_in,
    record_p,
    tap_p,
)


@rule("jit")
def _jit(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    body = with_records(params["jaxpr"])
    added = len(body.jaxpr.out_avals) - len(params["out_shardings"])
    changes = {
        "jaxpr": body.jaxpr,
        "out_shardings": params["out_shardings"] + (unspecified_sharding(),) * added,
        "out_layouts": params["out_layouts"] + (None,) * added,
    }
    return body.outcome(primitive.bind(*operands, **{**params, **changes}))


@rule("closed_call", "core_call", "eval_jaxpr")
def _call(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    return evaluate(called_jaxpr(params), operands)


@rule("remat2")
def _checkpoint(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    body = with_records(params["jaxpr"])
    # This primitive wants its constants as operands, so they are made inputs here. Calling `jax.checkpoint` would
    # do that too, but would lose the flag that keeps XLA from merging a recomputation with the forward pass.
    consts, jaxpr = consts_of(body.jaxpr), opened(body.jaxpr)
    types = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
    without_consts = jax.make_jaxpr(
        lambda *args: jax.core.eval_jaxpr(jaxpr, args[: len(consts)], *args[len(consts) :])
    )(*types)
    prevent_cse = params["prevent_cse"]
    changes = {
        "jaxpr": opened(without_consts),
        "prevent_cse": (False,) * len(consts) + prevent_cse
        if isinstance(prevent_cse, tuple)
        else prevent_cse,
    }
    return body.outcome(primitive.bind(*consts, *operands, **{**params, **changes}))


@rule("remat3")
def _checkpoint3(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    body, options = with_records(called_jaxpr(params)), operation_in(params).params
    call = jax.checkpoint(
        lambda *args: body(*args), policy=options["policy"], prevent_cse=options.get("prevent_cse", True)
    )
    return call(*operands)  # type: ignore[no-any-return]


@rule("shard_map")
def _shard_map(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    mesh = params["mesh"]
    axes = tuple(name for name in mesh.axis_names if name in params["newly_manual_axes"])

    def once(record: Recorded) -> Recorded:
        """A value that JAX knows to be replicated is one value, so only its first copy counts."""
        copied = tuple(name for name in axes if name not in record.varying_axes)
        return record.only(jax.lax.axis_index(copied) == 0) if copied and params["check_vma"] else record

    def shard(*args: jax.Array) -> Outcome:
        outputs, records = evaluate(params["jaxpr"], args)
        return outputs, jax.tree.map(
            lambda array: array[None], [once(record) for record in merged_records(records)]
        )

    outputs, records = jax.shard_map(
        shard,
        mesh=mesh,
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), PartitionSpec(axes)),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(*operands)
    return outputs, [record.map(collapse) for record in records]


@rule("scan")
@stable_scans()
def _scan(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    """Records that belong to the scanned layers come out stacked, like `ys`. All others are merged in the carry."""
    consts, carries = scan_layout(params)
    scanned = range(consts + carries, len(operands))
    body = with_partials(params["jaxpr"], scanned)
    is_per_layer = functools.partial(Recorded.is_per_layer, scanned=scanned)

    def step(state: tuple[list[Any], list[Recorded]], xs: Sequence[jax.Array]) -> Any:
        carry, totals = state
        outputs, records = body(*operands[:consts], *carry, *xs)
        totals = _merged(totals, after_iteration([record for record in records if not is_per_layer(record)]))
        return (outputs[:carries], totals), (outputs[carries:], list(filter(is_per_layer, records)))

    totals = _empty_records([record for record in body.record_types if not is_per_layer(record)])
    (carry, totals), (ys, layers) = jax.lax.scan(
        step,
        (list(operands[consts : scanned.start]), totals),
        operands[scanned.start :],
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    stacked = [_stacked(record, scanned, InLoop(at, params["reverse"])) for at, record in enumerate(layers)]
    records = stacked + totals  # A total is complete only after the last layer.
    keeps = functools.partial(keeps_its_place, opened(params["jaxpr"]), range(consts, scanned.start))
    return [*carry, *ys], [record.moved(lambda at: at if keeps(at) else None) for record in records]


def _stacked(record: Recorded, scanned: range, loop: InLoop) -> Recorded:
    """The record, with a note in its owner that the scan has given it an axis of layers."""
    owner = record.spec.owner
    assert owner is not None
    arrays = tuple((path, position) for path, position in owner.arrays if position in scanned)
    stacks, loops = (tuple(scanned), *owner.stacks), (loop, *owner.loops)
    return record.with_spec(owner=replace(owner, arrays=arrays, stacks=stacks, loops=loops))


@rule("while")
def _while(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    """JAX 0.10 removes nothing unused from a `while_loop`, so there a key that is excluded is still computed."""
    test, body = with_partials(params["cond_jaxpr"]), with_partials(params["body_jaxpr"])
    test_consts, body_consts = params["cond_nconsts"], params["body_nconsts"]
    carried = range(test_consts + body_consts, len(operands))

    def run_test(carry: Sequence[jax.Array]) -> Outcome:
        return test(*operands[:test_consts], *carry)

    def records_of_test(carry: Sequence[jax.Array], is_running: Any = None) -> list[Recorded]:
        """A loop's condition can return only a boolean, so it is run a second time to get its records."""
        return after_iteration(run_test(carry)[1], is_running) if test.record_types else []

    def step(state: tuple[list[Any], list[Recorded]]) -> Any:
        carry, totals = state
        after, records = body(*operands[test_consts : carried.start], *carry)

        def is_running() -> Any:
            return run_test(carry)[0][0]

        return after, _merged(
            totals, after_iteration(records, is_running) + records_of_test(after, is_running)
        )

    init = list(operands[carried.start :])
    # If shards may stop at different times, their totals differ, and the carry's type has to allow that.
    axes = varying_axes(test.jaxpr.out_avals[0])
    of_body = _empty_records(body.record_types)
    totals = made_to_vary(of_body + _empty_records(test.record_types), axes)
    carry, totals = jax.lax.while_loop(lambda state: run_test(state[0])[0][0], step, (init, totals))

    def from_body(at: int) -> int | None:
        body_carry = range(body_consts, body_consts + len(carried))
        return test_consts + at if keeps_its_place(opened(params["body_jaxpr"]), body_carry, at) else None

    def from_test(at: int) -> int | None:
        return at if at < test_consts else from_body(at - test_consts + body_consts)

    in_body = len(of_body)
    of_test = totals[in_body:] + made_to_vary(records_of_test(init), axes)
    return carry, [r.moved(from_body) for r in totals[:in_body]] + [r.moved(from_test) for r in of_test]


@rule("cond")
def _cond(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    """All branches must return the same types, so each returns its own records and empty ones for the others."""
    index = operands[0]
    bodies = [with_partials(branch) for branch in params["branches"]]

    def branch(taken: int, *args: jax.Array) -> list[Any]:
        outputs, own = bodies[taken](*args)
        records = [own if i == taken else _zeros(body.record_types) for i, body in enumerate(bodies)]
        return [*outputs, *jax.tree.leaves(made_to_vary(records, varying_axes(index)))]

    types = [var.aval for var in opened(params["branches"][0]).invars]
    branches = tuple(jax.make_jaxpr(functools.partial(branch, i))(*types) for i in range(len(bodies)))
    results = primitive.bind(*operands, **{**params, "branches": branches})
    arity = len(opened(params["branches"][0]).outvars)
    structure = jax.tree.structure([record for body in bodies for record in body.record_types])
    records = jax.tree.unflatten(structure, results[arity:])
    return results[:arity], [record.moved(lambda at: at + 1) for record in records]


def _merged(totals: list[Recorded], records: list[Recorded]) -> list[Recorded]:
    return [total.merged(record) for total, record in zip(totals, records, strict=True)]


def _empty_records(types: list[Recorded]) -> list[Recorded]:
    """Records that have counted nothing, to start a carry. They have the types that merging gives, as a carry must."""

    def merged_twice(records: list[Recorded]) -> list[Recorded]:
        records = after_iteration(records)
        return _merged(records, records)

    merged, shapes = jax.make_jaxpr(merged_twice, return_shape=True)(types)
    return _zeros(jax.tree.unflatten(jax.tree.structure(shapes), merged.out_avals))


def _zeros(types: list[Recorded]) -> list[Recorded]:
    return jax.tree.map(zeros_like_aval, types)  # type: ignore[no-any-return]


@rule("custom_jvp_call")
def _custom_jvp(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    body = with_partials(called_jaxpr(params))

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if _is_nonzero(tangent)}

        def differentiate(primals: Sequence[jax.Array], tangents: dict[int, Any]) -> Any:
            original = _original(primitive, params, primals)
            return jax.jvp(original, ({i: primals[i] for i in tangents},), (tangents,))

        (outputs, slopes), records = _run_rule(body, differentiate, primals, moving)
        slopes = [slope if _is_nonzero(slope) else _zero(y) for y, slope in zip(outputs, slopes, strict=True)]
        return (outputs, records), (slopes, jax.tree.map(_zero, records))

    call = jax.custom_jvp(lambda *args: body(*args))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*operands)


@rule("custom_vjp_call")
def _custom_vjp(primitive: Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    body = with_partials(called_jaxpr(params))
    arity = len(operands)

    def forward(*args: Any) -> Any:
        moving = [i for i, arg in enumerate(args) if arg.perturbed and _is_inexact(arg.value)]

        def differentiate(primals: Sequence[jax.Array]) -> Any:
            return jax.vjp(_original(primitive, params, primals), {i: primals[i] for i in moving})

        (outputs, pullback), records = _run_rule(body, differentiate, [arg.value for arg in args])
        return (outputs, records), pullback

    def backward(pullback: Any, cotangents: Any) -> tuple[Any, ...]:
        (gradients,) = pullback([Zero(c.aval) if type(c) is SymbolicZero else c for c in cotangents[0]])
        return tuple(gradients.get(i) for i in range(arity))

    call = jax.custom_vjp(lambda *args: body(*args))
    options = {"generic_batching": True} if getattr(operation_in(params), "generic_batching", False) else {}
    call.defvjp(forward, backward, symbolic_zeros=True, **options)
    outputs, records = call(*operands)
    return outputs, jax.lax.stop_gradient(records)


def _original(primitive: Primitive, params: Params, args: Sequence[jax.Array]) -> Any:
    """The user's function as a function of only the differentiated arguments, by their positions."""

    def call(moving: dict[int, Any]) -> list[Any]:
        operands = [moving.get(i, arg) for i, arg in enumerate(args)]
        return list(primitive.bind(*operands, **primitive.get_bind_params(params)))

    return call


def _run_rule(
    body: Rewritten, differentiate: Callable[..., Any], primals: Sequence[jax.Array], *others: Any
) -> tuple[Any, list[Recorded]]:
    """Run the user's derivative rule through `differentiate`: its result, and the records that `body` would give.

    The rule usually calls the function, and so yields those records itself.
    """
    expected = body.record_types
    result, found = run_collecting(
        differentiate, list(primals), *others, collector=expected[0].spec.collector
    )
    keys = {(record.spec.scopes, record.spec.name, record.spec.part_of) for record in expected}
    shared = []
    for record in found:
        if (record.spec.scopes, record.spec.name, record.spec.part_of) in keys:
            shared.append(record)
        else:  # Only the rule records this, so `body` has no output for it. It becomes a marker again.
            emit(record.moved(lambda at: at if at < len(primals) else None), primals)
    records = merged_records(shared)
    # If the rule has not recorded what the function does, the function has to run as well.
    if jax.tree.flatten(jax.tree.map(jax.typeof, records)) != jax.tree.flatten(expected):
        _, records = body(*[jax.lax.stop_gradient(x) if _is_inexact(x) else x for x in primals])
    return result, records


def _is_inexact(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


def _is_nonzero(tangent: Any) -> bool:
    return type(tangent) is not SymbolicZero and _is_inexact(tangent)


def _zero(array: jax.Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


def prepare_collecting() -> None:
    """Install the hooks into JAX and Flax, and check them. Loops and branches without markers are not affected."""
    _intercept_control_flow()
    # Flax traces a scan's body once as a trial, which must bind no markers. The collector is part of JAX's cache
    # keys, so switching it off also keeps those traces from being reused in the real loop.
    wrap_trial_of_linen_scan(no_collector)
    self_check("jax", MARKERS)


@functools.cache
def _intercept_control_flow() -> None:
    for primitive in (scan_p, while_p, cond_p):
        intercept_binds(primitive, functools.partial(_bind_control_flow, primitive))
    intercept_binds(record_p, _bind_marker)


def _trace_collecting(fn: Callable[..., object], *args: object) -> AnyJaxpr:
    with collecting(Collector()):
        return jax.make_jaxpr(fn)(*args)


# The self-checks have to be quick, so their marker has no value to reduce.
MARKERS = Markers(
    lambda: emit(Recorded(RecordSpec("check", "a self-check", "mean"))), _trace_collecting, record_p
)


def _bind_control_flow(
    primitive: Primitive, plain: Any, trace: object, args: Any, avals: Any, params: Params
) -> Any:
    """Takes the markers out of a loop or a branch when it is bound, before any transform has seen it.

    JAX's transforms do not preserve how often an effect runs. Under `vmap` a batched predicate runs all branches,
    and runs finished lanes of a loop again. Under `grad`, a scan moves equations that are the same in every
    iteration out of the loop, and drops a `cond` whose results are unused. None of that can be undone afterwards,
    but all of it is right for ordinary values. So a loop with markers becomes a loop that carries partial states,
    followed by markers for its totals.
    """

    def bind_plainly(*operands: jax.Array) -> list[Any]:
        with core.take_current_trace() as current:
            return list(plain(current, operands, tuple(map(jax.typeof, operands)), params))

    if primitive is scan_p:
        _check_lanes_of_scan(args, params)
    if any(record_effect() in jaxpr.effects for jaxpr in core.jaxprs_in_params(params)):
        self_check(calling_library(), MARKERS)
        with core.set_current_trace(trace), _around_scan(None):
            outputs, records = RULES[primitive.name](primitive, params, list(args))
            for record in records:
                emit(record, args)
        return outputs
    if primitive is cond_p and _hides_lanes(args[0], params):
        with core.set_current_trace(trace):
            return _differentiated_per_lane(bind_plainly, args)
    with _around_scan(trace_around(trace) if primitive is scan_p else None):
        return plain(trace, args, avals, params)


# Markers from `record_grad`, and from a `record` in a custom derivative rule alone, only come to exist during
# differentiation. That is too late to take them out of a loop when it is bound, so the rest of this file gets
# their counts right where it can, and warns where it cannot.

_tap_in = finder(lambda eqn: eqn.primitive is tap_p)
_undifferentiated_tap_in = finder(lambda eqn: eqn.primitive is tap_p and eqn.params["role"] in Role.WEIGHTED)
_AROUND_SCAN: ContextVar[Any] = ContextVar("around_scan", default=None)


def _hides_lanes(index: Any, params: Params) -> bool:
    """Whether a backward pass through this `cond` would record a zero for each lane that did not take it."""
    return is_collecting() and is_batched(index) and _undifferentiated_tap_in(params) is not None


def _differentiated_per_lane(cond: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """Run the `cond` in a `custom_vjp`, so that JAX differentiates it first and applies `vmap` afterwards.

    JAX then refuses forward mode. `jnp.where` and `weight=` can take the place of the `cond`.
    """
    call = jax.custom_vjp(cond)
    call.defvjp(lambda *args: jax.vjp(cond, *args), lambda pullback, cotangents: pullback(cotangents))
    # JAX fails on a `custom_vjp` that gets the NumPy array of a `vmap` as it was given.
    operands = [jnp.copy(x) if is_batched(x) and isinstance(x, jax.Array) else x for x in operands]
    with without_flag("jax_custom_vjp3"):  # That kind applies `vmap` at once, which would lead back here.
        return call(*operands)


def _check_lanes_of_scan(operands: Sequence[jax.Array], params: Params) -> None:
    is_loop = any(map(is_batched, operands)) and lane_predicate(opened(params["jaxpr"])) is not None
    if is_loop and (tap := _tap_in(params)) is not None:
        warnings.warn(
            f"{tap.params['spec'].site} is in an Equinox loop of kind 'bounded' under vmap, where each lane "
            "that has finished records gradients of zero. Use kind='checkpointed'.",
            JaxLogWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def _around_scan(trace: object) -> Iterator[None]:
    """While JAX transforms a scan, note the trace around it. A marker bound in that trace has left the loop."""
    token = _AROUND_SCAN.set(trace)
    try:
        yield
    finally:
        _AROUND_SCAN.reset(token)


def _bind_marker(plain: Any, trace: object, operands: Sequence[jax.Array], avals: Any, params: Params) -> Any:
    if trace is _AROUND_SCAN.get():
        warnings.warn(
            f"{record_in(operands, params['structure']).spec.site} counts once for a whole scan: its value "
            "is the same in every iteration, and JAX moves it out of the loop. Record it in the function "
            "itself, not only in the function's custom derivative rule.",
            JaxLogWarning,
            stacklevel=2,
        )
    return plain(trace, operands, avals, params)
