"""The precisions that a scheme can ask for."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

PrecisionName: TypeAlias = Literal["int8", "w8a16", "int16", "fp16", "amp", "fp32"]
NumberType: TypeAlias = Literal["int8", "int16", "fp16", "fp32"]

BITS: dict[NumberType, int] = {"int8": 8, "int16": 16, "fp16": 16, "fp32": 32}
_TYPES: dict[PrecisionName, tuple[NumberType, NumberType]] = {
    "int8": ("int8", "int8"),
    "w8a16": ("int8", "int16"),
    "int16": ("int16", "int16"),
    "fp16": ("fp16", "fp16"),
    "amp": ("fp16", "fp16"),
    "fp32": ("fp32", "fp32"),
}
# The closest substitutes for each precision, best first.
SUBSTITUTES: dict[str, tuple[PrecisionName, ...]] = {
    "int8": ("w8a16", "int16", "amp", "fp16", "fp32"),
    "w16a8": ("int16", "int8", "w8a16", "amp", "fp16", "fp32"),
    "w8a16": ("int16", "int8", "amp", "fp16", "fp32"),
    "int16": ("w8a16", "amp", "fp16", "int8", "fp32"),
    "fp16": ("amp", "int16", "w8a16", "fp32", "int8"),
    "amp": ("fp16", "int16", "w8a16", "fp32", "int8"),
    "fp32": ("amp", "fp16", "int16", "w8a16", "int8"),
}


@dataclass(frozen=True)
class Precision:
    """A layer's number types. With `rounds_inside`, every node's result is rounded, not just the layer's."""

    weights: NumberType
    activations: NumberType
    rounds_inside: bool = False

    @classmethod
    def named(cls, name: PrecisionName) -> Self:
        return cls(*_TYPES[name], rounds_inside=name == "fp16")

    @property
    def is_integer(self) -> bool:
        return self.activations in ("int8", "int16")

    @property
    def name(self) -> str:
        if self.activations == "fp16":
            return "fp16" if self.rounds_inside else "amp"
        if self.weights == self.activations:
            return self.activations
        return f"w{BITS[self.weights]}a{BITS[self.activations]}"
