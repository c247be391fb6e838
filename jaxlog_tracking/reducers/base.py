"""`Reducer`, the interface for turning many numbers into one value, and `Partial`, the state that a reducer keeps.

A reducer measures an array into a few fields, merges the fields of several arrays, and finishes them into a
value. So a window needs fixed memory, however many elements and steps it has.

Beside the reducer's own fields, each partial state has two. `weight` is the sum of the weights. `peak` is the
largest magnitude among the elements that count: 0 only if there are none, and not finite if one of them is
not. Built-in sums are kept in units of the power of two below `peak`, which is exact and keeps squares from
overflowing or vanishing. Float weights on the device are scaled in the same way: the field `scale`, if it is
there, is the power of two that `weight` and the reducer's `weighted_fields` have been divided by.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.reducers.numerics import (
    SMALLEST,
    Array,
    Axes,
    Halves,
    as_rounded,
    extreme,
    is_float,
    is_on_a_mesh,
    largest_magnitude,
    multiply_halves,
    namespace,
    power_of_two_below,
    quotient,
    rescaled,
    sum_halves,
    to_halves,
    trailing_ones,
    two_sum,
    widened,
    with_automatic_sharding,
    working_float,
)

Fields: TypeAlias = dict[str, Array]

_MERGES = ("sum", "max", "min")

# From this many elements on, the passes over an array cost more than compiling a better way to make them.
LARGE = 2**15


class Reducer:
    """Makes one value of all the elements of all the steps in a window. Pass one as `reduce=` or `stats=`.

    Define `name`, `measure` and `finish`. Instances are static under `jax.jit`, so they must be hashable and
    must not change; a frozen dataclass is the easy way. If `finish` raises, the key is left out of its row, with
    a warning. Such a reducer always runs on the device, and in a log from `collect`, `.data` is its fields.

    Attributes:
        name: Its part of the key, in a tuple of reducers.
        merge: The fields that are merged by `"max"` or `"min"`. All others are summed.

    Examples:
        >>> from dataclasses import dataclass
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking import JaxLogTracker, Log, Reducer
        >>> @dataclass(frozen=True)
        ... class Above(Reducer):
        ...     threshold: float
        ...     name = "above"
        ...     def measure(self, x, weight):
        ...         return {"hits": jnp.sum(weight * (x > self.threshold)), "all": jnp.sum(weight)}
        ...     def finish(self, fields):
        ...         return fields["hits"] / fields["all"]
        >>> with JaxLogTracker(name="above") as tracker:
        ...     tracker.log({"x": Log(jnp.arange(4.0), ("max", Above(2.5)))})
        >>> tracker.latest["x/above"]
        0.25
    """

    name: str
    merge: ClassVar[Mapping[str, str]] = {}

    # Whether it overrides `measure_batch` and `merge_batch`, which work on many keys at once and in NumPy as
    # well as in JAX. Then `finish` gets the fields of many keys too, and scalars need no work on the device.
    batched: ClassVar[bool] = False
    # Whether the order in which states are merged matters.
    ordered: ClassVar[bool] = False
    # Whether it needs the values' own bits, which a wider dtype would not keep.
    reads_bits: ClassVar[bool] = False
    # If set, `watch` finishes each step to a value by `of_one_step`, and this names the reducer for those values.
    over_steps: ClassVar[str | None] = None
    # Whether a `Log` does so too, for a value that would otherwise grow with the window's length.
    per_call: ClassVar[bool] = False
    # Whether only the latest step of a window counts.
    latest_step_only: ClassVar[bool] = False
    # Whether the finished value is divided by the window's seconds.
    per_second: ClassVar[bool] = False
    # Whether the rows show the sum of the finished values since the run began.
    cumulative: ClassVar[bool] = False
    # Whether reducing finished values gives the value of all their elements. `map_logs` needs this and the next
    # for the logs that `collect` returns.
    repeatable: ClassVar[bool] = False
    # Whether a finished value already includes its weight, as a sum does.
    additive: ClassVar[bool] = False
    # The fields of a batched reducer that double if all weights do.
    weighted_fields: ClassVar[tuple[str, ...]] = ()

    def measure(self, x: jax.Array, weight: jax.Array) -> Mapping[str, ArrayLike]:
        """One array's fields, whose shapes must not depend on the array's. This is traced.

        `x` and `weight` are float arrays of one shape, and `x` is 0 wherever the weight is. So guard what cannot
        take a 0, such as a logarithm.
        """
        raise NotImplementedError

    def finish(self, fields: Fields) -> Any:
        """A number from a window's merged fields, which are NumPy float64; or a dict, for a key each."""
        raise NotImplementedError

    def measure_batch(self, elements: "Elements") -> Fields:
        """The fields for each index of the axes that are not reduced."""
        x = elements.floats
        weight = jnp.ones_like(x) if elements.given_weight is None else elements.given_weight.astype(x.dtype)
        # So that a `max` has something to take, an empty array gets one element that does not count.
        padding = [(0, int(axis in elements.axes and not size)) for axis, size in enumerate(x.shape)]
        if not x.size:
            x, weight = jnp.pad(x, padding), jnp.pad(weight, padding)
        order = *(axis for axis in range(x.ndim) if axis not in elements.axes), *elements.axes
        measure = self._checked_measure
        for _ in range(x.ndim - len(elements.axes)):
            measure = jax.vmap(measure)
        return measure(x.transpose(order), weight.transpose(order))

    def merge_batch(self, stack: "Stack") -> Fields:
        """The fields of the states in a stack, merged along its first axis."""
        merged: Fields = {}
        for name, field_name in _own_fields(stack.fields).items():
            parts, how = stack.fields[field_name], self.merge.get(name, "sum")
            if how == "sum":
                merged |= stack.sum(field_name)
            else:
                merged[field_name] = extreme(how, parts, trailing_ones(stack.counted, parts.ndim), (0,))
        return merged

    def is_large(self, shape: tuple[int, ...], axes: Axes) -> bool:
        """Whether an array of this shape is worth `measure_large`."""
        return math.prod(shape[axis] for axis in axes) >= LARGE

    def measure_large(self, value: jax.Array, weight: jax.Array | None, axes: Axes) -> Fields | None:
        """A shortcut on the device, if there is one: all fields of a large array of floats of up to 32 bits."""
        return None

    def measure_all(self, value: Array, weight: Array | None, axes: Axes) -> Fields:
        """The reducer's own fields and the common ones, by the way that suits any array."""
        elements = Elements(value, weight, axes)
        return elements.common | self.measure_batch(elements)

    def measure_float32_steps(self, steps: np.ndarray) -> Fields | None:
        """A shortcut on the host, if there is one: all fields of unweighted scalars, with steps on axis 0."""
        return None

    def keeps_integers(self, fields: Fields) -> bool:
        """Whether these fields finish to an exact integer, which may label rows."""
        return False

    @property
    def state(self) -> "Reducer":
        """The reducer whose fields this one finishes. Those of one value that name the same one share its state."""
        return self

    @property
    def of_one_step(self) -> "Reducer":
        """The reducer whose traced `finish` gives what `over_steps` takes."""
        return self

    def prepare(self) -> None:
        """Called on the training thread, before the host merges or finishes any of this reducer's fields."""

    def _checked_measure(self, x: jax.Array, weight: jax.Array) -> Fields:
        fields = self.measure(x, weight)
        if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
            raise JaxLogTypeError(f"{self!r}: measure must return a dict of arrays by name; got {fields!r}.")
        if unknown := self.merge.keys() - fields.keys():
            raise JaxLogValueError(
                f"{self!r}: merge names {sorted(unknown)}, and measure returns {sorted(fields)}."
            )
        # The brackets keep these apart from the fields that every state has.
        return {f"[{name}]": jnp.asarray(array).astype(x.dtype) for name, array in fields.items()}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The equality that it would inherit from a dataclass overlooks what its own `__init__` adds.
        if is_dataclass(cls) and "__init__" in vars(cls) and not {"__eq__", "__hash__"} & vars(cls).keys():
            cls.__eq__, cls.__hash__ = Reducer.__eq__, Reducer.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _settings(other) == _settings(self)

    def __hash__(self) -> int:
        return hash((type(self), *sorted(_settings(self).items())))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in _settings(self).items())})"


