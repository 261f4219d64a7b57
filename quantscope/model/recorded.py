"""The quantization that a model file brings along."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantscope.core import Encoding, Tensor


@dataclass(frozen=True)
class DynamicRounding:
    """Rounding to 8 bits over the range that the values have in this very run.

    Elements that differ only along `axes` share a scale. With None, all do.
    """

    axes: tuple[int, ...] | None = None
    symmetric: bool = False


@dataclass(frozen=True)
class Recorded:
    """Encodings that someone else chose, by tensor name. Whatever is not here stays in float.

    `aliases` are a tensor's other names in the file: before its QuantizeLinear, and as codes.
    `dynamic` has, by a product's output, the positions of the factors that it rounds as it reads them.
    """

    activations: Mapping[str, Encoding] = field(default_factory=dict)
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    dynamic: Mapping[str, Mapping[int, DynamicRounding]] = field(default_factory=dict)

    @property
    def has_integers(self) -> bool:
        encodings = (*self.activations.values(), *(tensor.encoding for tensor in self.constants.values()))
        return bool(self.dynamic) or any(encoding and encoding.is_integer for encoding in encodings)
