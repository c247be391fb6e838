"""Follows some inputs of a traced function to its outputs, to tell a value that is handed on from one that is new."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import core

from jaxlog_tracking.tracing.hooks import AnyJaxpr, called_jaxpr, kind_of, opened
from jaxlog_tracking.tracing.owners import CALLS, CASTS, MOVES, SAME_ARRAYS

# The `id` of each input that a value may be. `None` stands for anything else.
Sources: TypeAlias = frozenset[int | None]
NEW: Sources = frozenset([None])


class Flow(NamedTuple):
    """Where the inputs go.

    Attributes:
        sources: Those of each output, by its `id`.
        read: The inputs from which something is computed.
    """

    sources: dict[int, Sources]
    read: set[int | None]

    def of(self, output: object) -> Sources:
        return self.sources.get(id(output), NEW)


class Traced(NamedTuple):
    """A function's jaxpr, with the arrays that it was evaluated on and those that it gave."""

    jaxpr: AnyJaxpr
    inputs: Sequence[Any]
    outputs: Sequence[Any]

    def follow(self, inputs: Iterable[object]) -> Flow:
        followed, read = set(map(id, inputs)), set[int | None]()
        given = [frozenset([id(x)]) if id(x) in followed else NEW for x in self.inputs]
        return Flow(dict(zip(map(id, self.outputs), _through(self.jaxpr, given, read), strict=True)), read)


OnTraced: TypeAlias = Callable[[Traced], object]


def _through(jaxpr: AnyJaxpr, inputs: Sequence[Sources], read: set[int | None]) -> list[Sources]:
    body = opened(jaxpr)
    known = dict(zip(body.invars, inputs, strict=False))

    def sources(atoms: Iterable[Any]) -> list[Sources]:
        return [NEW if isinstance(atom, core.Literal) else known.get(atom, NEW) for atom in atoms]

    for eqn in body.eqns:
        if set(operands := sources(eqn.invars)) - {NEW}:
            known.update(zip(eqn.outvars, _results(eqn, operands, read), strict=False))
    return sources(body.outvars)


def _results(eqn: core.JaxprEqn, operands: list[Sources], read: set[int | None]) -> Sequence[Sources]:
    """The sources of the equation's results, or nothing if they are new. A loop counts as one iteration."""
    name, params = kind_of(eqn), eqn.params
    if name in CASTS | MOVES | SAME_ARRAYS:
        return operands
    if name in CALLS or name == "scan":
        return _through(called_jaxpr(params), operands, read)
    if name == "while":
        test, body = params["cond_nconsts"], params["body_nconsts"]
        _through(params["cond_jaxpr"], operands[:test] + operands[test + body :], read)
        return _through(params["body_jaxpr"], operands[test:], read)
    if name not in ("cond", "select_n"):
        read.update(*operands)
        return ()
    read.update(operands[0])
    if name == "select_n":
        return [frozenset().union(*operands[1:])]
    branches = (_through(branch, operands[1:], read) for branch in params["branches"])
    return [frozenset().union(*options) for options in zip(*branches, strict=True)]
