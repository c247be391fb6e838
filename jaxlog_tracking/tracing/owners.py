"""Gives each recorded value its key, which begins with the path of the module that was given as `at`.

Inside a trace, a module does not know its own path in the model, so the path is found from its arrays:

- `describe_owner` picks a few of the module's arrays when the value is recorded.
- `followed_to_inputs` follows them back through each jaxpr, past casts and the like, to the inputs they come from.
- `_Arguments` finds the node that holds those inputs among the collected function's arguments.

`keyed_values` then joins scopes, path and name into the key, and merges the records that share one.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax.extend import core

from jaxlog_tracking.buffers.select import Marked
from jaxlog_tracking.errors import JaxLogValueError, JaxLogWarning
from jaxlog_tracking.tracing.hooks import AnyJaxpr, called_jaxpr, kind_of, opened, scan_layout
from jaxlog_tracking.tracing.primitives import Owner, Recorded
from jaxlog_tracking.tracing.turns import Timed, timing_of
from jaxlog_tracking.tree.boundary import is_array
from jaxlog_tracking.tree.keys import children, join
from jaxlog_tracking.tree.libraries import child_name

# Primitives whose result still stands for their first operand: it is cast, moved, vmapped, or has an update added.
CASTS = {"convert_element_type", "reduce_precision", "stop_gradient", "copy", "name", "jaxlog_record_grad"}
MOVES = {"broadcast_in_dim", "transpose", "pvary", "reshard", "sharding_constraint", "all_gather"}
_SAME_ARRAY = CASTS | MOVES | {"add", "sub"}
# Primitives whose n-th result stands for their n-th operand.
SAME_ARRAYS = {"device_put", "optimization_barrier", "nonbatchable", "nondifferentiable_backward"}
CALLS = {
    "jit",
    "remat2",
    "remat3",
    "eval_jaxpr",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "shard_map",
}


class Origin(NamedTuple):
    """The input of a jaxpr that an array stands for.

    Under `grad`, a scan may output one copy of a constant for each iteration, for the backward pass to scan over.
    `copies` is the number of leading axes that came about like that, and must not be taken for stacks of layers.
    """

    position: int
    copies: int = 0


_ORIGINS: WeakKeyDictionary[core.Jaxpr, dict[core.Var, Origin]] = WeakKeyDictionary()

# One array is not enough to recognise a module by, since it may be tied to another module's, or computed from others.
_ARRAYS_TO_FOLLOW = 4


def describe_owner(module: object) -> tuple[Owner, list[Any]]:
    """The `Owner` for a module, and the arrays into which its positions are indices."""
    pairs = [pair for pair in jax.tree.leaves_with_path(module) if is_array(pair[1])]
    pairs = sorted(pairs, key=lambda pair: len(pair[0]))[:_ARRAYS_TO_FOLLOW]
    arrays = tuple((path, position) for position, (path, _) in enumerate(pairs))
    return Owner(own_class(module), arrays), [array for _, array in pairs]


def own_class(module: object) -> type:
    """The module's class, and not the subclass that `probe` gives its copy."""
    cls: type = vars(type(module)).get("_unprobed_class", type(module))
    return cls


def _origin(jaxpr: core.Jaxpr, atom: core.Var | core.Literal) -> Origin | None:
    """The input that a variable of the jaxpr stands for, if any. One pass finds it for all variables."""
    if jaxpr not in _ORIGINS:
        known = {var: Origin(position) for position, var in enumerate(jaxpr.invars)}
        for eqn in jaxpr.eqns:
            of_operands = [None if isinstance(x, core.Literal) else known.get(x) for x in eqn.invars]
            for index, var in enumerate(eqn.outvars if any(of_operands) else ()):
                agreed = {step and _through(step, of_operands) for step in _operands_behind(eqn, index)}
                if len(agreed) == 1 and (found := agreed.pop()) is not None:
                    known[var] = found
        _ORIGINS[jaxpr] = known
    return None if isinstance(atom, core.Literal) else _ORIGINS[jaxpr].get(atom)


def _through(step: Origin, of_operands: Sequence[Origin | None]) -> Origin | None:
    """From an origin among an equation's operands to the origin of that operand among the jaxpr's inputs."""
    earlier = of_operands[step.position]
    return earlier and Origin(earlier.position, earlier.copies + step.copies)


def followed_to_inputs(record: Recorded, jaxpr: core.Jaxpr, eqn: core.JaxprEqn) -> Recorded:
    """The record, with its owner's positions translated from the equation's operands to the jaxpr's inputs."""
    owner = record.spec.owner
    if owner is None:
        return record
    origins = [_origin(jaxpr, atom) for atom in eqn.invars]
    copies = max((found.copies for _, at in owner.arrays if (found := origins[at])), default=0)
    record = record.without_stacks(min(copies, len(owner.stacks)))
    positions = [None if found is None else found.position for found in origins]
    return record.moved(positions.__getitem__)


def keeps_its_place(body: core.Jaxpr, carry: range, position: int) -> bool:
    """False if a loop's body moves another of its inputs into this position of the carry, as in a swap."""
    return position not in carry or _behind(body, position - carry.start) in (Origin(position), None)


