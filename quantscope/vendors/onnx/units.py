"""Rewrites a QDQ graph so that each layer is a node unit: one operator between DequantizeLinear and QuantizeLinear.

onnxruntime's providers give an accelerator integers only for such units. They run any other node in float, which on an
NPU is fp16 at best: slower, and not what was simulated. No rewrite here changes a code.
"""

from dataclasses import replace
from itertools import chain

import numpy as np

from quantscope.core.formats import FP32
from quantscope.model import Graph, GraphEdit, Node, operators, value_inputs
from quantscope.model.recompose import as_one_node
from quantscope.quant import LayerPlan, Plan
from quantscope.quant.qdq import QdqGraph


def as_node_units(plan: Plan, lowered: QdqGraph) -> tuple[Graph, list[str]]:
    """The graph, and a warning that names the integer layers which are still no units."""
    rewriter = _Rewriter(plan, lowered)
    for planned in plan.layers:
        if planned.layer.nodes and planned.precision.activations != FP32:
            rewriter.rewrite(planned)
    graph = rewriter.finish()
    if not (left := rewriter.left_in_float):
        return graph, []
    return graph, [
        f"{len(left)} integer layer(s), first {left[0]!r}, have a float constant or several steps, so the accelerator "
        "computes them in fp16. That was not simulated, and can spoil the next layer: run the file before you ship it."
    ]


def _room_for_finer_codes(planned: LayerPlan) -> int:
    """256, or the largest power of two below it by which the layer's 32-bit bias can be multiplied."""
    biases = (one.codes for one in planned.constants.values() if one.codes.dtype == np.int32)
    largest = max((int(np.abs(codes.astype(np.int64)).max()) for codes in biases), default=0)
    return 1 << min(8, max(0, 31 - largest.bit_length()))


class _Rewriter(GraphEdit):
    """An edit that makes node units."""

    def __init__(self, plan: Plan, lowered: QdqGraph) -> None:
        super().__init__(lowered.graph)
        self.plan, self.computed = plan, lowered.computed
        self.left_in_float: list[str] = []

    def rewrite(self, planned: LayerPlan) -> None:
        layer = planned.layer
        nodes = [self._lowered(node) for node in layer.nodes]
        dtype, first = planned.outputs[layer.tensor].dtype, nodes[0]
        if whole := as_one_node(layer, self.plan.network):
            pairs = (
                zip(ours.inputs, theirs.inputs, strict=True) for ours, theirs in zip(layer.nodes, nodes, strict=True)
            )
            first = whole.renamed(dict(chain.from_iterable(pairs)), {layer.tensor: nodes[-1].outputs[0]})
            self.replaced |= {node: [] for node in nodes}
            nodes = nodes[-1:]
        if not planned.outputs[layer.tensor].is_integer:
            self.replaced[nodes[0]] = [first]
            return
        steps: list[Node] = []
        first = self._without_division(first, dtype, steps)
        # A unit's activations have one type, but for a MatMul's second operand.
        operands = first.inputs[: 1 if layer.op in operators.WEIGHTED else None]
        finer = _room_for_finer_codes(planned)
        wide = {name: copy for name in operands if (copy := self._as_type(name, dtype, finer, steps))}
        renamed = wide | (self._finer_biases([first, *nodes[1:]], finer, steps) if wide else {})
        first = first.renamed(renamed)
        self.replaced |= {node: [node.renamed(renamed)] for node in nodes[1:]} | {nodes[0]: [*steps, first]}
        rest = [node for node in nodes[1:] if node.kind not in operators.RECTIFIERS]
        becomes_gemm = layer.op == "MatMul" and layer.bias and self.plan.target.export.matmul_bias_as_gemm
        if (rest and not becomes_gemm) or self._reads_floats(first):
            self.left_in_float.append(layer.name)

    def _lowered(self, node: Node) -> Node:
        """`computed` names a half-precision result after the Cast that rounds it."""
        found = self.graph.producers[self.computed[node.writes[0]]]
        return self.graph.producers[found.inputs[0]] if found.kind == "Cast" and not found.sources else found

    def _reads_floats(self, node: Node) -> bool:
        constants = (self.constants[name] for name in value_inputs(node) if name in self.constants)
        return node.kind not in ("Clip", "Pad") and any(value.dtype.kind == "f" for value in constants)

    def _without_division(self, node: Node, dtype: np.dtype[np.generic], steps: list[Node]) -> Node:
        """A plan keeps a divisor in float. The reciprocal of a single one is the top code of a grid of its own."""
        divisor = self.constants.get(node.input(1))
        if node.kind != "Div" or divisor is None or divisor.size != 1 or not 0 < divisor.item() < np.inf:
            return node
        factor, top = self.name(f"{node.outputs[0]}#factor"), np.iinfo(dtype.name).max
        parts = np.full(divisor.shape, top, dtype), np.array(1 / divisor.item() / top, np.float32), np.zeros((), dtype)
        steps.append(Node.make("DequantizeLinear", [self.constant(f"{factor}#", part) for part in parts], [factor]))
        return replace(node, op="Mul", inputs=(node.inputs[0], factor))

    def _as_type(self, tensor: str, dtype: np.dtype[np.generic], finer: int, steps: list[Node]) -> str | None:
        """A copy of narrower codes, times `finer`, so that they span the wider type as a calibrated tensor does."""
        source = self.graph.producers.get(tensor)
        if source is None or source.kind != "DequantizeLinear" or source.inputs[0] in self.constants:
            return None
        scale, zero = (self.constants[name] for name in source.inputs[1:])
        if zero.itemsize >= dtype.itemsize or not np.can_cast(zero.dtype, dtype):
            return None
        wide = self.name(f"{tensor}#wide")
        parameters = (
            self.constant(f"{wide}#scale", np.asarray(scale / np.float32(finer))),
            self.constant(f"{wide}#zero", np.asarray(zero.astype(np.int32) * finer, dtype)),
        )
        steps += self._rounded(tensor, wide, parameters)
        return wide

    def _finer_biases(self, nodes: list[Node], finer: int, steps: list[Node]) -> dict[str, str]:
        """An accelerator takes a bias's scale to be the input's times the weights', whatever the file says."""
        renamed = {}
        for source in filter(None, (self.graph.producers.get(name) for node in nodes for name in node.inputs)):
            codes = self.constants.get(source.input(0))
            if source.kind == "DequantizeLinear" and codes is not None and codes.dtype == np.int32:
                name = renamed[source.outputs[0]] = self.name(f"{source.outputs[0]}#fine")
                parts = codes * np.int32(finer), self.constants[source.inputs[1]] / np.float32(finer)
                stored = (self.constant(f"{name}#", np.asarray(part)) for part in parts)
                steps.append(replace(source, inputs=(*stored, source.inputs[2]), outputs=(name,)))
        return renamed

    def _rounded(self, source: str, result: str, parameters: tuple[str, str]) -> list[Node]:
        codes = self.name(f"{result}#codes")
        return [
            Node.make("QuantizeLinear", [source, *parameters], [codes]),
            Node.make("DequantizeLinear", [codes, *parameters], [result]),
        ]
