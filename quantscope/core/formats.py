"""The formats in which hardware holds numbers."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:  # configs name formats, and a mistake in one is reported before numpy loads
    import numpy as np

NumberKind: TypeAlias = Literal["int", "fp", "bf"]
Granularity: TypeAlias = Literal["tensor", "channel", "block"]
IntegerName: TypeAlias = Literal["int8", "int16"]
WeightIntegerName: TypeAlias = Literal["int4", "int8", "int16"]

_LARGEST_BF16 = (2 - 2.0**-7) * 2.0**127


@dataclass(frozen=True)
class NumberFormat:
    """A kind of number of some width. `granularity` says what shares one scale."""

    kind: NumberKind
    bits: int
    signed: bool = True
    granularity: Granularity = "tensor"

    @property
    def name(self) -> str:
        """As configs and reports spell it: without the sign and the granularity, which the target decides."""
        return f"{self.kind}{self.bits}"

    @property
    def is_integer(self) -> bool:
        return self.kind == "int"

    @property
    def is_narrow(self) -> bool:
        """Whether a target's narrow datapath takes it. Wider formats round too little to be worth tuning."""
        return self.bits <= INT8.bits

    @property
    def is_half(self) -> bool:
        """Whether it is a float that rounds the baseline's values."""
        return not self.is_integer and self.bits < FP32.bits

    @property
    def dtype(self) -> "np.dtype[Any]":
        """The smallest numpy type that holds its codes. Runtimes hand over no bf16 arrays, so those are float32."""
        import numpy as np

        if self.kind == "bf":
            return np.dtype(np.float32)
        size = next(size for size in (1, 2, 4, 8) if self.bits <= 8 * size)
        return np.dtype(f"{'f' if not self.is_integer else 'i' if self.signed else 'u'}{size}")

    @property
    def exact_dtype(self) -> "np.dtype[Any]":
        """Its type in an ONNX file, where numpy has none of its own for 4 bits or for bf16."""
        if self.bits == 8 * self.dtype.itemsize:
            return self.dtype
        import ml_dtypes
        import numpy as np

        name = "bfloat" if self.kind == "bf" else "int" if self.signed else "uint"
        scalar: type[np.generic] = getattr(ml_dtypes, f"{name}{self.bits}")
        return np.dtype(scalar)

    @property
    def code_range(self) -> tuple[float, float]:
        """The lowest and highest finite code."""
        if not self.is_integer:
            import numpy as np

            largest = _LARGEST_BF16 if self.kind == "bf" else float(np.finfo(self.dtype).max)
            return -largest, largest
        lowest = -(1 << self.bits - 1) if self.signed else 0
        return lowest, lowest + (1 << self.bits) - 1

    @property
    def nominal(self) -> "NumberFormat":
        """The row of `FORMATS` that a precision would name for it: the narrowest that is as wide, else the widest."""
        rows = [row for row in FORMATS.values() if row.kind == self.kind]
        return next((row for row in rows if row.bits >= self.bits), rows[-1])


INT4 = NumberFormat("int", 4)
INT8 = NumberFormat("int", 8)
INT16 = NumberFormat("int", 16)
FP16 = NumberFormat("fp", 16)
BF16 = NumberFormat("bf", 16)
FP32 = NumberFormat("fp", 32)
# What weights and activations can be planned in, each kind from narrow to wide.
FORMATS = {row.name: row for row in (INT4, INT8, INT16, FP16, BF16, FP32)}


@cache
def format_of(dtype: "np.dtype[Any]", granularity: Granularity = "tensor", width: int | None = None) -> NumberFormat:
    """Of codes in this numpy type. They have `width` bits, if not all of the type's."""
    kind: NumberKind = "int" if dtype.kind in "iu" else "bf" if width else "fp"
    return NumberFormat(kind, width or 8 * dtype.itemsize, dtype.kind != "u", granularity)
