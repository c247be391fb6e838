"""What the tree walk has to know about other libraries' nodes, without importing them."""

import re

from jaxlog_tracking.tree.keys import entry_name

# `inner_state`, `inner_states`, `base_optimizer_state` and so on hold other transformations' states.
# `fast` is no copy either: in `LookaheadParams` it is the model that trains.
_OPTAX_OWN_VALUES = re.compile(r".*_states?|fast")


def _defined_in(node: object, package: str) -> bool:
    return type(node).__module__.partition(".")[0] == package


def holds_copy(node: object, entry: object) -> bool:
    """Whether this child of `node` is something that Optax shaped like the model, such as Adam's `mu`."""
    return _defined_in(node, "optax") and not _OPTAX_OWN_VALUES.fullmatch(entry_name(entry))


def child_name(node: object, entry: object) -> str:
    """What this child of `node` adds to a key; empty if it adds nothing."""
    if getattr(type(node), "_adds_no_key", False):  # a state cell
        return ""
    return entry_name(entry)
