"""Equinox's own while loops, on which Diffrax and Optimistix are built.

Under `vmap` they run the body in all lanes until the last one is done, and discard the surplus themselves.
"""

from typing import Any

from jax.extend import core


def lane_predicate(jaxpr: core.Jaxpr) -> Any:
    """If `jaxpr` is one step of such a loop: the variable that says whether this lane is still running."""
    predicate: Any = None
    latest_test = None
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name == "select_if_vmap":  # the kinds "lax" and "checkpointed"
            predicate = eqn.invars[0]
        elif name == "unvmap_any":
            latest_test = eqn.invars[0]
        elif name == "nonbatchable" and "internal.while_loop" in eqn.params["msg"]:  # the kind "bounded"
            predicate = latest_test
    # Once vmap has been applied, there is no longer one lane to speak of.
    return None if predicate is None or predicate.aval.shape else predicate
