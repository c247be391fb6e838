"""All that differs between JAX versions, or that JAX offers by example and not by name."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import jax
from jax.extend import core

# Before 0.12 a jaxpr is open or closed. From then on one class is both.
AnyJaxpr: TypeAlias = Any
Params: TypeAlias = Mapping[str, Any]


def opened(jaxpr: AnyJaxpr) -> core.Jaxpr:
    return cast(core.Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def consts_of(jaxpr: AnyJaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def jaxprs_in(params: Params) -> Iterator[core.Jaxpr]:
    yield from core.jaxprs_in_params(params)
    for value in params.values():
        # From 0.12 some primitives, such as `custom_root`, are objects with parameters of their own.
        if isinstance(own := getattr(value, "params", None), dict):
            yield from core.jaxprs_in_params(own)


def scan_layout(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def varying_axes(array: Any) -> frozenset[Any]:
    """The axes of the enclosing `shard_map` along which the shards of `array` may differ."""
    aval: Any = array if isinstance(array, jax.core.AbstractValue) else jax.typeof(array)
    return frozenset(aval.manual_axis_type.varying)


def is_batched(array: Any) -> bool:
    """Whether `array` differs between the lanes of the innermost transform, a `vmap`."""
    return isinstance(array, jax.core.Tracer) and getattr(array, "batch_dim", None) is not None


def trace_around(trace: Any) -> Any:
    """The trace to which a transform hands its equations; `None` if `trace` is no transform."""
    return getattr(trace, "parent_trace", None)


@functools.cache
def debug_effect(ordered: bool) -> Any:
    """The effect of `jax.debug.callback`. JAX allows it, and its subclasses, under every transform."""
    with jax.core.eval_context():
        (effect,) = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=ordered))().effects
    return effect


@functools.cache
def unspecified_sharding() -> Any:
    """What stands in a jit equation for an output whose sharding is left to the compiler."""
    with jax.core.eval_context(), jax.disable_jit(False):
        (eqn,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns
    return eqn.params["out_shardings"][0]
