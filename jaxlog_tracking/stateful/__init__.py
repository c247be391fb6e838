"""Compile, differentiate and log objects that keep their state in mutable cells."""

from jaxlog_tracking.stateful.cells import LogState, LongTermState, ParamState, ShortTermState, State
from jaxlog_tracking.stateful.editable import EditableModule
from jaxlog_tracking.stateful.manager import StateDictManager, visible_state_dict
from jaxlog_tracking.stateful.pure import PureFunction, get_pure_function, make_sibling
from jaxlog_tracking.stateful.slots import check_state_value_tree
from jaxlog_tracking.stateful.trace import StateTrace
from jaxlog_tracking.stateful.transforms import grad, jit
from jaxlog_tracking.stateful.walk import states

__all__ = [
    "EditableModule",
    "LogState",
    "LongTermState",
    "ParamState",
    "PureFunction",
    "ShortTermState",
    "State",
    "StateDictManager",
    "StateTrace",
    "check_state_value_tree",
    "get_pure_function",
    "grad",
    "jit",
    "make_sibling",
    "states",
    "visible_state_dict",
]