def _settings(reducer: object) -> dict[str, Any]:
    """An instance's attributes, with those in the `__slots__` of any of its classes."""
    state = object.__getstate__(reducer)
    return vars(reducer) | state[1] if isinstance(state, tuple) else vars(reducer)


def check_reducer(reducer: Reducer) -> None:
    """Raise if a user's reducer cannot work, as far as that is known before it runs."""
    if not isinstance(getattr(reducer, "name", None), str) or not reducer.name:
        raise JaxLogTypeError(
            f"{reducer!r} needs a name, its part of the key: add name = '...' to its class."
        )
    try:
        hash(reducer)
    except TypeError as error:
        raise JaxLogTypeError(
            f"{reducer!r} must be hashable, as it is static under jax.jit ({error}). Use "
            "@dataclass(frozen=True), with tuples in place of lists and arrays."
        ) from None
    overrides_batch = type(reducer).measure_batch is not Reducer.measure_batch
    for method in ("finish",) if overrides_batch else ("measure", "finish"):
        if getattr(type(reducer), method) is getattr(Reducer, method):
            raise JaxLogTypeError(f"{reducer!r} must define the method {method}.")
    if not isinstance(reducer.merge, Mapping) or not all(how in _MERGES for how in reducer.merge.values()):
        raise JaxLogValueError(
            f"{reducer!r}: merge maps fields to 'sum', 'max' or 'min'; got {reducer.merge!r}."
        )


