"""`jit` and `grad` for functions that read and write cells."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.stateful import slots
from jaxlog_tracking.stateful.cells import State
from jaxlog_tracking.stateful.compiled import CellFunction, NewCells, Operand
from jaxlog_tracking.stateful.manager import StateDictManager
from jaxlog_tracking.stateful.packed import Packed, is_array, is_number, pack
from jaxlog_tracking.stateful.reach import cell_keys
from jaxlog_tracking.stateful.sandbox import Sandbox, Written

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def jit(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `fn`, which may read and assign cells. It also works as a decorator on a method.

    Arrays and Python numbers, in arguments and in cells, are traced; bools, strings and other objects are
    static. A call that raises changes no cell.

    Example:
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

    def traced(arguments: Packed, operand: Operand | None) -> tuple[Packed, Written | None]:
        result, written, _ = cells.run(operand, *arguments.unpack(), logs=False)
        return pack(result), written

    traced.__name__ = traced.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    compiled = jax.jit(traced)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = pack((args, kwargs))
        while True:
            try:
                result, written = compiled(arguments, cells.operand(args, kwargs))
            except NewCells:
                continue
            return cells.store(result.unpack(), written, args, kwargs)

    return functools.update_wrapper(call, fn, updated=())


def grad(
    fn: Callable[Parameters, Any], wrt: Mapping[Any, State], *, has_aux: bool = False
) -> Callable[Parameters, Any]:
    """A function that runs `fn` and returns its gradients for the cells in `wrt`, under the same keys.

    The gradient is for the value that the cell had before the call. Cells that `fn` assigns keep their new
    values. With `has_aux`, `fn` returns `(loss, aux)` and the result is `(gradients, aux)`.

    Example:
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
        parts = {cell: _partition(key, cell) for key, cell in cells.items()}
        sandboxes = []

        def loss_of(floats: list[Any]) -> tuple[Any, tuple[Packed, Written]]:
            sandboxes.append(sandbox := Sandbox(fn, arguments))
            for (cell, (_, rest)), value in zip(parts.items(), floats, strict=True):
                sandbox.give(cell, eqx.combine(value, rest), slots.peek(cell).weight)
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
            slots.read(cell)
        aux = written.store(aux.unpack())
        by_cell = dict(zip(parts, gradients, strict=True))
        by_key = {key: by_cell[cell] for key, cell in cells.items()}
        return (by_key, aux) if has_aux else by_key

    return functools.update_wrapper(call, fn, updated=())


def _check_callable(name: str, fn: object) -> None:
    if not callable(fn):
        raise JaxLogTypeError(
            f"stateful.{name} takes a function, such as obj.step; got a {type(fn).__name__}."
        )


def _is_float(leaf: Any) -> bool:
    return (is_array(leaf) or is_number(leaf)) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def _partition(key: Any, cell: State) -> tuple[Any, Any]:
    def differentiable(node: Any) -> Any:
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


def _check_not_replaced(fn: Any, arguments: tuple[Any, ...], unused: Mapping[Any, State]) -> None:
    keys = cell_keys(fn, arguments) if unused else {}
    for key, cell in unused.items():
        if cell not in keys and key in keys.values():
            raise JaxLogValueError(
                f"wrt[{key!r}] is not the cell that the function finds at that path, so its gradient would "
                "be zero. If the cell was replaced, call states(...) and stateful.grad again."
            )
