"""The device buffer: the words of the latest packed rows, oldest first.

Pushing a row shifts the older ones along, so a tape has no cursor, is never cleared, and takes rows of any
width. It is not donated either. That costs a small copy per step, and in return the previous tape is still
whole after a Ctrl-C in mid-call or a step that fails on the device.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxlog_tracking.buffers.layout import Layout

MAX_ROWS = 512
_MIN_ROWS = 32
_MAX_WORDS = 2**20

Pushed: TypeAlias = tuple[jax.Array | None, Layout, Any]  # the new tape, its last row's layout, a result


class _NeedsRoomError(Exception):
    """Raised while tracing: how wide a row is, is not known sooner."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


def rows_that_fit(wanted: int, words_per_row: int) -> int:
    return max(1, min(wanted, _MAX_WORDS // max(1, words_per_row)))


def devices_of(array: Any) -> tuple[Any, ...] | None:
    """The devices, in order, that an array is bound to; `None` if it may go anywhere."""
    if not isinstance(array, jax.Array) or not array.committed:
        return None
    sharding = array.sharding
    return tuple(sharding.mesh.devices.flat if isinstance(sharding, NamedSharding) else sharding.device_set)


def replicated_beside(operands: Any) -> Sharding | None:
    """Where a small array must lie to share a computation with a pytree of arrays or shardings."""
    shardings = [
        x if isinstance(x, Sharding) else x.sharding
        for x in jax.tree.leaves(operands)
        if isinstance(x, Sharding) or devices_of(x)
    ]
    meshes = [jax.sharding.get_mesh(), *(s.mesh for s in shardings if isinstance(s, NamedSharding))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is not None:
        return NamedSharding(mesh, PartitionSpec())
    if not shardings:
        return None
    # Not the operand's own kind of memory, which may be the host's.
    beside: Sharding = shardings[0].with_memory_kind(
        next(iter(shardings[0].device_set)).default_memory().kind
    )
    return beside


class Tape:
    """The buffer of one compiled function, made to hold about `rows` of its rows."""

    def __init__(self, rows: int) -> None:
        self._rows = min(max(rows, _MIN_ROWS), MAX_ROWS)
        self.spare: jax.Array | None = (
            None  # of the right length and placement, for a new window to push onto
        )

    def push(self, tape: jax.Array | None, row: jax.Array | None) -> jax.Array | None:
        """While tracing: the tape with the row at its end."""
        if row is None:
            return tape
        width = row.shape[-1]
        length = rows_that_fit(self._rows, row.size) * width
        if tape is None or tape.shape[-1] < max(width, length // 2):
            raise _NeedsRoomError((*row.shape[:-1], length))
        pushed = jnp.concatenate([tape[..., width:], row], axis=-1)
        mesh = jax.typeof(pushed).sharding.mesh
        if mesh.empty or not mesh.are_all_axes_auto:
            return pushed
        # Left to the compiler, the tape might come back sharded, and the next call would compile again.
        constrained: jax.Array = jax.lax.with_sharding_constraint(
            pushed, NamedSharding(mesh, PartitionSpec())
        )
        return constrained


def replacement(tape: jax.Array | None, error: Exception, operands: Any) -> jax.Array:
    """A blank tape to try again with, if `tape` was too short or elsewhere. Other errors are raised."""
    if not isinstance(error, _NeedsRoomError | ValueError):
        raise error
    beside = replicated_beside(operands)
    if isinstance(error, _NeedsRoomError):
        return _blank(error.shape, beside)
    if tape is None or beside is None or tape.sharding == beside:
        raise error
    return _blank(tape.shape, beside)


def _blank(shape: tuple[int, ...], sharding: Sharding | None) -> jax.Array:
    zeros = np.zeros(shape, np.uint32)
    # Neither way compiles anything, or talks to other processes.
    with jax.transfer_guard("allow"):
        blank: jax.Array = (
            jax.device_put(zeros)
            if sharding is None
            else jax.make_array_from_callback(shape, sharding, zeros.__getitem__)
        )
    return blank
