"""The rules for loops and branches. Records leave them as partials, so memory does not grow with length."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters.ad import zeros_like_aval

from jaxlog_tracking.tracing.compat import Params, opened, scan_layout, varying_axes
from jaxlog_tracking.tracing.interpreter import Outcome, rule, with_tallies
from jaxlog_tracking.tracing.origins import keeps_its_place
from jaxlog_tracking.tracing.records import Record, made_to_vary


@rule("scan")
def _scan(primitive: Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    consts, carries = scan_layout(params)
    scanned = range(consts + carries, len(operands))
    body = with_tallies(params["jaxpr"])

    def is_per_layer(record: Record) -> bool:
        owner = record.label.owner
        return owner is not None and any(position in scanned for _, position in owner.arrays)

    def step(state: tuple[list[Any], list[Record]], xs: Sequence[Any]) -> Any:
        carry, totals = state
        outputs, records = body(*operands[:consts], *carry, *xs)
        totals = _merged(totals, [record for record in records if not is_per_layer(record)])
        return (outputs[:carries], totals), (outputs[carries:], list(filter(is_per_layer, records)))

    totals = _no_totals([record for record in body.record_types if not is_per_layer(record)])
    (carry, totals), (ys, layers) = jax.lax.scan(
        step,
        (list(operands[consts : scanned.start]), totals),
        operands[scanned.start :],
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    records = totals + [_stacked(record, scanned) for record in layers]
    keeps = functools.partial(keeps_its_place, opened(params["jaxpr"]), range(consts, scanned.start))
    return [*carry, *ys], [record.moved(lambda at: at if keeps(at) else None) for record in records]


def _stacked(record: Record, scanned: range) -> Record:
    owner = record.label.owner
    assert owner is not None
    arrays = tuple((path, position) for path, position in owner.arrays if position in scanned)
    return record.relabelled(owner=replace(owner, arrays=arrays, stacks=(tuple(scanned), *owner.stacks)))


@rule("while")
def _while(primitive: Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    test, body = with_tallies(params["cond_jaxpr"]), with_tallies(params["body_jaxpr"])
    test_consts, body_consts = params["cond_nconsts"], params["body_nconsts"]
    carried = range(test_consts + body_consts, len(operands))

    def run_test(carry: Sequence[Any]) -> Outcome:
        return test(*operands[:test_consts], *carry)

    def records_of_test(carry: Sequence[Any]) -> list[Record]:
        """The loop's own test can return nothing but its answer, so a copy of it does the recording."""
        return run_test(carry)[1] if test.record_types else []

    def step(state: tuple[list[Any], list[Record]]) -> Any:
        carry, totals = state
        carry, records = body(*operands[test_consts : carried.start], *carry)
        return carry, _merged(totals, records + records_of_test(carry))

    init = list(operands[carried.start :])
    # Shards that stop at different times count differently.
    axes = varying_axes(test.jaxpr.out_avals[0])
    totals = made_to_vary(_no_totals(body.record_types + test.record_types), axes)
    carry, totals = jax.lax.while_loop(lambda state: run_test(state[0])[0][0], step, (init, totals))

    def from_body(at: int) -> int | None:
        body_carry = range(body_consts, body_consts + len(carried))
        return test_consts + at if keeps_its_place(opened(params["body_jaxpr"]), body_carry, at) else None

    def from_test(at: int) -> int | None:
        return at if at < test_consts else from_body(at - test_consts + body_consts)

    count = len(body.record_types)
    of_test = totals[count:] + made_to_vary(records_of_test(init), axes)
    return carry, [r.moved(from_body) for r in totals[:count]] + [r.moved(from_test) for r in of_test]


@rule("cond")
def _cond(primitive: Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    index = operands[0]
    bodies = [with_tallies(branch) for branch in params["branches"]]

    def branch(taken: int, *args: Any) -> list[Any]:
        outputs, own = bodies[taken](*args)
        records = [own if i == taken else _zeros(body.record_types) for i, body in enumerate(bodies)]
        return [*outputs, *jax.tree.leaves(made_to_vary(records, varying_axes(index)))]

    types = [var.aval for var in opened(params["branches"][0]).invars]
    branches = tuple(jax.make_jaxpr(functools.partial(branch, i))(*types) for i in range(len(bodies)))
    results = primitive.bind(*operands, **{**params, "branches": branches})
    count = len(opened(params["branches"][0]).outvars)
    structure = jax.tree.structure([record for body in bodies for record in body.record_types])
    records = jax.tree.unflatten(structure, results[count:])
    return results[:count], [record.moved(lambda at: at + 1) for record in records]


def _merged(totals: list[Record], records: list[Record]) -> list[Record]:
    return [total.merged(record) for total, record in zip(totals, records, strict=True)]


def _no_totals(types: list[Record]) -> list[Record]:
    """Empty records, of the types that merging leaves unchanged."""
    merged, shapes = jax.make_jaxpr(lambda records: _merged(records, records), return_shape=True)(types)
    return _zeros(jax.tree.unflatten(jax.tree.structure(shapes), merged.out_avals))


def _zeros(types: list[Record]) -> list[Record]:
    return jax.tree.map(zeros_like_aval, types)  # type: ignore[no-any-return]
