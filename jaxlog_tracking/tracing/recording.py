"""`record` and `record_grad`: from a user's call to markers."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.entries import Entry, checked, for_device
from jaxlog_tracking.buffers.summary import partial_in_summary
from jaxlog_tracking.errors import JaxLogError, JaxLogTypeError
from jaxlog_tracking.tracing.context import current_collector, is_collecting
from jaxlog_tracking.tracing.marker import emit
from jaxlog_tracking.tracing.owners import describe_owner
from jaxlog_tracking.tracing.records import Label, Record
from jaxlog_tracking.tracing.tap import tap
from jaxlog_tracking.tree.log import Log, check_reduce, check_split
from jaxlog_tracking.tree.sites import Site, flatten, survey

T = TypeVar("T")


def record(
    name: str,
    value: T,
    reduce: str | Sequence[str] = "mean",
    *,
    weight: Any = None,
    split: int | None = None,
    at: Any = None,
) -> T:
    """Log `value` from inside `collect`, `tracker.jit` or `tracker.scan`, and return it.

    Anywhere else it adds nothing to the program. Values recorded under one key aggregate.

    Args:
        name: The key, or its last part.
        value: An array, a number, or a pytree of them, which gives a key per leaf.
        reduce: As for `Log`.
        weight: As for `Log`.
        split: As for `Log`.
        at: A module, usually `self`. Its path in the collected function's argument goes before `name`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking import collect, record
        >>> def forward(x):
        ...     return record("act", x * 2, "max").sum()
        >>> result, logs = collect(forward)(jnp.arange(3.0))
        >>> float(result), float(logs["act"].data)
        (6.0, 4.0)
    """
    _check_options(name, reduce, split)
    if is_collecting():
        label, arrays = _label("record", name, at)
        tree, leaves, _ = flatten({name: Log(value, reduce, weight=weight, split=split)})
        for site in survey(tree).logged:
            emit(_record_at(site, leaves, label), arrays)
    return value


def record_grad(
    name: str,
    value: T,
    reduce: str | Sequence[str] = "mean",
    *,
    weight: Any = None,
    split: int | None = None,
    at: Any = None,
) -> T:
    """Return `value`, and log the gradient that flows back through what is returned.

    The gradient must be taken inside the collector. The arguments are those of `record`.

    Example:
        >>> import jax
        >>> from jaxlog_tracking import collect, record_grad
        >>> def loss(x):
        ...     return record_grad("dy", 2 * x) ** 2
        >>> gradient, logs = collect(jax.grad(loss))(3.0)
        >>> float(gradient), float(logs["dy"].data)
        (24.0, 12.0)
    """
    _check_options(name, reduce, split)
    if not is_collecting():
        return value
    label, arrays = _label("record_grad", name, at)
    label = replace(label, scopes=current_collector().scopes, is_gradient=True)
    tree, leaves, structure = flatten({name: Log(value, reduce, weight=weight, split=split)})
    sites = survey(tree).logged
    # A model's functions and counters have no gradient, and are passed over if anything else has one.
    for site in [site for site in sites if _has_gradient(site, leaves)] or sites:
        found = _record_at(site, leaves, label)
        if not _has_gradient(site, leaves):
            problem = JaxLogTypeError(
                f"{site.key!r} is no array of floats, so it has no gradient. Use record."
            )
            found = Record(replace(found.label, problem=problem))
        if found.label.problem:
            emit(found, arrays)
        else:
            leaves[site.positions.start] = tap(
                leaves[site.positions.start], found.weight, arrays, found.label
            )
    return structure.unflatten(leaves)[name].data  # type: ignore[no-any-return]


def _check_options(name: str, reduce: str | Sequence[str], split: int | None) -> None:
    if not isinstance(name, str) or not name:
        shown = repr(name) if isinstance(name, str | int) else f"a {type(name).__name__}"
        raise JaxLogTypeError(f"The name comes first, as in record('loss', loss), and is text; got {shown}.")
    check_reduce(reduce)
    check_split(split)


def _label(function: str, name: str, at: Any) -> tuple[Label, list[Any]]:
    caller = sys._getframe(2)
    site = f"{function}({name!r}) at {os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    owner, arrays = (None, []) if at is None else describe_owner(at)
    return Label(name, site, "mean", owner=owner, replicas=current_collector().replicas), arrays


def _has_gradient(site: Site, leaves: Sequence[Any]) -> bool:
    if site.composite is not None:
        return False
    leaf = site.value(leaves)
    return isinstance(leaf, float) or bool(eqx.is_inexact_array(leaf))


def _record_at(site: Site, leaves: Sequence[Any], label: Label) -> Record:
    label = replace(label, name=site.key, reduce=site.reduce)
    weight = site.weight_in(leaves)
    try:
        if site.summary is not None:
            reducer, (position, format) = str(site.reduce), site.summary
            partial = partial_in_summary(site.key, reducer, leaves[position], weight, format)
            return Record(label, partials={reducer: partial}, lanes=len(partial.shape))
        entry = checked(Entry(site.key, label.site, site.value(leaves), site.reduce, weight, site.split))
        value, weight = jax.tree.map(lambda x: _as_array(x, site.key), (entry.value, entry.weight))
        return Record(replace(label, split=entry.split), value, weight)
    except JaxLogError as problem:
        return Record(replace(label, problem=problem))


def _as_array(value: Any, key: str) -> jax.Array:
    if isinstance(value, int) and abs(value) > np.iinfo(jnp.result_type(int)).max:
        value = float(value)  # such as a count of operations
    return jnp.asarray(for_device(value, key))
