"""`Replicas`: the independent runs, such as vmapped seeds, that the leading axes of every logged value index."""

import functools
import math
from collections.abc import Sequence

from jaxlog_tracking.errors import JaxLogValueError, check_count

_MOST_REPLICAS = 2**16


class Replicas(tuple[int, ...]):
    """The sizes of the axes of replicas, one for each `vmap`, outermost first.

    A run without replicas has the empty shape, and its `size` is 1. So code that loops over replicas, or gives
    them an axis, needs no special case for it.

    >>> Replicas.of((3, 4)).size, str(Replicas.of(8)), Replicas.of(None).size
    (12, '8', 1)
    """

    @classmethod
    def of(cls, argument: int | Sequence[int] | None) -> "Replicas":
        """From the user's `replicas=`."""
        if argument is None:
            return NO_REPLICAS
        sizes = argument if isinstance(argument, tuple | list) and argument else [argument]
        replicas = cls(check_count("replicas", size, 1) for size in sizes)
        if replicas.size > _MOST_REPLICAS:
            raise JaxLogValueError(
                f"replicas={replicas} would be {replicas.size:,} runs, each with a folder of its own, and the limit is "
                f"{_MOST_REPLICAS:,}. To average over an axis, such as one of environments, leave it out of replicas."
            )
        return replicas

    @functools.cached_property
    def size(self) -> int:
        """The number of runs. They are numbered in row-major order."""
        return math.prod(self)

    @property
    def axes_needed(self) -> str:
        """For messages: the axes that a value must have."""
        return f"{'leading axes' if len(self) > 1 else 'a leading axis'} of {self}"

    def check_number(self, replica: int) -> int:
        """The user's `replica=`, as an `int`."""
        if (replica := check_count("replica", replica, 0)) >= self.size or not self:
            raise JaxLogValueError(f"There is no replica {replica}: the tracker has replicas={self}.")
        return replica

    def __str__(self) -> str:
        """The argument as the user gave it."""
        return str(self[0] if len(self) == 1 else tuple(self) or None)


NO_REPLICAS = Replicas()
