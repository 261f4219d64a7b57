"""Spells the operators of QOperator and dynamically quantized files as float operators between Q and DQ nodes."""

from dataclasses import replace
from typing import NoReturn

import numpy as np

from quantscope.core import Array, InputError
from quantscope.model.graph import Graph, Namer, Node
from quantscope.model.operators import ALREADY_INTEGER
from quantscope.model.passes.low_bits import expand_matmul_nbits
from quantscope.model.recorded import DynamicRounding

QUANTIZE, DEQUANTIZE, _DYNAMIC = "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"
# Where each operand's codes are among the inputs, with scale and zero point after them; and the output's scale.
_UNARY, _BINARY = ((0,), 3), ((0, 3), 6)
_POSITIONS = {
    **dict.fromkeys(("Conv", "MatMul", "Add", "Mul"), _BINARY),
    **dict.fromkeys(("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"), _UNARY),
    "Gemm": ((0, 3), 7),
    "Where": ((1, 4), 7),
}
_CONTRIBUTED = ("QLinear", "QOrdered", "QEmbed", "GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4")
_BIAS_POSITIONS = {"Conv": 8, "Gemm": 6}


def is_integer_operator(op: str, domain: str) -> bool:
    is_contributed = domain == "com.microsoft" and op.startswith(_CONTRIBUTED)
    return is_contributed or (f"{domain}.{op}" if domain else op) in ALREADY_INTEGER


def expand_integer_operators(graph: Graph) -> tuple[Graph, dict[str, dict[int, DynamicRounding]]]:
    """The graph, and by each product's output, the factors that it rounds at run time."""
    if not any(is_integer_operator(node.op, node.domain) for node in graph.nodes):
        return graph, {}
    expansion = _Expansion(graph)
    for node in graph.nodes:
        expansion.add(node)
    expanded = replace(graph, nodes=tuple(expansion.nodes), constants=expansion.constants).pruned()
    for node in expanded.nodes:
        if is_integer_operator(node.op, node.domain):
            _refuse(node, "in a form that" if node.kind == _DYNAMIC else "which")
    return expanded, expansion.dynamic


def _refuse(node: Node, which: str = "in a form that") -> NoReturn:
    raise InputError(
        f"node {node.name!r} is a {node.op}, {which} quantscope does not read. Quantize the model again in QDQ "
        "format, or with that node in `nodes_to_exclude`; or use the fp32 model."
    )


