"""Follows an array back to the input of a jaxpr that it stands for."""

from typing import Any
from weakref import WeakKeyDictionary

from jax.extend import core

from jaxlog_tracking.tracing.compat import opened, scan_layout

# The result of these is still the first operand: cast, moved, mapped over, or with an update applied.
_CASTS = {"convert_element_type", "reduce_precision", "stop_gradient", "copy", "name", "jaxlog_record_grad"}
_MOVES = {"broadcast_in_dim", "transpose", "pvary", "reshard", "sharding_constraint", "all_gather"}
_SAME_ARRAY = _CASTS | _MOVES | {"add", "sub"}
_SAME_ARRAYS = {"device_put", "optimization_barrier", "nonbatchable", "nondifferentiable_backward"}
_CALLS = {"jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call", "shard_map"}

_ORIGINS: WeakKeyDictionary[core.Jaxpr, dict[Any, int]] = WeakKeyDictionary()


def origin(jaxpr: core.Jaxpr, atom: Any) -> int | None:
    """The position of the input that `atom` stands for, if there is one."""
    if jaxpr not in _ORIGINS:
        known = {var: position for position, var in enumerate(jaxpr.invars)}
        for eqn in jaxpr.eqns:
            of_operands = [None if isinstance(x, core.Literal) else known.get(x) for x in eqn.invars]
            if any(position is not None for position in of_operands):
                for index, var in enumerate(eqn.outvars):
                    agreed = {None if i is None else of_operands[i] for i in _operands_behind(eqn, index)}
                    if len(agreed) == 1 and (position := agreed.pop()) is not None:
                        known[var] = position
        _ORIGINS[jaxpr] = known
    return None if isinstance(atom, core.Literal) else _ORIGINS[jaxpr].get(atom)


def keeps_its_place(body: core.Jaxpr, carry: range, position: int) -> bool:
    """False for a part of a loop's carry that the body replaces by another of its inputs."""
    return position not in carry or _behind(body, position - carry.start) in (position, None)


def _behind(jaxpr: Any, index: int) -> int | None:
    return origin(opened(jaxpr), opened(jaxpr).outvars[index])


def _operands_behind(eqn: core.JaxprEqn, index: int) -> list[int | None]:
    """The operands that output `index` may be."""
    name, params = eqn.primitive.name, eqn.params
    if name in _SAME_ARRAY:
        return [0]
    if name in _SAME_ARRAYS:
        return [index]
    if name in _CALLS:
        return [_behind(next(iter(core.jaxprs_in_params(params))), index)]
    if name in ("select_n", "select_if_vmap"):
        return list(range(1, len(eqn.invars)))
    if name == "cond":
        inputs = [_behind(branch, index) for branch in params["branches"]]
        return [None if position is None else position + 1 for position in inputs]
    if name == "while":
        body, start = opened(params["body_jaxpr"]), params["body_nconsts"]
        keeps = keeps_its_place(body, range(start, len(body.invars)), start + index)
        return [params["cond_nconsts"] + start + index] if keeps else []
    if name == "scan":
        body, (consts, carries) = opened(params["jaxpr"]), scan_layout(params)
        if index < carries:
            keeps = keeps_its_place(body, range(consts, consts + carries), consts + index)
            return [consts + index] if keeps else []
        position = _behind(body, index)
        return [position] if position is not None and position >= consts + carries else []
    return []
