"""Experiment tracking for JAX.

Names are imported on first use, so that reading a run does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxlog_tracking.backends.base import Backend as Backend
    from jaxlog_tracking.backends.base import RunInfo as RunInfo
    from jaxlog_tracking.backends.console import ConsoleBackend as ConsoleBackend
    from jaxlog_tracking.backends.mlflow import MLflowBackend as MLflowBackend
    from jaxlog_tracking.backends.tensorboard import TensorBoardBackend as TensorBoardBackend
    from jaxlog_tracking.backends.wandb import WandbBackend as WandbBackend
    from jaxlog_tracking.buffers.aggregator import MetricAggregator as MetricAggregator
    from jaxlog_tracking.errors import JaxLogError as JaxLogError
    from jaxlog_tracking.errors import JaxLogWarning as JaxLogWarning
    from jaxlog_tracking.errors import NonFiniteError as NonFiniteError
    from jaxlog_tracking.rows import Histogram as Histogram
    from jaxlog_tracking.rows import Image as Image
    from jaxlog_tracking.rows import Row as Row
    from jaxlog_tracking.rows import Text as Text
    from jaxlog_tracking.runs.read import Run as Run
    from jaxlog_tracking.runs.read import read_run as read_run
    from jaxlog_tracking.tracing import collect as collect
    from jaxlog_tracking.tracing import debug_callback as debug_callback
    from jaxlog_tracking.tracing import record as record
    from jaxlog_tracking.tracing import record_grad as record_grad
    from jaxlog_tracking.tracing import scope as scope
    from jaxlog_tracking.tracker.tracker import JaxLogTracker as JaxLogTracker
    from jaxlog_tracking.tree.helpers import filter_logs as filter_logs
    from jaxlog_tracking.tree.helpers import list_of_logs as list_of_logs
    from jaxlog_tracking.tree.helpers import map_logs as map_logs
    from jaxlog_tracking.tree.helpers import merge_logs as merge_logs
    from jaxlog_tracking.tree.helpers import named_logs as named_logs
    from jaxlog_tracking.tree.helpers import prune_logs as prune_logs
    from jaxlog_tracking.tree.helpers import set_all_logs as set_all_logs
    from jaxlog_tracking.tree.log import Log as Log
    from jaxlog_tracking.tree.values import register_value as register_value
    from jaxlog_tracking.tree.watch import watch as watch
    from jaxlog_tracking.tree.watch_optimizer import watch_optimizer as watch_optimizer

_EXPORTS = {
    "backends.base": ("Backend", "RunInfo"),
    "backends.console": ("ConsoleBackend",),
    "backends.mlflow": ("MLflowBackend",),
    "backends.tensorboard": ("TensorBoardBackend",),
    "backends.wandb": ("WandbBackend",),
    "buffers.aggregator": ("MetricAggregator",),
    "errors": ("JaxLogError", "JaxLogWarning", "NonFiniteError"),
    "rows": ("Histogram", "Image", "Row", "Text"),
    "runs.read": ("Run", "read_run"),
    "tracing": ("collect", "debug_callback", "record", "record_grad", "scope"),
    "tracker.tracker": ("JaxLogTracker",),
    "tree.helpers": (
        "filter_logs",
        "list_of_logs",
        "map_logs",
        "merge_logs",
        "named_logs",
        "prune_logs",
        "set_all_logs",
    ),
    "tree.log": ("Log",),
    "tree.values": ("register_value",),
    "tree.watch": ("watch",),
    "tree.watch_optimizer": ("watch_optimizer",),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # Seen by a type checker, these would make every misspelt name valid.
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name in ("stateful", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
