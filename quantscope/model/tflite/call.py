"""One operator of a .tflite file, as its translation sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from quantscope.core import Shape
from quantscope.model.tflite.builder import TO_FIRST, TO_LAST, GraphBuilder
from quantscope.model.tflite.flatbuffer import FileOperator, FileTensor


@dataclass
class Call:
    """An operator under translation. It reads its inputs, and gives its results, in the layout `channels_first`."""

    operator: FileOperator
    graph: GraphBuilder
    channels_first: bool = False
    is_one_layer: bool = True

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def tensor(self, position: int) -> FileTensor:
        if (tensor := self.operator.inputs[position]) is None:
            raise ValueError(f"input {position} is missing")
        return tensor

    def read(self, position: int = 0) -> str:
        return self.graph.read(self.tensor(position), self.channels_first)

    def read_all(self) -> list[str]:
        return [self.read(position) for position in range(len(self.operator.inputs))]

    def shape(self, position: int = 0) -> Shape:
        """In the file's layout."""
        return self.graph.shape_of(self.tensor(position))

    def integers(self, position: int) -> list[int]:
        return [int(value) for value in self.graph.setting(self.tensor(position)).ravel()]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)

    def follow_layout(self, count: int | None = 1) -> None:
        """For an operator that works in either: keep the channels first if one of its first `count` inputs has."""
        tensors = map(self.tensor, range(len(self.operator.inputs) if count is None else count))
        computed = [tensor for tensor in tensors if not self.graph.is_constant(tensor)]
        ranks = {len(self.graph.shape_of(tensor)) for tensor in computed}
        is_low = all(len(self.shape(at)) <= 4 for at in range(count or len(self.operator.inputs)))
        self.channels_first = ranks == {4} and is_low and any(map(self.graph.is_channels_first, computed))

    def axis(self, axis: int) -> int:
        """An axis of the file's, in this layout."""
        return TO_LAST[axis] if self.channels_first else axis

    def by_axis(self, values: Iterable[Any]) -> list[Any]:
        """One value for each of the file's axes, in the order of this layout's."""
        values = list(values)
        return [values[axis] for axis in TO_FIRST] if self.channels_first else values


# Adds the operator's nodes, and returns the name of each result.
Translation: TypeAlias = Callable[[Call], str | tuple[str, ...]]
