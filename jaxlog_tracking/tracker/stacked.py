"""`tracker.log_steps`: packing the values of many steps, which a loop has stacked along an axis, in one program."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlog_tracking.buffers.pack import Layout, Words, pack
from jaxlog_tracking.buffers.select import (
    Chosen,
    Selection,
    check_real,
    check_site_count,
    label_at,
    marked_values,
    shape_of,
)
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.replicas import Replicas


class StackedSteps:
    """The leaves that are to be logged, each with an axis of steps after those of the replicas.

    Attributes:
        count: The number of steps.
    """

    def __init__(self, chosen: Chosen, leaves: Sequence[Any], replicas: Replicas) -> None:
        check_site_count(chosen.sites)
        self._chosen, self._leaves, self._replicas = chosen, leaves, replicas
        self._stacked: dict[int, Any] = {}  # by position among the leaves
        self._shared: dict[int, Any] = {}  # the weights that are one number for all steps
        lengths: dict[int, str] = {}
        for site in chosen.all_sites:
            for position in site.needs():
                check_real(leaf := leaves[position], repr(site.key))
                shape = shape_of(leaf)
                if position == site.weight and not shape:
                    self._shared[position] = leaf
                    continue
                if len(shape) <= len(replicas):
                    where = f"after those of replicas={replicas}" if replicas else "in front"
                    raise JaxLogValueError(
                        f"log_steps needs an axis of steps {where}, and {site.key!r} has shape {shape}. For one "
                        "step, use tracker.log."
                    )
                self._stacked[position] = leaf
                lengths.setdefault(shape[len(replicas)], site.key)
        if len(lengths) > 1:
            (first, key), (second, other), *_ = lengths.items()
            raise JaxLogValueError(
                f"log_steps needs as many steps of each value and weight, and got {first} of {key!r} and {second} "
                f"of {other!r}."
            )
        self.count = next(iter(lengths), 0)

    @property
    def fits_the_device(self) -> bool:
        """False if JAX would round a NumPy array of 64 bits, wrap it around, or change its checksum."""
        by_bits = {at for site in self._chosen.sites if site.reads_bits for at in site.positions}
        with np.errstate(all="ignore"):
            return all(
                at not in by_bits and np.array_equal(x, x.astype(narrow), equal_nan=True)
                for at, x in self._stacked.items()
                if isinstance(x, np.ndarray) and (narrow := jax.dtypes.canonicalize_dtype(x.dtype)) != x.dtype
            )

    def words(self, selection: Selection) -> tuple[Layout, np.ndarray]:
        """The layout of one step, and the words of all with the axes (replica, step, word). It waits for them."""
        with jax.transfer_guard("allow"), jax.disable_jit(False):
            layout, words = _pack_steps(self._stacked, self._shared, self._chosen, selection, self._replicas)
            if words is None:
                return layout, np.zeros((self._replicas.size, self.count, 0), np.uint32)
            if not words.is_fully_addressable:
                words = multihost_utils.process_allgather(words, tiled=True)
            return layout, np.asarray(words).reshape(self.count, self._replicas.size, -1).swapaxes(0, 1)

    def leaves_of_each_step(self) -> Iterator[list[Any]]:
        """For values that do not fit the device: all leaves, as they would be in each step alone."""
        on_host = jax.device_get(self._stacked)
        for step in range(self.count):
            own = {position: x.take(step, len(self._replicas)) for position, x in on_host.items()}
            yield [own.get(position, leaf) for position, leaf in enumerate(self._leaves)]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _pack_steps(
    stacked: dict[int, Any], shared: dict[int, Any], chosen: Chosen, selection: Selection, replicas: Replicas
) -> Words:
    def pack_one(own: dict[int, Any]) -> Words:
        leaves: Any = own | shared
        return pack(
            marked_values(chosen.sites, leaves, replicas), label_at(chosen.label, leaves), selection, replicas
        )

    return jax.vmap(pack_one, in_axes=len(replicas))(stacked)
