"""`record` and `record_grad`, which mark values deep inside a function, and `collect`, which brings them out.

The first two bind a marker for each leaf of their value. `collect_marked` is the other half: it runs a function
through the interpreter, and returns what was recorded as `Marked` values with their full keys. The tracker packs
those directly, while `collect` reduces them to collected logs for the user to carry.
"""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from jaxlog_tracking.buffers.select import Marked, WritePart, as_jax_array, check_key_count, checked
from jaxlog_tracking.errors import JaxLogError, JaxLogTypeError
from jaxlog_tracking.order import likely_place
from jaxlog_tracking.reducers.base import Partial, measure
from jaxlog_tracking.reducers.numerics import with_automatic_sharding
from jaxlog_tracking.tracing.activations import Finished, activation_values
from jaxlog_tracking.tracing.flow import OnTraced, Traced
from jaxlog_tracking.tracing.hooks import stable_scans
from jaxlog_tracking.tracing.in_place import run_on_copies, warn_of_lost_changes
from jaxlog_tracking.tracing.interpreter import run_collecting
from jaxlog_tracking.tracing.iterations import IterationSpec, OnIteration
from jaxlog_tracking.tracing.owners import describe_owner, keyed_values, without_recomputations
from jaxlog_tracking.tracing.primitives import (
    Collector,
    Recorded,
    RecordSpec,
    current_collector,
    emit,
    hand_on,
    is_collecting,
    tap,
)
from jaxlog_tracking.tracing.rules import prepare_collecting
from jaxlog_tracking.tracing.turns import numbered, with_turns
from jaxlog_tracking.tree.keys import KeyClaims, column_key
from jaxlog_tracking.tree.log import (
    CollectedLog,
    Log,
    PyTree,
    ReduceArgument,
    as_collected_log,
    check_reduce,
    check_split,
    reducers_in,
)
from jaxlog_tracking.tree.walk import Site, flatten, survey

P = ParamSpec("P")

T = TypeVar("T")


