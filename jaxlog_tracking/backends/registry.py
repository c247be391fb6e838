"""From the `backend` argument and the environment to `Backend` objects."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import TypeAlias

from jaxlog_tracking.backends.base import Backend
from jaxlog_tracking.errors import JaxLogImportError, JaxLogTypeError, JaxLogValueError, Once, listed, suggest

BackendArgument: TypeAlias = str | Backend | Sequence[str | Backend]

ENTRY_POINT_GROUP = "jaxlog_tracking.backends"
# Azure Pipelines, Jenkins, TeamCity, AWS CodeBuild, Bamboo and GoCD, which may not set `CI`.
CI_VARIABLES = (
    "TF_BUILD",
    "JENKINS_URL",
    "TEAMCITY_VERSION",
    "CODEBUILD_BUILD_ID",
    "bamboo_buildKey",
    "GO_PIPELINE_NAME",
)

_BUILT_IN = {
    "console": "jaxlog_tracking.backends.console:ConsoleBackend",
    "mlflow": "jaxlog_tracking.backends.mlflow:MLflowBackend",
    "tensorboard": "jaxlog_tracking.backends.tensorboard:TensorBoardBackend",
    "wandb": "jaxlog_tracking.backends.wandb:WandbBackend",
}


def resolve_backends(backend: BackendArgument, notify: Callable[[str], None]) -> list[Backend] | None:
    """The backends to start: an empty list for the run folder alone, and `None` for `"none"`."""
    asked = list(backend) if isinstance(backend, list | tuple) else [backend]
    for item in asked:
        if not isinstance(item, str | Backend):
            is_class = isinstance(item, type) and issubclass(item, Backend)
            fix = "Pass an instance, not the class." if is_class else "Subclass Backend for one of your own."
            raise JaxLogTypeError(
                f"backend takes a name, a Backend or a list of them, and got {item!r}. {fix}"
            )
    forced = [name.strip() for name in os.environ.get("JAXLOG_BACKEND", "").split(",") if name.strip()]
    if forced:
        # An object of the named kind keeps its options.
        objects = {backend_name(item): item for item in asked if isinstance(item, Backend)}
        asked = [objects.get(name, name) for name in forced]
    if asked and all(item == "none" for item in asked):
        return None
    unique = {
        item if isinstance(item, str) else id(item): item for item in asked if item not in ("csv", "none")
    }
    backends = [item if isinstance(item, Backend) else make_backend(str(item)) for item in unique.values()]
    if forced or not _in_ci():
        return backends
    reasons = [one.reason_to_skip_in_ci() for one in backends]
    tell_once = Once(notify)
    for reason in filter(None, reasons):
        tell_once(reason)
    return [one for one, reason in zip(backends, reasons, strict=True) if not reason]


def make_backend(name: str) -> Backend:
    """The backend with a built-in name, an entry point's name, or a name of the form `module:Class`."""
    target = _BUILT_IN.get(name) or _plugins().get(name) or (name if ":" in name else None)
    if target is None:
        names = sorted({"csv", "none", *_BUILT_IN, *_plugins()})
        raise JaxLogValueError(
            f"Unknown backend {name!r}.{suggest(name, names)} The backends are: {listed(names, len(names), str)}."
        )
    try:
        factory = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise JaxLogImportError(f"Cannot load the backend {name!r} from {target}: {error}") from error
    backend = factory() if callable(factory) else factory
    if not isinstance(backend, Backend):
        raise JaxLogTypeError(f"The backend {name!r} ({target}) gave {backend!r}, which is not a Backend.")
    vars(backend)["_registered_as"] = name
    return backend


def backend_name(backend: Backend) -> str:
    """The backend's name in `run.json` and in messages, which `make_backend` also takes."""
    if "_registered_as" in vars(backend):
        return str(vars(backend)["_registered_as"])
    targets = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(backend).__mro__]
    names = {target: name for name, target in (_plugins() | _BUILT_IN).items()}
    return next((names[target] for target in targets if target in names), targets[0])


def _plugins() -> dict[str, str]:
    return {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINT_GROUP)}


def _in_ci() -> bool:
    """`CI` decides if it is set, so that `CI=false` is a way out on any service."""
    if flag := os.environ.get("CI", "").strip().lower():
        return flag not in ("0", "false", "no", "off")
    return any(os.environ.get(name) for name in CI_VARIABLES)
