"""From a function's records to one entry per key."""

import functools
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
    layer: tuple[int, ...] = ()

    def own_record(self) -> Record:
        if not self.layer:
            return self.record
        return self.record.map(lambda partial: partial.map(lambda array: array[self.layer]))


def entries_of(
    records: Sequence[Record], args: Sequence[Any], kwargs: dict[str, Any], wanted: Callable[[str], bool]
) -> list[Entry]:
    arguments = functools.cache(lambda: Arguments(args, kwargs))
    groups: dict[str, list[_Keyed]] = {}
    for record in _without_recomputations(records):
        for key, keyed in _keys(record, arguments):
            if wanted(key):
                groups.setdefault(key, []).append(keyed)
    entries = [_entry(key, group) for key, group in groups.items()]
    _warn_of_lost_owners(groups)
    return entries


def _without_recomputations(records: Sequence[Record]) -> list[Record]:
    """A `record` call of the forward pass that a backward pass runs again has been counted already."""
    labels = [record.label for record in records if not record.label.backward]
    # The backward pass may have been started outside the outer scopes.
    forward = {(label.site, label.scopes[i:]) for label in labels for i in range(len(label.scopes) + 1)}
    return [r for r in records if not (r.label.backward and (r.label.site, r.label.scopes) in forward)]


def _keys(record: Record, arguments: Callable[[], Arguments]) -> Iterator[tuple[str, _Keyed]]:
    label, owner = record.label, record.label.owner
    if owner is None:
        yield join(*label.scopes, label.name), _Keyed(record)
        return
    layers = record.layers
    place = arguments().find(owner)
    if place is None:
        merged = record.map(lambda partial: collapse(partial, len(layers))) if layers else record
        yield join(*label.scopes, owner.cls.__name__, label.name), _Keyed(merged)
        return
    for index, prefix in arguments().prefixes(owner, place, layers):
        yield join(*label.scopes, prefix, label.name), _Keyed(record, place, index)


def _entry(key: str, group: list[_Keyed]) -> Entry:
    for keyed in group:
        _check(key, group[0], keyed)
    _check_owners(key, group)
    record, *others = [keyed.own_record() for keyed in group]
    if others or record.value is None:
        record = functools.reduce(Record.merged, map(Record.measured, others), record.measured())
    label = record.label
    if record.value is None:
        return Entry(key, label.site, record.partials, label.reduce, split=label.split)
    split = label.split - 1 if label.split and label.replicas else label.split
    return Entry(key, label.site, record.value, label.reduce, record.weight, split)


def _check(key: str, first: _Keyed, keyed: _Keyed) -> None:
    a, b = first.record.label, keyed.record.label
    if b.problem is not None:
        raise type(b.problem)(f"{b.site}: {b.problem}")
    if b.replicas is not None and not keyed.record.has_replica_axis:
        raise JaxLogValueError(
            f"With replicas={b.replicas}, {key!r} needs a leading axis of {b.replicas}. Put {b.site} under "
            "the vmap over the replicas, and make that the outermost vmap."
        )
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


def _warn_of_lost_owners(groups: dict[str, list[_Keyed]]) -> None:
    lost = {
        owner.cls: (key, keyed.record.label.site)
        for key, group in groups.items()
        for keyed in group
        if keyed.place is None and (owner := keyed.record.label.owner) is not None
    }
    for cls, (key, site) in lost.items():
        warnings.warn(
            f"The {cls.__name__} given to {site} has no array that comes from an argument of the collected "
            f"function, so its key is {key!r}. Pass the model as an argument, or use scope in place of at=.",
            JaxLogWarning,
            stacklevel=2,
        )