def _own_fields(fields: Fields) -> dict[str, str]:
    """For each field that `Reducer.measure` returned, its name in a partial state."""
    return {name[1:-1]: name for name in fields if name.endswith("]")}


def unit_of(fields: Fields) -> Array:
    """The power of two in which a state's built-in sums are kept."""
    return power_of_two_below(fields["peak"])


def sum_in(fields: Fields, name: str) -> Array:
    """A sum with the correction that merging has kept for it."""
    return fields[name] + fields[f"{name}_lost"] if f"{name}_lost" in fields else fields[name]


class Elements:
    """An array and its weight, to be reduced over `axes`.

    Attributes:
        raw: The values in their own kind of dtype, widened to at least 32 bits.
        floats: The values as floats, with 0 wherever the weight is.
        weights: The weights as floats of the values' shape, in units of `scale`; or `None` if all are 1.
        counted: Where the weight is not 0, or `None` if it is nowhere.
        common: The fields `peak`, `weight` and perhaps `scale`.
    """

    def __init__(self, value: Array, weight: Array | None, axes: Axes) -> None:
        xp = self.xp = namespace(value, weight)
        self.axes = axes
        self.raw = widened(xp.asarray(value))
        self._are_bits = value.dtype == bool and (weight is None or weight.dtype == bool)
        self.given_weight = None if weight is None else xp.broadcast_to(weight, value.shape)
        dtype = working_float(self.raw) if weight is None else working_float(self.raw, weight)
        self.floats = self.raw.astype(dtype)
        magnitudes = xp.maximum(xp.abs(self.floats), SMALLEST)
        self.common: Fields = {}
        if self.given_weight is None:
            self.weights = self.counted = None
            peak = largest_magnitude(magnitudes, axes)
            total_weight = xp.full_like(peak, math.prod(value.shape[axis] for axis in axes))
        else:
            self.weights = self.given_weight.astype(dtype)
            self.counted = self.weights != 0
            self.floats = xp.where(self.counted, self.floats, 0)
            if dtype is np.float32 and is_float(self.given_weight):
                self.common["scale"] = power_of_two_below(largest_magnitude(self.weights, axes))
                self.weights = self.weights * self.spread(1 / self.common["scale"])
            total_weight = xp.sum(self.weights, axes)
            peak = largest_magnitude(xp.where(self.counted, magnitudes, 0), axes)
        # Not from the field, which depends on a sum: across devices, sums that wait for sums cannot share a collective.
        self._unit: Array = power_of_two_below(peak)
        if self.weights is not None:
            peak = xp.where(xp.isfinite(total_weight), peak, np.nan)
        self.common |= {"peak": peak, "weight": total_weight}

    def spread(self, reduced: Array) -> Array:
        """A reduced array, shaped to broadcast against the elements."""
        return self.xp.expand_dims(reduced, self.axes)

    def scaled(self) -> Array:
        """The floats in the state's unit."""
        return rescaled(self.floats, self.spread(1 / self._unit))

    def sum(self, terms: Array) -> Array:
        """The weighted sum of an array of the elements' shape."""
        return self.xp.sum(self.weighted(terms), self.axes)

    def weighted(self, terms: Array) -> Array:
        return terms if self.weights is None else terms * self.weights

    def mean(self, terms: Array) -> Array:
        """The weighted mean, for a value that later sums depend on."""
        # A TPU has no complex numbers of 128 bits.
        if self.xp is np or not is_on_a_mesh(terms) or not self.axes or terms.dtype != np.float32:
            return quotient(self.sum(terms), self.common["weight"])
        # XLA joins the collectives of one dtype only up to the first that depends on another. As one complex sum,
        # these two stay out of the way of the float sums that follow, for all keys.
        weights = jnp.ones_like(terms) if self.weights is None else self.weights
        parts = (x.sum(self.axes[1:], keepdims=True) for x in (self.weighted(terms), weights))
        both = jax.lax.complex(*parts).sum(self.axes)
        return quotient(both.real, both.imag)

    def exact_sum(self) -> Halves | None:
        """The weighted sum, if both values and weights are integers."""
        weight = self.given_weight
        if is_float(self.raw) or (weight is not None and is_float(weight)):
            return None
        terms = to_halves(self.raw)
        if weight is not None:
            terms = multiply_halves(terms, to_halves(weight))
        return sum_halves(terms, self.axes, 1 if self._are_bits else 32)


