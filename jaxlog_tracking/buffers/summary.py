"""Between `Partial`s and the `SummaryLog`s in which users carry them around."""

import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxlog_tracking.buffers.entries import Entry, checked, for_device
from jaxlog_tracking.buffers.partial import REDUCERS, Partial, measure
from jaxlog_tracking.buffers.words import from_words, to_words, words_per_element
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.tree.keys import KeyClaims, column_key
from jaxlog_tracking.tree.log import Log, SummaryLog, reducers_in
from jaxlog_tracking.tree.sharding import with_automatic_sharding

Format: TypeAlias = tuple[tuple[str, str, tuple[int, ...]], ...]  # each field's name, dtype and shape


def partials_of(entry: Entry) -> dict[str, Partial]:
    """The entry's state for each of its reducers, with one key axis if it is split."""
    if isinstance(entry.value, dict):
        return entry.value
    entry = checked(entry)
    value = for_device(entry.value, entry.key)
    weight = None if entry.weight is None else for_device(entry.weight, entry.key)
    keep = () if entry.split is None else (entry.split,)
    return {reducer: measure(value, reducer, weight, keep) for reducer in reducers_in(entry.reduce)}


def as_logs(entries: Iterable[Entry]) -> dict[str, Log[Any]]:
    """A `Log` for each key that the entries give in a row."""
    claims = KeyClaims()
    logs: dict[str, Log[Any]] = {}
    for entry in entries:
        for reducer, partial in partials_of(entry).items():
            for index in [None] if entry.split is None else range(partial.shape[0]):
                key = column_key(entry.key, entry.reduce, reducer, index)
                claims.claim(key, entry.path)
                logs[key] = with_automatic_sharding(_as_log, partial, index)
    return logs


@jax.jit
def _as_log(partial: Partial, index: jax.Array | None) -> SummaryLog:
    if index is not None:
        partial = partial.map(lambda array: array[index])
    fields = sorted(partial.fields.items())
    value = REDUCERS[partial.reducer].value(partial.fields)
    if partial.reducer != "histogram":
        value = jnp.where(partial.counted, value, jnp.nan)
    bits = jnp.concatenate([to_words(array) for _, array in fields])
    format = tuple((name, array.dtype.name, array.shape) for name, array in fields)
    return SummaryLog(value, partial.reducer, partial.weight, bits, format)


def partial_in_summary(key: str, reducer: str, bits: jax.Array, weight: Any, format: Any) -> Partial:
    """The state in a `SummaryLog`, whose key axes are the leading axes that `vmap` or `scan` gave it."""
    width = sum(math.prod(shape) * words_per_element(dtype) for _, dtype, shape in format)
    if bits.dtype != jnp.uint32 or bits.shape[-1:] != (width,):
        raise JaxLogValueError(
            f"{key!r} came from collect, but arithmetic on its leaves has destroyed its state. Log it as it "
            "is (stacked logs are merged for you), or make a new Log from its .data."
        )
    partial: Partial = _unpack(bits, weight, reducer, format)
    return partial


@functools.partial(jax.jit, static_argnames=("reducer", "format"))
def _unpack(bits: jax.Array, weight: jax.Array | None, reducer: str, format: Format) -> Partial:
    fields, start = {}, 0
    for name, dtype, shape in format:
        stop = start + math.prod(shape) * words_per_element(dtype)
        fields[name] = from_words(bits[..., start:stop], dtype).reshape(bits.shape[:-1] + shape)
        start = stop
    partial = Partial(fields, reducer)
    if weight is not None:
        # Setting a summary's weight to 0 empties it, as it does any other Log.
        partial = partial.only(weight.astype(bool) | (partial.weight == 0))
    return partial
