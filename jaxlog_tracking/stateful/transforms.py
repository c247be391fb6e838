"""`jit` and `grad` for functions that read and write cells.

The function runs in a `Sandbox`, on stand-ins for the cells, and what it wrote comes out of the transformation
as a result. `CellFunction` does that for a compiled function; `jit` here and `tracker.jit` both stand on it.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state as current_level

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.stateful.cells import (
    LogState,
    Slot,
    State,
    any_cell_exists,
    assign_slots,
    describe,
    escaped,
    is_cell,
    peek_slot,
    read_slot,
    this_thread,
)
from jaxlog_tracking.stateful.discovery import Reach, cell_keys
from jaxlog_tracking.stateful.manager import StateDictManager
from jaxlog_tracking.tree.boundary import (
    Partition,
    Retrace,
    Static,
    is_array,
    is_number,
    partition,
    retracing,
)
from jaxlog_tracking.tree.keys import KeyClaims
from jaxlog_tracking.tree.log import Log, PyTree

_MAX_ATTEMPTS = 10

# JAX caches the traces of inner jits, scans and conds, along with any cell's value that they read. This
# context is part of those caches' keys. A token is used again only if nothing was read under it that way.
_cache_token = jax.make_user_context(None)
_clean_tokens: list[object] = []

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def jit(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `fn`, which may read and assign cells. It also works as a decorator on a method.

    Arrays and Python numbers, in arguments and in cells, are traced; bools, strings and other objects are
    static, and so are the numbers in an Equinox module's fields. A call that raises changes no cell.

    The first call traces `fn` twice, once to find its cells, and compiles once. A later call compiles again only
    if a shape, a dtype or a static value has changed, or a cell has been replaced, added or removed.

    Examples:
        >>> from jaxlog_tracking import stateful
        >>> total = stateful.State(0.0)
        >>> @stateful.jit
        ... def add(x):
        ...     total.value += x
        >>> add(1.0), add(2.0), float(total.value)
        (None, None, 3.0)
    """
    _check_callable("jit", fn)
    cells = CellFunction(fn)

    def traced(arguments: Partition, operand: Operand | None) -> tuple[Partition, Written | None]:
        result, written, _ = cells.run(operand, *arguments.whole(), logs=False)
        return partition(result), written

    traced.__name__ = traced.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    compiled = jax.jit(traced)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = partition((args, kwargs))
        result, written = retracing(lambda _: compiled(arguments, cells.operand(args, kwargs)), None)
        return cells.store(result.whole(), written, args, kwargs)

    return functools.update_wrapper(call, fn, updated=())


def grad(
    fn: Callable[Parameters, Any], wrt: Mapping[Any, State], *, has_aux: bool = False
) -> Callable[Parameters, Any]:
    """A function that runs `fn` and returns its gradients for the cells in `wrt`, under the same keys.

    The gradient is for the value that the cell had before the call. Cells that `fn` assigns keep their new
    values. With `has_aux`, `fn` returns `(loss, aux)` and the result is `(gradients, aux)`. Leaves that are not
    floating-point get `None`. If `fn` reads cells inside a scan, put `stateful.jit` around this, or each call
    compiles again.

    Examples:
        >>> from jaxlog_tracking import stateful
        >>> w = stateful.ParamState(3.0)
        >>> float(stateful.grad(lambda x: x * w.value**2, {"w": w})(2.0)["w"])
        12.0
    """
    _check_callable("grad", fn)
    if not isinstance(wrt, Mapping):
        raise JaxLogTypeError(
            f"wrt must be a dict of cells, like states(obj).subset(ParamState); got a {type(wrt).__name__}."
        )
    cells = StateDictManager(wrt)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        parts = {cell: _floats_and_rest(key, cell) for key, cell in cells.items()}
        sandboxes = []

        def loss_of(floats: list[Any]) -> tuple[Any, tuple[Partition, Written]]:
            sandboxes.append(sandbox := Sandbox(fn, arguments))
            for (cell, (_, rest)), value in zip(parts.items(), floats, strict=True):
                sandbox.give(cell, eqx.combine(value, rest), peek_slot(cell).weight)
            with sandbox.entered():
                result = fn(*args, **kwargs)
                if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                    raise JaxLogTypeError("With has_aux=True the function must return a pair: (loss, aux).")
                loss, aux = result if has_aux else (result, None)
                return loss, sandbox.export(aux)

        gradients, (aux, written) = jax.grad(loss_of, has_aux=True)([floats for floats, _ in parts.values()])
        (sandbox,) = sandboxes
        _check_not_replaced(
            fn, arguments, {k: cell for k, cell in cells.items() if cell not in sandbox.inputs}
        )
        # An enclosing stateful.jit or StateTrace has not seen these reads yet.
        for cell in sandbox.inputs:
            read_slot(cell)
        aux = written.store(aux.whole())
        by_cell = dict(zip(parts, gradients, strict=True))
        by_key = {key: by_cell[cell] for key, cell in cells.items()}
        return (by_key, aux) if has_aux else by_key

    return functools.update_wrapper(call, fn, updated=())


