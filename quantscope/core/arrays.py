"""Names for array types, and broadcasting along a channel axis."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = Mapping[str, Array]
Shape: TypeAlias = tuple[int, ...]


def along(values: Array, axis: int | None, rank: int) -> Array:
    """One value a channel, shaped to broadcast against a tensor."""
    return values.reshape([-1 if other == axis else 1 for other in range(rank)])
