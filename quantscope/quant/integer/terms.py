"""The steps of an integer layer, as a tree. Every term is an exact integer tensor, and none overflows."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, assert_never

import numpy as np

from quantscope.core import Array, Encoding, Shape
from quantscope.model import Node
from quantscope.quant.integer.rescale import Accumulator, Rescale
from quantscope.quant.integer.window import Window


@dataclass(frozen=True, eq=False)
class Codes:
    """An activation's codes, less their zero point."""

    tensor: str
    encoding: Encoding


@dataclass(frozen=True, eq=False)
class Constant:
    """Integers that are known before the run."""

    values: Array


@dataclass(frozen=True, eq=False)
class Moved:
    """One output of a node that only selects or rearranges the codes of its first input, less their zero point."""

    node: Node
    output: str
    encoding: Encoding


@dataclass(frozen=True, eq=False)
class Convolved:
    """A convolution, whose `weights` are [output channel, input channel of the group, *kernel].

    `spread` moves the source's positions apart first, with zeros between them, as a transposed convolution does.
    """

    source: Codes
    weights: Array
    window: Window
    groups: int
    spread: Shape


@dataclass(frozen=True, eq=False)
class MatrixProduct:
    """A product of matrices, with sums of length `depth`. `swapped` says which operands are transposed first."""

    left: Codes | Constant
    right: Codes | Constant
    depth: int
    swapped: tuple[bool, bool] = (False, False)


@dataclass(frozen=True, eq=False)
class Total:
    """The sum over `axes`, whose sizes are `sizes`."""

    source: Codes
    axes: Shape
    sizes: Shape
    keepdims: bool


@dataclass(frozen=True, eq=False)
class Sum:
    """An elementwise sum."""

    left: "Term"
    right: "Term"


@dataclass(frozen=True, eq=False)
class Product:
    """An elementwise product."""

    left: "Term"
    right: "Term"


@dataclass(frozen=True, eq=False)
class Quotient:
    """A term divided by positive counts, with ties away from zero."""

    source: "Term"
    counts: Array


@dataclass(frozen=True, eq=False)
class Accumulated:
    """The part of a sum that an accumulator keeps."""

    source: "Term"
    accumulator: Accumulator


@dataclass(frozen=True, eq=False)
class Rescaled:
    """A term times a fixed-point factor, rounded."""

    source: "Term"
    rescale: Rescale


@dataclass(frozen=True, eq=False)
class Lookup:
    """The entries of a table, whose first one is for the value `first`. It covers every value of the source."""

    source: "Term"
    table: Array
    first: int = 0


@dataclass(frozen=True, eq=False)
class Taken:
    """The elements at `places` along an axis."""

    source: "Term"
    places: Array
    axis: int


@dataclass(frozen=True, eq=False)
class Along:
    """The sum or the maximum along an axis of length `size`, which is kept."""

    reduction: Literal["sum", "max"]
    source: "Term"
    axis: int
    size: int


@dataclass(frozen=True, eq=False)
class Limited:
    """A term that saturates at `low` and `high`."""

    source: "Term"
    low: int
    high: int


Term: TypeAlias = (
    Codes
    | Constant
    | Moved
    | Convolved
    | MatrixProduct
    | Total
    | Sum
    | Product
    | Quotient
    | Accumulated
    | Rescaled
    | Lookup
    | Taken
    | Along
    | Limited
)


@dataclass(frozen=True, eq=False)
class Clamped:
    """Codes: a term plus the zero point, limited to `low` and `high`, which may differ by channel."""

    source: Term
    encoding: Encoding
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class Joined:
    """Codes concatenated along an axis."""

    parts: tuple[Clamped, ...]
    axis: int


LayerOutput: TypeAlias = Clamped | Joined


def bound(term: Term) -> int:
    """A magnitude that no element of `term` exceeds, whatever the inputs."""
    match term:
        case Codes(encoding=encoding) | Moved(encoding=encoding):
            return max(abs(int(end) - int(encoding.zero_point)) for end in encoding.code_range)
        case Constant(values) | Lookup(table=values):
            return max(int(values.max(initial=0)), -int(values.min(initial=0)))
        case Convolved(source, weights):
            return bound(source) * _largest_sum(weights.reshape(len(weights), -1), -1)
        case MatrixProduct(left, Constant(values), swapped=(_, swapped)) if values.ndim > 1:
            return bound(left) * _largest_sum(values, -1 if swapped else -2)
        case MatrixProduct(left, right, depth):
            return bound(left) * bound(right) * depth
        case Total(source, sizes=sizes):
            return bound(source) * math.prod(sizes)
        case Sum(left, right):
            return bound(left) + bound(right)
        case Product(left, right):
            return bound(left) * bound(right)
        case Along(reduction, source, size=size):
            return bound(source) * (size if reduction == "sum" else 1)
        case Limited(low=low, high=high):
            return max(-low, high)
        case Quotient(source) | Taken(source):
            return bound(source)
        case Accumulated(source, accumulator):
            return min(bound(source), accumulator.limit)
        case Rescaled(source, rescale):
            return (bound(source) * int(rescale.multiplier.max()) >> int(rescale.shift.min())) + 2
    assert_never(term)


def _largest_sum(values: Array, axis: int) -> int:
    return int(np.abs(values, dtype=np.int32).sum(axis, dtype=np.int64).max(initial=0))
