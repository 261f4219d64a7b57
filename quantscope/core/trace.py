"""What a run delivers: tensors as the hardware holds them, whether from an engine or from a device's dump."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from quantscope.core.arrays import Array, Shape
from quantscope.core.encoding import Encoding, plain_encoding


@dataclass(frozen=True, eq=False)
class Tensor:
    """Codes with their encoding. Plain integers and booleans, such as indices, have none."""

    codes: Array
    encoding: Encoding | None

    @classmethod
    def plain(cls, values: Array) -> Self:
        """Values that stand for themselves."""
        return cls(values, plain_encoding(values.dtype) if values.dtype.kind == "f" else None)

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


@dataclass(frozen=True)
class TraceEntry:
    """One tensor of a dump, under the device's name and in the device's layout.

    `read` takes a sample's position in `Trace.samples` and reads that one tensor from disk, from any thread.
    Integers without a recorded scale come with no encoding, and must not be scored against real values.
    `shape` is None where the dump records none (the tensor is then flat), or where it differs between samples.
    `layout` is given where the dump states it, such as NHWC. `aliases` are names from the vendor's side files.

    `grid` is the integer encoding that the device used, where it is recorded. Values that the vendor dequantized
    are read as its codes again, unless they are off the grid (NaN, say). Where nothing is recorded but float values
    are evenly spaced, `step` is that spacing: the scale, with no word on the range.
    `has_twin` is False for a tensor that is known to have no counterpart in the ONNX graph.
    """

    name: str
    read: Callable[[int], Tensor]
    shape: Shape | None = None
    layout: str | None = None
    aliases: tuple[str, ...] = ()
    grid: Encoding | None = None
    step: float | None = None
    has_twin: bool = True


def _unchanged(name: str) -> Iterable[str]:
    return (name,)


@dataclass(frozen=True)
class Trace:
    """A dump on disk, read lazily. Its entries have unique names, and are in execution order if `is_ordered`.

    `files` are all that decide its values, side files included. `device_names` is the vendor's renaming rule:
    from an ONNX name to the names or aliases that the tensor may have here, the likeliest first.
    """

    format: str
    samples: tuple[str, ...]
    entries: tuple[TraceEntry, ...]
    warnings: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    is_ordered: bool = True
    device_names: Callable[[str], Iterable[str]] = _unchanged
