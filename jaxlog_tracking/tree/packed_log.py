"""Many named values in two arrays. Each array that enters or leaves a compiled step costs microseconds."""

from typing import Any

import equinox as eqx
import jax

from jaxlog_tracking.tree.log import Log


class PackedLog(Log[Any]):
    """Logs as `{name: Log(data[..., i], reduce, weight=weight[..., i])}` would, for the i-th of `names`."""

    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, data: jax.Array, reduce: str, weight: jax.Array, names: tuple[str, ...]) -> None:
        super().__init__(data, reduce, weight=weight)
        self.names = names
