"""`Log`, the node that marks values; the options it carries; and the kinds that the package itself makes."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeGuard, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.order import UNKNOWN_TURN, Turn
from jaxlog_tracking.reducers import advice_on, reducer_named
from jaxlog_tracking.reducers.base import Fields, Partial, Reducer, check_reducer
from jaxlog_tracking.reducers.numerics import (
    Array,
    from_words,
    is_float,
    to_words,
    trailing_ones,
    with_automatic_sharding,
    words_per_element,
)

PyTree: TypeAlias = Any  # JAX has no type for "any nest of containers"

# `reduce` as users give it, and in the hashable form that a `Log` keeps. Built-in reducers stay names.
ReduceArgument: TypeAlias = str | Reducer | Sequence[str | Reducer]
Reduce: TypeAlias = str | Reducer | tuple[str | Reducer, ...]
# The name, dtype and shape of each field in a `SummaryLog`'s bits.
Format: TypeAlias = tuple[tuple[str, str, tuple[int, ...]], ...]
Data = TypeVar("Data")


class Log(eqx.Module, Generic[Data]):
    """Marks `data`, any pytree of real numbers, for logging under its path in the enclosing tree.

    Args:
        data: Stored as given. A `Log` inside it uses its own options and none of this one's. In a train state, start
            with an array such as `jnp.zeros(())`: with `None` or `0.0`, the step compiles twice.
        reduce: How all elements of all steps in a window become one value: `"mean"`, `"sum"`, `"min"`,
            `"max"`, `"std"`, `"rms"`, `"max_abs"`, `"zero_fraction"`, `"nonfinite_fraction"`, `"last"`, `"rate"`,
            `"total"`, `"median"`, a percentile such as `"p99"`, `"histogram"`, `"log_histogram"`, `"checksum"` or a
            `Reducer`. `"norm"` is the mean of each call's own norm. A tuple gives a key for each. `"merge"` is for
            metric objects that have `merge` and `compute`.
        weight: A scalar, or an array of each leaf's rank that broadcasts against it. Booleans are a mask.
            Elements of weight 0 do not count, even if they are NaN. Only sums and means make sense of a negative one.
        split: An axis on which each index gets a key of its own.

    Examples:
        >>> from jaxlog_tracking import Log, named_logs
        >>> named_logs({"loss": Log(0.5, reduce=("mean", "max")), "lr": 0.1})
        {'loss/mean': 0.5, 'loss/max': 0.5}
    """

    data: Data
    reduce: Reduce = eqx.field(static=True)
    weight: Any
    split: int | None = eqx.field(static=True)

    _holds_traced_numbers: ClassVar[bool] = True  # read by `boundary.partition`

    if not TYPE_CHECKING:
        # Equinox's own wraps methods, of which a Log has none, and doubles the cost of flattening one.
        __getattribute__ = object.__getattribute__

    def __init__(
        self, data: Data, reduce: ReduceArgument = "mean", *, weight: object = None, split: int | None = None
    ) -> None:
        self.data = data
        self.reduce = check_reduce(reduce)
        self.weight = weight
        self.split = check_split(split)


def is_log(node: object) -> TypeGuard[Log[Any]]:
    return isinstance(node, Log)


def reducers_in(reduce: Reduce) -> tuple[Reducer, ...]:
    """The reducers that a checked `reduce` stands for."""
    parts = reduce if isinstance(reduce, tuple) else (reduce,)
    return tuple(cast(Reducer, reducer_named(part)) if isinstance(part, str) else part for part in parts)


def as_reduce(reducer: Reducer) -> str | Reducer:
    """The reducer as a user would give it: its name if it is built in."""
    return reducer.name if reducer_named(reducer.name) == reducer else reducer


def check_reduce(reduce: ReduceArgument) -> Reduce:
    """`reduce` in its hashable form."""
    checked = tuple(reduce) if isinstance(reduce, list | tuple) else reduce
    if isinstance(checked, type) and issubclass(checked, Reducer):
        raise JaxLogTypeError(f"reduce takes an instance, such as {checked.__name__}(), and got the class.")
    if not isinstance(checked, str | Reducer | tuple):
        raise JaxLogTypeError(
            f"reduce must be a name such as 'mean', a Reducer, or a tuple of these; got {reduce!r}."
        )
    names = []
    for part in checked if isinstance(checked, tuple) else (checked,):
        if isinstance(part, Reducer):
            check_reducer(part)
        elif not isinstance(part, str) or reducer_named(part) is None:
            raise JaxLogValueError(f"Unknown reducer {part!r}.{advice_on(part)}")
        names.append(part if isinstance(part, str) else part.name)
    if "merge" in names and isinstance(checked, tuple):
        raise JaxLogValueError(
            "reduce='merge' is for metric objects, and cannot share a tuple with other reducers."
        )
    if not names or len(set(names)) < len(names):
        raise JaxLogValueError(f"reduce={reduce!r} must name at least one reducer, and each only once.")
    return checked


def check_split(split: int | None) -> int | None:
    if split is None:
        return None
    if isinstance(split, bool) or not hasattr(split, "__index__"):
        raise JaxLogTypeError(f"split must be an axis, such as split=0 or split=-1; got {split!r}.")
    return operator.index(split)


class PackedLog(Log[Any]):
    """Many named values in two arrays, as each array that enters or leaves a compiled step costs microseconds.

    It logs as `{name: Log(data[..., i], reduce, weight=weight[..., i])}` would, for the i-th of `names`.
    """

    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, data: jax.Array, reduce: str, weight: jax.Array, names: tuple[str, ...]) -> None:
        super().__init__(data, reduce, weight=weight)
        self.names = names


class PackedStates(Log[Any]):
    """A reducer's partial states for many named values. `data` has a row of bits for each, as in a `SummaryLog`."""

    names: tuple[str, ...] = eqx.field(static=True)
    format: Format = eqx.field(static=True)

    def __init__(self, partial: Partial, names: tuple[str, ...]) -> None:
        super().__init__(jax.vmap(_bits_of_state)(partial), as_reduce(partial.reducer))
        self.names = names
        self.format = _format_of(jax.eval_shape(lambda: partial.map(operator.itemgetter(0))))


