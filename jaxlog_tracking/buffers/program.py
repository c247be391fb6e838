"""Running the packing for some sites, given the types of their leaves: one dispatch at most."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlog_tracking.buffers.choice import entry_of, label_of
from jaxlog_tracking.buffers.entries import HostNumber, check_real, for_device
from jaxlog_tracking.buffers.layout import Layout
from jaxlog_tracking.buffers.packing import pack
from jaxlog_tracking.buffers.picker import picker
from jaxlog_tracking.buffers.selection import Selection
from jaxlog_tracking.buffers.tape import Pushed, Tape, replacement
from jaxlog_tracking.buffers.window import Packed, Window
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.tree.sites import Site


class Program:
    """Packs sites that have a leaf on the device, and those that have only host scalars."""

    def __init__(
        self,
        sites: Sequence[Site],
        label: Site | None,
        example: Sequence[Any],
        selection: Selection,
        replicas: int | None,
        rows: int,
    ) -> None:
        self.sites, self.label = sites, label
        self._selection, self._replicas = selection, replicas
        self._keys: dict[int, str] = {}  # of the leaves that go to the device
        self._stand_ins: dict[int, HostNumber] = {}
        for site in sites if label is None else (*sites, label):
            self._sort_leaves(site, example)
        self._operands = picker(list(self._keys))
        self._host_values = picker(list(self._stand_ins))
        self._sent = [
            (index, key)
            for index, (position, key) in enumerate(self._keys.items())
            if not isinstance(example[position], jax.Array)
        ]
        self._tape = Tape(rows)
        # The inner function is traced once, although the outer one may have to ask for a longer tape.
        self._pack = jax.jit(self._pack_operands)
        self._push = jax.jit(self._pack_and_push)
        self._host_layout = None if self._keys else self._pack_operands()[0]

    def _sort_leaves(self, site: Site, example: Sequence[Any]) -> None:
        for position in site.needs():
            leaf = example[position]
            if site.composite is None or position == site.weight:
                check_real(leaf, f"The weight of {site.key!r}" if position == site.weight else repr(site.key))
            stays = isinstance(leaf, int | float | np.generic) and not site.composite and not site.summary
            if stays and position == site.weight:
                stays = not isinstance(example[site.positions.start], jax.Array | np.ndarray)
            if stays and position not in self._keys:
                kind = (
                    leaf.dtype
                    if isinstance(leaf, np.generic)
                    else np.dtype(
                        type(leaf) if type(leaf) is bool else float if isinstance(leaf, float) else int
                    )
                )
                self._stand_ins.setdefault(position, HostNumber(len(self._stand_ins), kind))
            else:
                self._keys.setdefault(position, site.key)

    def _pack_operands(self, *operands: jax.Array) -> tuple[Layout, jax.Array | None]:
        leaves: Any = self._stand_ins | dict(zip(self._keys, operands, strict=True))
        entries = [entry_of(site, leaves, self._replicas) for site in self.sites]
        return pack(entries, label_of(self.label, leaves), self._selection, self._replicas)

    def _pack_and_push(self, tape: jax.Array | None, *operands: jax.Array) -> Pushed:
        layout, row = self._pack(*operands)
        return self._tape.push(tape, row), layout, None

    def __call__(self, leaves: Sequence[Any], window: Window) -> Packed:
        if self._host_layout is not None:
            return None, None, None, self._host_layout, self._host_values(leaves)
        operands: Sequence[Any] = self._operands(leaves)
        if self._sent:
            operands = list(operands)
            for index, key in self._sent:
                operands[index] = for_device(operands[index], key)
        before = window.array_of(self._tape)
        while True:
            try:
                after, layout, _ = self._push(before, *operands)
            except Exception as error:
                self._check_not_deleted(operands)
                before = replacement(before, error, operands)
            else:
                return self._tape, before, after, layout, self._host_values(leaves) if self._stand_ins else ()

    def _check_not_deleted(self, operands: Sequence[Any]) -> None:
        for operand, key in zip(operands, self._keys.values(), strict=True):
            if isinstance(operand, jax.Array) and operand.is_deleted():
                raise JaxLogRuntimeError(
                    f"{key!r} has been deleted, most likely because it was donated to a jitted function. "
                    "Log a state before you pass it to the next step."
                ) from None
