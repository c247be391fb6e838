"""`Log`, the node that marks values, and the options it carries."""

import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeGuard, TypeVar

import equinox as eqx
import jax

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, suggest

REDUCER_NAMES = ("mean", "sum", "min", "max", "std", "rms", "last", "rate", "histogram")
_OTHER_SPELLINGS = {"avg": "mean", "average": "mean", "total": "sum", "count": "sum", "var": "std"}

Reduce: TypeAlias = str | tuple[str, ...]
Data = TypeVar("Data")


class Log(eqx.Module, Generic[Data]):
    """Marks `data`, any pytree of real numbers, for logging under its path in the enclosing tree.

    Args:
        data: Stored as given. A `Log` inside it uses its own options and none of this one's.
        reduce: How all elements of all steps in a window become one value: `"mean"`, `"sum"`, `"min"`,
            `"max"`, `"std"`, `"rms"`, `"last"`, `"rate"` or `"histogram"`. A tuple gives a key for each.
        weight: A scalar, or an array of each leaf's rank that broadcasts against it. Booleans are a mask.
            Elements of weight 0 do not count, even if they are NaN.
        split: An axis on which each index gets a key of its own.

    Example:
        >>> from jaxlog_tracking import Log, named_logs
        >>> named_logs({"loss": Log(0.5, reduce=("mean", "max")), "lr": 0.1})
        {'loss/mean': 0.5, 'loss/max': 0.5}
    """

    data: Data
    reduce: Reduce = eqx.field(static=True)
    weight: Any
    split: int | None = eqx.field(static=True)

    if not TYPE_CHECKING:
        # Equinox's own wraps methods, of which a Log has none, and doubles the cost of flattening one.
        __getattribute__ = object.__getattribute__

    def __init__(
        self,
        data: Data,
        reduce: str | Sequence[str] = "mean",
        *,
        weight: Any = None,
        split: int | None = None,
    ) -> None:
        self.data = data
        self.reduce = check_reduce(reduce)
        self.weight = weight
        self.split = check_split(split)


class SummaryLog(Log[Any]):
    """A `Log` of values that are already reduced, as `collect` returns them.

    `data` and `weight` are for people to read. The tracker reads `bits`, the packed partial state that
    `format` describes, so that summaries merge as the raw values would.
    """

    bits: jax.Array
    format: Hashable = eqx.field(static=True)

    def __init__(self, data: Any, reduce: str, weight: jax.Array, bits: jax.Array, format: Hashable) -> None:
        super().__init__(data, reduce, weight=weight)
        self.bits = bits
        self.format = format


def is_log(node: object) -> TypeGuard[Log[Any]]:
    return isinstance(node, Log)


def reducers_in(reduce: Reduce) -> tuple[str, ...]:
    return (reduce,) if isinstance(reduce, str) else reduce


def check_reduce(reduce: str | Sequence[str]) -> Reduce:
    """`reduce` in its hashable form."""
    checked = tuple(reduce) if isinstance(reduce, list | tuple) else reduce
    if not isinstance(checked, str | tuple):
        raise JaxLogTypeError(f"reduce must be a name such as 'mean', or a tuple of names; got {reduce!r}.")
    names = reducers_in(checked)
    for name in names:
        if name not in REDUCER_NAMES:
            hint = suggest(_OTHER_SPELLINGS.get(str(name), name), REDUCER_NAMES)
            raise JaxLogValueError(f"Unknown reducer {name!r}.{hint} Use one of: {', '.join(REDUCER_NAMES)}.")
    if not names or len(set(names)) < len(names):
        raise JaxLogValueError(f"reduce={reduce!r} must name at least one reducer, and each only once.")
    return checked


def check_split(split: int | None) -> int | None:
    if split is None:
        return None
    if isinstance(split, bool) or not hasattr(split, "__index__"):
        raise JaxLogTypeError(f"split must be an axis, such as split=0 or split=-1; got {split!r}.")
    return operator.index(split)
