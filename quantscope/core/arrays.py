"""Names for array types, and small things that many do with an array."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = Mapping[str, Array]
Shape: TypeAlias = tuple[int, ...]


def along(values: Array, axis: int | None, rank: int) -> Array:
    """One value a channel, shaped to broadcast against a tensor."""
    return values.reshape([-1 if other == axis else 1 for other in range(rank)])


def other_axes(axis: int | None, rank: int) -> tuple[int, ...]:
    """Those to reduce over for one value a channel. Without a channel axis, all."""
    return tuple(other for other in range(rank) if other != axis)


def finite_peak(values: Array) -> float:
    """The largest finite magnitude, or 0 if there is none."""
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
