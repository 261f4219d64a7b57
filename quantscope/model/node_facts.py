"""Measures the facts of a node that a profile can limit. A fact has no value where it does not apply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from quantscope.core import Shape
from quantscope.model import operators
from quantscope.model.activations import value_inputs
from quantscope.model.graph import Node
from quantscope.model.network import Network
from quantscope.targets.support import Fact

_GLOBAL_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"}
_AXES_INPUT = {"Slice": 3, "CumSum": 1} | dict.fromkeys(operators.REDUCTIONS, 1)


@dataclass(frozen=True)
class NodeFacts:
    """One node's facts, with a method for each key of `OperatorLimits`."""

    node: Node
    network: Network

    def of(self, fact: str) -> Sequence[Fact]:
        values: Sequence[Fact] = getattr(self, fact)()
        return values

    def attribute(self, name: str) -> Sequence[Fact]:
        """Its value or ONNX's default; each element of a list."""
        node, opset = self.node, self.network.graph.opsets[""]
        value = node.attribute(name)
        if value is None and not node.domain and onnx.defs.has(node.op, opset):
            declared = onnx.defs.get_schema(node.op, opset).attributes.get(name)
            if declared and declared.default_value.name:
                value = onnx.helper.get_attribute_value(declared.default_value)
        values = [] if value is None else value if isinstance(value, list) else [value]
        return [one.decode() if isinstance(one, bytes) else one for one in values]

    def input_type(self) -> list[str]:
        return [self.network.dtypes[name].name for name in self._operands()]

    def rank(self) -> list[int]:
        return [len(shape) for shape in self._shapes()]

    def dimension(self) -> list[int]:
        return [size for shape in self._shapes() for size in shape]

    def batch(self) -> Shape:
        return self._input[:1] if len(self._input) > 1 else ()

    def input_channels(self) -> Shape:
        if self.node.kind in operators.MATRIX_PRODUCTS:
            return (self._input[operators.summed_axis(self.node, len(self._input))],)
        return self._input[1:2]

    def output_channels(self) -> Shape:
        return self._output[-1:] if self.node.kind in operators.MATRIX_PRODUCTS else self._output[1:2]

    def input_height(self) -> Sequence[int]:
        return _height(self._input[2:])

    def input_width(self) -> Shape:
        return self._input[2:][-1:]

    def output_height(self) -> Sequence[int]:
        return _height(self._output[2:])

    def output_width(self) -> Shape:
        return self._output[2:][-1:]

    def kernel(self) -> Sequence[int]:
        if self.node.kind in operators.CONVOLUTIONS:
            return self.network.shapes[self.node.inputs[1]][2:]
        return self._input[2:] if self.node.kind in _GLOBAL_POOLS else self.node.attribute("kernel_shape", [])

    def kernel_height(self) -> Sequence[int]:
        return _height(self._dilated_kernel())

    def kernel_width(self) -> list[int]:
        return self._dilated_kernel()[-1:]

    def kernel_area(self) -> list[int]:
        return [math.prod(self._dilated_kernel())] if self.kernel() else []

    def stride(self) -> list[int]:
        return list(self.node.attribute("strides") or [1] * len(self.kernel()))

    def stride_height(self) -> Sequence[int]:
        return _height(self.stride())

    def stride_width(self) -> list[int]:
        return self.stride()[-1:]

    def dilation(self) -> list[int]:
        return list(self.node.attribute("dilations") or [1] * len(self.kernel()))

    def padded(self) -> list[bool]:
        if not self.kernel():
            return []
        if self.node.kind == "ConvTranspose":
            return [any(self.node.attribute("pads", [])) or self.node.attribute("auto_pad", "").startswith("SAME")]
        # Sizes tell it for `auto_pad` and `ceil_mode` too.
        axes = zip(self._input[2:], self._output[2:], self._dilated_kernel(), self.stride(), strict=True)
        overhangs = any((after - 1) * stride + kernel > before for before, after, kernel, stride in axes)
        return [overhangs or any(self.node.attribute("pads", []))]

    def depthwise(self) -> list[bool]:
        return [is_depthwise(self.node, self.network)] if self.node.kind in operators.CONVOLUTIONS else []

    def depth_multiplier(self) -> list[int]:
        return [self._output[1] // self._input[1]] if any(self.depthwise()) else []

    def constant_weights(self) -> list[bool]:
        return [self.node.inputs[1] in self.network.graph.constants] if self.node.input(1) else []

    def constant_operand(self) -> list[bool]:
        return [any(name in self.network.graph.constants for name in value_inputs(self.node))]

    def broadcast_operands(self) -> list[int]:
        if self.node.kind not in operators.ELEMENTWISE:
            return []
        sizes = (math.prod(self.network.shapes[name]) for name in value_inputs(self.node))
        return [sum(size != math.prod(self._output) for size in sizes)]

    def axis(self) -> list[int]:
        """Counted from the end, so that -1 is the last at any rank."""
        node, rank = self.node, len(self._input)
        given = node.input(_AXES_INPUT[node.kind]) if node.kind in _AXES_INPUT else ""
        axes: Sequence[Fact] = self.attribute("axes") or self.attribute("axis")
        if given in self.network.graph.constants:
            axes = self.network.graph.constants[given].reshape(-1).tolist()
        if node.kind in _GLOBAL_POOLS:
            axes = range(2, rank)
        elif node.kind == "Slice" and not given:
            axes = range(self.network.shapes[node.inputs[1]][0])
        elif not axes and node.kind in _AXES_INPUT:
            axes = range(rank)
        return [int(axis) % rank - rank for axis in axes] if rank else []

    def axis_size(self) -> list[int]:
        return [self._input[axis] for axis in self.axis()]

    def reduced_elements(self) -> list[int]:
        return [math.prod(self.axis_size())] if self.axis() else []

    def scale(self) -> list[float]:
        if self.node.kind != "Resize":
            return []
        return [after / before for before, after in zip(self._input, self._output, strict=True) if after != before > 0]

    def uniform_scale(self) -> list[bool]:
        return [len(scales) > 1 and len(set(scales)) == 1] if (scales := self.scale()) else []

    def step(self) -> Sequence[Fact]:
        return self._constant(4, default=1) if self.node.kind == "Slice" else []

    def single_index(self) -> list[bool]:
        indices = self.network.graph.constants.get(self.node.input(1))
        return [indices is not None and indices.size == 1] if self.node.kind == "Gather" else []

    def inverse_root(self) -> list[bool]:
        graph, node = self.network.graph, self.node
        root = node if node.kind == "Sqrt" else graph.producers.get(node.inputs[-1])
        reader = graph.sole_consumer(root.outputs[0]) if root and root.kind == "Sqrt" else None
        divides = root and reader and reader.kind in ("Div", "Reciprocal") and reader.inputs[-1] == root.outputs[0]
        return [bool(divides)] if node.kind in ("Sqrt", "Div", "Reciprocal") else []

    def exponent(self) -> Sequence[Fact]:
        return self._constant(1, default=1) if self.node.kind == "Pow" else []

    def _constant(self, position: int, default: int) -> list[Fact]:
        if not (name := self.node.input(position)):
            return [default]
        constants = self.network.graph.constants
        return sorted(set(constants[name].reshape(-1).tolist())) if name in constants else ["not constant"]

    @property
    def _input(self) -> Shape:
        """An elementwise node's first operand may be a scalar, so its result stands for it."""
        is_elementwise = self.node.kind in operators.ELEMENTWISE
        return self._output if is_elementwise else self.network.shapes.get(self.node.input(0), ())

    @property
    def _output(self) -> Shape:
        return self.network.shapes.get(self.node.writes[0], ())

    def _operands(self) -> list[str]:
        """The tensors that it computes with, without constants and indices."""
        indices = {self.node.input(position) for position in operators.facts(self.node.kind).index_inputs}
        computed = (name for name in value_inputs(self.node) if name not in self.network.graph.constants)
        return [name for name in computed if name in self.network.shapes and name not in indices]

    def _shapes(self) -> list[Shape]:
        shapes = self.network.shapes
        return [shapes[name] for name in (*self._operands(), *self.node.writes) if name in shapes]

    def _dilated_kernel(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel(), self.dilation(), strict=True)]


def is_depthwise(convolution: Node, network: Network) -> bool:
    """Whether each of several input channels is a group."""
    return bool(1 < convolution.attribute("group", 1) == network.shapes[convolution.inputs[0]][1])


def _height(spatial: Sequence[int]) -> Sequence[int]:
    """Converters give a 1-D window a height of 1."""
    return [1] if len(spatial) == 1 else spatial[-2:-1]
