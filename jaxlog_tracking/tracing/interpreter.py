"""A jaxpr interpreter that turns markers into outputs.

`run_collecting` traces a function and passes its jaxpr to `evaluate`, which binds each equation again and gathers
the records of the markers. An equation with markers in a nested jaxpr, such as a `scan`, needs a rule. Rules are in
`rules.py`, and are registered with `@rule`. A rule takes the primitive, its parameters and its operands, and
returns the outputs and the records, whose owners' positions are indices into those operands. `with_records` and
`with_partials` rewrite a nested jaxpr for it.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxlog_tracking.errors import JaxLogRuntimeError, warn
from jaxlog_tracking.reducers.numerics import computed_once
from jaxlog_tracking.tracing.flow import OnTraced, Traced
from jaxlog_tracking.tracing.hooks import (
    AnyJaxpr,
    Params,
    consts_of,
    expansion_of,
    is_backward,
    jaxprs_in,
    kind_of,
    lane_predicate,
    opened,
    operation_in,
    stable_scans,
)
from jaxlog_tracking.tracing.owners import followed_to_inputs, operand_behind
from jaxlog_tracking.tracing.primitives import (
    Collector,
    ProbeCall,
    Recorded,
    collecting,
    merged_records,
    nested,
    record_effect,
    record_in,
    record_p,
    scopes_in,
    tap_p,
)
from jaxlog_tracking.tree.boundary import partition

T = TypeVar("T")
Outcome: TypeAlias = tuple[list[Any], list[Recorded]]
Rule: TypeAlias = Callable[[core.Primitive, Params, Sequence[Any]], Outcome]

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def per_jaxpr(fn: Callable[..., T]) -> Callable[..., T]:
    """A decorator that caches a function of a jaxpr and further arguments, for as long as that jaxpr is alive."""
    results: WeakKeyDictionary[AnyJaxpr, dict[Hashable, T]] = WeakKeyDictionary()

    @functools.wraps(fn)
    def remembering(jaxpr: AnyJaxpr, *others: Hashable) -> T:
        if others not in (known := results.setdefault(jaxpr, {})):
            known[others] = fn(jaxpr, *others)
        return known[others]

    return remembering


def finder(matches: Callable[[core.JaxprEqn], bool]) -> Callable[[Params], core.JaxprEqn | None]:
    """A function that gives the first equation that `matches`, at any depth in a primitive's parameters."""

    @per_jaxpr
    def in_jaxpr(jaxpr: core.Jaxpr) -> core.JaxprEqn | None:
        return next(
            filter(None, (eqn if matches(eqn) else in_params(eqn.params) for eqn in jaxpr.eqns)), None
        )

    def in_params(params: Params) -> core.JaxprEqn | None:
        return next(filter(None, map(in_jaxpr, jaxprs_in(params))), None)

    return in_params


# Looking for the markers' effect would be quicker, but not every primitive passes on the effects of its jaxprs.
_marker_in = finder(lambda eqn: eqn.primitive is record_p)


_REORDERING = {"rev", "gather", "concatenate", "sort"}
_reordering_in = finder(lambda eqn: eqn.primitive.name in _REORDERING)


