"""`tracker.scan`: a compiled loop that hands its steps' words to the host in chunks.

It is an outer scan over chunks with one callback each, around a plain scan over steps. So a step has no branch
and no callback, both of which would make an accelerator wait for the host. Chunks need not end where windows
do: the host has each step's words, and cuts them into windows itself.

A Python number in a field of a module in the carry stays a Python number, since the module may branch on it. So each
new value compiles again; `jnp.asarray` avoids that.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlog_tracking.buffers.pack import Layout, Words
from jaxlog_tracking.buffers.tape import calls_that_fit
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tracing.hooks import stable_scans
from jaxlog_tracking.tracing.primitives import no_collector
from jaxlog_tracking.tracker.channel import Address, Channel, Either, either_way
from jaxlog_tracking.tracker.compiled_step import (
    STILL_COMPILED,
    TracedStep,
    nothing_to_log,
    outer_step,
    step_of,
)
from jaxlog_tracking.tracker.lifecycle import Lifecycle
from jaxlog_tracking.tracker.phase import LOOPS_IN_PHASES, current_phase, loops_begun
from jaxlog_tracking.tree.boundary import (
    NUMBERS,
    Partition,
    Retrace,
    Static,
    is_jit_disabled,
    is_traced,
    partition,
    retracing,
)
from jaxlog_tracking.tree.helpers import prune_logs
from jaxlog_tracking.tree.log import PyTree

_MOST_STEPS = 4096

Body = Callable[[Any, Any], tuple[Any, Any]]
_State = tuple[Partition, jax.Array]  # the carry, and what the latest callback returned


class Scanner:
    """Runs one tracker's loops, and keeps the latest ones compiled."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._compiled = functools.lru_cache(maxsize=16)(self._compile)

    def scan(
        self, f: Body, init: PyTree, xs: PyTree, length: int | None, unroll: int | bool
    ) -> tuple[Any, Any]:
        lifecycle = self._address.lifecycle
        length = None if length is None else int(length)  # As in `lax.scan`, which takes 1e6.
        if lifecycle is not None and current_phase(lifecycle.steps):
            raise JaxLogRuntimeError(
                f"tracker.scan makes training steps, so it cannot run in a phase. {LOOPS_IN_PHASES}"
            )
        if outer := outer_step(self._address):
            raise JaxLogRuntimeError(
                f"tracker.scan is inside a step of {outer}, and both would count steps. Use lax.scan for the loop "
                "whose iterations are not steps, or jax.jit in place of tracker.jit."
            )
        if is_jit_disabled():
            self._address.notify(STILL_COMPILED)
        carry = partition(init, numbers=(bool, *NUMBERS)).structured()
        with jax.disable_jit(False):
            if lifecycle is None or is_traced():
                carry, ys = self._compile(f, length, unroll)(carry, xs)
            else:
                lifecycle.begin("tracker.scan")
                carry, ys = (self._compiled if _is_hashable(f) else self._compile)(f, length, unroll)(
                    carry, xs
                )
                lifecycle.raise_if_loop_was_stopped()
        if lifecycle is not None:
            lifecycle.give_warnings()
        return carry.whole(), ys

    def _compile(self, f: Body, length: int | None, unroll: int | bool) -> Any:
        return jax.jit(functools.partial(self._loop, f, length, unroll))

    @stable_scans()
    def _loop(
        self, f: Body, length: int | None, unroll: int | bool, init: Partition, xs: PyTree
    ) -> tuple[Partition, Any]:
        settings, channel = self._address.settings, Channel("tracker.scan", self._address, (init, xs))
        # Its own jit, so that the user's code is traced once, although the number of words is needed first.
        step = jax.jit(functools.partial(self._step, f))

        def trace_step(fixed: set[int]) -> tuple[Partition, Any]:
            carry = Partition.fixing(init.whole(), fixed).structured()
            return carry, jax.eval_shape(lambda carry, xs: lax.scan(step, carry, xs, length), carry, xs)

        init, (_, (_, outgoing)) = retracing(trace_step, set(init.fixed_positions))
        steps = len(jax.tree.leaves(xs)[0]) if length is None else length
        # Under grad, JAX moves out of an outer loop all that does not depend on it, even a callback.
        zero, _ = lax.optimization_barrier((jnp.int32(0), lax.stop_gradient((init, xs))))
        begun = channel.ask(functools.partial(_begin, steps, threading.get_ident()), zero)
        if not settings.aggregates:
            carry, (ys, _) = lax.scan(step, init, xs, length, unroll=unroll)
            return _after(begun, (carry, ys))
        words_per_step = sum(x.shape[-1] for x in jax.tree.leaves(outgoing)) * settings.replicas.size
        size = _chunk_size(steps, calls_that_fit(min(settings.every, _MOST_STEPS, steps), words_per_step))
        chunks, rest = divmod(steps, size)

        def run_chunk(size: int, state: _State, xs: PyTree) -> tuple[_State, Any]:
            def run(carry: Partition) -> tuple[Partition, Any]:
                return lax.scan(step, carry, xs, size, unroll=unroll)

            carry, (ys, outgoing) = _unless_stopped(run, *state) if settings.raises else run(state[0])
            return (carry, channel.send(_receive, outgoing, state[1], may_stop=settings.raises)), ys

        state = init, begun
        chunked = jax.tree.map(lambda x: x[: steps - rest].reshape(chunks, size, *x.shape[1:]), xs)
        state, ys = lax.scan(functools.partial(run_chunk, size), state, chunked, chunks)
        ys = jax.tree.map(lambda y: y.reshape(steps - rest, *y.shape[2:]), ys)
        if rest:
            state, last_ys = run_chunk(rest, state, jax.tree.map(lambda x: x[steps - rest :], xs))
            ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, last_ys)
        return _after(state[1], (state[0], ys))

    def _step(self, f: Body, given: Partition, x: Any) -> tuple[Partition, tuple[Any, Either | None]]:
        settings, carry, outgoing = self._address.settings, given.whole(), None
        with step_of("tracker.scan", self._address):
            if settings.aggregates:
                step = TracedStep(settings.selection, settings.step_key)
                carry, y = _pair(step.run(f, (carry, x), {}, replicas=NO_REPLICAS))
                step.add_logs(carry)
                step.add_logs(y)
                if not step.found_any:
                    self._address.notify(nothing_to_log("tracker.scan", f))
                outgoing = either_way("tracker.scan", functools.partial(self._pack, step), settings.replicas)
            else:
                with no_collector():
                    carry, y = _pair(f(carry, x))
        return _next_carry(given, carry), (prune_logs(y)[0], outgoing)

    def _pack(self, step: TracedStep, replicas: Replicas) -> Words:
        if replicas and step.has_records:
            raise JaxLogValueError(
                f"With replicas={replicas}, the records and writes in tracker.scan need the vmap over "
                "the replicas to be around tracker.scan. Or return them: jax.vmap(collect(step)) gives logs with "
                "that axis."
            )
        words = step.pack(replicas)
        if (lifecycle := self._address.lifecycle) is not None:
            lifecycle.steps.window.book.admit(words.layout)
        return words