def _check_callable(name: str, fn: object) -> None:
    if not callable(fn):
        raise JaxLogTypeError(
            f"stateful.{name} takes a function, such as obj.step; got a {type(fn).__name__}."
        )


def _is_float(leaf: object) -> bool:
    return (is_array(leaf) or is_number(leaf)) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _floats_and_rest(key: object, cell: State) -> tuple[Any, Any]:
    def differentiable(node: object) -> Any:
        # A Python float in a module's field is a setting.
        return jax.tree.map(eqx.is_inexact_array, node) if isinstance(node, eqx.Module) else _is_float(node)

    value = cell.value
    mask = jax.tree.map(differentiable, value, is_leaf=lambda node: isinstance(node, eqx.Module))
    if not any(jax.tree.leaves(mask)):
        raise JaxLogTypeError(
            f"{key!r} is {cell!r}, which has no gradient. Give it a float value, or leave it out of wrt."
        )
    floats, rest = eqx.partition(value, mask)
    return floats, rest


def _check_not_replaced(fn: object, arguments: tuple[Any, ...], unused: Mapping[Any, State]) -> None:
    keys = cell_keys(fn, arguments) if unused else {}
    for key, cell in unused.items():
        if cell not in keys and key in keys.values():
            raise JaxLogValueError(
                f"wrt[{key!r}] is not the cell that the function finds at that path, so its gradient would "
                "be zero. If the cell was replaced, call states(...) and stateful.grad again."
            )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Reference:
    """Stands in a result for a cell that exists outside: the cell, or its number among the arguments'."""

    target: State | int


@jax.tree_util.register_dataclass
@dataclass
class Written:
    """The cells that a call assigned, and their new contents."""

    contents: Partition
    targets: tuple[State | int, ...] = field(metadata={"static": True})
    result_has_cells: bool = field(metadata={"static": True})

    def store(self, result: PyTree, argument_cells: Sequence[State] = ()) -> Any:
        """Assign the cells, and return `result` with the cells that it referred to back in their places."""

        def cell(target: State | int) -> State:
            return argument_cells[target] if isinstance(target, int) else target

        def resolve(node: object) -> Any:
            return cell(node.target) if isinstance(node, _Reference) else node

        pairs = zip(self.targets, self.contents.whole(), strict=True)
        assign_slots((cell(target), value, weight) for target, (value, weight) in pairs)
        if self.result_has_cells:
            return jax.tree.map(resolve, result, is_leaf=lambda node: isinstance(node, _Reference))
        return result