class Stack:
    """Partial states, to be merged along axis 0."""

    def __init__(self, partial: "Partial") -> None:
        fields = self.fields = dict(partial.fields)
        self.xp = namespace(*fields.values())
        self.counted = fields["peak"] != 0
        self.common = {"peak": largest_magnitude(fields["peak"], (0,))}
        if "scale" in fields:
            self.common["scale"] = fields["scale"].max(0)
            factor = quotient(fields["scale"], self.common["scale"][None])
            fields |= {
                name: fields[name] * trailing_ones(factor, fields[name].ndim)
                for name in partial.scaled_fields
            }
        # The factor that converts each part to the merged state's unit.
        self.ratio = unit_of(fields) / unit_of(self.common)[None]
        self.common |= self.sum("weight")

    def sum(self, name: str, factor: Array = 1, plus: Array = 0) -> Fields:
        """The sum of `field * factor + plus`, and what it lost to rounding, so that long loops lose nothing."""
        terms = self.fields[name] * factor
        small = self.fields.get(f"{name}_lost", self.xp.zeros_like(terms)) * factor + plus
        total, lost = two_sum(terms[0], terms[1]) if len(terms) == 2 else (terms.sum(0), 0)
        total, lost = two_sum(total, lost + small.sum(0))
        return {name: total, f"{name}_lost": lost}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Partial:
    """A reducer's mergeable state, for an array of keys of this `shape`. All zeros is the empty state."""

    fields: Fields
    reducer: Reducer = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fields["peak"].shape)

    @property
    def counted(self) -> Array:
        """Where any element had weight."""
        return self.fields["peak"] != 0

    @property
    def weight(self) -> Array:
        return sum_in(self.fields, "weight") * self.fields.get("scale", 1)

    @property
    def scaled_fields(self) -> list[str]:
        """The names of the fields that are in units of `scale`."""
        return [
            name
            for name in self.fields
            if name.removesuffix("_lost") in ("weight", *self.reducer.weighted_fields)
        ]

    def map(self, fn: Callable[[Array], Array]) -> "Partial":
        return Partial({name: fn(array) for name, array in self.fields.items()}, self.reducer)

    def finished_by(self, reducer: Reducer) -> "Partial":
        """The same state, for a reducer that shares it."""
        return self if reducer.name == self.reducer.name else Partial(self.fields, reducer)

    def only(self, keep: Array) -> "Partial":
        """Emptied where `keep`, a scalar or an array of this shape, is false."""
        xp = namespace(keep, self.fields["peak"])
        keep = xp.broadcast_to(keep, self.shape)
        return self.map(lambda x: xp.where(trailing_ones(keep, x.ndim), x, xp.zeros_like(x)))

    def for_finishing(self) -> Fields:
        """The fields as the reducer's `finish` takes them."""
        if self.reducer.batched:
            return self.fields
        return {name: sum_in(self.fields, own) for name, own in _own_fields(self.fields).items()}


