"""The precisions that a scheme can ask for."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from quantscope.core.formats import BF16, FP16, FP32, INT4, INT8, INT16, NumberFormat

PrecisionName: TypeAlias = Literal["w4a8", "w4a16", "int8", "w8a16", "int16", "fp16", "amp", "bf16", "fp32"]


@dataclass(frozen=True)
class Precision:
    """A layer's number formats. With `rounds_inside`, every node's result is rounded, not just the layer's."""

    weights: NumberFormat
    activations: NumberFormat
    rounds_inside: bool = False

    @staticmethod
    def named(name: PrecisionName) -> "Precision":
        return PRECISIONS[name]

    @property
    def is_integer(self) -> bool:
        return self.activations.is_integer

    @property
    def name(self) -> str:
        if self.activations == FP16 and not self.rounds_inside:
            return "amp"
        if self.weights == self.activations or self.activations.is_half:
            return self.activations.name
        return f"w{self.weights.bits}a{self.activations.bits}"


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision(INT4, INT8),
        Precision(INT4, INT16),
        Precision(INT8, INT8),
        Precision(INT8, INT16),
        Precision(INT16, INT16),
        Precision(FP16, FP16, rounds_inside=True),
        Precision(FP16, FP16),
        Precision(BF16, BF16, rounds_inside=True),
        Precision(FP32, FP32),
    )
}
# The closest substitutes for each precision, best first.
SUBSTITUTES: dict[str, tuple[PrecisionName, ...]] = {
    "w4a8": ("int8", "w4a16", "w8a16", "int16", "amp", "fp16", "bf16", "fp32"),
    "w4a16": ("w8a16", "w4a8", "int16", "int8", "amp", "fp16", "bf16", "fp32"),
    "int8": ("w8a16", "int16", "amp", "fp16", "bf16", "fp32", "w4a8", "w4a16"),
    "w16a8": ("int16", "int8", "w8a16", "amp", "fp16", "bf16", "fp32", "w4a8", "w4a16"),
    "w8a16": ("int16", "int8", "amp", "fp16", "bf16", "fp32", "w4a16", "w4a8"),
    "int16": ("w8a16", "amp", "fp16", "bf16", "int8", "fp32", "w4a16", "w4a8"),
    "fp16": ("amp", "bf16", "int16", "w8a16", "fp32", "int8", "w4a16", "w4a8"),
    "amp": ("fp16", "bf16", "int16", "w8a16", "fp32", "int8", "w4a16", "w4a8"),
    "bf16": ("amp", "fp16", "int16", "w8a16", "fp32", "int8", "w4a16", "w4a8"),
    "fp32": ("amp", "fp16", "bf16", "int16", "w8a16", "int8", "w4a16", "w4a8"),
}
