"""`tracker.scan`: a compiled loop that fills a buffer of rows, and sends it whenever a window ends."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxlog_tracking.buffers.layout import Layout
from jaxlog_tracking.buffers.packing import pack
from jaxlog_tracking.buffers.tape import rows_that_fit
from jaxlog_tracking.buffers.tracing_state import is_traced
from jaxlog_tracking.errors import JaxLogError, JaxLogRuntimeError, JaxLogValueError
from jaxlog_tracking.tracing.collector import no_collector
from jaxlog_tracking.tracker.scan_link import Link, Reading
from jaxlog_tracking.tracker.session import Session
from jaxlog_tracking.tracker.step_entries import StepEntries, nothing_to_log
from jaxlog_tracking.tree.helpers import prune_logs

_MOST_ROWS = 4096

Body = Callable[[Any, Any], tuple[Any, Any]]


class Scanner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._compiled = functools.lru_cache(maxsize=16)(self._compile)

    def scan(self, f: Body, init: Any, xs: Any, length: int | None, unroll: int | bool) -> tuple[Any, Any]:
        session = self._session
        if session.in_phase:
            raise JaxLogRuntimeError(
                "tracker.scan makes training steps, so it cannot run in a phase. There, put lax.scan inside a "
                "function from tracker.jit: its records join the phase's row."
            )
        # Leaves such as activation functions cannot be carried, and need not be.
        arrays, others = eqx.partition(init, eqx.is_array_like)
        if is_traced():
            session.open("tracker.scan")
            carry, ys = self._loop(f, others, length, unroll, arrays, xs)
        else:
            session.begin("tracker.scan")
            leaves, treedef = jax.tree.flatten(others)
            compile_loop = self._compiled if _is_hashable((f, *leaves)) else self._compile
            carry, ys = compile_loop(f, tuple(leaves), treedef, length, unroll)(arrays, xs)
        session.give_warnings()
        return (eqx.combine(carry, others) if jax.tree.leaves(others) else carry), ys

    def _compile(self, f: Body, leaves: Any, treedef: Any, length: int | None, unroll: int | bool) -> Any:
        return jax.jit(functools.partial(self._loop, f, treedef.unflatten(leaves), length, unroll))

    def _loop(
        self, f: Body, others: Any, length: int | None, unroll: int | bool, init: Any, xs: Any
    ) -> tuple[Any, Any]:
        session = self._session
        session.has_scanned = True
        link = Link(session, (init, xs))
        # Its own jit, so that the user's code is traced once, although the width of a row is needed first.
        step = jax.jit(functools.partial(self._step, f, others))
        _, (_, readings) = jax.eval_shape(lambda init, xs: lax.scan(step, init, xs, length), init, xs)
        steps = len(jax.tree.leaves(xs)[0]) if length is None else length
        if not session.timeline.aggregates:
            carry, (ys, _) = lax.scan(step, init, xs, length, unroll=unroll)
            link.count(steps)
            return carry, ys
        shapes = [words.shape[1:] for words in jax.tree.leaves(readings)]
        words_per_step = sum(shape[-1] for shape in shapes) * (session.replicas or 1)
        rows = rows_that_fit(min(session.every, _MOST_ROWS, steps), words_per_step)
        buffers = jax.tree.map(functools.partial(_empty_buffer, rows), readings)
        treedef = jax.tree.structure(buffers)

        def body(state: Any, x: Any) -> tuple[Any, Any]:
            carry, buffers, filled, due = state
            carry, (y, readings) = step(carry, x)
            pairs = zip(buffers, jax.tree.leaves(readings), strict=False)
            # JAX traces once more if the carry's weak types change. The rows of that first trace never run.
            if [row.shape for row in jax.tree.leaves(readings)] == shapes:
                buffers = [lax.dynamic_update_index_in_dim(buffer, row, filled, 0) for buffer, row in pairs]
            filled, due = link.send_if_due(jax.tree.unflatten(treedef, buffers), filled + 1, due, rows)
            return (carry, buffers, filled, due), y

        state = init, jax.tree.leaves(buffers), jnp.int32(0), link.steps_until_due(rows)
        (carry, filled_buffers, filled, _), ys = lax.scan(body, state, xs, length, unroll=unroll)
        link.send_rest(jax.tree.unflatten(treedef, filled_buffers), filled, rows)
        return carry, ys

    def _step(self, f: Body, others: Any, arrays: Any, x: Any) -> tuple[Any, tuple[Any, Any]]:
        session, has_others = self._session, bool(jax.tree.leaves(others))
        carry, readings = eqx.combine(arrays, others) if has_others else arrays, None
        if session.timeline.aggregates:
            step = StepEntries(session.selection, session.step_key)
            carry, y = _pair(step.run(f, (carry, x), {}, replicas=None))
            step.add_logs(carry)
            step.add_logs(y)
            if not step.found_any:
                session.notify(nothing_to_log("tracker.scan", f))
            readings = self._readings(step)
        else:
            with no_collector():
                carry, y = _pair(f(carry, x))
        return eqx.filter(carry, eqx.is_array_like) if has_others else carry, (prune_logs(y)[0], readings)

    def _readings(self, step: StepEntries) -> tuple[Reading, Reading]:
        """The step's row if the loop runs as it is, and if it runs under `vmap`.

        Which it does is not known yet: `vmap` may be applied to the traced loop later.
        """
        replicas = self._session.replicas
        if replicas is None:
            return self._reading(step, None), Reading.refusal(
                JaxLogValueError(
                    "tracker.scan is running under vmap. To log each index as a run of its own, make the tracker "
                    "with replicas=N, the size of the mapped axis."
                )
            )
        as_it_is = Reading.refusal(
            JaxLogValueError(
                f"With replicas={replicas}, the records in tracker.scan need the vmap over the replicas to be "
                "around tracker.scan. Or return them: jax.vmap(collect(step)) gives logs with that axis."
            )
        )
        return as_it_is if step.has_records else self._attempt(step, replicas), self._attempt(step, None)

    def _attempt(self, step: StepEntries, replicas: int | None) -> Reading:
        try:
            return self._reading(step, replicas)
        except JaxLogError as error:
            return Reading.refusal(error)

    def _reading(self, step: StepEntries, replicas: int | None) -> Reading:
        layout: Layout
        layout, row = pack(step.entries, step.label, self._session.selection, replicas, fused=True)
        self._session.timeline.window.book.admit(layout)
        return Reading(jnp.zeros(1, jnp.uint32) if row is None else row, layout)


def _empty_buffer(rows: int, stacked: jax.ShapeDtypeStruct) -> jax.Array:
    shape = rows, *stacked.shape[1:]
    # Rows from arrays on explicit mesh axes can only be written to a buffer on that mesh.
    mesh = getattr(stacked.sharding, "mesh", None)
    sharding = NamedSharding(mesh, PartitionSpec()) if mesh is not None and mesh.explicit_axes else None
    return jnp.zeros(shape, stacked.dtype, out_sharding=sharding)


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise JaxLogValueError(
            f"The function given to tracker.scan must return (carry, y), and returned {result!r}."
        )
    return result[0], result[1]


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
