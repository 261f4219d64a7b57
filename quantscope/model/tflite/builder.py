"""Collects the ONNX nodes for a .tflite file's operators, with every tensor's shape, layout and encoding.

LiteRT has its channels last and ONNX's windows have them first. A tensor stays in the layout of the node that made it,
and is transposed once, for the readers that need the other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from quantscope.core import Array, Encoding, InputSpec, Shape, Tensor
from quantscope.model.graph import Graph, Namer, Node
from quantscope.model.operators import MOVES_DATA
from quantscope.model.passes.opset import WORKING_OPSET
from quantscope.model.proto import is_large
from quantscope.model.read import LAYOUT_SUFFIXES
from quantscope.model.recorded import DynamicRounding
from quantscope.model.session import OrtSession
from quantscope.model.tflite.flatbuffer import FileTensor, damaged

TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
OPSETS = {"": WORKING_OPSET}


class UnreadForm(Exception):
    """An operator in a form that has no translation. The message is a phrase that follows the operator's name."""


class GraphBuilder:
    """A graph in the making. Its tensors hold real values; `encodings` has the grid of those that are codes."""

    def __init__(self, tensors: Iterable[FileTensor]) -> None:
        self._namer = Namer(Graph((), (), (), {}, OPSETS))
        self.names = {tensor: self._namer(tensor.name) for tensor in dict.fromkeys(tensors)}
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.encodings: dict[str, Encoding] = {}
        # By the position of the node that rounds its first input.
        self.dynamic: dict[int, DynamicRounding] = {}
        # What new tensors are named after.
        self.stem = ""
        # Each tensor's name in the layouts that it has so far, by whether the channels are first. Its own comes first.
        self._forms: dict[FileTensor, dict[bool, str]] = {}

    def add_input(self, tensor: FileTensor, shape: Shape) -> InputSpec:
        name, dtype = self.names[tensor], np.dtype(np.float32) if tensor.encoding else tensor.dtype
        self.shapes[name], self.dtypes[name] = shape, dtype
        self.hold(tensor, name, channels_first=False)
        return InputSpec(name, dtype, shape, tensor.encoding)

    def hold(self, tensor: FileTensor, name: str, channels_first: bool) -> None:
        if tensor in self._forms or tensor.values is not None:
            raise damaged(f"tensor {tensor.name!r} is written twice")
        self._forms[tensor] = {channels_first: name}
        if tensor.encoding and name not in self.constants:
            self.encodings[name] = tensor.encoding

    def is_channels_first(self, tensor: FileTensor) -> bool:
        return next(iter(self._forms_of(tensor)))

    def shape_of(self, tensor: FileTensor) -> Shape:
        """In the file's layout."""
        channels_first, name = next(iter(self._forms_of(tensor).items()))
        return tuple(self.shapes[name][axis] for axis in TO_LAST) if channels_first else self.shapes[name]

    def is_constant(self, tensor: FileTensor) -> bool:
        return next(iter(self._forms_of(tensor).values())) in self.constants

    def read(self, tensor: FileTensor, channels_first: bool = False, called: str | None = None) -> str:
        """The tensor's name in a layout. A constant of a lower rank is laid out to broadcast."""
        forms = self._forms_of(tensor)
        if channels_first not in forms:
            source, order = forms[not channels_first], TO_FIRST if channels_first else TO_LAST
            if source in self.constants:
                shape = self.shapes[source]
                forms[channels_first] = self.transpose(self.reshape(source, (1,) * (4 - len(shape)) + shape), order)
            else:
                label = self._namer(self.names[tensor] + LAYOUT_SUFFIXES[channels_first])
                node = Node.make("Transpose", [source], [called or label], perm=order)
                forms[channels_first] = self._append(replace(node, sources=((label, node.op),)))[0]
        return forms[channels_first]

    def setting(self, tensor: FileTensor) -> Array:
        """The values of an input that says where or how much, such as a shape."""
        if not self.is_constant(tensor):
            raise UnreadForm(f"takes {tensor.name!r} at run time, where only a constant is read")
        return self.constants[self.read(tensor)].as_operand()

    def constant(self, values: ArrayLike | Tensor, dtype: DTypeLike = np.int64, name: str | None = None) -> str:
        tensor = values if isinstance(values, Tensor) else Tensor.plain(np.asarray(values, dtype))
        name = name or self.new_name()
        self.constants[name], self.shapes[name] = tensor, tensor.codes.shape
        self.dtypes[name] = np.dtype(np.float32) if tensor.encoding else tensor.codes.dtype
        return name

    def new_name(self, role: str = "step") -> str:
        return self._namer(f"{self.stem}#{role}")

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_several(op, inputs, 1, **attributes)[0]

    def add_several(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> tuple[str, ...]:
        """A node with `count` outputs. On constants it is computed at once, so that it can give a later one's shape."""
        node = Node.make(op, inputs, [self.new_name() for _ in range(count)], **attributes)
        self._append(node)
        if all(name in self.constants for name in node.reads):
            known = {name: self.constants[name].as_operand() for name in node.reads}
            alone = Graph((self.nodes.pop(),), (), node.outputs, known, OPSETS)
            for name, values in OrtSession(alone, optimize=False).run({}).items():
                self.constant(Tensor.plain(np.asarray(values)), name=name)
        return node.outputs

    def reshape(self, name: str, shape: Iterable[int]) -> str:
        shape = tuple(shape)
        held = self.constants.get(name)
        if held and not (held.encoding and held.encoding.axis is not None):
            return self.constant(Tensor(held.codes.reshape(shape), held.encoding))
        return name if shape == self.shapes[name] else self.add("Reshape", name, self.constant(shape))

    def transpose(self, name: str, order: Sequence[int]) -> str:
        if not (held := self.constants.get(name)):
            return self.add("Transpose", name, perm=order)
        encoding = held.encoding
        if encoding and encoding.axis is not None:
            encoding = replace(encoding, axis=list(order).index(encoding.axis))
        return self.constant(Tensor(np.ascontiguousarray(held.codes.transpose(order)), encoding))

    def clip(self, name: str, low: ArrayLike, high: ArrayLike) -> str:
        return self.add("Clip", name, self.constant(low, np.float32), self.constant(high, np.float32))

    def rename(self, old: str, new: str) -> None:
        """For a tensor that nothing reads yet."""
        position = next(at for at in reversed(range(len(self.nodes))) if old in self.nodes[at].outputs)
        self.nodes[position] = self.nodes[position].renamed({}, {old: new})
        self.shapes[new], self.dtypes[new] = self.shapes[old], self.dtypes[old]

    def only_moves(self, node: Node) -> bool:
        fills = node.kind == "Pad" and node.input(2)
        return node.kind in MOVES_DATA or (node.kind == "Pad" and not fills) or node.attribute("mode") == "nearest"

    def _forms_of(self, tensor: FileTensor) -> dict[bool, str]:
        if tensor not in self._forms:
            if tensor.values is None:
                raise damaged(f"tensor {tensor.name!r} is used, but nothing computes it")
            is_codes = tensor.encoding and tensor.dtype.itemsize <= 2
            held = Tensor(tensor.values, tensor.encoding) if is_codes else Tensor.plain(tensor.values)
            self._forms[tensor] = {False: self.constant(held, name=self.names[tensor])}
        return self._forms[tensor]

    def _append(self, node: Node) -> tuple[str, ...]:
        """ONNX's own inference gives the outputs' shapes, and refuses operands that do not fit."""
        proto = helper.make_node(node.op, node.inputs, node.outputs)
        proto.attribute.extend(node.attributes.values())
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(self.dtypes[name]), self.shapes[name])
            for name in node.reads
        }
        small = [name for name in node.reads if name in self.constants and not is_large(self.constants[name].codes)]
        data = {name: numpy_helper.from_array(self.constants[name].as_operand(), name) for name in small}
        schema = onnx.defs.get_schema(node.op, WORKING_OPSET)
        for name, kind in onnx.shape_inference.infer_node_outputs(schema, proto, types, data).items():
            self.shapes[name] = tuple(size.dim_value for size in kind.tensor_type.shape.dim)
            self.dtypes[name] = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
        self.nodes.append(node)
        return node.outputs
