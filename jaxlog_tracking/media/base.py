"""`Media`, the interface of a value that is not a number, and what its types share."""

import abc
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError

# Resizing and low precision carry a pixel or a sample a little outside its range.
RANGE_TOLERANCE = 0.01
_TYPES: dict[str, type["Media"]] = {}


class Media(abc.ABC):
    """A kind of value that `tracker.write` stores beside the numbers. Defining a subclass is all it takes.

    A backend that does not list the type in its `accepted_media` gets the value's `fallback_media()`. A process that
    has not defined the class, such as `jaxlog sync`, skips its values with a warning.

    Attributes:
        media_type: The name under which `media.jsonl` lists values of this class.
        file_suffix: If a value has a file of its own: how that file's name ends, such as `".png"`.

    Examples:
        >>> from jaxlog_tracking import JaxLogTracker, Text, read_run
        >>> class Molecule(Media):
        ...     media_type = "molecule"
        ...     def __init__(self, smiles):
        ...         self.smiles = smiles
        ...     def to_fields(self):
        ...         return {"smiles": self.smiles}
        ...     @classmethod
        ...     def from_fields(cls, fields):
        ...         return cls(fields["smiles"])
        ...     def fallback_media(self):
        ...         return Text(self.smiles)
        >>> with JaxLogTracker("tensorboard", name="molecules") as tracker:
        ...     tracker.write({"best": Molecule("CCO")})
        >>> [molecule.smiles for _, molecule in read_run(tracker.dir).media("best")]
        ['CCO']
    """

    media_type: ClassVar[str]
    file_suffix: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "media_type" in vars(cls):
            if _TYPES.get(cls.media_type, cls).__qualname__ != cls.__qualname__:
                owner = _TYPES[cls.media_type].__name__
                raise JaxLogValueError(
                    f"The media_type {cls.media_type!r} belongs to {owner}. Choose another."
                )
            _TYPES[cls.media_type] = cls

    @abc.abstractmethod
    def to_fields(self) -> dict[str, Any]:
        """What to store, as JSON values. The field `"file"` may hold bytes, which become a file in `media/`."""

    @classmethod
    @abc.abstractmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Media":
        """The value that gave these fields."""

    def fallback_media(self) -> "Media | None":
        """A `Histogram`, `Image` or `Text` for a backend that does not know this type. With `None`, it is skipped."""
        return None


def media_types() -> Mapping[str, type[Media]]:
    """The types that this process has defined, by name."""
    return _TYPES


def real_array(data: object, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise JaxLogTypeError(
            f"{what} must be an array of real numbers, outside jit and other traces, and is a "
            f"{type(data).__name__}: {str(error).splitlines()[0]}"
        ) from error
    # This admits bfloat16 and the other types that JAX adds to NumPy.
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise JaxLogTypeError(
            f"{what} must be real numbers, and is a {type(data).__name__} of {array.dtype}."
        )
    return array


def bounded_array(data: object, what: str, limit: int) -> NDArray[Any]:
    """`real_array` for at most `limit` values. An array that is too large is not fetched from its device."""
    parts = data if isinstance(data, list | tuple) else [data]
    size = len(parts) * math.prod(getattr(parts[0], "shape", ())) if parts else 0
    if size > limit or (size := (array := real_array(data, what)).size) > limit:
        raise JaxLogValueError(f"{what} may hold {limit:,} values, and hold {size:,}. Pass a part of them.")
    return array
