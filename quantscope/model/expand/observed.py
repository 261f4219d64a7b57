"""What the data shows of a graph's tensors, and which of that no sample's values can change."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from quantscope.core import Array, Feed, Shape
from quantscope.model import operators, products
from quantscope.model.graph import Graph, Node
from quantscope.model.session import OrtSession

_SMALL = 64
# The inputs whose values give the size of an operator's result.
_SIZING = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Squeeze", "Unsqueeze", "SplitToSequence"), (1,)),
    **dict.fromkeys((*operators.REDUCTIONS, "TopK", "OneHot"), (1,)),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Resize": (1, 2, 3),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
}


@dataclass
class Varying:
    """The tensors whose `values`, and those whose `sizes`, depend on the values of a sample."""

    values: set[str]
    sizes: set[str] = field(default_factory=set)

    def through(self, nodes: Iterable[Node]) -> Self:
        for node in nodes:
            if node.kind in _SIZING:
                sizing = tuple(map(node.input, _SIZING[node.kind]))
            else:
                sizing = node.reads if node.kind in operators.DATA_DEPENDENT or products.is_unknown(node) else ()
            is_sized = not (self.sizes.isdisjoint(node.reads) and self.values.isdisjoint(sizing))
            if is_sized:
                self.sizes.update(node.writes)
            if is_sized or (node.kind not in operators.READS_SHAPE_ONLY and not self.values.isdisjoint(node.reads)):
                self.values.update(node.writes)
        return self


class Observed:
    """Some tensors on each of `cases`: one prepared sample for each combination of shapes in the data.

    `first` has their values on the first case. `fixed` are the inputs that are the same in all samples.
    """

    def __init__(self, graph: Graph, tensors: Collection[str], cases: Sequence[Feed], fixed: Collection[str]) -> None:
        self.graph, self.cases = graph, cases
        self.varying = Varying({spec.name for spec in graph.inputs if spec.name not in fixed}).through(graph.nodes)
        session = OrtSession(graph.extract(tensors), optimize=False)
        self.first: dict[str, Any] = session.run(cases[0])
        arrays = {name: value for name, value in self.first.items() if isinstance(value, np.ndarray)}
        self._shapes = {name: {value.shape} for name, value in arrays.items()}
        self._same = {name for name, value in arrays.items() if value.size <= _SMALL}
        self._zero = {name for name, value in arrays.items() if not value.any()}
        for position in range(1, len(cases)):
            values = session.run(cases[position])
            for name in arrays:
                self._shapes[name].add(values[name].shape)
            self._same = {name for name in self._same if np.array_equal(values[name], arrays[name])}
            self._zero = {name for name in self._zero if not values[name].any()}

    def shape(self, name: str) -> Shape:
        """On the first case."""
        return tuple(self.first[name].shape)

    def sizes(self, name: str, axis: int) -> set[int]:
        """Those of all samples; none if values decide them."""
        return set() if name in self.varying.sizes else {shape[axis] for shape in self._shapes[name]}

    def value(self, name: str) -> Array | None:
        """Of a small tensor; None unless it is the same for every sample, however the model is quantized."""
        return self.first[name] if name in self._same and name not in self.varying.values else None

    def is_zero(self, name: str) -> bool:
        return name in self._zero and name not in self.varying.values