class Sandbox:
    """An `Overlay` for one run of `fn`. Cells that were not given a value show the one they have outside.

    Attributes:
        inputs: The outside cells whose earlier value was used, each with that value, flattened.
    """

    def __init__(self, fn: object, arguments: Sequence[object]) -> None:
        self.level = current_level()
        self.slots: dict[State, Slot] = {}
        self.created: set[State] = set()
        self.inputs: dict[State, tuple[list[Any], Any]] = {}
        self._roots = (fn, *arguments)
        self._first: dict[State, Slot] = {}
        self._touched: dict[State, None] = {}
        self._tokens = contextlib.ExitStack()
        self._token_is_clean = True

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        try:
            self._token = _clean_tokens.pop()
        except IndexError:
            self._token = object()
        thread = this_thread
        observers, thread.observers = thread.observers, []
        thread.overlays.append(self)
        try:
            with _cache_token(self._token), self._tokens:
                yield
        finally:
            thread.overlays.pop()
            thread.observers = observers
            if self._token_is_clean:
                _clean_tokens.append(self._token)

    def give(self, cell: State, value: object, weight: object) -> None:
        if any(map(is_cell, jax.tree.leaves(value, is_leaf=is_cell))):
            raise JaxLogTypeError(
                f"{describe(cell)} holds other cells, whose changes a transformation would lose. "
                "Keep those in a plain dict or list."
            )
        self.slots[cell] = self._first[cell] = Slot(value, weight, self.level)

    def read(self, cell: State) -> Slot:
        if cell not in self.slots:
            self.give(cell, *_outside_copy(cell))
        slot = self.slots[cell]
        if slot is self._first.get(cell) and cell not in self.inputs:
            self.inputs[cell] = jax.tree.flatten(slot.value)
        self._touched[cell] = None
        if current_level() != self.level:
            self._token_is_clean = False
        return slot

    def write(self, cell: State, slot: Slot) -> None:
        self.slots[cell] = slot
        self._touched[cell] = None
        if not self._token_is_clean and current_level() == self.level:
            self._token, self._token_is_clean = object(), True
            self._tokens.enter_context(_cache_token(self._token))

    def touched(self) -> list[State]:
        return [cell for cell in self._touched if cell not in self.created]

    def written(self) -> list[State]:
        return [cell for cell in self.touched() if self._has_changed(cell)]

    def _has_changed(self, cell: State) -> bool:
        if self.slots[cell] is not self._first.get(cell):
            return True
        # `cell.value["v"] = x` changes a cell without assigning it.
        leaves, treedef = jax.tree.flatten(self.slots[cell].value)
        old_leaves, old_treedef = self.inputs[cell]
        return treedef != old_treedef or not all(map(operator.is_, leaves, old_leaves))

    def export(self, result: PyTree, argument_cells: Sequence[State] = ()) -> tuple[Partition, Written]:
        """`result` and the writes, in a form that outlives the sandbox. Call it while entered."""
        if self.created:
            for cell in self.created & Reach(self._roots).cells:
                raise escaped(cell)
        numbers = {cell: number for number, cell in enumerate(argument_cells)}
        nodes, treedef = jax.tree.flatten(result, is_leaf=is_cell)
        outside = [is_cell(node) and node not in self.created for node in nodes]
        for position, node in enumerate(nodes):
            if outside[position]:
                self.read(node)
                nodes[position] = _Reference(numbers.get(node, node))
        parts = partition(jax.tree.unflatten(treedef, nodes))
        written = self.written()
        contents = partition([self.slots[cell][:2] for cell in written])
        return parts, Written(contents, tuple(numbers.get(cell, cell) for cell in written), any(outside))


def _outside_copy(cell: State) -> Any:
    """`(value, weight)` in new containers and without NumPy arrays, which `+=` would change in place."""

    def immutable(leaf: object) -> Any:
        return jnp.array(leaf) if isinstance(leaf, np.ndarray) and is_array(leaf) else leaf

    return jax.tree.map(immutable, peek_slot(cell)[:2])


