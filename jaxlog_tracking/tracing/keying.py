"""From a function's records to one entry per key."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlog_tracking.buffers.entries import Entry
from jaxlog_tracking.buffers.partial import collapse
from jaxlog_tracking.errors import JaxLogValueError, JaxLogWarning
from jaxlog_tracking.tracing.owners import Arguments, Place
from jaxlog_tracking.tracing.records import Record
from jaxlog_tracking.tree.keys import join


@dataclass(frozen=True)
class _Keyed:
    record: Record
    place: Place | None = None


def entries_of(
    records: Sequence[Record], args: Sequence[Any], kwargs: dict[str, Any], wanted: Callable[[str], bool]
) -> list[Entry]:
    arguments = functools.cache(lambda: Arguments(args, kwargs))
    groups: dict[str, list[_Keyed]] = {}
    for record in _without_recomputations(records):
        for key, keyed in _keys(record, arguments):
            if wanted(key):
                groups.setdefault(key, []).append(keyed)
    return [_entry(key, group) for key, group in groups.items()]


def _without_recomputations(records: Sequence[Record]) -> list[Record]:
    """A `record` call of the forward pass that a backward pass runs again has been counted already."""
    forward = {record.label.site for record in records if not record.label.backward}
    return [record for record in records if not (record.label.backward and record.label.site in forward)]


def _keys(record: Record, arguments: Callable[[], Arguments]) -> Iterator[tuple[str, _Keyed]]:
    label, owner = record.label, record.label.owner
    if owner is None:
        yield join(*label.scopes, label.name), _Keyed(record)
        return
    stacks = len(owner.stacks)
    # A record with a problem has no partials to tell the number of layers, and one key is enough to raise.
    layers = (
        next((partial.shape[:stacks] for partial in record.measured().partials.values()), (1,) * stacks)
        if stacks
        else ()
    )
    place = arguments().find(owner)
    if place is None:
        merged = record.map(lambda partial: collapse(partial, stacks)) if stacks else record
        yield join(*label.scopes, owner.cls.__name__, label.name), _Keyed(merged)
        return
    record = record.measured() if stacks else record
    for index, prefix in arguments().prefixes(owner, place, layers):
        layer = record.map(operator.methodcaller("map", operator.itemgetter(index))) if stacks else record
        yield join(*label.scopes, prefix, label.name), _Keyed(layer, place)


def _entry(key: str, group: list[_Keyed]) -> Entry:
    for keyed in group:
        _check(key, group[0], keyed)
    _check_owners(key, group)
    record, *others = [keyed.record for keyed in group]
    if others or record.value is None:
        record = functools.reduce(Record.merged, map(Record.measured, others), record.measured())
    label = record.label
    value = record.partials if record.value is None else record.value
    return Entry(key, label.site, value, label.reduce, record.weight, label.split)


def _check(key: str, first: _Keyed, keyed: _Keyed) -> None:
    a, b = first.record.label, keyed.record.label
    if b.problem is not None:
        raise type(b.problem)(f"{b.site}: {b.problem}")
    if a.reduce != b.reduce:
        raise JaxLogValueError(
            f"{key!r} is recorded with reduce={a.reduce!r} by {a.site} and with reduce={b.reduce!r} by "
            f"{b.site}. Use one reducer, the same tuple of reducers in both, or two names."
        )
    if _split_of(first.record) != _split_of(keyed.record):
        raise JaxLogValueError(
            f"{key!r} is {_split_of(first.record)} by {a.site} and {_split_of(keyed.record)} by {b.site}. "
            "Split both alike, or use two names."
        )


def _split_of(record: Record) -> str:
    if record.label.split is None:
        return "not split"
    if record.value is None:
        return f"split in {next(iter(record.partials.values())).shape[-1]}"
    return f"split in {record.value.shape[record.label.split]}"


def _check_owners(key: str, group: list[_Keyed]) -> None:
    paths = list(dict.fromkeys(keyed.place.path for keyed in group if keyed.place))
    if len(paths) > 1:
        raise JaxLogValueError(
            f"The modules {paths[0]} and {paths[1]} both record the key {key!r}. Pass them in one dict, as "
            "in {'generator': generator, 'critic': critic}, or call each under its own `with scope(...)`."
        )
    for keyed in group:
        if keyed.place is None and (owner := keyed.record.label.owner) is not None:
            warnings.warn(
                f"{keyed.record.label.site} has at=<{owner.cls.__name__}>, which has no arrays that come "
                f"from an argument of the collected function, so its key is {key!r}. Pass the model as an "
                "argument, or leave out at= and use `with scope(...)`.",
                JaxLogWarning,
                stacklevel=2,
            )
            return
