"""The tape: an array on the device that holds the packed words of the latest calls, oldest first.

With it, the host fetches the values of hundreds of steps in one transfer. A push drops words from the front of the
array and appends the new ones. So a tape needs no write index, is never cleared, and takes calls of any width. The
array is not donated. That costs a small copy per step, and in return the previous array is still whole after a
Ctrl-C in mid-call or a step that fails on the device.

`TapeWriter` does the push inside a jitted function, and the caller describes the outcome in a `Push`. A `Window`
takes the pushes, and keeps a `Tape` for each array, with a `Call` for each push on it, until they are handed over
to `fold`. Its `KeyBook` checks the keys. Nothing here waits for the device.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.select import Selection, check_key_count
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.reducers.base import Reducer
from jaxlog_tracking.reducers.numerics import Array
from jaxlog_tracking.tree.boundary import Retrace, retracing
from jaxlog_tracking.tree.log import as_reduce

MAX_CALLS = 512
_MIN_CALLS = 32
_MOST_TAPES = 64
_MAX_WORDS = 2**20

# If a step fails on the device, all later versions of the tape's array are unreadable. So earlier versions are kept
# to fall back on, after as many of the calls as fit in this many words, until a later one is known to be whole.
_FALLBACK_WORDS = 2**21

Job = TypeVar("Job")
Result = TypeVar("Result")


# Each step makes one of these two and unpacks it. As named tuples they would add a twentieth to a tiny step's time.

Call: TypeAlias = tuple[Layout, int, int, tuple[Any, ...]]
"""What the host knows of one call whose words are on a tape: `(layout, step, serial, host_values)`.

`step` is the count of steps at the time, whatever label the row will show, and `serial` orders the calls within one
step. `host_values` are the Python and NumPy numbers, which never went to the device.
"""

Push: TypeAlias = tuple[Layout, tuple[Any, ...], "TapeWriter | None", Array, Array]
"""The outcome of one dispatch: `(layout, host_values, writer, before, after)`.

