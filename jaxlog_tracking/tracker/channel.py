"""How a compiled loop or write sends its words to its tracker while the program is still running.

A compiled program cannot hold a tracker. It has an `Address` instead: the tracker's settings, which the program is
specialised to, and its number. A `Channel` makes the host callbacks, which look the tracker up by that number. If the
tracker is an argument of `jax.jit`, the number is traced, and one program serves all trackers with the same settings.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jaxlog_tracking.buffers.pack import Layout, Words
from jaxlog_tracking.buffers.select import Selection
from jaxlog_tracking.errors import JaxLogError, JaxLogRuntimeError, JaxLogValueError, JaxLogWarning, warn
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tracing.hooks import is_inside_scan3, is_searching_for_nan
from jaxlog_tracking.tracker.lifecycle import BY_NUMBER, Lifecycle
from jaxlog_tracking.tracker.loops import raise_error
from jaxlog_tracking.tracker.lost_callbacks import SCOPE, watch_differentiated_scans

_INT = jax.ShapeDtypeStruct((), jnp.int32)


class Settings(NamedTuple):
    """All that a compiled program depends on in its tracker."""

    selection: Selection
    step_key: str | None
    every: int
    replicas: Replicas
    aggregates: bool
    raises: bool
    distributed: bool


class Address(NamedTuple):
    """A tracker as traced code knows it. Its `number` is traced if the tracker was passed in as an argument."""

    settings: Settings
    number: Any

    @classmethod
    def of(cls, lifecycle: Lifecycle) -> "Address":
        options, raises = lifecycle.options, lifecycle.options.on_nonfinite == "raise"
        settings = Settings(
            options.selection,
            options.step_key,
            options.every,
            options.replicas,
            lifecycle.steps.aggregates,
            raises,
            lifecycle.distributed,
        )
        return cls(settings, lifecycle.number)

    @property
    def lifecycle(self) -> Lifecycle | None:
        """The tracker, if it is known while tracing."""
        return BY_NUMBER.get(self.number) if isinstance(self.number, int) else None

    def notify(self, message: str) -> None:
        (warn if self.lifecycle is None else self.lifecycle.notify)(message)


@jax.tree_util.register_dataclass
@dataclass
class Outgoing:
    """Words with their layout, or the error that stands in their place."""

    words: jax.Array | None
    layout: Layout | None = field(metadata={"static": True})
    error: JaxLogError | None = field(default=None, metadata={"static": True})

    @classmethod
    def refusal(cls, error: JaxLogError) -> "Outgoing":
        return cls(None, None, error)


# What to send if the code runs as it is, and if it runs under the vmaps over the replicas.
Either: TypeAlias = tuple[Outgoing, Outgoing]


def either_way(call: str, pack: Callable[[Replicas], Words], replicas: Replicas) -> Either:
    """Pack the words both for code that runs as it is and for code under the vmaps over the replicas.

    Which of the two applies is not known yet, since `vmap` may be applied to the traced code later.
    """

    def packed(replicas: Replicas) -> Outgoing:
        layout, words = pack(replicas)
        return Outgoing(jnp.zeros(1, jnp.uint32) if words is None else words, layout)

    def attempt(replicas: Replicas) -> Outgoing:
        try:
            return packed(replicas)
        except JaxLogError as error:
            return Outgoing.refusal(error)

    if replicas:
        return attempt(replicas), attempt(NO_REPLICAS)
    return packed(NO_REPLICAS), Outgoing.refusal(
        JaxLogValueError(
            f"{call} is running under vmap. To log each index as a run of its own, make the tracker with "
            "replicas=N, the size of the mapped axis."
        )
    )


# An error that waits until the program is lowered, by when a `vmap` would have removed it.
_refuse_p = Primitive("jaxlog_refuse")
_refuse_p.def_abstract_eval(lambda x, error: x)
_refuse_p.def_impl(raise_error)
mlir.register_lowering(_refuse_p, raise_error)
batching.defvectorized(_refuse_p)


def has_cpu_backend() -> bool:
    """Host callbacks need it."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return False
    return True


