"""The reducers. The same code reduces on the device in float32 and folds on the host in float64."""

import abc
from typing import Any

import numpy as np

from jaxlog_tracking.buffers import integers
from jaxlog_tracking.buffers.arrays import Array, is_float, namespace
from jaxlog_tracking.buffers.operands import Elements, Fields, Stack, extreme, quotient, sum_in, unit_of
from jaxlog_tracking.rows import Value


class Reducer(abc.ABC):
    """Turns elements into mergeable fields, and those into a value. Fields of zeros mean no elements."""

    @abc.abstractmethod
    def measure(self, elements: Elements) -> Fields: ...

    @abc.abstractmethod
    def combine(self, stack: Stack) -> Fields: ...

    @abc.abstractmethod
    def value(self, fields: Fields) -> Any:
        """The reduced value as a float array, wherever there were elements."""

    def finish(self, fields: Fields, seconds: float) -> list[Value]:
        """On the host: a row's value for each index of the fields' one key axis."""
        values: list[Value] = self.value(fields).tolist()
        return values


class Mean(Reducer):
    def measure(self, elements: Elements) -> Fields:
        return {"total": elements.sum(elements.scaled())}

    def combine(self, stack: Stack) -> Fields:
        return stack.sum("total", stack.ratio)

    def value(self, fields: Fields) -> Array:
        return quotient(sum_in(fields, "total"), sum_in(fields, "weight")) * unit_of(fields)


class Sum(Mean):
    def measure(self, elements: Elements) -> Fields:
        return super().measure(elements) | self._named(elements.exact_sum())

    def combine(self, stack: Stack) -> Fields:
        exact = self._exact(stack.fields)
        return super().combine(stack) | self._named(exact and integers.total(exact, (0,)))

    def value(self, fields: Fields) -> Array:
        return sum_in(fields, "total") * unit_of(fields)

    def finish(self, fields: Fields, seconds: float) -> list[Value]:
        return list(self.sums(fields))

    def sums(self, fields: Fields) -> list[int | float]:
        rounded: list[int | float] = Sum.value(self, fields).tolist()
        exact = self._exact(fields)
        if exact is None:
            return rounded
        # Near 2**63 the exact sum wraps around, and the rounded one is the better answer.
        pairs = zip(integers.joined(exact).tolist(), rounded, strict=True)
        return [whole if abs(near) < 2**62 else near for whole, near in pairs]

    @staticmethod
    def _exact(fields: Fields) -> integers.Halves | None:
        return (fields["upper"], fields["lower"]) if "upper" in fields else None

    @staticmethod
    def _named(exact: integers.Halves | None) -> Fields:
        return {} if exact is None else {"upper": exact[0], "lower": exact[1]}


class Rate(Sum):
    """Compiled code has no clock, so there `value` is the sum."""

    def finish(self, fields: Fields, seconds: float) -> list[Value]:
        return [total / seconds for total in self.sums(fields)]


class Last(Sum):
    """The mean, exact for integers. The window sees to it that only the latest step's state is left."""

    def value(self, fields: Fields) -> Array:
        return Mean.value(self, fields)

    def finish(self, fields: Fields, seconds: float) -> list[Value]:
        if self._exact(fields) is None:
            return Mean.finish(self, fields, seconds)
        weights = [int(weight) or 1 for weight in sum_in(fields, "weight").tolist()]
        pairs = zip(self.sums(fields), weights, strict=True)
        return [total / weight if total % weight else total // weight for total, weight in pairs]


class Rms(Reducer):
    def measure(self, elements: Elements) -> Fields:
        return {"squares": elements.sum(elements.scaled() ** 2)}

    def combine(self, stack: Stack) -> Fields:
        return stack.sum("squares", stack.ratio**2)

    def value(self, fields: Fields) -> Array:
        mean_square = quotient(sum_in(fields, "squares"), sum_in(fields, "weight"))
        return namespace(mean_square).sqrt(mean_square) * unit_of(fields)


class Std(Reducer):
    """Keeps the first and second moments about a centre near the mean, so that nothing large cancels."""

    def measure(self, elements: Elements) -> Fields:
        scaled = elements.scaled()
        centre = quotient(elements.sum(scaled), elements.common["weight"])
        offsets = scaled - elements.spread(centre)
        return {"centre": centre, "first": elements.sum(offsets), "second": elements.sum(offsets**2)}

    def combine(self, stack: Stack) -> Fields:
        weights = sum_in(stack.fields, "weight")
        centres, firsts = stack.fields["centre"] * stack.ratio, stack.fields["first"] * stack.ratio
        centre = quotient((weights * centres + firsts).sum(0), stack.common["weight"])
        shifts = centres - centre[None]
        second = stack.sum("second", stack.ratio**2, plus=shifts * (2 * firsts + weights * shifts))
        return {"centre": centre, "first": (firsts + weights * shifts).sum(0), **second}

    def value(self, fields: Fields) -> Array:
        weight = sum_in(fields, "weight")
        variance = quotient(sum_in(fields, "second"), weight) - quotient(fields["first"], weight) ** 2
        xp = namespace(variance)
        return xp.sqrt(xp.maximum(variance, 0)) * unit_of(fields)


class Extreme(Reducer):
    def __init__(self, name: str) -> None:
        self.name = name

    def measure(self, elements: Elements) -> Fields:
        return {self.name: extreme(self.name, elements.raw, elements.counted, elements.axes)}

    def combine(self, stack: Stack) -> Fields:
        return {self.name: extreme(self.name, stack.fields[self.name], stack.counted, (0,))}

    def value(self, fields: Fields) -> Array:
        peak = fields["peak"]
        xp = namespace(peak)
        return xp.where(xp.isnan(peak), peak, fields[self.name].astype(peak.dtype))

    def finish(self, fields: Fields, seconds: float) -> list[Value]:
        found = fields[self.name]
        exact = not is_float(found) and np.isfinite(fields["peak"]).all()
        values: list[Value] = (found if exact else self.value(fields)).tolist()
        return values