@dataclass(frozen=True)
class WordsOfKeys:
    """Where the words of a `LogBundle` hold some keys of one reducer.

    Attributes:
        keys: For each key, that of the value it comes from, and what a split or a reducer adds to it.
        raw: Whether the fields are `value` and perhaps `weight`, and not those of a partial state.
        width: The number of words in the whole bundle.
        fields: Each field's name, dtype and shape, the slice of the words that holds that dtype, and the
            positions of its elements in there. A field named `stamp` is one number for all the keys.
        turns: When each key was computed.
    """

    reduce: str | Reducer
    keys: tuple[tuple[str, str], ...]
    raw: bool
    width: int
    fields: tuple[tuple[str, str, tuple[int, ...], tuple[int, int], tuple[int, ...]], ...]
    turns: tuple[Turn, ...] = field(default=(), compare=False)

    def __hash__(self) -> int:
        return hash((self.keys[0], len(self.keys)))

    def read(self, words: Array) -> Fields:
        """The fields, with the words' leading axes and then one for the keys."""
        if words.dtype != np.uint32 or not words.ndim or words.shape[-1] % self.width:
            raise JaxLogValueError(
                "Arithmetic on the result of pack_logs has destroyed it. Log it as it is: if vmap or scan has "
                "stacked it, its values are merged for you."
            )
        return with_automatic_sharding(self._read, words)

    def _read(self, words: Array) -> Fields:
        if words.shape[-1] > self.width:  # `shard_map` has put the bundles of its shards end to end.
            words = words.reshape(*words.shape[:-1], -1, self.width)
        return {
            name: from_words(words[..., slice(*span)], dtype)[..., np.reshape(positions, shape)]
            for name, dtype, shape, span, positions in self.fields
        }


class LogBundle(Log[Any]):
    """What `pack_logs` returns: one array of words that stands for all the `Log` nodes of a tree."""

    contents: tuple[WordsOfKeys, ...] = eqx.field(static=True)

    def __init__(self, words: jax.Array | None, contents: tuple[WordsOfKeys, ...]) -> None:
        super().__init__(words)
        self.contents = contents


