"""The places where earlier releases kept their classes and functions.

A pickle names the module of each thing in it, so these modules go on resolving although their files are gone.
"""

import functools
import importlib
import sys
from types import ModuleType

# For each module that is gone, the module that has its public and pickled names now.
_MOVED = {
    "runs.parsing.table": "runs.first_release",
    "runs.read": "runs.reader",
    "runs.source": "runs.first_release",
    "runs.sweep": "analysis.sweep",
    "stateful.editable": "stateful.pure",
    "stateful.slots": "stateful.cells",
    "stateful.static": "tree.boundary",
    "stateful.trace": "stateful.cells",
    "stateful.walk": "stateful.discovery",
    "tracing.collector": "tracing.record",
    "tracing.context": "tracing.primitives",
    "tracing.recording": "tracing.record",
    "tree.optimizer_logs": "watching.optimizer",
    "tree.packed_log": "tree.log",
    "tree.values": "tree.walk",
    "tree.watch": "watching.arrays",
    "tree.watch_optimizer": "watching.optimizer",
}
_RENAMED = {("tree.optimizer_logs", "Plan"): "Watched"}


def _forward(module: str, name: str) -> object:
    # Tools that go through `sys.modules` ask each module for `__file__` and the like, which must not start JAX.
    if name.startswith("_"):
        raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"{__package__}.{_MOVED[module]}"), _RENAMED.get((module, name), name)
    )


def register_old_modules() -> None:
    """Make each old module importable. Nothing is imported until one of its names is asked for."""
    for old in _MOVED:
        module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = functools.partial(_forward, old)
