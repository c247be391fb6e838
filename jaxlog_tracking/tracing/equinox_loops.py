"""Equinox's own while loops, on which Diffrax and Optimistix are built."""

from typing import Any

from jax.extend import core


def lane_predicate(jaxpr: core.Jaxpr) -> Any:
    """If `jaxpr` decides whether such a loop goes on: the variable that says so for one lane of a `vmap`.

    These loops run the body in all lanes until the last is done, and discard the surplus themselves.
    """
    predicate = None
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "unvmap_any":
            predicate = eqn.invars[0]
        elif eqn.primitive.name == "nonbatchable" and "internal.while_loop" in eqn.params["msg"]:
            return predicate
    return None
