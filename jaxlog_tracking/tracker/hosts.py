"""Several processes under `jax.distributed`."""

import pickle
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def is_distributed() -> bool:
    """Asking for the process count before `jax.distributed.initialize` would make that call fail."""
    return bool(jax.distributed.is_initialized()) and jax.process_count() > 1


def from_process_0(value: T) -> T:
    """A collective: every process calls it, in the same order."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(data.size)))
    # A power of two, so that results of a similar size share a compilation.
    padded = np.resize(data, 1 << size.bit_length())
    shared: T = pickle.loads(
        np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)[:size].tobytes()
    )
    return shared