def evaluate(jaxpr: AnyJaxpr, args: Sequence[jax.Array]) -> Outcome:
    """The jaxpr's outputs, and its records in the order of computation. Owners' positions are indices into `args`."""
    body = opened(jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*consts_of(jaxpr), *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    placed: list[tuple[int, Recorded]] = []
    made_by: dict[Any, int] = {}
    probed_at: dict[ProbeCall, int] = {}
    running_sums = _probed_running_sums(body)
    for position, eqn in enumerate(body.eqns):
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
            results, found = _apply(eqn, [read(atom) for atom in _operands(body, eqn)])
        if not running_sums.isdisjoint(eqn.outvars):
            results = [computed_once(*results)]
        values.update(zip(eqn.outvars, results, strict=True))
        made_by.update(dict.fromkeys(eqn.outvars, position))
        for activation in (record.spec.activation for record in found):
            if activation is not None and activation.path is None:
                probed_at[activation.probe] = position
        found = [_with_order_checked(record, body, eqn, made_by, probed_at) for record in found]
        if (value := _value_computed_earlier(eqn)) is not None:
            position = made_by.get(value, -1)
        placed += [(position, _seen_from(body, eqn, record)) for record in found]
    records = [record for _, record in sorted(placed, key=lambda pair: pair[0])]
    if records and (running := lane_predicate(body)) is not None:
        records = [record.only(read(running)) for record in records]
    return [read(atom) for atom in body.outvars], records


def _with_order_checked(
    record: Recorded,
    jaxpr: core.Jaxpr,
    eqn: core.JaxprEqn,
    made_by: Mapping[Any, int],
    probed_at: Mapping[ProbeCall, int],
) -> Recorded:
    """The record, with a note on whether its stack of layers was reordered between `probe` and the scan.

    A layer gets the index of the scan's iteration, which would then be the wrong one.
    """
    owner, activation = record.spec.owner, record.spec.activation
    if activation is None or owner is None or not owner.stacks or owner.is_reordered is not None:
        return record
    since = probed_at.get(activation.probe, -1)

    def maker(atom: Any) -> core.JaxprEqn | None:
        position = -1 if isinstance(atom, core.Literal) else made_by.get(atom, -1)
        return jaxpr.eqns[position] if position > since else None

    found = any(_is_reordered(eqn.invars[at], maker) for _, at in owner.arrays)
    return record.with_spec(owner=replace(owner, is_reordered=found)) if found or since >= 0 else record


def _is_reordered(atom: Any, maker: Callable[[Any], core.JaxprEqn | None]) -> bool:
    """Whether an operation that may reorder layers went into `atom`. `maker` gives the equation behind a variable."""
    is_transposed = False
    while (eqn := maker(atom)) is not None and eqn.invars:
        name = eqn.primitive.name
        if name in _REORDERING or (name == "reshape" and is_transposed):
            return True
        is_transposed |= name == "transpose"
        position = operand_behind(eqn, eqn.outvars.index(atom))
        if position is None and (len(eqn.outvars) > 1 or name == "jit"):
            return _reordering_in(eqn.params) is not None
        atom = eqn.invars[position or 0]
    return False


def _value_computed_earlier(eqn: core.JaxprEqn) -> core.Var | None:
    """If the equation is the marker of a plain `record`: the variable that it records.

    The record is ordered by where that variable was computed, since a loss is often recorded much later.
    """
    if eqn.primitive is not record_p:
        return None
    record = record_in(eqn.invars, eqn.params["structure"])
    is_in_place = record.spec.activation is not None or record.spec.is_gradient
    return record.value if isinstance(record.value, core.Var) and not is_in_place else None


@per_jaxpr
def _rearranged_from(jaxpr: core.Jaxpr) -> dict[Any, Any]:
    """For each result of a chain of transposes, reshapes and taps, the array that it began with."""
    sources: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("transpose", "reshape", tap_p.name) and isinstance(
            source := eqn.invars[0], core.Var
        ):
            sources[eqn.outvars[0]] = sources.get(source, source)
    return sources


def _operands(jaxpr: core.Jaxpr, eqn: core.JaxprEqn) -> Sequence[Any]:
    """The equation's operands. A marker that ignores axes gets its array from before any transposes and reshapes.

    XLA normally fuses a transpose into the code around it, but would have to carry it out for the marker.
    """
    if eqn.primitive is record_p:
        record = record_in(eqn.invars, eqn.params["structure"])
        if record.spec.ignores_axes and isinstance(record.value, core.Var):
            return [*eqn.invars[:-1], _rearranged_from(jaxpr).get(record.value, record.value)]
    return eqn.invars


def _probed_running_sums(jaxpr: core.Jaxpr) -> set[core.Var]:
    """The arrays of `probe` that are sums of earlier ones and are added to again, as in a residual stream.

    On a CPU, XLA may compute each of them anew from the first term, so that compiling takes the square of the depth.
    They have to be stored to be measured, and so may as well be read from there.
    """
    sources = _rearranged_from(jaxpr)

    def variables(atoms: Sequence[Any]) -> set[core.Var]:
        return {sources.get(atom, atom) for atom in atoms if isinstance(atom, core.Var)}

    markers = (
        record_in(eqn.invars, eqn.params["structure"]) for eqn in jaxpr.eqns if eqn.primitive is record_p
    )
    probed = variables([record.value for record in markers if record.spec.activation])
    running: set[core.Var] = set()
    continued: set[core.Var] = set()
    for eqn in jaxpr.eqns if probed else ():
        if eqn.primitive.name in ("add", "add_any"):
            terms = variables(eqn.invars)
            continued |= terms & running
            if terms & probed or terms & running:
                running.add(eqn.outvars[0])
    return continued & probed


def _apply(eqn: core.JaxprEqn, operands: list[Any]) -> Outcome:
    """Evaluate one equation: as it is if there is no marker in it, and otherwise by its rule."""
    primitive, params = eqn.primitive, eqn.params
    if "donated_invars" in params:  # A record may still hold the array.
        params = {**params, "donated_invars": (False,) * len(operands)}
    marker = eqn if primitive is record_p else _marker_in(params)
    if marker is None:
        _check_nothing_is_hidden(eqn)
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return (results if primitive.multiple_results else [results]), []
    if (kind := kind_of(eqn)) not in RULES:
        raise JaxLogRuntimeError(_out_of_reach(_site_of(marker), eqn))
    return RULES[kind](primitive, params, operands)


def _check_nothing_is_hidden(eqn: core.JaxprEqn) -> None:
    """For an equation in whose jaxprs no marker was found: be loud if it records all the same."""
    if record_effect() in eqn.effects:
        raise JaxLogRuntimeError(_out_of_reach("A record", eqn))
    if (holder := eqn if _is_users_operation(eqn) else _users_operation_in(eqn.params)) is not None:
        with collecting(Collector()):
            marker = _marker_in({"jaxpr": expansion_of(operation_in(holder.params))})
        if marker is not None:
            warn(_out_of_reach(_site_of(marker), holder))


def _is_users_operation(eqn: core.JaxprEqn) -> bool:
    """Whether it is a `HiPrim` from outside JAX, whose Python code runs only once the collector has finished."""
    operation = operation_in(eqn.params)
    return hasattr(operation, "expand") and type(operation).__module__.partition(".")[0] != "jax"


_users_operation_in = finder(_is_users_operation)


def _site_of(marker: core.JaxprEqn) -> str:
    return record_in(marker.invars, marker.params["structure"]).spec.site


def _out_of_reach(site: str, eqn: core.JaxprEqn) -> str:
    return (
        f"{site} is inside {kind_of(eqn)}, from which values cannot be collected. Return the value from that "
        "function, and record it outside."
    )


def _seen_from(jaxpr: core.Jaxpr, eqn: core.JaxprEqn, record: Recorded) -> Recorded:
    """An equation's record as the enclosing jaxpr sees it, with positions among its inputs and with its scopes."""
    record = followed_to_inputs(record, jaxpr, eqn)
    spec, names = record.spec, eqn.source_info.name_stack
    if spec.is_gradient:  # `record_grad` noted its scopes itself, and belongs in the backward pass.
        return record
    return record.with_spec(
        scopes=nested(scopes_in(names), spec.scopes), backward=spec.backward or is_backward(names)
    )


@rule(record_p.name)
def _marker(primitive: core.Primitive, params: Params, operands: Sequence[jax.Array]) -> Outcome:
    record = record_in(operands, params["structure"])
    if record.spec.activation is not None and isinstance(record.value, jax.Array):
        # Measuring stops the gradient anyway, and `probe` knows an output that is passed on by its identity.
        return [], [record]
    return [], [jax.tree.map(lambda array: jax.lax.stop_gradient(jnp.asarray(array)), record)]


@dataclass(frozen=True)
class Rewritten:
    """A jaxpr whose markers have become further outputs. Calling it gives the original outputs and the records."""

    jaxpr: AnyJaxpr
    structure: Any

    def __call__(self, *args: Any) -> Outcome:
        return self.outcome(core.jaxpr_as_fun(self.jaxpr)(*args))

    def outcome(self, leaves: Sequence[object]) -> Outcome:
        return self.structure.unflatten(leaves)  # type: ignore[no-any-return]

    @property
    def record_types(self) -> list[Recorded]:
        return self.outcome(self.jaxpr.out_avals)[1]


def _rewrite(jaxpr: AnyJaxpr, finish: Callable[[list[Recorded]], list[Recorded]]) -> Rewritten:
    def collecting_body(*args: Any) -> Outcome:
        outputs, records = evaluate(jaxpr, args)
        return outputs, finish(records)

    types = [var.aval for var in opened(jaxpr).invars]
    rewritten, shapes = jax.make_jaxpr(collecting_body, return_shape=True)(*types)
    return Rewritten(rewritten, jax.tree.structure(shapes))


@per_jaxpr
def with_records(jaxpr: AnyJaxpr) -> Rewritten:
    """The jaxpr with its records as further outputs, which are not reduced."""
    return _rewrite(jaxpr, list)


@per_jaxpr
def with_partials(jaxpr: AnyJaxpr, scanned: range = range(0)) -> Rewritten:
    """The jaxpr with its records as further outputs, reduced to partials, which are small whatever the values."""
    return _rewrite(jaxpr, functools.partial(merged_records, scanned=scanned))


@stable_scans()
def run_collecting(
    fn: Callable[..., Any], *args: Any, collector: Collector | None = None, on_traced: OnTraced | None = None
) -> tuple[Any, list[Recorded]]:
    """`fn(*args)` and its records, whose owners' positions are indices into the leaves of `args`.

    Leaves that are no arrays reach `fn` as they are, and so do the leaves of its result that were not traced.
    """
    given = partition(args, numbers=())
    returned: list[Any] = []

    def of_arrays(*arrays: jax.Array) -> list[Any]:
        parts, shape = jax.tree.flatten(fn(*given.filled(arrays)))
        returned[:] = shape, [None if _is_tracer(part) else part for part in parts]
        return list(filter(_is_tracer, parts))

    arrays, inputs = given.traced, given.traced_positions
    with collecting(collector or Collector()):
        jaxpr = jax.make_jaxpr(of_arrays)(*arrays)
    outputs, records = evaluate(jaxpr, arrays)
    outputs = list(map(_as_array, outputs))
    if on_traced is not None:
        on_traced(Traced(jaxpr, arrays, outputs))
    shape, parts = returned
    computed = iter(outputs)
    result = shape.unflatten([next(computed) if part is None else part for part in parts])
    return result, [record.moved(inputs.__getitem__) for record in records]


def _is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _as_array(output: Any) -> Any:
    """A jaxpr's constants are Python and NumPy values."""
    is_constant = not isinstance(output, jax.Array) and jax.typeof(output).dtype != jax.dtypes.float0
    return jnp.asarray(output) if is_constant else output
