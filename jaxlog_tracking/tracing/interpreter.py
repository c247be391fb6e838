"""Evaluates a jaxpr so that its markers become outputs.

An equation that holds markers in a jaxpr of its own needs a rule, registered with `@rule`. It takes the
primitive, the parameters and the operands, and returns the outputs and the records. The positions in those
records count the operands.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.tracing.compat import AnyJaxpr, Params, consts_of, jaxprs_in, opened
from jaxlog_tracking.tracing.context import is_backward, nested, scopes_in
from jaxlog_tracking.tracing.equinox_loops import lane_predicate
from jaxlog_tracking.tracing.marker import record_in, record_p
from jaxlog_tracking.tracing.origins import origin
from jaxlog_tracking.tracing.records import Record, tallied

T = TypeVar("T")
Outcome: TypeAlias = tuple[list[Any], list[Record]]
Rule: TypeAlias = Callable[[core.Primitive, Params, Sequence[Any]], Outcome]

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def per_jaxpr(fn: Callable[[AnyJaxpr], T]) -> Callable[[AnyJaxpr], T]:
    """Remembers the result for as long as JAX keeps the jaxpr."""
    results: WeakKeyDictionary[AnyJaxpr, T] = WeakKeyDictionary()

    @functools.wraps(fn)
    def remembering(jaxpr: AnyJaxpr) -> T:
        if jaxpr not in results:
            results[jaxpr] = fn(jaxpr)
        return results[jaxpr]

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


# Effects would be quicker to read, but not every primitive passes on those of its jaxprs.
_marker_in = finder(lambda eqn: eqn.primitive is record_p)


def evaluate(jaxpr: AnyJaxpr, args: Sequence[Any]) -> Outcome:
    """The jaxpr's outputs, and its records, whose positions count `args`."""
    body = opened(jaxpr)
    values = dict(zip([*body.constvars, *body.invars], [*consts_of(jaxpr), *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    records: list[Record] = []
    for eqn in body.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
            results, found = _apply(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
        records += [_seen_from(body, eqn, record) for record in found]
    if records and (running := lane_predicate(body)) is not None:
        records = [record.only(read(running)) for record in records]
    return [read(atom) for atom in body.outvars], records


def _apply(eqn: core.JaxprEqn, operands: list[Any]) -> Outcome:
    primitive, params = eqn.primitive, eqn.params
    if "donated_invars" in params:  # A record may still hold the array.
        params = {**params, "donated_invars": (False,) * len(operands)}
    marker = eqn if primitive is record_p else _marker_in(params)
    if marker is None:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return (results if primitive.multiple_results else [results]), []
    if primitive.name not in RULES:
        label = record_in(marker.invars, marker.params["structure"]).label
        raise JaxLogRuntimeError(
            f"{label.site} is inside {primitive.name}, from which values cannot be collected. Return the "
            "value from that function, and record it outside."
        )
    return RULES[primitive.name](primitive, params, operands)


def _seen_from(jaxpr: core.Jaxpr, eqn: core.JaxprEqn, record: Record) -> Record:
    record = record.moved(lambda position: origin(jaxpr, eqn.invars[position]))
    label, names = record.label, eqn.source_info.name_stack
    if label.is_gradient:  # It has all its scopes, and is no recomputation.
        return record
    return record.relabelled(
        scopes=nested(scopes_in(names), label.scopes), backward=label.backward or is_backward(names)
    )


@rule(record_p.name)
def _marker(primitive: core.Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    record = record_in(operands, params["structure"])
    return [], [jax.tree.map(lambda array: jax.lax.stop_gradient(jnp.asarray(array)), record)]


@dataclass(frozen=True)
class Rewritten:
    """A jaxpr with the leaves of its records as further outputs, and no markers."""

    jaxpr: AnyJaxpr
    structure: Any

    def __call__(self, *args: Any) -> Outcome:
        return self.outcome(core.jaxpr_as_fun(self.jaxpr)(*args))

    def outcome(self, leaves: Sequence[Any]) -> Outcome:
        return self.structure.unflatten(leaves)  # type: ignore[no-any-return]

    @property
    def record_types(self) -> list[Record]:
        return self.outcome(self.jaxpr.out_avals)[1]


def _rewrite(jaxpr: AnyJaxpr, finish: Callable[[list[Record]], list[Record]]) -> Rewritten:
    def collecting_body(*args: Any) -> Outcome:
        outputs, records = evaluate(jaxpr, args)
        return outputs, finish(records)

    types = [var.aval for var in opened(jaxpr).invars]
    rewritten, shapes = jax.make_jaxpr(collecting_body, return_shape=True)(*types)
    return Rewritten(rewritten, jax.tree.structure(shapes))


@per_jaxpr
def with_records(jaxpr: AnyJaxpr) -> Rewritten:
    """Raw values stay raw."""
    return _rewrite(jaxpr, list)


@per_jaxpr
def with_tallies(jaxpr: AnyJaxpr) -> Rewritten:
    """All records hold partials, whose size does not depend on that of the values."""
    return _rewrite(jaxpr, tallied)