def measure(value: object, reducer: Reducer, weight: object = None, keep: Axes = ()) -> Partial:
    """On the device: reduce all axes of `value` but `keep`, which become key axes in their own order."""
    operands = jax.lax.stop_gradient((jnp.asarray(value), None if weight is None else jnp.asarray(weight)))
    kept = tuple(axis % operands[0].ndim for axis in keep)
    return with_automatic_sharding(
        functools.partial(_compiled_measure, reducer=reducer, keep=kept), *operands
    )


def measure_on_host(value: Array, reducer: Reducer, weight: Array | None = None, keep: Axes = ()) -> Partial:
    """As `measure`, in NumPy and float64. The reducer must be `batched`."""
    with np.errstate(all="ignore"):
        return _measure(value, weight, reducer, keep)


def _measure(value: Array, weight: Array | None, reducer: Reducer, keep: Axes) -> Partial:
    value = value if reducer.reads_bits else as_rounded(value)
    weight = None if weight is None else as_rounded(weight)
    axes = tuple(axis for axis in range(value.ndim) if axis not in keep)
    is_large = namespace(value) is jnp and is_float(value) and reducer.is_large(value.shape, axes)
    is_narrow = value.dtype.itemsize <= 4 and (weight is None or weight.dtype.itemsize <= 4)
    fields = reducer.measure_large(value, weight, axes) if is_large and is_narrow else None
    return Partial(fields or reducer.measure_all(value, weight, axes), reducer)


# Layers of one shape then share a trace.
_compiled_measure: Callable[..., Partial] = jax.jit(_measure, static_argnames=("reducer", "keep"))


def collapse(partial: Partial, count: int = 1) -> Partial:
    """Merge the first `count` key axes away."""
    if count == 0:
        return partial
    if namespace(partial.fields["peak"]) is jnp:
        return with_automatic_sharding(functools.partial(_compiled_collapse, count=count), partial)
    with np.errstate(all="ignore"):
        return _collapse(partial, count)


def _collapse(partial: Partial, count: int) -> Partial:
    for _ in range(count):
        if partial.shape[0] == 0:
            partial = partial.map(lambda x: namespace(x).zeros((1, *x.shape[1:]), x.dtype))
        stack = Stack(partial)
        partial = Partial(stack.common | partial.reducer.merge_batch(stack), partial.reducer)
    return partial


_compiled_collapse: Callable[..., Partial] = jax.jit(_collapse, static_argnames="count")


def merge(a: Partial, b: Partial) -> Partial:
    """The state of the elements of both. Merging the result with either again keeps its structure."""
    xp = namespace(a.fields["peak"], b.fields["peak"])
    floats = np.promote_types(a.fields["peak"].dtype, b.fields["peak"].dtype)
    stacked = {}
    # An exact integer sum is dropped once floats join it. A missing rounding correction is zero.
    for name in {**a.fields, **b.fields}:
        if name.endswith("_lost"):
            zero = xp.zeros_like(a.fields[name.removesuffix("_lost")])
            pair = [p.fields.get(name, zero) for p in (a, b)]
        elif name == "scale":
            pair = [p.fields.get(name, p.counted.astype(floats)) for p in (a, b)]
        elif name in a.fields and name in b.fields:
            pair = [a.fields[name], b.fields[name]]
        else:
            continue
        same_integers = pair[0].dtype == pair[1].dtype and not is_float(pair[0])
        # Not `stack`, which fails under a vmap over an explicit mesh axis.
        stacked[name] = xp.concatenate([(x if same_integers else x.astype(floats))[None] for x in pair])
    return collapse(Partial(stacked, a.reducer))
