"""The rules for primitives that call one jaxpr once: jit, checkpoint and shard_map."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxlog_tracking.buffers.partial import collapse
from jaxlog_tracking.tracing.compat import Params, consts_of, opened, unspecified_sharding
from jaxlog_tracking.tracing.interpreter import Outcome, evaluate, rule, with_records
from jaxlog_tracking.tracing.records import Record, tallied


@rule("jit")
def _jit(primitive: core.Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    body = with_records(params["jaxpr"])
    added = len(body.jaxpr.out_avals) - len(params["out_shardings"])
    changes = {
        "jaxpr": body.jaxpr,
        "out_shardings": params["out_shardings"] + (unspecified_sharding(),) * added,
        "out_layouts": params["out_layouts"] + (None,) * added,
    }
    return body.outcome(primitive.bind(*operands, **{**params, **changes}))


@rule("closed_call", "core_call", "eval_jaxpr")
def _call(primitive: core.Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    return evaluate(params.get("call_jaxpr") or params["jaxpr"], operands)


@rule("remat2")
def _checkpoint(primitive: core.Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    body = with_records(params["jaxpr"])
    # This primitive takes constants as operands. jax.checkpoint would see to that, but cannot say that the
    # call is a recomputation, which is what keeps the compiler from merging it with the forward pass.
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


@rule("shard_map")
def _shard_map(primitive: core.Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    mesh = params["mesh"]
    axes = tuple(name for name in mesh.axis_names if name in params["newly_manual_axes"])

    def once(record: Record) -> Record:
        """A value that JAX knows to be replicated is one value, so only its first copy counts."""
        copied = tuple(name for name in axes if name not in record.varying_axes)
        return record.only(jax.lax.axis_index(copied) == 0) if copied and params["check_vma"] else record

    def shard(*args: Any) -> Outcome:
        outputs, records = evaluate(params["jaxpr"], args)
        return outputs, jax.tree.map(lambda array: array[None], [once(record) for record in tallied(records)])

    outputs, records = jax.shard_map(
        shard,
        mesh=mesh,
        in_specs=tuple(params["in_specs"]),
        out_specs=(list(params["out_specs"]), PartitionSpec(axes)),
        axis_names=frozenset(axes),
        check_vma=params["check_vma"],
    )(*operands)
    return outputs, [record.map(collapse) for record in records]