The last two are versions of the tape's array. If all values are on the host, there is neither a writer nor an array.
"""


@dataclass(slots=True)
class Tape:
    """An array of words, and the calls that were pushed onto it. Their words are at the end of the array, in order."""

    writer: "TapeWriter | None"
    array: Array | None
    free_words: int = 0  # how many can still be pushed before the first call's words drop off the front
    fallback_every: int = 1  # while the device is behind, one in this many versions of the array is kept
    calls: list[Call] = field(default_factory=list)
    fallbacks: dict[int, Array] = field(default_factory=dict)  # earlier versions, by their number of calls
    whole: Array | None = None  # the latest version that the device is known to have completed

    def words_held(self) -> int:
        """The memory that the tape takes up, in words, with its fallbacks."""
        return 0 if self.array is None else int(self.array.size) * (1 + len(self.fallbacks))


def calls_that_fit(wanted: int, words_per_call: int) -> int:
    """How many calls one buffer holds: `wanted`, unless that would make it too large."""
    return max(1, min(wanted, _MAX_WORDS // max(1, words_per_call)))


class TapeWriter:
    """Pushes the words of one compiled function, onto tapes that hold about `capacity` of its calls.

    Attributes:
        spare: An array of the right length and placement, for a new window to push onto.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = min(max(capacity, _MIN_CALLS), MAX_CALLS)
        self.spare: jax.Array | None = None

    def push(self, tape: jax.Array | None, words: jax.Array | None) -> jax.Array | None:
        """While tracing: the tape's array with the words at its end."""
        if words is None:
            return tape
        width = words.shape[-1]
        length = calls_that_fit(self._capacity, words.size) * width
        # The width is known only now, during tracing. If the tape is too short, ask to be traced with a longer one.
        if tape is None or tape.shape[-1] < max(width, length // 2):
            raise Retrace((*words.shape[:-1], length))
        # The words are replicated first. Otherwise XLA would shard the whole tape like them, and then gather it.
        return _replicated(jnp.concatenate([tape[..., width:], _replicated(words)], axis=-1))


def _replicated(array: jax.Array) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return array
    # Left to the compiler, a tape might come back sharded, and the next call would compile again.
    constrained: jax.Array = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
    return constrained


def dispatch_again(
    error: Retrace | ValueError,
    dispatch: Callable[[jax.Array | None], Result],
    tape: jax.Array | None,
    operands: object,
) -> tuple[jax.Array | None, Result]:
    """After `dispatch(tape)` has raised `error`: try again with a blank tape, and return that tape and the result.

    A `Retrace` says that the tape was too short. A `ValueError` may mean that it is on other devices than the
    operands. An error that a new tape cannot mend is raised.
    """
    beside = replicated_beside(operands)

    def moved(error: ValueError, tape: jax.Array | None) -> tuple[int, ...]:
        if tape is None or beside in (None, tape.sharding):
            raise error
        return tape.shape

    def attempt(guess: jax.Array | tuple[int, ...] | None) -> tuple[jax.Array | None, Result]:
        tape = _blank(guess, beside) if isinstance(guess, tuple) else guess
        try:
            return tape, dispatch(tape)
        except ValueError as error:
            raise Retrace(moved(error, tape)) from None

    return retracing(attempt, moved(error, tape) if isinstance(error, ValueError) else error.guess or tape)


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


def devices_of(array: Any) -> tuple[Any, ...] | None:
    """The devices, in order, that an array is bound to; `None` if it may go anywhere."""
    if not isinstance(array, jax.Array) or not array.committed:
        return None
    sharding = array.sharding
    return tuple(sharding.mesh.devices.flat if isinstance(sharding, NamedSharding) else sharding.device_set)


def replicated_beside(operands: Any) -> Sharding | None:
    """A replicated sharding that lets a small array into one computation with these arrays or shardings."""
    shardings = [
        x if isinstance(x, Sharding) else x.sharding
        for x in jax.tree.leaves(operands)
        if isinstance(x, Sharding)
        or devices_of(x)
        or (isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None)
    ]
    meshes = [jax.sharding.get_mesh(), *(s.mesh for s in shardings if isinstance(s, NamedSharding))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is not None:
        return NamedSharding(mesh, PartitionSpec())
    if not shardings:
        return None
    # The operand may have been offloaded to host memory, so ask for the device's default memory.
    beside: Sharding = shardings[0].with_memory_kind(
        next(iter(shardings[0].device_set)).default_memory().kind
    )
    return beside


class KeyBook:
    """Checks the keys of new layouts against those seen so far.

    A key must keep its reducer, since a window could not merge a mean with a maximum. `run_keys` is shared by all
    the books of a run, and maps each of the run's keys to what it was before `rename`.
    """

    def __init__(self, run_keys: dict[str, str], selection: Selection) -> None:
        self._reducers: dict[str, Reducer] = {}
        self.run_keys, self._selection = run_keys, selection

    def admit(self, layout: Layout) -> None:
        """Note each key's reducer, or refuse them all. Callers skip this if `layout.admitted_by` is this book."""
        for key, reducer in layout.reducers.items():
            if (known := self._reducers.get(key, reducer)) is not reducer and known != reducer:
                both = as_reduce(known), as_reduce(reducer)
                raise JaxLogValueError(
                    f"{key!r} was logged with reduce={both[0]!r}, and now with reduce={both[1]!r}. A key keeps "
                    f"its reducer: use another name, or reduce={both!r} for a key each."
                )
        self.add_run_keys(layout.renamed_from)
        self._reducers.update(layout.reducers)
        layout.admitted_by = self

    def add_run_keys(self, renamed_from: Mapping[str, str]) -> None:
        """Add keys to those of the run, unless that passes the limit or one key would have two sources."""
        new: dict[str, str] = {}
        for key, source in renamed_from.items():
            key, source = self._selection.with_prefix(key), self._selection.prefix + source
            if (earlier := self.run_keys.get(key) or new.setdefault(key, source)) != source:
                raise JaxLogValueError(
                    f"rename gives both {earlier!r} and {source!r} the key {key!r}. Keep them apart."
                )
        if new:
            check_key_count(len(self.run_keys) + len(new), max(new))
            self.run_keys |= new


class Window:
    """The tapes with the calls that have not been handed over for folding yet. It is not thread-safe by itself.

    Attributes:
        crowded: Whether a tape is full, or there are many, so that they should be handed over before the window
            ends.
    """

    def __init__(self, selection: Selection, run_keys: dict[str, str]) -> None:
        self.selection, self.book = selection, KeyBook(run_keys, selection)
        self.packing = selection.packing  # Each call reads it, and an attribute is cheaper than a property.
        self.tapes: list[Tape] = []
        self.crowded = False
        self._open: dict[TapeWriter | None, Tape] = {}
        self._serial = 0

    def array_of(self, writer: TapeWriter) -> Array:
        """The array onto which this writer's next words are to be pushed, or `None` if it needs a blank one."""
        tape = self._open.get(writer)
        array: Array = writer.spare if tape is None else tape.array
        if array is not None and array.is_ready():
            try:
                array.block_until_ready()
            except RuntimeError:
                # The call that made this array failed on the device, and so would any call that is given it.
                return None
            if tape is not None:
                tape.whole = array
        return array

    def add(self, pushes: Sequence[Push], step: int) -> None:
        """Note the pushes of one call, made when the count of steps was `step`. This runs on every step."""
        for layout, host_values, writer, before, after in pushes:
            tape, width = self._open.get(writer), layout.width
            if tape is None or tape.array is not before or tape.free_words < width:
                tape = self._open_tape(writer, after, width)
            held = len(tape.calls)
            if held and before is tape.whole:
                # The next push then reuses memory that is still in the processor's cache.
                tape.fallbacks = {held: before}
            elif held and not held % tape.fallback_every:
                tape.fallbacks[held] = before
            self._serial = serial = self._serial + 1
            # Python handles signals only around calls and loops, so a Ctrl-C cannot come between these lines.
            tape.array = after
            tape.free_words = free_words = tape.free_words - width
            tape.calls.append((layout, step, serial, host_values))
            if free_words < width or held + 1 >= MAX_CALLS:
                self.crowded = True

    def _open_tape(self, writer: TapeWriter | None, array: jax.Array | None, width: int) -> Tape:
        tape = Tape(writer, array)
        if array is not None:
            tape.free_words = array.shape[-1]
            tape.fallback_every = 1 + array.size * (tape.free_words // max(1, width)) // _FALLBACK_WORDS
        if writer is not None:
            writer.spare = array
        self.crowded |= writer in self._open or len(self.tapes) >= _MOST_TAPES
        self.tapes.append(tape)
        self._open[writer] = tape
        return tape

    def hand_over(self, put: Callable[[Job], object], job: Job) -> None:
        """Forget the tapes and `put(job)`. If `put` is a C function, a Ctrl-C cannot come between the two."""
        self.tapes, self._open, self.crowded = [], {}, False
        put(job)

    def add_fetched(self, words: np.ndarray, layout: Layout, steps: range) -> None:
        """Note a call for each step, whose words are on the host already. `words` has the axes (replica, word)."""
        first, self._serial = self._serial + 1, self._serial + len(steps)
        same = itertools.repeat
        calls: list[Call] = list(zip(same(layout), steps, itertools.count(first), same(())))
        self.tapes.append(Tape(None, words, calls=calls))
        self.crowded = True
