"""Names for array types."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Feed: TypeAlias = Mapping[str, Array]
Shape: TypeAlias = tuple[int, ...]
