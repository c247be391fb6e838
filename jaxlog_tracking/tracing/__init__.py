"""Logging from inside compiled code.

`record` binds a marker. A collector traces its function and evaluates the jaxpr again, turning each marker
into an output. Loops and branches give up their markers earlier than that: `early.py` says why.
"""

from jaxlog_tracking.tracing.callback import debug_callback
from jaxlog_tracking.tracing.collector import collect
from jaxlog_tracking.tracing.context import scope
from jaxlog_tracking.tracing.recording import record, record_grad

__all__ = ["collect", "debug_callback", "record", "record_grad", "scope"]
