import jax
import numpy as np

from jaxlog_tracking import collect


def is_on(flag):
    return getattr(jax.config, flag, False)


def totals(fn, *args, **kwargs):
    """`{key: (value, weight)}` of what `fn` records, compiled."""
    logs = jax.jit(lambda: collect(fn)(*args, **kwargs)[1])()
    return {key: (np.asarray(log.data).item(), np.asarray(log.weight).item()) for key, log in logs.items()}


def values(fn, *args, **kwargs):
    return {key: value for key, (value, _) in totals(fn, *args, **kwargs).items()}


def compiled_text(fn, *args):
    """The optimised program, without names and source locations."""
    lines = jax.jit(fn).lower(*args).compile().as_text().splitlines()
    return sorted(line.split(" = ")[1].split("(")[0] for line in lines if " = " in line)
