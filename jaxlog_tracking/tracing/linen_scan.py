"""Flax Linen's `nn.scan`, on which `nn.RNN` and `nn.remat_scan` are built.

Before the loop, it traces the body once to find what is constant, and runs all that does not depend on the
loop. A marker in that trial either counts once too often or makes Flax refuse the scan. Flax has no hook
for it, and only a change of collector keeps JAX from reusing the trial's traces in the loop.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jaxlog_tracking.tracing.context import is_collecting, no_collector


def install() -> None:
    if (module := sys.modules.get("flax.core.axes_scan")) is not None:
        _wrap_scan(module)


@functools.cache
def _wrap_scan(module: ModuleType) -> None:
    plain = module.scan

    @functools.wraps(plain)
    def scan(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return plain(_silent_in_the_trial(fn) if is_collecting() else fn, *args, **kwargs)

    vars(module)["scan"] = scan


def _silent_in_the_trial(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def body(*args: Any) -> Any:
        if not sys._getframe(1).f_locals.get("init_mode"):
            return fn(*args)
        with no_collector():
            return fn(*args)

    return body