class CollectedLog(Log[Any]):
    """A `Log` from `collect`, which knows when its value was computed."""

    turn: Turn = eqx.field(static=True, repr=False)

    def __init__(self, data: Any, reduce: ReduceArgument, weight: jax.Array, turn: Turn) -> None:
        super().__init__(data, reduce, weight=weight)
        self.turn = turn

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format version 1 have no turn."""
        vars(self).update({"turn": UNKNOWN_TURN} | state)


class SummaryLog(CollectedLog):
    """A collected log whose values are already reduced. Users' pickles hold this class by name.

    `data` and `weight` are for people to read. The tracker reads `bits`, the packed partial state that
    `format` describes, so that collected logs merge as the raw values would.
    """

    bits: jax.Array
    format: Format = eqx.field(static=True)

    def __init__(
        self,
        data: Any,
        reduce: str | Reducer,
        weight: jax.Array,
        bits: jax.Array,
        format: Format,
        turn: Turn = UNKNOWN_TURN,
    ) -> None:
        super().__init__(data, reduce, weight, turn)
        self.bits = bits
        self.format = format

    def computed_in(self, turn: Turn) -> "SummaryLog":
        return SummaryLog(self.data, cast(str, self.reduce), self.weight, self.bits, self.format, turn)


@jax.jit
def as_collected_log(partial: Partial, index: jax.Array | None) -> SummaryLog:
    """A `SummaryLog` for a partial state, or for one index on its key axis."""
    if index is not None:
        partial = partial.map(lambda array: array[index])
    value = partial.for_finishing()
    # The `finish` of a user's reducer, or of a metric, cannot be traced. Its log shows its fields.
    if partial.reducer.batched or isinstance(as_reduce(partial.reducer), str):
        value = partial.reducer.finish(value)
    if isinstance(value, jax.Array) and is_float(value):
        value = jnp.where(partial.counted, value, jnp.nan)
    return SummaryLog(
        value, as_reduce(partial.reducer), partial.weight, _bits_of_state(partial), _format_of(partial)
    )


def _bits_of_state(partial: Partial) -> jax.Array:
    return jnp.concatenate([to_words(array) for _, array in sorted(_scale_into_peak(partial).items())])


def _format_of(partial: Partial) -> Format:
    return tuple(
        (name, x.dtype.name, x.shape) for name, x in sorted(partial.fields.items()) if name != "scale"
    )


def partial_in_collected_log(
    key: str, reducer: Reducer, bits: jax.Array, weight: object, format: Format
) -> Partial:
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
def _unpack(bits: jax.Array, weight: jax.Array | None, reducer: Reducer, format: Format) -> Partial:
    fields, start = {}, 0
    for name, dtype, shape in format:
        stop = start + math.prod(shape) * words_per_element(dtype)
        fields[name] = from_words(bits[..., start:stop], dtype).reshape(bits.shape[:-1] + shape)
        start = stop
    partial = Partial(_scale_out_of_peak(fields), reducer)
    if weight is not None:
        # Setting a collected log's weight to 0 empties it, as it does any other Log.
        partial = partial.only(weight.astype(bool) | (partial.weight == 0))
    return partial


# Checkpoints hold the bits of collected logs, so their size cannot change, and there is no word for `scale`. It is
# stored inside `peak`, of which only the exponent matters, and whether it is NaN. A set sign bit says that the
# mantissa of `peak` holds the scale's exponent.
_SIGN, _EXPONENT = np.uint32(1 << 31), np.uint32(0xFF << 23)


def _scale_into_peak(partial: Partial) -> Fields:
    others = dict(partial.fields)
    if (scale := others.pop("scale", None)) is None:
        return others
    if (peak := others["peak"]).dtype != np.float32:  # A float64 has the range for the sums themselves.
        return others | {
            name: others[name] * trailing_ones(scale, others[name].ndim) for name in partial.scaled_fields
        }

    bits = (
        _SIGN
        | peak.view(np.uint32) & _EXPONENT
        | scale.view(np.uint32) >> 22
        | jnp.isnan(peak).astype(np.uint32)
    )
    return others | {"peak": bits.view(np.float32)}


def _scale_out_of_peak(fields: Fields) -> Fields:
    if fields["peak"].dtype != np.float32:
        return fields
    bits = fields["peak"].view(np.uint32)
    has_scale = bits & _SIGN != 0
    peak = jnp.where(has_scale, bits & (_EXPONENT | 1), bits).view(np.float32)
    scale = jnp.where(has_scale, (bits << 22 & _EXPONENT).view(np.float32), (peak != 0).astype(np.float32))
    return fields | {"peak": peak, "scale": scale}
