"""How real values map to what the hardware holds."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantscope.core.arrays import Array
from quantscope.core.formats import NumberFormat, format_of


@dataclass(frozen=True)
class Blocks:
    """Runs of `size` elements that share a scale, along an axis of `length`. The last may be shorter."""

    size: int
    length: int


@dataclass(frozen=True, eq=False)
class Encoding:
    """A mapping from codes to real values: `real = (code - zero_point) * scale`, as in ONNX.

    `scale` (float64) and `zero_point` (int64) are 0-d, or 1-d along `axis`. A float encoding has scale 1 and
    zero point 0, so the same formula reads it. Build one with `Encoding.of`.

    Weights may have `blocks` along `axis`. Both then have the weights' shape, but for one entry a block on that axis.
    `width` is set where codes have fewer bits than `dtype`: 4 in a byte, or bf16's 16 in a float32.
    """

    dtype: np.dtype[Any]
    scale: Array
    zero_point: Array
    axis: int | None = None
    width: int | None = None
    blocks: Blocks | None = None

    @classmethod
    def of(
        cls,
        dtype: DTypeLike,
        scale: ArrayLike = 1.0,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        *,
        width: int | None = None,
        blocks: Blocks | None = None,
    ) -> Self:
        scales, zero_points = np.broadcast_arrays(np.asarray(scale, np.float64), np.asarray(zero_point, np.int64))
        if not np.all(np.isfinite(scales) & (scales > 0)):
            raise ValueError("a scale must be finite and above zero")
        if scales.size == 1:
            return cls(np.dtype(dtype), scales.reshape(()).copy(), zero_points.reshape(()).copy(), width=width)
        if (scales.ndim != 1 and not blocks) or axis is None:
            raise ValueError("several scales need one axis")
        return cls(np.dtype(dtype), scales.copy(), zero_points.copy(), axis, width, blocks)

    @classmethod
    def in_format(
        cls,
        format: NumberFormat,
        scale: ArrayLike = 1.0,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        blocks: Blocks | None = None,
    ) -> Self:
        width = None if format.bits == 8 * format.dtype.itemsize else format.bits
        return cls.of(format.dtype, scale, zero_point, axis, width=width, blocks=blocks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.scale.tobytes(), self.zero_point.tobytes(), self.axis, self.width, self.blocks

    @property
    def format(self) -> NumberFormat:
        return format_of(
            self.dtype, "block" if self.blocks else "tensor" if self.axis is None else "channel", self.width
        )

    @property
    def type_name(self) -> str:
        """Such as uint8, int4 or bfloat16."""
        return self.format.exact_dtype.name if self.width else self.dtype.name

    @property
    def is_integer(self) -> bool:
        return self.format.is_integer

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def code_range(self) -> tuple[float, float]:
        """The lowest and highest finite code."""
        return self.format.code_range

    @property
    def real_range(self) -> tuple[Array, Array]:
        """The lowest and highest value that a code can stand for, shaped like `scale`."""
        low, high = self.code_range
        return (float(low) - self.zero_point) * self.scale, (float(high) - self.zero_point) * self.scale

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """Scale and zero point, shaped to broadcast against a tensor of this rank."""
        if self.axis is None:
            return self.scale, self.zero_point
        if self.blocks:
            block_of = np.arange(self.blocks.length) // self.blocks.size
            zero_point = self.zero_point.take(block_of, self.axis) if self.zero_point.any() else np.zeros((), np.int64)
            return self.scale.take(block_of, self.axis), zero_point
        shape = [1] * rank
        shape[self.axis] = -1
        return self.scale.reshape(shape), self.zero_point.reshape(shape)

    def quantize(self, values: Array) -> Array:
        """Codes for `values`: ties go to even, integers saturate, floats overflow to infinity."""
        if not self.is_integer:
            with np.errstate(over="ignore"):
                codes = np.asarray(values).astype(self.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                return codes.astype(self.format.exact_dtype).astype(self.dtype) if self.width else codes
        if np.isnan(values).any():
            raise ValueError("NaN has no integer code")
        scale, zero_point = self.broadcast(values.ndim)
        # Dividing in float32, as QuantizeLinear does, settles near-ties its way. A bias needs more digits.
        working = np.float32 if self.bits <= 16 and values.dtype == np.float32 else np.float64
        low, high = self.code_range
        with np.errstate(over="ignore"):
            steps = np.asarray(values.astype(working, copy=False) / scale.astype(working))
        # In place, since weights may take gigabytes.
        np.rint(steps, out=steps)
        steps += zero_point.astype(working)
        # The largest int64 has no float64; the next float below it stays in range.
        ceiling = high if self.bits < 64 else np.nextafter(float(high), 0)
        return np.clip(steps, low, ceiling, out=steps).astype(self.dtype)

    def dequantize(self, codes: Array) -> Array:
        """Real values, in float64."""
        values = np.array(codes, np.float64)
        if self.is_integer or self != plain_encoding(self.dtype):
            scale, zero_point = self.broadcast(values.ndim)
            values -= zero_point
            values *= scale
        return values


@cache
def plain_encoding(dtype: np.dtype[Any]) -> Encoding:
    """Codes that stand for themselves."""
    return Encoding.of(dtype)


FP16 = Encoding.of(np.float16)
FP32 = Encoding.of(np.float32)
