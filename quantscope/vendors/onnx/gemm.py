"""Writes a MatMul and its bias as one Gemm, for a toolchain that would leave an unquantized MatMul in float."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantscope.core import Shape
from quantscope.model import Graph, GraphEdit, Node
from quantscope.quant import Plan


def with_gemms(graph: Graph, plan: Plan, computed: Mapping[str, str]) -> Graph:
    """`computed` is the `QdqGraph`'s. Reshapes around a Gemm have fixed sizes, and keep their input's encoding."""
    writer, network = _GemmWriter(graph), plan.network
    for planned in plan.layers:
        layer = planned.layer
        if layer.op != "MatMul" or not layer.bias or not planned.precision.is_integer:
            continue
        source, weight = layer.nodes[0].inputs
        if len(network.shapes[weight]) == 2:
            nodes = [graph.producers[computed[node.writes[0]]] for node in layer.nodes]
            writer.rewrite(nodes, network.shapes[source], network.shapes[layer.tensor])
    graph = writer.finish()
    if not plan.target.export.node_units:
        graph = replace(graph, nodes=tuple(_before_rounding(node, graph) for node in graph.nodes))
    return graph.pruned()


def _before_rounding(node: Node, graph: Graph) -> Node:
    """A Reshape of a model input reads it unrounded, if the same rounding follows.

    The codes are the same. With the input rounded first, RKNN's build of the Gemm behind it never ends.
    """
    if node.kind not in ("Reshape", "Flatten"):
        return node
    rounded = graph.producers.get(node.inputs[0])
    before = graph.producers.get(rounded.inputs[0]) if rounded and rounded.kind == "DequantizeLinear" else None
    after = graph.sole_consumer(node.outputs[0])
    if not before or not after or {before.kind, after.kind} != {"QuantizeLinear"}:
        return node
    first, second = ([graph.constants[name].tobytes() for name in one.reads[1:]] for one in (before, after))
    source = before.inputs[0]
    return node.renamed({node.inputs[0]: source}, {}) if first == second and source not in graph.producers else node


class _GemmWriter(GraphEdit):
    """An edit that makes Gemms."""

    def rewrite(self, nodes: list[Node], input_shape: Shape, output_shape: Shape) -> None:
        """`nodes` are a MatMul, an Add, and any rectifiers."""
        product, add, *rectifiers = nodes
        (source, weight), result = product.inputs, nodes[-1].outputs[0]
        steps: list[Node] = []
        bias = self._as_vector(next(name for name in add.inputs if name != product.outputs[0]), steps)
        is_matrix = len(input_shape) == 2
        if not is_matrix:
            rows = self._reshaped(source, (-1, input_shape[-1]), self.name(f"{source}#rows"), steps)
            source = self._rounded_like(self.graph.producers.get(source), rows, steps)
        steps += [Node("Gemm", (source, weight, bias), add.outputs, sources=product.sources), *rectifiers]
        if not is_matrix:
            steps[-1] = steps[-1].renamed({}, {result: self.name(f"{result}#rows")})
            rows = self._rounded_like(self.graph.sole_consumer(result), steps[-1].outputs[0], steps)
            self._reshaped(rows, output_shape, result, steps)
        self.replaced |= {node: [] for node in nodes} | {nodes[-1]: steps}

    def _as_vector(self, bias: str, steps: list[Node]) -> str:
        """An Add's operand may have more leading axes of size 1 than a Gemm's."""
        dequantize = self.graph.producers.get(bias)
        stored = dequantize.inputs[0] if dequantize else bias
        if self.constants[stored].ndim == 1:
            return bias
        vector = self.constant(f"{stored}#vector", self.constants[stored].ravel())
        if not dequantize:
            return vector
        result = self.name(f"{bias}#vector")
        steps.append(dequantize.renamed({stored: vector}, {bias: result}).with_attributes(axis=0))
        return result

    def _reshaped(self, source: str, shape: Shape, result: str, steps: list[Node]) -> str:
        sizes = self.constant(f"{result}#shape", np.array(shape, np.int64))
        steps.append(Node.make("Reshape", [source, sizes], [result]))
        return result

    def _rounded_like(self, model: Node | None, source: str, steps: list[Node]) -> str:
        """Through a pair with the scale and zero point of `model`, if that is half of one."""
        if not model or model.kind not in ("QuantizeLinear", "DequantizeLinear"):
            return source
        for op, suffix in (("QuantizeLinear", "codes"), ("DequantizeLinear", "rounded")):
            steps.append(Node.make(op, [source, *model.inputs[1:]], [self.name(f"{source}#{suffix}")]))
            source = steps[-1].outputs[0]
        return source