@dataclass(frozen=True, eq=False)
class _OperandCells:
    """Which cells are operands. It is in the jit's cache key by identity, so a new one means a new trace."""

    read: tuple[State, ...] = ()
    # The old value of these is not passed in, so its shape costs no trace. Their weight is passed in.
    only_written: tuple[State, ...] = ()
    # The function turns their weak types into strong ones. Doing so beforehand saves a compilation.
    strengthened: frozenset[State] = frozenset()


@dataclass
class _Known:
    """What is known of the cells that a function uses with one set of objects as its arguments."""

    reach: Reach
    cells_in: _OperandCells = field(default_factory=_OperandCells)
    attempts: int = 0


@jax.tree_util.register_dataclass
@dataclass
class Operand:
    """The contents of the cells that a compiled function uses, as its argument."""

    contents: Partition
    cells_in: _OperandCells = field(metadata={"static": True})
    # For each cell in the arguments: itself if it is an operand too, else the number of its first occurrence.
    aliases: tuple[State | int, ...] = field(metadata={"static": True})


class CellFunction:
    """Finds out which cells `fn` uses, and passes their values in and out. One for each compiled function.

    Pass `operand(...)` to the compiled function, which calls `run`, and hand what that returns to `store`. Until
    `fn` touches a cell, the operand is `None` and nothing is traced twice.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__ = fn
        self._known: dict[tuple[Static, ...], _Known] = {}  # by the plain objects among the arguments

    def operand(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operand | None:
        """Before each call: the present values of the known cells, as a pytree of arrays and numbers."""
        if not self._known:
            return None
        nodes = _nodes(args, kwargs)
        cells_in = self._known_for(nodes).cells_in
        contents = [read_slot(cell)[:2] for cell in cells_in.read]
        if cells_in.strengthened:
            contents = [
                (jax.tree.map(_strong, value), weight) if cell in cells_in.strengthened else (value, weight)
                for cell, (value, weight) in zip(cells_in.read, contents, strict=True)
            ]
        contents += [(None, peek_slot(cell).weight) for cell in cells_in.only_written]
        aliases: tuple[State | int, ...] = ()
        if cells := list(filter(is_cell, nodes)):
            first: dict[State, State | int] = {cell: cell for cell in cells_in.read + cells_in.only_written}
            aliases = tuple(first.setdefault(cell, number) for number, cell in enumerate(cells))
        return Operand(partition(contents), cells_in, aliases)

    def run(
        self, operand: Operand | None, args: Sequence[Any], kwargs: Mapping[str, Any], *, logs: bool = True
    ) -> tuple[Any, Written | None, dict[str, Log[Any]]]:
        """While tracing: `(fn's result, what it wrote, {key: Log} of the LogState cells that it wrote)`.

        No cell is changed. Cells in the result are placeholders without leaves until `store`.

        Raises:
            Retrace: It met cells that were not operands. They are now, so call again with a new `operand`.
        """
        fn, cells_in = self.__wrapped__, operand.cells_in if operand else _OperandCells()
        nodes, treedef = jax.tree.flatten((args, kwargs), is_leaf=is_cell)
        copies = list(filter(is_cell, nodes))
        if operand and copies:
            shared = (copies[alias] if isinstance(alias, int) else alias for alias in operand.aliases)
            args, kwargs = jax.tree.unflatten(treedef, [next(shared) if is_cell(n) else n for n in nodes])
        arguments = (*args, *kwargs.values())
        sandbox = Sandbox(fn, arguments)
        if operand:
            contents = iter(operand.contents.whole())
            for cell in cells_in.read:
                sandbox.give(cell, *next(contents))
            for cell in cells_in.only_written:
                # If this trace does read the value, it is discarded, so a constant will do.
                sandbox.give(cell, _outside_copy(cell)[0], next(contents)[1])
        reach = Reach((fn, *arguments)) if any_cell_exists() else None
        with sandbox.entered():
            result = fn(*args, **kwargs)
            if reach:
                reach.check_unchanged()
            if not (sandbox.slots or any(map(is_cell, jax.tree.leaves(result, is_leaf=is_cell)))):
                return result, None, {}
            parts, written = sandbox.export(result, copies)
            self._learn(sandbox, operand, nodes)
            named = _written_logs(fn, arguments, sandbox) if logs else {}
        return parts.whole(), written, named

    def store(
        self, result: PyTree, written: Written | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """After the call: assign the cells, and return the result that the caller should see."""
        if written is None:
            return result
        return written.store(result, list(filter(is_cell, _nodes(args, kwargs))))

    def _known_for(self, nodes: Sequence[object]) -> _Known:
        objects = [node for node in nodes if not (is_array(node) or is_cell(node) or _is_plain(node))]
        key, roots = tuple(map(Static, objects)), (self.__wrapped__, *objects)
        known = self._known.get(key)
        if known is None or not known.reach.is_current(roots):
            reach = Reach(roots, is_far=known is not None and known.reach.is_far)
            if known is None or known.reach.wiring != reach.wiring:
                known = self._known[key] = _Known(reach)
            known.reach = reach
        return known

    def _learn(self, sandbox: Sandbox, operand: Operand | None, nodes: Sequence[object]) -> None:
        cells_in = operand.cells_in if operand else _OperandCells()
        copies = set(filter(is_cell, nodes))
        read = dict.fromkeys([*cells_in.read, *(cell for cell in sandbox.inputs if cell not in copies)])
        touched = dict.fromkeys([*cells_in.only_written, *sandbox.touched()])
        only_written = tuple(cell for cell in touched if cell not in read and cell not in copies)
        known = self._known_for(nodes)
        known.reach = known.reach.covering((*read, *only_written))
        if operand and (tuple(read), only_written) == (cells_in.read, cells_in.only_written):
            known.attempts = 0
            return
        known.attempts += 1
        if known.attempts > _MAX_ATTEMPTS:
            known.attempts = 0
            raise JaxLogRuntimeError(
                "The function uses other cells each time it is traced, so it cannot be compiled. Pass the "
                "cells that vary as arguments."
            )
        strengthened = {cell for cell in read if cell in sandbox.inputs and _is_strengthened(sandbox, cell)}
        known.cells_in = _OperandCells(tuple(read), only_written, cells_in.strengthened | strengthened)
        raise Retrace


def _nodes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return jax.tree.leaves((args, kwargs), is_leaf=is_cell)


def _is_plain(leaf: object) -> bool:
    return isinstance(leaf, int | float | complex | str)


def _is_weak(leaf: object) -> bool:
    return is_number(leaf) or getattr(leaf, "weak_type", False)


def _strong(leaf: Any) -> Any:
    if not _is_weak(leaf):
        return leaf
    return np.asarray(leaf, jnp.result_type(leaf)) if is_number(leaf) else jnp.asarray(leaf, leaf.dtype)


def _is_strengthened(sandbox: Sandbox, cell: State) -> bool:
    before, structure = sandbox.inputs[cell]
    after, new_structure = jax.tree.flatten(sandbox.slots[cell].value)
    if structure != new_structure:
        return False
    weak = [(old, new) for old, new in zip(before, after, strict=True) if _is_weak(old)]
    return bool(weak) and all(
        is_array(new) and not _is_weak(new) and new.dtype == jnp.result_type(old) for old, new in weak
    )


def _written_logs(fn: object, arguments: Sequence[object], sandbox: Sandbox) -> dict[str, Log[Any]]:
    cells = [cell for cell in sandbox.written() if isinstance(cell, LogState)]
    keys = cell_keys(fn, arguments) if cells else {}
    claims, logs = KeyClaims(), {}
    for cell in cells:
        if cell not in keys:
            raise JaxLogValueError(
                f"{describe(cell)} has no path to log it under. Keep it on the object whose method you "
                "compile, or pass it as an argument."
            )
        claims.claim(keys[cell], describe(cell))
        logs[keys[cell]] = cell._child()
    return logs
