"""The reducers that keep a few numbers per key: sums, extremes, moments and fractions.

The batched ones reduce on the device in float32, and fold on the host in float64, with the same code. Their
`finish` is traced too, for the `.data` of `collect`'s logs and for `watch`.
"""

from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.reducers.base import Elements, Fields, Reducer, Stack, sum_in, unit_of
from jaxlog_tracking.reducers.numerics import (
    SMALLEST,
    Array,
    Axes,
    Halves,
    extreme,
    from_halves,
    is_float,
    largest_magnitude,
    namespace,
    on_one_cpu,
    quotient,
    sum_halves,
    widened,
)
from jaxlog_tracking.reducers.power_sums import Moments, lookalike, total_weight_of


class Mean(Moments):
    """The weighted mean."""

    name, repeatable, over_steps = "mean", True, "mean"
    powers: ClassVar = {"total": 1}
    weighted_fields = ("total",)

    def measure_batch(self, elements: Elements) -> Fields:
        return {"total": elements.sum(elements.scaled())}

    def merge_batch(self, stack: Stack) -> Fields:
        return stack.sum("total", stack.ratio)

    def measure_float32_steps(self, steps: np.ndarray) -> Fields | None:
        """The commonest fold, in one pass. Sums of float32 cannot overflow float64, so their unit can be 1."""
        with np.errstate(invalid="ignore"):
            total = np.add.reduce(steps, 0, np.float64)
            peak = total - total + 1  # NaN unless all are finite
        return {"peak": peak, "weight": np.full(peak.shape, float(len(steps))), "total": total}

    def finish(self, fields: Fields) -> Array:
        return quotient(sum_in(fields, "total"), sum_in(fields, "weight")) * unit_of(fields)


class Sum(Moments):
    """The weighted sum. For integers it also keeps the exact sum, which the host finishes to an `int`."""

    name, repeatable, additive = "sum", True, True
    powers: ClassVar = {"total": 1}
    weighted_fields = ("total",)

    def measure_batch(self, elements: Elements) -> Fields:
        return {"total": elements.sum(elements.scaled())} | _named(elements.exact_sum())

    def merge_batch(self, stack: Stack) -> Fields:
        exact = _exact(stack.fields)
        return stack.sum("total", stack.ratio) | _named(exact and sum_halves(exact, (0,)))

    def keeps_integers(self, fields: Fields) -> bool:
        return "upper" in fields

    def finish(self, fields: Fields) -> Array:
        rounded, exact = sum_in(fields, "total") * unit_of(fields) * fields.get("scale", 1), _exact(fields)
        if exact is None or namespace(rounded) is not np:
            return rounded
        # Near 2**63 the exact sum wraps around, and the rounded one is the better answer.
        return np.where(abs(rounded) < 2**62, from_halves(exact).astype(object), rounded.astype(object))


def _exact(fields: Fields) -> Halves | None:
    return (fields["upper"], fields["lower"]) if "upper" in fields else None


def _named(exact: Halves | None) -> Fields:
    return {} if exact is None else {"upper": exact[0], "lower": exact[1]}


class Rate(Sum):
    """The sum per second. Compiled code has no clock, so there it is the sum."""

    name, per_second = "rate", True


class Total(Sum):
    """The sum since the run began. Compiled code knows nothing of earlier steps, so there it is the sum."""

    name, cumulative = "total", True


