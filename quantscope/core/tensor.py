"""What a run delivers: tensors as the hardware holds them, whether from an engine or from a device's dump."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from quantscope.core.arrays import Array
from quantscope.core.encoding import Encoding, plain_encoding


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array of codes with their encoding. Plain integers and booleans, such as indices, have none."""

    codes: Array
    encoding: Encoding | None

    @classmethod
    def of(cls, codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> Self:
        """Codes that stand for `(codes - zero_point) * scale`. With a scale for each channel, give their `axis`."""
        values = np.asarray(codes)
        if np.any(np.asarray(zero_point) % 1):
            raise ValueError("a zero point must be a whole number")
        if values.dtype.kind == "f" and np.any(np.asarray(scale) != 1):
            raise ValueError(f"codes are integers, not {values.dtype}")
        encoding = Encoding.of(values.dtype, scale, zero_point, axis)
        if encoding.axis is None:
            return cls(values, encoding)
        if not -values.ndim <= encoding.axis < values.ndim or values.shape[encoding.axis] != encoding.scale.size:
            raise ValueError(f"{encoding.scale.size} scales do not fit axis {axis} of {list(values.shape)}")
        return cls(values, replace(encoding, axis=encoding.axis % values.ndim))

    @classmethod
    def plain(cls, values: Array) -> Self:
        """Values that stand for themselves."""
        return cls(values, plain_encoding(values.dtype) if values.dtype.kind == "f" else None)

    def transposed(self, order: Sequence[int]) -> Self:
        encoding = self.encoding
        if encoding and encoding.axis is not None:
            encoding = replace(encoding, axis=list(order).index(encoding.axis))
        if encoding and encoding.blocks:
            scale, zero_point = (part.transpose(order).copy() for part in (encoding.scale, encoding.zero_point))
            encoding = replace(encoding, scale=scale, zero_point=zero_point)
        return replace(self, codes=np.ascontiguousarray(self.codes.transpose(order)), encoding=encoding)

    def dequantize(self) -> Array:
        """Real values in float64; plain integers as they are."""
        return self.codes if self.encoding is None else self.encoding.dequantize(self.codes)

    def as_operand(self) -> Array:
        """The values as a float graph takes them: float32, or plain integers as they are."""
        if self.encoding is None:
            return self.codes
        scale, zero_point = self.encoding.broadcast(self.codes.ndim)
        with np.errstate(over="ignore"):
            if self.codes.itemsize > 2 or not np.array_equal(scale, scale.astype(np.float32)):
                return self.dequantize().astype(np.float32)
            # The same values, since the difference is exact and the product is rounded once, in half the memory.
            values = self.codes.astype(np.float32)
            values -= zero_point.astype(np.float32)
            values *= scale.astype(np.float32)
            return values


@dataclass(frozen=True)
class Frame:
    """One sample's tensors from one run, by ONNX tensor name and in the ONNX layout.

    `nonfinite` counts NaN and infinite elements in tensors that are not handed over as they were computed:
    a layer's inner tensors, and an output before it is rounded to integers. Zero counts may be left out.
    `overflows` counts accumulators that overflowed, by layer name.
    """

    tensors: Mapping[str, Tensor]
    nonfinite: Mapping[str, int] = field(default_factory=dict)
    overflows: Mapping[str, int] = field(default_factory=dict)
