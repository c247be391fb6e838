"""The rules for loops and branches. Records leave them as partials, so memory does not grow with length."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters.ad import zeros_like_aval

from jaxlog_tracking.tracing.compat import Params, opened, scan_layout, varying_axes
from jaxlog_tracking.tracing.equinox_loops import lane_predicate
from jaxlog_tracking.tracing.interpreter import Outcome, evaluate, first_marker, rule, with_tallies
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
    test_jaxpr, body_jaxpr = params["cond_jaxpr"], params["body_jaxpr"]
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    test = functools.partial(with_tallies(test_jaxpr), *operands[:body_start])
    body = functools.partial(with_tallies(body_jaxpr), *operands[body_start:carry_start])
    running = lane_predicate(opened(test_jaxpr))

    def step(state: tuple[list[Any], list[Record]]) -> Any:
        carry, totals = state
        outputs, records = body(*carry)
        # The loop's own test can return nothing more, so a copy of it here stands for its next run.
        records += test(*outputs)[1] if first_marker(test_jaxpr) else []
        if running is not None:
            (is_running,), _ = evaluate(test_jaxpr, [*operands[:body_start], *carry], [running])
            records = [record.only(is_running) for record in records]
        return outputs, _merged(totals, records)

    init = list(operands[carry_start:])
    in_body = with_tallies(body_jaxpr).record_types
    # Shards that stop at different times count differently.
    axes = varying_axes(opened(test_jaxpr).outvars[0].aval)
    totals = made_to_vary(_no_totals(in_body + with_tallies(test_jaxpr).record_types), axes)
    carry, totals = jax.lax.while_loop(lambda state: test(*state[0])[0][0], step, (init, totals))

    of_test = totals[len(in_body) :] + (test(*init)[1] if first_marker(test_jaxpr) else [])
    records = [record.moved(lambda at: at + body_start) for record in totals[: len(in_body)]]
    records += [
        record.moved(lambda at: at + params["body_nconsts"] * (at >= body_start)) for record in of_test
    ]
    keeps = functools.partial(
        keeps_its_place, opened(body_jaxpr), range(params["body_nconsts"], len(operands) - body_start)
    )
    return carry, [record.moved(lambda at: at if keeps(at - body_start) else None) for record in records]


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