class Last(Sum):
    """The mean of the latest step, exact for integers."""

    name, latest_step_only, additive = "last", True, False

    def finish(self, fields: Fields) -> Array:
        if not self.keeps_integers(fields) or namespace(fields["peak"]) is not np:
            return Mean().finish(fields)
        weights = [int(weight) or 1 for weight in sum_in(fields, "weight").tolist()]
        pairs = zip(super().finish(fields), weights, strict=True)
        return np.array(
            [total / weight if total % weight else total // weight for total, weight in pairs], object
        )


class Rms(Moments):
    """The root of the weighted mean square."""

    name, repeatable, over_steps = "rms", True, "mean"
    powers: ClassVar = {"squares": 2}
    weighted_fields = ("squares",)

    def measure_batch(self, elements: Elements) -> Fields:
        return {"squares": elements.sum(elements.scaled() ** 2)}

    def merge_batch(self, stack: Stack) -> Fields:
        return stack.sum("squares", stack.ratio**2)

    def finish(self, fields: Fields) -> Array:
        mean_square = quotient(sum_in(fields, "squares"), sum_in(fields, "weight"))
        return namespace(mean_square).sqrt(mean_square) * unit_of(fields)


class Std(Moments):
    """The standard deviation. Its moments are about a centre near the mean, so that nothing large cancels."""

    name, over_steps = "std", "mean"
    powers: ClassVar = {"centre": 1, "first": 1, "second": 2}
    weighted_fields = ("first", "second")

    def measure_batch(self, elements: Elements) -> Fields:
        centre = elements.mean(elements.scaled())
        first = elements.sum(elements.scaled() - elements.spread(centre))
        second = elements.sum((elements.scaled() - elements.spread(lookalike(centre))) ** 2)
        return {"centre": centre, "first": first, "second": second}

    def merge_batch(self, stack: Stack) -> Fields:
        weights = sum_in(stack.fields, "weight")
        centres, firsts = stack.fields["centre"] * stack.ratio, stack.fields["first"] * stack.ratio
        centre = quotient((weights * centres + firsts).sum(0), stack.common["weight"])
        shifts = centres - centre[None]
        second = stack.sum("second", stack.ratio**2, plus=shifts * (2 * firsts + weights * shifts))
        return {"centre": centre, "first": (firsts + weights * shifts).sum(0), **second}

    def finish(self, fields: Fields) -> Array:
        weight = sum_in(fields, "weight")
        variance = quotient(sum_in(fields, "second"), weight) - quotient(fields["first"], weight) ** 2
        xp = namespace(variance)
        return xp.sqrt(xp.maximum(variance, 0)) * unit_of(fields)


class Extreme(Reducer):
    """The `"min"` or the `"max"`, in the values' own dtype."""

    batched, repeatable = True, True

    def __init__(self, name: str) -> None:
        self.name = name

    def measure_batch(self, elements: Elements) -> Fields:
        return {self.name: extreme(self.name, elements.raw, elements.counted, elements.axes)}

    def measure_large(self, value: jax.Array, weight: jax.Array | None, axes: Axes) -> Fields | None:
        if (weight is not None and weight.dtype != bool) or value.dtype.itemsize < 2:
            return None
        limits = jnp.finfo(value.dtype)  # type: ignore[no-untyped-call]
        neutral = np.array(limits.max if self.name == "min" else limits.min, value.dtype)
        counted = value if weight is None else jnp.where(weight, value, neutral)
        found = getattr(jnp, self.name)(counted, axes)

        # A sum that cannot overflow is finite only if each element is, so it stands in for the peak.
        def small_sum(x: jax.Array) -> jax.Array:
            return (x.astype(np.float32) * 2.0**-40).sum(axes)

        def plain_sum_if_finite(x: jax.Array) -> jax.Array:
            plain = x.sum(axes, dtype=np.float32)
            return cast(
                jax.Array, jax.lax.cond(jnp.isfinite(plain).all(), lambda: plain, lambda: small_sum(x))
            )

        total = on_one_cpu(plain_sum_if_finite, small_sum, value) if weight is None else small_sum(counted)
        peak = jnp.maximum(jnp.abs(total), SMALLEST)
        peak = jnp.where(jnp.isinf(found), np.inf, peak)  # Infinities of both signs add up to NaN.
        total_weight = total_weight_of(value, weight, axes) + jnp.zeros_like(peak)
        # If all that count are infinite, the neutral value has won.
        found = jnp.where(
            jnp.isinf(peak) & (found == neutral),
            np.copysign(np.float32(np.inf), np.float32(neutral)),
            widened(found),
        )
        return {"peak": jnp.where(total_weight == 0, 0, peak), "weight": total_weight, self.name: found}

    def merge_batch(self, stack: Stack) -> Fields:
        return {self.name: extreme(self.name, stack.fields[self.name], stack.counted, (0,))}

    def keeps_integers(self, fields: Fields) -> bool:
        return not is_float(fields[self.name])

    def finish(self, fields: Fields) -> Array:
        found, peak = fields[self.name], fields["peak"]
        xp = namespace(peak)
        if xp is np and self.keeps_integers(fields) and np.isfinite(peak).all():
            return found
        return xp.where(xp.isnan(peak), peak, found.astype(peak.dtype))


class Norm(Rms):
    """The square root of the weighted sum of squares."""

    name, repeatable, per_call = "norm", False, True

    def finish(self, fields: Fields) -> Array:
        squares = sum_in(fields, "squares") * fields.get("scale", 1)
        return namespace(squares).sqrt(squares) * unit_of(fields)


class MaxAbs(Reducer):
    """The largest magnitude."""

    name, repeatable, over_steps = "max_abs", True, "max"
    merge: ClassVar = {"largest": "max"}

    def measure(self, x: jax.Array, weight: jax.Array) -> Fields:
        return {"largest": largest_magnitude(x, tuple(range(x.ndim)))}

    def finish(self, fields: Fields) -> Array:
        return fields["largest"]


class ZeroFraction(Reducer):
    """The share of the elements that are 0."""

    name, over_steps = "zero_fraction", "mean"

    def measure(self, x: jax.Array, weight: jax.Array) -> Fields:
        return {"hits": jnp.where(self._hits(x), weight, 0).sum(), "all": weight.sum()}

    def finish(self, fields: Fields) -> Array:
        return fields["hits"] / fields["all"]

    def _hits(self, x: jax.Array) -> jax.Array:
        return x == 0


class NonFiniteFraction(ZeroFraction):
    """The share of the elements that are NaN or infinite."""

    name = "nonfinite_fraction"

    def _hits(self, x: jax.Array) -> jax.Array:
        return ~jnp.isfinite(x)
