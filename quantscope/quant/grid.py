"""From a range of real values to a scale and zero point, under a target's rules."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from quantscope.core import Array, Encoding, NumberFormat
from quantscope.targets.profile import Target

_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Grid:
    """The integers available to a tensor.

    With q_min and q_max the ends of the type, and the range [low, high] stretched to hold zero:

        asymmetric:  scale = (high - low) / (q_max - q_min)     zero_point = round(q_min - low / scale)
        symmetric:   scale = max(-low, high) / q_max            zero_point = 0

    An unsigned symmetric grid with negative values has its zero point in the middle.
    """

    format: NumberFormat
    symmetric: bool
    power_of_two: bool = False

    @classmethod
    def for_activations(cls, target: Target, format: NumberFormat, has_negatives: bool) -> Self:
        rule = target.activation_rule(format)
        signed = has_negatives if rule.signed == "auto" else rule.signed
        return cls(replace(format, signed=signed), rule.symmetric, target.power_of_two_scales)

    @classmethod
    def for_weights(cls, target: Target, format: NumberFormat) -> Self:
        return cls(replace(format, signed=True), symmetric=True, power_of_two=target.power_of_two_scales)

    def parameters(self, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
        """Scales and zero points for ranges. An empty range, which any scale encodes, is taken as [0, 1]."""
        low, high = np.minimum(low, 0.0, dtype=np.float64), np.maximum(high, 0.0, dtype=np.float64)
        high = np.where(low == high, 1.0, high)
        first, last = self.format.code_range
        if not self.symmetric:
            scale = self.round_scale((high - low) / (last - first))
            return scale, np.clip(np.rint(first - low / scale), first, last)
        zero_point = np.where((low < 0) & (not self.format.signed), (last + 1) // 2, 0)
        return self.round_scale(np.maximum(-low, high) / (last - zero_point)), zero_point

    def encode(self, low: ArrayLike, high: ArrayLike, axis: int | None = None) -> Encoding:
        return Encoding.in_format(self.format, *self.parameters(low, high), axis)

    def round_scale(self, scale: Array) -> Array:
        """The scale as float32 or a power of two, and such that every code stands for a finite float32."""
        steps = 2 ** (self.format.bits - (self.symmetric and self.format.signed))
        largest = float(_FLOAT32.max) / steps
        if self.power_of_two:
            exponent = np.ceil(np.log2(np.maximum(scale, _FLOAT32.tiny)))
            return np.asarray(np.exp2(np.minimum(exponent, np.floor(np.log2(largest)) - 1)))
        return np.asarray(np.clip(scale, _FLOAT32.tiny, largest), np.float32).astype(np.float64)