def record(
    name: str,
    value: T,
    reduce: ReduceArgument = "mean",
    *,
    weight: object = None,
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

    Examples:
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
        spec, arrays = _spec("record", name, at)
        tree, leaves, _ = flatten({name: Log(value, reduce, weight=weight, split=split)})
        for site in _sites_in(tree):
            emit(_record_at(site, leaves, spec), arrays)
    return value


def record_logs(
    tree: PyTree, site: str, part_of: WritePart | None = None, on_iteration: OnIteration | None = None
) -> None:
    """Inside a collector: record the `Log` nodes of a tree under their own keys. `site` names the call in errors."""
    spec = current_collector().spec("", site, part_of=part_of)
    if on_iteration is not None:
        spec = IterationSpec(**vars(spec), on_iteration=on_iteration)
    tree, leaves, _ = flatten(tree)
    for each in _sites_in(tree):
        emit(_record_at(each, leaves, spec))


def _sites_in(tree: PyTree) -> list[Site]:
    """The logged sites, in the order in which their names suggest that they were computed.

    This order is the one that counts for values which come from a single operation, such as a scan.
    """
    return sorted(survey(tree).logged, key=lambda site: likely_place(site.key))


def record_grad(
    name: str,
    value: T,
    reduce: ReduceArgument = "mean",
    *,
    weight: object = None,
    split: int | None = None,
    at: Any = None,
) -> T:
    """Return `value`, and log the gradient that flows back through what is returned.

    The gradient must be taken inside the collector. The arguments are those of `record`.

    Examples:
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
    spec, arrays = _spec("record_grad", name, at)
    spec = replace(spec, scopes=current_collector().scopes, is_gradient=True)
    tree, leaves, structure = flatten({name: Log(value, reduce, weight=weight, split=split)})
    sites = survey(tree).logged
    # A model's functions and counters have no gradient, and are passed over if anything else has one.
    for site in [site for site in sites if _has_gradient(site, leaves)] or sites:
        found = _record_at(site, leaves, spec)
        if not _has_gradient(site, leaves):
            problem = JaxLogTypeError(
                f"{site.key!r} is no array of floats, so it has no gradient. Use record."
            )
            found = Recorded(replace(found.spec, problem=problem))
        if found.spec.problem:
            emit(found, arrays)
        else:
            leaves[site.positions.start] = tap(leaves[site.positions.start], found.weight, arrays, found.spec)
    return structure.unflatten(leaves)[name].data  # type: ignore[no-any-return]


def collect(fn: Callable[P, T]) -> Callable[P, tuple[T, dict[str, Log[Any]]]]:
    """Make a pure function that returns `fn`'s result and a flat `{key: Log}` of what it recorded.

    The logs can be returned from `jax.jit`, kept in a train state or passed to `tracker.log`, and merge
    there as the raw values would. Their `.data` is the reduced value, or NaN if nothing had weight. For a
    `Reducer` of your own, which only the host can finish, it is the dict of fields.
    Arrays among the arguments are traced, as by `jax.jit`; other leaves reach `fn` as they are.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking import collect, record
        >>> def total(xs):
        ...     return jax.lax.scan(lambda acc, x: (acc + record("x", x), None), 0.0, xs)[0]
        >>> result, logs = jax.jit(collect(total))(jnp.arange(4.0))
        >>> float(result), float(logs["x"].data), float(logs["x"].weight)
        (6.0, 1.5, 4.0)
    """
    if not callable(fn):
        raise JaxLogTypeError(f"collect takes a function, as in collect(fn)(x); got a {type(fn).__name__}.")

    # With `updated=()`, the attributes of a jitted function or of a module are not copied to the wrapper.
    @functools.wraps(fn, updated=())
    @stable_scans()
    def collected(*args: P.args, **kwargs: P.kwargs) -> tuple[T, dict[str, Log[Any]]]:
        traced: list[Traced] = []
        on_copies = functools.partial(run_on_copies, fn)
        (result, assigned), records = _records_of(on_copies, args, kwargs, on_traced=traced.append)
        warn_of_lost_changes(assigned, *traced)
        # A `tracker.write` inside `fn` belongs to the tracker's step, and not among the logs.
        for written in (record for record in records if record.spec.part_of):
            hand_on(written)
        own = [record for record in records if not record.spec.part_of]
        return result, _as_logs(_marked_values(own, args, kwargs))

    return collected


def _any_key(key: str) -> bool:
    return True


def collect_marked(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wanted: Callable[[str], bool] = _any_key,
    wanted_in_write: Callable[[str], bool] = _any_key,
    collector: Collector | None = None,
    on_traced: OnTraced | None = None,
) -> tuple[Any, list[Marked]]:
    """`fn`'s result, and a marked value for each key that it recorded, in the order in which they were computed.

    A key is left out, before its value is checked, unless it is `wanted`. For the values of a `tracker.write`,
    `wanted_in_write` decides.
    """
    result, records = _records_of(fn, args, kwargs, collector, on_traced)
    return result, _marked_values(records, args, kwargs, wanted, wanted_in_write)


def marked_of_writes(records: Iterable[Recorded]) -> list[Marked]:
    """A marked value for each key of the records of `tracker.write`, which have no owners to look up."""
    return _marked_values(records, (), {})


def _records_of(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    collector: Collector | None = None,
    on_traced: OnTraced | None = None,
) -> tuple[Any, list[Recorded]]:
    prepare_collecting()
    result, records = run_collecting(
        lambda args, kwargs: fn(*args, **kwargs), args, kwargs, collector=collector, on_traced=on_traced
    )
    return result, without_recomputations(records)


def _marked_values(
    records: Iterable[Recorded],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wanted: Callable[[str], bool] = _any_key,
    wanted_in_write: Callable[[str], bool] = _any_key,
) -> list[Marked]:
    """Gives the records their keys, and merges those that share one. Each write has keys of its own."""
    named: dict[WritePart | None, list[Recorded]] = defaultdict(list)
    probed: list[Recorded] = []
    for record in numbered(records):
        (named[record.spec.part_of] if record.spec.activation is None else probed).append(record)
    values = keyed_values(named.pop(None, []), args, kwargs, wanted)
    for part, group in named.items():
        values += keyed_values(
            group, args, kwargs, wanted_in_write if part and part.role == "value" else _any_key
        )
    return list(with_turns(values + activation_values(probed, wanted)))


def _check_options(name: str, reduce: ReduceArgument, split: int | None) -> None:
    if not isinstance(name, str) or not name:
        shown = repr(name) if isinstance(name, str | int) else f"a {type(name).__name__}"
        raise JaxLogTypeError(f"The name comes first, as in record('loss', loss), and is text; got {shown}.")
    check_reduce(reduce)
    check_split(split)


def _spec(function: str, name: str, at: Any) -> tuple[RecordSpec, list[Any]]:
    """The spec for the user's call of `function`, and the arrays by which the module `at` will be recognised."""
    site = f"{function}({name!r}) at {line_of(sys._getframe(2))}"
    owner, arrays = (None, []) if at is None else describe_owner(at)
    return current_collector().spec(name, site, owner=owner), arrays


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _has_gradient(site: Site, leaves: Sequence[object]) -> bool:
    if site.composite is not None or site.bundled is not None:
        return False
    leaf = site.value(leaves)
    return isinstance(leaf, float) or bool(eqx.is_inexact_array(leaf))


def _record_at(site: Site, leaves: Sequence[object], spec: RecordSpec) -> Recorded:
    """The record of one site. An error in the value is stored, to be raised only if its key is not excluded."""
    spec = replace(spec, name=site.key, reduce=site.reduce)
    weight = site.weight_in(leaves)
    try:
        if (partial := site.partial_in(leaves)) is not None:
            is_split, state = site.split is not None, partial.reducer.state
            partials = {state.name: replace(partial, reducer=state)}
            return Recorded(
                replace(spec, split=0 if is_split else None),
                partials=partials,
                lanes=len(partial.shape) - is_split,
            )
        marked = checked(Marked(site.key, spec.site, site.value(leaves), site.reduce, weight, site.split))
        value, weight = jax.tree.map(lambda x: as_jax_array(x, site.key), (marked.value, marked.weight))
        return Recorded(replace(spec, split=marked.split), value, weight)
    except JaxLogError as problem:
        return Recorded(replace(spec, problem=problem))


def _as_logs(values: Iterable[Marked]) -> dict[str, Log[Any]]:
    """A collected log for each key that the values would give in a row."""
    claims = KeyClaims()
    logs: dict[str, Log[Any]] = {}
    for marked in values:
        if isinstance(marked, Finished):
            claims.claim(key := column_key(marked.key), marked.path)
            value, weight = (jax.lax.index_in_dim(x, marked.index, -1, False) for x in marked.operands[:2])
            logs[key] = CollectedLog(value, marked.reduce, weight, marked.turn)
            continue
        for partial in _partials_of(marked):
            for index in [None] if marked.split is None else range(partial.shape[0]):
                key = column_key(marked.key, marked.reduce, partial.reducer, index)
                claims.claim(key, marked.path)
                logs[key] = with_automatic_sharding(as_collected_log, partial, index).computed_in(marked.turn)
    return logs


def _partials_of(marked: Marked) -> list[Partial]:
    """The value's state for each of its reducers, with one key axis if it is split."""
    reducers, states = reducers_in(marked.reduce), marked.value
    if marked.split is not None:
        whole = next(iter(states.values())) if isinstance(states, dict) else states
        check_key_count(whole.shape[marked.split], marked.key)
    if not isinstance(states, dict):
        keep = () if marked.split is None else (marked.split,)
        states = {
            each.state.name: measure(marked.value, each.state, marked.weight, keep) for each in reducers
        }
    return [states[each.state.name].finished_by(each) for each in reducers]
