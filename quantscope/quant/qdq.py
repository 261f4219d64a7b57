"""Writes a plan as an ONNX graph: float operators between QuantizeLinear/DequantizeLinear pairs, or Cast pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from quantscope.core import FP32, Array, Encoding, Tensor
from quantscope.core.formats import BF16
from quantscope.model import Graph, Namer, Node
from quantscope.quant.dynamic import rounding_nodes
from quantscope.quant.plan import LayerPlan, Plan, by_node


@dataclass(frozen=True)
class QdqGraph:
    """A plan as a graph with the model's inputs and outputs. The two maps are keyed by the network's tensor names.

    `codes` names each activation as the hardware holds it. `computed` names each tensor of a layer as float
    arithmetic leaves it: after any rounding to fp16, and before rounding to integers, which would hide a NaN.
    """

    graph: Graph
    codes: Mapping[str, str]
    computed: Mapping[str, str]


def lower_to_qdq(plan: Plan, packed: bool = False) -> QdqGraph:
    """4-bit codes take a byte each, as a session takes them from numpy, unless they are to be `packed` for a file."""
    return _Lowering(plan, packed).run()


class _Lowering:
    """A `QdqGraph` in the making."""

    def __init__(self, plan: Plan, packed: bool) -> None:
        self.plan, self.packed = plan, packed
        self.graph = plan.network.graph
        self.name = Namer(self.graph)
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = dict(self.graph.constants)
        self.codes: dict[str, str] = {}
        self.computed: dict[str, str] = {}
        # A model input keeps its name, so its rounded form needs another.
        self.rounded_inputs: dict[str, str] = {}
        self.copies: dict[tuple[str, Encoding | None], str] = {}
        self.parameters: dict[Encoding, tuple[str, str]] = {}

    def run(self) -> QdqGraph:
        for spec in self.graph.inputs:
            encoding = self.plan.encodings.get(spec.name)
            if encoding == FP32:
                self.codes[spec.name] = spec.name
            elif encoding:
                self.rounded_inputs[spec.name] = self.name(f"{spec.name}#rounded")
                self.codes[spec.name] = self._round(spec.name, self.rounded_inputs[spec.name], encoding)
        owners = by_node(self.plan.layers)
        for node in self.graph.nodes:
            if node in owners:
                self._add_layer_node(node, owners[node])
            else:
                self.nodes.append(node.renamed(self.rounded_inputs))
        graph = replace(self.graph, nodes=tuple(self.nodes), constants=self.constants)
        return QdqGraph(graph, self.codes, self.computed)

    def _add_layer_node(self, node: Node, planned: LayerPlan) -> None:
        reads = {name: self._operand(name, planned) for name in node.reads}
        encodings = {name: self._result_encoding(name, planned) for name in node.writes}
        unrounded = {name: self.name(f"{name}#float") for name, encoding in encodings.items() if encoding != FP32}
        lowered = node.renamed({old: new for old, new in reads.items() if old != new}, unrounded)
        for position, rounding in planned.dynamic_at(node).items():
            steps, constants = rounding_nodes(lowered.inputs[position], rounding, self.name)
            self.nodes += steps
            self.constants |= constants
            inputs = (*lowered.inputs[:position], *steps[-1].outputs, *lowered.inputs[position + 1 :])
            lowered = replace(lowered, inputs=inputs)
        self.nodes.append(lowered)
        for name, encoding in encodings.items():
            codes = self._round(unrounded[name], name, encoding) if name in unrounded else name
            self.computed[name] = unrounded[name] if encoding.is_integer else codes
            if name in planned.outputs:
                self.codes[name] = codes

    def _result_encoding(self, name: str, planned: LayerPlan) -> Encoding:
        if name in planned.outputs:
            return planned.outputs[name]
        rounds = planned.precision.rounds_inside and self.plan.network.dtypes.get(name) == np.dtype(np.float32)
        return Encoding.in_format(planned.precision.activations) if rounds else FP32

    def _operand(self, name: str, planned: LayerPlan) -> str:
        if name in planned.constants:
            return self._constant(name, planned.constants[name])
        source = self.rounded_inputs.get(name, name)
        encoding = planned.inputs.get(name)
        if encoding is None or encoding == self.plan.encodings[name]:
            return source
        if (name, encoding) not in self.copies:
            self.copies[name, encoding] = self.name(f"{name}#copy")
            self._round(source, self.copies[name, encoding], encoding)
        return self.copies[name, encoding]

    def _constant(self, name: str, tensor: Tensor) -> str:
        known = self.copies.get((name, tensor.encoding))
        if known and np.array_equal(self.constants.get(f"{known}#codes", ()), tensor.codes):
            return known
        real = self.copies[name, tensor.encoding] = self.name(f"{name}#rounded")
        if tensor.encoding is None or not _fits_dequantize(tensor.encoding):
            self.constants[real] = tensor.as_operand()
        else:
            codes = self.name(f"{real}#codes")
            self.constants[codes] = np.asarray(tensor.codes).astype(self._stored_type(tensor.encoding), copy=False)
            self._add_dequantize(codes, real, tensor.encoding)
        return real

    def _round(self, source: str, result: str, encoding: Encoding) -> str:
        """Round `source` to an encoding and back into `result`. Returns the name of the codes."""
        codes = self.name(f"{result}#codes")
        if encoding.is_integer:
            inputs = (source, *self._parameters(encoding, result))
            self.nodes.append(Node.make("QuantizeLinear", inputs, [codes], **_axis(encoding)))
        else:
            to = helper.np_dtype_to_tensor_dtype(self._stored_type(encoding))
            self.nodes.append(Node.make("Cast", [source], [codes], to=to))
        self._add_dequantize(codes, result, encoding)
        return result if encoding.format == BF16 else codes  # bf16 is handed over in float32

    def _stored_type(self, encoding: Encoding) -> np.dtype[Any]:
        return encoding.format.exact_dtype if self.packed or not encoding.is_integer else encoding.dtype

    def _add_dequantize(self, codes: str, result: str, encoding: Encoding) -> None:
        if encoding.is_integer:
            inputs = (codes, *self._parameters(encoding, result))
            self.nodes.append(Node.make("DequantizeLinear", inputs, [result], **_axis(encoding)))
        else:
            self.nodes.append(Node.make("Cast", [codes], [result], to=TensorProto.FLOAT))

    def _parameters(self, encoding: Encoding, tensor: str) -> tuple[str, str]:
        if encoding not in self.parameters:
            scale, zero_point = self.parameters[encoding] = self.name(f"{tensor}#scale"), self.name(f"{tensor}#zero")
            self.constants[scale] = encoding.scale.astype(np.float32)
            self.constants[zero_point] = encoding.zero_point.astype(self._stored_type(encoding))
        return self.parameters[encoding]


def _axis(encoding: Encoding) -> dict[str, int]:
    if encoding.axis is None:
        return {}
    return {"axis": encoding.axis} | ({"block_size": encoding.blocks.size} if encoding.blocks else {})


def _fits_dequantize(encoding: Encoding) -> bool:
    """ONNX has no 64-bit codes and only float32 scales. Any other bias is written as floats on its grid."""
    float32 = np.finfo(np.float32)
    return encoding.bits <= 32 and bool(np.all((encoding.scale >= float32.tiny) & (encoding.scale <= float32.max)))
