"""`EditableModule`, for objects that keep arrays in plain attributes."""

import ast
from collections.abc import Sequence
from typing import Any

import equinox as eqx

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.stateful.cells import State
from jaxlog_tracking.stateful.manager import StateDictManager

_Step = tuple[bool, Any]  # whether it is an attribute, and its name or index


class EditableModule:
    """A base class for objects that list the attributes on which each method depends.

    Example:
        >>> from jaxlog_tracking.stateful import EditableModule
        >>> class Line(EditableModule):
        ...     def __init__(self):
        ...         self.terms = [2.0, 1.0]
        ...     def getparamnames(self, methodname, prefix=""):
        ...         return [prefix + "terms[0]", prefix + "terms[1]"]
        >>> Line().getparams("__call__")
        [2.0, 1.0]
    """

    def getparamnames(self, methodname: str, prefix: str = "") -> Sequence[str]:
        """The paths, such as `prefix + "layers[0].w"`, of the arrays that the method uses. Define this."""
        raise JaxLogTypeError(
            f"{type(self).__name__} must define getparamnames(self, methodname, prefix=''), which returns "
            "paths such as [prefix + 'layers[0].w']."
        )

    def getparams(self, methodname: str) -> list[Any]:
        """The value at each path of `getparamnames`; for a cell, the value in it."""
        nodes = [_follow(self, name) for name in _names(self, methodname)]
        return [node.value if isinstance(node, State) else node for node in nodes]

    def setparams(self, methodname: str, *params: Any) -> int:
        """Put `params` at the paths of `getparamnames`, and return their number."""
        names = _names(self, methodname)
        if len(params) != len(names):
            raise JaxLogValueError(
                f"{type(self).__name__}.{methodname} has {len(names)} parameters, {names}; got {len(params)}."
            )
        self.getparams(methodname)  # so that a wrong path is found before anything has changed
        for name, param in zip(names, params, strict=True):
            _set(self, _parse(name), param)
        return len(names)


def _names(module: EditableModule, methodname: str) -> list[str]:
    names = module.getparamnames(methodname)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise JaxLogTypeError(
            f"{type(module).__name__}.getparamnames({methodname!r}) must be a list of paths; got {names!r}."
        )
    return list(names)


def _parse(name: str) -> list[_Step]:
    def steps(node: ast.expr) -> list[_Step]:
        match node:
            case ast.Name():
                return [(True, node.id)]
            case ast.Attribute():
                return [*steps(node.value), (True, node.attr)]
            case ast.Subscript():
                return [*steps(node.value), (False, ast.literal_eval(node.slice))]
        raise ValueError(name)

    try:
        return steps(ast.parse(name, mode="eval").body)
    except (SyntaxError, ValueError):
        raise JaxLogValueError(f'{name!r} is not a path such as "layers[0].w" or "params[\'b\']".') from None


def _get(node: Any, step: _Step) -> Any:
    is_attribute, key = step
    return getattr(node, key) if is_attribute else node[key]


def _follow(module: EditableModule, name: str) -> Any:
    node = module
    for step in _parse(name):
        try:
            node = _get(node, step)
        except (AttributeError, LookupError, TypeError) as error:
            raise JaxLogValueError(
                f"getparamnames lists {name!r}, but this {type(module).__name__} has no such path: {error!r}."
            ) from error
    return node


def _set(node: Any, steps: Sequence[_Step], value: Any) -> Any:
    """`node` with `value` at `steps`: itself, or a copy if it is immutable."""
    if isinstance(node, State) and (not steps or steps[0] == (True, "value")):
        StateDictManager(cell=node).assign_values({"cell": _set(node.value, steps[1:], value)})
        return node
    if not steps:
        return value
    (is_attribute, key), old = steps[0], _get(node, steps[0])
    if (new := _set(old, steps[1:], value)) is old:
        return node
    if isinstance(node, eqx.Module):
        return eqx.tree_at(lambda module: _get(module, steps[0]), node, new)
    if isinstance(node, tuple):
        items, fields = list(node), getattr(node, "_fields", ())
        items[fields.index(key) if is_attribute else key] = new
        return type(node)(*items) if fields else tuple(items)
    if is_attribute:
        setattr(node, key, new)
    else:
        node[key] = new
    return node
