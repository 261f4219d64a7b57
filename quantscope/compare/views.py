"""The ways in which one model's tensor may hold another's elements: with other axes of size 1, or in another order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, Shape
from quantscope.model import Namer, Node

_MOST_AXES = 5


@dataclass(frozen=True)
class Rearrangement:
    """A tensor of the shape `source` is read as `split`, transposed by `order`, and read as `result`."""

    source: Shape
    split: Shape
    order: tuple[int, ...]
    result: Shape

    @classmethod
    def transposing(cls, source: Shape, order: Sequence[int]) -> "Rearrangement":
        return cls(source, source, tuple(order), tuple(source[axis] for axis in order))

    @classmethod
    def plain(cls, shape: Shape) -> "Rearrangement":
        return cls.transposing(shape, range(len(shape)))

    @property
    def _moved(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)

    @property
    def reshapes(self) -> bool:
        """Whether it holds for these sizes only."""
        return self.source != self.split or self._moved != self.result

    @property
    def inverse(self) -> "Rearrangement":
        return Rearrangement(self.result, self._moved, tuple(np.argsort(self.order).tolist()), self.source)

    def apply(self, values: Array) -> Array:
        return self.unshaped(values).reshape(self.result)

    def unshaped(self, values: Array) -> Array:
        """The elements in the result's order, without a copy."""
        return values.reshape(self.split).transpose(self.order)

    def nodes(self, source: str, result: str, namer: Namer, constants: dict[str, Array]) -> list[Node]:
        """Adds the shapes that they need to `constants`."""
        order = self.order
        if not self.reshapes:
            is_plain = list(order) == sorted(order)
            return [Node.make("Identity", [source], [result]) if is_plain else _transpose(source, result, order)]
        split, moved, *shapes = (namer(f"{result}#view") for _ in range(4))
        constants.update(zip(shapes, (np.array(shape, np.int64) for shape in (self.split, self.result)), strict=True))
        return [
            Node.make("Reshape", [source, shapes[0]], [split]),
            _transpose(split, moved, order),
            Node.make("Reshape", [moved, shapes[1]], [result]),
        ]


def _transpose(source: str, result: str, order: Sequence[int]) -> Node:
    return Node.make("Transpose", [source], [result], perm=order)


def views(source: Shape, result: Shape) -> Iterator[Rearrangement]:
    """Those that keep the order of the elements come first."""
    size = math.prod(source)
    if source == result:
        yield Rearrangement.plain(source)
    if size != math.prod(result) or not size:
        return
    axes, places = ([axis for axis, length in enumerate(shape) if length > 1] for shape in (source, result))
    wanted = [result[place] for place in places]
    if [source[axis] for axis in axes] != wanted or (len(source) != len(result) and len(axes) < 2):
        yield Rearrangement(source, (size,), (0,), result)
    for order in itertools.permutations(axes) if len(axes) <= _MOST_AXES else ():
        if [source[axis] for axis in order] != wanted or (source == result and list(order) == axes):
            continue
        if len(source) == len(result):
            moved, units = iter(order), (axis for axis in range(len(source)) if axis not in axes)
            yield Rearrangement.transposing(source, [next(moved if length > 1 else units) for length in result])
        elif len(axes) > 1:
            yield Rearrangement(source, tuple(source[axis] for axis in axes), tuple(map(axes.index, order)), result)