def _behind(jaxpr: AnyJaxpr, index: int) -> Origin | None:
    """The input that the jaxpr's output `index` stands for."""
    return _origin(opened(jaxpr), opened(jaxpr).outvars[index])


def operand_behind(eqn: core.JaxprEqn, index: int) -> int | None:
    """The position of the one operand that output `index` stands for, if there is one."""
    found = set(_operands_behind(eqn, index))
    return origin.position if len(found) == 1 and (origin := found.pop()) else None


def _operands_behind(eqn: core.JaxprEqn, index: int) -> list[Origin | None]:
    """The operands that the equation's output `index` may stand for. A branch or a select gives several."""
    name, params = kind_of(eqn), eqn.params
    if name in _SAME_ARRAY:
        return [Origin(0)]
    if name in SAME_ARRAYS:
        return [Origin(index)]
    if name in CALLS:
        return [_behind(called_jaxpr(params), index)]
    if name in ("select_n", "select_if_vmap"):
        return list(map(Origin, range(1, len(eqn.invars))))
    if name == "cond":
        inputs = [_behind(branch, index) for branch in params["branches"]]
        return [found and Origin(found.position + 1, found.copies) for found in inputs]
    if name == "while":
        body, start = opened(params["body_jaxpr"]), params["body_nconsts"]
        keeps = keeps_its_place(body, range(start, len(body.invars)), start + index)
        return [Origin(params["cond_nconsts"] + start + index)] if keeps else []
    if name == "scan":
        body, (consts, carries) = opened(params["jaxpr"]), scan_layout(params)
        if index < carries:
            keeps = keeps_its_place(body, range(consts, consts + carries), consts + index)
            return [Origin(consts + index)] if keeps else []
        found = _behind(body, index)
        if found and found.position < consts:
            return [Origin(found.position, found.copies + 1)]
        # Copies behind a scanned axis would not be leading axes.
        if found and found.position >= consts + carries and not found.copies:
            return [found]
    return []


@dataclass(frozen=True, eq=False)
class _Node:
    """A pytree node in one of the collected function's arguments, with the positions of the leaves below it."""

    node: Any
    path: str  # as Python would spell it
    leaves: range
    entry: Any = None
    parent: "_Node | None" = None

    def lineage(self) -> list["_Node"]:
        """From the argument down to this node."""
        return [*(self.parent.lineage() if self.parent else []), self]

    @property
    def name(self) -> str:
        return child_name(self.parent.node, self.entry) if self.parent else ""


class _Arguments:
    """The collected function's arguments, to look modules up in. Positions index the leaves of `(args, kwargs)`."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._leaves: list[_Node] = []
        named = [(f"args[{index}]", arg) for index, arg in enumerate(args)] + sorted(kwargs.items())
        for name, argument in named:
            # As in a logged tree, the elements of a plain tuple are keyed each from its own root.
            if type(argument) is tuple:
                for index, element in enumerate(argument):
                    self._visit(element, f"{name}[{index}]")
            else:
                self._visit(argument, name)

    def _visit(self, node: object, path: str, entry: object = None, parent: _Node | None = None) -> None:
        start = len(self._leaves)
        place = _Node(node, path, range(start, start + len(jax.tree.leaves(node))), entry, parent)
        if (pairs := children(node)) is None:
            self._leaves.append(place)
        for below, child in pairs or ():
            self._visit(child, f"{path}{below}", below, place)

    def find(self, owner: Owner) -> _Node | None:
        """The node that has the owner's class, and one of its arrays in the same place."""
        for path, position in owner.arrays:
            lineage = self._leaves[position].lineage()
            depth = len(lineage) - len(path) - 1
            if (
                depth >= 0
                and own_class(lineage[depth].node) is owner.cls
                and tuple(place.entry for place in lineage[depth + 1 :]) == path
            ):
                return lineage[depth]
        return None

    def prefixes(self, owner: Owner, place: _Node, layers: tuple[int, ...]) -> Iterator[tuple[Any, str]]:
        """For each layer of the owner's stacks: its indices, and the start of its keys, such as `blocks/3`."""
        lineage = place.lineage()
        stacks = [
            self._stack(lineage, scanned, size) for scanned, size in zip(owner.stacks, layers, strict=True)
        ]
        for index in itertools.product(*map(range, layers)):
            parts = []
            for node in lineage:
                parts.append(node.name)
                parts += [str(i) for i, stack in zip(index, stacks, strict=True) if stack is node]
            yield index, join(*parts)

    def _stack(self, lineage: list[_Node], scanned: tuple[int, ...], size: int) -> _Node:
        """The node that is the stack of `size` layers, after whose name the layer's index goes in a key.

        First comes the outermost node in which every array has an axis of that size. The stack is the innermost
        node that still holds all the scanned arrays of that one.
        """

        def can_be_stacked(place: _Node) -> bool:
            leaves = [self._leaves[position].node for position in place.leaves]
            return all(size in leaf.shape for leaf in leaves if is_array(leaf) and leaf.ndim)

        largest = next(filter(can_be_stacked, lineage), lineage[-1])
        inside = [position for position in scanned if position in largest.leaves]
        return next(place for place in reversed(lineage) if all(at in place.leaves for at in inside))