def _unless_stopped(
    run: Callable[[Partition], tuple[Partition, Any]], carry: Partition, stop: jax.Array
) -> tuple[Partition, Any]:
    """`run(carry)`, unless the host has said to stop. The outputs of steps that do not run are NaN, or else 0."""
    run = jax.jit(run)
    types = jax.eval_shape(run, carry)

    def blank(like: jax.ShapeDtypeStruct) -> jax.Array:
        zeros: jax.Array = jnp.zeros_like(like)
        return zeros + np.nan if jnp.issubdtype(like.dtype, jnp.inexact) else zeros

    def skip(carry: Partition) -> tuple[Partition, Any]:
        # A Python number in the first carry takes the dtype that the step gives it.
        kept = jax.tree.map(
            lambda x, like: x if x.dtype == like.dtype else x.astype(like.dtype), carry, types[0]
        )
        return kept, jax.tree.map(blank, types[1])

    chosen: tuple[Partition, Any] = lax.cond(stop == 0, run, skip, carry)
    return chosen


def _begin(steps: int, thread: int, lifecycle: Lifecycle) -> bool:
    loops_begun(lifecycle.steps)[thread] += 1
    if lifecycle.steps.aggregates:
        return lifecycle.loops.begin(steps)
    lifecycle.steps.skip(steps)
    return False


def _receive(lifecycle: Lifecycle, layout: Layout, words: np.ndarray) -> bool:
    return lifecycle.loops.receive_steps(layout, words)


def _after(answer: jax.Array, results: tuple[Partition, Any]) -> tuple[Partition, Any]:
    """Make the results depend on the last callback. Under grad of an outer loop, JAX would otherwise drop it.

    Each leaf has its own barrier. One for all would give unused leaves cotangents of zero, which can turn into NaN.
    """
    tied: tuple[Partition, Any] = jax.tree.map(
        lambda leaf: lax.optimization_barrier((leaf, answer))[0], results
    )
    return tied


def _chunk_size(steps: int, most: int) -> int:
    """A divisor of the steps, if one is not much too small. A shorter last chunk has to be compiled apart."""
    return next((size for size in range(most, most // 4, -1) if steps % size == 0), most)


def _pair(result: PyTree) -> tuple[Any, Any]:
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


def _next_carry(given: Partition, returned: PyTree) -> Partition:
    """The carry that the body returned, with the same leaves fixed."""
    found, treedef = jax.tree.flatten_with_path(returned)
    if treedef != given.treedef:
        raise JaxLogTypeError(
            "The function given to tracker.scan must return a carry of the structure that it was given, with "
            f"each Log's options the same. It was given {given.treedef}, and returned {treedef}."
        )
    changed = {at: old.value for at, old in given.fixed if Static(found[at][1]) != old}
    for at, old in changed.items():
        if not eqx.is_array_like(old):
            raise JaxLogTypeError(
                f"The function given to tracker.scan replaces carry{jax.tree_util.keystr(found[at][0])}, a "
                f"{type(old).__name__}. Only arrays and numbers can change in a compiled loop."
            )
    fixed = set(given.fixed_positions) - changed.keys()
    if changed:  # These numbers were taken for a module's settings, and have to be carried.
        raise Retrace(fixed)
    return Partition.fixing(returned, fixed).structured()
