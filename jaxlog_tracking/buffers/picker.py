"""Taking the same positions out of many sequences, fast."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return (lambda leaves: (leaves[positions[0]],)) if positions else lambda _: ()