class _Expansion:
    """The new graph in the making. A float node takes the place of the last node that it stands for."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.namer = graph, Namer(graph)
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self.dynamic: dict[str, dict[int, DynamicRounding]] = {}
        self.replaced: set[Node] = set()

    def add(self, node: Node) -> None:
        op = "Gemm" if node.op == "QGemm" else node.op.removeprefix("QLinear")
        if node in self.replaced:
            return
        if not is_integer_operator(node.op, node.domain):
            self.nodes.append(node)
        elif op in _POSITIONS or op == "Concat":
            self._static(node, op)
        elif op in ("ConvInteger", "MatMulInteger"):
            self._integer_product(node)
        elif op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
            self._fused_product(node)
        elif op == "MatMulNBits":
            self.nodes += expand_matmul_nbits(node, self.constants, self.namer)
        else:
            self.nodes.append(node)

    def _constant(self, name: str, values: Array) -> str:
        self.constants[name := self.namer(name)] = np.asarray(values)
        return name

    def _real(self, node: Node, codes: str, scale: str, zero_point: str, axis: int = 0) -> str:
        """A DequantizeLinear. Scales for each channel lie along `axis`."""
        if scale not in self.constants or (zero_point and zero_point not in self.constants):
            _refuse(node)
        given = (self.constants[name] for name in (scale, zero_point) if name)
        values = [one.ravel() if one.size > 1 else one.reshape(()) for one in np.broadcast_arrays(*given)]
        if values[0].ndim and (codes not in self.constants or self.constants[codes].shape[axis] != values[0].size):
            _refuse(node)
        parameters = [self._constant(f"{codes}#parameter", one.copy()) for one in values]
        self.nodes.append(Node.make(DEQUANTIZE, [codes, *parameters], [self.namer(f"{codes}#real")], axis=axis))
        return self.nodes[-1].outputs[0]

    def _static(self, node: Node, op: str) -> None:
        if node.attribute("channels_last", 0):
            _refuse(node, "with its channels last, which")
        starts, last = (range(2, len(node.inputs), 3), 0) if op == "Concat" else _POSITIONS[op]
        axis = 0 if op == "Conv" or node.attribute("transB", 0) else -1
        operands = [self._real(node, node.input(at), node.input(at + 1), node.input(at + 2), axis) for at in starts]
        if bias := node.input(_BIAS_POSITIONS.get(op, len(node.inputs))):
            scale = self.constants[node.inputs[1]] * self.constants[node.inputs[4]] * node.attribute("alpha", 1)
            operands.append(self._real(node, bias, self._constant(f"{bias}#scale", scale), "", -1))
        # onnxruntime's quantizer names the codes after the float tensor, which pairs it with the parent's.
        is_rounded, codes = bool(node.input(last)), node.outputs[0]
        result = self.namer(codes.removesuffix("_quantized")) if is_rounded else codes
        attributes = {name: value for name, value in node.attributes.items() if name not in ("channels_last", "opset")}
        inputs = (*node.inputs[:1] * (op == "Where"), *operands)
        made = Node(op, inputs, (result,), attributes, sources=tuple((name, op) for name, _ in node.sources))
        is_flattened = op == "Softmax" and node.attribute("opset", 13) < 13 and node.attribute("axis", -1) != -1
        self.nodes += self._flattened(made) if is_flattened else [made]
        if is_rounded:
            zero_point = node.input(last + 1) or self._zero_like(node, node.input(starts[0] + 2))
            self.nodes.append(Node.make(QUANTIZE, [result, node.inputs[last], zero_point], [codes]))

    def _zero_like(self, node: Node, zero_point: str) -> str:
        """The output's codes have the input's type."""
        if not zero_point:
            _refuse(node)
        return self._constant(f"{zero_point}#zero", np.zeros_like(self.constants[zero_point]))

    def _flattened(self, softmax: Node) -> list[Node]:
        """Before opset 13, a Softmax spans all axes from its own on."""
        shape, rows, shares = (self.namer(f"{softmax.outputs[0]}#{step}") for step in ("shape", "rows", "shares"))
        return [
            Node.make("Shape", softmax.inputs, [shape]),
            Node.make("Flatten", softmax.inputs, [rows], axis=softmax.attribute("axis")),
            replace(softmax, inputs=(rows,), outputs=(shares,)).with_attributes(axis=-1),
            Node.make("Reshape", [shares, shape], softmax.outputs),
        ]

    def _follower(self, node: Node, kind: str) -> tuple[Node, str] | None:
        """The one node that reads this one's output, if it is of that kind, and its other input."""
        follower = self.graph.sole_consumer(node.outputs[0])
        if follower is None or follower.kind != kind:
            return None
        return follower, next((name for name in follower.inputs if name != node.outputs[0]), "")

    def _integer_product(self, node: Node) -> None:
        """Its sums are cast to float, and multiplied by the product of the two scales."""
        cast = self._follower(node, "Cast")
        scaling = cast and self._follower(cast[0], "Mul")
        scales = scaling and self.graph.producers.get(scaling[1])
        if not cast or not scaling or not scales or scales.kind != "Mul":
            _refuse(node)
        last, bias = scaling[0], ""
        self.replaced |= {cast[0], last}
        is_conv, weights = node.op == "ConvInteger", self.constants.get(node.inputs[1])
        if is_conv and weights is not None and (offset := self._follower(last, "Add")):
            values = self.constants.get(offset[1])
            if values is not None and values.shape == (1, len(weights), *[1] * (weights.ndim - 2)):
                last, bias = offset[0], self._constant(f"{offset[1]}#bias", values.ravel())
                self.replaced.add(last)
        own = [self._run_time_scale(name) for name in node.inputs[:2]]
        is_swapped = own[0] == scales.inputs[1] or own[1] == scales.inputs[0]
        factors = zip(node.inputs[:2], scales.inputs[:: -1 if is_swapped else 1], map(node.input, (2, 3)), strict=True)
        self._product(node, "Conv" if is_conv else "MatMul", list(factors), bias, last.outputs[0])

    def _fused_product(self, node: Node) -> None:
        if node.op == "MatMulIntegerToFloat":
            left, right, bias = node.inputs[0:3:2], node.inputs[1:4:2], node.input(6)
            factors = [(left[0], left[1], node.input(4)), (right[0], right[1], node.input(5))]
        else:
            factors, bias = [(node.inputs[0], "", ""), (node.inputs[1], node.inputs[2], node.input(3))], node.input(4)
        self._product(node, "MatMul", factors, bias, node.outputs[0])

    def _run_time_scale(self, codes: str) -> str | None:
        source = self.graph.producers.get(codes)
        return source.outputs[1] if source and source.kind == _DYNAMIC else None

    def _product(self, node: Node, op: str, factors: list[tuple[str, str, str]], bias: str, result: str) -> None:
        """A factor is codes, scale and zero point; or a float tensor alone, which the node rounds itself."""
        inputs, rounded = [], {}
        for position, factor in enumerate(factors):
            source = self.graph.producers.get(factor[0])
            if source and source.kind == _DYNAMIC and source.outputs == factor:
                factor = (source.inputs[0], "", "")
            if factor[1]:
                inputs.append(self._real(node, *factor, axis=0 if op == "Conv" else position - 2))
            else:
                inputs.append(factor[0])
                rounded[position] = DynamicRounding()
        adds = bool(bias) and op == "MatMul"
        sums, sources = self.namer(f"{result}#sums") if adds else result, tuple((name, op) for name, _ in node.sources)
        operands = (*inputs, bias) if bias and not adds else tuple(inputs)
        self.nodes.append(Node(op, operands, (sums,), node.attributes, sources=sources))
        self.nodes += [Node.make("Add", [sums, bias], [result])] * adds
        if rounded:
            self.dynamic[sums] = rounded