@dataclass(frozen=True)
class _Keyed:
    """A record, the module that it belongs to, and that module's index in the stacks of layers."""

    record: Recorded
    place: _Node | None = None
    layer: tuple[int, ...] = ()

    def own_record(self) -> Recorded:
        """The record of this layer alone."""
        if not self.layer:
            return self.record
        return self.record.map(lambda partial: partial.map(lambda array: array[self.layer]))


def keyed_values(
    records: Sequence[Recorded], args: Sequence[Any], kwargs: dict[str, Any], wanted: Callable[[str], bool]
) -> list[Timed]:
    """One marked value for each key that the records give and that is `wanted`."""
    arguments = functools.cache(lambda: _Arguments(args, kwargs))
    groups: dict[str, list[_Keyed]] = {}
    for record in records:
        for key, keyed in _keys(record, arguments):
            if wanted(key):
                groups.setdefault(key, []).append(keyed)
    values = [
        Timed(max(timing_of(keyed.record, keyed.layer) for keyed in group), _marked(key, group))
        for key, group in groups.items()
    ]
    _warn_of_lost_owners(groups)
    return values


def without_recomputations(records: Sequence[Recorded]) -> list[Recorded]:
    """The records without those that a backward pass repeats, as under `jax.checkpoint`. They would count twice."""
    specs = [record.spec for record in records if not record.spec.backward]
    # The backward pass may have been started outside the outer scopes.
    forward = {
        (spec.site, spec.part_of, spec.scopes[i:]) for spec in specs for i in range(len(spec.scopes) + 1)
    }
    return [
        r
        for r in records
        if not (r.spec.backward and (r.spec.site, r.spec.part_of, r.spec.scopes) in forward)
    ]


def _keys(record: Recorded, arguments: Callable[[], _Arguments]) -> Iterator[tuple[str, _Keyed]]:
    """A record's keys: one, or one for each layer. A module that is not found goes by the name of its class."""
    spec, owner = record.spec, record.spec.owner
    if owner is None:
        # A `scope` applies to `record`, and not to `tracker.write`.
        yield spec.name if spec.part_of else join(*spec.scopes, spec.name), _Keyed(record)
        return
    layers = record.layers
    place = arguments().find(owner)
    if place is None:
        yield join(*spec.scopes, owner.cls.__name__, spec.name), _Keyed(record.without_stacks(len(layers)))
        return
    for index, prefix in arguments().prefixes(owner, place, layers):
        yield join(*spec.scopes, prefix, spec.name), _Keyed(record, place, index)


def _marked(key: str, group: list[_Keyed]) -> Marked:
    """The records of one key, checked against each other and merged."""
    for keyed in group:
        _check(key, group[0], keyed)
    _check_owners(key, group)
    record, *others = [keyed.own_record() for keyed in group]
    if others or record.value is None:
        record = functools.reduce(Recorded.merged, map(Recorded.measured, others), record.measured())
    return record.marked(key)


def _check(key: str, first: _Keyed, keyed: _Keyed) -> None:
    a, b = first.record.spec, keyed.record.spec
    if b.problem is not None:
        raise type(b.problem)(f"{b.site}: {b.problem}")
    keyed.record.check_axes(key)
    if a.reduce != b.reduce:
        raise JaxLogValueError(
            f"{key!r} is recorded with reduce={a.reduce!r} by {a.site} and with reduce={b.reduce!r} by "
            f"{b.site}. Use one reducer, the same tuple of reducers in both, or two names."
        )
    if _split_of(first.record) != _split_of(keyed.record):
        raise JaxLogValueError(
            f"{key!r} is {_split_of(first.record)} by {a.site} and {_split_of(keyed.record)} by {b.site}. "
            "Split both alike, or use two names."
        )


def _split_of(record: Recorded) -> str:
    if record.spec.split is None:
        return "not split"
    if record.value is None:
        return f"split in {next(iter(record.partials.values())).shape[-1]}"
    return f"split in {record.value.shape[record.spec.split]}"


def _check_owners(key: str, group: list[_Keyed]) -> None:
    paths = list(dict.fromkeys(keyed.place.path for keyed in group if keyed.place))
    if len(paths) > 1:
        raise JaxLogValueError(
            f"The modules {paths[0]} and {paths[1]} both record the key {key!r}. Pass them in one dict, as "
            "in {'generator': generator, 'critic': critic}, or call each under its own `with scope(...)`."
        )


def _warn_of_lost_owners(groups: dict[str, list[_Keyed]]) -> None:
    lost = {
        owner.cls: (key, keyed.record.spec.site)
        for key, group in groups.items()
        for keyed in group
        if keyed.place is None and (owner := keyed.record.spec.owner) is not None
    }
    for cls, (key, site) in lost.items():
        warnings.warn(
            f"The {cls.__name__} given to {site} has no array that comes from an argument of the collected "
            f"function, so its key is {key!r}. Pass the model as an argument, or use scope in place of at=.",
            JaxLogWarning,
            stacklevel=2,
        )
