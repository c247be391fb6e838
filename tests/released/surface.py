"""The public names, signatures and flags of the installed package, as JSON values.

`python -m tests.released.surface` prints them. Each release adds its output as `surface_<number>.json`.
"""

import contextlib
import importlib
import inspect
import io
import json
import re

MODULES = ("jaxlog_tracking", "jaxlog_tracking.stateful", "jaxlog_tracking.testing")
COMMANDS = ("show", "diagnose", "ls", "plot", "report", "compare", "sync")
_OPERATORS = ("__call__", "__enter__", "__exit__")


def parameters(function):
    """`[name, kind, default]` for each parameter. A default that is no plain value is only noted."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, default(one.default)] for one in found]


def describe(name, thing):
    """`{dotted name: parameters, or None for an attribute}` of a function, or of a class and its members."""
    if not inspect.isclass(thing):
        return {name: parameters(thing)}
    found = {name: None}
    for base in reversed(thing.__mro__):
        if base.__module__.startswith("jaxlog_tracking"):
            for member in (*inspect.get_annotations(base), *vars(base)):
                if not member.startswith("_") or member in ("__init__", *_OPERATORS):
                    value = getattr(thing, member, None)
                    found[f"{name}.{member}"] = (
                        parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
                    )
    return found


def flags(command):
    from jaxlog_tracking.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    options = printed.getvalue().partition("examples:")[0]
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", options)))


def surface():
    from jaxlog_tracking.tracker.phase import Phase

    names, classes = describe("Phase", Phase), {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            if not inspect.ismodule(thing):
                names |= describe(f"{module.__name__}.{name}", thing)
                classes[f"{module.__name__}:{name}"] = f"{thing.__module__}:{thing.__qualname__}"
    commands = {command: flags([command]) for command in COMMANDS}
    return {"names": names, "pickled_as": classes, "flags": {"": flags([]), **commands}}


if __name__ == "__main__":
    lines = [
        f'"{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in found.items())
        + "\n}"
        for part, found in surface().items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