class Channel:
    """The callbacks by which one `call` in a compiled program talks to its tracker.

    Each callback returns 1 if a NaN is about to be raised, so that the program should stop, and 0 otherwise. Each also
    takes what the one before returned, as `after`, which keeps JAX from moving or dropping it.
    """

    def __init__(self, call: str, address: Address, operands: Any) -> None:
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise JaxLogRuntimeError(
                f"{call} is under shard_map or pmap, where each device would do it again. Put the shard_map inside "
                "a step of tracker.scan, or use jax.jit with sharded arrays."
            )
        if not has_cpu_backend():
            raise JaxLogRuntimeError(
                f"{call} sends its values through host callbacks, which need JAX's CPU backend. Add it to the "
                "platforms, as in JAX_PLATFORMS=cuda,cpu or JAX_PLATFORMS=tpu,cpu, or leave that variable unset."
            )
        if is_inside_scan3():
            address.notify(
                f"{call} is inside a lax.scan or fori_loop with jax_scan3 on. That loop drops host callbacks if its "
                "results are unused, so rows may be lost. Use tracker.jit or tracker.scan for it, or turn the flag off."
            )
        if is_searching_for_nan():
            address.notify(
                f"jax_debug_nans runs {call} again to find the cause, so it is logged again. While you debug, use "
                "the backend 'none', or on_nonfinite='raise' in place of that flag."
            )
        watch_differentiated_scans()
        self._call, self._address = call, address
        if address.lifecycle is not None:
            address.lifecycle.loops.may_be_running = not address.lifecycle.is_forked
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
        meshes.append(jax.sharding.get_abstract_mesh())
        self._mesh = next((mesh for mesh in meshes if not mesh.empty), None)
        self._speaker: int | None = None  # the one device whose callbacks this process acts on
        self._choosing = threading.Lock()

    def send(
        self,
        receive: Callable[[Lifecycle, Layout, np.ndarray], bool],
        outgoing: Either,
        after: jax.Array,
        may_stop: bool = False,
    ) -> jax.Array:
        """Hand over words that have calls on their first axis. `receive` gets the axes (replica, call, word).

        If `may_stop` is set, the host callback can return 1 to stop the loop, and later chunks are then not sent.
        """
        replicas = self._address.settings.replicas

        def unpack(layout: Layout, lifecycle: Lifecycle, chunk: jax.Array) -> bool:
            # Only NumPy from here on: a JAX operation in a callback can hang. And a loop reuses its buffer.
            words = np.asarray(chunk)
            words = words.reshape(len(words), -1, words.shape[-1])[..., : layout.width].swapaxes(0, 1)
            shape = lifecycle.options.replicas.size, *words.shape[1:]
            return receive(lifecycle, layout, np.array(np.broadcast_to(words, shape)))

        # Left to itself, vmap refuses an ordered callback, or makes one for each replica.
        def under(vmaps: int) -> Callable[[Either, jax.Array, Any], jax.Array]:
            @jax.custom_batching.custom_vmap
            def send(outgoing: Either, after: jax.Array, number: Any) -> Any:
                chosen = outgoing[bool(vmaps)]
                if 0 < vmaps < len(replicas):
                    message = f"With replicas={replicas}, {self._call} needs a vmap around it for each axis."
                    chosen = Outgoing.refusal(JaxLogValueError(message))
                if chosen.layout is None:
                    return _refuse_p.bind(self._ask(lambda _: False, after, number), error=chosen.error)
                ask = functools.partial(
                    self._ask, functools.partial(unpack, chosen.layout), after, number, chosen.words
                )
                # The branch is in here, since vmap refuses one that holds a callback.
                return lax.cond(after == 0, lambda: ask(), lambda: after) if may_stop else ask()

            @send.def_vmap
            def send_batch(size: int, batched: Any, outgoing: Either, after: jax.Array, number: Any) -> Any:
                chosen = outgoing[1]
                if chosen.error is not None:
                    raise chosen.error
                if batched[2]:
                    raise JaxLogValueError("A tracker cannot be mapped over. Give it in_axes=None.")
                if vmaps == len(replicas):
                    raise JaxLogValueError(
                        f"{self._call} is under more vmaps than replicas={replicas} has axes. Give a size for each, "
                        "outermost first, as in replicas=(3, 4)."
                    )
                if size != replicas[-1 - vmaps]:
                    raise JaxLogValueError(
                        f"{self._call} is under a vmap of size {size}, and replicas={replicas}."
                    )
                assert chosen.words is not None
                words = chosen.words if batched[0][1].words else lax.broadcast(chosen.words, (size,))
                chosen = replace(chosen, words=jnp.moveaxis(words, 0, 1))
                return under(vmaps + 1)((chosen, chosen), after, number), False

            return cast(Callable[[Either, jax.Array, Any], jax.Array], send)

        return under(0)(outgoing, after, jnp.int32(self._address.number))

    def ask(self, function: Callable[[Lifecycle], bool], after: jax.Array) -> jax.Array:
        """Call `function(lifecycle)` once on each process. If the tracker is closed, that gives a warning."""
        return self._ask(function, after, jnp.int32(self._address.number))

    def _ask(self, function: Callable[..., bool], after: jax.Array, number: Any, *arrays: Any) -> jax.Array:
        call, mesh = self._call, self._mesh

        def answer(_: jax.Array, number: jax.Array, *arrays: jax.Array) -> np.int32:
            lifecycle = BY_NUMBER.get(int(np.asarray(number)))
            if lifecycle is not None and lifecycle.accepts_rows:
                return np.int32(function(lifecycle, *arrays))
            # An exception here would break every later ordered callback of the process.
            with contextlib.suppress(JaxLogWarning):
                warnings.warn(
                    f"Compiled code with {call} ran after close(), and is not logged. To use one program with "
                    "several trackers, pass the tracker to it as an argument.",
                    JaxLogWarning,
                    1,
                )
            return np.int32(0)

        if mesh is None or not self._address.settings.distributed:
            with jax.named_scope(SCOPE):
                return cast(jax.Array, io_callback(answer, _INT, after, number, *arrays, ordered=True))

        # A plain callback would reach only the process of the first device, and the others must count too.
        def listen(device: jax.Array, *operands: jax.Array) -> np.int32:
            with self._choosing:
                if self._speaker is None:
                    self._speaker = int(device)
            return answer(*operands) if self._speaker == int(device) else np.int32(0)

        def on_one_device(*operands: jax.Array) -> Any:
            with jax.named_scope(SCOPE):
                answer = io_callback(listen, _INT, lax.axis_index(mesh.axis_names), *operands)
            # All devices have to stop at once, and to wait for the one that spoke.
            return lax.pmax(answer, mesh.axis_names)

        on_each_device: Callable[..., jax.Array] = jax.shard_map(
            on_one_device, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
        )
        return on_each_device(after, number, *arrays)
